//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

use std::{
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

use coalescer::{Coalescer, Key, Update};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const RUN: Duration = Duration::from_secs(2);
pub const ROUNDS: usize = 3;

/// On the disk of the build directory, because the system's temporary one may be memory.
pub fn scratch() -> Outcome<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

pub fn keys(count: usize) -> Vec<Key> {
    (0..count).map(|n| format!("post:{n}").into()).collect()
}

pub fn like(key: &Key) -> Update {
    Update::new(key).incr("likes", 1)
}

pub fn directory_bytes(path: &Path) -> u64 {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}

/// What one `like` takes in the journal.
pub async fn bytes_per_update() -> Outcome<usize> {
    let data = scratch()?;
    let coalescer =
        Coalescer::builder(data.path()).window(Duration::from_secs(3600)).open().await?;
    coalescer.write_atomic([like(&"warm".into())]).await?;
    coalescer.write_batch(keys(1000).iter().map(like)).await;
    Ok(directory_bytes(&data.path().join("journal")) as usize / 1000)
}

/// A bare loop of append and `fdatasync`. Gives updates a second, and the time of each sync.
pub fn bare_log(update_bytes: usize, per_sync: usize) -> Outcome<(f64, Vec<Duration>)> {
    let data = scratch()?;
    let (mut file, group) =
        (std::fs::File::create(data.path().join("log"))?, vec![7; update_bytes * per_sync]);
    let (started, mut times) = (Instant::now(), Vec::new());
    while started.elapsed() < RUN {
        let sent = Instant::now();
        file.write_all(&group)?;
        file.sync_data()?;
        times.push(sent.elapsed());
    }
    Ok(((times.len() * per_sync) as f64 / started.elapsed().as_secs_f64(), times))
}

/// Runs `tasks` writers that each await batches of `batch`, and checks the stored total.
pub async fn embedded(records: usize, tasks: usize, batch: usize) -> Outcome<f64> {
    let (data, keys) = (scratch()?, std::sync::Arc::new(keys(records)));
    let coalescer = Coalescer::open(data.path()).await?;
    let (started, mut writers) = (Instant::now(), tokio::task::JoinSet::new());
    for task in 0..tasks {
        let (coalescer, keys) = (coalescer.clone(), keys.clone());
        writers.spawn(async move {
            let mut sent = 0;
            while started.elapsed() < RUN {
                let updates =
                    (sent..sent + batch).map(|n| like(&keys[(task * 16 + n) % keys.len()]));
                sent += coalescer.write_batch(updates).await.iter().flatten().count();
            }
            sent as i64
        });
    }
    let sent: i64 = writers.join_all().await.into_iter().sum();
    let rate = sent as f64 / started.elapsed().as_secs_f64();
    coalescer.flush().await?;
    let mut stored = 0;
    for key in keys.iter() {
        stored += coalescer.get(key).await?.and_then(|record| record.int("likes")).unwrap_or(0);
    }
    assert_eq!(stored, sent);
    Ok(rate)
}

/// Prints the round with the median ratio, and whether it meets the target.
pub fn report(name: &str, mut rounds: Vec<(f64, f64)>, peer: &str, target: f64) {
    rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (own, other) = rounds[rounds.len() / 2];
    let verdict = if own / other >= target { "met" } else { "MISSED" };
    println!(
        "{name}: {own:.0}/s against {other:.0}/s for {peer}: ratio {:.2}, target {target}: {verdict}",
        own / other
    );
}
