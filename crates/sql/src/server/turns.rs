//! Who may take a connection: reads get at most half of them, and one table three quarters.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use coalescer_model::{Error, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Turns {
    all: Arc<Semaphore>,
    reads: Arc<Semaphore>,
    /// One for each node.
    shares: Vec<Arc<Allowance>>,
}

/// One table's part of the connections.
struct Allowance {
    slots: Arc<Semaphore>,
    /// Its last wait for a lock timed out, so the next is not worth a connection's time.
    is_stalled: AtomicBool,
    /// How many large batches in a row have found none of their rows.
    all_new: AtomicU32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
}

/// The right to one connection, for one table.
pub struct Turn {
    share: Arc<Allowance>,
    _permits: Vec<OwnedSemaphorePermit>,
}

impl Turns {
    pub fn new(connections: usize, nodes: usize) -> Self {
        let slots = |count| Arc::new(Semaphore::new(count));
        let share = |_| {
            Arc::new(Allowance {
                slots: slots(connections - connections / 4),
                is_stalled: AtomicBool::default(),
                all_new: AtomicU32::default(),
            })
        };
        let shares = (0..nodes).map(share).collect();
        Self { all: slots(connections), reads: slots((connections / 2).max(1)), shares }
    }

    pub async fn take(&self, node: u64, purpose: Purpose) -> Result<Turn> {
        let share = self.shares[node as usize % self.shares.len()].clone();
        let mut permits = Vec::with_capacity(3);
        let reads = (purpose == Purpose::Read).then_some(&self.reads);
        for slots in reads.into_iter().chain([&share.slots, &self.all]) {
            permits.push(slots.clone().acquire_owned().await.map_err(Error::unavailable)?);
        }
        Ok(Turn { share, _permits: permits })
    }
}

impl Turn {
    /// Notes whether a statement that needed the whole table had to give up waiting for it.
    pub fn note_stalled(&self, is_stalled: bool) {
        self.share.is_stalled.store(is_stalled, Relaxed);
    }

    pub fn is_stalled(&self) -> bool {
        self.share.is_stalled.load(Relaxed)
    }

    /// Notes whether a batch found none of its rows.
    pub(super) fn note_rows(&self, are_new: bool) {
        let count = self.share.all_new.load(Relaxed);
        self.share.all_new.store(if are_new { count.saturating_add(1) } else { 0 }, Relaxed);
    }

    /// Whether so many have found none that the next is likely to.
    pub(super) fn expects_new_rows(&self) -> bool {
        self.share.all_new.load(Relaxed) >= 8
    }
}
