//! The checks that hold a writer back.

use super::{
    Buffer, Now, Submission,
    pending::{Pending, Slot},
};
use crate::{
    Error, ErrorKind, Result,
    model::{Patch, RecordId},
};

fn full(what: &str) -> Error {
    Error::new(ErrorKind::BufferFull, format_args!("the buffer is full: {what}; retry later"))
}

fn record_full(why: &str) -> Error {
    Error::new(ErrorKind::RecordFull, format_args!("the record is full: {why}"))
}

impl Buffer {
    pub(super) fn check_open(&self) -> Result<()> {
        self.closed.as_ref().or(self.checkpoints.fault.as_ref()).map_or(Ok(()), |e| Err(e.clone()))
    }

    pub(super) fn check_producer(&self, submission: &Submission) -> Result<()> {
        match &submission.origin {
            Some(origin)
                if self.producers.weight() > self.settings.max_producer_bytes
                    && self.producers.get(&origin.producer).is_none() =>
            {
                Err(full("too many producers are remembered"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn check_merge(&self, slot: Option<Slot>, patch: &Patch, now: Now) -> Result<()> {
        let Some(open) = slot.map(|slot| &self.records[slot].open) else { return Ok(()) };
        if open.holds_back(patch, now.wall) {
            return Err(record_full("its pending takes must be answered first; retry later"));
        }
        Ok(open.accepts(patch, now.wall)?)
    }

    /// Checks a patch against its record, and gives the most that it can add to memory.
    #[inline]
    pub(super) fn check_record(
        &self,
        slot: Option<Slot>,
        record: &RecordId,
        patch: &Patch,
        now: Now,
    ) -> Result<u64> {
        self.check_merge(slot, patch, now)?;
        if self.letters.weight() > self.settings.max_letters
            && self.letters.of(record).next().is_some()
        {
            let message =
                "the dead letters are at their cap, and this record holds one; retry or drop them";
            return Err(Error::unavailable(message));
        }
        let weight = patch.weight() as u64;
        if let Some(pending) =
            slot.map(|slot| &self.records[slot]).filter(|pending| pending.has_open())
        {
            // When memory runs short, the writers of a busy record are the first to wait.
            let is_culprit = pending.widened > 0 && self.memory() > self.settings.max_memory / 2;
            let cap = self.settings.max_record / if is_culprit { 16 } else { 1 };
            if pending.open_weight > 0 && pending.open_weight + weight > cap {
                return Err(record_full("its pending updates are at their cap; retry later"));
            }
        }
        Ok(weight + Pending::overhead(record))
    }

    #[inline]
    pub(super) fn check_room(&mut self, weight: u64, new_ids: usize, now: Now) -> Result<()> {
        if self.memory() + weight > self.settings.max_memory {
            if weight > self.settings.max_memory {
                return Err(Error::invalid(format_args!(
                    "this needs {weight} bytes of memory, and the cap is {}; raise max_memory, and \
                     max_journal to four times that",
                    self.settings.max_memory
                )));
            }
            self.hurry();
            return Err(full("pending updates are at max_memory"));
        }
        self.check_journal(weight)?;
        if new_ids > self.settings.max_ids {
            return Err(Error::invalid("the batch has more ids than max_ids"));
        }
        if new_ids > 0 && !self.ids.make_room(new_ids, &self.settings, now) {
            return Err(full("the update ids of the last 30 seconds are at max_ids"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_journal(&mut self, weight: u64) -> Result<()> {
        if self.tail.len() as u64 > self.settings.max_staged {
            return Err(full("the disk is behind"));
        }
        if !self.journal_has_room(weight) {
            self.hurry();
            return Err(full("the journal is at max_journal"));
        }
        Ok(())
    }

    pub(super) fn is_short_of_memory(&self) -> bool {
        self.memory() > self.settings.max_memory / 4 * 3
    }
}
