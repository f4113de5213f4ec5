//! The load, and the writers that apply it.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use coalescer_model::{Error, Result};
use serde::Serialize;
use tokio::task::JoinSet;

use crate::{Side, Through, direct::Writer};

/// Lag is sampled with one more update this often, which waits for the store.
const PROBE_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct Load {
    pub writers: u32,
    pub records: u32,
    /// The exponent of Zipf's law. 0 is uniform.
    pub skew: f64,
    pub duration: Duration,
    /// Updates in one call.
    pub batch: u32,
    /// Writes each record once, and times only the way from the buffer to the store.
    pub drain: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
}

impl Percentiles {
    /// In milliseconds.
    pub fn of(mut times: Vec<Duration>) -> Self {
        times.sort_unstable();
        let at = |percent: usize| {
            times.get(times.len() * percent / 100).map_or(0.0, |time| time.as_secs_f64() * 1e3)
        };
        Self { p50: at(50), p99: at(99) }
    }
}

/// Record numbers drawn ahead of time, so that drawing costs neither side anything.
pub fn draws(numbers: Range<u32>, skew: f64) -> Vec<u32> {
    let (mut rng, mut sum) = (fastrand::Rng::with_seed(1), 0.0);
    let cumulative = Vec::from_iter((1..=numbers.len()).map(|rank| {
        sum += (rank as f64).powf(-skew);
        sum
    }));
    let mut draw = || {
        let target = rng.f64() * sum;
        numbers.start + cumulative.partition_point(|&below| below < target) as u32
    };
    (0..(4 * numbers.len()).clamp(1 << 16, 1 << 24)).map(|_| draw()).collect()
}

impl Load {
    pub(super) fn validate(&self) -> Result<()> {
        let is_valid = (1..=4096).contains(&self.writers)
            && (1..=100_000_000).contains(&self.records)
            && (1..=10_000).contains(&self.batch)
            && (0.0..=10.0).contains(&self.skew)
            && self.duration.as_secs() <= 3600;
        let limits = "bench: expected 1 to 4096 writers, 1 to 100000000 records, 1 to 10000 in a batch, a skew from 0 to 10, and an hour at most";
        if is_valid { Ok(()) } else { Err(Error::config(limits)) }
    }

    /// Runs the writers to the end. The probes may still wait for the store then.
    pub(super) async fn drive(
        &self,
        numbers: Range<u32>,
        writers: Vec<Box<dyn Writer>>,
        probe: Option<Through>,
        stop: &Arc<AtomicBool>,
    ) -> (Side, JoinSet<Option<Duration>>) {
        let order: Arc<[u32]> =
            if self.drain { numbers.collect() } else { draws(numbers, self.skew).into() };
        let (next, started, mut tasks) =
            (Arc::new(AtomicUsize::new(0)), Instant::now(), JoinSet::new());
        for mut writer in writers {
            let (Self { batch, drain, duration, .. }, order, next, stop) =
                (self.clone(), order.clone(), next.clone(), stop.clone());
            tasks.spawn(async move {
                let (mut side, mut times) = (Side::default(), Vec::new());
                loop {
                    let (first, sent) = (next.fetch_add(batch as usize, Relaxed), Instant::now());
                    if stop.load(Relaxed)
                        || if drain { first >= order.len() } else { sent >= started + duration }
                    {
                        return (side, times);
                    }
                    let numbers = &order[first % order.len()..];
                    let numbers = &numbers[..numbers.len().min(batch as usize)];
                    let applied = writer.increment(numbers).await;
                    let applied = applied
                        .map_err(|error| side.first_error.get_or_insert_with(|| error.to_string()))
                        .unwrap_or(0);
                    side.applied += applied as u64;
                    side.errors += (numbers.len() - applied) as u64;
                    times.extend((applied > 0).then(|| sent.elapsed()));
                }
            });
        }
        let (mut probes, mut all) = (JoinSet::new(), std::pin::pin!(tasks.join_all()));
        let ends = loop {
            match (tokio::time::timeout(PROBE_PAUSE, &mut all).await, probe.clone()) {
                (Ok(ends), _) => break ends,
                (Err(_), None) => {}
                (Err(_), Some(probe)) => {
                    let (number, sent) = (order[probes.len() % order.len()], Instant::now());
                    probes.spawn(async move {
                        probe.write(&[number]).await.pop()?.ok().map(|_| sent.elapsed())
                    });
                }
            }
        };
        let (seconds, mut total, mut all_times) =
            (started.elapsed().as_secs_f64(), Side::default(), Vec::new());
        for (side, times) in ends {
            (total.applied, total.errors) =
                (total.applied + side.applied, total.errors + side.errors);
            total.first_error = total.first_error.or(side.first_error);
            all_times.extend(times);
        }
        (
            Side {
                updates_per_second: total.applied as f64 / seconds,
                ack_ms: Percentiles::of(all_times),
                ..total
            },
            probes,
        )
    }
}
