//! Rebuilds the core from the journal, without the store.

use std::sync::Arc;

use coalescer_model::{Error, ErrorKind, Flush, Rejection, Result, sink::Sink};

use super::{common::share_of, letter::Lettering, view::View};
use crate::{
    account::Holder,
    budgets::Budgets,
    duplicates::Duplicates,
    fences::Fences,
    history::Kept,
    journal::{Content, Entry, Log, Part, Scan, Store},
    letters::Letters,
    rebuilt::Rebuilt,
    records::{Pending, Phase, Records, Slot, Underway, WARMED},
    schedule::{Aside, Schedule},
    settings::Settings,
    shares::{OVERFLOW, Shares},
    staging::Staging,
    stats::Stats,
    time::Now,
    writers::{Earlier, Writers},
};

/// What keeps the share of an unread part in use.
pub(super) const PART_BYTES: i64 = 64;
/// With more tables than this to leave in the log, all count as one.
const MOST_SLICES: usize = 64;
/// About what an id or an answer takes.
const ID_BYTES: u64 = 64;
/// Where the dead letters have no room for this much, a rejected flush is held without a try.
const SMALL_LETTER: u64 = 64 << 10;

/// What a replay has found, besides what is pending.
pub struct Replayed {
    pub scan: Scan,
    /// Where the journal says that its updates go.
    pub store: Option<Store>,
}

impl Replayed {
    /// Refuses a journal that is damaged, or whose updates are meant for somewhere else.
    pub fn check(&self, core: &View<'_>, change_store: bool) -> Result<()> {
        if let Some(gap) = self.scan.gaps.first() {
            let advice = "restore it, or run `coalescer journal salvage` to save what can be read";
            return Err(Error::new(
                ErrorKind::Corrupt,
                format_args!("the journal is damaged: {gap}; {advice}"),
            ));
        }
        let old = self.store.as_ref().filter(|_| !change_store);
        old.map_or(Ok(()), |old| core.check_move(old, &core.settings.store))
    }
}

pub struct Replay<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) sink: &'a Arc<dyn Sink>,
    pub(crate) records: &'a mut Records,
    pub(crate) shares: &'a mut Shares,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) duplicates: &'a mut Duplicates,
    pub(crate) letters: &'a mut Letters,
    pub(crate) history: &'a mut Kept,
    pub(crate) fences: &'a mut Fences,
    pub(crate) schedule: &'a mut Schedule,
    pub(crate) writers: &'a mut Writers,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

struct Reader<'a, 'b> {
    parts: &'a mut Replay<'b>,
    rebuilt: Rebuilt,
    store: Option<Store>,
    /// What earlier replays have left.
    unread: Vec<Part>,
    /// What the ids would take, once they are left in the log.
    left_ids: Option<u64>,
    /// What the records and the ids may weigh before the account is looked at again.
    allowed: u64,
    now: Now,
    follows_gap: bool,
}

impl Replay<'_> {
    pub fn run(&mut self, log: &mut dyn Log, now: Now) -> Result<Replayed> {
        let mut reader = Reader {
            rebuilt: Rebuilt::new(std::mem::replace(self.records, Records::new(0)), None),
            parts: self,
            store: None,
            unread: Vec::new(),
            left_ids: None,
            allowed: 0,
            now,
            follows_gap: false,
        };
        let scan = log.replay(&mut |event| match event {
            Some(entry) => reader.entry(entry),
            None => (reader.follows_gap, reader.rebuilt.has_gap) = (true, true),
        })?;
        if reader.follows_gap {
            reader.rebuilt.suspect_all();
        }
        reader.fit();
        let Reader { store, rebuilt, mut unread, left_ids, .. } = reader;
        let Rebuilt { records, arrivals, suspects, left, .. } = rebuilt;
        if !left.is_empty() || left_ids.is_some() {
            log.keep_replayed()?;
            self.staging.tail.has_events = true;
        }
        let left = left.into_iter().map(Content::Records);
        let left = left.chain(left_ids.map(|bytes| Content::Ids(now.wall, bytes)));
        unread.extend(left.map(|content| Part { log: scan.read, content }));
        *self.records = records;
        self.duplicates.ids.restore(log.shelf().as_deref(), now)?;
        self.duplicates.expire(usize::MAX, now);
        self.budgets.set_letters(self.letters.weight());
        self.staging.written(&Ok(false), scan.bytes);
        self.staging.looked(log.usage());
        self.history.read(log.usage());
        self.fences.expire(now);
        self.records.unread.since = self.schedule.ages.stamp(now.steady);
        // Rows that refer to earlier ones then meet few conflicts.
        for slots in arrivals.chunks(WARMED) {
            self.records.warm_slots(slots.iter().copied());
            slots.iter().for_each(|&slot| self.resume(slot));
        }
        unread.into_iter().for_each(|part| self.leave(part));
        self.history.pin(self.records.unread.start());
        self.schedule.ages.recovered_before = self.schedule.ages.next();
        let why = Rejection::new("a gap in the journal hides whether this was stored already");
        for (record, patches) in suspects {
            patches.into_iter().for_each(|patch| self.lettering().make(&record, patch, &why, now));
        }
        // With nothing pending there is nothing to repeat, and a gap hides how far the writers came.
        if self.totals.pending_records == 0 || !scan.gaps.is_empty() {
            self.writers.earlier = Earlier::default();
        }
        // Another store has none of the flushes, and has lost none.
        if !scan.gaps.is_empty() || store.as_ref().is_none_or(|it| *it != self.settings.store) {
            *self.fences = Fences::new(self.settings, now);
        }
        Ok(Replayed { scan, store })
    }

    /// Records that stay in the log count as one that is pending, so that a flush waits for them.
    fn leave(&mut self, part: Part) {
        let mut share = OVERFLOW;
        if let Content::Records(slice) = &part.content {
            if let Some(table) = &slice.table {
                share = self.shares.find(table, 0, |share| self.budgets.is_unused(share));
            }
            self.budgets.charge(share, PART_BYTES);
            self.schedule.ages.add(share, self.records.unread.since);
            self.totals.pending_records += 1;
        }
        self.records.unread.parts.push((part, share));
        self.budgets.set_has_unread(true);
    }

    /// Counts a replayed record, and makes it due.
    pub(super) fn resume(&mut self, slot: Slot) {
        let Some(pending) = self.records.get(slot) else { return };
        if pending.is_idle() {
            return drop(self.records.remove(slot));
        }
        let share = share_of(&pending.id, &**self.sink, self.budgets, self.shares);
        let since = self.records.unread.since;
        self.totals.pending_records += 1;
        self.schedule.ages.add(share, since);
        let pending = &mut self.records[slot];
        pending.share = share;
        pending.since = since;
        pending.weigh_open();
        self.budgets
            .charge(share, Pending::overhead(&pending.id) as i64 + i64::from(pending.open_weight));
        let Some(underway) = pending.underway_mut() else {
            return self.schedule.gather(pending, slot);
        };
        underway.weight = underway.weigh();
        underway.since = since;
        let growth = Underway::overhead(underway.flush.record());
        self.budgets.seal(share, growth);
        self.budgets.charge(share, (underway.weight - growth) as i64);
        let has_no_room = |(flush, _): &(Flush, _)| {
            !self
                .letters
                .has_room(&flush.record().table, (flush.patch().weight() as u64).min(SMALL_LETTER))
        };
        if underway.rejected.as_ref().is_some_and(has_no_room) {
            pending.phase = Phase::Flushing;
            self.schedule.set_aside(pending, Aside::Letters);
            self.letters.hold(&pending.id.table, slot);
        } else {
            self.schedule.resend(pending, slot);
        }
    }

    #[inline]
    fn lettering(&mut self) -> Lettering<'_> {
        lend!(self => Lettering: ; mut letters, budgets, staging, totals)
    }
}

impl Reader<'_, '_> {
    #[inline(always)]
    fn entry(&mut self, entry: Entry<'static>) {
        let parts = &mut *self.parts;
        parts.staging.tail.has_events |= entry.is_event();
        parts.staging.tail.seals += u64::from(matches!(entry, Entry::Seal(..)));
        entry.flush_id().into_iter().for_each(|id| parts.writers.earlier.note(id));
        match entry {
            _ if entry.record().is_some() => self.rebuilt.take(entry),
            Entry::Clock { now, seals } => {
                if std::mem::take(&mut self.follows_gap) && seals != parts.staging.tail.seals {
                    self.rebuilt.suspect_all();
                }
                (self.rebuilt.clock, parts.staging.tail.seals) = (now, seals);
            }
            Entry::Sender(letter, tag) => parts.letters.set_sender(letter, tag),
            Entry::Fenced(confirmed) => parts.fences.confirm(&confirmed),
            Entry::Expected(confirmed, servers) => parts.fences.restore(confirmed, servers),
            Entry::Unfenced(lost) => parts.fences.forget(&lost),
            Entry::Vetted(server) => parts.fences.restore_server(server),
            Entry::Spans(spans) => parts.history.restore(spans),
            Entry::Letter(letter) => parts.letters.insert(letter.into_owned()),
            Entry::Letters(pack) => parts.letters.insert_pack(&pack),
            Entry::LetterGone(id) => drop(parts.letters.remove(id)),
            Entry::Sequences { producer, floor, accepted, seen } => {
                let seen = self.now.to_age_clock(seen);
                parts.duplicates.producers.add(&producer, floor, &accepted, seen);
            }
            Entry::CheckpointBegin { store, last_letter } => {
                (self.store, self.unread) = (Some(store.into_owned()), Vec::new());
                parts.fences.restore(Vec::new(), Vec::new());
                parts.letters.skip_ids_to(last_letter);
            }
            Entry::Unread(unread) => {
                self.rebuilt.follow(&unread);
                self.unread = unread;
            }
            Entry::Store(store) => self.store = Some(store.into_owned()),
            Entry::Paused(pauses) => parts.schedule.pauses = pauses,
            Entry::Runs(runs) => parts.writers.earlier = Earlier::new(runs),
            Entry::Replies(producer, replies) => {
                parts.duplicates.producers.keep_replies(&producer, &replies)
            }
            Entry::Position(producer, position) => {
                parts.duplicates.producers.keep_position(&producer, position)
            }
            Entry::Id(..)
            | Entry::OldId(..)
            | Entry::NumberedId(..)
            | Entry::Note(..)
            | Entry::Reply(..)
                if let Some(bytes) = &mut self.left_ids =>
            {
                *bytes += ID_BYTES
            }
            entry => parts.duplicates.ids.replay(entry, self.now),
        }
        if self.rebuilt.weight + self.parts.duplicates.ids.weight() > self.allowed {
            self.fit();
        }
    }

    /// Tells the account what is here, and leaves in the log what that has no room for.
    fn fit(&mut self) {
        let Replay { settings, budgets, duplicates, .. } = &mut *self.parts;
        let (account, max) = (&settings.account, settings.max_memory);
        duplicates.publish(0);
        // Beside a file they move to the shelf instead, as soon as it runs.
        if settings.log.can_be_taken_over
            && duplicates.ids.weight() > 0
            && account.held(Holder::Ids) > account.room(Holder::Ids) + account.floor(Holder::Ids)
        {
            self.left_ids = Some(duplicates.ids.weight());
            duplicates.forget_ids(settings);
        }
        budgets.set_replayed(self.rebuilt.weight);
        let (common, mut reserve) = budgets.ledger().room_for_log();
        // What one stuck table has held before fits again, with its seals and half of the reserve.
        let fits_again = || {
            let sealed = self.rebuilt.records.iter().filter(|it| it.underway().is_some());
            let seals: u64 = sealed.map(|it| Underway::overhead(&it.id)).sum();
            let is_own = budgets.ledger().is_alone() && self.rebuilt.left.is_empty();
            is_own && self.rebuilt.weight <= common + max / 32 + seals.min(max / 8)
        };
        if self.rebuilt.weight > common && !fits_again() {
            let (mut room, entitlement) = (common / 8 * 7, reserve);
            for (table, weight) in self.rebuilt.tables() {
                if weight <= reserve && account.of_table(&table) + weight <= entitlement {
                    reserve -= weight;
                } else if weight <= room {
                    room -= weight;
                } else {
                    let left = &self.rebuilt.left;
                    let is_named =
                        left.len() < MOST_SLICES && left.iter().all(|it| it.table.is_some());
                    let table = is_named.then_some(table);
                    let most = if is_named { std::mem::take(&mut room) } else { common / 8 * 7 };
                    let cut = self.rebuilt.cut(table.as_ref(), most);
                    cut.into_iter().for_each(|from| self.rebuilt.leave(table.clone(), from));
                    if !is_named {
                        break;
                    }
                }
            }
            budgets.set_replayed(self.rebuilt.weight);
        }
        self.allowed = self.rebuilt.weight + duplicates.ids.weight() + max / 128;
    }
}
