//! Any bytes are read without a panic, and what salvage makes of them is sound.
#![no_main]

use coalescer::repair;
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A segment of one group with true checksums, so that the bytes reach the entries and their replay.
fn framed(body: &[u8]) -> Vec<u8> {
    let mut segment = [&b"COALESCE"[..], &words(&[1, 1, 0, 0])].concat();
    segment.extend(checksum(&segment, 0).to_le_bytes());
    let (len, sum) = (body.len() as u64, checksum(body, 0));
    let seal = checksum(&words(&[len, sum, segment.len() as u64]), 0);
    [&segment, &words(&[len, sum, seal]), body].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let data = tempfile::tempdir().unwrap();
    let segment = if bytes.starts_with(b"COAL") { bytes.into() } else { framed(bytes) };
    std::fs::create_dir(data.path().join("journal")).unwrap();
    std::fs::write(data.path().join("journal/0000000000000001.log"), segment).unwrap();
    if repair::salvage(data.path()).is_ok() {
        assert_eq!(repair::verify(data.path()).unwrap().gaps, []);
    }
});
