//! A partition that several instances write, with the faults of a network in front of it.

use std::sync::Arc;

use coalescer_core::journal::{Group, Log, Scan, Visitor};
use coalescer_engine::journal::shared::{Partition, Records};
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
    largest_record: usize,
    sabotage: Option<Sabotage>,
}

impl SimulatedTopic {
    pub fn new(largest_record: usize, sabotage: Option<Sabotage>) -> Self {
        Self { state: Arc::default(), luck: Arc::default(), largest_record, sabotage }
    }

    /// The earlier connection meets no more faults, so that its instance can do its worst.
    pub fn connect(&mut self, luck: &SimulatedDisk) -> Self {
        *std::mem::replace(&mut self.luck, Arc::new(Mutex::new(Some(luck.clone())))).lock() = None;
        self.clone()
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
    fn append(&mut self, record: &[u8]) -> Result<u64> {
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
        Ok(state.first + state.records.len() as u64 - 1)
    }

    fn read(&mut self, from: Option<u64>, last: u64, visit: Records<'_>) -> Result<()> {
        if from.is_some() && self.sabotage == Some(Sabotage::ClaimCheck) {
            return Ok(());
        }
        self.attempt()?;
        let state = self.state.lock();
        let from = from.unwrap_or(state.first);
        if from < state.first {
            return Err(Error::unavailable("out of range"));
        }
        (from..=last)
            .try_for_each(|offset| visit(offset, &state.records[(offset - state.first) as usize]))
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

/// A log that does not tell its engine that it can be taken over.
pub struct Unaware<L>(pub L);

impl<L: Log> Log for Unaware<L> {
    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan> {
        self.0.replay(visit)
    }

    fn write(&mut self, group: &mut Group) -> Result<bool> {
        self.0.write(group)
    }

    fn reclaim(&mut self) -> Result<()> {
        self.0.reclaim()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }
}
