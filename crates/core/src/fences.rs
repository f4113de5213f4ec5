//! What the store's fences must hold, and which servers have shown that they do.
//!
//! A failover to a replica that lags, or a restart from a snapshot, loses flushes together with
//! their place in the fence. So no server is used before its fences are compared with these.

use std::collections::{BTreeMap, VecDeque};

use coalescer_model::{Error, Fence, Flush, FlushId, Millis, Ranges, Result, sink::Server};

use crate::{Micros, Now, Settings, facts::Setback, journal::Confirmed};

/// A longer loss may be a restore that someone has meant.
pub(crate) const LONGEST_REPAIR: Millis = 5 * 60_000;
const LONGEST_KEPT: Millis = 24 * 3_600_000;
const ARRIVAL: Micros = 60_000_000;
const MOST_SERVERS: usize = 1024;
/// How many fences of a trusted server one look reads.
const SAMPLE: usize = 16;
/// About what a writer takes in a checkpoint.
const JOURNAL_BYTES: u64 = 32;

/// By writer, some sequence numbers.
pub type Flushes = BTreeMap<u64, Ranges>;

/// Adds the ids that enter the fence with this flush.
pub fn add(flushes: &mut Flushes, flush: &Flush) {
    for FlushId { writer, sequence } in flush.cancels().into_iter().chain([flush.id()]) {
        flushes.entry(writer).or_default().insert(sequence, sequence);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Plain,
    /// The store is to judge limits.
    Answers,
    /// Only to see whether the fences are whole.
    Look,
    /// To store again what this server has lost.
    Repair(u64),
}

/// What one server is to show.
pub struct Expectations {
    pub(crate) server: Server,
    pub writers: Vec<Confirmed>,
    is_sample: bool,
    generation: u64,
}

/// The flushes that one server lacks.
#[derive(Clone, Debug)]
pub struct Loss {
    pub server: Server,
    pub flushes: Flushes,
    /// It had them itself, and has not restarted since.
    pub is_same_server: bool,
    /// No fence has kept an older flush than those that it lacks.
    pub is_wiped: bool,
    /// Up to when they are known to have been there.
    pub whole_until: Millis,
}

pub(crate) struct Fences {
    expected: BTreeMap<u64, Confirmed>,
    most: usize,
    kept_for: Millis,
    /// Those that were whole once, oldest first.
    servers: VecDeque<u64>,
    /// By id, the last view in which each was whole, and whether it is still taken to be.
    trusted: BTreeMap<u64, (u64, bool)>,
    /// By id, when each that has replaced another was first seen, and `whole_until` as of then.
    newcomers: BTreeMap<u64, (Micros, Millis)>,
    /// Those of them on which other instances may still have lost flushes to store.
    pub unsettled: BTreeMap<u64, Micros>,
    /// From now on, an unknown server has replaced a known one.
    knows_all: bool,
    sampled: u64,
    whole_until: Millis,
    pub losses: VecDeque<Loss>,
    pub setback: Option<Setback>,
    /// Rises whenever what an earlier call has seen of the store may no longer hold.
    pub generation: u64,
}

fn repairing() -> Error {
    Error::unavailable("the store has lost flushes, and is not used until that is dealt with")
}

impl Fences {
    pub fn new(settings: &Settings, now: Now) -> Self {
        Self {
            expected: BTreeMap::new(),
            most: (settings.max_journal / 32 / JOURNAL_BYTES).min(1 << 16) as usize,
            kept_for: settings.history.clamp(LONGEST_REPAIR, LONGEST_KEPT),
            servers: VecDeque::new(),
            trusted: BTreeMap::new(),
            newcomers: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            knows_all: false,
            sampled: 0,
            // Nobody has watched the store during a stop, so that counts toward a loss.
            whole_until: now.wall,
            losses: VecDeque::new(),
            setback: None,
            generation: 0,
        }
    }

    #[inline]
    pub fn journal_bytes(&self) -> u64 {
        JOURNAL_BYTES * self.expected.len() as u64 + 10 * self.servers.len() as u64
    }

    pub fn carried(&self) -> Option<(Vec<Confirmed>, Vec<u64>)> {
        let all = || (self.expected.values().cloned().collect(), self.servers.clone().into());
        (self.journal_bytes() > 0).then(all)
    }

    pub fn restore(&mut self, expected: Vec<Confirmed>, servers: Vec<u64>) {
        self.expected = expected.into_iter().map(|it| (it.writer, it)).collect();
        self.servers.clear();
        servers.into_iter().for_each(|id| self.restore_server(id));
    }

    pub fn restore_server(&mut self, id: u64) {
        self.knows_all = true;
        self.add_server(id);
    }

    /// Says whether that is the first time.
    pub fn note_whole(&mut self, server: Server, is_trusted: bool) -> bool {
        self.trusted.insert(server.id, (server.view, is_trusted));
        self.add_server(server.id)
    }

    fn add_server(&mut self, id: u64) -> bool {
        let is_new = !self.servers.contains(&id);
        self.servers.extend(is_new.then_some(id));
        let most = MOST_SERVERS.min(self.most);
        if let Some(oldest) = self.servers.front().copied().filter(|_| self.servers.len() > most) {
            self.servers.pop_front();
            self.trusted.remove(&oldest);
            self.newcomers.remove(&oldest);
        }
        is_new
    }

    pub fn confirm(&mut self, more: &[Confirmed]) {
        for more in more {
            let known = self.expected.entry(more.writer).or_insert_with(|| more.clone());
            known.sequences.add(&more.sequences);
            known.last = more.last;
            self.whole_until = self.whole_until.max(more.last);
        }
        if self.expected.len() > self.most {
            let mut times = Vec::from_iter(self.expected.values().map(|it| (it.last, it.writer)));
            let (_, &mut oldest_kept, _) = times.select_nth_unstable(self.most / 4 + 1);
            self.expected.retain(|_, it| (it.last, it.writer) >= oldest_kept);
        }
    }

    pub fn forget(&mut self, lost: &Flushes) {
        for (writer, lost) in lost {
            if let Some(known) = self.expected.get_mut(writer) {
                known.sequences = known.sequences.without(lost);
            }
        }
    }

    /// Forgets the writers that have long been silent.
    pub fn expire(&mut self, now: Now) {
        self.expected.retain(|_, it| now.wall - it.last <= self.kept_for);
    }

    pub fn wants_look(&self) -> bool {
        !self.knows_all || !self.expected.is_empty()
    }

    /// A look at all servers has ended.
    pub fn looked(&mut self) {
        self.knows_all |= !self.servers.is_empty();
    }

    /// Why a call for this purpose cannot use the server yet.
    pub fn obstacle(&self, server: u64, purpose: Purpose) -> Result<()> {
        if self.losses.iter().any(|it| it.server.id == server) && purpose != Purpose::Repair(server)
        {
            return Err(repairing());
        } else if purpose == Purpose::Answers && self.unsettled.contains_key(&server) {
            return Err(Error::unavailable(
                "the store's server is new, and other instances may have lost updates to store first",
            ));
        }
        Ok(())
    }

    /// What the server has to show before it is used, unless it is trusted.
    pub fn expectations(
        &mut self,
        (server, holds): (Server, &dyn Fn(u16) -> bool),
        purpose: Purpose,
        now: Now,
    ) -> Result<Option<Expectations>> {
        let is_trusted = self.trusted.get(&server.id) == Some(&(server.view, true));
        if !is_trusted
            && self.knows_all
            && server.is_known
            && !self.servers.contains(&server.id)
            && !self.newcomers.contains_key(&server.id)
        {
            self.newcomers.insert(server.id, (now.steady, self.whole_until));
            self.unsettled.insert(server.id, now.steady);
            self.generation += 1;
        }
        self.obstacle(server.id, purpose)?;
        if is_trusted && purpose != Purpose::Look || purpose == Purpose::Repair(server.id) {
            return Ok(None);
        }
        let (later, earlier) =
            (self.expected.range(self.sampled..), self.expected.range(..self.sampled));
        let held = later.chain(earlier).map(|(_, it)| it).filter(|it| holds(it.shard));
        let writers =
            Vec::from_iter(held.take(if is_trusted { SAMPLE } else { usize::MAX }).cloned());
        self.sampled = writers.last().map_or(self.sampled, |it| it.writer.wrapping_add(1));
        Ok(Some(Expectations {
            server,
            writers,
            is_sample: is_trusted,
            generation: self.generation,
        }))
    }

    /// Takes what the server has shown, and says whether it is whole for the first time.
    pub fn compare(&mut self, expected: Expectations, fence: &Fence, now: Now) -> Result<bool> {
        let Expectations { server, writers, is_sample, generation } = expected;
        let (mut flushes, mut is_wiped) = (Flushes::new(), true);
        for Confirmed { writer, sequences, .. } in writers {
            let found = fence.writers.get(&writer).map(|mark| &mark.applied);
            let lost = found.map_or_else(|| sequences.clone(), |found| sequences.without(found));
            if let Some(&(first, _)) = lost.as_slice().first() {
                is_wiped &= sequences.as_slice()[0].0 == first;
                flushes.insert(writer, lost);
            }
        }
        if flushes.is_empty() {
            self.whole_until = now.wall;
            return Ok(self.note_whole(server, true));
        }
        // A repair that has ended since the fences were asked for may have changed them.
        if generation == self.generation && self.obstacle(server.id, Purpose::Plain).is_ok() {
            let whole_in = self.trusted.get_mut(&server.id).map(|(view, is_trusted)| {
                *is_trusted = false;
                *view
            });
            let first_seen = self.newcomers.get(&server.id);
            let whole_until = first_seen.map_or(self.whole_until, |it| it.1);
            // A new master of a cluster can be seen with a few of its slots first.
            let is_arriving = first_seen.is_some_and(|it| now.steady < it.0 + ARRIVAL);
            let is_same_server = self.servers.contains(&server.id)
                && (!is_arriving || whole_in == Some(server.view));
            let loss = Loss { server, flushes, is_same_server, is_wiped, whole_until };
            self.losses.extend((!is_sample).then_some(loss));
        }
        Err(repairing())
    }
}
