//! Waiting for Kafka, and telling the diagnosis what it stops.

use std::time::Duration;

use coalescer_engine::Host;
use coalescer_model::{Error, Result};
use coalescer_support::blocking;
use tokio::time::{Instant, sleep};

use crate::needs_person;

const PAUSE: Duration = Duration::from_millis(100);

/// Tries again while Kafka is away, for up to `limit`.
pub async fn patiently<T: Send + 'static>(
    limit: Duration,
    attempt: impl Fn() -> Result<T> + Clone + Send + 'static,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match blocking(attempt.clone()).await {
            Err(error) if error.retry_after().is_none() => return Err(error),
            Err(error) if needs_person(&error) => return Err(Error::config(error)),
            Err(_) if started.elapsed() < limit => sleep(PAUSE).await,
            outcome => return outcome,
        }
    }
}

/// Tells the diagnosis the worst of what stops some work, or that nothing does.
pub fn report(host: &Host, condition: &'static str, causes: impl IntoIterator<Item = Error>) {
    let causes = causes.into_iter().map(|error| (error.to_string(), needs_person(&error)));
    host.note_stoppage(condition, causes.min_by_key(|(_, needs_person)| !needs_person));
}
