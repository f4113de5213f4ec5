//! Any lines are refused, or give patches that apply whole or not at all.
#![no_main]

use coalescer::{Record, Timestamp, Update};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mut record, now) = (Record::default(), Timestamp::UNIX_EPOCH);
    for line in text.lines() {
        let Ok(patch) = Update::from_json(line).and_then(|update| update.into_patch(now)) else {
            continue;
        };
        let before = record.clone();
        assert!(patch.apply(&mut record, now).is_ok() || record == before, "{patch}");
    }
});
