//! Settings of the connections to Aerospike. `docs/aerospike.md` says how to tune them.

use std::time::Duration;

use serde::Deserialize;

use super::Secret;

/// The `[aerospike]` section.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Aerospike {
    /// How long a socket may be silent during a call. 0 leaves it to `total_timeout`.
    #[serde(with = "humantime_serde")]
    pub socket_timeout: Duration,
    /// How long a call may take.
    #[serde(with = "humantime_serde")]
    pub total_timeout: Duration,
    /// How long a connection may take to open, with TLS and login.
    #[serde(with = "humantime_serde")]
    pub connect_timeout: Duration,
    /// How long a timed-out socket is drained in the hope of keeping it. 0 closes it.
    #[serde(with = "humantime_serde")]
    pub timeout_delay: Duration,
    /// Connections kept open to each node.
    pub min_connections: u32,
    /// The most connections to each node.
    pub max_connections: u32,
    /// Opens `min_connections` at start, before the service is ready.
    pub warm_up: bool,
    /// How long an unused connection is kept. 0 is for ever.
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    /// How often the cluster's nodes and partitions are checked.
    #[serde(with = "humantime_serde")]
    pub tend_interval: Duration,
    /// Errors in a window at which the client shuts off a node. 0 leaves that to the coalescer.
    pub max_error_rate: u32,
    /// That window, in tend intervals.
    pub error_rate_window: u32,
    /// Leaves a tombstone where a record is removed. Enterprise Edition only.
    pub durable_delete: bool,
    /// Which copies must have a write before it counts as applied.
    pub commit_level: CommitLevel,
    /// How many copies a read consults.
    pub read_mode: ReadMode,
    /// Which copy a read goes to.
    pub replica: Replica,
    /// The user, unless the URL names one.
    pub user: Option<String>,
    /// The password, unless the URL holds one.
    pub password: Option<Secret>,
    /// Turns TLS on, with the name in the nodes' certificates.
    pub tls_name: Option<String>,
    /// Uses the nodes' alternate addresses, as from outside their network.
    pub use_alternate_addresses: bool,
    /// The bin that holds the fence. No field may have this name.
    pub fence_bin: String,
}

impl Default for Aerospike {
    fn default() -> Self {
        Self {
            socket_timeout: Duration::from_secs(2),
            total_timeout: Duration::from_secs(3),
            connect_timeout: Duration::from_secs(1),
            timeout_delay: Duration::ZERO,
            min_connections: 2,
            max_connections: 100,
            warm_up: true,
            idle_timeout: Duration::ZERO,
            tend_interval: Duration::from_secs(1),
            max_error_rate: 0,
            error_rate_window: 1,
            durable_delete: false,
            commit_level: CommitLevel::All,
            read_mode: ReadMode::One,
            replica: Replica::Master,
            user: None,
            password: None,
            tls_name: None,
            use_alternate_addresses: false,
            fence_bin: "_fence".into(),
        }
    }
}

/// Which copies must have a write before it counts as applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CommitLevel {
    /// Every copy.
    All,
    /// The master alone. Losing that node can lose the write.
    Master,
}

/// How many copies a read consults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReadMode {
    /// One copy; under strong consistency, session consistency.
    One,
    /// All copies during migrations; under strong consistency, a linearized read.
    All,
    /// One copy; under strong consistency, that may be a replica.
    AllowReplica,
}

/// Which copy a read goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Replica {
    /// The master.
    Master,
    /// The master, or a replica while the master is down.
    Sequence,
    /// Each copy in turn, which spreads a hot record's reads.
    Any,
}
