//! What one call may take, whichever protocol it comes by.

use std::{sync::Arc, time::Duration};

use coalescer_engine::{Reserved, Room};
use coalescer_front::backend::Backend;
use coalescer_model::config::Service;
use prost::bytes::Bytes;

/// A request or a reply up to its size reserves nothing, so that it never waits behind a large one.
pub const SMALL_REQUEST: usize = 256 << 10;
pub const SMALL_REPLY: usize = 64 << 10;
/// How long a large request may keep others waiting while it arrives.
pub const ARRIVAL: Duration = Duration::from_secs(30);
pub const PAGE_LETTERS: u32 = 1000;
/// Below the 4 MiB that most gRPC clients take by default.
pub const PAGE_BYTES: usize = 3 << 20;

pub struct Bounded {
    /// It limits the writes that wait for room.
    pub backend: Backend,
    pub settings: Service,
    /// For large requests while they arrive.
    pub requests: Room,
    /// For large replies until they have left.
    pub replies: Room,
}

impl Bounded {
    pub fn new(backend: &Backend) -> Self {
        let part = |parts| backend.host().part_of_memory(parts);
        Self {
            backend: backend.with_waiting_room(8),
            settings: backend.host().config.service.clone(),
            requests: Room::new(part(16)),
            replies: Room::new(part(16)),
        }
    }
}

/// Part of a reply, which holds its reservation until the connection has sent it.
pub fn leaving(bytes: Vec<u8>, reserved: Arc<Reserved>) -> Bytes {
    struct Leaving(Vec<u8>, #[expect(dead_code, reason = "it is only held")] Arc<Reserved>);

    impl AsRef<[u8]> for Leaving {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    Bytes::from_owner(Leaving(bytes, reserved))
}
