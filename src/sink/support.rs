//! Small things that several of the built-in sinks need.

use std::time::Duration;

use tokio::{sync::Mutex, time::Instant};

use super::{FENCE_HORIZON, Flush, Outcome};
use crate::{Error, ErrorKind, Result};

/// How long a silent writer's fence is kept: the horizon, and a day for clocks that differ.
pub const FENCE_KEPT_SECONDS: i64 = FENCE_HORIZON.as_secs() as i64 + 24 * 3600;

/// The writers whose fences a batch needs, in order.
pub fn writers(flushes: &[Flush]) -> Vec<u64> {
    let ids = flushes.iter().flat_map(|flush| [Some(flush.id()), flush.cancels()]).flatten();
    let mut writers: Vec<_> = ids.map(|id| id.writer).collect();
    writers.dedup();
    writers.sort_unstable();
    writers.dedup();
    writers
}

/// The same answer for every flush of a call that failed as a whole.
pub fn failed(error: &Error, flushes: &[Flush]) -> Vec<Outcome> {
    let outcome =
        if error.kind() == ErrorKind::InDoubt { Outcome::InDoubt } else { Outcome::Unavailable };
    vec![outcome(error.to_string()); flushes.len()]
}

/// Runs work that blocks on a thread made for that.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::new(ErrorKind::InDoubt, error))?
}

/// Lets callers share one [`relearn`](super::Sink::relearn), and spaces those out.
#[derive(Default)]
pub struct Relearning(Mutex<Option<(Instant, bool)>>);

impl Relearning {
    const PAUSE: Duration = Duration::from_millis(200);

    /// Says whether the latest attempt succeeded.
    pub async fn run<T>(&self, learn: impl Future<Output = Result<T>>) -> bool {
        let mut last = self.0.lock().await;
        if let Some((_, succeeded)) = last.filter(|(at, _)| at.elapsed() < Self::PAUSE) {
            return succeeded;
        }
        // An attempt that is dropped counts too.
        *last = Some((Instant::now(), false));
        let succeeded = learn.await.is_ok();
        *last = Some((Instant::now(), succeeded));
        succeeded
    }
}
