//! How much of the time the engine's one lock is held, and so how far more cores could go.

use std::time::{Duration, Instant};

use coalescer::Coalescer;

use crate::{
    common::servers::scratch,
    load::{self, RUN},
    mixed,
};

/// A holder that has lost its core still counts, so the share errs on the high side.
async fn measure(name: &str, load: impl AsyncFnOnce(Coalescer) -> f64) {
    let data = scratch();
    let coalescer = Coalescer::open(data.path()).await.unwrap();
    let watched = coalescer.clone();
    let watcher = std::thread::spawn(move || {
        while watched.stats().accepted == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (started, mut looks, mut held) = (Instant::now(), 0, 0);
        while started.elapsed() < RUN {
            std::thread::sleep(Duration::from_micros(fastrand::u64(200..800)));
            (looks, held) = (looks + 1, held + u32::from(watched.is_locked()));
        }
        f64::from(held) / f64::from(looks)
    });
    let rate = load(coalescer).await;
    let share = watcher.join().unwrap();
    println!(
        "| {name} | {:.2} M | {:.1}% | {:.0} | {:.1} M |",
        rate / 1e6,
        share * 100.0,
        share / rate * 1e9,
        rate / share / 1e6
    );
}

pub async fn share() {
    println!(
        "| Load, in batches of 100 | Updates a second | Lock held | ns an update | Ceiling, a second |\n|---|--:|--:|--:|--:|"
    );
    measure("One record", async |it| load::rate(it.into(), 1, 64, 100).await).await;
    measure("1,000 records", async |it| load::rate(it.into(), 1000, 64, 100).await).await;
    measure("Mixed", async |it| mixed::rate(it.into(), 64).await).await;
}
