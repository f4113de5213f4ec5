//! Reads a partition: from its last checkpoint for a takeover, and from anywhere for its history.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use coalescer_core::journal::{Entry, Groups, History, Offset, Visitor};
use coalescer_model::{
    Error, ErrorKind, Result,
    bytes::{Input, Stored, Unreadable},
};

use super::record::{CLAIMS, ENDS_GROUP, Header, Joiner, OPENS_CHECKPOINT, Reader, Readers, newer};

fn damaged(offset: u64, cause: &str) -> Error {
    let message = format_args!("the journal is damaged at offset {offset}: {cause}");
    Error::new(ErrorKind::Corrupt, message)
}

/// Where a complete checkpoint before this claim begins, or 0. Even a deposed owner names one.
pub fn find_checkpoint(reader: &mut dyn Reader, claim: u64) -> Result<u64> {
    let mut back = 4;
    loop {
        let (from, mut found, mut oldest) = (claim.saturating_sub(back), None, claim);
        reader.read(from, claim, &mut |offset, record| {
            let header = Header::decode(record)?.filter(|(it, _)| !it.has(CLAIMS));
            (found, oldest) = (found.max(header.map(|(it, _)| it.checkpoint)), oldest.min(offset));
            Ok(Continue(()))
        })?;
        if found.is_some() || from == 0 || oldest > from {
            return Ok(found.unwrap_or(0));
        }
        back *= 8;
    }
}

/// Visits the entries between a checkpoint and a claim, and gives their size.
pub fn replay(
    reader: &mut dyn Reader,
    (checkpoint, claim): (u64, u64),
    shards: u16,
    visit: Visitor<'_>,
) -> Result<u64> {
    let (mut joiner, mut bytes) = (Joiner::default(), 0);
    let (mut first, mut next) = (0, None);
    // Nothing was deleted, or else a whole checkpoint has been seen.
    let (mut has_begun_checkpoint, mut is_whole) = (false, false);
    reader.read(checkpoint, claim, &mut |offset, record| {
        match next.replace(offset + 1) {
            None if !Header::of_first(record)?.has(CLAIMS | OPENS_CHECKPOINT | ENDS_GROUP) => {
                return Err(damaged(offset, "the records before it have been deleted"));
            }
            None => (first, is_whole) = (offset, offset == 0),
            Some(expected) if expected != offset => return Err(damaged(expected, "it is missing")),
            Some(_) => {}
        }
        let Some((header, body)) = Header::decode(record)? else { return Ok(Continue(())) };
        let Some((_, group)) = joiner.take(offset, header, body) else { return Ok(Continue(())) };
        if header.shards != shards {
            let old = header.shards;
            return Err(Error::config(format_args!("the journal has {old} shards, not {shards}")));
        }
        let mut input = Input::new(group);
        while !input.bytes.is_empty() {
            let entry = Entry::take(&mut input).map_err(|why| match why {
                Unreadable::UnknownTag => newer(),
                Unreadable::Malformed => damaged(offset, "a group holds a malformed entry"),
            })?;
            has_begun_checkpoint |= matches!(entry, Entry::CheckpointBegin { .. });
            is_whole |= has_begun_checkpoint && matches!(entry, Entry::CheckpointEnd);
            visit(Some(entry));
        }
        bytes += group.len() as u64;
        Ok(Continue(()))
    })?;
    if !is_whole {
        return Err(damaged(first, "its last complete checkpoint has been deleted"));
    }
    Ok(bytes)
}

/// An offset of this log is that of a record which counts, and is a claim or ends a group.
pub struct Past {
    pub readers: Readers,
    /// Of the owner's last whole group.
    pub end: AtomicU64,
    pub shards: u16,
}

impl History for Past {
    fn replay(&self, read: (Offset, Offset), visit: Visitor<'_>) -> Result<()> {
        replay(&mut *(self.readers)()?, read, self.shards, visit).map(drop)
    }

    fn read(&self, from: Offset, visit: Groups<'_>) -> Result<()> {
        let (mut joiner, end) = (Joiner::default(), self.end.load(Relaxed));
        if from >= end {
            return Ok(());
        }
        (self.readers)()?.read(from, end, &mut |offset, record| {
            let Some((header, body)) = Header::decode(record)? else { return Ok(Continue(())) };
            // Version 1 does not say which updates were not stored.
            let group =
                joiner.take(offset, header, body).filter(|_| offset > from && header.version > 1);
            let has_enough = group.is_some_and(|(before, group)| visit(before, group).is_break());
            Ok(if has_enough { Break(()) } else { Continue(()) })
        })
    }
}
