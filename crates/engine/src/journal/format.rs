//! The bytes of a segment: its header, then groups. Numbers are little-endian.

use coalescer_core::journal::Group;
use xxhash_rust::xxh3::xxh3_64_with_seed as checksum;

const MAGIC: &[u8; 8] = b"COALESCE";
/// Each version only adds to the one before, so all are read alike.
pub const VERSION: u64 = 2;
pub const SEGMENT_HEADER: usize = 48;
pub const GROUP_HEADER: usize = Group::HEADER;
/// A segment has this name until it is safe to read.
pub const DRAFT: &str = "draft.tmp";

pub fn segment_name(number: u64) -> String {
    format!("{number:016}.log")
}

/// The numbers of the segments among these files, in order.
pub fn segment_numbers(names: &[String]) -> Vec<u64> {
    let number = |name: &String| {
        name.strip_suffix(".log")?.parse().ok().filter(|&number| segment_name(number) == *name)
    };
    let mut numbers: Vec<u64> = names.iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let (chunks, _) = bytes.as_chunks();
    std::array::from_fn(|index| chunks.get(index).map_or(0, |&chunk| u64::from_le_bytes(chunk)))
}

#[derive(Clone, Copy, Debug)]
pub struct SegmentHeader {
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
        self.encode_as(VERSION, number)
    }

    fn encode_as(&self, version: u64, number: u64) -> Vec<u8> {
        let fields = [version, number, self.salt, self.previous_len].map(u64::to_le_bytes);
        let mut bytes = [MAGIC, fields.as_flattened()].concat();
        bytes.extend(checksum(&bytes, 0).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8], number: u64) -> Result<Self, BadHeader> {
        let [_, version, ..] = words::<2>(bytes);
        let header = Self::guess(bytes);
        if bytes.starts_with(MAGIC) && bytes.len() >= 16 && !(1..=VERSION).contains(&version) {
            return Err(BadHeader::Version(version));
        }
        if header.encode_as(version, number) == bytes {
            Ok(header)
        } else {
            Err(BadHeader::Damaged)
        }
    }

    /// What the bytes say, unchecked.
    pub fn guess(bytes: &[u8]) -> Self {
        let [_, _, _, salt, previous_len] = words(bytes);
        Self { salt, previous_len }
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
