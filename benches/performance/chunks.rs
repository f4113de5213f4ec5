//! The delay that small keys suffer beside a large value.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use coalescer::{Ack, Coalescer, RecordId, Update, Value};
use coalescer_bench::Percentiles;

use crate::common::{
    ms,
    servers::{Redis, scratch},
};

const RUN: Duration = Duration::from_secs(6);
const BYTES: usize = 5_000_000;
/// Both sides move the same bytes: the value is written and read once in this time.
const PERIOD: Duration = Duration::from_millis(250);
const PROBE_EVERY: Duration = Duration::from_micros(500);

/// Another application's reads of a small key. Each is timed from when it was due, so a stall
/// counts for every read that it holds up.
fn probe(url: &str, is_over: &AtomicBool) -> Vec<Duration> {
    let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
    let (mut delays, mut due) = (Vec::new(), Instant::now());
    while !is_over.load(Relaxed) {
        due += PROBE_EVERY;
        if let Some(rest) = due.checked_duration_since(Instant::now()) {
            std::thread::sleep(rest);
            // Oversleeping is no delay of Redis.
            due = Instant::now();
        }
        redis::cmd("GET").arg("small").exec(&mut connection).unwrap();
        delays.push(due.elapsed());
    }
    delays
}

/// Writes and reads the value, and gives how long each took.
async fn churn(coalescer: &Coalescer, bytes: usize) -> [Vec<Duration>; 2] {
    let (id, mut value) = (RecordId::new("docs", "large"), vec![0; bytes]);
    fastrand::fill(&mut value);
    let (started, mut ticks) = (Instant::now(), tokio::time::interval(PERIOD));
    let (mut writes, mut reads) = (Vec::new(), Vec::new());
    while started.elapsed() < RUN {
        ticks.tick().await;
        value.rotate_left(1);
        let (update, began) = (Update::new(&id).set("body", &value[..]), Instant::now());
        coalescer.write(update).await.unwrap();
        writes.push(began.elapsed());
        let began = Instant::now();
        let record = coalescer.get(&id).await.unwrap().unwrap();
        reads.push(began.elapsed());
        assert!(matches!(record.get("body"), Some(Value::Bytes(read)) if *read == value));
    }
    [writes, reads]
}

async fn row(name: &str, bytes: usize, chunk_above: Option<u64>) {
    // The usual setting. With a sync for each write, the figures would be the disk's.
    let (redis, data) = (Redis::start(&["--appendfsync", "everysec"]), scratch());
    redis.run::<()>("SET small 1");
    let builder = Coalescer::builder(data.path()).sink_url(redis.url()).window(ms(1));
    let builder = builder.table("docs", |table| table.chunk_above = chunk_above);
    let coalescer = builder.open().await.unwrap().with_ack(Ack::Stored);
    let (url, is_over) = (redis.url(), std::sync::Arc::new(AtomicBool::new(false)));
    let stop = is_over.clone();
    let prober = std::thread::spawn(move || probe(&url, &stop));
    let [write, read] = churn(&coalescer, bytes).await.map(|times| Percentiles::of(times).p50);
    is_over.store(true, Relaxed);
    let delays = prober.join().unwrap();
    let most = delays.iter().max().unwrap().as_secs_f64() * 1e3;
    let Percentiles { p50, p99, .. } = Percentiles::of(delays);
    println!("| {name} | {p50:.2} | {p99:.2} | {most:.2} | {write:.0} | {read:.0} |");
}

pub async fn small_beside_large() {
    println!("Milliseconds, while the neighbour is written and read four times a second.\n");
    println!("| Neighbour | Small `GET`, p50 | p99 | max | Its write, p50 | Its `get`, p50 |");
    println!("|---|--:|--:|--:|--:|--:|");
    row("100 bytes", 100, None).await;
    row("5 MB, whole", BYTES, None).await;
    row("5 MB, in parts", BYTES, Some(128 << 10)).await;
}
