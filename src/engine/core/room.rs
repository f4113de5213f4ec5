//! The checks that refuse a writer or hold it back, and the calling of those who wait.

use super::{
    Core, Origin, Settings, Submission, Waiter,
    admit::Pass,
    budgets::{Cap, Ledger},
    records::{Pending, RecordHash, Slot},
    shares::Share,
};
use crate::{
    Error, ErrorKind, Result,
    model::{Patch, RecordId, Update},
};

/// More than a record ever has room for beside another patch.
const A_WHOLE_RECORD: u64 = u32::MAX as u64;

#[derive(Clone)]
pub struct Refusal {
    pub error: Error,
    /// What would lift it, if waiting does.
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For this many bytes.
    InLine(Cap, u64),
    ForTime,
    ForCopy,
    ForUnfolding,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, wait: None }
    }
}

/// Where a patch that fits its record goes.
pub struct Target {
    pub slot: Option<Slot>,
    pub hash: RecordHash,
    pub share: Share,
    /// About the most that it adds to memory.
    bytes: u64,
}

fn full(what: &str, wait: Wait) -> Refusal {
    let error =
        Error::new(ErrorKind::BufferFull, format_args!("the buffer is full: {what}; retry later"));
    Refusal { error, wait: Some(wait) }
}

fn record_full(why: &str, slot: Slot, bytes: u64) -> Refusal {
    let error =
        Error::new(ErrorKind::RecordFull, format_args!("the record is full: {why}; retry later"));
    Refusal { error, wait: Some(Wait::InLine(Cap::Record(slot), bytes)) }
}

#[inline]
fn has_room(pending: &Pending, bytes: u64, settings: &Settings, ledger: &Ledger) -> bool {
    // When memory runs short, the writers of a busy record are the first to wait.
    let is_culprit = pending.widened > 0 && ledger.is_half_full();
    let cap = settings.max_record / if is_culprit { 16 } else { 1 };
    pending.open_weight == 0 || u64::from(pending.open_weight) + bytes <= cap
}

impl Core {
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.closed.as_ref().or(self.staging.fault()).map_or(Ok(()), |error| Err(error.clone()))
    }

    pub(super) fn check_producer(&mut self, origin: Option<&Origin>) -> Result<(), Refusal> {
        let Some(origin) = origin else { return Ok(()) };
        if !self.duplicates.producers.has_room_for(&origin.producer) {
            return Err(full("too many producers are remembered", Wait::ForTime));
        }
        if let Some(position) = &origin.position {
            self.duplicates.producers.check_position(origin)?;
            if origin.sequences.is_empty() {
                self.check_journal(position.len() as u64, false)?;
            }
        }
        Ok(())
    }

    /// Checks the caps for all of a call's updates together. A call that could never fit at once
    /// is left to go in pieces.
    pub(super) fn check_whole(
        &mut self,
        submission: &Submission,
        pass: &mut Pass,
    ) -> Result<(), Refusal> {
        if submission.waiting.len() < 2 {
            return Ok(());
        }
        let (mut targets, mut ids) = (Vec::with_capacity(submission.waiting.len()), 0);
        for item in &submission.waiting {
            if self.find_duplicate(item, submission, pass) != Ok(None) {
                continue;
            }
            ids += item.ids().count();
            let Update { record, patch, parts, .. } = &item.update;
            let parts = parts.iter().flat_map(|parts| parts.iter()).map(|it| {
                (&it.record, RecordHash::of(&it.record), &it.patch, it.patch.weight() as u64)
            });
            for (record, hash, patch, weight) in
                parts.chain([(record, item.hash, patch, item.weight)])
            {
                match self.check_record(record, hash, patch, weight, pass) {
                    Ok(target) => targets.push(target),
                    Err(refusal) if refusal.wait.is_some() => return Err(refusal),
                    Err(_) => {}
                }
            }
        }
        let bytes = targets.iter().map(|target| target.bytes).sum::<u64>();
        if bytes <= self.settings.max_memory / 2 && ids <= self.settings.max_ids {
            self.check_room(targets.iter(), ids, pass)?;
            pass.has_room = true;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn share_of(&mut self, record: &RecordId) -> Share {
        self.shares
            .find(&record.table, self.sink.node(record), |share| self.budgets.is_unused(share))
    }

    /// Checks that a patch of this weight can merge into what its record has gathered.
    #[inline]
    pub(super) fn check_merge(
        &mut self,
        record: &RecordId,
        hash: RecordHash,
        patch: &Patch,
        weight: u64,
        now: super::Now,
    ) -> Result<Target, Refusal> {
        let Some(slot) = self.records.find_hashed(hash, record) else {
            let bytes =
                Pending::overhead(record) + super::records::Open::Empty.growth_limit(patch, weight);
            return Ok(Target { slot: None, hash, share: self.share_of(record), bytes });
        };
        let Pending { open, share, .. } = &self.records[slot];
        let mut target = Target { slot: Some(slot), hash, share: *share, bytes: 0 };
        if open.has_counter_of(patch) {
            return Ok(target);
        }
        if !open.is_empty() {
            let open = open.patch();
            if open.holds_back(patch, now.wall) {
                return Err(record_full(
                    "its pending limits must be answered first",
                    slot,
                    A_WHOLE_RECORD,
                ));
            }
            open.accepts(patch, now.wall).map_err(Error::from)?;
        }
        target.bytes = open.growth_limit(patch, weight);
        Ok(target)
    }

    /// Also checks the caps on its record and on dead letters.
    #[inline]
    pub(super) fn check_record(
        &mut self,
        record: &RecordId,
        hash: RecordHash,
        patch: &Patch,
        weight: u64,
        pass: &Pass,
    ) -> Result<Target, Refusal> {
        let target = self.check_merge(record, hash, patch, weight, pass.now)?;
        self.letters.check(record)?;
        if let Some(slot) = target.slot.filter(|_| target.bytes > 0 && !pass.has_room) {
            let has_turn = pass.is_called || !self.budgets.line.has_queue(Cap::Record(slot));
            if !has_turn
                || !has_room(&self.records[slot], weight, &self.settings, self.budgets.ledger())
            {
                return Err(record_full("its pending updates are at their cap", slot, weight));
            }
        }
        Ok(target)
    }

    /// Checks the caps on memory, the journal and ids, for patches that are accepted together.
    #[inline]
    pub(super) fn check_room<'a>(
        &mut self,
        targets: impl Iterator<Item = &'a Target> + Clone,
        ids: usize,
        pass: &Pass,
    ) -> Result<(), Refusal> {
        if pass.has_room {
            return Ok(());
        }
        let bytes = targets.clone().map(|target| target.bytes).sum();
        for target in targets.filter(|_| bytes > 0) {
            self.check_memory(target.share, bytes, pass)?;
        }
        self.check_journal(bytes, pass.is_called)?;
        if ids > self.settings.max_ids {
            return Err(Error::invalid("the batch has more ids than max_ids").into());
        }
        if ids > 0 && !self.duplicates.ids.make_room(ids, pass.now) {
            return Err(full(
                "the update ids of the last 30 seconds are at max_ids",
                Wait::ForTime,
            ));
        }
        Ok(())
    }

    #[inline]
    fn check_memory(&mut self, share: Share, bytes: u64, pass: &Pass) -> Result<(), Refusal> {
        let (line, cap) = (&self.budgets.line, self.settings.max_memory);
        if bytes > cap {
            return Err(Refusal::from(Error::invalid(format_args!(
                "this needs {bytes} bytes of memory, and the cap is {cap}; raise max_memory, and \
                 max_journal to four times that"
            ))));
        }
        let queue = self.budgets.cap_for(share, bytes);
        let has_turn = pass.is_called || !line.has_queue(queue);
        let ahead = if pass.is_called { 0 } else { line.memory_ahead() };
        let letters = self.shares.table(share).map_or(0, |table| self.letters.bytes_of(table));
        if has_turn && self.budgets.ledger().fits(share, letters, bytes, ahead) {
            return Ok(());
        }
        if self.budgets.would_hurry_help(bytes) {
            self.hurry();
        }
        Err(full("pending updates are at max_memory", Wait::InLine(queue, bytes)))
    }

    #[inline]
    pub(super) fn check_journal(&mut self, bytes: u64, is_called: bool) -> Result<(), Refusal> {
        let wait = Wait::InLine(Cap::Journal, bytes);
        if self.staging.is_behind() {
            return Err(full("the disk is behind", wait));
        }
        if !self.staging.make_room(bytes, self.live_bytes()) {
            self.hurry();
        } else if is_called || !self.budgets.line.has_queue(Cap::Journal) {
            return Ok(());
        }
        Err(full("the journal is at max_journal", wait))
    }

    /// For a writer that has stopped waiting.
    pub fn leave_line(&mut self, waiter: &Waiter) {
        self.budgets.line.leave(waiter);
    }

    #[inline]
    pub(super) fn call_waiters(&mut self) {
        if !self.budgets.line.take_may_move() {
            return;
        }
        let live = self.live_bytes();
        let mut unmet = None;
        self.budgets.call(|ledger, cap, bytes, ahead| match cap {
            Cap::Memory { share, .. } => {
                let letters =
                    self.shares.table(share).map_or(0, |table| self.letters.bytes_of(table));
                let fits = ledger.fits(share, letters, bytes, ahead);
                if !fits {
                    unmet = Some(bytes.min(unmet.unwrap_or(u64::MAX)));
                }
                fits
            }
            Cap::Record(slot) => {
                self.records.get(slot).is_none_or(|it| has_room(it, bytes, &self.settings, ledger))
            }
            Cap::Journal => !self.staging.is_behind() && self.staging.make_room(bytes, live),
        });
        if unmet.is_some_and(|bytes| self.budgets.would_hurry_help(bytes)) {
            self.hurry();
        }
    }
}
