//! Any file, be it CSV, JSON or a server's log, gives updates or mistakes, and ends.
#![no_main]

use coalescer::config::Rule;
use coalescer_ingest::{Input, Rules};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let mut rule = Rule::default();
    rule.key = vec!["url".into(), "time:hour".into()];
    rule.key.truncate(1 + usize::from(choice & 1));
    rule.count = Some("n".into());
    rule.incr.extend((choice & 2 > 0).then(|| ("sum".into(), "size".into())));
    let rules = Rules::new(&Vec::from_iter((choice & 4 > 0).then_some(rule))).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    let batches = Input::open(file.path(), rules).unwrap().flatten();
    let lines: usize = batches.map(|batch| batch.lines().count()).sum();
    assert!(lines <= bytes.len());
});
