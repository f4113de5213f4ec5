//! Failures that users of other write buffers have reported.

use coalescer::{Ack, ErrorKind, Key, Update, sink::Outcome};
use futures::FutureExt;
use serde_json::json;

use crate::common::{faulty::*, *};

#[test]
async fn an_update_during_a_flush_is_stored_by_the_next() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    let pause = rig.sink.writes.write().await;
    coalescer.write(incr("k", 1)).await.unwrap();
    until("the flush starts", async || rig.sink.batches().len() == 1).await;
    coalescer.write(incr("k", 10)).await.unwrap();
    coalescer.write(incr("later", 1)).await.unwrap();
    let flushes_of = |key: &str| {
        rig.sink.batches().concat().iter().filter(|it| *it.record() == key.into()).count()
    };
    until("a later record is sent", async || flushes_of("later") == 1).await;
    assert_eq!(flushes_of("k"), 1, "one flush under way at most");
    drop(pause);
    until("both are stored", async || rig.sink.stored("k").await == Some(11)).await;
    assert_eq!(flushes_of("k"), 2);
}

#[test]
async fn a_lost_reply_counts_once_at_both_hops() {
    let rig = Rig::new();
    let mut losses = 0..3;
    rig.sink.inject(move |_| losses.next().map(|_| Fault::LoseReply));
    for is_resend in [false, true] {
        let coalescer = rig.open(ms(1)).await;
        assert_eq!(coalescer.write(incr("k", 5).id("a")).await.unwrap().duplicate, is_resend);
        assert!(coalescer.write(incr("k", 5).id("a")).await.unwrap().duplicate);
        coalescer.shutdown(HOUR).await.unwrap();
    }
    assert_eq!((rig.sink.stored("k").await, rig.sink.batches().len()), (Some(5), 4));
}

#[test]
async fn retries_outlast_an_outage() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    rig.sink.inject(|_| down());
    let mut sent = 0;
    while coalescer.stats().open_breakers == 0 || rig.sink.batches().len() < 8 {
        coalescer.write_atomic((0..20).map(|key| incr(key, 1))).await.unwrap();
        sent += 1;
    }
    assert_eq!(coalescer.stats().store_error.as_deref(), Some("injected outage"));
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    for key in 0..20 {
        assert_eq!(rig.sink.stored(key).await, Some(sent));
    }
    let stats = coalescer.stats();
    assert_eq!((stats.dead_letters, stats.store_error), (0, None));
}

#[test]
async fn the_newer_value_stands_after_an_older_flush_is_retried() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    rig.sink.inject(|_| Some(Fault::Answer(Outcome::InDoubt("injected".into()))));
    coalescer.write(Update::new("k").set("n", 1)).await.unwrap();
    until("the first try", async || !rig.sink.batches().is_empty()).await;
    coalescer.write(Update::new("k").set("n", 2)).await.unwrap();
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.inner.write(&rig.sink.batches()[0]).await, [Outcome::Applied]);
    assert_eq!(rig.sink.stored("k").await, Some(2));
}

#[test]
async fn a_delete_discards_what_came_before_it() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write_atomic([incr("a", 100), incr("b", 100).set("other", 1)]).await.unwrap();
    coalescer.flush().await.unwrap();
    let set = |n| Update::new("a").set("n", n);
    for update in
        [set(1), set(2), Update::new("a").delete(), Update::new("b").delete(), incr("b", 3)]
    {
        coalescer.write(update).await.unwrap();
    }
    coalescer.flush().await.unwrap();
    assert_eq!(
        [fields(&coalescer, "a").await, fields(&coalescer, "b").await],
        [json!(null), json!({"n": 3})]
    );
}

#[test]
async fn a_record_updated_without_pause_is_still_flushed() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(20)).await;
    until("five flushes", async || {
        coalescer.write(incr("k", 1)).await.unwrap();
        coalescer.stats().store_writes >= 5
    })
    .await;
    assert!(rig.sink.stored("k").await >= Some(5));
}

#[test]
async fn memory_stays_under_its_cap_while_the_store_is_down() {
    let rig = Rig::new();
    let coalescer = rig.builder(HOUR).max_memory(1 << 20).open().await.unwrap();
    let pause = rig.sink.writes.write().await;
    let (impatient, mut keys) = (coalescer.with_max_wait(ms(200)), 0);
    let big = |key| incr(key, 1).set("text", "x".repeat(20_000));
    let error = loop {
        match impatient.write(big(keys)).await {
            Ok(_) => keys += 1,
            Err(error) => break error,
        }
    };
    assert_eq!((error.kind(), error.retry_after().is_some()), (ErrorKind::BufferFull, true));
    assert!((45..=52).contains(&keys) && coalescer.stats().memory_bytes <= 1 << 20, "{keys}");
    assert_eq!(coalescer.try_write(big(keys)).unwrap_err().kind(), ErrorKind::BufferFull);
    let mut waiting = Box::pin(coalescer.write(big(keys)));
    assert!((&mut waiting).now_or_never().is_none());
    drop(pause);
    waiting.await.unwrap();
    coalescer.flush().await.unwrap();
    for key in 0..=keys {
        assert_eq!(rig.sink.stored(key).await, Some(1));
    }
}

#[test]
async fn each_record_of_a_batch_gets_its_own_result() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("bad").set("n", "text")).await.unwrap();
    coalescer.flush().await.unwrap();
    rig.sink.inject(|flush| {
        (flush.record().key == "busy".into()).then_some(Fault::Answer(Outcome::Busy))
    });
    drop(coalescer);
    let coalescer = rig.open(ms(5)).await;
    coalescer.write_atomic(["good", "bad", "busy"].map(|key| incr(key, 1))).await.unwrap();
    until("two are settled", async || coalescer.stats().pending_records == 1).await;
    assert_eq!(rig.sink.batches()[1].len(), 3);
    assert_eq!([rig.sink.stored("good").await, rig.sink.stored("busy").await], [Some(1), None]);
    let letters = coalescer.dead_letters(0, 10);
    assert_eq!(
        Vec::from_iter(letters.iter().map(|letter| &letter.record.key)),
        [&Key::from("bad")]
    );
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert_eq!([rig.sink.stored("good").await, rig.sink.stored("busy").await], [Some(1), Some(1)]);
}

#[test]
async fn two_instances_write_the_same_rows_in_different_orders() {
    let store = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/shared.db", store.path().display());
    let instance = async |sign: i64| {
        let data = tempfile::tempdir().unwrap();
        let coalescer = coalescer::Coalescer::builder(data.path())
            .sink_url(&url)
            .window(ms(1))
            .open()
            .await
            .unwrap();
        for _ in 0..20 {
            coalescer
                .with_ack(Ack::Stored)
                .write_atomic((-20..=20).map(|key| incr(key * sign, 1)))
                .await
                .unwrap();
        }
        (coalescer, data)
    };
    let ((coalescer, _data), _) = tokio::join!(instance(1), instance(-1));
    for key in -20..=20 {
        assert_eq!(count(&coalescer, key).await, Some(40));
    }
}

#[test]
async fn batches_stay_full_among_deletes() {
    let rig = Rig::new();
    let coalescer = rig.builder(HOUR).with(|config| config.max_batch = 100).open().await.unwrap();
    let update = |key| if key % 5 == 0 { Update::new(key).delete() } else { incr(key, 1) };
    coalescer.write_atomic((0..500).map(update)).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(Vec::from_iter(rig.sink.batches().iter().map(Vec::len)), [100; 5]);
}

#[test]
async fn a_stop_with_updates_pending_ends_at_its_deadline_and_loses_nothing() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let pause = rig.sink.writes.write().await;
    coalescer.with_ack(Ack::Buffered).write(incr("k", 1)).await.unwrap();
    let waiting = coalescer.with_ack(Ack::Stored).try_write(incr("k", 1)).unwrap();
    assert_eq!(coalescer.shutdown(ms(50)).await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(coalescer.write(incr("k", 1)).await.unwrap_err().kind(), ErrorKind::Closed);
    drop(pause);
    rig.open(HOUR).await.shutdown(HOUR).await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(2));
}

#[test]
async fn an_increment_leaves_the_expiry_alone() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await.with_ack(Ack::Stored);
    let mut expiries = Vec::new();
    for update in [incr("k", 1).ttl(HOUR), incr("k", 1)] {
        coalescer.write(update).await.unwrap();
        expiries.push(coalescer.get("k").await.unwrap().unwrap().expires_at().unwrap());
    }
    assert_eq!(expiries[0], expiries[1]);
}

#[test]
async fn a_dropped_future_leaves_a_whole_update_or_none_and_leaks_nothing() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(HOUR).max_memory(64 << 10).open().await.unwrap().with_ack(Ack::Stored);
    let pause = rig.sink.writes.write().await;
    for key in 0..200 {
        assert!(
            coalescer.write(incr(key, 1).set("text", "x".repeat(1000))).now_or_never().is_none()
        );
    }
    drop(pause);
    coalescer.flush().await.unwrap();
    let mut whole = 0;
    for key in 0..200 {
        let record = coalescer.get(key).await.unwrap();
        whole +=
            record.inspect(|record| assert_eq!(record.fields().count(), 2)).iter().len() as u64;
    }
    let stats = coalescer.stats();
    assert!((1..200).contains(&whole));
    assert_eq!((stats.accepted, stats.memory_bytes), (whole, 0));
}

#[test]
async fn a_flush_in_the_middle_of_a_read_counts_once() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    for (total, gate) in [(1, &rig.sink.before_reads), (2, &rig.sink.after_reads)] {
        coalescer.write(incr("k", 1)).await.unwrap();
        let (pause, mut read) = (gate.write().await, Box::pin(count(&coalescer, "k")));
        assert!(tokio::time::timeout(ms(50), &mut read).await.is_err());
        coalescer.flush().await.unwrap();
        drop(pause);
        assert_eq!(read.await, Some(total));
    }
}
