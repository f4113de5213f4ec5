//! What a replay had no room for. It stays in the log, which keeps that part until it has been read.
//!
//! Meanwhile nobody may write or read those records, so the log's word on them stays true.

use coalescer_model::{Error, ErrorKind, RecordId, Result, bytes::Stored};

use crate::{
    journal::{Content, Offset, Part, Slice},
    shares::Share,
    time::Micros,
};

impl Slice {
    /// No hash is this high.
    pub const END: u64 = 1 << 63;

    /// It is the same in every process, and tells nothing of the record's shard.
    pub fn hash(record: &RecordId) -> u64 {
        let mut bytes = Vec::new();
        record.put(&mut bytes);
        xxhash_rust::xxh3::xxh3_64_with_seed(&bytes, Self::END) >> 1
    }

    #[inline]
    pub fn holds(&self, record: &RecordId) -> bool {
        self.table.as_ref().is_none_or(|table| *table == record.table)
            && ((self.from, self.to) == (0, Self::END)
                || (self.from..self.to).contains(&Self::hash(record)))
    }
}

#[derive(Default)]
pub struct Unread {
    /// Each with the share under which it counts as pending.
    pub parts: Vec<(Part, Share)>,
    /// The stamp of all that was recovered.
    pub since: Micros,
    /// Why the last try to read a part has failed.
    pub failure: Option<Error>,
}

impl Unread {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    #[inline]
    pub fn holds(&self, record: &RecordId) -> bool {
        let holds = |it: &Part| matches!(&it.content, Content::Records(it) if it.holds(record));
        self.parts.iter().any(|(part, _)| holds(part))
    }

    pub fn check(&self, record: &RecordId) -> Result<()> {
        match self.holds(record) {
            true => Err(still_unread(ErrorKind::Unavailable, "the record's earlier updates")),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn has_ids(&self) -> bool {
        self.parts.iter().any(|(part, _)| matches!(part.content, Content::Ids(..)))
    }

    pub fn list(&self) -> Vec<Part> {
        self.parts.iter().map(|(part, _)| part.clone()).collect()
    }

    /// The log must keep all from here on.
    pub fn start(&self) -> Offset {
        self.parts.iter().map(|(part, _)| part.log.0).min().unwrap_or(Offset::MAX)
    }
}

pub fn still_unread(kind: ErrorKind, what: &str) -> Error {
    let why = "are still in the journal, and are read once max_memory has room; retry later";
    Error::new(kind, format_args!("{what} {why}"))
}
