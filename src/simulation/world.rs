//! One run: the real buffer, journal and scheduler, stepped in a random order among faults.

use std::sync::Arc;

use fastrand::Rng;
use futures::FutureExt;

use super::{
    Sabotage,
    disk::SimulatedDisk,
    model::{self, BY_RECORD, MIXED, Model, Request},
    reads::Reads,
    store::{Layout, Store},
};
use crate::{
    Config, ErrorKind, Receipt, RecordId,
    buffer::{self, Buffer, Claim, Micros, Now, Settings, Submission},
    config::OnReject,
    flush::{Batch, Scheduler, write_base},
    journal::{Group, Log, Position},
    model::Reply,
    sink::Outcome,
};

type Verdict = Result<(), String>;

struct Instance {
    buffer: Buffer,
    scheduler: Scheduler,
    log: Log,
    synced: Position,
    /// Taken from the buffer, and not yet written.
    group: Option<Group>,
    /// With the store's answers, once it has given them.
    batches: Vec<(Batch, Option<Vec<Outcome>>)>,
    reads: Reads,
    /// The takes that wait for their answers, by number.
    takes: Vec<(u64, Claim)>,
}

pub struct World {
    rng: Rng,
    config: Config,
    steady: Micros,
    disk: SimulatedDisk,
    store: Store,
    model: Model,
    numbers: u64,
    instance: Instance,
    sabotage: Option<Sabotage>,
    /// A disk that refuses to remove files can be over its cap until the next checkpoint.
    disk_is_suspect: bool,
}

pub fn now(steady: Micros) -> Now {
    Now { wall: 1_700_000_000_000 + (steady / 1000) as i64, steady }
}

fn start(disk: &SimulatedDisk, config: &Config, seed: u64, now: Now) -> crate::Result<Instance> {
    let recovered = buffer::recover(
        disk,
        Settings::new(config, "simulated".into()),
        Arc::new(Layout),
        seed,
        now,
    )?;
    let mut log = Log::new(Box::new(disk.clone()), seed, recovered.scan.bytes);
    let mut buffer = recovered.checked(false)?;
    write_base(&mut buffer, &mut log, now, false)?;
    let (scheduler, synced) = (Scheduler::new(config, seed), buffer.tail.position());
    Ok(Instance {
        buffer,
        scheduler,
        log,
        synced,
        group: None,
        batches: Vec::new(),
        reads: Reads::default(),
        takes: Vec::new(),
    })
}

impl World {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut config = Config {
            window: std::time::Duration::from_millis(rng.u64(..20)),
            max_window: std::time::Duration::from_millis(rng.u64(..200)),
            eager: rng.u8(..4) == 0,
            max_memory: 8192 << rng.u8(..4),
            max_journal: 65536 << rng.u8(..3),
            max_ids: rng.u32(20..200),
            max_batch: rng.u32(1..6),
            max_in_flight: rng.u32(1..4),
            max_writes_per_second: (rng.u8(..8) == 0).then_some(200),
            ..Config::default()
        };
        config.tables.entry(BY_RECORD.into()).or_default().on_reject = Some(OnReject::Record);
        (config.reads.share, config.reads.cache) = (rng.bool(), [0, 1000, 1 << 20][rng.usize(..3)]);
        (config.reads.cache_rate, config.reads.refresh) =
            (0.0, std::time::Duration::from_millis(rng.u64(10..400)));
        let disk = SimulatedDisk::default();
        disk.0.lock().rng = rng.fork();
        let instance = start(&disk, &config, rng.u64(..), now(0)).unwrap();
        disk.0.lock().ignores_sync = sabotage == Some(Sabotage::Sync);
        let store = Store {
            is_flaky: true,
            always_busy: rng.bool().then(|| RecordId::new(MIXED, 0)),
            ignores_fence: sabotage == Some(Sabotage::FenceCheck),
            ..Store::default()
        };
        Self {
            rng,
            config,
            steady: 0,
            disk,
            store,
            model: Model::default(),
            numbers: 0,
            instance,
            sabotage,
            disk_is_suspect: false,
        }
    }

    pub fn run(mut self) -> Verdict {
        for _ in 0..self.rng.usize(300..2500) {
            self.steady += self.rng.u64(..2000);
            match self.rng.u8(..100) {
                0..25 => self.write()?,
                25..50 => self.journal()?,
                50..88 => self.flush(),
                88..95 => self.read().and_then(|()| self.answer_takes())?,
                95 => self.resend()?,
                96 => self.retry_letter(),
                _ => self.fault(),
            }
            if self.disk.0.lock().is_dead() {
                self.restart()?;
            }
            self.check_bounds()?;
        }
        self.converge()
    }

    fn submit(&mut self, requests: &[Request], is_atomic: bool) -> Vec<crate::Result<Receipt>> {
        let now = now(self.steady);
        let mut submission = Submission::new(
            requests.iter().map(|request| Ok(request.update())),
            &Layout,
            &Default::default(),
            now.wall,
        );
        (submission.is_atomic, submission.origin) = (is_atomic, Request::origin(requests));
        self.instance.buffer.submit(&mut submission, now);
        for (request, result) in requests.iter().zip(&submission.results) {
            if result.as_ref().is_ok_and(|receipt| !receipt.duplicate) {
                let unacknowledged = Some(submission.position);
                self.model.0.push(Request {
                    accepted_at: self.steady,
                    unacknowledged,
                    ..request.clone()
                });
            }
        }
        self.instance.takes.extend(
            submission.claims.into_iter().map(|claim| (requests[claim.index].number, claim)),
        );
        submission.results
    }

    fn write(&mut self) -> Verdict {
        let (count, uses_id, is_atomic) =
            (self.rng.u64(1..4), self.rng.u8(..3) == 0, self.rng.u8(..4) == 0);
        let mut requests: Vec<_> =
            (0..count).map(|n| Request::new(&mut self.rng, self.numbers + n, uses_id)).collect();
        if self.rng.u8(..4) == 0 {
            requests = requests
                .iter()
                .map(|it| Request { number: it.number, ..requests[0].clone() })
                .collect();
        }
        self.numbers += count;
        let results = self.submit(&requests, is_atomic);
        let is_split = results.iter().any(Result::is_ok) && results.iter().any(Result::is_err);
        if is_atomic && is_split || results.iter().flatten().any(|receipt| receipt.duplicate) {
            return Err(format!("new updates got {results:?}"));
        }
        Ok(())
    }

    /// A caller that never saw its acknowledgement tries again.
    fn resend(&mut self) -> Verdict {
        let recent = self
            .model
            .0
            .iter()
            .rev()
            .take(30)
            .filter(|request| request.accepted_at + 25_000_000 > self.steady);
        let Some(request) = self.rng.choice(recent.cloned().collect::<Vec<_>>()) else {
            return Ok(());
        };
        match self.submit(std::slice::from_ref(&request), false).remove(0) {
            Ok(receipt) if receipt.duplicate => {
                receipt.granted().map_or(Ok(()), |it| self.model.check_answer(request.number, it))
            }
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(()),
            other => Err(format!("the resend of {request:?} got {other:?}")),
        }
    }

    fn retry_letter(&mut self) {
        let buffer = &mut self.instance.buffer;
        if let Some(letter) = self.rng.choice(buffer.dead_letters(0, 10)) {
            let _ = buffer.retry_letter(letter.id, now(self.steady));
        }
    }

    fn journal(&mut self) -> Verdict {
        let Instance { buffer, log, synced, group, .. } = &mut self.instance;
        let Some(mut group) = group.take() else {
            *group = buffer.take_group(Vec::new(), now(self.steady));
            return Ok(());
        };
        let mut outcome = log.write(&mut group);
        let used = self.disk.0.lock().used_bytes();
        if used > self.config.max_journal && !self.disk_is_suspect {
            return Err(format!("the journal takes {used} bytes"));
        }
        if outcome == Ok(true) {
            *synced = group.position;
            for request in &mut self.model.0 {
                request.unacknowledged.take_if(|position| *position <= group.position);
            }
            if group.ends_checkpoint {
                outcome = log.reclaim(false).map(|()| true);
                self.disk_is_suspect = false;
            }
        }
        self.disk_is_suspect |= outcome.is_err();
        buffer.written(&outcome, log.size());
        Ok(())
    }

    fn flush(&mut self) {
        let Instance { buffer, scheduler, synced, batches, .. } = &mut self.instance;
        let (now, chosen) = (now(self.steady), self.rng.usize(..=batches.len()));
        match batches.get_mut(chosen) {
            None => batches.extend(scheduler.poll(buffer, now).map(|batch| (batch, None))),
            Some((batch, answers @ None)) => {
                if batch.position <= *synced || self.sabotage == Some(Sabotage::DurableSeal) {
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
                let (batch, answers) = batches.swap_remove(chosen);
                scheduler.settle(buffer, &batch, answers.unwrap(), self.rng.u64(..9000), now);
            }
        }
        if self.rng.u8(..12) == 0 && !self.store.late.is_empty() {
            let flush = self.store.late.swap_remove(self.rng.usize(..self.store.late.len()));
            self.store.apply(&flush, &mut self.rng);
        }
    }

    fn read(&mut self) -> Verdict {
        let Instance { buffer, reads, .. } = &mut self.instance;
        reads.step(buffer, &self.store, &self.model, &mut self.rng, now(self.steady))
    }

    /// Gives the answers that the journal holds by now.
    fn answer_takes(&mut self) -> Verdict {
        for (number, claim) in std::mem::take(&mut self.instance.takes) {
            match claim
                .stored()
                .now_or_never()
                .filter(|(_, position)| *position <= self.instance.synced)
            {
                Some((Ok(Some(Reply { granted: Some(is_granted), .. })), _)) => {
                    self.model.check_answer(number, is_granted)?
                }
                Some((other, _)) => return Err(format!("take {number} got {other:?}")),
                None => self.instance.takes.push((number, claim)),
            }
        }
        Ok(())
    }

    fn fault(&mut self) {
        let mut disk = self.disk.0.lock();
        match self.rng.u8(..16) {
            0..3 => disk.dies_after = Some(self.rng.u32(..12)),
            3 => disk.fails_one_in = Some(self.rng.u32(2..30)),
            4 => disk.is_full = true,
            5..9 => (disk.is_full, disk.fails_one_in) = (false, None),
            9..11 => self.store.is_down = self.rng.u8(..3) == 0,
            11..14 => self.store.is_picky = self.rng.bool(),
            14 => _ = self.instance.buffer.hurry(),
            // Callers in doubt resend within seconds, so time leaps only when there are none.
            _ if self.model.0.iter().any(|request| request.unacknowledged.is_some()) => {}
            _ => self.steady += [2, 40, 7200][self.rng.usize(..3)] * 1_000_000,
        }
    }

    fn restart(&mut self) -> Verdict {
        let unanswered = self
            .instance
            .batches
            .drain(..)
            .filter(|(batch, _)| batch.position <= self.instance.synced);
        self.store.late.extend(unanswered.flat_map(|(batch, _)| batch.flushes));
        self.instance = loop {
            let mut disk = self.disk.0.lock();
            if self.rng.u8(..3) > 0 {
                disk.lose_power();
            }
            (disk.is_full, disk.fails_one_in) = (false, None);
            disk.dies_after = (self.rng.u8(..3) == 0).then(|| self.rng.u32(..14));
            drop(disk);
            match start(&self.disk, &self.config, self.rng.u64(..), now(self.steady)) {
                Ok(instance) => break instance,
                Err(_) if self.disk.0.lock().is_dead() => {}
                Err(error) => return Err(format!("recovery failed: {error}")),
            }
        };
        // Those who were not told resend. A duplicate shows that the original survived.
        let first = self.model.0.iter().position(|request| request.unacknowledged.is_some());
        for request in self.model.0.split_off(first.unwrap_or(self.model.0.len())) {
            if matches!(
                self.submit(std::slice::from_ref(&request), false)[..],
                [Ok(Receipt { duplicate: true, .. })]
            ) {
                self.model.0.push(Request { unacknowledged: None, ..request });
            }
        }
        Ok(())
    }

    fn check_bounds(&self) -> Verdict {
        let stats = self.instance.buffer.stats(now(self.steady));
        // Sealing a record, dividing its patch and making a letter each add a fixed overhead.
        let overhead = 1200 * (stats.pending_records + stats.dead_letters);
        if stats.memory_bytes > stats.max_memory_bytes + overhead {
            Err(format!("over the cap: {stats:?}"))
        } else {
            Ok(())
        }
    }

    fn settle_down(&mut self, stuck: u64) -> Verdict {
        for _ in 0..20_000 {
            let Instance { buffer, scheduler, batches, .. } = &self.instance;
            if buffer.stats(now(self.steady)).pending_records <= stuck {
                return Ok(());
            }
            let idle_until = scheduler.next_poll(buffer).filter(|_| batches.is_empty());
            self.steady = (self.steady + 100).max(idle_until.unwrap_or(0));
            self.journal()?;
            self.flush();
        }
        Err(format!("it does not drain: {:?}", self.instance.buffer.stats(now(self.steady))))
    }

    /// The faults stop. First all but the busy record must drain, and then that one too.
    fn converge(mut self) -> Verdict {
        let mut disk = self.disk.0.lock();
        (disk.is_full, disk.fails_one_in, disk.dies_after) = (false, None, None);
        drop(disk);
        (self.store.is_flaky, self.store.is_down) = (false, false);
        self.settle_down(self.store.always_busy.iter().len() as u64)?;
        self.store.always_busy = None;
        self.settle_down(0)?;
        self.answer_takes()?;
        for flush in std::mem::take(&mut self.store.late) {
            self.store.apply(&flush, &mut self.rng);
        }
        let letters = self.instance.buffer.dead_letters(0, usize::MAX);
        model::records().try_for_each(|record| self.model.check(&record, &self.store, &letters))
    }
}
