//! Tables that are unknown, and records that need one another.

use std::{collections::HashSet, sync::Arc};

use coalescer::{
    Key, RecordId,
    sink::{Conflict, Outcome, Rejection},
};

use crate::common::{command::*, faulty::*, *};

#[tokio::test]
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
fn a_table_that_is_not_configured_draws_one_warning_beside_mapped_ones_or_is_refused() {
    let data = tempfile::tempdir().unwrap();
    let (store, config) = (data.path().join("shop.db"), data.path().join("config.toml"));
    rusqlite::Connection::open(&store)
        .unwrap()
        .execute_batch(
            "PRAGMA journal_mode = WAL; CREATE TABLE posts (id INTEGER PRIMARY KEY, n INTEGER)",
        )
        .unwrap();
    let input = ["posts", "post", "post"]
        .map(|table| format!(r#"{{"table":"{table}","key":1,"incr":{{"n":1}}}}"#))
        .join("\n");
    let load = |setting: &str| {
        std::fs::write(
            &config,
            format!("{setting}\nsink = 'sqlite://{}'\ntables.posts.key = ['id']", store.display()),
        )
        .unwrap();
        finish(command(data.path(), &["load", "-", "--json"]).arg("--config").arg(&config), &input)
    };
    let lax = load("");
    assert_eq!((lax.status, lax.err.matches("set strict_tables").count()), (0, 1), "{lax:?}");
    let strict = load("strict_tables = true");
    assert_eq!((strict.status, json(&strict.out)["refused"].as_i64()), (1, Some(2)));
    assert!(strict.err.starts_with("-:2: table: \"post\" has no [tables.NAME]"), "{strict:?}");
}
