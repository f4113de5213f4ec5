//! Settings of metrics, and of the detection of hot and large records.

use std::time::Duration;

use serde::Deserialize;

/// The `[monitor]` section.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Monitor {
    /// Looks for hot and large records.
    pub detect: bool,
    /// The sliding period over which rates are measured.
    #[serde(with = "humantime_serde")]
    pub period: Duration,
    /// Writes or reads a second at which a record is hot.
    pub hot_rate: f64,
    /// The share of all writes or reads at which a record is hot, from a tenth of `hot_rate` on.
    pub hot_share: f64,
    /// Bytes at which a record or a patch is large.
    #[serde(deserialize_with = "super::size::bytes")]
    pub large_bytes: u64,
    /// Members at which a list, set or map is large.
    pub large_members: u64,
    /// Labels every metric with `name`, to tell apart several coalescers in one process.
    pub name: Option<String>,
}

impl Default for Monitor {
    fn default() -> Self {
        Self {
            detect: true,
            period: Duration::from_secs(10),
            hot_rate: 1000.0,
            hot_share: 0.1,
            large_bytes: 1 << 20,
            large_members: 10_000,
            name: None,
        }
    }
}
