//! Owns the parts, and lends each step the ones that it uses.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc, time::Duration};

use coalescer_model::{Config, Error, Outcome, Patch, RecordId, Result, Text, sink::Sink};

use crate::{
    batch::Batch,
    budgets::{Budgets, Waiter},
    copies::Copies,
    duplicates::{Duplicates, Ids},
    fences::Fences,
    groups::LetterGroup,
    history::{Kept, Recall, Recalled},
    journal::{Entry, Log, Store, Updates},
    letters::Letters,
    partitions::{Partitions, Passage, Route},
    records::{Claim, Phase, RecordHash, Records, Slot, Ticket},
    refusals::Refusals,
    schedule::{Aside, Schedule},
    settings::Settings,
    shares::{OVERFLOW, Shares},
    sleepers::Sleepers,
    staging::Staging,
    stats::Stats,
    steps::{
        admit::Admission,
        advance::Settling,
        caps::Caps,
        checkpoint::Journaling,
        common::hurry,
        lend::Entered,
        pass::Wait,
        read::Reading,
        replay::{Replay, Replayed},
        seal::Sealing,
        view::View,
        witness::Witnessing,
    },
    submission::Submission,
    time::{Micros, Now},
    writers::Writers,
};

pub struct Core {
    settings: Settings,
    /// Asked only where a record lives.
    sink: Arc<dyn Sink>,
    records: Records,
    entered: Entered,
    shares: Shares,
    budgets: Budgets,
    copies: Copies,
    duplicates: Duplicates,
    letters: Letters,
    history: Kept,
    fences: Fences,
    schedule: Schedule,
    writers: Writers,
    staging: Staging,
    sleepers: Sleepers,
    /// Why nothing new is admitted, once that is so for good.
    closed: Option<Error>,
    awaits_memory: bool,
    totals: Stats,
    refusals: Refusals,
}

/// Who has work now, and would not wake for it by itself.
#[derive(Default)]
pub struct Wakes {
    pub journal: bool,
    pub driver: bool,
    /// Whoever tells the core when others free memory.
    pub memory: bool,
}

/// Ids and producers that one call looks at for expiry, besides one for each of its updates.
const EXPIRY_STEPS: usize = 16;

impl Core {
    /// Rebuilds it from the journal, without the store.
    pub fn recover(
        log: &mut dyn Log,
        settings: Settings,
        sink: Arc<dyn Sink>,
        seed: u64,
        now: Now,
    ) -> Result<(Self, Replayed)> {
        let settings = settings.for_log(log.properties());
        let mut core = Self {
            sink,
            records: Records::new(settings.max_memory / 32 / u64::from(settings.log.shards)),
            entered: Entered::default(),
            shares: Shares::new(settings.account.clone()),
            budgets: Budgets::new(&settings),
            copies: Copies::new(&settings),
            duplicates: Duplicates::new(&settings),
            letters: Letters::new(settings.max_letters, settings.log.shard),
            history: Kept::new(&settings),
            fences: Fences::new(&settings, now),
            schedule: Schedule::new(&settings, seed),
            writers: Writers::new(seed >> 1),
            staging: Staging::new(&settings),
            sleepers: Sleepers::default(),
            closed: None,
            awaits_memory: false,
            totals: Stats::default(),
            refusals: Refusals::default(),
            settings,
        };
        let replayed = core.replay().run(log, now)?;
        core.publish();
        Ok((core, replayed))
    }

    /// Admits what it can. Updates that a cap holds back stay in the submission, with the cap as
    /// their result. If its caller `will_wait`, it joins the line.
    pub fn submit(&mut self, submission: &mut Submission, will_wait: bool, now: Now) {
        self.duplicates.expire(EXPIRY_STEPS + submission.waiting.len(), now);
        let waiter = submission.waiter.take();
        submission.reads.clear();
        let (open, is_closed) = (self.check_open(), self.closed.is_some());
        let mut pass = self.admission().begin(submission, open, now);
        pass.is_called = waiter.as_ref().is_some_and(|waiter| self.budgets.line.leave(waiter));

        let mut admission = self.admission();
        if submission.terms.is_atomic && pass.rest.is_none() {
            pass.rest = admission.admit_all(submission, &mut pass).err();
        } else if submission.terms.waits_whole && pass.rest.is_none() {
            pass.rest = admission.check_whole(submission, &mut pass).err();
        }
        admission.admit_each(submission, &mut pass);
        submission.copy_results();
        admission.resends().note_sequences(submission, &pass, !is_closed);
        admission.resends().note_key(submission, &pass);
        let is_over = !will_wait || !submission.is_held_back();
        submission.position = match is_over && submission.results.iter().any(Result::is_ok) {
            true => self.journaling().position_for_answer(now),
            false => self.staging.tail.position(),
        };

        if let Some(Wait::InLine(cap, bytes)) = pass.wait.filter(|_| will_wait) {
            let place = waiter.filter(|_| pass.accepted == 0);
            submission.waiter = Some(self.budgets.line.join(cap, bytes, place));
        }
        if is_over {
            let awaits_journal = !submission.terms.is_buffered && submission.claims.is_empty();
            self.sleepers.callers += if awaits_journal { submission.results.len() } else { 0 };
            for error in submission.results.iter().filter_map(|result| result.as_ref().err()) {
                self.totals.refused += 1;
                self.refusals.note(error, now.steady);
            }
        }
        if self.budgets.wants_hurry() {
            self.hurry();
        }
    }

    /// Lets a call into the partitions, where it is as good as accepted. From then on the core has no
    /// records, and only this and the journal's waiting may come before the next [`join`](Self::join).
    pub fn enter<'a>(
        &mut self,
        partitions: &'a Partitions,
        submission: &mut Submission,
        route: Route,
    ) -> Option<Passage<'a>> {
        if !self.entered.can_be_followed_by(submission) {
            self.join(partitions);
        }
        let unstaged = self.entered.bytes();
        if self.check_open().is_err() || !self.admission().may_enter(submission, unstaged) {
            return None;
        }
        self.budgets.set_promised(self.budgets.promised() + submission.plain_bytes.take()?);
        if self.entered.is_empty() {
            partitions.trade(&mut self.records.partitions);
        }
        self.entered.add(submission, &route.passed);
        if self.staging.tail.is_empty() {
            self.staging.tail.mark(route.passed.now.wall);
        }
        submission.position = self.staging.tail.position();
        self.sleepers.callers +=
            if submission.terms.is_buffered { 0 } else { submission.results.len() };
        Some(partitions.enter(route, self.settings.large_patch()))
    }

    /// Waits for the calls in the partitions, takes the records back, and stages those calls.
    #[inline]
    pub fn join(&mut self, partitions: &Partitions) {
        if !self.entered.is_empty() {
            self.entered = Entered::default();
            self.budgets.set_promised(0);
            let passed = partitions.trade(&mut self.records.partitions);
            passed.into_iter().for_each(|passed| self.admission().stage(passed));
        }
    }

    /// For a writer that has stopped waiting.
    pub fn leave_line(&mut self, waiter: &Waiter) {
        self.budgets.line.leave(waiter);
    }

    pub fn count_wait(&mut self, on_records: bool, time: Duration) {
        *(if on_records { &mut self.totals.record_wait } else { &mut self.totals.buffer_wait }) +=
            time;
    }

    /// The next batch, if one is to go now. It also sets the driver's alarm, and returns it.
    pub fn poll(&mut self, now: Now) -> (Option<Batch>, Micros) {
        let mut batch = self.sealing().next_call(now).map(|call| {
            let (mut settling, slots) = (self.settling(), call.lanes.iter().flat_map(|it| &it.1));
            let given_up = slots.copied().filter(|&slot| settling.give_up_if_too_old(slot, now));
            let given_up = BTreeSet::from_iter(given_up);
            self.sealing().batch(call, &given_up, now)
        });
        if let Some(empty) = batch.take_if(|batch| batch.flushes.is_empty()) {
            self.settling().settle(&empty, Vec::new(), 0, now);
            // That may have ended what others wait for, so the driver is to look again.
            self.schedule.timers.set_window(0, Slot::MAX);
        }
        let alarm = self.sealing().next_alarm(now);
        self.sleepers.set_alarm(alarm);
        (batch, alarm)
    }

    /// Takes one answer for each of the batch's flushes.
    pub fn settle(&mut self, batch: &Batch, outcomes: Vec<Outcome>, latency: Micros, now: Now) {
        self.settling().settle(batch, outcomes, latency, now);
    }

    /// What rejected flushes need of the history. Run it without the lock, and give it to `recalled`.
    pub fn recall(&mut self) -> Option<Recall> {
        self.settling().recall()
    }

    pub fn recalled(&mut self, recall: &Recall, found: Result<Recalled>, now: Now) {
        self.settling().recalled(recall, found, now);
    }

    /// Takes back the questions of a caller who waits no longer, as soon as that is certain to hold.
    /// Unless it `is_due`, only those to a store that is failing.
    pub fn withdraw(&mut self, claims: &[Claim], is_due: bool, now: Now) {
        claims.iter().for_each(|claim| self.settling().withdraw(claim, is_due, now));
    }

    /// The ids, for moving the oldest to the shelf.
    pub fn ids(&mut self) -> &mut Ids {
        &mut self.duplicates.ids
    }

    /// Ends every window now. Give what it returns to [`View::is_settled`].
    pub fn hurry(&mut self) -> Micros {
        hurry(&mut self.budgets, &mut self.schedule)
    }

    /// Ends the record's window. The ticket ends once all that it has pending now is stored.
    pub fn hurry_record(&mut self, record: &RecordId) -> Option<Arc<Ticket>> {
        let slot = self.records.find(record)?;
        let pending = Some(&mut self.records[slot]).filter(|it| !it.changes_nothing())?;
        if pending.has_open() && pending.widened == 0 && pending.due != 0 {
            pending.due = 0;
            if pending.phase == Phase::Gathering {
                self.schedule.gather(pending, slot);
            }
        }
        pending.open_ticket().or_else(|| pending.underway_ticket())
    }

    pub fn letter_groups(&mut self) -> Vec<LetterGroup> {
        self.letters.groups()
    }

    pub fn drop_letter(&mut self, id: u64, now: Now) -> Result<()> {
        self.check_open()?;
        self.admission().lettering().remove(id, now)?;
        for slot in self.letters.release() {
            self.schedule.bring_back(&mut self.records[slot], slot, Aside::Letters);
        }
        Ok(())
    }

    /// Replaces a letter with its patch as a new update, in one journal group.
    pub fn retry_letter(
        &mut self,
        id: u64,
        record: &RecordId,
        patch: Patch,
        now: Now,
    ) -> Result<()> {
        self.check_open()?;
        let (mut caps, weight) = (self.caps(), patch.weight() as u64);
        // The patch only moves within memory, so the caps on memory do not apply.
        caps.check_journal(weight, false).map_err(|refusal| refusal.error)?;
        let target = caps.check_merge(record, RecordHash::of(record), &patch, weight, now);
        let target = target.map_err(|refusal| refusal.error)?;
        self.drop_letter(id, now)?;
        if !patch.is_empty() {
            self.staging.tail.set_caller(&format!("dead letter {id}").into());
            let update = Updates::One(Cow::Owned(patch), None);
            self.admission().merging().accept(&target, record, update, now);
        }
        Ok(())
    }

    /// What no update would set off while there are none. Says whether more is to do.
    pub fn tick(&mut self, now: Now) -> bool {
        if self.budgets.wants_hurry() {
            self.hurry();
        }
        if self.staging.tail.has_events && self.history.wants_checkpoint(now) {
            self.staging.want_checkpoint();
        }
        self.journaling().trim_history(now);
        self.budgets.line.expire(now.steady);
        self.fences.expire(now);
        self.records.expire_deadlines(now.wall);
        self.duplicates.shrink();
        self.duplicates.expire(4096, now)
    }

    /// Takes what others hold of the account. It comes before any change.
    #[inline]
    pub fn look_at_account(&mut self) {
        self.budgets.look();
    }

    #[inline]
    fn publish(&mut self) {
        self.budgets.publish(|share, bytes| self.shares.publish(share, bytes));
        self.duplicates.publish(self.records.deadlines.weight());
        self.copies.publish();
    }

    /// Names the store in the next checkpoint, for whoever rewrites a journal without the settings.
    pub fn set_store(&mut self, store: Store) {
        self.settings.store = store;
    }

    /// Goes by other tables and windows from now on, and by another sink for the same store. Ask
    /// [`View::check_move`] first.
    pub fn reload(&mut self, config: &Config, sink: Arc<dyn Sink>, now: Now) {
        let settings = self.settings.reloaded(config);
        let (old, new) = (&self.settings.store.mappings, &settings.store.mappings);
        let has_moved = |table: &Text| old.get(&**table) != new.get(&**table);
        // Flushes that the store loses must not be repeated under another mapping.
        if self.shares.of_tables(has_moved).any(|share| share != OVERFLOW) {
            let servers = self.fences.carried().unwrap_or_default().1;
            self.fences.restore(Vec::new(), servers.clone());
            self.staging.tail.push(now.wall, &Entry::Expected(Vec::new(), servers));
        }
        if old != new {
            self.staging.tail.push(now.wall, &Entry::Store(Cow::Borrowed(&settings.store)));
        }
        // Or a record would wait out a window that no longer holds.
        if !settings.has_windows_of(&self.settings) {
            self.hurry();
        }
        (self.settings, self.sink) = (settings, sink);
    }

    /// Holds back the flushes of one table or of all, or lets them go again. Give what it returns
    /// to [`View::may_pass_pause`].
    pub fn set_paused(&mut self, table: Option<Text>, is_paused: bool, now: Now) -> Result<Micros> {
        self.check_open()?;
        self.schedule.pauses.set(table, is_paused, now.wall)?;
        self.staging.tail.push(now.wall, &Entry::Paused(self.schedule.pauses.clone()));
        Ok(self.schedule.ages.next())
    }

    /// For when the store has shown that the journal is no old copy.
    pub fn forget_earlier_writers(&mut self, now: Now) {
        if !std::mem::take(&mut self.writers.earlier).is_empty() {
            self.staging.tail.push(now.wall, &Entry::Runs(self.writers.runs()));
        }
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        self.closed.as_ref().or(self.staging.fault()).map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Refuses all updates from now on, those that wait included.
    pub fn close(&mut self, why: Error) {
        self.closed.get_or_insert(why);
        self.budgets.line.call_all();
    }

    /// Refuses all updates, and has the journal's thread end once it has written what is staged.
    pub fn stop(&mut self) {
        self.close(Error::closed());
        self.journaling().stop();
    }

    /// For a step that has broken off. What it has done so far never reaches the journal.
    pub fn spoil(&mut self, why: Error) {
        self.staging.is_spoiled = true;
        self.close(why);
        self.sleepers.is_stopping = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.sleepers.is_stopping
    }

    /// To be called after every change. It calls the waiting writers that now fit.
    #[inline]
    pub fn wakes(&mut self) -> Wakes {
        self.publish();
        if self.budgets.line.take_may_move() {
            self.caps().call_waiters();
        }
        let awaited = self.sleepers.journal_awaits();
        let journal = awaited.is_some_and(|callers| self.journaling().is_group_ready(callers));
        let driver =
            self.schedule.timers.next().is_some_and(|due| self.sleepers.is_before_alarm(due));
        self.sleepers.wake(journal, driver);
        let awaits_memory = self.view().awaits_memory();
        let memory = !std::mem::replace(&mut self.awaits_memory, awaits_memory) && awaits_memory;
        Wakes { journal, driver, memory }
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        lend!(self => View: settings, records, shares, budgets, copies, duplicates, letters,
            history, fences, schedule, writers, staging, totals, refusals; mut)
    }

    #[inline]
    pub fn reading(&mut self) -> Reading<'_> {
        lend!(self => Reading: settings, sink, writers; mut records, copies, totals)
    }

    #[inline]
    pub fn journaling(&mut self) -> Journaling<'_> {
        lend!(self => Journaling: settings, records, entered, duplicates, letters, writers, fences,
            schedule; mut history, budgets, staging, sleepers)
    }

    pub fn witnessing(&mut self) -> Witnessing<'_> {
        lend!(self => Witnessing: settings, history; mut fences, letters, budgets, staging, totals)
    }

    #[inline]
    fn admission(&mut self) -> Admission<'_> {
        lend!(self => Admission: settings, sink, writers, fences;
            mut records, shares, budgets, copies, duplicates, letters, schedule, staging, totals)
    }

    #[inline]
    fn caps(&mut self) -> Caps<'_> {
        lend!(self => Caps: settings, sink, records, letters, writers, fences;
            mut shares, budgets, duplicates, schedule, staging)
    }

    #[inline]
    fn sealing(&mut self) -> Sealing<'_> {
        lend!(self => Sealing: settings, sink, shares;
            mut records, budgets, schedule, writers, staging, totals)
    }

    #[inline]
    fn settling(&mut self) -> Settling<'_> {
        lend!(self => Settling: settings, sink;
            mut records, budgets, copies, duplicates, letters, history, fences,
            schedule, writers, staging, totals)
    }

    #[inline]
    pub fn replay(&mut self) -> Replay<'_> {
        lend!(self => Replay: settings, sink;
            mut records, shares, budgets, duplicates, letters, history, fences,
            schedule, writers, staging, totals)
    }
}
