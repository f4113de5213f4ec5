//! The task that publishes metrics, writes the log, and forgets old ids.
//!
//! It looks at the state once a second and reports what has changed, so no outage can flood the log.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::Engine;
use crate::engine::Stats;

const TICK: Duration = Duration::from_secs(1);
/// A trouble that lasts, or comes and goes, is reported this often.
const REMINDER: Duration = Duration::from_secs(30);
const RECORDS_A_TICK: usize = 5;

#[derive(Default)]
struct Throttle(Option<Instant>);

impl Throttle {
    fn allows(&mut self) -> bool {
        let is_due = self.0.is_none_or(|last| last.elapsed() >= REMINDER);
        self.0 = if is_due { Some(Instant::now()) } else { self.0 };
        is_due
    }
}

/// Runs until it is aborted.
pub async fn run(engine: Arc<Engine>) {
    let (mut failures, mut rejections) = (Throttle::default(), Throttle::default());
    let (mut is_failing, mut letters_reported) = (false, 0);
    loop {
        while engine.with(|core, now| core.tick(now)) {
            tokio::task::yield_now().await;
        }
        let now = engine.host.clock.now().steady;
        engine.detection.advance(now);
        let (hot, cooled) = engine.detection.lock().turns(now);
        for hot in hot.iter().take(RECORDS_A_TICK) {
            let (rate, share) = (hot.rate.round(), (hot.share * 1000.0).round() / 1000.0);
            tracing::info!(table = ?hot.record.table, key = ?hot.record.key.to_string(), rate, share, "a record is hot");
        }
        for record in cooled.iter().take(RECORDS_A_TICK) {
            tracing::info!(table = ?record.table, key = ?record.key.to_string(), "a record has cooled");
        }
        engine.host.publish();
        let Stats { store_error, pending_records, oldest_age, dead_letters_made, .. } =
            engine.stats();
        match store_error {
            Some(error) if failures.allows() => {
                is_failing = true;
                tracing::warn!(
                    ?error,
                    pending_records,
                    ?oldest_age,
                    "the store fails; updates wait in the journal"
                );
            }
            None if std::mem::take(&mut is_failing) => {
                tracing::info!(pending_records, "the store is back")
            }
            _ => {}
        }
        if dead_letters_made > letters_reported && rejections.allows() {
            let count =
                dead_letters_made - std::mem::replace(&mut letters_reported, dead_letters_made);
            tracing::info!(count, "new dead letters; see `coalescer dead-letters list`");
        }
        tokio::time::sleep(TICK).await;
    }
}
