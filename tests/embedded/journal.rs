//! The journal on a real disk: torn tails, damage, reclaim and the store's name.

use std::fs;

use coalescer::{Coalescer, ErrorKind, RecordId, Update, repair, sink::Outcome};

use crate::common::{faulty::*, *};

/// A journal as a crash leaves it, with one group for each of ten updates. Gives where each ends.
async fn crashed(
    rig: &Rig,
    mut after: impl AsyncFnMut(&Coalescer, i64),
) -> (std::path::PathBuf, Vec<u8>, Vec<usize>) {
    let coalescer = rig.open(HOUR).await;
    let (path, mut ends) = (rig.segments().remove(0), Vec::new());
    for key in 0..10 {
        coalescer.write(incr(key, 1).set("mark", format!("MARK{key}"))).await.unwrap();
        after(&coalescer, key).await;
    }
    let mut bytes = fs::read(&path).unwrap();
    // A little of the padding is enough.
    bytes.truncate(4096);
    for key in 0..10 {
        ends.push(
            bytes.windows(5).position(|window| window == format!("MARK{key}").as_bytes()).unwrap()
                + 5,
        );
    }
    drop(coalescer);
    restore(rig, &path, &bytes);
    (path, bytes, ends)
}

fn restore(rig: &Rig, path: &std::path::Path, bytes: &[u8]) {
    rig.segments().iter().for_each(|segment| fs::remove_file(segment).unwrap());
    fs::write(path, bytes).unwrap();
}

#[test]
async fn a_torn_tail_is_cut_wherever_it_tears() {
    let rig = Rig::new();
    let (path, bytes, ends) = crashed(&rig, async |_, _| ()).await;
    for cut in ends[9] - 40..ends[9] {
        for filler in [&[][..], &[0; 4096], &[0xa5; 100]] {
            restore(&rig, &path, &[&bytes[..cut], filler].concat());
            let report = repair::verify(rig.data.path()).unwrap();
            assert_eq!(
                (report.pending_records, report.gaps, report.torn_bytes > 0),
                (9, vec![], true)
            );
        }
    }
    let coalescer = rig.open(HOUR).await;
    coalescer.write(incr(9, 5)).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!([rig.sink.stored(8).await, rig.sink.stored(9).await], [Some(1), Some(5)]);
}

#[test]
async fn damage_to_any_byte_before_the_last_group_is_found() {
    let rig = Rig::new();
    let (path, bytes, ends) = crashed(&rig, async |_, _| ()).await;
    for offset in 0..ends[8] {
        let mut damaged = bytes.clone();
        damaged[offset] ^= 0x10;
        restore(&rig, &path, &damaged);
        match repair::verify(rig.data.path()) {
            Ok(report) => {
                assert!(report.gaps[0].file == path && report.gaps[0].offset <= offset as u64)
            }
            Err(error) => {
                assert!((8..16).contains(&offset) && error.to_string().contains("format version"))
            }
        }
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
}

#[test]
async fn damage_stops_the_start_and_salvage_keeps_the_rest() {
    let rig = Rig::new();
    let (path, mut bytes, ends) = crashed(&rig, async |_, _| ()).await;
    bytes[ends[4] - 1] ^= 1;
    restore(&rig, &path, &bytes);
    let error = rig.builder(HOUR).open().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains(&format!("{} at offset", path.display())), "{error}");

    let report = repair::salvage(rig.data.path()).unwrap();
    assert_eq!((report.gaps.len(), report.pending_records, report.dead_letters), (1, 9, 0));
    assert_eq!(fs::read(path.with_extension("log.damaged")).unwrap(), bytes);
    rig.open(HOUR).await.shutdown(HOUR).await.unwrap();
    for key in 0..10 {
        assert_eq!(rig.sink.stored(key).await, (key != 4).then_some(1));
    }
}

#[test]
async fn salvage_never_sends_again_what_a_gap_may_have_stored() {
    let rig = Rig::new();
    let flush = async |coalescer: &Coalescer, key| {
        if key == 2 {
            coalescer.flush().await.unwrap()
        }
    };
    let (path, mut bytes, ends) = crashed(&rig, flush).await;
    bytes[ends[2] + 8..ends[3]].fill(0);
    bytes[ends[2] + 40..ends[3]].fill(1);
    restore(&rig, &path, &bytes);
    repair::salvage(rig.data.path()).unwrap();
    let coalescer = rig.open(HOUR).await;
    coalescer.flush().await.unwrap();
    for key in 0..10 {
        assert_eq!(rig.sink.stored(key).await, (key != 3).then_some(1), "{key}");
    }
    assert_eq!(coalescer.dead_letters(0, 10).len(), 3);
}

#[test]
async fn a_quiet_journal_proves_its_last_update() {
    let rig = Rig::new();
    let rest = async |_: &Coalescer, key| {
        if key == 9 {
            let is_followed = async || {
                let bytes = fs::read(&rig.segments()[0]).unwrap();
                let mark = bytes.windows(5).position(|window| window == b"MARK9").unwrap();
                // Its own group ends within a header's length of the mark.
                bytes[mark + 5 + 24..].iter().any(|&byte| byte != 0)
            };
            until("an empty group follows", is_followed).await;
        }
    };
    let (path, mut bytes, ends) = crashed(&rig, rest).await;
    bytes[ends[9] - 1] ^= 1;
    restore(&rig, &path, &bytes);
    assert_eq!(repair::verify(rig.data.path()).unwrap().gaps.len(), 1);
}

#[test]
async fn a_record_that_never_flushes_pins_no_segment() {
    let rig = Rig::new();
    let coalescer = rig.builder(ms(1)).max_journal(256 << 10).open().await.unwrap();
    rig.sink.inject(|flush| {
        (flush.record().key == "stuck".into()).then_some(Fault::Answer(Outcome::Busy))
    });
    for _ in 0..400 {
        coalescer
            .write_atomic([incr("stuck", 1), Update::new("other").set("text", "x".repeat(4000))])
            .await
            .unwrap();
        let size: u64 =
            rig.segments().iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
        assert!(size < 64 << 10, "{size}");
    }
    drop(coalescer);
    rig.sink.heal();
    rig.open(HOUR).await.shutdown(HOUR).await.unwrap();
    assert_eq!(rig.sink.stored("stuck").await, Some(400));
}

#[test]
async fn pending_updates_go_only_to_the_store_and_mapping_they_were_meant_for() {
    let rig = Rig::new();
    rig.open(HOUR).await.write(incr(RecordId::new("t", 1), 1)).await.unwrap();
    let elsewhere = || {
        Coalescer::builder(rig.data.path())
            .sink_url(format!("sqlite://{}/other.db", rig.data.path().display()))
    };
    let remapped =
        Coalescer::builder(rig.data.path()).table("t", |table| table.key = vec!["id".into()]);
    for builder in [elsewhere(), remapped] {
        let error = builder.open().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains("--change-store"),
            "{error}"
        );
    }
    let coalescer = elsewhere().with(|config| config.change_store = true).open().await.unwrap();
    assert_eq!(count(&coalescer, RecordId::new("t", 1)).await, Some(1));
    coalescer.shutdown(HOUR).await.unwrap();
    assert_eq!(count(&rig.open(HOUR).await, RecordId::new("t", 1)).await, None);
}

#[test]
async fn a_restored_directory_never_has_new_updates_taken_for_duplicates() {
    let rig = Rig::new();
    drop(rig.open(HOUR).await);
    let path = rig.segments().remove(0);
    let backup = fs::read(&path).unwrap();
    for total in 1..=2 {
        restore(&rig, &path, &backup);
        let coalescer = rig.open(HOUR).await;
        coalescer.write(incr("k", 1)).await.unwrap();
        coalescer.shutdown(HOUR).await.unwrap();
        assert_eq!(rig.sink.stored("k").await, Some(total));
    }
}

#[test]
async fn padding_is_neither_damage_nor_a_torn_write_in_any_segment() {
    let rig = Rig::new();
    let (path, bytes, _) = crashed(&rig, async |_, _| ()).await;
    assert!(bytes.ends_with(&[0; 1000]));
    assert_eq!(repair::verify(rig.data.path()).unwrap().torn_bytes, 0);

    // A link keeps the segment that the closing checkpoint removes, as a crash would.
    let coalescer = rig.open(HOUR).await;
    coalescer.write_atomic((0..50).map(|_| incr(0, 1).set("pad", "x".repeat(5000)))).await.unwrap();
    coalescer.flush().await.unwrap();
    let (older, kept) = (rig.segments().remove(0), path.with_extension("kept"));
    fs::hard_link(&older, &kept).unwrap();
    drop(coalescer);
    fs::write(&older, [fs::read(kept).unwrap(), vec![0; 1000]].concat()).unwrap();
    assert_eq!((rig.segments().len(), repair::verify(rig.data.path()).unwrap().gaps), (2, vec![]));
}

#[test]
async fn a_run_of_increments_takes_a_byte_each_and_replays_exactly_even_past_i64() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let swings = [i64::MIN, i64::MAX, i64::MAX, i64::MAX, i64::MIN, 3];
    let updates = (0..10_000)
        .map(|_| incr("k", 1))
        .chain(swings.map(|by| incr("swing", by)))
        .chain([incr("swing", -i64::MAX)]);
    assert!(coalescer.write_batch(updates).await.iter().all(Result::is_ok));
    let [segment] = &rig.segments()[..] else { panic!("expected one segment") };
    let bytes = fs::read(segment).unwrap();
    assert!(bytes.iter().filter(|&&byte| byte != 0).count() < 11_000);
    drop(coalescer);
    restore(&rig, segment, &bytes);
    let coalescer = rig.open(HOUR).await;
    assert_eq!(
        [count(&coalescer, "k").await, count(&coalescer, "swing").await],
        [Some(10_000), Some(1)]
    );
}
