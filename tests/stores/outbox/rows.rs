//! Updates that an application inserts by itself.

use std::{path::Path, pin::pin};

use coalescer::{Api, Builder, Coalescer, Config, RecordId};
use futures::poll;
use tokio::task::JoinSet;

use crate::common::{servers::scratch, service::Service, *};
use crate::sql_store::Store;

const POSTS: &str =
    "CREATE TABLE posts (id int PRIMARY KEY, n int DEFAULT 0 CHECK (n >= 0), note text)";
const SETTINGS: &str =
    "outbox = true\n[tables.docs]\n[tables.posts]\nkey = ['id']\non_missing = 'dead_letter'";

fn add(key: u32, by: i32) -> String {
    format!(r#"{{"table":"posts","key":{key},"incr":{{"n":{by}}}}}"#)
}

async fn start(store: &Store) -> crate::sql_store::Session {
    let db = store.begin(POSTS).await;
    db.run("INSERT INTO posts (id) VALUES (1), (2), (3)").await;
    let refused = store.run(SETTINGS, &["flush"]);
    assert!(refused.status == 2 && refused.err.contains("coalescer sql"), "{refused:?}");
    store.migrate(SETTINGS, &[]).await;
    db
}

async fn open(store: &Store, data: &Path) -> Coalescer {
    let mut config = Config::from_toml(&store.settings(SETTINGS)).unwrap();
    config.data = data.into();
    Builder::from(config).open().await.unwrap()
}

pub async fn apply_once_and_in_order(store: &Store) {
    let (db, data) = (start(store).await, scratch());
    let coalescer = open(store, data.path()).await;
    for end in ["ROLLBACK", "COMMIT"] {
        db.run("BEGIN").await;
        db.send(&[&add(1, 5), r#"{"table":"posts","key":1,"set":{"n":1}}"#, &add(1, 2)]).await;
        db.send(&[&format!(
            r#"{{"table":"posts","key":2,"set":{{"note":"{}"}}}}"#,
            "é".repeat(9000)
        )])
        .await;
        db.send(&[
            r#"{"table":"docs","key":"d","append":{"log":["a"]},"max":{"top":3},"ttl":600}"#,
        ])
        .await;
        db.send(&[r#"{"table":"docs","key":"d","append":{"log":["b"]},"max":{"top":2}}"#]).await;
        db.run(end).await;
    }
    until("it is drained", async || coalescer.stats().outbox_applied == 6).await;
    assert_eq!(db.run("SELECT n FROM posts ORDER BY id").await, "3, 0, 0");
    assert_eq!(db.run("SELECT note FROM posts WHERE id = 2").await, "é".repeat(9000));
    let document = fields(&coalescer, RecordId::new("docs", "d")).await;
    assert_eq!(document, json(r#"{"log":["a","b"],"top":3}"#));

    db.send(&["oops", &add(3, 1)]).await;
    coalescer.flush().await.unwrap();
    assert_eq!(db.run("SELECT count(*) FROM coalescer_outbox").await, "0");
    let letters = Api::dead_letters(&coalescer, 0, 9).await.unwrap();
    assert_eq!(letters.len(), 1);
    coalescer.drop_dead_letters(&[letters[0].id]).await.unwrap();
    assert_eq!(Api::dead_letters(&coalescer, 0, 9).await.unwrap(), []);
    coalescer.shutdown(ms(5000)).await.unwrap();
}

pub async fn bad_ones_become_letters_alone(store: &Store) {
    let db = start(store).await;
    let limited = r#"{"table":"posts","key":2,"incr":{"n":1},"limit":{"n":{"at_most":9}}}"#;
    let typo = r#"{"table":"posts","key":2,"incr":{"m":4}}"#;
    db.send(&[&add(1, 2), &add(1, -9), &add(1, 1), "{", limited, typo, &add(2, 1), &add(8, 6)])
        .await;
    let flushed = store.run(SETTINGS, &["flush"]);
    assert_eq!(
        (flushed.status, flushed.err.matches("dead letter 1").count()),
        (1, 5),
        "{flushed:?}"
    );
    assert_eq!(db.run("SELECT n FROM posts ORDER BY id").await, "3, 1, 0");
    let letters = Vec::from_iter(store.ok(SETTINGS, &["dead-letters", "list"]).lines().map(json));
    assert_eq!(letters.len(), 5, "{letters:?}");
    let id = |word: &str| {
        letters.iter().find(|it| it.to_string().contains(word)).unwrap()["id"].to_string()
    };

    let again = store.run(SETTINGS, &["dead-letters", "retry", &id("-9")]);
    assert!(again.status == 1 && again.err.contains("dead letter"), "{again:?}");
    db.run("INSERT INTO posts (id) VALUES (8)").await;
    store.ok(SETTINGS, &["dead-letters", "retry", &id("does not exist")]);
    store.ok(SETTINGS, &["dead-letters", "mend", &id("no such column"), "--rename-field", "m=n"]);
    store.ok(SETTINGS, &["dead-letters", "drop", &id("nobody to answer"), &id("(source)")]);
    assert_eq!(db.run("SELECT n FROM posts ORDER BY id").await, "3, 5, 0, 6");
    assert_eq!(store.ok(SETTINGS, &["dead-letters", "list"]).lines().count(), 1);
}

pub async fn a_lock_or_an_open_transaction_delays_only_its_own(store: &Store) {
    let db = start(store).await;
    let (locker, slow) = (store.session().await, store.session().await);
    let service = Service::start(&store.settings(SETTINGS));
    let counts = async |expected: &str| {
        until(expected, async || db.run("SELECT n FROM posts ORDER BY id").await == expected).await;
    };
    locker.run("BEGIN; UPDATE posts SET note = 'x' WHERE id = 1").await;
    slow.run("BEGIN").await;
    slow.send(&[&add(3, 7)]).await;
    // More than a page.
    db.send(&vec![&*add(1, 1); 10_000]).await;
    for count in 1..4 {
        db.send(&[&add(2, 1)]).await;
        counts(&format!("0, {count}, 0")).await;
    }
    let stuck = r#"coalescer_diagnosis{condition="outbox_stuck"} 1"#;
    until("it says so", async || service.fetch("/metrics").1.contains(stuck)).await;
    assert!(service.fetch("/metrics").1.contains("coalescer_outbox_rows 10000"));
    assert!(service.log().contains("has locked its row"), "{}", service.log());

    slow.run("COMMIT").await;
    db.send(&[r#"{"table":"posts","key":3,"set":{"n":1}}"#, &add(3, 1)]).await;
    counts("0, 3, 2").await;
    locker.run("COMMIT").await;
    counts("10000, 3, 2").await;
}

/// Each call is polled once more in each round, so it stalls at every point where it waits.
#[test]
async fn calls_that_are_polled_no_more_hold_up_no_read() {
    let (store, data) = (Store::sqlite(), scratch());
    let db = start(&store).await;
    let (coalescer, post) = (open(&store, data.path()).await, RecordId::new("posts", 1));
    db.send(&[&add(8, 1), &add(9, 1)]).await;
    coalescer.flush().await.unwrap();
    let letters = Api::dead_letters(&coalescer, 0, 9).await.unwrap();
    db.run("INSERT INTO posts (id) VALUES (8)").await;
    // These keep the connection taken, so that each call has to stand in line for it.
    let mut readers = JoinSet::new();
    for (coalescer, post) in vec![(coalescer.clone(), post.clone()); 4] {
        readers.spawn(async move { while coalescer.get(&post).await.is_ok() {} });
    }
    count(&coalescer, &post).await;
    let mut calls = pin!(async {
        assert_eq!(Api::dead_letters(&coalescer, 0, 9).await.unwrap(), letters);
        let id =
            |key| letters.iter().find(|it| it.record == RecordId::new("posts", key)).unwrap().id;
        coalescer.retry_dead_letters(&[id(8)]).await.unwrap();
        coalescer.drop_dead_letters(&[id(9)]).await.unwrap();
        coalescer.flush().await.unwrap();
    });
    while poll!(&mut calls).is_pending() {
        assert_eq!(count(&coalescer, &post).await, Some(0));
    }
    assert_eq!(db.run("SELECT n FROM posts WHERE id = 8").await, "1");
    assert_eq!(Api::dead_letters(&coalescer, 0, 9).await.unwrap(), []);
}
