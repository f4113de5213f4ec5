//! Writers that each await their own call, with the total checked afterwards.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use coalescer::{Key, Update};
use coalescer_client::target::Target;
use tokio::task::JoinSet;

pub const RUN: Duration = Duration::from_secs(3);

/// Those of one call are those of no other.
pub fn keys(count: usize) -> Arc<[Key]> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let call = CALLS.fetch_add(1, Relaxed);
    (0..count).map(|n| format!("p{call:03}:{n}").into()).collect()
}

pub fn like(key: &Key) -> Update {
    Update::new(key).incr("likes", 1)
}

/// Runs each writer's calls for a while, and gives the updates that they count, in all and a second.
pub async fn race<F: Future<Output = usize> + Send + 'static>(
    writers: impl Iterator<Item = impl FnOnce(Instant) -> F>,
) -> (usize, f64) {
    let started = Instant::now();
    let count = JoinSet::from_iter(writers.map(|writer| writer(started + RUN)))
        .join_all()
        .await
        .into_iter()
        .sum();
    (count, count as f64 / started.elapsed().as_secs_f64())
}

pub async fn total(target: &Target, keys: &[Key]) -> usize {
    target.flush().await.unwrap();
    let mut sum = 0;
    for key in keys {
        sum += target
            .get(key.into())
            .await
            .unwrap()
            .and_then(|record| record.int("likes"))
            .unwrap_or(0);
    }
    sum as usize
}

/// Durable updates a second.
pub async fn rate(target: Target, records: usize, tasks: usize, batch: usize) -> f64 {
    let keys = keys(records);
    let before = total(&target, &keys).await;
    let writer = |task: usize| {
        let (target, keys) = (target.clone(), keys.clone());
        move |end| async move {
            let (mut sent, mut keys) = (0, keys.iter().cycle().skip(task * 16));
            while Instant::now() < end {
                let updates = std::iter::repeat_with(|| like(keys.next().unwrap())).take(batch);
                assert!(target.write_batch(updates).await.iter().all(Result::is_ok));
                sent += batch;
            }
            sent
        }
    };
    let (sent, rate) = race((0..tasks).map(writer)).await;
    assert_eq!(total(&target, &keys).await - before, sent);
    rate
}
