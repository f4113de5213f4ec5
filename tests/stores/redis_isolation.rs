//! A forbidden or huge record delays no other, and no caller can swamp the server.

use std::time::Instant;

use coalescer::{Ack, RecordId, Update, Value, sink::Outcome};
use futures::future::join_all;

use crate::{
    common::{servers::*, *},
    sender::{Sender, is_rejected, is_unavailable},
    shared::{open, open_watched},
};

const MEMBERS: usize = 1_000_000;

/// The URL of a user who may write the table `open` alone.
fn restricted(redis: &Redis) -> String {
    redis.run::<()>("ACL SETUSER app on >pw ~open:* ~{open:* ~coalescer:fence:* +@all");
    redis.url().replace("//", "//app:pw@")
}

/// Gives the record `big` a set or a list `fans`.
fn fill(redis: &Redis, kind: &str, members: usize) {
    let command = if kind == "set" { "SADD" } else { "RPUSH" };
    let script = format!("for n = 1, {members} do redis.call('{command}', KEYS[1], 'u' .. n) end");
    redis.try_run::<()>(&["EVAL", &script, "1", "{big}#fans"]).unwrap();
    redis.run::<()>(&format!("HSET {{big}}~types fans {kind}"));
    redis.run::<()>("CONFIG RESETSTAT");
}

/// The number that follows these words in `INFO`.
fn statistic(redis: &Redis, start: &str) -> u64 {
    let info = redis.run::<String>("INFO ALL");
    let rest = info.lines().find_map(|line| line.strip_prefix(start));
    rest.map_or(0, |rest| rest.split(',').next().unwrap().parse().unwrap())
}

#[test]
#[ignore = "needs Redis"]
async fn a_forbidden_key_fails_alone_in_its_call() {
    let redis = Redis::start(&[]);
    let mut sender = Sender::new(&restricted(&redis), "");
    let update = |n: usize| {
        let update = incr(RecordId::new(["open", "shut"][n % 2], n.to_string()), 1);
        if n % 4 < 2 { update } else { update.add("fans", [1]).set("zip", "12345") }
    };
    let flushes = Vec::from_iter((0..400).map(|n| sender.seal(update(n))));
    for (n, outcome) in sender.sink.write(&flushes).await.iter().enumerate() {
        let remedy = format!("on shut:{n} and {{shut:{n}}}*");
        let is_right = if n % 2 == 0 {
            *outcome == Outcome::Applied
        } else {
            is_unavailable(outcome, &remedy)
        };
        assert!(is_right, "{n}: {outcome:?}");
    }
    assert_eq!(redis.run::<Vec<String>>("KEYS *shut*"), [""; 0]);
    redis.run::<()>("ACL SETUSER app allkeys");
    assert_eq!(sender.sink.write(&flushes).await, vec![Outcome::Applied; 400]);
    for key in ["open:0", "shut:1", "open:2", "shut:3"] {
        assert_eq!(redis.run::<i64>(&format!("HGET {key} n")), 1);
    }
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn forbidden_records_hold_up_no_others() {
    let redis = Redis::start(&[]);
    let (coalescer, sink, _data) = open_watched(&restricted(&redis), "").await;
    let updates = |table, count| (0..count).map(move |key| incr(RecordId::new(table, key), 1));
    coalescer.with_ack(Ack::Durable).write_atomic(updates("shut", 200)).await.unwrap();
    until("their breaker opens", async || coalescer.stats().open_breakers > 0).await;
    coalescer.write_atomic(updates("open", 1000)).await.unwrap();
    assert_eq!(sink.sizes_of_batches_with(|flush| &*flush.record().table == "open"), [1000]);
    redis.run::<()>("ACL SETUSER app allkeys");
    coalescer.flush().await.unwrap();
    assert_eq!((redis.run::<u64>("DBSIZE"), coalescer.stats().dead_letters), (1201, 0));
}

#[test]
#[ignore = "needs Redis"]
async fn no_flush_fetches_a_set() {
    let redis = Redis::start(&[]);
    fill(&redis, "set", 50_000);
    let (coalescer, _data) = open(&redis.url(), "").await;
    let big = || Update::new("big");
    let seed = big().set_if_absent("fans", Value::Set(["x".into()].into()));
    for merged in [
        [big().add("fans", ["a"]), big().remove("fans", ["u1"])],
        [seed, big().add("fans", ["b"])],
        [big().add("fans", ["c"]), big().ttl(HOUR)],
    ] {
        coalescer.write_atomic(merged).await.unwrap();
    }
    let mut sender = Sender::new(&redis.url(), "");
    for update in [big().incr("fans", 1), big().take("fans", 1), big().append("fans", [1])] {
        let outcome = sender.send(update).await;
        assert!(is_rejected(&outcome, "a set"), "{outcome:?}");
    }
    assert_eq!(statistic(&redis, "cmdstat_smembers:calls="), 0);
    assert_eq!(redis.run::<u64>("SCARD {big}#fans"), 50_002);
}

#[test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs Redis"]
async fn small_records_do_not_notice_a_huge_set_that_grows_and_is_read() {
    let redis = Redis::start(&[]);
    fill(&redis, "set", MEMBERS);
    // An unoptimised build on a busy machine can take half a minute over one read of it.
    let (coalescer, _data) = open(&redis.url(), "store_timeout = '5m'").await;
    let (adder, reader) = (coalescer.with_ack(Ack::Durable), coalescer.with_ack(Ack::Durable));
    let adds = tokio::spawn(async move {
        for n in 0.. {
            adder.write(Update::new("big").add("fans", [n])).await.unwrap();
            tokio::time::sleep(ms(100)).await;
        }
    });
    let reads = tokio::spawn(async move {
        for own in ["first", "second"] {
            reader.write(Update::new("big").add("fans", [own])).await.unwrap();
            let record = reader.get("big").await.unwrap().unwrap();
            let Some(Value::Set(fans)) = record.get("fans") else { panic!("no set") };
            assert!(fans.len() > MEMBERS && fans.contains(&own.into()));
        }
    });
    let mut slowest = ms(0);
    while !reads.is_finished() {
        let started = Instant::now();
        coalescer.write(incr("small", 1)).await.unwrap();
        slowest = slowest.max(started.elapsed());
    }
    adds.abort();
    reads.await.unwrap();
    assert_eq!(statistic(&redis, "cmdstat_smembers:calls="), 0);
    println!("the slowest small write took {slowest:?}");
    assert!(slowest < ms(500), "{slowest:?}");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_set_that_is_deleted_between_two_pages_reads_as_gone() {
    let redis = Redis::start(&[]);
    fill(&redis, "set", 300_000);
    let sink = Sender::new(&redis.url(), "").sink;
    let read = tokio::spawn(async move { sink.read(&"big".into(), &[]).await });
    until("a page is read", async || statistic(&redis, "cmdstat_sscan:calls=") > 0).await;
    redis.run::<()>("UNLINK {big}#fans {big}~types");
    assert!(read.await.unwrap().unwrap().record.is_empty());
}

#[test]
#[ignore = "needs Redis"]
async fn reads_share_one_connection_and_abandoned_ones_leave_one_running_at_most() {
    let redis = Redis::start(&[]);
    fill(&redis, "list", 300_000);
    let mut sender = Sender::new(&redis.url(), "");
    let (small, big) = (RecordId::from("small"), RecordId::from("big"));
    for read in join_all((0..300).map(|_| sender.sink.read(&small, &[]))).await {
        read.unwrap();
    }
    assert_eq!(sender.send(incr(&small, 1)).await, Outcome::Applied);
    // One for reads, one for flushes, and the one that asks.
    assert_eq!(statistic(&redis, "total_connections_received:"), 3);

    join_all((0..50).map(|_| tokio::time::timeout(ms(50), sender.sink.read(&big, &[])))).await;
    let record = sender.sink.read(&big, &[]).await.unwrap().record;
    assert!(matches!(record.get("fans"), Some(Value::List(fans)) if fans.len() == 300_000));
    assert!(statistic(&redis, "cmdstat_lrange:calls=") <= 3);
}
