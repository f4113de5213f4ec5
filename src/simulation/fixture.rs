//! A journal of format version 1, recovered at a fixed time. Its README says what it holds.

use std::{path::Path, sync::Arc};

use super::store::{Layout, Store};
use crate::{
    Config, Update,
    buffer::{self, Buffer, Now, Origin, Settings, Submission},
    flush::Scheduler,
    journal::Directory,
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");
const WRITTEN: Now = Now { wall: 1_800_000_000_000, steady: 0 };

fn recover(now: Now) -> Buffer {
    let (data, journal) = (tempfile::tempdir().unwrap(), Path::new(FIXTURES).join("journal"));
    let disk = Directory::lock(data.path()).unwrap();
    for file in std::fs::read_dir(journal).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), data.path().join("journal").join(file.file_name())).unwrap();
    }
    let settings = Settings::new(&Config::default(), "simulated".into());
    buffer::recover(&disk, settings, Arc::new(Layout), 1, now).unwrap().checked(false).unwrap()
}

fn drain(buffer: &mut Buffer, store: &mut Store, now: Now) {
    let (mut scheduler, rng) =
        (Scheduler::new(&Config::default(), 1), &mut fastrand::Rng::with_seed(1));
    buffer.hurry();
    for _ in 0..100 {
        if let Some(batch) = scheduler.poll(buffer, now) {
            let outcomes = batch.flushes.iter().map(|flush| store.apply(flush, rng)).collect();
            scheduler.settle(buffer, &batch, outcomes, 0, now);
        }
    }
    assert_eq!(buffer.stats(now).pending_records, 0);
}

fn submit(buffer: &mut Buffer, line: &str, sequence: Option<u64>) -> Submission {
    let mut submission =
        Submission::new([Update::from_json(line)], &Layout, &Default::default(), WRITTEN.wall);
    let origin = |sequence| Origin {
        producer: "p".into(),
        sequences: vec![sequence],
        floor: 0,
        age: Default::default(),
    };
    submission.origin = sequence.map(origin);
    buffer.submit(&mut submission, WRITTEN);
    submission
}

#[test]
fn it_opens_whole() {
    let (mut buffer, mut store) = (recover(WRITTEN), Store::default());
    let answered = submit(&mut buffer, r#"{"key":"sold","take":{"n":1},"id":"order"}"#, None)
        .results
        .remove(0)
        .unwrap();
    let numbered = submit(&mut buffer, r#"{"key":"numbered","incr":{"n":1}}"#, Some(5))
        .results
        .remove(0)
        .unwrap();
    assert_eq!(
        (answered.duplicate, answered.granted(), numbered.duplicate),
        (true, Some(true), true)
    );
    drain(&mut buffer, &mut store, WRITTEN);
    let records = store
        .records
        .iter()
        .filter(|(_, it)| !it.is_empty())
        .map(|(id, record)| record.to_json(id));
    let found = Vec::from_iter(
        records.chain(buffer.dead_letters(0, 9).iter().map(|letter| letter.to_json())),
    );
    let expected =
        std::fs::read_to_string(Path::new(FIXTURES).join("journal.expected.jsonl")).unwrap();
    assert_eq!(found, Vec::from_iter(expected.lines()));
}

#[test]
fn a_flush_in_doubt_for_over_seven_days_is_a_dead_letter_and_never_sent() {
    let later = Now { wall: WRITTEN.wall + 7 * 86_400_000 + 1, ..WRITTEN };
    let (mut buffer, mut store) = (recover(later), Store::default());
    drain(&mut buffer, &mut store, later);
    let letters = buffer.dead_letters(0, 9);
    let letter = letters.iter().find(|letter| letter.record == "sealed".into()).unwrap();
    assert!(letter.reason.contains("may have been stored already"), "{letter:?}");
    assert_eq!(store.records[&"sealed".into()].int("n"), Some(10));
}
