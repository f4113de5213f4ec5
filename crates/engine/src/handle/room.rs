//! A number of bytes that callers reserve before they use them, first come, first served.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Clones share it. Whoever needs more than there is takes all of it, and so goes alone.
#[derive(Clone)]
pub struct Room {
    free: Arc<Semaphore>,
    bytes: u32,
}

/// Frees its bytes when it is dropped.
pub struct Reserved {
    permit: OwnedSemaphorePermit,
    room: Room,
}

impl Room {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.min(1 << 28) as u32;
        Self { free: Arc::new(Semaphore::new(bytes as usize)), bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    fn at_most(&self, bytes: usize) -> u32 {
        bytes.min(self.bytes as usize) as u32
    }

    pub fn try_take(&self, bytes: usize) -> Option<Reserved> {
        let permit = self.free.clone().try_acquire_many_owned(self.at_most(bytes)).ok()?;
        Some(Reserved { permit, room: self.clone() })
    }

    pub async fn take(&self, bytes: usize) -> Option<Reserved> {
        let permit = self.free.clone().acquire_many_owned(self.at_most(bytes)).await.ok()?;
        Some(Reserved { permit, room: self.clone() })
    }
}

impl Reserved {
    /// Says whether it now holds this many bytes, or all that there are.
    pub fn try_grow_to(&mut self, bytes: usize) -> bool {
        match (self.room.at_most(bytes) as usize).saturating_sub(self.permit.num_permits()) {
            0 => true,
            more => self.room.try_take(more).map(|more| self.permit.merge(more.permit)).is_some(),
        }
    }
}
