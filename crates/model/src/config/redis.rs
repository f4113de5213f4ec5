//! Settings of Redis's Sentinels and replicas.

use serde::Deserialize;

use super::Secret;

/// The `[redis]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Redis {
    /// The user at the Sentinels. The login in the URL is the master's.
    pub sentinel_user: Option<String>,
    /// The password at the Sentinels.
    pub sentinel_password: Option<Secret>,
    /// A flush counts as stored only once this many replicas have it.
    pub wait_replicas: u16,
    /// The master and those replicas must have synced it to disk too. It needs Redis 7.2.
    pub wait_fsync: bool,
    /// Which servers answer a `get`.
    pub read_from: ReadFrom,
}

/// Which Redis servers answer a `get`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReadFrom {
    /// The master alone.
    #[default]
    Master,
    /// Its replicas in turn, and the master where they are behind or down.
    Replicas,
    /// The master and its replicas in turn.
    Any,
}
