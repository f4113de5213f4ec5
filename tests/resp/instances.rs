//! Two instances in front of one store that is not Redis reply as one Redis would.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use crate::{
    assert_starts,
    common::{
        resp::{Front, Talk},
        servers::{Postgres, aerospike_url, await_that, mysql::Mysql, scratch},
    },
};

const ROUNDS: usize = 8;

/// No window ends by itself, so a write that is left pending stays unseen by the other.
fn start_two(toml: &str) -> [Front; 2] {
    [(); 2].map(|()| Front::start(&format!("window = '1h'\nmax_window = '1h'\n{toml}")))
}

/// Sends each step to the instance that did not get the last. `#` stands for the keys' prefix.
#[track_caller]
fn take_turns(fronts: &[Front; 2], prefix: &str, steps: &[(&str, &str)]) {
    let mut talks = fronts.each_ref().map(Front::talk);
    for (turn, (commands, replies)) in steps.iter().enumerate() {
        assert_eq!(talks[turn % 2].run(&commands.replace('#', prefix)), *replies, "{commands}");
    }
}

/// Sends commands from two clients of each instance at once, and gives their last replies, sorted.
/// `@` stands for the client's number.
fn race(talks: &mut [Talk; 4], commands: &str) -> Vec<String> {
    for (number, talk) in talks.iter_mut().enumerate() {
        talk.send(&commands.replace('@', &number.to_string()));
    }
    let last = |talk: &mut Talk| Vec::from_iter(commands.split("; ").map(|_| talk.reply())).pop();
    let mut replies = Vec::from_iter(talks.iter_mut().filter_map(last));
    replies.sort();
    replies
}

fn four_clients(fronts: &[Front; 2]) -> [Talk; 4] {
    [0, 1, 0, 1].map(|place| fronts[place].talk())
}

/// One instance drains a counter that the other keeps adding to.
fn drain(fronts: &[Front; 2], add: &str, take: &str) {
    let is_done = AtomicBool::new(false);
    let amount =
        |reply: String| reply.split('\'').rev().find_map(|word| word.parse::<usize>().ok());
    thread::scope(|scope| {
        let adder = scope.spawn(|| {
            let mut talk = fronts[0].talk();
            (0..).take_while(|_| !is_done.load(SeqCst)).map(|_| talk.run(add)).count()
        });
        let mut talk = fronts[1].talk();
        let taken: usize = (0..2 * ROUNDS).filter_map(|_| amount(talk.run(take))).sum();
        is_done.store(true, SeqCst);
        assert_eq!(adder.join().unwrap(), taken + amount(talk.run(take)).unwrap_or(0));
    });
}

fn use_documents(toml: &str) {
    let (fronts, prefix) = (start_two(toml), format!("{}-", fastrand::u64(..)));
    let steps = [
        ("SET #lock a NX EX 900", "OK"),
        ("SET #lock b NX; SETNX #lock b; SET #lock b XX GET KEEPTTL", "nil; 0; 'a'"),
        ("GETDEL #lock", "'b'"),
        ("GETDEL #lock; SET #lock c XX; EXPIRE #lock 900; SET #n 0", "nil; nil; 0; OK"),
        ("INCR #n; INCR #n; SADD #s a 1", "1; 2; 2"),
        ("GET #n; SADD #s a b; SREM #s 1; MSET #x 1 #y 2", "'2'; 1; 1; OK"),
        ("SREM #s 1; DEL #x #y #z; HSETNX #h f v; RPUSH #l a b", "0; 2; 1; 2"),
        ("DEL #x; HSETNX #h f w; HSET #h f w g 1; LTRIM #l -1 -1", "0; 0; 1; OK"),
        ("HDEL #h f; RPUSH #l c; EXPIRE #h 900 NX", "1; 2; 1"),
        ("HDEL #h f; EXPIRE #h 800 NX; PERSIST #h", "0; 0; 1"),
        ("PERSIST #h; HGETALL #h", "0; ['g' '1']"),
    ];
    take_turns(&fronts, &prefix, &steps);

    let talks = &mut four_clients(&fronts);
    for round in 0..ROUNDS {
        let mut race =
            |commands: &str| race(talks, &commands.replace('#', &format!("{prefix}{round}")));
        assert_eq!(race("SET #k v@ NX"), ["OK", "nil", "nil", "nil"]);
        assert_eq!(BTreeSet::from_iter(race("SET #k w@ GET")).len(), 4);
        assert_eq!(race("GETDEL #k")[1..], ["nil"; 3]);
        for command in [
            "SADD #s m",
            "SREM #s m",
            "HSETNX #h f @",
            "HSET #h g @",
            "HDEL #h f",
            "EXPIRE #h 900 NX",
            "PERSIST #h",
            "DEL #h",
        ] {
            assert_eq!(race(command), ["0", "0", "0", "1"], "{command}");
        }
        assert_eq!(race("RPUSH #l @"), ["1", "2", "3", "4"]);
        let limited = race("MULTI; SET #n 10 NX EX 900; INCR #n; EXEC");
        assert_eq!(limited, ["[OK 11]", "[nil 12]", "[nil 13]", "[nil 14]"]);
        let counts = race("DEL #l #n").into_iter().map(|count| count.parse::<u8>().unwrap());
        assert_eq!(counts.sum::<u8>(), 2);
    }
    drain(&fronts, &format!("INCR {prefix}c"), &format!("GETDEL {prefix}c"));
    let take = format!("MULTI; HGETALL {prefix}d; DEL {prefix}d; EXEC");
    drain(&fronts, &format!("HINCRBY {prefix}d n 1"), &take);
    for front in &fronts {
        assert_eq!(front.metric("dead_letters_made_total"), 0.0);
    }
}

const TABLES: &str =
    "[tables.posts]\nkey = ['id']\non_missing = 'create'\ncolumns = { value = 'tags' }
    [tables.teams]\nkey = ['id']\non_missing = 'skip'
    [tables.clubs]\nkey = ['id']\non_missing = 'dead_letter'\nanswers = 'local'";

/// `{TAGS}` is the type of a column that holds a set.
const SCHEMA: [&str; 5] = [
    "CREATE TABLE posts (id int PRIMARY KEY, likes int DEFAULT 10, owner text, tags {TAGS})",
    "CREATE TABLE teams (id int PRIMARY KEY, spend int, name text)",
    "CREATE TABLE clubs (id int PRIMARY KEY, spend int, name text)",
    "INSERT INTO teams (id) VALUES (1), (2)",
    "INSERT INTO clubs (id) VALUES (1)",
];

fn use_rows(url: &str) {
    let fronts = start_two(&format!("sink = '{url}'\n{TABLES}"));
    let steps = [
        (
            "MULTI; HINCRBY posts:99 likes 1; HSET posts:99 owner ann; EXEC",
            "OK; QUEUED; QUEUED; [11 1]",
        ),
        ("HSETNX posts:99 owner bob; HSET posts:99 likes 0", "0; 0"),
        ("HINCRBY posts:99 likes 2; HSET teams:1 name red; HSET clubs:1 name red", "2; 1; 1"),
        ("DEL teams:1 teams:2 teams:3; DEL clubs:3", "1; 0"),
    ];
    take_turns(&fronts, "", &steps);
    let talks = &mut four_clients(&fronts);
    for key in ["teams:1", "teams:2", "clubs:3"] {
        for command in ["HINCRBY # spend 1", "HSET # name a", "MULTI; HINCRBY # spend 1; EXEC"] {
            let reply = talks[0].run(&command.replace('#', key));
            assert!(reply.contains("-ERR coalescer: the row does not exist"), "{command}: {reply}");
        }
    }
    assert!(talks[0].run("HINCRBY post:1 likes 1").contains("strict_tables is on"));
    for round in 0..ROUNDS {
        for command in
            ["HSETNX # owner u@", "SADD # a", "SADD # b", "SREM # a", "HDEL # owner", "DEL #"]
        {
            let replies = race(talks, &command.replace('#', &format!("posts:{round}")));
            assert_eq!(replies, ["0", "0", "0", "1"], "{command}");
        }
    }
    for front in &fronts {
        assert_eq!(front.metric("dead_letters_made_total"), 0.0);
    }
}

#[test]
fn sqlite_judges_each_command() {
    let directory = scratch();
    let path = directory.path().join("store.db");
    let schema = SCHEMA.join(";").replace("{TAGS}", "json");
    rusqlite::Connection::open(&path).unwrap().execute_batch(&schema).unwrap();
    use_documents(&format!("sink = 'sqlite://{}'", path.display()));
    use_rows(&format!("sqlite://{}", path.display()));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn postgres_judges_each_command() {
    let postgres = Postgres::start(&[]);
    let schema = SCHEMA.join(";").replace("{TAGS}", "text[]");
    postgres.session().await.batch_execute(&schema).await.unwrap();
    use_documents(&format!("sink = '{}'", postgres.url()));
    use_rows(&postgres.url());
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MySQL"]
async fn mysql_judges_each_command() {
    let mysql = Mysql::start(&[]);
    let session = mysql.session().await;
    for statement in SCHEMA {
        session.run(&statement.replace("{TAGS}", "json")).await;
    }
    use_documents(&format!("sink = '{}'", mysql.url()));
    use_rows(&mysql.url());
}

#[test]
#[ignore = "needs Aerospike"]
fn aerospike_judges_each_command() {
    use_documents(&format!("sink = '{}'", aerospike_url()));
}

#[test]
fn a_rate_window_that_a_transaction_opens_ends_on_time() {
    let front = Front::start("");
    let mut talk = front.talk();
    let mut opened = 0;
    await_that("a third window has opened", || {
        let replies = talk.run("MULTI; SET k 0 PX 150 NX; INCR k; EXEC");
        assert_eq!(replies.contains("[OK"), replies.ends_with(" 1]"), "{replies}");
        opened += usize::from(replies.contains("[OK"));
        opened == 3
    });
}

#[test]
fn a_compressed_value_is_judged_and_a_split_field_refused() {
    let front =
        Front::start("[tables.big]\ncompress_above = 100\n[tables.wide]\nsplit = { value = 4 }");
    let (mut talk, value) = (front.talk(), "v".repeat(5000));
    assert_eq!(talk.run(&format!("SET big:1 {value}; GETDEL big:1")), format!("OK; '{value}'"));
    assert_starts(
        talk.run("HSET wide:1 a 1; SADD wide:1 m"),
        "1; -ERR coalescer: the store cannot",
    );
}

#[test]
fn a_write_that_the_store_has_not_judged_is_neither_confirmed_nor_shown() {
    let directory = scratch();
    let store = directory.path().join("store.db");
    let front =
        Front::start(&format!("sink = 'sqlite://{}'\nservice.max_wait = '1s'", store.display()));
    let mut talk = front.talk();
    assert_eq!(talk.run("SET other 1"), "OK");
    let lock = rusqlite::Connection::open(&store).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    // SQLite may still be waiting for its lock, and then the outcome is open.
    let first = talk.run("SET lock a NX");
    let is_open = first.contains("may or may not");
    assert!(is_open || first.starts_with("-TRYAGAIN"), "{first}");
    assert_starts(talk.run("GET lock; SET lock b NX"), "nil; -TRYAGAIN");
    drop(lock);
    assert_eq!(front.service.run(&["flush"], "").status, 0);
    let stored = talk.run("GET lock");
    assert!(stored == "nil" || is_open && stored == "'a'", "{stored}");
}

#[test]
fn a_rate_window_that_is_hit_all_the_time_still_ends() {
    for toml in ["", crate::LOCAL] {
        let front = Front::start(toml);
        let (mut talk, mut last) = (front.talk(), 0);
        await_that("the count starts anew", || {
            let reply = talk.run("MULTI; SET k 0 EX 1 NX; INCR k; EXEC");
            let count = reply.trim_end_matches(']').rsplit(' ').next().unwrap().parse().unwrap();
            assert!(count == last + 1 || count == 1, "{reply} after {last}");
            std::mem::replace(&mut last, count) >= count
        });
        assert_ne!(talk.run("TTL k"), "-1");
    }
}
