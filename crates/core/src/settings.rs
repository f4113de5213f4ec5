//! The configuration, resolved into the numbers that the core works with.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coalescer_model::{
    Millis,
    config::{Config, OnMissing, OnReject, Table},
};
use parking_lot::Mutex;

use crate::{
    Micros,
    account::Account,
    journal::{Properties, Store},
    schedule::Rate,
    time::micros,
};

/// With longer pauses, an instance that holds a row most of the time keeps the others from it.
const LONGEST_HURRIED_PAUSE: Micros = 16_000;

#[derive(Clone, Copy)]
pub struct Rules {
    pub window: Micros,
    pub max_window: Micros,
    pub eager: bool,
    pub on_reject: OnReject,
    pub on_missing: OnMissing,
    /// The parts of large values are named by their place in a flush, which must not change then.
    pub has_chunks: bool,
}

impl Rules {
    fn new(config: &Config, table: &Table) -> Self {
        let window = micros(table.window.unwrap_or(config.window));
        Self {
            window,
            max_window: micros(table.max_window.unwrap_or(config.max_window)).max(window),
            eager: table.eager.unwrap_or(config.eager),
            on_reject: table.on_reject.unwrap_or(OnReject::Field),
            on_missing: table.on_missing,
            has_chunks: table.chunk_above.is_some(),
        }
    }

    /// The rules for a patch whose callers wait for answers: no window, and short pauses.
    pub fn hurried_if(self, asks: bool) -> Self {
        let max_window = self.max_window.min(LONGEST_HURRIED_PAUSE);
        if asks { Self { window: 0, max_window, ..self } } else { self }
    }

    /// The window after it has doubled `steps` times.
    pub fn widened(&self, steps: u8) -> Micros {
        if steps == 0 {
            return self.window;
        }
        (self.window.max(1000) << steps).min(self.max_window)
    }
}

#[derive(Clone)]
pub struct Settings {
    pub store: Store,
    pub log: Properties,
    pub max_memory: u64,
    pub max_record: u64,
    pub flush_size: u64,
    pub max_journal: u64,
    pub history: Millis,
    pub max_staged: u64,
    pub max_letters: u64,
    pub refresh: Micros,
    pub max_ids: usize,
    pub max_ids_in_memory: usize,
    pub max_producer_bytes: u64,
    pub id_horizon_seconds: u32,
    pub max_batch: u32,
    pub max_in_flight: u32,
    /// Engines that share caps share these two.
    pub account: Arc<Account>,
    pub rate: Option<Arc<Mutex<Rate>>>,
    default: Rules,
    tables: HashMap<String, Rules, foldhash::fast::RandomState>,
}

impl Settings {
    /// From this weight on, a merge takes the long way, which ends the window of a large patch.
    #[inline]
    pub fn large_patch(&self) -> u64 {
        self.flush_size / 2
    }

    pub fn new(config: &Config, store: String) -> Self {
        let tables = || config.tables.iter().map(|(name, table)| (name.clone(), table));
        let mappings =
            tables().filter_map(|(name, table)| Some((name, table.mapping()?))).collect();
        // What is pending must fit the journal twice over while a checkpoint is written, with
        // room left for new entries and for the seals that drain it.
        let max_memory = config.max_memory.min(config.max_journal / 4);
        let max_record = config.max_record_memory.min(max_memory / 4).min(1 << 30);
        // Finding those on disk then takes under half of the memory. A checkpoint carries the
        // others, in a twentieth of the journal.
        let max_ids = u64::from(config.max_ids).min(max_memory / 4);
        let max_letters = config.max_dead_letters.min(max_memory / 4);
        Self {
            store: Store { name: store, mappings },
            log: Properties::default(),
            max_memory,
            max_record,
            flush_size: config.flush_size.min(max_record / 2),
            max_journal: config.max_journal,
            history: config.history.as_millis().try_into().unwrap_or(Millis::MAX),
            max_staged: (max_memory / 16).clamp(4096, 8 << 20),
            max_letters,
            refresh: micros(config.reads.refresh),
            max_ids: max_ids as usize,
            max_ids_in_memory: max_ids.min(config.max_journal / 480).min(max_memory / 128) as usize,
            max_producer_bytes: (config.max_journal / 80).min(max_memory / 16).min(64 << 20),
            id_horizon_seconds: config.id_horizon.as_secs().try_into().unwrap_or(u32::MAX),
            max_batch: config.max_batch,
            max_in_flight: config.max_in_flight,
            account: Account::new(max_memory, max_letters, config).into(),
            rate: config.max_writes_per_second.map(|rate| Arc::new(Mutex::new(Rate::new(rate)))),
            default: Rules::new(config, &Table::default()),
            tables: tables().map(|(name, table)| (name, Rules::new(config, table))).collect(),
        }
    }

    /// Where one instance may come to have all shards, each gets a part of what has no other bound.
    pub(crate) fn for_log(self, log: Properties) -> Self {
        let part = |all: u64, least: u64| (all / u64::from(log.shards)).max(least.min(all));
        Self {
            max_staged: part(self.max_staged, 64 << 10),
            max_letters: part(self.max_letters, 32 << 10),
            log,
            ..self
        }
    }

    /// With the tables and the windows of `config`, and all else as it is.
    pub fn reloaded(&self, config: &Config) -> Self {
        let Self { store, default, tables, .. } = Self::new(config, self.store.name.clone());
        Self { store, default, tables, ..self.clone() }
    }

    pub(crate) fn has_windows_of(&self, other: &Self) -> bool {
        let is_alike = |table: &String| self.rules(table).window == other.rules(table).window;
        self.default.window == other.default.window
            && self.tables.keys().chain(other.tables.keys()).all(is_alike)
    }

    pub fn longest_window(&self) -> Duration {
        Duration::from_micros(
            self.tables.values().fold(self.default.window, |most, rules| most.max(rules.window)),
        )
    }

    #[inline]
    pub fn rules(&self, table: &str) -> Rules {
        *self.tables.get(table).unwrap_or(&self.default)
    }
}
