//! The bytes of a segment: its header, then groups. Numbers are little-endian.

use coalescer_core::journal::{Group, Offset};
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

const MAGIC: &[u8; 8] = b"COALESCE";
/// Each version only adds to the one before, so all are read alike.
pub const VERSION: u64 = 3;
/// Earlier versions do not say which updates were not stored.
pub const FIRST_WITH_HISTORY: u64 = 3;
pub const SEGMENT_HEADER: usize = 48;
pub const GROUP_HEADER: usize = Group::HEADER;
/// A segment has this name until it is safe to read.
pub const DRAFT: &str = "draft.tmp";

/// An offset is a segment's number, and in this many bits a place in it.
const PLACE_BITS: u32 = 40;
/// No segment is this long.
pub const SEGMENT_END: u64 = (1 << PLACE_BITS) - 1;

pub fn offset(number: u64, place: u64) -> Offset {
    number << PLACE_BITS | place
}

pub fn number_and_place(offset: Offset) -> (u64, u64) {
    (offset >> PLACE_BITS, offset & SEGMENT_END)
}

pub fn segment_name(number: u64) -> String {
    format!("{number:016}.log")
}

/// Of a segment that a checkpoint has replaced.
pub fn history_name(number: u64) -> String {
    format!("{number:016}.history")
}

/// The numbers of the files that have such a name, in order.
pub fn numbers(names: &[String], name_of: fn(u64) -> String) -> Vec<u64> {
    let number = |name: &String| {
        name.split_once('.')?.0.parse().ok().filter(|&number| name_of(number) == *name)
    };
    let mut numbers: Vec<u64> = names.iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// Of segments and history alike.
pub fn all_numbers(names: &[String]) -> Vec<u64> {
    let mut all = [history_name, segment_name].map(|name_of| numbers(names, name_of)).concat();
    all.sort_unstable();
    all.dedup();
    all
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let (chunks, _) = bytes.as_chunks();
    std::array::from_fn(|index| chunks.get(index).map_or(0, |&chunk| u64::from_le_bytes(chunk)))
}

#[derive(Clone, Copy, Debug)]
pub struct SegmentHeader {
    pub version: u64,
    /// Seeds the checksums, so that neither users' bytes nor stale blocks can pass for a group.
    pub salt: u64,
    /// The length of the segment before, or 0 if this one needs none before it.
    pub previous_len: u64,
}

pub enum BadHeader {
    Version(u64),
    Damaged,
}

impl SegmentHeader {
    pub fn encode(&self, number: u64) -> Vec<u8> {
        let fields = [self.version, number, self.salt, self.previous_len].map(u64::to_le_bytes);
        let mut bytes = [MAGIC, fields.as_flattened()].concat();
        bytes.extend(checksum(&bytes, 0).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8], number: u64) -> Result<Self, BadHeader> {
        let header @ Self { version, .. } = Self::guess(bytes);
        if bytes.starts_with(MAGIC) && bytes.len() >= 16 && !(1..=VERSION).contains(&version) {
            return Err(BadHeader::Version(version));
        }
        if header.encode(number) == bytes { Ok(header) } else { Err(BadHeader::Damaged) }
    }

    /// What the bytes say, unchecked.
    pub fn guess(bytes: &[u8]) -> Self {
        let [_, version, _, salt, previous_len] = words(bytes);
        Self { version, salt, previous_len }
    }
}

#[derive(Clone, Copy)]
pub struct GroupHeader {
    pub len: u64,
    body_checksum: u64,
}

impl GroupHeader {
    pub fn of(body: &[u8], salt: u64) -> Self {
        Self { len: body.len() as u64, body_checksum: checksum(body, salt) }
    }

    pub fn matches(&self, body: &[u8], salt: u64) -> bool {
        self.body_checksum == checksum(body, salt)
    }

    /// A header is valid at one offset of one segment only.
    fn seal(&self, salt: u64, offset: u64) -> u64 {
        checksum([self.len, self.body_checksum, offset].map(u64::to_le_bytes).as_flattened(), salt)
    }

    pub fn encode(&self, salt: u64, offset: u64) -> [[u8; 8]; 3] {
        [self.len, self.body_checksum, self.seal(salt, offset)].map(u64::to_le_bytes)
    }

    pub fn decode(bytes: &[u8], salt: u64, offset: u64) -> Option<Self> {
        let [len, body_checksum, seal] = words(bytes);
        let header = Self { len, body_checksum };
        (bytes.len() == GROUP_HEADER && header.seal(salt, offset) == seal).then_some(header)
    }
}
