//! A partition's records, their bytes, and which of them count.

use std::{ops::ControlFlow, sync::Arc};

use coalescer_model::{Error, Result};

/// Numbered records that are durable once they are appended.
pub trait Partition: Send + 'static {
    /// Gives the record's offset. Copies of it may land too, at any time, even after an error.
    fn append(&mut self, record: &[u8]) -> impl Future<Output = Result<u64>> + Send;

    fn readers(&self) -> Readers;

    /// It need not have happened by the time that this returns.
    fn delete_before(&mut self, offset: u64);

    fn largest_record(&self) -> usize;
}

pub type Readers = Arc<dyn Fn() -> Result<Box<dyn Reader>> + Send + Sync>;

pub trait Reader {
    /// Visits the records from an offset, or from the oldest if that is later, up to one that is
    /// known to be there.
    fn read(&mut self, from: u64, last: u64, visit: Records<'_>) -> Result<()>;
}

pub type Records<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Result<ControlFlow<()>>;

const MAGIC: &[u8; 4] = b"COAL";
pub const VERSION: u8 = 2;
pub const HEADER: usize = 32;
/// Version 1 has no `checkpoint`.
const FIRST_HEADER: usize = 24;

pub const CLAIMS: u8 = 1;
pub const OPENS_CHECKPOINT: u8 = 2;
/// A large group takes several records, and counts only with its last.
pub const ENDS_GROUP: u8 = 4;

#[derive(Clone, Copy)]
pub struct Header {
    pub(super) version: u8,
    pub(super) flags: u8,
    /// How many shards the records are spread over.
    pub shards: u16,
    pub(super) epoch: u64,
    /// Counts an epoch's records, so that copies can be told.
    pub(super) number: u64,
    /// Where the last complete checkpoint that its writer knew of began, or 0.
    pub(super) checkpoint: u64,
}

impl Header {
    pub(super) fn new(shards: u16) -> Self {
        Self { version: VERSION, flags: 0, shards, epoch: 0, number: 0, checkpoint: 0 }
    }

    /// The record that takes a partition over.
    pub fn claim(shards: u16) -> Vec<u8> {
        Self { flags: CLAIMS, ..Self::new(shards) }.encode(&[])
    }

    pub(super) fn has(self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    pub(super) fn encode(self, body: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER + body.len());
        out.extend(MAGIC.iter().chain(&[VERSION, self.flags]).chain(&self.shards.to_le_bytes()));
        out.extend([self.epoch, self.number, self.checkpoint].map(u64::to_le_bytes).as_flattened());
        out.extend_from_slice(body);
        out
    }

    /// With the body. `None` for a record that another program has written.
    pub(super) fn decode(record: &[u8]) -> Result<Option<(Self, &[u8])>> {
        let len = match record.strip_prefix(MAGIC).filter(|_| record.len() >= FIRST_HEADER) {
            None => return Ok(None),
            Some([1, ..]) => FIRST_HEADER,
            Some([VERSION, ..]) => HEADER,
            Some(_) => return Err(newer()),
        };
        let Some((header, body)) = record.split_at_checked(len) else { return Ok(None) };
        let word =
            |place: usize| header.as_chunks().0.get(place).map_or(0, |&it| u64::from_le_bytes(it));
        let (version, flags, shards) =
            (header[4], header[5], u16::from_le_bytes([header[6], header[7]]));
        let (epoch, number, checkpoint) = (word(1), word(2), word(3));
        Ok(Some((Self { version, flags, shards, epoch, number, checkpoint }, body)))
    }

    /// Of a partition's oldest record. Checkpoints delete records, so the topic must be ours.
    pub fn of_first(record: &[u8]) -> Result<Self> {
        let foreign = || Error::config("the journal's topic holds other records; name a new topic");
        Self::decode(record)?.map(|(header, _)| header).ok_or_else(foreign)
    }
}

pub fn newer() -> Error {
    Error::config("the journal's topic was written by a newer release; run that one")
}

/// Joins the records that count into groups. The first that it takes must be one that counts.
#[derive(Default)]
pub struct Joiner {
    /// The epoch whose records count, and the number of the next.
    expected: Option<(u64, u64)>,
    group: Vec<u8>,
    /// The reading began within this group.
    is_partial: bool,
    has_ended: bool,
    /// The offsets of the last two claims or ends of groups.
    ends: [u64; 2],
}

impl Joiner {
    /// The group that this record ends, with the offset before that.
    pub fn take(&mut self, offset: u64, header: Header, body: &[u8]) -> Option<(u64, &[u8])> {
        if std::mem::take(&mut self.has_ended) {
            self.group.clear();
        }
        if header.has(CLAIMS) {
            (self.expected, self.ends[1]) = (Some((offset, 0)), offset);
            (self.is_partial, self.has_ended) = (false, true);
            return None;
        }
        if self.expected.is_none() {
            self.is_partial = !header.has(OPENS_CHECKPOINT);
        } else if self.expected != Some((header.epoch, header.number)) {
            return None;
        }
        self.expected = Some((header.epoch, header.number + 1));
        self.group.extend_from_slice(body);
        if !header.has(ENDS_GROUP) {
            return None;
        }
        (self.has_ended, self.ends) = (true, [self.ends[1], offset]);
        (!std::mem::take(&mut self.is_partial)).then_some((self.ends[0], &self.group[..]))
    }
}
