//! What one call may take, whichever protocol it comes by.

use std::time::Duration;

use coalescer_engine::{Holder, Memory, Reserved};
use coalescer_front::{
    backend::Backend,
    reply_room::{ReplyRoom, SMALL_REPLY},
};
use coalescer_model::{Result, config::Service};

/// How long a request may keep its room while it arrives.
pub const ARRIVAL: Duration = Duration::from_secs(30);
pub const PAGE_LETTERS: u32 = 1000;
/// Below the 4 MiB that most gRPC clients take by default.
pub const PAGE_BYTES: usize = 3 << 20;

/// What a value takes while it is built.
const VALUE_BYTES: u64 = 56;

pub struct Bounded {
    pub backend: Backend,
    pub settings: Service,
    /// Its calls come from other instances.
    is_for_peers: bool,
}

/// A request is held as it came, as updates, and as the journal's entries.
fn copies(len: usize) -> u64 {
    2048 + 3 * len as u64
}

impl Bounded {
    pub fn new(backend: &Backend) -> Self {
        let settings = backend.host().config.service.clone();
        Self { backend: backend.clone(), settings, is_for_peers: false }
    }

    pub fn for_peers(backend: &Backend) -> Self {
        Self { is_for_peers: true, ..Self::new(backend) }
    }

    #[inline]
    fn memory(&self) -> &Memory {
        &self.backend.host().memory
    }

    /// A short update takes thirty times its bytes, and a request has only so many.
    fn cost(&self, len: usize) -> u64 {
        let cap = self.memory().account.cap(Holder::Requests);
        (copies(len) + (32 * len as u64).min(4 << 20)).min(cap).max(copies(len))
    }

    /// Room for a request, before any of it is read.
    #[inline]
    pub async fn admit(&self, len: usize) -> Result<Reserved> {
        let (bytes, patience) = (self.cost(len), self.settings.max_wait);
        match self.is_for_peers {
            true => self.memory().take_for_peer(bytes, patience).await,
            false => self.memory().take(Holder::of_request(bytes), bytes, patience).await,
        }
    }

    /// For one whose length shows only as it is read.
    pub async fn extend(&self, room: &mut Reserved, len: usize) -> Result<()> {
        self.cover(room, (self.cost(len), true)).await
    }

    /// For one that has been counted.
    #[inline]
    pub async fn add_values(&self, room: &mut Reserved, len: usize, values: usize) -> Result<()> {
        self.cover(room, (copies(len) + VALUE_BYTES * values as u64, false)).await
    }

    #[inline]
    async fn cover(&self, room: &mut Reserved, (bytes, may_grow): (u64, bool)) -> Result<()> {
        let is_small = Holder::of_request(bytes) == room.holder();
        if bytes <= room.bytes() || is_small && room.try_resize(bytes) {
            return Ok(());
        }
        Box::pin(self.memory().grow(room, (bytes, may_grow), self.settings.max_wait)).await
    }

    pub fn reply_room(&self) -> ReplyRoom {
        ReplyRoom::new(self.memory(), SMALL_REPLY)
    }

    /// After a try at a reply that has failed: whether it has lacked room, which it has now.
    pub async fn renew(&self, room: &ReplyRoom) -> Result<bool> {
        room.renew(self.memory(), self.settings.max_wait).await
    }
}
