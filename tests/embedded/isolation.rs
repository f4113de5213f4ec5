//! One table's or record's trouble reaches no other.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use coalescer::{
    Ack, Coalescer, ErrorKind, Read, RecordId, Update,
    sink::{Conflict, Outcome, Rejection},
};

use crate::common::{faulty::*, *};

fn row(table: &str, key: i64, bytes: usize) -> Update {
    Update::new(key).table(table).set("text", "x".repeat(bytes))
}

/// Writes rows until one is refused.
async fn fill(coalescer: &Coalescer, table: &str, bytes: usize) -> (i64, coalescer::Error) {
    let impatient = coalescer.with_ack(Ack::Buffered).with_max_wait(ms(500));
    for key in 0.. {
        if let Err(error) = impatient.write(row(table, key, bytes)).await {
            return (key, error);
        }
    }
    unreachable!()
}

#[test]
async fn stuck_tables_that_fill_memory_leave_room_and_a_window_for_another() {
    let rig = Rig::new();
    let builder =
        || rig.builder(ms(1)).max_memory(8 << 20).table("slow", |it| it.window = Some(HOUR));
    rig.sink.inject(|flush| down().filter(|_| flush.record().table.starts_with("stuck")));
    let coalescer = builder().open().await.unwrap();
    // These are all sealed at once, as many are on a busy machine.
    coalescer.write_atomic((100_000..104_000).map(|key| row("stuck", key, 1000))).await.unwrap();
    let (rows, error) = fill(&coalescer, "stuck", 1000).await;
    assert!(rows > 0 && error.to_string().contains("max_memory"), "{rows}: {error}");
    fill(&coalescer, "stuck too", 1000).await;
    drop(coalescer);

    let coalescer = builder().open().await.unwrap().with_max_wait(ms(0));
    until("it fails", async || coalescer.stats().store_error.is_some()).await;
    for key in 0..20 {
        let batch = [row("stuck", -1, 1000), row("b", key, 10_000)];
        let results = coalescer.write_batch(batch).await;
        assert_eq!(results[0].as_ref().unwrap_err().kind(), ErrorKind::BufferFull);
        results[1].as_ref().unwrap();
        until("it is stored", async || coalescer.stats().store_writes > key as u64).await;
    }
    for _ in 0..20 {
        coalescer.write(incr(RecordId::new("slow", 0), 1)).await.unwrap();
        coalescer.write(row("stuck", -1, 1000)).await.unwrap_err();
    }
    // What `b` has added can end the windows once more.
    let flushes = rig.sink.sizes_of_batches_with(|flush| &*flush.record().table == "slow");
    assert!(flushes.len() <= 1, "it still merges: {flushes:?}");
}

#[test]
async fn one_tables_dead_letters_keep_to_their_cap_and_stop_that_table_alone() {
    const CAP: u64 = 1 << 20;
    let rig = Rig::new();
    let builder = || rig.builder(HOUR).max_memory(8 << 20).with(|it| it.max_dead_letters = CAP);
    let rejects = Arc::new(AtomicU64::new(1));
    let is_on = rejects.clone();
    rig.sink.inject(move |flush| {
        let is_bad = flush.patch().to_string().contains("xx") && is_on.load(SeqCst) == 1;
        is_bad.then(|| Fault::Answer(Outcome::Rejected(Rejection::new("a check fails"))))
    });
    let mut coalescer = builder().open().await.unwrap();
    coalescer.write_atomic((0..200).map(|key| row("a", key, 20_000))).await.unwrap();
    for round in 0..2 {
        assert!(coalescer.flush().await.unwrap_err().to_string().contains("max_dead_letters"));
        let refusal = coalescer.write(row("a", -1, 1)).await.unwrap_err();
        assert!(refusal.to_string().contains("max_dead_letters, and table \"a\""), "{refusal}");
        let stats = coalescer.stats();
        assert!((40..=CAP / 20_000).contains(&stats.dead_letters), "{stats:?}");
        assert_eq!(stats.dead_letters + stats.pending_records, 200 + round);
        coalescer.write_atomic([row("b", round as i64, 100), incr("good", 1)]).await.unwrap();
        coalescer.flush().await.unwrap_err();
        assert_eq!(
            coalescer.stats().dead_letters,
            stats.dead_letters + 1,
            "b has room for its own"
        );
        drop(coalescer);
        coalescer = builder().open().await.unwrap();
    }
    assert_eq!(rig.sink.stored("good").await, Some(2));
    rejects.store(0, SeqCst);
    while coalescer.flush().await.is_err() || coalescer.stats().dead_letters > 0 {
        let ids = Vec::from_iter(coalescer.dead_letters(0, usize::MAX).iter().map(|it| it.id));
        coalescer.retry_dead_letters(&ids).await.unwrap();
    }
    let how = Read::default();
    let rows = coalescer.get_many((0..200).map(|key| RecordId::new("a", key)), &how);
    assert_eq!(rows.await.unwrap().iter().flatten().count(), 200, "nothing was lost");
}

#[test]
async fn forbidden_records_share_no_batch_with_fresh_ones() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await;
    rig.sink.inject(|flush| down().filter(|_| flush.record().key < 0.into()));
    coalescer.write_atomic((-200..0).map(|key| incr(key, 1))).await.unwrap();
    until("the breaker opens", async || coalescer.stats().open_breakers == 1).await;
    coalescer.with_ack(Ack::Stored).write_atomic((0..1000).map(|key| incr(key, 1))).await.unwrap();
    assert_eq!(rig.sink.sizes_of_batches_with(|flush| flush.record().key >= 0.into()), [1000]);
}

#[test]
async fn a_record_that_the_store_calls_huge_travels_apart() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("huge").add("members", 0..20_000)).await.unwrap();
    coalescer.flush().await.unwrap();
    coalescer
        .write_atomic([incr("a", 1), Update::new("huge").add("members", [-1]), incr("b", 1)])
        .await
        .unwrap();
    coalescer.flush().await.unwrap();
    let mut sizes = Vec::from_iter(rig.sink.batches()[1..].iter().map(Vec::len));
    sizes.sort_unstable();
    assert_eq!(sizes, [1, 2]);
}

#[test]
async fn a_large_update_is_served_in_its_turn_among_small_ones() {
    let rig = Rig::new();
    let builder = rig.builder(ms(1)).max_memory(4 << 20).with(|it| it.max_batch = 50);
    let coalescer = builder.open().await.unwrap().with_ack(Ack::Buffered);
    let pause = rig.sink.writes.write().await;
    fill(&coalescer, "t", 1000).await;
    let admitted = AtomicU64::new(0);
    let small = async |writer: i64| {
        for key in (1_000_000 * writer..).skip(1_000_000) {
            coalescer.write(row("t", key, 1000)).await.unwrap();
            admitted.fetch_add(1, SeqCst);
        }
    };
    let large = async {
        tokio::task::yield_now().await;
        let mut write = std::pin::pin!(coalescer.write(row("t", -1, 1_000_000)));
        assert!(futures::poll!(&mut write).is_pending());
        drop(pause);
        write.await.unwrap();
    };
    tokio::select! {
        biased;
        () = large => {}
        _ = futures::future::join_all((0..8).map(small)) => unreachable!(),
    }
    assert!(admitted.load(SeqCst) < 100, "{admitted:?} later ones got in first");
}

#[test]
async fn a_full_buffer_of_rejected_or_orphaned_counters_comes_to_an_end() {
    let orphan = Outcome::Conflict(Conflict::new(Rejection::new("no parent"), [].into()));
    for refusal in [Outcome::Rejected(Rejection::new("a check fails")), orphan] {
        let rig = Rig::new();
        let coalescer = rig.builder(ms(1)).max_memory(1 << 20).open().await.unwrap();
        let pause = rig.sink.writes.write().await;
        let impatient = coalescer.with_ack(Ack::Buffered).with_max_wait(ms(300));
        let mut keys = 0;
        while impatient.write(incr(keys, 1)).await.is_ok() {
            keys += 1;
        }
        rig.sink
            .inject(move |flush| flush.cancels().is_none().then(|| Fault::Answer(refusal.clone())));
        drop(pause);
        until("all are dead letters", async || {
            let ids = Vec::from_iter(coalescer.dead_letters(0, usize::MAX).iter().map(|it| it.id));
            coalescer.drop_dead_letters(&ids).await.unwrap();
            coalescer.stats().dead_letters_made == keys as u64
        })
        .await;
    }
}

#[test]
async fn beside_a_stuck_table_a_waiting_update_holds_up_none_that_fit() {
    let rig = Rig::new();
    let coalescer = rig.builder(ms(1)).max_memory(1 << 20).open().await.unwrap();
    let stored = coalescer.with_ack(Ack::Stored);
    stored.write(row("stuck", -1, 1)).await.unwrap();
    rig.sink.inject(|flush| down().filter(|_| &*flush.record().table == "stuck"));
    fill(&coalescer, "stuck", 20_000).await;
    let mixed = coalescer.write_batch([row("stuck", -2, 60_000), incr(RecordId::new("b", 1), 1)]);
    let large = coalescer.write(row("b", 2, 200_000));
    let small = async {
        stored.write(row("b", 3, 100)).await.unwrap();
        until("the batch's other part", async || {
            rig.sink.stored(RecordId::new("b", 1)).await.is_some()
        })
        .await;
    };
    tokio::select! {
        biased;
        results = futures::future::join(mixed, large) => panic!("{results:?}"),
        () = small => {}
    }
}

#[test]
async fn flushes_under_way_take_the_same_memory_after_a_restart() {
    let rig = Rig::new();
    rig.sink.inject(|_| down());
    let coalescer = rig.open(ms(1)).await;
    let updates = (0..100).flat_map(|key| [row("t", key, 100), incr(key, 1)]);
    coalescer.write_atomic(updates).await.unwrap();
    until("all are sealed", async || coalescer.stats().unavailable >= 200).await;
    let before = coalescer.stats().memory_bytes;
    drop(coalescer);
    assert_eq!(rig.open(HOUR).await.stats().memory_bytes, before);
}
