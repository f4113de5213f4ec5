//! `coalescer bench`.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use coalescer_bench::{Load, Report, Side};
use coalescer_model::{Config, Result};

use crate::{
    args::Bench,
    output::{Success, note, print},
    target,
};

fn print_table(Report { direct, coalescer }: &Report, is_drain: bool) -> Result<()> {
    let row = |name: &str, cell: fn(&Side) -> String| {
        print(format_args!("{name:28}{:>14}{:>14}", cell(direct), cell(coalescer)))
    };
    print(format_args!("{:28}{:>14}{:>14}", "", "direct", "coalescer"))?;
    row("updates a second", |side| format!("{:.0}", side.updates_per_second))?;
    row("updates applied", |side| side.applied.to_string())?;
    row("total in the store", |side| side.stored.to_string())?;
    row("errors", |side| side.errors.to_string())?;
    row("store writes", |side| side.store_writes.to_string())?;
    if !is_drain {
        row("acknowledgement, median ms", |side| format!("{:.2}", side.ack_ms.p50))?;
        row("acknowledgement, 99% ms", |side| format!("{:.2}", side.ack_ms.p99))?;
        row("lag, median ms", |side| format!("{:.2}", side.lag_ms.p50))?;
        row("lag, 99% ms", |side| format!("{:.2}", side.lag_ms.p99))?;
    }
    let ratio = coalescer.updates_per_second / direct.updates_per_second;
    print("")?;
    print(format_args!("through coalescer: {ratio:.2} times the direct rate")).map(drop)
}

pub async fn run(config: Config, flags: Bench) -> Result<Success> {
    let Bench { writers, records, skew, duration, batch, drain, json } = flags;
    let load = Load {
        writers: writers.unwrap_or(if drain { 4 } else { 64 }),
        records: records.unwrap_or(if drain { 1_000_000 } else { 1 }),
        batch: batch.unwrap_or(if drain { config.max_batch } else { 1 }),
        skew,
        duration,
        drain,
    };
    let (stop, signal) = (Arc::<AtomicBool>::default(), target::stop_signal());
    let flag = stop.clone();
    tokio::spawn(async move {
        signal.await;
        note("coalescer: stopping, and removing the benchmark's records");
        flag.store(true, Ordering::Relaxed);
    });
    let report = coalescer_bench::run(config, &load, &stop).await?;
    if stop.load(Ordering::Relaxed) {
        return Ok(false);
    }
    if json {
        print(serde_json::to_string(&report).unwrap_or_default())?;
    } else {
        print_table(&report, drain)?;
    }
    for (name, side) in [("direct", &report.direct), ("coalescer", &report.coalescer)] {
        side.first_error
            .iter()
            .for_each(|error| note(format_args!("first error, {name}: {error}")));
    }
    if !report.is_exact() {
        note("coalescer: the totals do not match, or writes through coalescer failed");
    }
    Ok(report.is_exact())
}
