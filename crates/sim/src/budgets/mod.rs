//! Holds, periods and batches on instances whose clocks differ, through crashes and a flaky store.
//! Each answer and each stored record must be what the naive interpreter gives.

mod naive;

use std::{collections::BTreeMap, time::Duration};

use coalescer_core::{Batch, Claim, Micros, Now, Submission, Terms};
use coalescer_model::{Config, FlushId, Millis, RecordId, Update, Value, sink::holds::expiry};
use fastrand::Rng;
use futures::FutureExt;

use self::naive::{BUDGET, Request, Row, Verb};
use crate::{
    disk::SimulatedDisk,
    instance::{Instance, at},
    sabotage::Verdict,
    store::Store,
};

const STEP: Micros = 100_000;
const STEPS: u64 = 1500;
/// Without requests or faults, in which all holds expire.
const CALM_STEPS: u64 = 250;

struct Member {
    disk: SimulatedDisk,
    instance: Instance,
    skew: Millis,
    /// The requests that each record has gathered, by their numbers.
    open: BTreeMap<RecordId, Vec<usize>>,
    sent: Vec<Batch>,
    claims: Vec<(usize, Claim)>,
}

struct World {
    rng: Rng,
    config: Config,
    is_local: bool,
    store: Store,
    requests: Vec<Request>,
    /// Those of each flush that the store has yet to apply.
    sealed: BTreeMap<FlushId, Vec<usize>>,
    rows: BTreeMap<i64, Row>,
    answers: BTreeMap<usize, Option<bool>>,
    compared: usize,
}

fn updates(request: &Request) -> Vec<Update> {
    let update = |&key: &i64| {
        let update = match request.amount {
            0 => Update::new(key),
            amount => Update::new(key).incr("spend", amount).incr("total", amount),
        };
        match request.verb {
            Verb::Add => update,
            Verb::Limited => update.at_most("spend", BUDGET),
            Verb::Hold { id, ttl } => update
                .at_most("spend", BUDGET)
                .hold(id.to_string(), Duration::from_millis(ttl as u64)),
            Verb::Settle { id } => update.settle(id.to_string()),
        }
    };
    request.keys.iter().map(update).collect()
}

impl World {
    fn request(&mut self, now: Now) -> Request {
        let (rng, minute) = (&mut self.rng, now.wall / 60_000);
        // An id comes again for a while, on any instance and in any order.
        let id = (now.steady / 1_000_000) as u32 + rng.u32(..12);
        let (key, is_batch) = (i64::from(id % 3), id.is_multiple_of(2));
        let verb = match rng.u8(..8) {
            0 => Verb::Add,
            1 => Verb::Limited,
            2..=5 => Verb::Hold { id, ttl: rng.i64(500..15_000) },
            _ => Verb::Settle { id },
        };
        let keys = if is_batch && verb != Verb::Add { vec![key, 9] } else { vec![key] };
        // A local renewal that finds its hold expired in the store is charged anew, in its own period.
        let is_old = |key| {
            self.rows.get(key).and_then(|it| it.open.get(&id)).is_some_and(|it| it.2 != minute)
        };
        let verb =
            if self.is_local && keys.iter().any(is_old) { Verb::Settle { id } } else { verb };
        let amount = match verb {
            Verb::Settle { .. } => rng.i64(0..4),
            Verb::Hold { .. } => 1 + i64::from(id % 9),
            _ => rng.i64(1..3),
        };
        Request { keys, verb, amount, minute }
    }

    fn ask(&mut self, member: &mut Member, now: Now) -> Verdict {
        let (request, instance) = (self.request(now), &mut member.instance);
        let (mut updates, number) = (updates(&request), self.requests.len());
        let (mut record, is_atomic) = (updates[0].record().clone(), updates.len() > 1);
        let mut submission = if is_atomic && !self.is_local {
            let whole = instance.intake.join(updates.drain(..).map(Ok).collect(), now.wall);
            let (mut whole, mut submission) =
                (whole.now_or_never().unwrap().unwrap(), Submission::new(Terms::default(), 1));
            record = whole.record().clone();
            submission.push(&mut whole, None, false);
            submission
        } else {
            instance.check(updates, Terms { is_atomic, ..Terms::default() }, now)
        };
        instance.offer(&mut submission, false, now);
        let Ok(receipt) = &submission.results[0] else { return Ok(()) };
        if self.is_local {
            let (told, expected) =
                (receipt.granted(), naive::run(&mut self.rows, &request, now.wall));
            self.compared += 1;
            return (told == expected)
                .then_some(())
                .ok_or(format!("{request:?} was told {told:?}"));
        }
        member.open.entry(record).or_default().push(number);
        member.claims.extend(submission.claims.into_iter().map(|claim| (number, claim)));
        self.requests.push(request);
        Ok(())
    }

    /// Runs the requests of the flushes that the store has just applied.
    fn follow_store(&mut self) {
        let fence = &self.store.fence;
        for (_, numbers) in self.sealed.extract_if(.., |&id, _| fence.covers(id)) {
            for number in numbers {
                let answer = naive::run(&mut self.rows, &self.requests[number], self.store.now);
                self.answers.insert(number, answer);
            }
        }
    }

    fn step(&mut self, member: &mut Member, now: Now, is_calm: bool) -> Verdict {
        for _ in 0..if is_calm { 0 } else { self.rng.u8(..3) } {
            self.ask(member, now)?;
        }
        member.instance.with(|core| core.tick(now));
        member.instance.read_copy(&self.store, true, &mut self.rng, now)?;
        while let Some(batch) = member.instance.poll(now) {
            for flush in &batch.flushes {
                if !self.sealed.contains_key(&flush.id()) && !self.store.fence.covers(flush.id()) {
                    self.sealed
                        .insert(flush.id(), member.open.remove(flush.record()).unwrap_or_default());
                }
            }
            member.sent.push(batch);
        }
        (0..8).for_each(|_| _ = member.instance.journal(now));
        for batch in Vec::from_iter(member.sent.extract_if(.., |_| self.rng.bool())) {
            let answer = |flush| (self.store.answer(flush, &mut self.rng), self.follow_store()).0;
            member.instance.settle(&batch, batch.flushes.iter().map(answer).collect(), 0, now);
        }
        for (number, claim) in
            member.claims.extract_if(.., |it| it.1.ticket.ended().now_or_never().is_some())
        {
            let told = claim.stored().now_or_never().unwrap().0.unwrap().unwrap().granted;
            if told != self.answers[&number] {
                return Err(format!("{:?} was told {told:?}", self.requests[number]));
            }
            self.compared += 1;
        }
        if !is_calm && self.rng.u8(..200) == 0 {
            member.instance =
                Instance::start(&member.disk, &self.config, self.rng.u64(..), now).unwrap();
            (member.sent, member.claims) = Default::default();
        }
        Ok(())
    }

    fn sweep(&mut self) {
        let due = self.store.books.iter().filter(|(_, (head, _))| head.is_due(self.store.now));
        for record in Vec::from_iter(due.map(|(record, _)| record.clone())) {
            self.store.apply(&expiry(record, true), &mut self.rng);
        }
        self.rows.values_mut().for_each(|row| row.expire(self.store.now));
    }

    fn compare(&self) -> Verdict {
        for (&key, row) in &self.rows {
            let stored = self.store.snapshot(&key.into()).record;
            let minute = match stored.get("since") {
                Some(Value::Time(since)) => Some(since.as_millisecond() / 60_000),
                _ => None,
            };
            let [spend, total] = ["spend", "total"].map(|field| stored.int(field).unwrap_or(0));
            // A local hold that has expired before its flush begins no period in the store.
            let spend = if self.is_local && minute < row.minute { 0 } else { spend };
            if (spend, total) != (row.spend, row.total) || minute != row.minute && !self.is_local {
                return Err(format!("{key} is {stored:?}, not {row:?}"));
            }
        }
        Ok(())
    }
}

/// Gives how many answers were compared.
fn run(seed: u64, forgets_settles: bool) -> Result<usize, String> {
    let (mut rng, is_local) = (Rng::with_seed(seed), seed % 3 == 2);
    let answers = if is_local { "local" } else { "store" };
    let toml = format!(
        "answers = '{answers}'\n[tables.records]\nreset = {{ fields = ['spend'], every = 'minute' }}"
    );
    let mut config = Config::from_toml(&toml).unwrap();
    config.window = Duration::from_millis(rng.u64(100..1500));
    let member = |_| {
        let (disk, skew) =
            (SimulatedDisk::default(), if is_local { 0 } else { rng.i64(-2000..2000) });
        let instance = Instance::start(&disk, &config, rng.u64(..), at(0)).unwrap();
        Member { disk, instance, skew, open: BTreeMap::new(), sent: Vec::new(), claims: Vec::new() }
    };
    let mut members = Vec::from_iter((0..if is_local { 1 } else { 3 }).map(member));
    let store = Store { forgets_settles, ..Store::default() };
    let (requests, sealed, rows, answers) = Default::default();
    let mut world =
        World { rng, config, is_local, store, requests, sealed, rows, answers, compared: 0 };
    for step in 0..STEPS + CALM_STEPS {
        let (now, is_calm) = (at(step * STEP), step >= STEPS);
        (world.store.now, world.store.is_flaky) = (now.wall, !is_calm);
        // An outage lies across the end of a minute.
        world.store.is_down = !is_calm && (950..1040).contains(&step);
        for member in &mut members {
            world.step(member, Now { wall: now.wall + member.skew, ..now }, is_calm)?;
        }
        if let Some(late) = world.store.late.pop_if(|_| world.rng.u8(..8) == 0) {
            world.store.apply(&late, &mut world.rng);
            world.follow_store();
        }
        if step % 10 == 9 {
            world.sweep();
            if !is_local {
                world.compare()?;
            }
        }
    }
    world.compare().map(|()| world.compared)
}

#[test]
fn budgets_are_kept_as_one_by_one() {
    for seed in crate::seeds().step_by(50) {
        let compared = run(seed, false).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        assert!(compared > 1000, "seed {seed}: {compared}");
    }
}

#[test]
fn a_settle_that_is_forgotten_is_caught() {
    assert!(run(0, true).is_err());
}
