//! In front of a cluster.

use std::collections::BTreeSet;

use crate::{
    LOCAL, assert_starts,
    common::{
        resp::{Front, show},
        servers::RedisCluster,
    },
};

#[test]
#[ignore = "needs Redis"]
fn redis_cluster_looks_like_one_node_even_while_a_slot_moves() {
    let cluster = RedisCluster::start();
    let front = Front::start(&format!("sink = '{}'\n{LOCAL}", cluster.url()));
    let mut talk = front.talk();
    assert_starts(talk.run("CLUSTER SLOTS"), &format!("[[0 16383 ['127.0.0.1' {} ", front.port));
    talk.run(&Vec::from_iter((0..200).map(|n| format!("INCR k{n}"))).join("; "));
    assert!(cluster.0.iter().all(|node| node.run::<u64>("DBSIZE") == 0));
    let (mut cursor, mut keys) = ("0".to_owned(), BTreeSet::new());
    loop {
        talk.send(&format!("SCAN {cursor} MATCH k* COUNT 30"));
        let page = talk.value().unwrap().into_sequence().unwrap();
        keys.extend(page[1].as_sequence().unwrap().iter().map(show));
        cursor = show(&page[0]).replace('\'', "");
        if cursor == "0" {
            break;
        }
    }
    assert_eq!((keys.len(), talk.run("KEYS k?").matches('k').count()), (200, 10));
    let script = talk.run("SCRIPT LOAD return(1)").replace('\'', "");
    assert_eq!(
        talk.run(&format!("EVALSHA {script} 1 a; EVALSHA {script} 1 b; EVALSHA {script} 1 c")),
        "1; 1; 1"
    );
    assert_starts(talk.run("MSET a 1 b 2"), "-CROSSSLOT");
    assert_eq!(talk.run("FLUSHALL; DBSIZE; SET {b}1 1; SET {b}2 2"), "OK; 0; OK; OK");

    // The first node has the slot of `b`.
    let (source, target) = (&cluster.0[0], &cluster.0[1]);
    let [from, to] = [source, target].map(|node| node.run::<String>("CLUSTER MYID"));
    let migrate =
        |key| source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
    target.run::<()>(&format!("CLUSTER SETSLOT 3300 IMPORTING {from}"));
    source.run::<()>(&format!("CLUSTER SETSLOT 3300 MIGRATING {to}"));
    migrate("{b}1");
    assert_eq!(
        talk.run("GET {b}1; GET c; GET {b}2; MULTI; GET {b}1; EXEC"),
        "'1'; nil; '2'; OK; QUEUED; ['1']"
    );
    migrate("{b}2");
    for node in [target, source, &cluster.0[2]] {
        node.run::<()>(&format!("CLUSTER SETSLOT 3300 NODE {to}"));
    }
    assert_eq!(talk.run("APPEND {b}1 0; GET c; GET {b}1; INCR {b}1"), "2; nil; '10'; 11");
}

#[test]
#[ignore = "needs Redis"]
fn redis_cluster_gives_each_nodes_events_and_other_messages_once() {
    let cluster = RedisCluster::start();
    let front = Front::start(&format!("sink = '{}'", cluster.url()));
    let (mut talk, mut old, mut new) = (front.talk(), front.talk(), front.talk());
    assert_eq!(talk.run("CONFIG SET notify-keyspace-events Ex"), "OK");
    assert_eq!(
        old.run("SUBSCRIBE __keyevent@0__:expired"),
        "['subscribe' '__keyevent@0__:expired' 1]"
    );
    assert!(new.run("HELLO 3; PSUBSCRIBE *").ends_with(">[psubscribe '*' 1]"));
    assert_eq!(talk.run("PUBLISH news hi"), "1");
    assert_eq!(new.reply(), ">[pmessage '*' 'news' 'hi']");

    let keys = BTreeSet::from_iter((0..30).map(|n| format!("k{n}")));
    talk.run(&Vec::from_iter(keys.iter().map(|key| format!("SET {key} 1 PX 20"))).join("; "));
    for listener in [&mut old, &mut new] {
        let mut expired = || listener.reply().rsplit('\'').nth(1).unwrap().to_owned();
        assert_eq!(BTreeSet::from_iter((0..30).map(|_| expired())), keys);
    }
    assert_eq!(old.run("UNSUBSCRIBE; GET k1"), "['unsubscribe' '__keyevent@0__:expired' 0]; nil");
    assert_eq!(new.run("PUNSUBSCRIBE *; PING"), ">[punsubscribe '*' 0]; PONG");
    assert!(cluster.0.iter().all(|node| node.run::<u64>("PUBSUB NUMPAT") == 0));

    // A client that can no longer hear one node must learn of it.
    old.run("SUBSCRIBE __keyevent@0__:expired");
    cluster.0[2].run::<()>("CLIENT KILL TYPE pubsub");
    assert_eq!(old.reply(), "closed");

    let script = talk.run("EVAL return(redis.sha1hex(ARGV[1])) 1 b return(1)").replace('\'', "");
    assert_eq!(talk.run(&format!("EVAL return(1) 1 b; SCRIPT EXISTS {script}")), "1; [0]");
    assert_eq!(talk.run("RANDOMKEY; SET a 1; RANDOMKEY"), "nil; OK; 'a'");
}
