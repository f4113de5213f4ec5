//! The log in a partition that several instances can write, of which only the last to claim it counts.
//!
//! An owner first appends a claim, whose offset is its epoch. Its records count only if no later
//! claim precedes them. It learns of one from a gap before the offset that an append gives back.
//! Nothing here rests on a clock, or on who is supposed to own the partition.

use std::time::Duration;

use coalescer_core::journal::{Entry, Group, Log, Properties, Scan, Visitor};
use coalescer_model::{
    Error, ErrorKind, Result,
    bytes::{Input, Stored, Unreadable},
};

/// Numbered records that are durable once they are appended.
pub trait Partition: Send + 'static {
    /// Gives the record's offset. Copies of it may land too, at any time, even after an error.
    fn append(&mut self, record: &[u8]) -> Result<u64>;

    /// Visits the records from an offset, or from the oldest, up to one that is known to be there.
    fn read(&mut self, from: Option<u64>, last: u64, visit: Records<'_>) -> Result<()>;

    /// It need not have happened by the time that this returns.
    fn delete_before(&mut self, offset: u64);

    fn largest_record(&self) -> usize;
}

pub type Records<'a> = &'a mut dyn FnMut(u64, &[u8]) -> Result<()>;

const MAGIC: &[u8; 4] = b"COAL";
const VERSION: u8 = 1;
const HEADER: usize = 24;

const CLAIMS: u8 = 1;
const OPENS_CHECKPOINT: u8 = 2;
/// A large group takes several records, and counts only with its last.
const ENDS_GROUP: u8 = 4;

#[derive(Clone, Copy)]
pub struct Header {
    flags: u8,
    /// How many shards the records are spread over.
    pub shards: u16,
    epoch: u64,
    /// Counts an epoch's records, so that copies can be told.
    number: u64,
}

impl Header {
    /// The record that takes a partition over.
    pub fn claim(shards: u16) -> Vec<u8> {
        let mut record = Vec::new();
        Self { flags: CLAIMS, shards, epoch: 0, number: 0 }.encode(&[], &mut record);
        record
    }

    fn encode(self, body: &[u8], out: &mut Vec<u8>) {
        out.clear();
        out.extend(MAGIC.iter().chain(&[VERSION, self.flags]).chain(&self.shards.to_le_bytes()));
        out.extend(self.epoch.to_le_bytes().iter().chain(&self.number.to_le_bytes()));
        out.extend_from_slice(body);
    }

    /// `None` for a record that another program has written.
    fn decode(record: &[u8]) -> Result<Option<Self>> {
        let Some(header) = record.first_chunk::<HEADER>().filter(|it| it.starts_with(MAGIC)) else {
            return Ok(None);
        };
        let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|n| header[at + n]));
        let shards = u16::from_le_bytes([header[6], header[7]]);
        match header[4] {
            VERSION => {
                Ok(Some(Self { flags: header[5], shards, epoch: word(8), number: word(16) }))
            }
            _ => Err(newer()),
        }
    }

    /// Of a partition's oldest record. Checkpoints delete records, so the topic must be ours.
    pub fn of_first(record: &[u8]) -> Result<Self> {
        let foreign = || Error::config("the journal's topic holds other records; name a new topic");
        Self::decode(record)?.ok_or_else(foreign)
    }
}

fn newer() -> Error {
    Error::config("the journal's topic was written by a newer release; run that one")
}

pub struct Shared<P> {
    shard: u16,
    partition: P,
    /// Of the next record.
    header: Header,
    /// The offset of the last record of its own.
    last: u64,
    /// After an error, only a new claim tells what has counted.
    failure: Option<Error>,
    /// Where the running checkpoint began, and where the last complete one did.
    opened_at: u64,
    reclaimable: Option<u64>,
    /// Before the running checkpoint, and since.
    older_bytes: u64,
    bytes: u64,
    record: Vec<u8>,
}

impl<P: Partition> Shared<P> {
    /// The replay claims the partition.
    pub fn new(partition: P, shard: u16, shards: u16) -> Self {
        Self {
            partition,
            shard,
            header: Header { flags: 0, shards, epoch: 0, number: 0 },
            last: 0,
            failure: None,
            opened_at: 0,
            reclaimable: None,
            older_bytes: 0,
            bytes: 0,
            record: Vec::new(),
        }
    }

    fn append(&mut self, flags: u8, body: &[u8]) -> Result<()> {
        Header { flags, ..self.header }.encode(body, &mut self.record);
        let offset = self.partition.append(&self.record)?;
        let deposed = || Error::unavailable("another instance has taken the shard over");
        if offset <= self.last {
            return Err(Error::unavailable("the journal's topic has lost records"));
        }
        if offset > self.last + 1 {
            self.partition.read(Some(self.last + 1), offset, &mut |_, record| {
                let is_claim = Header::decode(record)?.is_some_and(|it| it.flags & CLAIMS != 0);
                if is_claim { Err(deposed()) } else { Ok(()) }
            })?;
        }
        (self.last, self.header.number) = (offset, self.header.number + 1);
        Ok(())
    }

    fn try_write(&mut self, group: &Group) -> Result<()> {
        let body = &group.bytes[Group::HEADER..];
        let mut pieces = body.chunks(self.partition.largest_record() - HEADER).peekable();
        let mut opens = group.opens.is_some();
        while let Some(piece) = pieces.next() {
            let ends = if pieces.peek().is_none() { ENDS_GROUP } else { 0 };
            self.append(ends | if opens { OPENS_CHECKPOINT } else { 0 }, piece)?;
            if std::mem::take(&mut opens) {
                self.opened_at = self.last;
                self.older_bytes += std::mem::take(&mut self.bytes);
            }
        }
        self.bytes += body.len() as u64;
        self.reclaimable = group.ends_checkpoint.then_some(self.opened_at);
        Ok(())
    }
}

impl<P: Partition> Log for Shared<P> {
    /// An append costs a broker far more than a sync costs a disk.
    fn properties(&self) -> Properties {
        Properties {
            can_be_taken_over: true,
            shard: Some(self.shard),
            large_group: 256 << 10,
            linger_per_caller: Duration::from_micros(300),
        }
    }

    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan> {
        self.last = self.partition.append(&Header::claim(self.header.shards))?;
        self.header.epoch = self.last;
        let mut replay = Replay { shards: self.header.shards, ..Replay::default() };
        let read = &mut |offset, record: &[u8]| replay.take(offset, record, visit);
        self.partition.read(None, self.last, read)?;
        self.older_bytes = replay.bytes;
        if !replay.is_whole {
            return Err(damaged(replay.first, "its last complete checkpoint has been deleted"));
        }
        Ok(Scan { bytes: replay.bytes, ..Scan::default() })
    }

    /// Nothing is ever replaced here, so a base is woven in like any other checkpoint.
    fn write(&mut self, group: &mut Group) -> Result<bool> {
        if self.failure.is_none() {
            self.failure = self.try_write(group).err();
        }
        self.failure.clone().map_or(Ok(true), Err)
    }

    fn reclaim(&mut self) -> Result<()> {
        if let Some(offset) = self.reclaimable.take() {
            self.partition.delete_before(offset);
            self.older_bytes = 0;
        }
        Ok(())
    }

    fn size(&self) -> u64 {
        self.older_bytes + self.bytes
    }
}

fn damaged(offset: u64, cause: &str) -> Error {
    let message = format_args!("the journal is damaged at offset {offset}: {cause}");
    Error::new(ErrorKind::Corrupt, message)
}

#[derive(Default)]
struct Replay {
    shards: u16,
    first: u64,
    next_offset: Option<u64>,
    /// Whose records count, and the number of the next.
    epoch: u64,
    number: u64,
    group: Vec<u8>,
    bytes: u64,
    has_begun_checkpoint: bool,
    /// Nothing was deleted, or else a whole checkpoint has been seen.
    is_whole: bool,
}

impl Replay {
    fn take(&mut self, offset: u64, record: &[u8], visit: Visitor<'_>) -> Result<()> {
        match self.next_offset.replace(offset + 1) {
            None => {
                let Header { flags, epoch, number, .. } = Header::of_first(record)?;
                if flags & (CLAIMS | OPENS_CHECKPOINT) == 0 {
                    return Err(damaged(offset, "the records before it have been deleted"));
                }
                (self.first, self.is_whole, self.epoch, self.number) =
                    (offset, offset == 0, epoch, number);
            }
            Some(expected) if expected != offset => return Err(damaged(expected, "it is missing")),
            Some(_) => {}
        }
        let Some(header) = Header::decode(record)? else { return Ok(()) };
        if header.flags & CLAIMS != 0 {
            (self.epoch, self.number) = (offset, 0);
            self.group.clear();
            return Ok(());
        }
        if (header.epoch, header.number) != (self.epoch, self.number) {
            return Ok(());
        }
        if header.shards != self.shards {
            let (old, new) = (header.shards, self.shards);
            return Err(Error::config(format_args!("the journal has {old} shards, not {new}")));
        }
        self.number += 1;
        self.group.extend_from_slice(&record[HEADER..]);
        if header.flags & ENDS_GROUP == 0 {
            return Ok(());
        }
        let mut input = Input::new(&self.group);
        while !input.bytes.is_empty() {
            let entry = Entry::take(&mut input).map_err(|why| match why {
                Unreadable::UnknownTag => newer(),
                Unreadable::Malformed => damaged(offset, "a group holds a malformed entry"),
            })?;
            self.has_begun_checkpoint |= matches!(entry, Entry::CheckpointBegin { .. });
            self.is_whole |= self.has_begun_checkpoint && matches!(entry, Entry::CheckpointEnd);
            visit(Some(entry));
        }
        self.bytes += self.group.len() as u64;
        self.group.clear();
        Ok(())
    }
}
