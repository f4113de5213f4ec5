//! The task that asks the scheduler for batches and hands them to the sink.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Instant};

use futures::FutureExt;
use tokio::task::JoinSet;

use super::{Shared, scheduler::Batch};
use crate::{
    buffer::{Micros, micros},
    model::{Flush, Outcome},
};

/// Runs until it is aborted, which also aborts the calls under way.
pub async fn drive(shared: Arc<Shared>) {
    let mut calls = JoinSet::new();
    loop {
        let (batch, alarm, now) = shared.with(|core, now| {
            let batch = core.scheduler.poll(&mut core.buffer, now);
            core.alarm = core.scheduler.next_poll(&core.buffer).unwrap_or(Micros::MAX);
            (batch, core.alarm, now)
        });
        // A seal makes room in its record, and a record that is forgotten frees memory.
        shared.changed.notify_waiters();
        if let Some(batch) = batch {
            calls.spawn(send(shared.clone(), batch));
        }
        if alarm <= now.steady {
            while calls.try_join_next().is_some() {}
            tokio::task::yield_now().await;
            continue;
        }
        let alarm = shared.clock.instant(alarm.min(now.steady + 3_600_000_000));
        tokio::select! {
            () = tokio::time::sleep_until(alarm.into()) => {}
            () = shared.wake_driver.notified() => {}
            Some(_) = calls.join_next() => {}
        }
    }
}

async fn send(shared: Arc<Shared>, batch: Batch) {
    let is_sealed = shared
        .progress
        .subscribe()
        .wait_for(|progress| progress.synced >= batch.position)
        .await
        .is_ok();
    if is_sealed {
        let started = Instant::now();
        let outcomes = write(&shared, &batch.flushes).await;
        let (latency, meters, now) = (started.elapsed(), &shared.meters, shared.clock.now());
        meters.store_call.record(latency);
        for (sending, outcome) in batch.sendings.iter().zip(&outcomes) {
            if matches!(outcome, Outcome::Applied | Outcome::Answered(_)) && sending.updates > 0 {
                meters.updates_per_flush.record(sending.updates);
                meters.lag.record(now.steady.saturating_sub(sending.since) as f64 / 1e6);
            }
        }
        let latency = micros(latency);
        shared.with(|core, now| {
            core.scheduler.settle(&mut core.buffer, &batch, outcomes, latency, now)
        });
        shared.changed.notify_waiters();
    }
}

/// One answer for each flush, whatever the sink does.
async fn write(shared: &Shared, flushes: &[Flush]) -> Vec<Outcome> {
    let call = AssertUnwindSafe(async { shared.sink.write(flushes).await }).catch_unwind();
    let why = match tokio::time::timeout(shared.store_timeout, call).await {
        Ok(Ok(outcomes)) if outcomes.len() == flushes.len() => return outcomes,
        Ok(Ok(_)) => "the sink did not give one answer for each flush",
        Ok(Err(_)) => "the sink panicked",
        Err(_) => "the store did not answer within store_timeout",
    };
    vec![Outcome::InDoubt(why.into()); flushes.len()]
}
