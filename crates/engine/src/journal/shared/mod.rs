//! The log in a partition that several instances can write, of which only the last to claim it counts.
//!
//! An owner first appends a claim, whose offset is its epoch. Its records count only if no later
//! claim precedes them. It learns of one from a gap before the offset that an append gives back.
//! Nothing here rests on a clock, or on who is supposed to own the partition.

mod read;
mod record;

use std::{
    ops::ControlFlow::Continue,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use coalescer_core::journal::{Group, History, Log, Properties, Scan, Sending, Usage, Visitor};
use coalescer_model::{Error, Result};
use futures::executor::block_on;

pub use self::record::{Header, Partition, Reader, Readers, Records};
use self::{
    read::Past,
    record::{CLAIMS, ENDS_GROUP, HEADER, OPENS_CHECKPOINT},
};

pub struct Shared<P> {
    shard: u16,
    partition: P,
    /// Of the next record.
    header: Header,
    /// The offset of the last record of its own.
    last: u64,
    /// After an error, only a new claim tells what has counted.
    failure: Option<Error>,
    /// Where the running checkpoint began.
    opened_at: u64,
    deleted: u64,
    past: Arc<Past>,
    /// Before the running checkpoint, and since.
    older_bytes: u64,
    bytes: u64,
}

impl<P: Partition> Shared<P> {
    /// The replay claims the partition.
    pub fn new(partition: P, shard: u16, shards: u16) -> Self {
        Self {
            past: Arc::new(Past { readers: partition.readers(), end: 0.into(), shards }),
            partition,
            shard,
            header: Header::new(shards),
            last: 0,
            failure: None,
            opened_at: 0,
            deleted: 0,
            older_bytes: 0,
            bytes: 0,
        }
    }

    async fn append(&mut self, flags: u8, body: &[u8]) -> Result<()> {
        let offset = self.partition.append(&Header { flags, ..self.header }.encode(body)).await?;
        let deposed = || Error::unavailable("another instance has taken the shard over");
        if offset <= self.last {
            return Err(Error::unavailable("the journal's topic has lost records"));
        }
        if offset > self.last + 1 {
            let mut expected = self.last + 1..;
            let mut check = |offset, record: &[u8]| {
                let is_claim = Header::decode(record)?.is_some_and(|(it, _)| it.has(CLAIMS));
                // Only a later owner deletes what follows this one's last record.
                let is_deleted = expected.next() != Some(offset);
                if is_claim || is_deleted { Err(deposed()) } else { Ok(Continue(())) }
            };
            // It is rare, and must not hold up the other shards' tasks.
            let read = || (self.past.readers)()?.read(self.last + 1, offset, &mut check);
            tokio::task::block_in_place(read)?;
        }
        (self.last, self.header.number) = (offset, self.header.number + 1);
        Ok(())
    }

    async fn try_write(&mut self, group: &Group) -> Result<()> {
        let body = &group.bytes[Group::HEADER..];
        let mut pieces = body.chunks(self.partition.largest_record() - HEADER).peekable();
        let mut opens = group.opens.is_some();
        while let Some(piece) = pieces.next() {
            let ends = if pieces.peek().is_none() { ENDS_GROUP } else { 0 };
            self.append(ends | if opens { OPENS_CHECKPOINT } else { 0 }, piece).await?;
            if std::mem::take(&mut opens) {
                self.opened_at = self.last;
                self.older_bytes += std::mem::take(&mut self.bytes);
            }
        }
        self.bytes += body.len() as u64;
        self.past.end.store(self.last, Relaxed);
        if group.ends_checkpoint {
            self.header.checkpoint = self.opened_at;
        }
        let needless = group.discards.min(self.header.checkpoint);
        if needless > self.deleted {
            self.partition.delete_before(needless);
            self.deleted = needless;
        }
        Ok(())
    }
}

impl<P: Partition> Log for Shared<P> {
    /// An append costs a broker far more than a sync costs a disk.
    fn properties(&self) -> Properties {
        Properties {
            can_be_taken_over: true,
            shard: Some(self.shard),
            shards: self.header.shards,
            large_group: 256 << 10,
            linger_per_caller: Duration::from_micros(300),
        }
    }

    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan> {
        self.last = block_on(self.partition.append(&Header::claim(self.header.shards)))?;
        self.header.epoch = self.last;
        self.past.end.store(self.last, Relaxed);
        if self.last == 0 {
            return Ok(Scan::default());
        }
        let reader = &mut *(self.past.readers)()?;
        self.header.checkpoint = read::find_checkpoint(reader, self.last)?;
        let span = (self.header.checkpoint, self.last);
        self.older_bytes = read::replay(reader, span, self.header.shards, visit)?;
        Ok(Scan { bytes: self.older_bytes, read: span, ..Scan::default() })
    }

    /// Nothing is ever replaced here, so a base is woven in like any other checkpoint.
    fn write(&mut self, group: &mut Group) -> Result<bool> {
        block_on(self.send(group))
    }

    fn send<'a>(&'a mut self, group: &'a mut Group) -> Sending<'a> {
        Box::pin(async {
            if self.failure.is_none() {
                self.failure = self.try_write(group).await.err();
            }
            self.failure.clone().map_or(Ok(true), Err)
        })
    }

    fn reclaim(&mut self, _: bool) -> Result<()> {
        self.older_bytes = 0;
        Ok(())
    }

    /// The brokers do not tell how much room they have.
    fn usage(&self) -> Usage {
        let end = self.past.end.load(Relaxed);
        Usage { bytes: self.older_bytes + self.bytes, free: u64::MAX, reserved: 0, end }
    }

    fn history(&self) -> Arc<dyn History> {
        self.past.clone()
    }
}
