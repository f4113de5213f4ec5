//! The handle's methods and settings.

use std::time::Duration;

use coalescer::{Ack, Coalescer, Decimal, ErrorKind, RecordId, Update, Value};
use serde_json::json;

use crate::common::{faulty::*, *};

#[test]
async fn stored_waits_for_the_store_and_durable_does_not() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    let pause = rig.sink.writes.write().await;
    coalescer.write(incr("k", 1).id("a")).await.unwrap();
    assert_eq!((count(&coalescer, "k").await, rig.sink.stored("k").await), (Some(1), None));
    let stored = coalescer.with_ack(Ack::Stored);
    let mut writes = Box::pin(stored.write_batch([incr("k", 1).id("a")]));
    assert!(
        tokio::time::timeout(ms(50), &mut writes).await.is_err(),
        "a duplicate waits for its original"
    );
    drop(pause);
    assert!(writes.await[0].as_ref().unwrap().duplicate);
    stored.write(incr("k", 1)).await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(2));
}

#[test]
async fn an_update_that_cannot_merge_is_refused_whole() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let start = Update::new("k")
        .set("text", "x")
        .set("top", i64::MAX)
        .append("list", [1])
        .incr("money", Decimal::ONE);
    coalescer.write(start).await.unwrap();
    let misfits = [
        (incr("k", 1).incr("text", 1), r#"field "text": expected a number, found text"#),
        (
            incr("k", 1).incr("top", 1),
            r#"field "top": overflow: 9223372036854775808 does not fit a 64-bit integer"#,
        ),
        (
            incr("k", 1).add("list", [1]),
            r#"field "list": used as a set, but a pending update uses it as a list"#,
        ),
        (incr("k", 1).incr("money", 0.5), r#"field "money": decimals and floats do not mix"#),
        (
            incr("k", 1).incr("money", Decimal::new(1, 28)).incr("x", f64::NAN),
            r#"field "x": NaN and infinities cannot be stored"#,
        ),
        (
            incr("k", 1).set(("n", "inner"), 1),
            r#"field "n": two operations of this update overlap here"#,
        ),
    ];
    for (update, message) in misfits {
        let error = coalescer.write(update).await.unwrap_err();
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Invalid, message.into()));
    }
    assert_eq!(count(&coalescer, "k").await, None);
    coalescer.write(Update::new("d").set("n", Decimal::from(10u64.pow(18)))).await.unwrap();
    let rounding = coalescer.write(Update::new("d").incr("n", Decimal::new(1, 20))).await;
    assert!(rounding.unwrap_err().to_string().contains("overflow"));
}

#[test]
async fn an_atomic_batch_is_accepted_whole_or_not_at_all() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("text").set("n", "x")).await.unwrap();
    let inner_misfit = [Update::new("b").set("n", "x"), incr("b", 1)];
    for bad in [&[incr("text", 1)][..], &inner_misfit, &[incr("k", 1).id("")]] {
        let error =
            coalescer.write_atomic([&[incr("a", 1).id("x")], bad].concat()).await.unwrap_err();
        assert!(
            error.to_string().starts_with(&format!("update {} of the batch", bad.len())),
            "{error}"
        );
    }
    let receipts = coalescer
        .write_atomic([incr("a", 1).id("x"), incr("a", 1).id("x"), incr("b", 2).id("x")])
        .await;
    assert_eq!(
        Vec::from_iter(receipts.unwrap().iter().map(|receipt| receipt.duplicate)),
        [false, true, false]
    );
    assert_eq!([count(&coalescer, "a").await, count(&coalescer, "b").await], [Some(1), Some(2)]);
}

#[test]
async fn a_full_record_holds_back_only_its_own_writers_and_keeps_their_order() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(HOUR).with(|config| config.max_record_memory = 8000).open().await.unwrap();
    let pause = rig.sink.writes.write().await;
    let item =
        |n: usize| Update::new("big").append("list", [format!("{n}{}", "x".repeat(n * 900))]);
    coalescer.write(item(5)).await.unwrap();
    until("a large patch is flushed early", async || rig.sink.batches().len() == 1).await;
    let results = coalescer
        .with_max_wait(Duration::ZERO)
        .write_batch([item(6), item(4), item(0), incr("other", 1)])
        .await;
    let kinds = Vec::from_iter(
        results.iter().map(|result| result.as_ref().err().map(|error| error.kind())),
    );
    assert_eq!(kinds, [None, Some(ErrorKind::RecordFull), Some(ErrorKind::RecordFull), None]);
    let (results, ()) =
        tokio::join!(coalescer.write_batch([item(4), item(0)]), async { drop(pause) });
    assert!(results.iter().all(Result::is_ok));
    let record = coalescer.get("big").await.unwrap().unwrap();
    let Some(Value::List(items)) = record.get("list") else { panic!("{record:?}") };
    assert_eq!(String::from_iter(items.iter().map(|item| &item.as_str().unwrap()[..1])), "5640");
}

#[test]
async fn eager_sends_the_first_update_at_once_and_then_waits_a_window() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(HOUR).table("live", |table| table.eager = Some(true)).open().await.unwrap();
    let live = RecordId::new("live", "k");
    coalescer.write_atomic([incr(&live, 1), incr("k", 1)]).await.unwrap();
    until("the first is stored", async || coalescer.stats().store_writes == 1).await;
    coalescer.write(incr(&live, 1)).await.unwrap();
    // Were it due at once too, it would go no later than this one.
    coalescer.with_ack(Ack::Stored).write(incr(RecordId::new("live", "later"), 1)).await.unwrap();
    assert_eq!([rig.sink.stored(&live).await, rig.sink.stored("k").await], [Some(1), None]);
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored(&live).await, Some(2));
}

#[test]
async fn flush_ends_while_other_writers_go_on() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(incr("before", 1)).await.unwrap();
    tokio::select! {
        flushed = coalescer.flush() => flushed.unwrap(),
        () = async { loop { coalescer.write(incr("after", 1)).await.unwrap(); } } => {}
    }
    assert_eq!(rig.sink.stored("before").await, Some(1));
}

#[test]
async fn an_update_after_a_pending_deadline_starts_afresh_even_across_a_restart() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write_atomic([incr("k", 1).ttl(ms(20)), incr("gone", 1).ttl(ms(20))]).await.unwrap();
    outlast(ms(20)).await;
    coalescer.write(Update::new("k").set("fresh", true)).await.unwrap();
    drop(coalescer);
    let coalescer = rig.open(HOUR).await;
    coalescer.flush().await.unwrap();
    assert_eq!(
        [fields(&coalescer, "k").await, fields(&coalescer, "gone").await],
        [json!({"fresh": true}), json!(null)]
    );
}

#[test]
async fn a_sink_that_panics_or_hangs_only_delays() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(ms(1)).with(|config| config.store_timeout = ms(500)).open().await.unwrap();
    let pause = rig.sink.writes.write().await;
    coalescer.write(incr("k", 1)).await.unwrap();
    until("the timeout", async || coalescer.stats().in_doubt > 0).await;
    rig.sink.inject(|_| panic!("injected"));
    drop(pause);
    until("the panic", async || {
        coalescer.stats().store_error.as_deref() == Some("the sink panicked")
    })
    .await;
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(1));
}

#[test]
async fn a_second_instance_on_the_directory_is_refused() {
    let rig = Rig::new();
    let first = rig.open(HOUR).await;
    assert_eq!(Coalescer::open(rig.data.path()).await.unwrap_err().kind(), ErrorKind::Locked);
    drop(first);
    Coalescer::open(rig.data.path()).await.unwrap();
}
