//! Work that blocks, and work that must not depend on one caller.

use std::time::Duration;

use coalescer_model::{Error, ErrorKind, Result};
use tokio::{runtime::Handle, sync::Mutex, task::JoinSet, time::Instant};

use crate::fetch::Rooms;

/// Runs work that blocks on a thread made for that.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::new(ErrorKind::InDoubt, error))?
}

/// For work that blocks and leaves much memory for others to free. An allocator keeps that memory
/// for the thread that took it, so this one ends with the work.
pub async fn blocking_apart<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking(|| {
        let thread = std::thread::Builder::new().spawn(work).map_err(Error::unavailable)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
    .await
}

/// For a caller's work in the store, which ends when that caller is dropped. One that is merely not
/// polled, as in a buffered stream or a stopped event loop, would else keep its connection from all others.
pub async fn in_task<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let mut task = JoinSet::new();
    task.spawn_on(Rooms::current().around(work), runtime);
    match task.join_next().await {
        Some(Ok(result)) => result,
        Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        _ => Err(Error::closed()),
    }
}

/// Lets callers share one [`relearn`](coalescer_model::sink::Sink::relearn), and spaces those out.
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
