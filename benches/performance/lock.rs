//! How much of an update's time no second core can share, and so how far more cores could go.

use std::time::{Duration, Instant};

use coalescer::{Coalescer, Config};

use crate::{
    common::{HOUR, servers::scratch},
    load::{self, RUN},
    mixed,
    report::median,
};

/// The share of the time in which the engine's lock is held, plus that of the busiest partition.
/// A holder that has lost its core, or that waits for one who has, still counts.
fn watch(coalescer: &Coalescer) -> f64 {
    while coalescer.stats().accepted == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let (started, mut looks, mut held) = (Instant::now(), 0, vec![0; coalescer.locks().len()]);
    while started.elapsed() < RUN {
        std::thread::sleep(Duration::from_micros(fastrand::u64(200..800)));
        held.iter_mut().zip(coalescer.locks()).for_each(|(sum, it)| *sum += u32::from(it));
        looks += 1;
    }
    f64::from(held[0] + held[1..].iter().max().unwrap()) / f64::from(looks)
}

/// Gives the serial share and the rate. Without a number of records, the load is the mixed one.
fn measure(records: Option<usize>, window: Duration, workers: usize) -> (f64, f64) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(workers).enable_all().build().unwrap().block_on(async {
        let data = scratch();
        let coalescer = Coalescer::builder(data.path()).window(window).open().await.unwrap();
        let watched = coalescer.clone();
        let watcher = std::thread::spawn(move || watch(&watched));
        let rate = match records {
            Some(records) => load::rate(coalescer.into(), records, 64, 100).await,
            None => mixed::rate(coalescer.into(), 64).await,
        };
        (watcher.join().unwrap(), rate)
    })
}

pub async fn share() {
    println!(
        "| Load, in batches of 100 | Workers | Updates a second | Serial | ns an update | Ceiling, a second |\n|---|--:|--:|--:|--:|--:|"
    );
    let (window, cores) = (Config::default().window, std::thread::available_parallelism().unwrap());
    for (name, records, window) in [
        ("One record", Some(1), window),
        ("1,000 records", Some(1000), window),
        ("Mixed", None, window),
        ("Mixed, with nothing flushed", None, HOUR),
    ] {
        for workers in [1, cores.get()] {
            let round = async || {
                tokio::task::spawn_blocking(move || measure(records, window, workers))
                    .await
                    .unwrap()
            };
            let (share, rate) = median(round).await;
            println!(
                "| {name} | {workers} | {:.2} M | {:.1}% | {:.0} | {:.1} M |",
                rate / 1e6,
                share * 100.0,
                share / rate * 1e9,
                rate / share / 1e6
            );
        }
    }
}
