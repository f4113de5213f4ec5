//! The checks that refuse a writer or hold it back, and the calling of those who wait.

use std::sync::Arc;

use coalescer_model::{Error, ErrorKind, Patch, RecordId, Result, sink::Sink};

use super::{
    common::{hurry, live_bytes, share_of},
    pass::{Pass, Refusal, Target, Wait},
};
use crate::{
    budgets::{Budgets, Cap, Ledger},
    duplicates::{Duplicates, Origin},
    fences::Fences,
    letters::Letters,
    records::{Open, Pending, RecordHash, Records, Slot},
    schedule::Schedule,
    settings::Settings,
    shares::{Share, Shares},
    staging::Staging,
    time::Now,
    writers::Writers,
};

/// More than a record ever has room for beside another patch.
const A_WHOLE_RECORD: u64 = u32::MAX as u64;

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

#[inline]
fn besides(share: Share, shares: &Shares, letters: &Letters) -> u64 {
    shares.elsewhere(share) + shares.table(share).map_or(0, |table| letters.bytes_of(table))
}

pub struct Caps<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) records: &'a Records,
    pub(crate) letters: &'a Letters,
    pub(crate) writers: &'a Writers,
    pub(crate) fences: &'a Fences,
    pub(crate) shares: &'a mut Shares,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) staging: &'a mut Staging,
}

impl Caps<'_> {
    pub fn check_producer(&mut self, origin: Option<&Origin>) -> Result<(), Refusal> {
        let Some(origin) = origin else { return Ok(()) };
        let (producers, name) = (&self.duplicates.producers, &origin.producer);
        if !producers.has_room_for(name)
            || !producers.knows(name) && !self.duplicates.find_memory(2)
        {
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

    /// Checks that a patch of this weight can merge into what its record has gathered.
    #[inline]
    pub fn check_merge(
        &mut self,
        record: &RecordId,
        hash: RecordHash,
        patch: &Patch,
        weight: u64,
        now: Now,
    ) -> Result<Target, Refusal> {
        let Some(slot) = self.records.find_hashed(hash, record) else {
            if self.records.unread.holds(record) {
                return Err(Refusal::unread(ErrorKind::BufferFull, "the record's earlier updates"));
            }
            let bytes = Pending::overhead(record) + Open::Empty.growth_limit(patch, weight);
            let share = share_of(record, &**self.sink, self.budgets, self.shares);
            return Ok(Target { slot: None, hash, share, bytes });
        };
        let Pending { open, share, .. } = &self.records[slot];
        let mut target = Target { slot: Some(slot), hash, share: *share, bytes: 0 };
        if open.has_counter_of(patch) {
            return Ok(target);
        }
        if !open.is_empty() {
            // A question must not be judged with updates that an expiry has taken.
            let has_ended =
                || self.records[slot].ending().is_some_and(|it| it.deadline <= now.wall);
            let open = open.patch();
            if open.holds_back(patch, now.wall) || patch.asks() && has_ended() {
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
    pub fn check_record(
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
                || !has_room(&self.records[slot], weight, self.settings, self.budgets.ledger())
            {
                return Err(record_full("its pending updates are at their cap", slot, weight));
            }
        }
        Ok(target)
    }

    /// Checks the caps on memory, the journal and ids, for patches that are accepted together.
    #[inline]
    pub fn check_room<'a>(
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
        if ids > 0 { self.check_ids(ids, pass.now) } else { Ok(()) }
    }

    pub fn check_ids(&mut self, count: usize, now: Now) -> Result<(), Refusal> {
        let most = self.duplicates.ids.most_at_once();
        if count > most {
            let why = format_args!("the batch has more than {most} ids; see max_ids");
            return Err(Error::invalid(why).into());
        }
        if !self.duplicates.ids.make_room(count, now) {
            return Err(full("the ids within id_horizon are at max_ids", Wait::ForTime));
        } else if !self.duplicates.find_memory(count) {
            return Err(full(
                "the ids within id_horizon have no more of max_memory",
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
        let besides = besides(share, self.shares, self.letters);
        if has_turn && self.budgets.ledger().fits(share, besides, bytes, ahead) {
            return Ok(());
        }
        if self.budgets.would_hurry_help(bytes) {
            hurry(self.budgets, self.schedule);
        }
        Err(full("pending updates are at max_memory", Wait::InLine(queue, bytes)))
    }

    #[inline]
    pub fn check_journal(&mut self, bytes: u64, is_called: bool) -> Result<(), Refusal> {
        let wait = Wait::InLine(Cap::Journal, bytes);
        if self.staging.is_behind() {
            return Err(full("the disk is behind", wait));
        }
        let live = live_bytes(self.budgets, self.duplicates, self.writers, self.fences);
        if !self.staging.has_disk(bytes, live) {
            self.staging.check_disk(bytes, live - self.budgets.records())?;
            hurry(self.budgets, self.schedule);
            return Err(full("the disk is nearly full", wait));
        } else if !self.staging.make_room(bytes, live) {
            hurry(self.budgets, self.schedule);
        } else if is_called || !self.budgets.line.has_queue(Cap::Journal) {
            return Ok(());
        }
        Err(full("the journal is at max_journal", wait))
    }

    /// Calls the waiting writers that fit now.
    pub fn call_waiters(&mut self) {
        let live = live_bytes(self.budgets, self.duplicates, self.writers, self.fences);
        let (lasting, mut unmet) = (live - self.budgets.records(), None);
        self.budgets.call(|ledger, cap, bytes, ahead| match cap {
            Cap::Memory { share, .. } => {
                let besides = besides(share, self.shares, self.letters);
                let fits = ledger.fits(share, besides, bytes, ahead);
                if !fits {
                    unmet = Some(bytes.min(unmet.unwrap_or(u64::MAX)));
                }
                fits
            }
            Cap::Record(slot) => {
                self.records.get(slot).is_none_or(|it| has_room(it, bytes, self.settings, ledger))
            }
            // It is called to be refused, where no flush would make room.
            Cap::Journal if !self.staging.has_disk(bytes, live) => {
                !self.staging.has_disk(bytes, lasting)
            }
            Cap::Journal => !self.staging.is_behind() && self.staging.make_room(bytes, live),
            Cap::Unread => false,
        });
        if unmet.is_some_and(|bytes| self.budgets.would_hurry_help(bytes)) {
            hurry(self.budgets, self.schedule);
        }
    }
}
