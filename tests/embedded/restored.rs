//! A data directory that is an old copy, and a journal from a newer release.

use std::{fs, path::Path};

use coalescer::{Coalescer, ErrorKind, RecordId, repair};
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

use crate::common::{command::*, faulty::*, *};

/// Stores 120 counters in two halves, and gives a copy of the journal from when all were pending.
async fn old_copy(rig: &Rig) -> tempfile::TempDir {
    let (coalescer, copy) = (rig.open(HOUR).await, tempfile::tempdir().unwrap());
    coalescer.write_atomic((0..120).map(|key| incr(key, 1))).await.unwrap();
    fs::create_dir(copy.path().join("journal")).unwrap();
    for segment in rig.segments() {
        fs::copy(&segment, copy.path().join("journal").join(segment.file_name().unwrap())).unwrap();
    }
    coalescer.shutdown(HOUR).await.unwrap();
    copy
}

#[test]
async fn the_start_stops_where_the_store_is_ahead_of_the_journal_unless_it_is_allowed() {
    let rig = Rig::new();
    let copy = old_copy(&rig).await;
    let builder = || Coalescer::builder(copy.path()).shared_sink(rig.sink.clone());
    for _ in 0..2 {
        let error = builder().open().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains("--allow-restored"),
            "{error}"
        );
    }
    assert_eq!(rig.sink.stored(7).await, Some(1));
    builder()
        .with(|it| it.allow_restored = true)
        .open()
        .await
        .unwrap()
        .shutdown(HOUR)
        .await
        .unwrap();
    assert_eq!(rig.sink.stored(7).await, Some(2));
    builder().open().await.unwrap();
}

#[test]
async fn where_the_store_is_silent_at_the_start_it_stops_before_its_first_flush() {
    let rig = Rig::new();
    let copy = old_copy(&rig).await;
    let builder = || {
        Coalescer::builder(copy.path())
            .shared_sink(rig.sink.clone())
            .with(|it| it.store_timeout = ms(300))
    };
    let silence = rig.sink.before_reads.write().await;
    drop(builder().open().await.unwrap());
    let coalescer = builder().open().await.unwrap();
    drop(silence);
    assert!(coalescer.flush().await.unwrap_err().to_string().contains("--allow-restored"));
    assert_eq!(coalescer.write(incr(7, 1)).await.unwrap_err().kind(), ErrorKind::Config);
    assert_eq!(rig.sink.stored(7).await, Some(1));
}

#[test]
async fn a_copy_of_a_stopped_instance_repeats_nothing() {
    let (rig, copy) = (Rig::new(), tempfile::tempdir().unwrap());
    rig.open(HOUR).await.write(incr("k", 5)).await.unwrap();
    fs::create_dir(copy.path().join("journal")).unwrap();
    for segment in rig.segments() {
        fs::copy(&segment, copy.path().join("journal").join(segment.file_name().unwrap())).unwrap();
    }
    rig.open(HOUR).await.shutdown(HOUR).await.unwrap();
    let second = Coalescer::builder(copy.path()).shared_sink(rig.sink.clone()).open().await;
    assert!(second.unwrap_err().to_string().contains("--allow-restored"));
    assert_eq!(rig.sink.stored("k").await, Some(5));
}

#[test]
async fn a_journal_does_not_pass_for_a_copy_where_two_nodes_are_asked_at_once() {
    let (rig, other) = (Rig::new(), RecordId::new("other_node", "k"));
    rig.open(HOUR).await.write_atomic([incr("k", 5), incr(other.clone(), 5)]).await.unwrap();
    let silence = rig.sink.before_reads.write().await;
    let slowness = rig.sink.before_other_reads.write().await;
    let builder = rig.builder(ms(1)).with(|it| it.store_timeout = ms(1000));
    let coalescer = builder.open().await.unwrap();
    drop(silence);
    until("one node has its record", async || rig.sink.stored("k").await == Some(5)).await;
    drop(slowness);
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored(other).await, Some(5));
}

fn write_segment(data: &Path, body: &[u8]) {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let mut segment = [&b"COALESCE"[..], &words(&[2, 1, 0, 0])].concat();
    segment.extend(checksum(&segment, 0).to_le_bytes());
    let (len, sum) = (body.len() as u64, checksum(body, 0));
    let seal = checksum(&words(&[len, sum, segment.len() as u64]), 0);
    fs::create_dir_all(data.join("journal")).unwrap();
    fs::write(
        data.join("journal/0000000000000001.log"),
        [&segment, &words(&[len, sum, seal]), body].concat(),
    )
    .unwrap();
}

#[test]
fn an_entry_from_a_newer_release_is_not_taken_for_damage() {
    let data = tempfile::tempdir().unwrap();
    write_segment(data.path(), &[99, 1, 2]);
    for command in [&["flush"][..], &["journal", "salvage"]] {
        let refused = run(data.path(), command);
        assert!(refused.status == 2 && refused.err.contains("from a newer release"), "{refused:?}");
    }
    write_segment(data.path(), &[0, 128]);
    assert_eq!(
        repair::verify(data.path()).unwrap().gaps[0].cause,
        "a group holds a malformed entry"
    );
}
