//! Settings of shared and cached reads.

use std::time::Duration;

use serde::Deserialize;

/// The `[reads]` section. By default, every read goes to the store.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Reads {
    /// Lets concurrent reads of a record share one store read. A cache implies it.
    pub share: bool,
    /// Bytes of memory for hot records. 0 is no cache.
    #[serde(deserialize_with = "super::size::bytes")]
    pub cache: u64,
    /// Reads a second at which a record enters the cache.
    pub cache_rate: f64,
    /// How often a cached record is read again. It is never served at more than twice this age.
    /// Local answers see other programs' changes within this time too.
    #[serde(with = "humantime_serde")]
    pub refresh: Duration,
}

impl Default for Reads {
    fn default() -> Self {
        Self { share: false, cache: 0, cache_rate: 10.0, refresh: Duration::from_secs(2) }
    }
}
