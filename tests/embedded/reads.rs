//! Shared and cached reads.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering::SeqCst},
};

use coalescer::{Ack, Coalescer, Read};
use futures::future::join_all;

use crate::common::{faulty::Rig, *};

#[test]
async fn concurrent_reads_share_one_store_read_only_if_asked_to() {
    for (share, store_reads) in [(true, 1), (false, 50)] {
        let rig = Rig::new();
        let coalescer =
            rig.builder(HOUR).with(|config| config.reads.share = share).open().await.unwrap();
        coalescer.write(incr("k", 1)).await.unwrap();
        let held = rig.sink.after_reads.write().await;
        let reads = join_all((0..50).map(|_| count(&coalescer, "k")));
        let release = async {
            until("all have begun", async || coalescer.stats().reads == 50).await;
            drop(held);
        };
        assert_eq!(tokio::join!(reads, release).0, [Some(1); 50]);
        assert_eq!(coalescer.stats().store_reads, store_reads);
    }
}

#[test(flavor = "multi_thread")]
async fn a_hundred_thousand_reads_under_writes_stay_in_the_cache_and_exact() {
    let rig = Rig::new();
    let coalescer = rig
        .builder(ms(1))
        .with(|it| (it.reads.cache, it.reads.refresh) = (1 << 20, ms(100)))
        .open()
        .await
        .unwrap();
    let (begun, acknowledged) = (Arc::new(AtomicI64::new(0)), Arc::new(AtomicI64::new(0)));
    let (writer, counts) = (coalescer.clone(), (begun.clone(), acknowledged.clone()));
    let writer = tokio::spawn(async move {
        loop {
            counts.0.fetch_add(1, SeqCst);
            writer.write(incr("k", 1)).await.unwrap();
            counts.1.fetch_add(1, SeqCst);
        }
    });
    let mut last = 0;
    while coalescer.stats().reads < 100_000 || coalescer.stats().store_writes < 50 {
        let least = acknowledged.load(SeqCst).max(last);
        last = count(&coalescer, "k").await.unwrap_or(0);
        assert!((least..=begun.load(SeqCst)).contains(&last));
    }
    writer.abort();
    let stats = coalescer.stats();
    println!(
        "{} reads made {} store reads, beside {} store writes",
        stats.reads, stats.store_reads, stats.store_writes
    );
    assert!(stats.store_reads < stats.reads / 100, "{stats:?}");
}

#[test]
async fn others_writes_show_after_a_refresh_or_to_a_fresh_read_and_cold_records_leave() {
    let (rig, data) = (Rig::new(), tempfile::tempdir().unwrap());
    let other = Coalescer::builder(data.path())
        .shared_sink(rig.sink.clone())
        .window(ms(0))
        .open()
        .await
        .unwrap();
    let builder = rig
        .builder(ms(0))
        .with(|it| (it.reads.cache, it.reads.refresh, it.reads.cache_rate) = (2000, ms(2000), 0.1));
    let coalescer = builder.open().await.unwrap();
    assert_eq!(count(&coalescer, "k").await, None);
    other.with_ack(Ack::Stored).write(incr("k", 1)).await.unwrap();
    assert_eq!(count(&coalescer, "k").await, None);
    assert!(coalescer.get_with("k", &Read::default().fresh()).await.unwrap().is_some());
    until("it is refreshed", async || count(&coalescer, "k").await == Some(1)).await;
    coalescer.get_many(0..100, &Read::default()).await.unwrap();
    assert!((1000..=2000).contains(&coalescer.stats().cache_bytes));
    until("they cool", async || coalescer.stats().cache_bytes == 0).await;
}

#[test]
async fn a_recovered_flush_that_lands_during_a_shared_read_counts_once() {
    let rig = Rig::new();
    let pause = rig.sink.writes.write().await;
    let coalescer = rig.open(ms(1)).await;
    coalescer.write(incr("k", 1)).await.unwrap();
    until("it is sent", async || !rig.sink.batches().is_empty()).await;
    drop(coalescer);
    let coalescer = rig.builder(ms(1)).with(|it| it.reads.share = true).open().await.unwrap();
    let held = rig.sink.before_reads.write().await;
    let mut read = std::pin::pin!(count(&coalescer, "k"));
    assert!(futures::poll!(&mut read).is_pending());
    drop(pause);
    coalescer.flush().await.unwrap();
    drop(held);
    assert_eq!(read.await, Some(1));
}
