//! Which server a connection leads to.

/// It is another after a restart or a failover, and may then lack what the last one had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Server {
    pub id: u64,
    /// Changes when it takes over records of another.
    pub view: u64,
    /// It has told its id. Otherwise that is the connection's own.
    pub is_known: bool,
    /// It may drop a fence and keep the records.
    pub may_evict: bool,
}

impl Server {
    /// `name` differs with each start of the server.
    pub fn named(name: &[u8]) -> Self {
        Self { id: xxhash_rust::xxh3::xxh3_64(name), view: 0, is_known: true, may_evict: false }
    }
}
