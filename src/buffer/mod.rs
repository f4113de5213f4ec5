//! Everything that is pending: records, request ids, dead letters and the journal's tail.
//!
//! The buffer does no I/O and takes the time as an argument. Every change to it stages its
//! journal entry in the same call, so journal order is merge order.

mod admit;
mod cache;
mod caps;
mod checkpoint;
mod count;
mod duplicate;
mod ids;
mod letters;
mod pages;
mod pending;
mod producers;
mod read;
mod replay;
mod settings;
mod settle;
mod stats;
mod submission;
mod ticket;
mod timers;

use std::{collections::HashMap, sync::Arc};

pub(crate) use cache::{Lead, Lookup};
pub(crate) use pending::Slot;
pub(crate) use read::Capture;
pub(crate) use replay::{Recovered, recover};
pub(crate) use settings::{Settings, micros};
pub(crate) use settle::Sending;
pub use stats::Stats;
pub use submission::Receipt;
pub(crate) use submission::{Origin, Submission};
pub(crate) use ticket::Claim;

use self::{
    cache::Cache, checkpoint::Checkpoints, ids::Ids, letters::Letters, pending::Records,
    producers::Producers, timers::Timers,
};
use crate::{
    Error,
    hotkeys::Detector,
    journal::Tail,
    model::{FlushId, Millis, RecordId},
    sink::Sink,
};

/// Microseconds on a clock that never goes back.
pub(crate) type Micros = u64;

/// The time twice over: deadlines follow the wall clock, and windows a steady one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub wall: Millis,
    pub steady: Micros,
}

pub(crate) struct Buffer {
    pub settings: Settings,
    pub tail: Tail,
    /// Why nothing new is admitted, once the coalescer is stopping.
    pub closed: Option<Error>,
    pub detector: Detector,
    sink: Arc<dyn Sink>,
    cache: Cache,
    records: Records,
    timers: Timers,
    ids: Ids,
    producers: Producers,
    letters: Letters,
    checkpoints: Checkpoints,
    /// The weight of all records.
    weight: u64,
    /// The first of this start's writer ids. Each shard of the store has its own.
    writer: u64,
    sequences: HashMap<u16, u64, foldhash::fast::FixedState>,
    /// By writer, the flushes whose answers the store may forget.
    answered: HashMap<u64, Vec<u64>, foldhash::fast::FixedState>,
    rng: fastrand::Rng,
    stats: Stats,
}

impl Buffer {
    fn new(settings: Settings, sink: Arc<dyn Sink>, seed: u64) -> Self {
        Self {
            detector: Detector::new(&settings.monitor),
            cache: Cache::default(),
            answered: HashMap::default(),
            settings,
            tail: Tail::default(),
            closed: None,
            sink,
            records: Records::default(),
            timers: Timers::default(),
            ids: Ids::default(),
            producers: Producers::default(),
            letters: Letters::default(),
            checkpoints: Checkpoints::default(),
            weight: 0,
            writer: seed >> 1,
            sequences: HashMap::default(),
            rng: fastrand::Rng::with_seed(seed),
            stats: Stats::default(),
        }
    }

    fn writer_for(&self, shard: u16) -> u64 {
        self.writer ^ u64::from(shard)
    }

    fn next_flush_id(&mut self, record: &RecordId) -> FlushId {
        let shard = self.sink.shard(record);
        let sequence = self.sequences.entry(shard).or_default();
        *sequence += 1;
        let sequence = *sequence;
        FlushId { writer: self.writer_for(shard), sequence }
    }

    /// What counts against the memory cap.
    #[inline]
    fn memory(&self) -> u64 {
        self.weight + self.letters.weight()
    }
}
