//! What pending records cost in memory and on disk. It reads resident memory from Linux's /proc.

mod support;

use std::time::{Duration, Instant};

use coalescer::{Coalescer, Key};
use support::{Outcome, directory_bytes, like, scratch};

fn resident_bytes() -> Outcome<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).ok_or("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

struct Cost {
    resident: f64,
    peak_journal: u64,
    nanos_per_update: f64,
}

/// Sends `updates` in random order over the keys, after one to each.
async fn send(
    coalescer: &Coalescer,
    journal: &std::path::Path,
    keys: &[Key],
    updates: usize,
) -> Outcome<Cost> {
    let (mut rng, started, mut peak_journal) = (fastrand::Rng::with_seed(1), Instant::now(), 0);
    for first in (0..updates).step_by(4000) {
        let key = |n: usize| keys.get(n).unwrap_or_else(|| &keys[rng.usize(..keys.len())]);
        let results = coalescer.write_batch((first..first + 4000).map(key).map(like)).await;
        results.into_iter().try_for_each(|result| result.map(drop))?;
        peak_journal = peak_journal.max(directory_bytes(journal));
    }
    let nanos_per_update = started.elapsed().as_nanos() as f64 / updates as f64;
    Ok(Cost { resident: resident_bytes()?, peak_journal, nanos_per_update })
}

async fn measure(records: usize) -> Outcome {
    let (data, keys) = (scratch()?, support::keys(records));
    let builder = Coalescer::builder(data.path()).window(Duration::from_secs(3600));
    let coalescer = builder.max_memory(1 << 30).max_journal(4 << 30).open().await?;
    let (journal, before) = (data.path().join("journal"), resident_bytes()?);
    for updates in [8_000_000, 80_000_000] {
        let cost = send(&coalescer, &journal, &keys, updates).await?;
        assert_eq!(coalescer.stats().pending_records, records as u64);
        println!(
            "{records} records, {updates} updates: {:.0} resident bytes a record, journal at most {:.1} MiB, {:.0} ns an update",
            (cost.resident - before) / records as f64,
            cost.peak_journal as f64 / f64::from(1 << 20),
            cost.nanos_per_update,
        );
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    // Each size runs in a process of its own, so that none inherits freed memory.
    if let Ok(records) = std::env::var("BENCH_RECORDS") {
        return measure(records.parse()?).await;
    }
    for records in ["100000", "1000000"] {
        let status = std::process::Command::new(std::env::current_exe()?)
            .env("BENCH_RECORDS", records)
            .status()?;
        assert!(status.success());
    }
    Ok(())
}
