//! Settings of the connections to Kafka.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Secret, Tls};

/// The `[kafka]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Kafka {
    /// The partitions of a new journal topic.
    pub shards: Option<u16>,
    /// Certificates. The section turns TLS on, even if it is empty.
    pub tls: Option<Tls>,
    /// The SASL user.
    pub username: Option<String>,
    /// That user's password.
    pub password: Option<Secret>,
    /// The SASL mechanism, if not `PLAIN`.
    pub mechanism: Option<String>,
    /// The consumer group that reads the source, if not the one named after it and the store.
    pub source_group: Option<String>,
    /// Goes on reading a source that another journal has read, or whose topic is new.
    pub adopt_source: bool,
    /// Further settings of librdkafka. Those that the guarantees rest on cannot be changed.
    pub properties: BTreeMap<String, Secret>,
}
