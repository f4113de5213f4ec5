//! A core and its log, with a journal's thread and a driver that run only while they are awake.

use std::sync::Arc;

use coalescer_core::{
    Batch, Core, Found, Micros, Now, Partitions, Route, Settings, Submission, Terms,
    account::{Holder, Reserved},
    history::Recall,
    journal::{Group, GroupNumber, History, Log},
};
use coalescer_engine::{Intake, hotkeys::Detection, journal::Segments, layout::Layouts};
use coalescer_model::{Config, Error, Fence, RecordId, Result, Update, copy::RecordCopy};
use fastrand::Rng;

use crate::{
    disk::SimulatedDisk,
    sabotage::Verdict,
    shelf::Shelver,
    store::{Layout, Store},
};

pub fn at(steady: Micros) -> Now {
    Now { wall: 1_700_000_000_000 + (steady / 1000) as i64, steady }
}

pub struct Instance {
    pub core: Core,
    pub partitions: Partitions,
    /// Whether a call that can merges there, however small it is.
    pub uses_partitions: bool,
    pub intake: Intake,
    log: Box<dyn Log>,
    pub synced: GroupNumber,
    /// Taken from the core, and not yet written.
    group: Option<Group>,
    is_journal_awake: bool,
    /// When the driver wakes.
    pub alarm: Micros,
    /// A planted fault: a change wakes nobody.
    pub loses_wakes: bool,
    pub history: Arc<dyn History>,
    recall: Option<Recall>,
    /// What other engines hold of its account.
    pub others: Reserved,
    found: Option<Found>,
    shelver: Shelver,
    /// The reads for local copies, each with what the store has given by now.
    reads: Vec<(RecordId, Vec<u64>, Option<Fetched>)>,
}

type Fetched = Result<(RecordCopy, Fence)>;

impl Instance {
    pub fn start(disk: &SimulatedDisk, config: &Config, seed: u64, now: Now) -> Result<Self> {
        Self::on(Segments::new(disk.clone(), seed), config, seed, now)
    }

    pub fn on(log: impl Log, config: &Config, seed: u64, now: Now) -> Result<Self> {
        Self::beside(0, log, config, seed, now)
    }

    /// Other engines hold so many bytes of its account.
    pub fn beside(
        others: u64,
        mut log: impl Log,
        config: &Config,
        seed: u64,
        now: Now,
    ) -> Result<Self> {
        let mut settings = Settings::new(config, "simulated".into());
        let mut others_hold = settings.account.open(Holder::Pending);
        others_hold.resize(others);
        let (mut their_ids, lacks_ids) =
            (settings.account.open(Holder::Ids), others > 0 && seed.is_multiple_of(4));
        their_ids.resize(u64::from(lacks_ids) << 30);
        // No run is long enough to fill this, so every resend can be told from a new update.
        settings.max_producer_bytes = 1 << 20;
        if log.shelf().is_some() {
            settings.max_ids_in_memory = settings.max_ids_in_memory.min(10 + settings.max_ids / 8);
        }
        let (mut core, replayed) = Core::recover(&mut log, settings, Arc::new(Layout), seed, now)?;
        replayed.check(&core.view(), config.change_store)?;
        core.journaling().write_base(&mut log, now)?;
        Ok(Self {
            intake: Intake::new(config, Arc::new(Layout), Layouts::new(config)?)?,
            synced: core.view().staged(),
            core,
            partitions: Partitions::default(),
            uses_partitions: !seed.is_multiple_of(3),
            history: log.history(),
            recall: None,
            others: others_hold,
            found: None,
            shelver: Shelver::Idle,
            log: Box::new(log),
            group: None,
            is_journal_awake: true,
            alarm: 0,
            loses_wakes: false,
            reads: Vec::new(),
        })
    }

    /// As the runtime does under its lock.
    pub fn with<T>(&mut self, change: impl FnOnce(&mut Core) -> T) -> T {
        self.core.look_at_account();
        self.core.join(&self.partitions);
        let output = change(&mut self.core);
        let wakes = self.core.wakes();
        if !self.loses_wakes {
            self.is_journal_awake |= wakes.journal;
            self.alarm = if wakes.driver { 0 } else { self.alarm };
        }
        output
    }

    pub fn check(
        &self,
        updates: impl IntoIterator<Item = Update>,
        terms: Terms,
        now: Now,
    ) -> Submission {
        let mut submission = Submission::new(terms, 0);
        let mut monitor = coalescer_model::config::Monitor::default();
        monitor.detect = false;
        let sampler = &mut Detection::new(&monitor, 1).sampler();
        assert!(
            self.intake
                .take(updates.into_iter().map(Ok), &mut submission, sampler, || now.wall)
                .is_none()
        );
        submission
    }

    pub fn offer(&mut self, submission: &mut Submission, will_wait: bool, now: Now) {
        submission.encode(now.wall);
        self.core.look_at_account();
        let route = Route::of(submission, now).filter(|_| self.uses_partitions);
        let passage = route.and_then(|route| self.core.enter(&self.partitions, submission, route));
        let has_passed = passage.map(|passage| passage.run(submission)).is_some();
        let is_left = !has_passed || submission.is_held_back();
        self.with(|core| is_left.then(|| core.submit(submission, will_wait, now)));
        self.reads
            .extend(submission.to_read.drain(..).map(|(record, writers)| (record, writers, None)));
    }

    /// One step of a read for a local copy. Nobody else writes, so no outside change may show.
    pub fn read_copy(
        &mut self,
        store: &Store,
        has_fence: bool,
        rng: &mut Rng,
        now: Now,
    ) -> Verdict {
        let chosen = rng.usize(..self.reads.len().max(1));
        match self.reads.get_mut(chosen) {
            None => {}
            Some((_, _, read @ None)) if store.is_down => {
                *read = Some(Err(Error::unavailable("down")))
            }
            Some((record, writers, read @ None)) => {
                let mut snapshot = store.snapshot(record);
                snapshot.fence.writers.retain(|writer, _| has_fence && writers.contains(writer));
                let mut copy = RecordCopy::new(&snapshot, true);
                copy.book = store.book(record, |hold| hold.charge.is_some());
                *read = Some(Ok((copy, snapshot.fence)));
            }
            Some(_) => {
                let (record, _, read) = self.reads.swap_remove(chosen);
                let read = read.unwrap();
                if let Some(field) =
                    self.with(|core| core.reading().copy_was_read(&record, read, now))
                {
                    return Err(format!("the copy of {record} has gone wrong at {field}"));
                }
            }
        }
        Ok(())
    }

    /// One step of the task for ids.
    pub fn shelve(&mut self, awaits_journal: bool, now: Now) {
        let Some(shelf) = self.log.shelf() else { return };
        let synced = if awaits_journal { self.synced } else { GroupNumber::MAX };
        self.shelver.step(&mut self.core, &*shelf, synced, now);
        self.with(|_| ());
    }

    /// One step of the task that reads what the start has left in the log.
    pub fn reread(&mut self, now: Now) -> Verdict {
        if let Some(mut found) = self.found.take() {
            let has_more = self.with(|core| core.replay().take_found(&mut found, now));
            self.found = has_more.then_some(found);
        } else if let Some(reread) = self.with(|core| core.replay().reread(now)) {
            match reread.run(&*self.history, now) {
                Ok(found) => self.found = Some(found),
                Err(error) if error.retry_after().is_some() => {}
                Err(error) => return Err(format!("what was left in the log is lost: {error}")),
            }
        }
        self.with(|_| Ok(()))
    }

    /// What the journal's thread does once a second.
    pub fn look_at_disk(&mut self) {
        self.log.look();
        let usage = self.log.usage();
        self.with(|core| core.journaling().looked(usage));
    }

    pub fn repeat_reads(&mut self) {
        self.reads.iter_mut().for_each(|(_, _, read)| *read = None);
    }

    pub fn write(&mut self, update: Update, now: Now) -> Submission {
        let mut submission = self.check([update], Terms::default(), now);
        self.offer(&mut submission, false, now);
        submission
    }

    pub fn is_journal_awake(&self) -> bool {
        self.is_journal_awake
    }

    /// One step of the journal's thread. Gives what came of a write, and whether it ended a checkpoint.
    pub fn journal(&mut self, now: Now) -> Option<(Result<bool>, bool)> {
        let Some(mut group) = self.group.take() else {
            if self.is_journal_awake && self.core.journaling().is_group_ready(0) {
                self.group = self.with(|core| core.journaling().take_group(Vec::new(), now));
            } else if std::mem::take(&mut self.is_journal_awake) {
                self.core.journaling().set_awaited(Some(0));
            }
            return None;
        };
        let mut outcome = self.log.write(&mut group);
        if outcome == Ok(true) {
            self.synced = group.position;
            if group.ends_checkpoint {
                outcome = self.log.reclaim(group.replaces_events).map(|()| true);
            }
        }
        let usage = self.log.usage();
        self.with(|core| core.journaling().written(&group, &outcome, usage));
        Some((outcome, group.ends_checkpoint))
    }

    /// One step of the driver.
    pub fn poll(&mut self, now: Now) -> Option<Batch> {
        if let Some(recall) = self.recall.take() {
            let found = recall.run(&*self.history);
            self.with(|core| core.recalled(&recall, found, now));
            self.alarm = 0;
        }
        if now.steady < self.alarm {
            return None;
        }
        let (batch, alarm) = self.core.poll(now);
        (self.alarm, self.recall) = (alarm, self.core.recall());
        self.with(|_| batch)
    }

    /// The end of a call wakes the driver.
    pub fn settle(
        &mut self,
        batch: &Batch,
        outcomes: Vec<coalescer_model::Outcome>,
        latency: Micros,
        now: Now,
    ) {
        self.with(|core| core.settle(batch, outcomes, latency, now));
        self.alarm = 0;
    }
}
