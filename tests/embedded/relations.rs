//! Tables that are unknown, and records that need one another.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use coalescer::{
    Key, RecordId,
    sink::{Conflict, Outcome, Rejection},
};

use crate::common::{command::*, faulty::*, *};

#[test]
async fn a_chain_of_records_sent_children_first_is_stored_and_only_the_orphan_is_a_dead_letter() {
    let rig = Rig::new();
    let builder = rig.builder(ms(1)).table("roots", |it| it.window = Some(ms(300)));
    let coalescer = builder.with(|it| it.max_batch = 3).open().await.unwrap();
    // Each record needs the one whose key is one less. The plan sees the last of them first.
    let mut stored = HashSet::from([Key::Int(-1)]);
    rig.sink.inject(move |flush| {
        let Key::Int(key) = flush.record().key else { unreachable!() };
        if flush.cancels().is_none() && !stored.contains(&Key::Int(key - 1)) {
            let conflict = Conflict::new(Rejection::new("no parent"), Arc::from(["roots".into()]));
            return Some(Fault::Answer(Outcome::Conflict(conflict)));
        }
        stored.extend(flush.cancels().is_none().then_some(Key::Int(key)));
        None
    });
    let chain = (1..10).rev().chain([50]).map(|key| incr(key, 1));
    coalescer
        .write_atomic([incr(RecordId::new("roots", 0), 1)].into_iter().chain(chain))
        .await
        .unwrap();
    until("all are settled", async || coalescer.stats().pending_records == 0).await;
    assert_eq!(rig.sink.stored(9).await, Some(1));
    let letters = coalescer.dead_letters(0, 10);
    assert_eq!(
        Vec::from_iter(letters.iter().map(|it| (&it.record.key, &*it.reason))),
        [(&50.into(), "no parent")]
    );
}

#[test]
async fn rows_wait_for_a_locked_table_whatever_the_order_in_which_their_tables_were_linked() {
    let rig = Rig::new();
    let coalescer = rig.builder(ms(1)).open().await.unwrap();
    // Each table's row needs that of the table before it, and the first is locked.
    const CHAIN: [&str; 5] = ["a", "b", "c", "d", "e"];
    let [is_locked, have_parked] = [true, false].map(|it| Arc::new(AtomicBool::new(it)));
    let (lock, parked) = (is_locked.clone(), have_parked.clone());
    let (mut order, mut stored) = (vec!["d", "c", "b", "e"], HashSet::new());
    rig.sink.inject(move |flush| {
        let place = CHAIN.iter().position(|it| **it == *flush.record().table).unwrap();
        let is_early = order.contains(&CHAIN[place]) && order.last() != Some(&CHAIN[place]);
        if place == 0 && lock.load(SeqCst) || is_early {
            return Some(Fault::Answer(Outcome::Busy));
        }
        if place == 0 || stored.contains(&(place - 1)) || flush.cancels().is_some() {
            stored.extend(flush.cancels().is_none().then_some(place));
            return None;
        }
        order.retain(|table| *table != CHAIN[place]);
        parked.store(order.is_empty(), SeqCst);
        let linked = [place - 1, place + 1].into_iter().filter_map(|it| CHAIN.get(it));
        let linked = linked.map(|&table| table.into()).collect();
        Some(Fault::Answer(Outcome::Conflict(Conflict::new(Rejection::new("no parent"), linked))))
    });
    coalescer.write_atomic(CHAIN.map(|table| incr(RecordId::new(table, 1), 1))).await.unwrap();
    until("all have parked", async || have_parked.load(SeqCst)).await;
    let busy = coalescer.stats().busy;
    until("the lock has lasted", async || coalescer.stats().busy > busy + 2).await;
    is_locked.store(false, SeqCst);
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.dead_letters(0, 10), []);
    assert_eq!(rig.sink.stored(RecordId::new("e", 1)).await, Some(1));
}

#[test]
fn beside_mapped_tables_no_name_falls_through_to_another_table() {
    let data = tempfile::tempdir().unwrap();
    let (store, config) = (data.path().join("shop.db"), data.path().join("config.toml"));
    let db = rusqlite::Connection::open(&store).unwrap();
    db.execute_batch("CREATE TABLE posts (id INT PRIMARY KEY, n INT DEFAULT 0)").unwrap();
    let input = [r#""table":"posts","#, r#""table":"post","#, ""]
        .map(|table| format!(r#"{{{table}"key":1,"incr":{{"n":1}}}}"#))
        .join("\n");
    let load = |setting: &str| {
        std::fs::write(
            &config,
            format!("{setting}\nsink = 'sqlite://{}'\ntables.posts.key = ['id']", store.display()),
        )
        .unwrap();
        finish(command(data.path(), &["load", "-", "--json"]).arg("--config").arg(&config), &input)
    };
    let strict = load("");
    assert_eq!((strict.status, json(&strict.out)["refused"].as_i64()), (1, Some(2)));
    assert!(strict.err.contains("-:2: table: \"post\" has no [tables.NAME]"), "{strict:?}");
    let documents = "SELECT count(*) FROM coalescer_records";
    assert_eq!(db.query_one(documents, [], |row| row.get::<_, i64>(0)).unwrap(), 0);
    assert_eq!(json(&load("tables.records = {}").out)["refused"], 1);
    assert_eq!(json(&load("strict_tables = false").out)["refused"], 0);
}
