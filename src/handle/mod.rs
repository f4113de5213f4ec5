//! The public handle.

mod builder;
mod letters;
mod read;
pub mod repair;
mod write;

use std::{sync::Arc, time::Duration};

pub use builder::Builder;
use parking_lot::Mutex;
pub use read::Read;
#[cfg(feature = "client")]
pub(crate) use write::only;
pub use write::{Accepted, Ack};

use crate::{Error, ErrorKind, Result, Stats, flush::Shared, hotkeys::Top, layout::Layouts};

/// A running coalescer. Clones are cheap and share it.
///
/// Dropping the last clone stops it, and what is unstored stays in the journal for the next
/// start. [`shutdown`](Self::shutdown) stores it first.
#[derive(Clone)]
pub struct Coalescer {
    running: Arc<Running>,
    ack: Ack,
    max_wait: Option<Duration>,
}

struct Running {
    shared: Arc<Shared>,
    layouts: Layouts,
    tasks: Vec<tokio::task::JoinHandle<()>>,
    writer: Mutex<Option<std::thread::JoinHandle<()>>>,
}

impl Running {
    fn stop(&self) {
        self.tasks.iter().for_each(tokio::task::JoinHandle::abort);
        self.shared.with(|core, _| {
            core.buffer.closed = Some(Error::closed());
            core.buffer.tidy();
            core.is_stopping = true;
        });
        self.shared.changed.notify_waiters();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
        // Waits for a few syncs at most, so that the directory can be opened again at once.
        if let Some(writer) = self.writer.lock().take() {
            let _ = writer.join();
        }
    }
}

impl std::fmt::Debug for Coalescer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sink = self.shared().sink.name();
        f.debug_struct("Coalescer").field("sink", &sink).field("ack", &self.ack).finish()
    }
}

impl Coalescer {
    /// Starts to configure one that keeps its journal in the directory `data`.
    pub fn builder(data: impl Into<std::path::PathBuf>) -> Builder {
        Builder::from(crate::Config { data: data.into(), ..Default::default() })
    }

    /// Opens one with the default settings: SQLite in `data`, and a window of 100 ms.
    pub async fn open(data: impl Into<std::path::PathBuf>) -> Result<Self> {
        Self::builder(data).open().await
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.running.shared
    }

    /// Ends when everything accepted so far is stored or a dead letter. While the store is down,
    /// it waits.
    pub async fn flush(&self) -> Result<()> {
        let shared = self.shared();
        let barrier = shared.with(|core, _| core.buffer.hurry());
        let drained = async {
            loop {
                let changed = shared.changed.notified();
                let position = shared.with(|core, _| {
                    core.buffer.is_settled_before(barrier).then(|| core.buffer.tail.position())
                });
                match position {
                    Some(position) => return shared.durable(position).await,
                    None => changed.await,
                }
            }
        };
        tokio::select! {
            biased;
            outcome = drained => outcome,
            () = shared.stopped() => Err(Error::closed()),
        }
    }

    /// Refuses new writes, stores what is pending, and frees the data directory.
    ///
    /// If the deadline passes first, the error is `TimedOut`, and the rest stays in the journal
    /// for the next start.
    pub async fn shutdown(&self, deadline: Duration) -> Result<()> {
        let shared = self.shared();
        shared.with(|core, _| core.buffer.closed = Some(Error::closed()));
        shared.changed.notify_waiters();
        let drained = tokio::time::timeout(deadline, self.flush()).await;
        self.running.stop();
        shared.stopped().await;
        let Stats { pending_records, store_error, journal_error, .. } = shared.publish();
        if let Some(cause) = journal_error {
            let message =
                format_args!("updates that were not acknowledged as durable may be lost: {cause}");
            return Err(Error::new(ErrorKind::InDoubt, message));
        }
        if drained == Ok(Ok(())) || pending_records == 0 {
            return Ok(());
        }
        let cause =
            store_error.map(|error| format!("; the store says: {error}")).unwrap_or_default();
        let message = format_args!(
            "{pending_records} record(s) are not stored yet, and stay in the journal{cause}"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Totals since the start, and the present state.
    pub fn stats(&self) -> Stats {
        self.shared().stats()
    }

    /// The hottest and the largest records.
    pub fn top(&self) -> Top {
        self.shared().with(|core, now| core.buffer.top(now))
    }
}
