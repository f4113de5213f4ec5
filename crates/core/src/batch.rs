//! The flushes that go to the store together.

use coalescer_model::{Flush, Millis};

use crate::{account::Reserved, journal::GroupNumber, records::Slot, schedule::Call, time::Micros};

/// A patch of this weight, or a record of this size, travels apart from small ones.
pub const HUGE_BYTES: u64 = 256 << 10;

/// A sink holds a patch about this often: as values, as arguments, and as the bytes that it sends.
pub const COPIES: u64 = 3;

/// The flushes of one call to the store.
pub struct Batch {
    pub flushes: Vec<Flush>,
    /// One for each flush.
    pub sendings: Vec<Sending>,
    /// Its seals are durable at this position, and it must not be sent before.
    pub position: GroupNumber,
    pub(crate) call: Call,
    pub(crate) sealed_at: Millis,
    pub(crate) _room: Reserved,
}

impl Batch {
    /// The node of the store that it goes to.
    pub fn node(&self) -> u64 {
        self.call.lanes.first().map_or(0, |(lane, _)| lane.node)
    }
}

pub struct Sending {
    pub(crate) slot: Slot,
    /// Which of the call's lanes it came from.
    pub(crate) lane: usize,
    pub since: Micros,
    pub updates: u32,
    pub weight: u64,
}
