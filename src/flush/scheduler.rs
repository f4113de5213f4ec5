//! Turns due records into batches, oldest first, in a lane of their own for each node.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use super::{
    gate::{Gate, Health},
    rate::Rate,
};
use crate::{
    buffer::{Buffer, Micros, Now, Sending, Slot, Stats},
    config::Config,
    journal::Position,
    model::{Flush, Millis, Outcome},
};

/// A batch ends at this weight, so that a huge record travels alone.
const BATCH_BYTES: u64 = 4 << 20;
/// Timers handled in one call, which bounds how long writers wait for the lock.
const TIMERS_AT_ONCE: usize = 2048;

/// A node, and whether the lane is the one for its contended records.
type LaneId = (u64, bool);

struct Lane {
    ready: BinaryHeap<Reverse<(Micros, Slot)>>,
    gate: Gate,
}

impl Lane {
    fn opens_at(&self) -> Option<Micros> {
        self.gate.opens_at().filter(|_| !self.ready.is_empty())
    }

    /// Gives the records that were tried during an outage their places back.
    fn order_by_age(&mut self, buffer: &Buffer) {
        let ready = std::mem::take(&mut self.ready).into_iter();
        self.ready =
            ready.map(|Reverse((_, slot))| Reverse((buffer.unstored_since(slot), slot))).collect();
    }
}

pub struct Batch {
    pub flushes: Vec<Flush>,
    /// Its seals are durable at this position, and it must not be sent before.
    pub position: Position,
    pub sendings: Vec<Sending>,
    sealed_at: Millis,
    lane: LaneId,
}

pub struct Scheduler {
    lanes: BTreeMap<LaneId, Lane>,
    /// The error of each node whose last batch had one.
    errors: BTreeMap<u64, String>,
    rate: Option<Rate>,
    max_in_flight: u32,
    max_batch: u32,
    rng: fastrand::Rng,
}

impl Scheduler {
    pub fn new(config: &Config, seed: u64) -> Self {
        Self {
            lanes: BTreeMap::new(),
            errors: BTreeMap::new(),
            rate: config.max_writes_per_second.map(Rate::new),
            max_in_flight: config.max_in_flight,
            max_batch: config.max_batch,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// When [`poll`](Self::poll) next has work, unless an update or an answer comes first.
    pub fn next_poll(&self, buffer: &Buffer) -> Option<Micros> {
        let lanes = self.lanes.values().filter_map(Lane::opens_at).min();
        let lanes = lanes.map(|at| at.max(self.rate.as_ref().map_or(0, Rate::opens_at)));
        lanes.into_iter().chain(buffer.next_due()).min()
    }

    pub fn poll(&mut self, buffer: &mut Buffer, now: Now) -> Option<Batch> {
        buffer.take_due(now, TIMERS_AT_ONCE, |due| {
            let lane = self.lanes.entry((due.node, due.is_contended)).or_insert_with(|| Lane {
                ready: BinaryHeap::new(),
                gate: Gate::new(self.max_in_flight, self.max_batch),
            });
            lane.ready.push(Reverse((due.turn, due.slot)));
        });
        if self.rate.as_ref().is_some_and(|rate| rate.opens_at() > now.steady) {
            return None;
        }
        let open = self
            .lanes
            .iter_mut()
            .filter(|(_, lane)| lane.opens_at().is_some_and(|at| at <= now.steady));
        let (&id, lane) = open.max_by_key(|(_, lane)| lane.ready.peek().copied())?;
        let allowed = self.rate.as_ref().map_or(u32::MAX, |rate| rate.available(now.steady));
        let size = lane.ready.len().min(lane.gate.batch().min(allowed) as usize);
        let (mut flushes, mut sendings) = (Vec::with_capacity(size), Vec::with_capacity(size));
        let mut weight = 0;
        while let Some(&Reverse((_, slot))) = lane.ready.peek().filter(|_| flushes.len() < size) {
            weight += buffer.flush_weight(slot);
            if weight > BATCH_BYTES && !flushes.is_empty() {
                break;
            }
            lane.ready.pop();
            if let Some((flush, sending)) = buffer.seal(slot, now) {
                flushes.push(flush);
                sendings.push(sending);
            }
        }
        if lane.ready.is_empty() {
            lane.ready.shrink_to(1 << 12);
        }
        if flushes.is_empty() {
            return None;
        }
        lane.gate.enter();
        self.rate.iter_mut().for_each(|rate| rate.spend(flushes.len(), now.steady));
        Some(Batch {
            flushes,
            sendings,
            position: buffer.tail.position(),
            sealed_at: now.wall,
            lane: id,
        })
    }

    /// Takes one answer for each of the batch's flushes.
    pub fn settle(
        &mut self,
        buffer: &mut Buffer,
        batch: &Batch,
        outcomes: Vec<Outcome>,
        latency: Micros,
        now: Now,
    ) {
        let mut errors = outcomes.iter().filter_map(|outcome| match outcome {
            Outcome::Unavailable(why) | Outcome::InDoubt(why) => Some(why),
            _ => None,
        });
        let error = errors.next().cloned();
        let health = match error {
            None => Health::Good(latency),
            Some(_) if 1 + errors.count() < outcomes.len() => Health::Strained,
            Some(_) => Health::Failed,
        };
        if let Some(lane) = self.lanes.get_mut(&batch.lane) {
            let was_open = !lane.gate.is_closed();
            lane.gate.leave(health, now.steady, &mut self.rng);
            if was_open && lane.gate.is_closed() {
                lane.order_by_age(buffer);
            }
        }
        match error {
            Some(error) => self.errors.insert(batch.lane.0, error),
            None => self.errors.remove(&batch.lane.0),
        };
        for (sending, outcome) in batch.sendings.iter().zip(outcomes) {
            buffer.settle(sending.slot, outcome, batch.sealed_at, now);
        }
        // With nothing pending, no error is current, and a node may have left the cluster for good.
        if buffer.is_settled_before(Micros::MAX) {
            let errors = std::mem::take(&mut self.errors);
            self.lanes
                .retain(|(node, _), lane| !errors.contains_key(node) && lane.gate.is_closed());
        }
    }

    pub fn report(&self, stats: &mut Stats) {
        let is_open = |node| {
            self.lanes.range((node, false)..=(node, true)).any(|(_, lane)| !lane.gate.is_closed())
        };
        stats.open_breakers = self.errors.keys().filter(|&&node| is_open(node)).count() as u64;
        stats.store_error = self.errors.values().next().cloned();
        for lane in self.lanes.values() {
            stats.in_flight += u64::from(lane.gate.in_flight());
            stats.in_flight_limit += u64::from(lane.gate.limit());
        }
    }
}
