//! Ids that have moved to the shelf together, in one file that never changes.
//!
//! The file starts with `COAL-IDS` and six little-endian words: the version, the second of the newest
//! id, the ids' load, the numbers of blocks and of buckets, and a checksum of the other words and the
//! index. The index is a Bloom filter in blocks of eight words, and the offset of each bucket's end.
//! A bucket is its checksum and then its ids. Only the index stays in memory, at 1.6 bytes an id.

use std::collections::BTreeMap;

use coalescer_model::{
    Error, ErrorKind, Fingerprint, Millis, Result,
    bytes::{Input, Stored},
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::queue::{Id, Noted, STORED_BYTES, low_half};
use crate::{
    Now,
    journal::{IdHash, Note, Shelf, Shelved},
    time::second,
};

const MAGIC: u64 = u64::from_le_bytes(*b"COAL-IDS");
const VERSION: u64 = 1;
const HEADER: usize = 7 * 8;
/// At 12 bits each, one new id in 200 is looked for in a file.
const IDS_PER_BLOCK: usize = 42;
const IDS_PER_BUCKET: usize = 64;
/// Far above what memory can hold, so that a damaged header allocates nothing.
const MOST_BLOCKS: u64 = 1 << 24;

/// One line of the processor's cache.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Block([u64; 8]);

impl Block {
    /// A bit in each word.
    #[inline]
    pub fn of(hash: &IdHash) -> Self {
        let bits = (u128::from_le_bytes(*hash) >> 64) as u64;
        Self(std::array::from_fn(|word| 1 << (bits >> (6 * word) & 63)))
    }

    #[inline]
    pub fn has(&self, bits: &Self) -> bool {
        self.0.iter().zip(bits.0).fold(0, |lacking, (word, bit)| lacking | bit & !word) == 0
    }

    #[inline]
    pub fn first_word(&self) -> u64 {
        self.0[0]
    }
}

/// Which of so many equal parts of all hashes this one lies in.
#[inline]
pub fn part(hash: &IdHash, parts: usize) -> usize {
    ((u128::from(low_half(hash)) * parts as u128) >> 64) as usize
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// Copies of the ids that are to be shelved.
#[derive(Default)]
pub struct Draft {
    ids: Vec<Id>,
    notes: BTreeMap<IdHash, Noted>,
    load: usize,
    /// The load that it is meant to have. Filters of one size can share a rack.
    pub(super) planned: usize,
}

impl Draft {
    pub(super) fn add(&mut self, id: Id, note: Option<&Noted>) {
        self.ids.push(id);
        // An id that came again meanwhile is here twice, and the later note counts for both.
        match note {
            Some(note) => self.notes.insert(id.hash, note.clone()),
            None => self.notes.remove(&id.hash),
        };
        self.load += 1 + note.map_or(0, Noted::load);
    }

    pub(super) fn load(&self) -> usize {
        self.load
    }

    /// The journal must hold their updates by now. It blocks, and needs no lock.
    pub fn shelve(&mut self, shelf: &dyn Shelf, now: Now) -> Result<Bundle> {
        self.ids.sort_unstable_by_key(|id| (low_half(&id.hash), u32::MAX - id.born));
        let newest = self.ids.iter().map(|id| id.born).max().unwrap_or(0);
        let mut blocks = vec![Block::default(); 1 + self.planned / IDS_PER_BLOCK];
        let buckets = 1 + self.ids.len() / IDS_PER_BUCKET;
        let index_end = HEADER + size_of_val(&blocks[..]) + 8 * buckets;
        let mut bytes = Vec::with_capacity(index_end + STORED_BYTES * self.load);
        bytes.resize(index_end, 0);
        let (mut ids, mut ends) = (self.ids.iter().peekable(), Vec::with_capacity(buckets));
        for bucket in 0..buckets {
            let start = bytes.len();
            bytes.extend([0; 8]);
            while let Some(id) = ids.next_if(|id| part(&id.hash, buckets) == bucket) {
                let block = part(&id.hash, blocks.len());
                blocks[block]
                    .0
                    .iter_mut()
                    .zip(Block::of(&id.hash).0)
                    .for_each(|(it, bit)| *it |= bit);
                (
                    (id.hash, id.fingerprint),
                    (newest - id.born, self.notes.get(&id.hash).and_then(Noted::read)),
                )
                    .put(&mut bytes);
            }
            let checksum = xxh3_64_with_seed(&bytes[start + 8..], start as u64);
            bytes[start..start + 8].copy_from_slice(&checksum.to_le_bytes());
            ends.push(bytes.len() as u64);
        }
        let wall = second(now.to_wall(Millis::from(newest) * 1000) + 999);
        let header =
            [MAGIC, VERSION, wall.into(), self.load as u64, blocks.len() as u64, buckets as u64, 0];
        let index = header.iter().chain(blocks.iter().flat_map(|it| &it.0)).chain(&ends);
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(index)
            .for_each(|(it, word)| *it = word.to_le_bytes());
        let checksum = xxh3_64_with_seed(&bytes[HEADER..index_end], xxh3_64(&bytes[..HEADER - 8]));
        bytes[HEADER - 8..HEADER].copy_from_slice(&checksum.to_le_bytes());
        Ok(Bundle {
            file: shelf.add(&bytes)?,
            filter: blocks,
            start: index_end as u64,
            ends,
            newest,
            load: self.load,
        })
    }
}

pub struct Bundle {
    file: Box<dyn Shelved>,
    /// Until a rack takes it.
    pub(super) filter: Vec<Block>,
    /// Where the first bucket starts, and where each ends.
    start: u64,
    ends: Vec<u64>,
    /// When its newest id was born.
    pub(super) newest: u32,
    pub(super) load: usize,
}

impl Bundle {
    pub(super) fn open(file: Box<dyn Shelved>, now: Now) -> Result<Self> {
        let unusable = |why: &dyn std::fmt::Display| {
            let advice =
                "restore it, or remove it once no caller may resend an update that it has sent";
            Error::new(
                ErrorKind::Corrupt,
                format_args!("cannot read the ids in {file}: {why}; {advice}"),
            )
        };
        let mut header = [0; HEADER];
        file.read(0, &mut header).map_err(|why| unusable(&why))?;
        let [
            MAGIC,
            VERSION,
            wall,
            load,
            blocks @ 1..MOST_BLOCKS,
            buckets @ 1..MOST_BLOCKS,
            checksum,
        ] = Vec::from_iter(words(&header))[..]
        else {
            return Err(unusable(&"it is damaged, or a later release has written it"));
        };
        let filter_bytes = blocks as usize * size_of::<Block>();
        let mut index = vec![0; filter_bytes + 8 * buckets as usize];
        file.read(HEADER as u64, &mut index).map_err(|why| unusable(&why))?;
        if xxh3_64_with_seed(&index, xxh3_64(&header[..HEADER - 8])) != checksum {
            return Err(unusable(&"it is damaged"));
        }
        let (filter, ends) = index.split_at(filter_bytes);
        let block = |bytes: &[u8; 64]| {
            Block(std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
        };
        let (start, filter) =
            ((HEADER + index.len()) as u64, filter.as_chunks().0.iter().map(block).collect());
        let newest = second(now.to_age_clock(Millis::from(wall as u32) * 1000 + 999));
        Ok(Self { file, filter, start, ends: words(ends).collect(), newest, load: load as usize })
    }

    /// Without its filter.
    pub(super) fn weight(&self) -> usize {
        size_of_val(&self.ends[..])
    }

    pub(super) fn find(&self, hash: &IdHash) -> Result<Option<(Id, Option<Note>)>> {
        let unsure = |why: &dyn std::fmt::Display| {
            let what = "it is not known whether this was accepted before";
            Error::new(ErrorKind::InDoubt, format_args!("{what}: cannot read {}: {why}", self.file))
        };
        let bucket = part(hash, self.ends.len());
        let start = bucket.checked_sub(1).map_or(self.start, |it| self.ends[it]);
        let mut bytes = vec![0; self.ends[bucket].saturating_sub(start) as usize];
        self.file.read(start, &mut bytes).map_err(|why| unsure(&why))?;
        let is_whole = |(checksum, ids): &(&[u8; 8], &[u8])| {
            **checksum == xxh3_64_with_seed(ids, start).to_le_bytes()
        };
        let (_, ids) =
            bytes.split_first_chunk().filter(is_whole).ok_or_else(|| unsure(&"it is damaged"))?;
        let mut input = Input::new(ids);
        while !input.bytes.is_empty() {
            let ((own, fingerprint), (age, note)): ((IdHash, Fingerprint), (u32, _)) =
                Stored::take(&mut input).map_err(|_| unsure(&"it is damaged"))?;
            if own == *hash {
                return Ok(Some((
                    Id::new(own, self.newest.saturating_sub(age), fingerprint),
                    note,
                )));
            }
        }
        Ok(None)
    }

    /// It blocks.
    pub fn remove(self) {
        self.file.remove();
    }
}
