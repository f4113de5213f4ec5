//! An id is remembered for all of its horizon, in memory or on disk.

use std::path::PathBuf;

use coalescer::{Builder, Coalescer, ErrorKind, Update};

use crate::common::{faulty::*, *};

/// Its memory holds 8,192 ids, and 3,072 go to disk at a time.
fn small(rig: &Rig) -> Builder {
    rig.builder(ms(5)).max_memory(1 << 20)
}

fn id_files(rig: &Rig) -> Vec<PathBuf> {
    let all = std::fs::read_dir(rig.data.path().join("journal")).unwrap();
    all.map(|it| it.unwrap().path())
        .filter(|it| it.extension().is_some_and(|it| it == "ids"))
        .collect()
}

/// Gives how many were duplicates.
async fn send(coalescer: &Coalescer, ids: std::ops::Range<u32>) -> usize {
    let mut duplicates = 0;
    for ids in Vec::from_iter(ids).chunks(1000) {
        let results =
            coalescer.write_batch(ids.iter().map(|id| incr("k", 1).id(id.to_string()))).await;
        duplicates += results.into_iter().filter(|it| it.as_ref().unwrap().duplicate).count();
    }
    duplicates
}

#[test]
async fn ids_and_answers_outlast_their_room_in_memory_and_a_restart() {
    let rig = Rig::new();
    let coalescer = small(&rig).open().await.unwrap();
    let take = || Update::new("stock").take("n", 1).id("order");
    coalescer.write(incr("stock", 1)).await.unwrap();
    assert_eq!(coalescer.write(take()).await.unwrap().granted(), Some(true));
    assert_eq!(send(&coalescer, 0..40_000).await, 0);
    assert_eq!(send(&coalescer, 0..5_000).await, 5_000);
    drop(coalescer);
    assert!(id_files(&rig).len() >= 10);

    let coalescer = small(&rig).open().await.unwrap();
    assert_eq!(send(&coalescer, 0..41_000).await, 40_000);
    let again = coalescer.write(take()).await.unwrap();
    assert_eq!((again.duplicate, again.granted()), (true, Some(true)));
    let other = coalescer.write(incr("k", -70).id("17")).await.unwrap_err();
    assert_eq!((other.kind(), count(&coalescer, "k").await), (ErrorKind::Invalid, Some(41_000)));
}

#[test]
async fn an_answer_reaches_an_id_that_went_to_disk_while_the_store_was_down() {
    let rig = Rig::new();
    let coalescer = small(&rig).open().await.unwrap();
    let take = || Update::new("stock").take("n", 1).id("order");
    rig.sink.inject(|flush| down().filter(|_| *flush.record() == "stock".into()));
    let first = coalescer.try_write(take()).unwrap();
    send(&coalescer, 0..12_000).await;
    rig.sink.heal();
    assert_eq!(first.await.unwrap().granted(), Some(false));
    drop(coalescer);
    let coalescer = small(&rig).open().await.unwrap();
    let again = coalescer.write(take()).await.unwrap();
    assert_eq!((again.duplicate, again.granted()), (true, Some(false)));
}

#[test]
async fn past_the_cap_writers_are_refused_and_nothing_is_forgotten() {
    for cap in [2, 12_000] {
        let rig = Rig::new();
        let coalescer = small(&rig).with(|config| config.max_ids = cap).open().await.unwrap();
        send(&coalescer, 0..cap).await;
        let refusal = coalescer.try_write(incr("k", 1).id("more")).unwrap_err();
        assert!(refusal.kind() == ErrorKind::BufferFull && refusal.to_string().contains("max_ids"));
        assert_eq!(send(&coalescer, 0..cap).await, cap as usize);
        coalescer.write(incr("k", 1)).await.unwrap();
        assert_eq!(count(&coalescer, "k").await, Some(i64::from(cap) + 1));
    }
}

#[test]
async fn files_of_ids_go_with_the_horizon() {
    let rig = Rig::new();
    send(&small(&rig).open().await.unwrap(), 0..12_000).await;
    assert!(!id_files(&rig).is_empty());
    let coalescer = small(&rig).with(|config| config.id_horizon = ms(1000)).open().await.unwrap();
    until("they are removed", async || id_files(&rig).is_empty()).await;
    assert_eq!(send(&coalescer, 0..10).await, 0);
}

#[test]
async fn a_damaged_file_of_ids_lets_no_resend_count_twice() {
    let rig = Rig::new();
    send(&small(&rig).open().await.unwrap(), 0..12_000).await;
    let path = id_files(&rig).into_iter().min().unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&path, &bytes).unwrap();
    let coalescer = small(&rig).open().await.unwrap();
    let results = coalescer.write_batch((0..3000).map(|id| incr("k", 1).id(id.to_string()))).await;
    for result in results {
        assert!(result.map_or_else(|it| it.kind() == ErrorKind::InDoubt, |it| it.duplicate));
    }
    drop(coalescer);

    bytes[100] ^= 1;
    std::fs::write(&path, &bytes).unwrap();
    let error = small(&rig).open().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains(".ids"), "{error}");
}
