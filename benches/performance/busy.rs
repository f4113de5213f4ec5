//! What a record that others keep busy does to its neighbours, on Aerospike.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use aerospike::{Bin, Client, ClientPolicy, WritePolicy};
use coalescer::{Ack, Coalescer, Update};
use coalescer_bench::Percentiles;
use tokio::task::JoinSet;

use crate::{
    common::{incr, ms, servers::scratch},
    report::verdict,
};

const RUN: Duration = Duration::from_secs(15);
const WINDOW: Duration = Duration::from_millis(100);

/// Gives the neighbours' 99th-percentile lag, and the busy answers met.
async fn run(url: &str, is_busy: bool, max_window: Duration) -> (f64, u64) {
    let (hosts, namespace) = url.trim_start_matches("aerospike://").split_once('/').unwrap();
    let (data, hot) = (scratch(), format!("hot{}", fastrand::u64(..)));
    let policy =
        ClientPolicy { max_error_rate: 0, max_conns_per_node: 512, ..ClientPolicy::default() };
    let (client, mut outsiders) =
        (Arc::new(Client::new(&policy, &hosts).await.unwrap()), JoinSet::new());
    for _ in 0..if is_busy { 128 } else { 0 } {
        let (client, key) =
            (client.clone(), aerospike::Key::new(namespace, "records", (&*hot).into()).unwrap());
        let mut policy = WritePolicy::default();
        policy.base_policy.max_retries = 0;
        outsiders.spawn(async move {
            loop {
                let _refused_as_busy =
                    client.add(&policy, &key, &[Bin::new("others", 1.into())]).await;
            }
        });
    }
    let builder = Coalescer::builder(data.path())
        .sink_url(url)
        .window(WINDOW)
        .with(|config| config.max_window = max_window);
    let coalescer = builder.open().await.unwrap();
    let (started, mut lags, mut ticks) =
        (Instant::now(), JoinSet::new(), tokio::time::interval(ms(1)));
    while started.elapsed() < RUN {
        ticks.tick().await;
        let (stored, neighbour) =
            (coalescer.with_ack(Ack::Stored), format!("{hot}:{}", lags.len() % 1000));
        coalescer.with_ack(Ack::Buffered).write(incr(&hot, 1)).await.unwrap();
        lags.spawn(async move {
            let sent = Instant::now();
            stored.write(incr(neighbour, 1)).await.map(|_| sent.elapsed()).unwrap()
        });
    }
    let (lags, busy) = (lags.join_all().await, coalescer.stats().busy);
    outsiders.shutdown().await;
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.get(&hot).await.unwrap().unwrap().int("n"), Some(lags.len() as i64));
    let keys = (0..1000).map(|n| format!("{hot}:{n}")).chain([hot.clone()]);
    coalescer
        .with_ack(Ack::Stored)
        .write_atomic(keys.map(|key| Update::new(key).delete()))
        .await
        .unwrap();
    client.close().await.unwrap();
    (Percentiles::of(lags).p99, busy)
}

pub async fn neighbours() {
    let Ok(url) = std::env::var("COALESCER_TEST_AEROSPIKE") else {
        return println!("Left out: COALESCER_TEST_AEROSPIKE names no cluster.");
    };
    let ((quiet, _), (lag, adaptive)) =
        (run(&url, false, ms(5000)).await, run(&url, true, ms(5000)).await);
    let (_, fixed) = run(&url, true, WINDOW).await;
    println!(
        "The neighbours' 99th-percentile lag is {lag:.0} ms, against {quiet:.0} ms when quiet. Target 2 times, {}.",
        verdict(lag <= 2.0 * quiet)
    );
    println!(
        "The adaptive window met {adaptive} busy answers, and a fixed one {fixed}. Target fewer, {}.",
        verdict(adaptive < fixed)
    );
}
