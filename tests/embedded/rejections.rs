//! A rejection takes only the updates at fault.

use coalescer::{
    Ack, Coalescer, ErrorKind, RecordId, Update,
    config::OnReject,
    sink::{Outcome, Rejection},
};
use serde_json::json;

use crate::common::{faulty::*, *};

/// A shop in SQLite, whose item 1 has this stock.
async fn shop(stock: i64) -> (Coalescer, tempfile::TempDir) {
    let data = tempfile::tempdir().unwrap();
    let path = data.path().join("shop.db");
    let schema = format!(
        "CREATE TABLE items (id INTEGER PRIMARY KEY, slug TEXT UNIQUE, likes INTEGER DEFAULT 0,
             stock INTEGER CHECK (stock >= 0));
         INSERT INTO items VALUES (1, 'a', 0, {stock}), (2, 'b', 0, 0)"
    );
    rusqlite::Connection::open(&path).unwrap().execute_batch(&schema).unwrap();
    let toml = "window = '1h'\n[tables.items]\nkey = ['id']\non_missing = 'skip'";
    let mut config = coalescer::Config::from_toml(toml).unwrap();
    config.data = data.path().into();
    let builder = coalescer::Builder::from(config).sink_url(format!("sqlite://{}", path.display()));
    (builder.open().await.unwrap(), data)
}

fn item() -> Update {
    Update::new(1).table("items")
}

fn letters(coalescer: &Coalescer) -> Vec<String> {
    coalescer.dead_letters(0, usize::MAX).iter().map(|it| it.patch.to_string()).collect()
}

/// Sends them in one window, and gives the places of those whose senders hear of a rejection.
async fn rejected(coalescer: &Coalescer, updates: impl IntoIterator<Item = Update>) -> Vec<usize> {
    let stored = coalescer.with_ack(Ack::Stored);
    let accepted = Vec::from_iter(updates.into_iter().map(|it| stored.try_write(it).unwrap()));
    coalescer.flush().await.unwrap();
    let mut places = Vec::new();
    for (place, accepted) in accepted.into_iter().enumerate() {
        if let Err(error) = accepted.await {
            assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
            places.push(place);
        }
    }
    places
}

#[test]
async fn ten_likes_are_stored_beside_a_taken_slug_a_broken_check_or_an_overflow() {
    for bad in [item().set("slug", "b"), item().incr("stock", -1), item().incr("likes", i64::MAX)] {
        let (coalescer, _data) = shop(0).await;
        let mut updates = vec![item().incr("likes", 1); 10];
        updates.insert(4, bad.clone());
        assert_eq!(rejected(&coalescer, updates).await, [4]);
        let record = RecordId::new("items", 1);
        assert_eq!(fields(&coalescer, record).await, json!({"slug": "a", "likes": 10, "stock": 0}));
        let as_sent = bad.into_patch(coalescer::Timestamp::UNIX_EPOCH).unwrap().to_string();
        assert_eq!(letters(&coalescer), [as_sent]);
    }
}

#[test]
async fn ten_thousand_folded_purchases_of_a_hundred_items_take_few_calls() {
    let (coalescer, _data) = shop(100).await;
    let results = coalescer.write_batch(vec![item().incr("stock", -1); 10_000]).await;
    assert!(results.iter().all(Result::is_ok));
    coalescer.flush().await.unwrap();
    assert_eq!(fields(&coalescer, RecordId::new("items", 1)).await["stock"], 0);
    assert_eq!(letters(&coalescer), vec![r#"{"ops":[{"path":["stock"],"incr":-1}]}"#; 9900]);
    let stats = coalescer.stats();
    assert!(stats.rejected + stats.store_writes < 40, "{stats:?}");
}

#[test]
async fn each_update_is_judged_in_its_turn_even_where_memory_holds_few_of_them() {
    let rig = Rig::new();
    let coalescer = rig.builder(HOUR).max_memory(256 << 10).open().await.unwrap();
    coalescer.write(incr("k", i64::MAX - 50_000)).await.unwrap();
    coalescer.flush().await.unwrap();
    let amount = |place| if place % 10_000 == 9999 { 60_000 } else { 1 };
    coalescer.write_batch((0..30_000).map(|place| incr("k", amount(place)))).await;
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(i64::MAX - 50_000 + 29_997));
    assert_eq!(letters(&coalescer), [r#"{"ops":[{"path":["n"],"incr":60000}]}"#; 3]);
}

#[test]
async fn only_the_last_buyer_is_told_no_and_so_is_only_her_resend() {
    let (coalescer, _data) = shop(10).await;
    let buy = |buyer: usize| item().incr("stock", -1).id(buyer.to_string());
    assert_eq!(rejected(&coalescer, (0..11).map(buy)).await, [10]);
    let again = coalescer.with_ack(Ack::Stored).write_batch([buy(9), buy(10)]).await;
    let again = again.into_iter().map(|it| it.map(|it| it.duplicate).map_err(|it| it.kind()));
    assert_eq!(Vec::from_iter(again), [Ok(true), Err(ErrorKind::Rejected)]);
}

#[test]
async fn a_limit_beside_a_bad_update_gets_its_answer() {
    let (coalescer, _data) = shop(1).await;
    let [take, bad] =
        [item().take("stock", 1), item().set("slug", "b").returning().incr("likes", 1)];
    let results = coalescer.write_batch([take.clone(), bad, take]).await;
    let told = results.into_iter().map(|it| it.map(|it| it.granted()).map_err(|it| it.kind()));
    assert_eq!(Vec::from_iter(told), [Ok(Some(true)), Err(ErrorKind::Rejected), Ok(Some(false))]);
}

#[test]
async fn an_update_is_whole_or_nothing_in_the_store_and_in_a_read() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("k").set("credit", "text")).await.unwrap();
    coalescer.flush().await.unwrap();
    coalescer.write(Update::new("k").incr("credit", 5).incr("debit", 5)).await.unwrap();
    assert_eq!(fields(&coalescer, "k").await, json!({"credit": "text"}));
    coalescer.write_atomic([Update::new("k").incr("debit", 1), incr("k", 1)]).await.unwrap();
    assert_eq!(fields(&coalescer, "k").await, json!({"credit": "text", "debit": 1, "n": 1}));
    let whole = r#"{"ops":[{"path":["credit"],"incr":5},{"path":["debit"],"incr":5}]}"#;
    assert_eq!(letters(&coalescer), [whole]);
}

#[test]
async fn a_division_goes_on_after_each_restart_and_newer_updates_wait_behind_it() {
    let rig = Rig::new();
    let name = |item: i64| if item == 5 { "five".into() } else { item.to_string() };
    let add = |item: i64| Update::new("k").append("log", [name(item)]);
    let coalescer = rig.builder(HOUR).with(|it| it.history = ms(0)).open().await.unwrap();
    coalescer.write_batch((0..8).map(add)).await;
    drop(coalescer);
    let mut newer = 8..;
    loop {
        let mut calls = 0..3;
        rig.sink.inject(move |flush| match calls.next() {
            None => down(),
            Some(_) => flush
                .patch()
                .to_string()
                .contains("five")
                .then(|| Fault::Answer(Outcome::Rejected(Rejection::new("no fives")))),
        });
        let coalescer = rig.builder(HOUR).with(|it| it.history = ms(0)).open().await.unwrap();
        until("a call too many", async || {
            coalescer.stats().unavailable > 0 || coalescer.stats().pending_records == 0
        })
        .await;
        if coalescer.stats().dead_letters == 1 {
            rig.sink.heal();
            let log = Vec::from_iter((0..newer.start).filter(|&item| item != 5).map(name));
            coalescer.flush().await.unwrap();
            assert_eq!(fields(&coalescer, "k").await, json!({"log": log}));
            assert_eq!(letters(&coalescer).len(), 1);
            return assert!(newer.start > 9);
        }
        coalescer.write(add(newer.next().unwrap())).await.unwrap();
    }
}

#[test]
async fn a_late_copy_of_a_rejected_flush_is_fenced_off() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let refuse = || Fault::Answer(Outcome::Rejected(Rejection::new("too big")));
    rig.sink.inject(move |flush| flush.patch().to_string().contains("bad").then(refuse));
    assert_eq!(rejected(&coalescer, [Update::new("k").incr("bad", 1), incr("k", 1)]).await, [0]);
    let sent = rig.sink.batches().concat();
    assert_eq!(rig.sink.inner.write(&sent[..1]).await, [Outcome::Applied]);
    assert_eq!(fields(&coalescer, "k").await, json!({"n": 1}));
}

#[test]
async fn without_its_history_a_patch_is_divided_only_as_far_as_no_update_is_cut() {
    let rig = Rig::new();
    let builder = || rig.builder(HOUR).table("whole", |it| it.on_reject = Some(OnReject::Record));
    let coalescer = builder().open().await.unwrap();
    let records =
        [("t", "apart"), ("t", "tied"), ("whole", "k")].map(|(t, key)| RecordId::new(t, key));
    coalescer.write_batch(records.iter().map(|it| Update::new(it).set("n", "text"))).await;
    coalescer.flush().await.unwrap();
    coalescer.write_batch(records.iter().map(|it| Update::new(it).incr("good", 1))).await;
    let [apart, tied, whole] = records.each_ref().map(|it| incr(it, 1));
    coalescer.write_batch([apart, tied.incr("more", 1), whole]).await;
    drop(coalescer);
    rig.sink.inject(|_| down());
    drop(builder().open().await.unwrap());
    rig.sink.heal();
    for file in std::fs::read_dir(rig.data.path().join("journal")).unwrap() {
        let path = file.unwrap().path();
        if path.extension().is_some_and(|it| it == "history") {
            std::fs::remove_file(path).unwrap();
        }
    }

    let coalescer = builder().open().await.unwrap();
    coalescer.flush().await.unwrap();
    let mut stored = Vec::new();
    for record in &records {
        stored.push(fields(&coalescer, record).await);
    }
    assert_eq!(json!(stored), json!([{"n": "text", "good": 1}, {"n": "text"}, {"n": "text"}]));
    let letters = coalescer.dead_letters(0, 9);
    assert_eq!(letters.iter().filter(|it| it.reason.contains("its history is gone")).count(), 3);
}
