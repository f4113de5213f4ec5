//! Counters, a `max`, a capped list and decimals on Zipf keys, which no one short way serves.

use std::{sync::Arc, time::Instant};

use coalescer::{Coalescer, Decimal, Update};
use coalescer_bench::draws;
use coalescer_client::target::Target;

use crate::{
    common::{
        servers::{Redis, scratch},
        service::Service,
    },
    load::race,
    report::{Table, median},
};

const RECORDS: u32 = 100_000;
const CALLERS: usize = 64;
const BATCH: usize = 100;

/// The places in the order of keys that a caller's next batch takes.
fn places(caller: usize, sent: usize) -> std::ops::Range<usize> {
    let first = caller * BATCH + sent * CALLERS;
    first..first + BATCH
}

/// The four kinds take turns.
fn update(key: u32, place: usize) -> Update {
    let update = Update::new(key);
    match place % 4 {
        0 => update.incr("likes", 1),
        1 => update.max("last_seen", place as i64),
        2 => update.append_capped("recent", [place as i64], 10),
        _ => update.incr("spend", Decimal::new(30, 2)),
    }
}

pub async fn rate(target: Target, callers: usize) -> f64 {
    let keys: Arc<[u32]> = draws(0..RECORDS, 1.0).into();
    let (hottest, counted) = (0, Arc::new(std::sync::atomic::AtomicI64::new(0)));
    let caller = |caller| {
        let (target, keys, counted) = (target.clone(), keys.clone(), counted.clone());
        move |end| async move {
            let (mut sent, key) = (0, |place: usize| keys[place % keys.len()]);
            while Instant::now() < end {
                let updates = places(caller, sent).map(|place| update(key(place), place));
                assert!(target.write_batch(updates).await.iter().all(Result::is_ok));
                let likes = places(caller, sent).step_by(4).filter(|&it| key(it) == hottest);
                counted.fetch_add(likes.count() as i64, std::sync::atomic::Ordering::Relaxed);
                sent += BATCH;
            }
            sent
        }
    };
    let (_, rate) = race((0..callers).map(caller)).await;
    target.flush().await.unwrap();
    let likes = target.get(hottest.into()).await.unwrap().unwrap().int("likes");
    assert_eq!(likes, Some(counted.load(std::sync::atomic::Ordering::Relaxed)));
    rate
}

/// The nearest commands. Redis has no decimals, so it adds floats.
async fn redis_rate() -> f64 {
    let (redis, keys) = (Redis::start(&[]), Arc::<[u32]>::from(draws(0..RECORDS, 1.0)));
    let (client, mut callers) = (redis::Client::open(redis.url()).unwrap(), Vec::new());
    let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    for caller in 0..CALLERS {
        let connection = client.get_multiplexed_async_connection_with_config(&patient);
        let (mut connection, keys) = (connection.await.unwrap(), keys.clone());
        callers.push(move |end| async move {
            let mut sent = 0;
            while Instant::now() < end {
                let mut pipeline = redis::pipe();
                for place in places(caller, sent) {
                    let key = keys[place % keys.len()];
                    let list = || format!("recent:{key}");
                    match place % 4 {
                        0 => pipeline.hincr(key, "likes", 1),
                        1 => pipeline.cmd("ZADD").arg(&["last_seen", "GT"]).arg(place).arg(key),
                        2 => pipeline.rpush(list(), place).ltrim(list(), -10, -1),
                        _ => pipeline.hincr(key, "spend", 0.3),
                    };
                }
                pipeline.exec_async(&mut connection).await.unwrap();
                sent += BATCH;
            }
            sent
        });
    }
    race(callers.into_iter()).await.1
}

pub async fn mixed() {
    let (mut table, peer) = (Table::new(), "Redis pipelined by 100");
    let embedded = async || {
        let data = scratch();
        rate(Coalescer::open(data.path()).await.unwrap().into(), CALLERS).await
    };
    let rates = median(async || (embedded().await, redis_rate().await)).await;
    table.row("Embedded, 64 tasks, batches of 100", peer, rates, None);
    let served = async || {
        let service = Service::start("");
        rate(service.client().into(), CALLERS).await
    };
    let rates = median(async || (served().await, redis_rate().await)).await;
    table.row("gRPC, 64 callers, batches of 100", peer, rates, None);
}
