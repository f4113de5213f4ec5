//! Settings, as a TOML file gives them. `docs/configuration.md` describes each.

mod aerospike;
mod counter;
mod kafka;
mod monitor;
mod parse;
mod reads;
mod redis;
mod reload;
mod rule;
mod secret;
mod service;
mod size;
mod table;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;

pub use self::redis::{ReadFrom, Redis};
use crate::{Error, Result, limits};
pub use aerospike::{Aerospike, CommitLevel, ReadMode, Replica};
pub use counter::Counter;
pub use kafka::Kafka;
pub use monitor::Monitor;
pub use reads::Reads;
pub use rule::{ColumnType, DateOrder, Rule};
pub use secret::Secret;
pub use service::{Client, Service, Tls};
pub use table::{Answers, Every, KeyType, Kind, OnMissing, OnReject, Reset, Table};

/// Every setting. Start from `Config::default()` or a file, and change what you need.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Holds the journal and the embedded store.
    pub data: PathBuf,
    /// The store's URL. Without one, SQLite in the data directory.
    pub sink: Option<Secret>,
    /// Takes the place of the password in that URL, and needs no percent-encoding.
    pub sink_password: Option<Secret>,
    /// Lets pending updates go to another store or mapping than the journal names.
    pub change_store: bool,
    /// Stores what is pending even though the data directory is an old copy.
    pub allow_restored: bool,
    /// Refuses an update to a table that has no `[tables.NAME]`, also where no table has a `key`.
    #[serde(skip)]
    pub strict_tables: bool,
    /// A file's `strict_tables`, where saying `false` differs from saying nothing.
    #[serde(rename = "strict_tables")]
    pub(crate) stated_strictness: Option<bool>,
    /// Logs show keys whole, though they may be secrets.
    pub log_keys: bool,
    /// Who answers limits, takes and `returning`.
    pub answers: Answers,
    /// Bytes of memory for the copies that local answers are given from.
    #[serde(deserialize_with = "size::bytes")]
    pub max_copies: u64,
    /// How long a record's updates gather.
    #[serde(with = "humantime_serde")]
    pub window: Duration,
    /// How far busy answers may widen a record's window.
    #[serde(with = "humantime_serde")]
    pub max_window: Duration,
    /// Sends a quiet record's first update at once, then at most one write a window.
    pub eager: bool,
    /// Bytes of memory for pending records and dead letters.
    #[serde(deserialize_with = "size::bytes")]
    pub max_memory: u64,
    /// Bytes that one record's gathering patch may take before its writers wait.
    #[serde(deserialize_with = "size::bytes")]
    pub max_record_memory: u64,
    /// Bytes at which a patch is flushed before its window ends.
    #[serde(deserialize_with = "size::bytes")]
    pub flush_size: u64,
    /// Bytes of disk for the journal.
    #[serde(deserialize_with = "size::bytes")]
    pub max_journal: u64,
    /// How long the journal keeps updates, as far as `max_journal` and the disk have room.
    #[serde(with = "humantime_serde")]
    pub history: Duration,
    /// Bytes of memory for dead letters. Near it, those who would make more are refused.
    #[serde(deserialize_with = "size::bytes")]
    pub max_dead_letters: u64,
    /// How long update ids and idle producers are remembered.
    #[serde(with = "humantime_serde")]
    pub id_horizon: Duration,
    /// How many update ids are remembered.
    pub max_ids: u32,
    /// Records in one call to the store.
    pub max_batch: u32,
    /// Calls under way to one node of the store.
    pub max_in_flight: u32,
    /// A cap on flushes sent per second.
    pub max_writes_per_second: Option<u32>,
    /// How long one call to the store may take before its flushes are in doubt.
    #[serde(with = "humantime_serde")]
    pub store_timeout: Duration,
    /// How long commands wait without progress.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// Connections in the pool to PostgreSQL or MySQL.
    pub pool_size: u32,
    /// Certificates for TLS to the store.
    pub sink_tls: Tls,
    /// Connections to Aerospike.
    pub aerospike: Aerospike,
    /// Redis's Sentinels and replicas.
    pub redis: Redis,
    /// Connections to Kafka.
    pub kafka: Kafka,
    /// Shared and cached reads.
    pub reads: Reads,
    /// Metrics, and hot and large records.
    pub monitor: Monitor,
    /// The service.
    pub service: Service,
    /// How to reach a running service.
    pub client: Client,
    /// Settings of single tables.
    pub tables: BTreeMap<String, Table>,
    /// How events become updates.
    pub rules: Vec<Rule>,
    /// Applies the updates that applications insert into the SQL table `coalescer_outbox`.
    pub outbox: bool,
    /// Counts and sums that follow the rows of SQL tables. They turn the outbox on.
    pub counters: Vec<Counter>,
    /// It is a command that ends soon, and so must not take the outbox from a service.
    #[serde(skip)]
    #[doc(hidden)]
    pub is_brief: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data: "coalescer-data".into(),
            sink: None,
            sink_password: None,
            change_store: false,
            allow_restored: false,
            strict_tables: false,
            stated_strictness: None,
            log_keys: false,
            answers: Answers::Store,
            max_copies: 32 << 20,
            window: Duration::from_millis(100),
            max_window: Duration::from_secs(5),
            eager: false,
            max_memory: 256 << 20,
            max_record_memory: 32 << 20,
            flush_size: 1 << 20,
            max_journal: 1 << 30,
            history: Duration::from_secs(3600),
            max_dead_letters: 32 << 20,
            id_horizon: Duration::from_secs(600),
            max_ids: 64_000_000,
            max_batch: 1000,
            max_in_flight: 8,
            max_writes_per_second: None,
            store_timeout: Duration::from_secs(30),
            timeout: Duration::from_secs(30),
            pool_size: 8,
            sink_tls: Tls::default(),
            aerospike: Aerospike::default(),
            redis: Redis::default(),
            kafka: Kafka::default(),
            reads: Reads::default(),
            monitor: Monitor::default(),
            service: Service::default(),
            client: Client::default(),
            tables: BTreeMap::new(),
            rules: Vec::new(),
            outbox: false,
            counters: Vec::new(),
            is_brief: false,
        }
    }
}

const LONGEST: Duration = Duration::from_secs(24 * 3600);

impl Config {
    /// Reads a TOML file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path).map_err(Error::config);
        text.and_then(|text| Self::from_toml(&text)).map_err(|e| e.context(path.display()))
    }

    /// Accepts tables that have no `[tables.NAME]`, as `strict_tables = false` in a file does.
    #[doc(hidden)]
    pub fn allow_any_table(&mut self) {
        (self.strict_tables, self.stated_strictness) = (false, Some(false));
    }

    /// Puts `sink_password` into the sink's URL, where each store looks for it.
    #[doc(hidden)]
    pub fn join_password(&mut self) {
        if let (Some(url), Some(password)) = (&mut self.sink, &self.sink_password) {
            *url = url.with_password(password);
        }
    }

    /// Whether a table needs a `[tables.NAME]`. Beside mapped tables, another name is likely a typo.
    #[doc(hidden)]
    pub fn is_strict(&self) -> bool {
        let has_mapped = || self.tables.values().any(|table| !table.key.is_empty());
        self.strict_tables || self.stated_strictness.unwrap_or_else(has_mapped)
    }

    #[doc(hidden)]
    pub fn has_outbox(&self) -> bool {
        self.outbox || !self.counters.is_empty()
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        counter::check(&self.counters, &self.tables)
            .map_err(|why| Error::config(why).context("counters"))?;
        let windows = self.tables.values().flat_map(|table| [table.window, table.max_window]);
        let longest =
            windows.flatten().chain([self.window, self.max_window, self.store_timeout]).max();
        let is_period = |time| (Duration::from_millis(10)..=LONGEST).contains(&time);
        let rules = [
            (longest <= Some(LONGEST), "window, max_window and store_timeout are at most a day"),
            (self.max_memory >= 4096, "max_memory is at least 4KiB"),
            (self.max_journal >= 16384, "max_journal is at least 16KiB"),
            (self.max_copies >= 4096, "max_copies is at least 4KiB"),
            (self.pool_size > 0, "pool_size is at least 1"),
            (is_period(self.monitor.period), "monitor.period is from 10ms to a day"),
            (is_period(self.reads.refresh), "reads.refresh is from 10ms to a day"),
            (
                self.monitor.large_bytes.min(self.monitor.large_members) > 0,
                "monitor.large_bytes and large_members are at least 1",
            ),
            (self.service.max_message >= 2 << 20, "service.max_message is at least 2MiB"),
            (self.service.max_connections >= 2, "service.max_connections is at least 2"),
            (self.service.max_streams >= limits::STREAMS, "service.max_streams is at least 8"),
            (is_period(self.service.idle_timeout), "service.idle_timeout is from 10ms to a day"),
            (self.max_ids > 0, "max_ids is at least 1"),
            (self.max_batch > 0, "max_batch is at least 1"),
            (self.max_in_flight > 0, "max_in_flight is at least 1"),
            (self.max_writes_per_second != Some(0), "max_writes_per_second is at least 1"),
            (!self.store_timeout.is_zero(), "store_timeout is more than 0"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(Error::config(rule)))
    }
}
