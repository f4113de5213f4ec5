//! What busy answers and sick nodes do to the pace of flushes.

use std::time::Instant;

use coalescer::{Ack, ErrorKind, RecordId, Update, sink::Outcome};

use crate::common::{faulty::*, *};

fn keep_busy(rig: &Rig, key: &'static str) {
    rig.sink.inject(move |flush| {
        (flush.record().key == key.into()).then_some(Fault::Answer(Outcome::Busy))
    });
}

#[test]
async fn a_busy_record_widens_its_window_travels_apart_and_narrows_again() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(ms(2)).with(|config| config.max_window = ms(64)).open().await.unwrap();
    keep_busy(&rig, "hot");
    let (started, stored) = (Instant::now(), coalescer.with_ack(Ack::Stored));
    coalescer.write(incr("hot", 1)).await.unwrap();
    until("a busy answer", async || coalescer.stats().busy > 0).await;
    while coalescer.stats().busy < 8 {
        stored.write(incr("cold", 1)).await.unwrap();
    }
    // Each wait is at least half of a window that doubles from 4 to 64 ms.
    assert!(started.elapsed() >= ms(2 + 4 + 8 + 16 + 3 * 32));
    let stats = coalescer.stats();
    assert_eq!((stats.widened_records, stats.open_breakers, stats.store_error), (1, 0, None));
    assert!(rig.sink.batches().iter().all(|batch| batch.len() == 1));
    rig.sink.heal();
    until("it narrows", async || {
        stored.write(incr("hot", 0)).await.is_ok() && coalescer.stats().widened_records == 0
    })
    .await;
    assert_eq!(rig.sink.stored("hot").await, Some(1));
}

#[test]
async fn when_memory_runs_short_the_busy_records_writers_wait_first() {
    let rig = Rig::new();
    let coalescer = rig
        .builder(ms(1))
        .max_memory(1 << 20)
        .table("slow", |table| table.window = Some(HOUR))
        .open()
        .await
        .unwrap();
    keep_busy(&rig, "hot");
    let item = |record: RecordId, size| Update::new(record).append("list", ["x".repeat(size)]);
    coalescer.write(incr("hot", 1)).await.unwrap();
    until("a busy answer", async || coalescer.stats().busy > 0).await;
    coalescer.write_atomic([item("hot".into(), 20_000), item("hot".into(), 20_000)]).await.unwrap();
    coalescer.write(item("hot".into(), 20_000)).await.unwrap();
    coalescer
        .write_atomic((0..6).map(|key| item(RecordId::new("slow", key), 90_000)))
        .await
        .unwrap();
    coalescer.write(item(RecordId::new("slow", 0), 20_000)).await.unwrap();
    assert_eq!(
        coalescer.try_write(item("hot".into(), 20_000)).unwrap_err().kind(),
        ErrorKind::RecordFull
    );
}

#[test]
async fn a_sick_node_stops_no_other_and_comes_back_on_a_ramp() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    rig.sink.inject(|flush| down().filter(|_| &*flush.record().table == "other_node"));
    coalescer
        .write_atomic((0..2000).map(|key| incr(RecordId::new("other_node", key), 1)))
        .await
        .unwrap();
    until("the breaker opens", async || coalescer.stats().open_breakers == 1).await;
    coalescer.with_ack(Ack::Stored).write(incr("healthy", 1)).await.unwrap();
    let before = rig.sink.batches().len();
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    let sizes = Vec::from_iter(rig.sink.batches()[before..].iter().map(Vec::len));
    assert!(
        sizes[..3] == [4; 3] && sizes.windows(2).take(8).all(|pair| pair[1] <= 2 * pair[0]),
        "{sizes:?}"
    );
    assert_eq!(coalescer.stats().store_writes, 2001);
}

#[test]
async fn the_cap_on_writes_a_second_holds() {
    let rig = Rig::new();
    let coalescer = rig
        .builder(ms(1))
        .with(|config| config.max_writes_per_second = Some(400))
        .open()
        .await
        .unwrap();
    let started = Instant::now();
    coalescer.write_atomic((0..220).map(|key| incr(key, 1))).await.unwrap();
    coalescer.flush().await.unwrap();
    assert!(started.elapsed() >= ms(500), "20 go at once, and 200 take half a second");
    assert_eq!(coalescer.stats().store_writes, 220);
}
