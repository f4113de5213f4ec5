//! The records that are due, in a lane for each share and track, and which lane goes next.
//!
//! Every lane has a gate of its own, and lanes take turns. So neither a stuck table, nor records
//! that are busy, huge or failing, stand between a fresh record and the store.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    Rate,
    gate::{Gate, Health},
};
use crate::{
    Micros, Settings, Stats,
    records::{RecordHash, Slot},
    shares::{PerShare, Share},
};

/// A batch ends at this weight, or at this part of the memory: each of a store's connections keeps
/// buffers of a few times the largest batch that it has carried.
const BATCH_BYTES: u64 = 4 << 20;
const BATCHES_IN_MEMORY: u64 = 128;
/// With memory for no more than this, a lane has one such call at a time.
const LEAST_BYTES: u64 = 32 << 10;
/// For this long after it has stored a flush, a share's failures are put down to single records.
const ALIVE: Micros = 1_000_000;
/// The pause between failed probes of one node, however many of its lanes are open.
const PROBE_PAUSE: Micros = 20_000;
/// Once all calls have hung for this long, a lane that has none may make one beyond the limit.
const HANG: Micros = 250_000;
/// Lanes that are kept while idle, for what their gates have learned.
const IDLE_LANES: usize = 64;
/// So many rejections in a batch that stores less than half are a flood. The store takes long to tell those apart.
const FLOOD: usize = 16;
const HUGE_RECORDS: usize = 4096;
/// So many are sorted at once, which takes a few milliseconds.
const SORTED: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    Fresh,
    Huge,
    /// It was due together with a flood of rejected ones.
    Suspect,
    /// Sealed already: recovered, in conflict, or a step of a rejection.
    Again,
    Busy,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneId {
    pub node: u64,
    pub share: Share,
    pub track: Track,
}

struct Lane {
    ready: VecDeque<Slot>,
    /// How many at its front are sorted. They all go before any that came later.
    sorted: usize,
    gate: Gate,
    /// The number of its last batch.
    served: u64,
}

/// What it takes to send a record.
pub struct Load {
    pub weight: u64,
    pub failures: u8,
}

/// The calls to one node that count toward one `max_in_flight`.
type PoolId = (u64, Track);

#[derive(Clone, Copy, Default)]
struct Pool {
    in_flight: u32,
    /// When `in_flight` last reached its limit.
    filled_at: Micros,
    probes_at: Micros,
}

/// One call to the store: lanes, each with the records that it gave.
pub struct Call {
    pool: PoolId,
    pub lanes: Vec<(LaneId, Vec<Slot>)>,
}

/// The store's answers to one lane's part of a call.
#[derive(Clone, Default)]
pub struct Tally {
    pub applied: usize,
    pub failed: usize,
    pub rejected: usize,
    pub all: usize,
    pub error: Option<String>,
}

#[derive(Default)]
struct Condition {
    applied_at: Option<Micros>,
    /// The last error, with its node, until the records that failed get through.
    error: Option<(u64, String)>,
}

impl Condition {
    fn is_alive(&self, now: Micros) -> bool {
        self.applied_at.is_some_and(|at| now < at + ALIVE)
    }
}

pub struct Lanes {
    /// What the account has room for in the next call.
    pub call_bytes: u64,
    lanes: BTreeMap<LaneId, Lane>,
    pools: BTreeMap<PoolId, Pool>,
    conditions: PerShare<Condition>,
    /// The records that the store has reported as huge.
    huge: HashSet<RecordHash, foldhash::fast::FixedState>,
    rate: Option<Arc<Mutex<Rate>>>,
    max_in_flight: u32,
    max_batch: u32,
    batch_bytes: u64,
    calls: u64,
    rng: fastrand::Rng,
}

impl Lanes {
    pub fn new(settings: &Settings, seed: u64) -> Self {
        Self {
            lanes: BTreeMap::new(),
            pools: BTreeMap::new(),
            conditions: PerShare::default(),
            huge: HashSet::default(),
            rate: settings.rate.clone(),
            max_in_flight: settings.max_in_flight,
            max_batch: settings.max_batch,
            batch_bytes: (settings.max_memory / BATCHES_IN_MEMORY).clamp(LEAST_BYTES, BATCH_BYTES),
            calls: 0,
            call_bytes: BATCH_BYTES,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    #[inline]
    pub fn is_huge(&self, hash: RecordHash) -> bool {
        !self.huge.is_empty() && self.huge.contains(&hash)
    }

    pub fn set_huge(&mut self, hash: RecordHash, is_huge: bool) {
        if self.huge.len() == HUGE_RECORDS {
            self.huge.clear();
        }
        if is_huge {
            self.huge.insert(hash)
        } else {
            self.huge.remove(&hash)
        };
    }

    #[inline]
    pub fn push(&mut self, id: LaneId, slot: Slot, failures: u8) {
        let gate = || Gate::new(self.max_in_flight, self.max_batch);
        let lane = self.lanes.entry(id).or_insert_with(|| Lane {
            ready: VecDeque::new(),
            sorted: 0,
            gate: gate(),
            served: 0,
        });
        // The next probe tries a newcomer, which may well fare otherwise than those that wait.
        if failures <= 1 && !lane.gate.is_closed() {
            lane.ready.push_front(slot);
        } else {
            lane.ready.push_back(slot);
        }
    }

    /// Has `sort` order the oldest records of each wanted share that is more than a batch behind.
    pub fn sort_backlogs(&mut self, is_wanted: impl Fn(Share) -> bool, sort: impl Fn(&mut [Slot])) {
        for (id, Lane { ready, sorted, gate, .. }) in &mut self.lanes {
            let is_due = *sorted == 0 && ready.len() > gate.max_batch() as usize;
            if is_due
                && id.track == Track::Fresh
                && gate.opens_at().is_some()
                && is_wanted(id.share)
            {
                *sorted = ready.len().min(SORTED);
                sort(&mut ready.make_contiguous()[..*sorted]);
            }
        }
    }

    /// Whether the share has stopped draining, given the stamp of its oldest record.
    pub fn is_stalled(&self, share: Share, oldest: Option<Micros>, now: Micros) -> bool {
        let condition = &self.conditions[share];
        !condition.is_alive(now)
            && (condition.error.is_some() || oldest.is_none_or(|since| since + ALIVE < now))
    }

    /// A table that fails as a whole must not fill the calls of those that do not.
    fn pool_of(&self, id: LaneId, now: Micros) -> PoolId {
        let condition = &self.conditions[id.share];
        let is_failing = condition.error.is_some() && !condition.is_alive(now);
        (id.node, if is_failing { Track::Failed } else { id.track })
    }

    /// Each lane that can send without an answer coming first, and from when.
    fn openings(
        &self,
        may_send: impl Fn(LaneId) -> bool,
        now: Micros,
    ) -> impl Iterator<Item = (LaneId, &Lane, Micros)> {
        let allowed_at = self.rate.as_ref().map_or(0, |rate| rate.lock().opens_at());
        self.lanes.iter().filter_map(move |(&id, lane)| {
            let opens_at = lane.gate.opens_at().filter(|_| !lane.ready.is_empty())?;
            let pool = self.pools.get(&self.pool_of(id, now)).copied().unwrap_or_default();
            let has_call_at = match (lane.gate.in_flight(), self.max_in_flight) {
                // The last call is kept for a lane that has none.
                (own, limit) if pool.in_flight + own.min(1) < limit => 0,
                (0, limit) if pool.in_flight / 2 < limit => pool.filled_at + HANG,
                _ => return None,
            };
            let probes_at = if lane.gate.is_closed() { 0 } else { pool.probes_at };
            let has_memory = self.call_bytes >= LEAST_BYTES || lane.gate.in_flight() == 0;
            (has_memory && may_send(id)).then_some((
                id,
                lane,
                opens_at.max(has_call_at).max(probes_at).max(allowed_at),
            ))
        })
    }

    pub fn next_opening(&self, may_send: impl Fn(LaneId) -> bool, now: Micros) -> Option<Micros> {
        self.openings(may_send, now).map(|(.., at)| at).min()
    }

    /// The next call, if one may go now. Report on it with [`finish`](Self::finish).
    pub fn start(
        &mut self,
        may_send: impl Fn(LaneId) -> bool,
        load: impl Fn(Slot) -> Load,
        now: Micros,
    ) -> Option<Call> {
        let open = self.openings(may_send, now).filter(|&(.., at)| at <= now);
        let mut open = Vec::from_iter(open.map(|(id, lane, _)| (lane.served, id)));
        open.sort_unstable();
        let pool = self.pool_of(open.first()?.1, now);
        open.retain(|&(_, id)| self.pool_of(id, now) == pool);
        // Tables share a call only where there are too many for a call each.
        if pool.1 != Track::Fresh || open.len() <= self.max_in_flight as usize {
            open.truncate(1);
        }
        let allowed = self.rate.as_ref().map_or(u32::MAX, |rate| rate.lock().available(now));
        let mut room = Room {
            records: self.max_batch.min(allowed) as usize,
            bytes: self.call_bytes.clamp(LEAST_BYTES, self.batch_bytes),
        };
        let mut call = Call { pool, lanes: Vec::new() };
        self.calls += 1;
        for (_, id) in open {
            let Some(lane) = self.lanes.get_mut(&id).filter(|_| room.records > 0 && room.bytes > 0)
            else {
                break;
            };
            lane.served = self.calls;
            lane.gate.enter();
            call.lanes.push((id, lane.take(&mut room, &load, &mut self.rng)));
        }
        let pool = self.pools.entry(pool).or_default();
        pool.in_flight += 1;
        if pool.in_flight == self.max_in_flight {
            pool.filled_at = now;
        }
        if let Some(rate) = &self.rate {
            rate.lock().spend(call.lanes.iter().map(|(_, slots)| slots.len()).sum(), now);
        }
        Some(call)
    }

    /// Takes a tally for each of the call's lanes. `since` gives a waiting record's stamp.
    pub fn finish(
        &mut self,
        call: &Call,
        tallies: Vec<Tally>,
        latency: Micros,
        (since, is_like_rejected): (impl Fn(Slot) -> Micros, impl Fn(Slot) -> bool),
        now: Micros,
    ) {
        let is_flood = |it: &Tally| it.rejected >= FLOOD && 2 * it.applied < it.all;
        for ((id, _), _) in call.lanes.iter().zip(&tallies).filter(|(_, it)| is_flood(it)) {
            self.suspect(*id, &is_like_rejected);
        }
        let pool = self.pools.entry(call.pool).or_default();
        pool.in_flight -= 1;
        for (&(id, _), tally) in call.lanes.iter().zip(tallies) {
            let condition = &mut self.conditions[id.share];
            if tally.applied > 0 {
                condition.applied_at = Some(now);
            }
            let health = match tally.failed {
                0 if is_flood(&tally) => Health::Strained,
                0 => Health::Good(latency),
                failed if failed < tally.all => Health::Strained,
                _ if condition.is_alive(now) => Health::Unlucky,
                _ => Health::Failed,
            };
            if tally.error.is_some() || id.track == Track::Failed {
                condition.error = tally.error.map(|error| (id.node, error));
            }
            let Some(lane) = self.lanes.get_mut(&id) else { continue };
            let was_open = !lane.gate.is_closed();
            lane.gate.leave(health, now, &mut self.rng);
            if !lane.gate.is_closed() {
                pool.probes_at = if health == Health::Failed { now + PROBE_PAUSE } else { 0 };
                continue;
            }
            // What works for one of a share's lanes is probe enough for the others.
            let siblings =
                LaneId { track: Track::Fresh, ..id }..=LaneId { track: Track::Failed, ..id };
            for (&other, lane) in self.lanes.range_mut(siblings) {
                if other == id && was_open || tally.applied > 0 && lane.gate.close() {
                    lane.ready.make_contiguous().sort_by_cached_key(|&slot| since(slot));
                }
            }
        }
    }

    /// The records that have queued up with a flood and look like it are likely part of it, so others pass them.
    fn suspect(&mut self, id: LaneId, is_like_it: impl Fn(Slot) -> bool) {
        let Some(fresh) = self.lanes.get_mut(&LaneId { track: Track::Fresh, ..id }) else { return };
        let suspects: VecDeque<Slot>;
        (suspects, fresh.ready) = fresh.ready.iter().partition(|&&slot| is_like_it(slot));
        for slot in suspects {
            self.push(LaneId { track: Track::Suspect, ..id }, slot, u8::MAX);
        }
    }

    /// Forgets the errors of shares that have nothing under way, and the lanes that are not needed.
    pub fn tidy(&mut self, call: &Call, has_sealed: impl Fn(Share) -> bool) {
        for (id, _) in call.lanes.iter().filter(|(id, _)| !has_sealed(id.share)) {
            self.conditions[id.share].error = None;
        }
        let is_crowded = self.lanes.len() > IDLE_LANES;
        self.lanes.retain(|id, lane| {
            let is_idle = lane.ready.is_empty() && lane.gate.in_flight() == 0;
            let is_needed =
                self.conditions[id.share].error.is_some() || lane.gate.is_closed() && !is_crowded;
            !is_idle || is_needed
        });
        self.pools.retain(|_, pool| pool.in_flight > 0 || pool.probes_at > 0);
    }

    pub fn has_call(&self, is_wanted: impl Fn(Share) -> bool) -> bool {
        self.lanes.iter().any(|(id, lane)| lane.gate.in_flight() > 0 && is_wanted(id.share))
    }

    pub fn report(&self, stats: &mut Stats) {
        let is_open = |(id, lane): &(&LaneId, &Lane)| {
            !lane.gate.is_closed() && self.conditions[id.share].error.is_some()
        };
        let open: BTreeSet<_> = self.lanes.iter().filter(is_open).map(|(id, _)| id.node).collect();
        stats.open_breakers = open.len() as u64;
        stats.store_error =
            self.conditions.iter().find_map(|it| Some(it.error.as_ref()?.1.clone()));
        stats.in_flight = self.pools.values().map(|pool| u64::from(pool.in_flight)).sum();
        let mut limits = BTreeMap::<PoolId, u32>::new();
        for (id, lane) in &self.lanes {
            *limits.entry((id.node, id.track)).or_default() += lane.gate.limit();
        }
        stats.in_flight_limit =
            limits.values().map(|&limit| u64::from(limit.min(self.max_in_flight))).sum();
    }
}

/// What a call can still take.
struct Room {
    records: usize,
    bytes: u64,
}

impl Lane {
    fn take(
        &mut self,
        room: &mut Room,
        load: impl Fn(Slot) -> Load,
        rng: &mut fastrand::Rng,
    ) -> Vec<Slot> {
        let whole = self.gate.batch() as usize;
        let mut size = self.ready.len().min(room.records).min(whole);
        let mut slots = Vec::with_capacity(size);
        while slots.len() < size {
            // Probes are spread over the lane, lest a run of bad records fail them all.
            if !self.gate.is_closed() && !slots.is_empty() {
                self.ready.swap(0, rng.usize(..self.ready.len()));
            }
            let Load { weight, failures } = load(self.ready[0]);
            // Records that keep failing go in ever smaller batches, until one that fails a whole
            // call is alone.
            let company =
                (self.gate.max_batch() as usize >> failures.saturating_sub(3).min(31)).max(1);
            if !slots.is_empty() && (weight > room.bytes || slots.len() >= company) {
                break;
            }
            size = size.min(company);
            room.bytes = room.bytes.saturating_sub(weight);
            slots.extend(self.ready.pop_front());
        }
        room.records -= slots.len();
        self.sorted = self.sorted.saturating_sub(slots.len()).min(self.ready.len());
        if self.ready.is_empty() {
            self.ready.shrink_to(1 << 12);
        }
        slots
    }
}
