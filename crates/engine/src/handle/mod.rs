//! The public handle.

mod api;
mod batch;
mod builder;
mod bypass;
mod early;
mod feed;
mod hold;
mod intake;
mod letters;
mod mend;
mod outbox;
mod read;
mod reload;
pub mod repair;
mod request;
mod routing;
mod write;

use std::{sync::Arc, time::Duration};

use arc_swap::{ArcSwap, Guard};
use coalescer_core::Stats;
use coalescer_model::{Config, Error, ErrorKind, Result};

use crate::{
    hotkeys::Top,
    runtime::{Engine, Host, Running},
};
pub use api::Api;
pub use batch::gave_up;
pub use builder::Builder;
pub use early::Unsynced;
pub use feed::Feed;
pub use hold::Hold;
pub use intake::Intake;
pub use mend::Mend;
pub use outbox::{Difference, FIRST_OUTBOX_LETTER, Outbox, Recounted};
pub use read::{count_distinct, find};
pub use request::{Read, Request, Respond, Response, ask};
pub use routing::Routing;
pub use write::only;
pub use write::{Accepted, Ack};
pub use write::{Admitted, Checked};

/// How long a stop waits for the next flush to be settled.
const STALL: Duration = Duration::from_secs(1);

/// A running coalescer. Clones are cheap and share it.
///
/// Dropping the last clone stops it, and what is unstored stays in the journal for the next
/// start. [`shutdown`](Self::shutdown) stores it first.
#[derive(Clone)]
pub struct Coalescer {
    inner: Arc<Inner>,
    ack: Ack,
    /// A handle for tests acknowledges nothing sooner, whatever the code under test asks for.
    least_ack: Ack,
    max_wait: Duration,
}

struct Inner {
    running: Running,
    /// A shard has a copy of its host's, which refuses other shards' records.
    own_intake: Option<ArcSwap<Intake>>,
    /// The task that drains the outbox, where it is this one's to answer for that.
    draining: Option<parking_lot::Mutex<tokio::task::JoinSet<()>>>,
}

impl std::fmt::Debug for Coalescer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sink = self.host().sink().name();
        f.debug_struct("Coalescer").field("sink", &sink).field("ack", &self.ack).finish()
    }
}

impl Coalescer {
    /// Starts to configure one that keeps its journal in the directory `data`.
    pub fn builder(data: impl Into<std::path::PathBuf>) -> Builder {
        Builder::from(Config::default()).with(|config| config.data = data.into())
    }

    /// Opens one with the default settings: SQLite in `data`, and a window of 100 ms.
    pub async fn open(data: impl Into<std::path::PathBuf>) -> Result<Self> {
        Self::builder(data).open().await
    }

    /// Opens one for tests, with the default settings. See [`Builder::open_in_memory`].
    #[cfg(feature = "sqlite")]
    pub async fn in_memory() -> Result<Self> {
        Builder::from(Config::default()).open_in_memory().await
    }

    #[inline]
    fn engine(&self) -> &Arc<Engine> {
        &self.inner.running.engine
    }

    /// Ends when everything accepted so far is stored or a dead letter. While the store is down,
    /// it waits. It fails where the dead letters have no room for what the store has rejected.
    ///
    /// With an outbox, that includes the rows that were committed before.
    pub async fn flush(&self) -> Result<()> {
        ask(self, Request::Flush).await
    }

    /// Refuses new writes, stores what is pending, and frees the data directory.
    ///
    /// If the deadline passes first, the error is `TimedOut`, and the rest stays in the journal
    /// for the next start.
    pub async fn shutdown(&self, deadline: Duration) -> Result<()> {
        self.shut_down(deadline, false).await
    }

    async fn shut_down(&self, deadline: Duration, needs_progress: bool) -> Result<()> {
        let engine = self.engine();
        engine.with(|core, _| core.close(Error::closed()));
        let flush = async {
            tokio::select! {
                flushed = engine.flush() => flushed.is_ok(),
                () = self.stalled(), if needs_progress => false,
            }
        };
        let drained = tokio::time::timeout(deadline, flush).await;
        self.inner.running.stop();
        self.inner.draining.iter().for_each(|draining| draining.lock().abort_all());
        engine.stopped().await;
        engine.host.publish();
        engine.failure().cloned().map_or(Ok(()), Err)?;
        let Stats { pending_records, store_error, .. } = engine.stats();
        if let Some(cause) = engine.with(|core, _| core.view().fault().cloned()) {
            let message =
                format_args!("updates that were not acknowledged as durable may be lost: {cause}");
            return Err(Error::new(ErrorKind::InDoubt, message));
        }
        if drained == Ok(true) || pending_records == 0 {
            return Ok(());
        }
        let cause =
            store_error.map(|error| format!("; the store says: {error}")).unwrap_or_default();
        let message = format_args!(
            "{pending_records} record(s) are not stored yet, and stay in the journal{cause}"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Ends once the store has settled no flush for a while.
    async fn stalled(&self) {
        let settled = |it: &Stats| it.store_writes + it.rejected;
        let failed = |it: &Stats| it.busy + it.unavailable + it.in_doubt;
        let (mut last, mut since) = (self.own_stats(), tokio::time::Instant::now());
        loop {
            tokio::time::sleep(STALL / 20).await;
            let now = self.own_stats();
            // A store that has said nothing yet may only be slow.
            let is_awaited = now.in_flight > 0 && failed(&now) == failed(&last);
            if settled(&now) > settled(&last) {
                (last, since) = (now, tokio::time::Instant::now());
            } else if since.elapsed() > if is_awaited { 3 * STALL } else { STALL } {
                return;
            }
        }
    }

    /// Totals since the start, and the present state.
    pub fn stats(&self) -> Stats {
        self.host().with_memory(self.own_stats())
    }

    /// The hottest and the largest records.
    pub fn top(&self) -> Top {
        self.engine().top()
    }
}

/// What front ends see besides.
#[doc(hidden)]
impl Coalescer {
    #[inline]
    pub fn host(&self) -> &Arc<Host> {
        &self.engine().host
    }

    /// Without the memory of the whole process.
    pub fn own_stats(&self) -> Stats {
        self.engine().stats()
    }

    /// To keep it across a wait, clone it.
    #[inline]
    pub fn intake(&self) -> Guard<Arc<Intake>> {
        let hosts = self.host().intake();
        let Some(own) = &self.inner.own_intake else { return hosts };
        if !Arc::ptr_eq(&own.load().periods, &hosts.periods) {
            own.store(hosts.for_shard(own.load().routing.clone()).into());
        }
        own.load()
    }

    /// Like [`shutdown`](Self::shutdown), but it waits only while that gets anywhere. The next
    /// start takes no writes until this has ended.
    pub async fn stop(&self, deadline: Duration) -> Result<()> {
        self.shut_down(deadline, true).await
    }

    /// Whether it has stopped by itself.
    pub fn has_failed(&self) -> bool {
        self.engine().failure().is_some()
    }

    /// Ends when the journal cannot be written, or it has stopped.
    pub async fn fault(&self) -> Error {
        self.engine().fault().await
    }

    /// Whether some thread holds the engine's lock at this instant, and then each partition's.
    pub fn locks(&self) -> Vec<bool> {
        self.engine().locks()
    }
}
