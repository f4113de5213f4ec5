//! One run: the real core and journal, stepped in a random order among faults.

use std::{borrow::Cow, time::Duration};

use coalescer_core::journal::GroupNumber;
use coalescer_core::{Batch, Micros, Now};
use coalescer_engine::journal::{Segments, shared::Shared};
use coalescer_model::{
    Config, DeadLetter, Millis, Outcome, RecordId,
    config::{Answers, OnReject},
};
use fastrand::Rng;

use crate::{
    callers::{Callers, Manner},
    deposed::Deposed,
    disk::SimulatedDisk,
    history::check_listing,
    input::Input,
    instance::{Instance, at},
    model::{BY_RECORD, LOCAL, MEMBERS, MIXED, Model, Request, SPLIT},
    reads::Reads,
    sabotage::{Sabotage, Sabotaged, Verdict},
    setback::{repair, vet},
    store::{CHECKED, PARENT, Store},
    topic::SimulatedTopic,
};

/// A resend that is younger than this must be recognised.
const RESEND_SECONDS: i64 = 25;

pub struct World {
    rng: Rng,
    config: Config,
    /// How many keys each table has.
    keys: i64,
    steady: Micros,
    /// How far the wall clock has been set.
    skew: Millis,
    disk: SimulatedDisk,
    /// In one run of three, the journal is a shard's, and each restart is a takeover.
    topic: Option<SimulatedTopic>,
    deposed: Deposed,
    store: Store,
    model: Model,
    numbers: u64,
    /// The latest calls, each with the time at which it was first sent.
    sent: Vec<(Vec<Request>, Now)>,
    instance: Instance,
    callers: Callers,
    reads: Reads,
    input: Input,
    /// With the store's answers, once it has given them.
    batches: Vec<(Batch, Option<Vec<Outcome>>)>,
    sabotage: Option<Sabotage>,
    /// A disk that refuses to remove files can be over its cap until the next checkpoint.
    disk_is_suspect: bool,
    /// In one run of four, the journal is large, and its disk fails only by losing power.
    keeps_history: bool,
    last_letter: u64,
    /// The dead letters that a restart would bring back, each until this position is synced.
    dropped: Vec<(GroupNumber, DeadLetter)>,
    /// What a replica has, and since when.
    replica: Option<(Store, Now)>,
}

fn config(rng: &mut Rng) -> Config {
    let mut config = Config::default();
    config.window = Duration::from_millis(rng.u64(..20));
    config.max_window = Duration::from_millis(rng.u64(..200));
    config.eager = rng.u8(..4) == 0;
    config.max_memory = 8192 << rng.u8(..5);
    config.max_journal = 65536 << rng.u8(..4);
    config.history = [Duration::ZERO, Duration::MAX][rng.usize(..2)];
    config.max_ids = rng.u32(20..400);
    config.id_horizon = Duration::from_secs(30);
    config.max_batch = rng.u32(1..6) << rng.u8(..3);
    config.max_in_flight = rng.u32(1..5);
    config.max_writes_per_second = (rng.u8(..8) == 0).then_some(200);
    config.tables.entry(BY_RECORD.into()).or_default().on_reject = Some(OnReject::Record);
    config.tables.entry(SPLIT.into()).or_default().split = [(MEMBERS.into(), 3)].into();
    config.tables.entry(PARENT.into()).or_default().window = Some(Duration::from_millis(300));
    config.tables.entry(LOCAL.into()).or_default().answers = Some(Answers::Local);
    config.max_copies = [8 << 10, 1 << 20][rng.usize(..2)];
    config.reads.cache = [0, 1000, 1 << 20][rng.usize(..3)];
    config.reads.cache_rate = 0.0;
    config.reads.refresh = Duration::from_millis(rng.u64(10..400));
    config
}

fn start(
    (disk, topic): (&SimulatedDisk, &mut Option<SimulatedTopic>),
    (config, sabotage): (&Config, Option<Sabotage>),
    (seed, others): (u64, u64),
    now: Now,
) -> coalescer_model::Result<Instance> {
    let mut instance = match topic {
        Some(topic) => {
            let log = Shared::new(topic.connect(disk), 7, 12);
            Instance::beside(others, Sabotaged(log, sabotage), config, seed, now)?
        }
        None => {
            let log = Segments::new(disk.clone(), seed);
            Instance::beside(others, Sabotaged(log, sabotage), config, seed, now)?
        }
    };
    instance.loses_wakes = sabotage == Some(Sabotage::Wakes);
    Ok(instance)
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (mut config, keeps_history) = (config(&mut rng), seed.is_multiple_of(4));
        if keeps_history {
            config.max_journal = 1 << 28;
        }
        let disk = SimulatedDisk::default();
        disk.0.lock().rng = rng.fork();
        let largest_record = [100, 1000, 1 << 19][seed as usize / 3 % 3];
        let mut topic = (seed % 3 == 1).then(|| SimulatedTopic::new(largest_record, sabotage));
        let mut first =
            || start((&disk, &mut topic), (&config, sabotage), (rng.u64(..), 0), at(0)).ok();
        let instance = (0..9).find_map(|_| first()).unwrap();
        disk.0.lock().ignores_sync = sabotage == Some(Sabotage::Sync);
        let store = Store {
            is_flaky: true,
            always_busy: rng.bool().then(|| RecordId::new(MIXED, 0)),
            ignores_fence: sabotage == Some(Sabotage::FenceCheck),
            names_no_parent: sabotage == Some(Sabotage::LinkedTables),
            ..Store::default()
        };
        Self {
            keys: [2, 2, 5, 50][rng.usize(..4)],
            rng,
            reads: Reads::new(&config),
            config,
            steady: 0,
            skew: 0,
            disk,
            topic,
            deposed: Deposed::default(),
            store,
            model: Model::default(),
            numbers: 0,
            sent: Vec::new(),
            instance,
            callers: Callers::default(),
            input: Input::default(),
            batches: Vec::new(),
            sabotage,
            disk_is_suspect: false,
            keeps_history,
            last_letter: 0,
            dropped: Vec::new(),
            replica: None,
        }
    }

    fn now(&self) -> Now {
        let now = at(self.steady);
        Now { wall: now.wall + self.skew, ..now }
    }

    pub fn run(mut self) -> Verdict {
        for _ in 0..self.rng.usize(300..2500) {
            self.steady += self.rng.u64(..2000);
            let now = self.now();
            self.sent.retain(|(_, at)| {
                (now.wall - at.wall).max((now.steady - at.steady) as Millis / 1000)
                    < 1000 * RESEND_SECONDS
            });
            match self.rng.u8(..112) {
                0..20 => self.write()?,
                20..25 => self.go_on(true)?,
                25..48 => self.journal()?,
                48..87 => self.flush(),
                87..94 => self.reads.step(
                    &mut self.instance.core,
                    &self.store,
                    &self.model,
                    &mut self.rng,
                    now,
                )?,
                94..96 => self.resend()?,
                96 => self.retry_letter(),
                97..100 => self.fault(),
                100..104 => self.input.step(&mut self.instance, &mut self.rng, now)?,
                _ => self.read_copy()?,
            }
            if self.topic.is_some() && self.rng.u8(..4) == 0 {
                self.deposed.step((&mut self.store, &self.model), &mut self.rng, now)?;
            }
            if self.disk.0.lock().is_dead() {
                self.restart()?;
            }
            if self.rng.u8(..4) == 0 {
                self.instance.shelve(self.sabotage != Some(Sabotage::EarlyShelf), now);
            }
            if self.rng.u8(..32) == 0 {
                self.instance.with(|core| core.tick(now));
                self.instance.look_at_disk();
            }
            if self.rng.u8(..16) == 0 {
                self.instance.reread(now)?;
            }
            if self.keeps_history && !self.config.history.is_zero() && self.rng.u8(..100) == 0 {
                self.go_back()?;
            }
            self.note_letters()?;
            self.check_bounds()?;
        }
        self.converge()
    }

    fn send(&mut self, requests: Vec<Request>, manner: Manner) -> Verdict {
        let now = self.now();
        self.callers.write(requests, manner, &mut self.instance, &mut self.model, now)
    }

    fn write(&mut self) -> Verdict {
        let uses_id = self.rng.u8(..3) == 0;
        let mut requests = Vec::<Request>::new();
        for _ in 0..self.rng.usize(1..6) {
            self.numbers += 1;
            let repeated = self.rng.choice(&requests).filter(|_| self.rng.u8(..3) == 0).cloned();
            let request =
                repeated.unwrap_or_else(|| Request::new(&mut self.rng, self.keys, &self.model));
            requests.push(Request { number: self.numbers, uses_id, ..request });
        }
        let manner = Manner {
            is_atomic: self.rng.u8(..4) == 0,
            wants_stored: self.rng.u8(..6) == 0,
            will_wait: self.rng.bool(),
        };
        if !uses_id && self.rng.u8(..3) == 0 {
            let len = requests.len();
            for (place, request) in requests.iter_mut().enumerate() {
                request.key = Some((self.numbers, place, len));
                request.uses_id = manner.is_atomic || request.update().patch.asks();
            }
        }
        self.sent.drain(..self.sent.len().saturating_sub(10));
        self.sent.push((requests.clone(), self.now()));
        self.send(requests, manner)
    }

    /// A client that never saw its results sends a call again, or its end. The first copy may
    /// still be waiting.
    fn resend(&mut self) -> Verdict {
        let Some((requests, _)) = self.rng.choice(&self.sent) else { return Ok(()) };
        let requests = requests[self.rng.usize(..requests.len())..].to_vec();
        let view = self.instance.core.view();
        if requests
            .iter()
            .any(|it| &*it.record.table == SPLIT || view.check_read(&it.record).is_err())
        {
            self.read_all()?;
        }
        self.send(requests, Manner::PLAIN)
    }

    fn go_on(&mut self, may_leave: bool) -> Verdict {
        let now = self.now();
        self.callers.go_on(may_leave, &mut self.rng, &mut self.instance, &mut self.model, now)?;
        self.callers.answer(&self.instance, &self.model, &self.store)
    }

    fn read_copy(&mut self) -> Verdict {
        let (has_fence, now) = (self.sabotage != Some(Sabotage::CopyFence), self.now());
        self.instance.read_copy(&self.store, has_fence, &mut self.rng, now)
    }

    fn retry_letter(&mut self) {
        let now = self.now();
        if let Some(letter) = self
            .rng
            .choice(Vec::from_iter(self.instance.core.view().letters().after(0).take(10)))
            .filter(|letter| &*letter.record.table != CHECKED)
            .map(Cow::into_owned)
        {
            let _ = self
                .instance
                .with(|core| core.retry_letter(letter.id, &letter.record, letter.patch, now));
        }
    }

    fn journal(&mut self) -> Verdict {
        self.disk.0.lock().most_bytes = 0;
        let Some((outcome, ends_checkpoint)) = self.instance.journal(self.now()) else {
            return Ok(());
        };
        let used = self.disk.0.lock().most_bytes;
        if used > self.config.max_journal && !self.disk_is_suspect {
            return Err(format!("the journal takes {used} bytes"));
        }
        self.model.acknowledge(self.instance.synced);
        if outcome.is_err() && self.topic.is_some() {
            return self.restart();
        }
        self.disk_is_suspect = outcome.is_err() || self.disk_is_suspect && !ends_checkpoint;
        Ok(())
    }

    fn flush(&mut self) {
        let now = self.now();
        self.store.now = now.wall;
        let chosen = self.rng.usize(..=self.batches.len());
        match self.batches.get_mut(chosen) {
            None => self.batches.extend(self.instance.poll(now).map(|batch| (batch, None))),
            Some((batch, answers @ None)) => {
                if batch.position <= self.instance.synced
                    || self.sabotage == Some(Sabotage::DurableSeal)
                {
                    *answers = Some(
                        batch
                            .flushes
                            .iter()
                            .map(|flush| self.store.answer(flush, &mut self.rng))
                            .collect(),
                    );
                }
            }
            Some(_) => {
                let (batch, answers) = self.batches.swap_remove(chosen);
                let answers = answers.unwrap();
                if self.sabotage != Some(Sabotage::CacheNews) {
                    self.reads.answered(&batch.flushes, &answers, &self.instance.core, now);
                }
                self.instance.settle(&batch, answers, self.rng.u64(..9000), now);
            }
        }
        if self.rng.u8(..12) == 0 && !self.store.late.is_empty() {
            let flush = self.store.late.swap_remove(self.rng.usize(..self.store.late.len()));
            self.store.apply(&flush, &mut self.rng);
        }
    }

    fn fault(&mut self) {
        let mut disk = self.disk.0.lock();
        match self.rng.u8(..19) {
            // An owner that is merely paused is taken over with its journal in order.
            0 if self.topic.is_some() => disk.dies_after = Some(0),
            0..3 => disk.dies_after = Some(self.rng.u32(..12)),
            3 | 4 if self.keeps_history => {}
            3 => disk.fails_one_in = Some(self.rng.u32(2..30)),
            4 => disk.is_full = true,
            5..9 => (disk.is_full, disk.fails_one_in) = (false, None),
            9..11 => self.store.is_down = self.rng.u8(..3) == 0,
            11..14 => self.store.is_picky = self.rng.bool(),
            14 => _ = self.instance.with(|core| core.hurry()),
            18 => {
                let others = self.rng.u64(..self.config.max_memory) * u64::from(self.rng.bool());
                self.instance.others.resize(others);
                self.instance.with(|_| ())
            }
            15 => self.skew -= self.rng.i64(0..60_000),
            // Callers in doubt resend within seconds, so time leaps only when there are none.
            _ if self.model.has_unacknowledged() || !self.callers.is_empty() => {}
            // A deadline that passes between an update and its flush is a documented limit.
            16 if self.model.are_deadlines_stored(&self.store) => {
                if self.rng.bool() {
                    self.skew += 7_200_000
                } else {
                    self.steady += 7_200_000_000
                }
            }
            _ => self.steady += [2, 40][self.rng.usize(..2)] * 1_000_000,
        }
    }

    fn restart(&mut self) -> Verdict {
        let batches = Vec::from_iter(self.batches.drain(..).map(|(batch, _)| batch));
        let unanswered = batches.iter().filter(|batch| batch.position <= self.instance.synced);
        self.store.late.extend(unanswered.flat_map(|batch| batch.flushes.clone()));
        let next = loop {
            let mut disk = self.disk.0.lock();
            if self.rng.u8(..3) > 0 || self.keeps_history {
                disk.lose_power();
            }
            (disk.is_full, disk.fails_one_in) = (false, None);
            disk.dies_after = (self.rng.u8(..3) == 0).then(|| self.rng.u32(..14));
            drop(disk);
            // With little room, it leaves some of what is pending in the log.
            let others = self.config.max_memory / 16 * self.rng.u64(..48).saturating_sub(32);
            let (seed, now) = ((self.rng.u64(..), others), self.now());
            match start((&self.disk, &mut self.topic), (&self.config, self.sabotage), seed, now) {
                Ok(instance) => break instance,
                Err(_) if self.disk.0.lock().is_dead() => {}
                // A late copy of a claim has deposed it.
                Err(error) if self.topic.is_some() && error.retry_after().is_some() => {}
                Err(error) => return Err(format!("recovery failed: {error}")),
            }
        };
        let last = std::mem::replace(&mut self.instance, next);
        if self.topic.is_some() {
            self.deposed.add(last, batches);
        }
        (self.callers, self.last_letter) = Default::default();
        if self.instance.core.view().has_unread_ids() {
            self.read_all()?;
        }
        let letters = self.instance.core.view().letters();
        self.dropped.retain(|(_, dropped)| letters.after(0).all(|it| it.id != dropped.id));
        self.dropped.iter_mut().for_each(|(position, _)| *position = 0);
        self.input.resume(&self.instance, self.sabotage == Some(Sabotage::Numbers))?;
        self.reads = Reads::new(&self.config);
        let earlier = &self.instance.core.view().earlier_writers();
        if (0..3).any(|shard| earlier.are_behind(&self.store.fence, shard)) {
            return Err("a journal that was never copied is taken for an old copy".into());
        }
        // Those who were not told resend. A duplicate shows that the original survived.
        for request in self.model.take_unacknowledged() {
            self.read_all()?;
            self.model.in_doubt = Some(request.clone());
            self.send(vec![request], Manner::PLAIN)?;
        }
        self.model.in_doubt = None;
        Ok(())
    }

    /// For a caller who waits until what it needs has been read from the log.
    fn read_all(&mut self) -> Verdict {
        let (others, now) = (self.instance.others.bytes(), self.now());
        let dies_after = self.disk.0.lock().dies_after.take();
        self.instance.others.resize(0);
        for _ in 0..1000 {
            if self.instance.core.view().has_unread() {
                self.instance.reread(now)?;
            }
        }
        self.instance.others.resize(others);
        self.disk.0.lock().dies_after = dies_after;
        Ok(())
    }

    /// A replica is made, or the last one is promoted. The instance may crash during the repair.
    fn go_back(&mut self) -> Verdict {
        let now = self.now();
        let is_recent = |(_, at): &(_, Now)| {
            now.wall.abs_diff(at.wall) < 100_000 && now.steady < at.steady + 100_000_000
        };
        let Some((replica, _)) = self.replica.take().filter(is_recent) else {
            self.replica = Some((self.store.clone(), now));
            return Ok(());
        };
        (self.store.records, self.store.fence) = (replica.records, replica.fence);
        self.store.server += 1;
        // As for calls that have used a server which has been replaced since.
        for answer in self.batches.iter_mut().flat_map(|(_, answers)| answers).flatten() {
            *answer = Outcome::InDoubt("replaced".into());
        }
        self.disk.0.lock().dies_after = None;
        while !vet(&mut self.instance, &self.store, now) {
            while self.instance.synced < self.instance.core.view().staged() {
                self.journal()?;
            }
            let how = (self.rng.usize(1..40), self.sabotage == Some(Sabotage::RepeatOrder));
            repair(&mut self.instance, &mut self.store, how, now)?;
            if self.rng.u8(..4) == 0 {
                self.restart()?;
                self.disk.0.lock().dies_after = None;
            }
        }
        // Whatever is still on its way goes to the old server, or is turned away by the witness.
        (self.store.late, self.deposed) = Default::default();
        self.reads = Reads::new(&self.config);
        self.instance.repeat_reads();
        Ok(())
    }

    /// A rejection may do without its history only where that can be gone.
    fn note_letters(&mut self) -> Verdict {
        let letters = self.instance.core.view().letters();
        for letter in letters.after(self.last_letter) {
            self.last_letter = letter.id;
            if letters.sender(letter.id).is_none() && self.keeps_history {
                return Err(format!("{letter:?} was made without its history"));
            } else if letters.sender(letter.id).is_none() {
                self.model.untraced.insert(letter.record.clone());
            }
        }
        Ok(())
    }

    fn check_bounds(&self) -> Verdict {
        let core = &self.instance.core;
        let stats = core.view().stats(self.now());
        // Sealing a record, dividing its patch and making a letter each add a fixed overhead.
        let overhead = 1200 * (stats.pending_records + stats.dead_letters);
        let has_too_many_letters = core.view().letters().weight()
            > core.view().settings().max_letters
            && stats.dead_letters > 1;
        let has_too_many_copies = stats.copy_bytes > self.config.max_copies;
        if stats.memory_bytes > stats.max_memory_bytes + overhead
            || has_too_many_letters
            || has_too_many_copies
        {
            return Err(format!("over a cap: {stats:?}"));
        }
        Ok(())
    }

    /// Runs until only `stuck` records are pending. An operator takes the dead letters away.
    fn settle_down(&mut self, stuck: u64, letters: &mut Vec<DeadLetter>) -> Verdict {
        for _ in 0..100_000 {
            let now = self.now();
            let is_gone = |(position, _): &mut (GroupNumber, _)| *position <= self.instance.synced;
            letters.extend(self.dropped.extract_if(.., is_gone).map(|(_, letter)| letter));
            // Only a letter that is durable shows, by its absence after a restart, that it was dropped.
            let view = self.instance.core.view();
            let durable = view.letters().after(0).filter(|_| view.staged() <= self.instance.synced);
            for letter in Vec::from_iter(durable.map(Cow::into_owned)) {
                if self.instance.with(|core| core.drop_letter(letter.id, now)).is_ok() {
                    self.dropped.push((self.instance.core.view().staged(), letter));
                }
            }
            if self.instance.core.view().stats(now).pending_records <= stuck
                && (stuck > 0 || self.callers.is_empty())
                && self.dropped.is_empty()
            {
                return Ok(());
            }
            let is_idle = self.batches.is_empty() && !self.instance.is_journal_awake();
            self.steady += if is_idle {
                self.instance.alarm.saturating_sub(self.steady).clamp(100, 100_000)
            } else {
                100
            };
            self.journal()?;
            self.flush();
            self.note_letters()?;
            self.read_copy()?;
            self.instance.shelve(true, now);
            self.instance.reread(now)?;
            self.go_on(false)?;
        }
        Err(format!("it does not drain: {:?}", self.instance.core.view().stats(self.now())))
    }

    /// The faults stop. First all but the busy record must drain, and then that one too.
    fn converge(mut self) -> Verdict {
        let mut disk = self.disk.0.lock();
        (disk.is_full, disk.fails_one_in, disk.dies_after) = (false, None, None);
        drop(disk);
        (self.store.is_flaky, self.store.is_down) = (false, false);
        self.instance.others.resize(0);
        self.instance.look_at_disk();
        let mut letters = Vec::new();
        self.settle_down(self.store.always_busy.iter().len() as u64, &mut letters)?;
        self.store.always_busy = None;
        self.settle_down(0, &mut letters)?;
        letters.extend(self.instance.core.view().letters().after(0).map(Cow::into_owned));
        self.store.now = self.now().wall;
        for flush in std::mem::take(&mut self.store.late) {
            self.store.apply(&flush, &mut self.rng);
        }
        if self.keeps_history && !self.config.history.is_zero() {
            (0..100).try_for_each(|_| self.journal())?;
            check_listing(&*self.instance.history, &self.store)?;
        }
        self.input.check(&self.instance, &self.store)?;
        self.model.check(&self.store, &letters, &self.instance.intake.layouts)
    }
}
