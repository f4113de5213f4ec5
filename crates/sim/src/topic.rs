//! A partition that several instances write, with the faults of a network in front of it.

use std::sync::Arc;

use coalescer_engine::journal::shared::{Partition, Reader, Readers, Records};
use coalescer_model::{Error, Result};
use parking_lot::Mutex;

use crate::{disk::SimulatedDisk, sabotage::Sabotage};

#[derive(Default)]
struct State {
    /// The offset of the oldest record.
    first: u64,
    records: Vec<Vec<u8>>,
    /// Copies that are still on their way.
    late: Vec<Vec<u8>>,
}

/// One instance's connection. Its luck is the disk's, unless it has none.
#[derive(Clone)]
pub struct SimulatedTopic {
    state: Arc<Mutex<State>>,
    luck: Arc<Mutex<Option<SimulatedDisk>>>,
    /// The offsets of its last two records.
    appended: Arc<Mutex<[u64; 2]>>,
    largest_record: usize,
    sabotage: Option<Sabotage>,
}

impl SimulatedTopic {
    pub fn new(largest_record: usize, sabotage: Option<Sabotage>) -> Self {
        let (state, luck, appended) = Default::default();
        Self { state, luck, appended, largest_record, sabotage }
    }

    /// The earlier connection meets no more faults, so that its instance can do its worst.
    pub fn connect(&mut self, luck: &SimulatedDisk) -> Self {
        *std::mem::replace(&mut self.luck, Arc::new(Mutex::new(Some(luck.clone())))).lock() = None;
        Self { appended: Arc::new(Mutex::new([u64::MAX - 1; 2])), ..self.clone() }
    }

    /// Any failure ends the instance, as it ends a shard's engine.
    fn attempt(&self) -> Result<()> {
        let Some(disk) = &*self.luck.lock() else { return Ok(()) };
        let mut disk = disk.0.lock();
        disk.attempt().map_err(|error| {
            disk.dies_after = Some(0);
            Error::unavailable(error)
        })
    }

    fn one_in(&self, odds: u8) -> bool {
        self.luck.lock().as_ref().is_some_and(|disk| disk.0.lock().rng.u8(..odds) == 0)
    }
}

impl Partition for SimulatedTopic {
    async fn append(&mut self, record: &[u8]) -> Result<u64> {
        let (outcome, mut state) = (self.attempt(), self.state.lock());
        if let Some(copy) = state.late.pop_if(|_| self.one_in(4)) {
            state.records.push(copy);
        }
        if self.one_in(if outcome.is_ok() { 16 } else { 2 }) {
            state.late.insert(0, record.into());
        }
        if self.one_in(if outcome.is_ok() { 16 } else { 2 }) {
            state.records.push(record.into());
        }
        outcome?;
        state.records.push(record.into());
        let mut appended = self.appended.lock();
        *appended = [appended[1], state.first + state.records.len() as u64 - 1];
        Ok(appended[1])
    }

    fn readers(&self) -> Readers {
        let this = self.clone();
        Arc::new(move || Ok(Box::new(this.clone())))
    }

    fn delete_before(&mut self, offset: u64) {
        let mut state = self.state.lock();
        if offset > state.first && !self.one_in(4) {
            let count = offset - std::mem::replace(&mut state.first, offset);
            state.records.drain(..count as usize);
        }
    }

    fn largest_record(&self) -> usize {
        self.largest_record
    }
}

impl Reader for SimulatedTopic {
    fn read(&mut self, from: u64, last: u64, visit: Records<'_>) -> Result<()> {
        let state = self.state.lock();
        let record = |offset| &state.records[(offset - state.first) as usize];
        // Only the look for a claim starts right behind a reader's own last record.
        let is_check = *self.appended.lock() == [from.wrapping_sub(1), last];
        if is_check && self.sabotage == Some(Sabotage::ClaimCheck) {
            return Ok(());
        }
        self.attempt()?;
        if last < state.first {
            return Err(Error::unavailable("out of range"));
        }
        for offset in from.max(state.first)..=last {
            if visit(offset, record(offset))?.is_break() {
                break;
            }
        }
        Ok(())
    }
}
