//! Metrics, through the `metrics` facade. `docs/monitoring.md` lists them.
//!
//! Counters and gauges are copied from the statistics, so they cost a write nothing.

use coalescer_core::{Stats, account::Holder};
use coalescer_model::config::Monitor;
use metrics::{Counter, Gauge, Histogram, Label};
use parking_lot::Mutex;

use crate::diagnosis::{Verdict, condition};

type Labelled = (&'static str, fn(&Stats) -> u64);

/// Each with its help, the name of its label, and its series.
#[rustfmt::skip]
const COUNTERS: [(&str, &str, &str, &[Labelled]); 10] = [
    ("coalescer_updates_total", "Updates, by what became of them.", "result",
        &[("accepted", |s| s.accepted), ("duplicate", |s| s.duplicates), ("refused", |s| s.refused)]),
    ("coalescer_flushes_total", "Flushes sent, by the store's answer.", "outcome",
        &[("applied", |s| s.store_writes), ("busy", |s| s.busy), ("unavailable", |s| s.unavailable),
          ("in_doubt", |s| s.in_doubt), ("rejected", |s| s.rejected)]),
    ("coalescer_backpressure_seconds_total", "Time that writers have waited for room.", "cap",
        &[("record", |s| s.record_wait.as_secs()), ("buffer", |s| s.buffer_wait.as_secs())]),
    ("coalescer_takes_total", "Updates with limits, takes included, by their answer.", "answer",
        &[("granted", |s| s.takes_granted), ("denied", |s| s.takes_denied)]),
    ("coalescer_missing_rows_total", "Updates that changed nothing, because their row does not exist.", "", &[("", |s| s.missing_rows)]),
    ("coalescer_dead_letters_made_total", "Dead letters made.", "", &[("", |s| s.dead_letters_made)]),
    ("coalescer_outside_changes_total", "Changes by other writers to fields that local answers judge.", "", &[("", |s| s.outside_changes)]),
    ("coalescer_outbox_applied_total", "Rows of the outbox that were applied.", "", &[("", |s| s.outbox_applied)]),
    ("coalescer_reads_total", "Reads of a record.", "", &[("", |s| s.reads)]),
    ("coalescer_store_reads_total", "Reads that went to the store.", "", &[("", |s| s.store_reads)]),
];

const HELD: &str = "coalescer_memory_held_bytes";
const DIAGNOSIS: &str = "coalescer_diagnosis";

type Reading = fn(&Stats) -> f64;

#[rustfmt::skip]
const GAUGES: [(&str, &str, Reading); 20] = [
    ("coalescer_oldest_unstored_age_seconds", "Age of the oldest unstored update.", |s| s.oldest_age.as_secs_f64()),
    ("coalescer_pending_records", "Records with something unstored.", |s| s.pending_records as f64),
    ("coalescer_memory_bytes", "Memory of pending records and dead letters.", |s| s.memory_bytes as f64),
    ("coalescer_memory_limit_bytes", "The cap on that memory.", |s| s.max_memory_bytes as f64),
    ("coalescer_journal_bytes", "The journal's size.", |s| s.journal_bytes as f64),
    ("coalescer_journal_limit_bytes", "The cap on the journal.", |s| s.max_journal_bytes as f64),
    ("coalescer_journal_failing", "1 while the journal cannot be written.", |s| s.journal_error.is_some().into()),
    ("coalescer_widened_records", "Records whose window busy answers have widened.", |s| s.widened_records as f64),
    ("coalescer_open_breakers", "Nodes of the store whose breaker is open.", |s| s.open_breakers as f64),
    ("coalescer_in_flight_batches", "Calls to the store under way.", |s| s.in_flight as f64),
    ("coalescer_in_flight_limit_batches", "Calls to the store allowed at once.", |s| s.in_flight_limit as f64),
    ("coalescer_dead_letters", "Dead letters held.", |s| s.dead_letters as f64),
    ("coalescer_id_horizon_seconds", "How long an update's id is remembered.", |s| s.id_horizon.as_secs_f64()),
    ("coalescer_hot_records", "Records past a threshold of traffic.", |s| s.hot_records as f64),
    ("coalescer_large_records", "Records past a threshold of size, up to 100.", |s| s.large_records as f64),
    ("coalescer_copy_bytes", "Memory of the copies for local answers.", |s| s.copy_bytes as f64),
    ("coalescer_outbox_rows", "Rows that wait in the outbox.", |s| s.outbox_rows as f64),
    ("coalescer_outbox_age_seconds", "Age of the outbox's oldest row.", |s| s.outbox_age.as_secs_f64()),
    ("coalescer_outbox_dead_letters", "Rows of the outbox that are dead letters.", |s| s.outbox_letters as f64),
    ("coalescer_cache_bytes", "Memory of the read cache.", |s| s.cache_bytes as f64),
];

/// What the counters have been told of one engine, so that they sum all and outlast each.
#[derive(Default)]
pub struct Published(Mutex<Vec<u64>>);

/// Bound to the recorder that was in place when the coalescer opened.
pub struct Meters {
    counters: Vec<(Counter, Labelled)>,
    gauges: Vec<(Gauge, Reading)>,
    conditions: Vec<(Gauge, &'static str)>,
    holders: Vec<(Gauge, &'static str)>,
    pub updates_per_flush: Histogram,
    pub lag: Histogram,
    /// For `Buffered`, `Durable` and `Stored`.
    pub acks: [Histogram; 3],
    pub sync: Histogram,
    pub store_call: Histogram,
}

impl Meters {
    pub fn new(monitor: &Monitor) -> Self {
        let labels = |name: &'static str, value: &'static str| {
            let own = monitor.name.iter().map(|own| Label::new("name", own.clone()));
            Vec::from_iter(own.chain((!name.is_empty()).then(|| Label::new(name, value))))
        };
        let mut counters = Vec::new();
        for (name, help, label, series) in COUNTERS {
            metrics::describe_counter!(name, help);
            counters.extend(
                series.iter().map(|&one| (metrics::counter!(name, labels(label, one.0)), one)),
            );
        }
        let gauges = GAUGES.map(|(name, help, reading)| {
            metrics::describe_gauge!(name, help);
            (metrics::gauge!(name, labels("", "")), reading)
        });
        metrics::describe_gauge!(DIAGNOSIS, "1 for each condition of the present diagnosis.");
        let conditions =
            condition::ALL.map(|it| (metrics::gauge!(DIAGNOSIS, labels("condition", it)), it));
        metrics::describe_gauge!(HELD, "All memory that is counted, by what holds it.");
        let holders = Holder::ALL.map(|(_, it)| (metrics::gauge!(HELD, labels("holder", it)), it));
        let histogram = |name: &'static str, help: &'static str, ack: &'static str| {
            metrics::describe_histogram!(name, help);
            metrics::histogram!(name, labels(if ack.is_empty() { "" } else { "ack" }, ack))
        };
        let ack = |level| {
            histogram("coalescer_ack_seconds", "From a call to its acknowledgement.", level)
        };
        Self {
            counters,
            gauges: gauges.into(),
            conditions: conditions.into(),
            holders: holders.into(),
            updates_per_flush: histogram(
                "coalescer_updates_per_flush",
                "Updates merged into a flush.",
                "",
            ),
            lag: histogram(
                "coalescer_lag_seconds",
                "From a flush's first update until it is stored.",
                "",
            ),
            acks: ["buffered", "durable", "stored"].map(ack),
            sync: histogram(
                "coalescer_journal_sync_seconds",
                "One write and sync of the journal.",
                "",
            ),
            store_call: histogram(
                "coalescer_store_call_seconds",
                "One batch's call to the store.",
                "",
            ),
        }
    }

    pub fn count(&self, stats: &Stats, published: &Published) {
        let mut published = published.0.lock();
        published.resize(self.counters.len(), 0);
        for ((counter, (_, total)), published) in self.counters.iter().zip(&mut *published) {
            let growth = total(stats).saturating_sub(*published);
            counter.increment(growth);
            *published += growth;
        }
    }

    pub fn show(&self, stats: &Stats, diagnosis: &[Verdict]) {
        for (gauge, condition) in &self.conditions {
            gauge.set(f64::from(diagnosis.iter().any(|it| it.condition == *condition)));
        }
        for (gauge, holder) in &self.holders {
            gauge.set(stats.memory_by_holder.get(*holder).map_or(0.0, |&bytes| bytes as f64));
        }
        self.gauges.iter().for_each(|(gauge, reading)| gauge.set(reading(stats)));
    }
}
