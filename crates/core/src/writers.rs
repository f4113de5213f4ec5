//! Flush ids: those that this start gives out, and how far earlier starts had come.

use std::collections::{BTreeMap, HashMap};

use coalescer_model::{Fence, FlushId};

use crate::{journal::Run, records::Underway};

/// Starts that are remembered while the store cannot be asked about them.
const MOST_EARLIER: usize = 8;
/// What a shard's last number takes in a checkpoint.
const JOURNAL_BYTES: usize = 13;

pub struct Writers {
    run: Run,
    /// By writer, the flushes whose answers the store may forget.
    answered: HashMap<u64, Vec<u64>, foldhash::fast::FixedState>,
    pub earlier: Earlier,
}

/// The starts whose fences have not been compared with the journal yet.
#[derive(Clone, Default)]
pub struct Earlier(Vec<Run>);

impl Writers {
    pub fn new(writer: u64) -> Self {
        let run = Run { writer, sequences: BTreeMap::new() };
        Self { run, answered: HashMap::default(), earlier: Earlier::default() }
    }

    /// Each shard of the store has a writer of its own.
    #[inline]
    pub fn of(&self, shard: u16) -> u64 {
        self.run.writer ^ u64::from(shard)
    }

    /// The writers whose flushes of a record can land from now on.
    pub fn that_reach(&self, shard: u16, underway: Option<&Underway>) -> Vec<u64> {
        let flushes = underway.into_iter().flat_map(|it| [it.original(), &it.flush]);
        let mut writers = Vec::from_iter(flushes.map(|flush| flush.id().writer));
        writers.push(self.of(shard));
        writers.sort_unstable();
        writers.dedup();
        writers
    }

    #[inline]
    pub fn next_id(&mut self, shard: u16) -> FlushId {
        let writer = self.of(shard);
        let sequence = self.run.sequences.entry(shard).or_default();
        *sequence += 1;
        FlushId { writer, sequence: *sequence }
    }

    /// Its replies are journaled, so the writer's next flush frees its answer in the fence.
    pub fn answered(&mut self, id: FlushId, shard: u16) {
        if id.writer == self.of(shard) {
            self.answered.entry(id.writer).or_default().push(id.sequence);
        }
    }

    #[inline]
    pub fn take_answered(&mut self, writer: u64) -> Box<[u64]> {
        if self.answered.is_empty() {
            return Box::default();
        }
        self.answered.remove(&writer).unwrap_or_default().into()
    }

    pub fn runs(&self) -> Vec<Run> {
        self.earlier.0.iter().chain([&self.run]).cloned().collect()
    }

    #[inline]
    pub fn journal_bytes(&self) -> u64 {
        (JOURNAL_BYTES * self.run.sequences.len() * (1 + self.earlier.0.len())) as u64
    }
}

impl Earlier {
    pub fn new(mut runs: Vec<Run>) -> Self {
        runs.drain(..runs.len().saturating_sub(MOST_EARLIER));
        Self(runs)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The journal says that this id was given out.
    pub fn note(&mut self, id: FlushId) {
        for run in &mut self.0 {
            if let Ok(shard) = u16::try_from(run.writer ^ id.writer) {
                let last = run.sequences.entry(shard).or_default();
                *last = id.sequence.max(*last);
            }
        }
    }

    pub fn writers(&self, shard: u16) -> Vec<u64> {
        self.0.iter().map(|run| run.writer ^ u64::from(shard)).collect()
    }

    /// Two ids that the last of these starts has not given out.
    pub fn unused_ids(&self, shard: u16) -> Option<[FlushId; 2]> {
        let run = self.0.last()?;
        let (writer, last) =
            (run.writer ^ u64::from(shard), run.sequences.get(&shard).unwrap_or(&0));
        Some([1, 2].map(|more| FlushId { writer, sequence: last + more }))
    }

    /// Whether the fence holds a flush that the journal does not. A seal is durable before it is
    /// sent, so such a journal is an old copy.
    pub fn are_behind(&self, fence: &Fence, shard: u16) -> bool {
        self.0.iter().any(|run| {
            let stored = fence.last(run.writer ^ u64::from(shard));
            stored > run.sequences.get(&shard).copied().unwrap_or(0)
        })
    }
}
