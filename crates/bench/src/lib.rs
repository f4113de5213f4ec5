//! The engine of `coalescer bench`: one load straight at a store, then through the coalescer.
//!
//! It is public for the binary's sake, and not part of the library's API.
#![allow(missing_docs)]

pub mod direct;
mod load;
mod recorder;

use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use coalescer_client::target::Target;
use coalescer_engine::{Ack, Builder, Receipt};
use coalescer_model::{Config, Error, Result, Update, sink::async_trait};
use coalescer_support::clock::random;
use serde::Serialize;

use self::{
    direct::{Direct, FIELD, Writer},
    recorder::Recorder,
};
pub use load::{Load, Percentiles, draws};

#[derive(Debug, Default, Serialize)]
pub struct Side {
    /// Updates acknowledged.
    pub applied: u64,
    pub errors: u64,
    /// The sum of the counters, as read straight from the store afterwards.
    pub stored: i64,
    pub updates_per_second: f64,
    pub store_writes: u64,
    pub ack_ms: Percentiles,
    /// From a call until the store has it.
    pub lag_ms: Percentiles,
    pub first_error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub direct: Side,
    pub coalescer: Side,
}

impl Report {
    /// A direct write that failed may have been applied all the same.
    pub fn is_exact(&self) -> bool {
        let Self { direct, coalescer } = self;
        (direct.applied..=direct.applied + direct.errors).contains(&(direct.stored as u64))
            && (coalescer.stored as u64, coalescer.errors) == (coalescer.applied, 0)
    }
}

#[derive(Clone)]
struct Through {
    target: Target,
    direct: Arc<dyn Direct>,
}

impl Through {
    async fn write(&self, numbers: &[u32]) -> Vec<Result<Receipt>> {
        let updates = &mut numbers
            .iter()
            .copied()
            .map(|it| Update::new(self.direct.record(it)).incr(FIELD, 1));
        self.target.write_from(None, "bench", updates).await
    }

    async fn run(
        self,
        load: &Load,
        numbers: Range<u32>,
        config: &Config,
        stop: &Arc<AtomicBool>,
    ) -> Result<Side> {
        let before = self.target.stats().await?.store_writes;
        let writers = (0..load.writers).map(|_| Box::new(self.clone()) as _).collect();
        let probe = (!load.drain)
            .then(|| Self { target: self.target.with_ack(Ack::Stored), ..self.clone() });
        let (mut side, probes) = load.drive(numbers.clone(), writers, probe, stop).await;
        let started = Instant::now();
        self.target.drain(config.timeout, |_| ()).await?;
        if load.drain {
            side.updates_per_second = side.applied as f64 / started.elapsed().as_secs_f64();
        }
        let lags = Vec::from_iter(probes.join_all().await.into_iter().flatten());
        side.applied += lags.len() as u64;
        side.lag_ms = Percentiles::of(lags);
        side.store_writes = self.target.stats().await?.store_writes - before;
        side.stored = self.direct.total(numbers).await?;
        Ok(side)
    }
}

#[async_trait]
impl Writer for Through {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let results = self.write(numbers).await;
        match results.iter().flatten().count() {
            0 => results.into_iter().try_for_each(|result| result.map(drop)).map(|()| 0),
            applied => Ok(applied),
        }
    }
}

async fn both_sides(
    direct: &Arc<dyn Direct>,
    sink: Arc<Recorder>,
    config: &Config,
    load: &Load,
    stop: &Arc<AtomicBool>,
) -> Result<Report> {
    let mut writers = Vec::new();
    for _ in 0..load.writers {
        writers.push(direct.writer().await?);
    }
    let (mut side, _) = load.drive(0..load.records, writers, None, stop).await;
    (side.stored, side.store_writes, side.lag_ms) =
        (direct.total(0..load.records).await?, side.applied, side.ack_ms);
    let target = match Target::open(Builder::from(config.clone()).shared_sink(sink)).await? {
        Target::Embedded(coalescer) => coalescer.with_max_wait(config.timeout).into(),
        Target::Service(client) => client.with_max_wait(config.timeout).into(),
    };
    let through = Through { target, direct: direct.clone() };
    Ok(Report {
        direct: side,
        coalescer: through.run(load, load.records..2 * load.records, config, stop).await?,
    })
}

/// Setting `stop` ends the load early. What it wrote is removed all the same.
pub async fn run(mut config: Config, load: &Load, stop: &Arc<AtomicBool>) -> Result<Report> {
    load.validate()?;
    let (run, had_directory, parent) = (random()? >> 33, config.data.exists(), config.data.clone());
    config.data.push(format!("bench-{run:x}"));
    let url = config
        .sink
        .get_or_insert_with(|| format!("sqlite://{}/store.db", config.data.display()).into())
        .expose();
    if !config.client.servers.is_empty()
        && (load.drain || !url.starts_with("redis") && !url.starts_with("aerospike"))
    {
        return Err(Error::config(
            "bench: --server needs a service whose store is Redis or Aerospike; give that store's URL as --sink, and no --drain",
        ));
    }
    if load.drain {
        // Everything must be pending before the drain is timed.
        config.window = Duration::from_secs(3600);
        config.max_memory = config.max_memory.max(1000 * u64::from(load.records));
        config.max_journal = config.max_journal.max(4 * config.max_memory);
    }
    std::fs::create_dir_all(&config.data)
        .map_err(|error| Error::config(format_args!("{}: {error}", parent.display())))?;
    let report = async {
        let direct = direct::connect(&config, run)?;
        let sink = Arc::new(Recorder::new(direct.create(&mut config).await?));
        let report = both_sides(&direct, sink.clone(), &config, load, stop).await;
        let removed = direct.remove(0..2 * load.records, &sink.fences()).await;
        report.and_then(|report| removed.map(|()| report))
    };
    let report = report.await;
    let _ = std::fs::remove_dir_all(&config.data);
    if !had_directory {
        let _ = std::fs::remove_dir(parent);
    }
    report
}
