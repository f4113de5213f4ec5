//! Memory, disk, idle time and recovery. It reads Linux's /proc.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use coalescer::{Builder, Coalescer, Key, Update};

use crate::{
    common::{HOUR, ms, servers::scratch, service::Service},
    load::{keys, like},
    report::{Table, median, verdict},
};

/// Makes this program measure one size, so that none inherits freed memory.
pub const CHILD: &str = "pending-records";
const MIB: f64 = (1 << 20) as f64;

fn memory_of(process: u32, measure: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(measure)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
}

fn never_flushing(data: &tempfile::TempDir) -> Builder {
    Coalescer::builder(data.path()).window(HOUR).max_memory(1 << 30).max_journal(4 << 30)
}

/// Sends one update to each key, and the rest in random order. Gives their rate, and the journal's peak.
async fn send(coalescer: &Coalescer, keys: &[Key], updates: usize) -> (f64, u64) {
    let (mut rng, mut spent, mut peak) = (fastrand::Rng::with_seed(1), Duration::ZERO, 0);
    for first in (0..updates).step_by(4000) {
        // Outside the time, because picking a key from a million is a cache miss of the caller's own.
        let batch = Vec::from_iter(
            (first..first + 4000)
                .map(|n| like(keys.get(n).unwrap_or_else(|| &keys[rng.usize(..keys.len())]))),
        );
        let sent = Instant::now();
        assert!(coalescer.write_batch(batch).await.iter().all(Result::is_ok));
        spent += sent.elapsed();
        peak = peak.max(coalescer.stats().journal_bytes);
    }
    (updates as f64 / spent.as_secs_f64(), peak)
}

pub async fn pending_records(records: usize) {
    let (data, keys, own) = (scratch(), keys(records), std::process::id());
    let coalescer = never_flushing(&data).open().await.unwrap();
    let before = memory_of(own, "RssAnon:");
    for millions in [5, 20] {
        let (rate, journal) = send(&coalescer, &keys, millions * 1_000_000).await;
        assert_eq!(coalescer.stats().pending_records, records as u64);
        let each = (memory_of(own, "RssAnon:") - before) / records as f64;
        println!(
            "| {records} | {millions} M | {each:.0} | {:.0} | {:.0} |",
            journal as f64 / MIB,
            1e9 / rate
        );
    }
}

pub async fn memory() {
    println!(
        "| Pending records | Updates | Resident bytes a record | Journal's peak, MiB | ns an update |\n|--:|--:|--:|--:|--:|"
    );
    let [few, many] = ["100000", "1000000"].map(|records| {
        let output =
            Command::new(std::env::current_exe().unwrap()).args([CHILD, records]).output().unwrap();
        let rows = String::from_utf8(output.stdout).unwrap();
        print!("{rows}");
        Vec::from_iter(
            rows.lines()
                .nth(1)
                .unwrap()
                .split('|')
                .filter_map(|cell| cell.trim().parse::<f64>().ok()),
        )
    });
    let (cost, bytes) = (many[3] / few[3], many[1]);
    println!(
        "\nThe cost of an update grows {cost:.2} times. Target 1.5, {}. Target 160 bytes, {}.",
        verdict(cost <= 1.5),
        verdict(bytes <= 160.0)
    );
}

pub async fn recovery() {
    let keys = keys(1_000_000);
    let round = async || {
        let data = scratch();
        let (ingested, _) =
            send(&never_flushing(&data).open().await.unwrap(), &keys, keys.len()).await;
        let started = Instant::now();
        let coalescer = never_flushing(&data).open().await.unwrap();
        let recovered = keys.len() as f64 / started.elapsed().as_secs_f64();
        assert_eq!(coalescer.stats().pending_records, keys.len() as u64);
        (recovered, ingested)
    };
    Table::new().row(
        "Recovery of a million records",
        "their ingestion",
        median(round).await,
        Some(1.0),
    );
}

pub async fn idle() {
    let service = Service::start("");
    let threads = format!("/proc/{}/task", service.process.as_ref().unwrap().0.id());
    let nanoseconds = || -> f64 {
        let times = std::fs::read_dir(&threads)
            .unwrap()
            .flat_map(|it| std::fs::read_to_string(it.unwrap().path().join("schedstat")));
        times.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    service.client().write_atomic(keys(1000).iter().map(like)).await.unwrap();
    // Until the threads that served the write have ended, and taken their time with them.
    tokio::time::sleep(ms(12_000)).await;
    let before = nanoseconds();
    tokio::time::sleep(ms(10_000)).await;
    let percent = (nanoseconds() - before) / 1e8;
    println!(
        "An idle service takes {percent:.3}% of a core. Target 1%, {}.",
        verdict(percent < 1.0)
    );
}

pub async fn overload() {
    let seconds = std::env::var("COALESCER_OVERLOAD_SECONDS").map_or(600, |it| it.parse().unwrap());
    // A store that never answers.
    let store = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let service = Service::start(&format!(
        "sink = 'redis://{}'\nmax_memory = '256MiB'",
        store.local_addr().unwrap()
    ));
    let (client, started) = (service.client().with_max_wait(ms(100)), Instant::now());
    let update =
        |n: usize| match Update::new(format!("k{}", fastrand::u32(..10_000_000))).incr("n", 1) {
            update if n.is_multiple_of(10) => update
                .append("log", ["x".repeat(fastrand::usize(..500))])
                .add("fans", [fastrand::i64(..)]),
            update => update,
        };
    let writer = async |_| {
        while started.elapsed().as_secs() < seconds {
            client.write_batch((0..500).map(update)).await;
        }
    };
    futures::future::join_all((0..16).map(writer)).await;
    let (stats, peak) = (
        client.stats().await.unwrap(),
        memory_of(service.process.as_ref().unwrap().0.id(), "VmHWM:") / MIB,
    );
    assert!(stats.refused > 0 && stats.store_writes == 0);
    println!(
        "After {seconds} s, {} records are pending, and resident memory has peaked at {peak:.0} MiB. Target 352, {}.",
        stats.pending_records,
        verdict(peak <= 1.25 * 256.0 + 32.0)
    );
}
