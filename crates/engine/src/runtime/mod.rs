//! Runs the core: its callers, the journal's thread, the driver, and the tasks beside them.

mod bypass;
mod cache;
mod driver;
pub(crate) mod fetch;
mod holds;
mod host;
mod journal;
mod lock;
mod memory;
mod meters;
mod others;
mod pause;
mod read;
mod reload;
mod remapping;
mod repair;
mod restored;
mod room;
mod shelf;
mod start;
mod watch;
mod witness;
mod write;

use std::sync::{Arc, OnceLock};

use coalescer_core::{
    Core, Now, Partitions, Stats,
    facts::Facts,
    journal::{GroupNumber, History, Properties},
};
use coalescer_model::{Error, ErrorKind, Result, Text};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, watch::Sender};

use self::{cache::Reads, host::Guest, meters::Published, restored::Restored};
use crate::hotkeys::{Detection, Top};
pub use bypass::Twins;
pub use cache::{Ended, Lookup, SharedReads};
pub use host::{Clock, Host};
pub use memory::Memory;
pub use start::Running;

#[derive(Clone, Default)]
struct Progress {
    synced: GroupNumber,
    fault: Option<Error>,
    has_stopped: bool,
}

/// One journal with all that is pending in it.
pub struct Engine {
    core: Mutex<Core>,
    partitions: Partitions,
    wake_journal: Condvar,
    /// In its place, for a journal that has no thread.
    wake_journal_task: Notify,
    wake_driver: Notify,
    wake_room: Notify,
    wake_repair: Notify,
    wake_shelf: Notify,
    /// Signalled when a server may be new.
    wake_others: Notify,
    progress: Sender<Progress>,
    /// Apart from the progress, or each sync would wake all who wait for the store.
    has_stopped: Sender<bool>,
    /// Signalled whenever a flush may have ended.
    settled: Notify,
    /// Why it stopped by itself.
    failure: OnceLock<Error>,
    reads: Reads,
    restored: Restored,
    log: Properties,
    history: Arc<dyn History>,
    published: Published,
    twins: OnceLock<Twins>,
    pub detection: Detection,
    pub host: Arc<Host>,
}

impl Engine {
    /// Stops for good, so that nothing is acknowledged that nobody would store.
    fn fail(&self, error: Error) {
        if self.locked(|core| core.is_stopping()) || self.failure.set(error.clone()).is_err() {
            return;
        }
        tracing::error!(%error, "stopped; what was acknowledged stays in the journal");
        self.locked(|core| {
            core.close(error);
            core.stop();
        });
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    fn closed(&self) -> Error {
        self.failure().cloned().unwrap_or_else(Error::closed)
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.with(|core, now| core.view().stats(now));
        self.reads.report(&mut stats);
        (stats.hot_records, stats.large_records) = self.detection.lock().counts();
        stats.journal_error = self.failure().map(ToString::to_string).or(stats.journal_error);
        stats
    }

    /// The hot and large records, each with its window and its lag.
    pub fn top(&self) -> Top {
        let mut top = self.detection.lock().top(self.host.clock.now().steady);
        self.with(|core, now| {
            for hot in [&mut top.writes, &mut top.reads, &mut top.bytes, &mut top.busy]
                .into_iter()
                .flatten()
            {
                [hot.window, hot.lag] = core.view().window_and_lag(&hot.record, now);
            }
        });
        top
    }

    /// Ends every window, and waits until all that was accepted is stored or a dead letter.
    pub async fn flush(&self) -> Result<()> {
        let hurry = self.locked(Core::hurry);
        let drained = async {
            loop {
                let settled = self.settled.notified();
                let is_settled = self.locked(|core| core.view().is_settled(hurry));
                if is_settled != Ok(false) {
                    return self.journaled().await.and(is_settled.map(drop));
                }
                settled.await;
            }
        };
        tokio::select! {
            biased;
            outcome = drained => outcome,
            () = self.stopped() => Err(self.closed()),
        }
    }

    /// The floor and the position that a producer gave last, once they are durable.
    pub async fn position(&self, producer: &Text) -> Result<Option<(u64, Text)>> {
        let found =
            self.with(|core, _| core.view().position(producer).map(|it| (it.0, it.1.clone())));
        self.journaled().await.map(|()| found)
    }

    /// Waits until all that holds now is durable.
    pub async fn journaled(&self) -> Result<()> {
        self.durable(self.with(|core, now| core.journaling().position_for_answer(now))).await
    }

    /// Ends when the journal cannot be written, or the engine has stopped.
    pub async fn fault(&self) -> Error {
        let mut progress = self.progress.subscribe();
        let progress = progress.wait_for(|now| now.fault.is_some() || now.has_stopped).await;
        progress.ok().and_then(|now| now.fault.clone()).unwrap_or_else(|| self.closed())
    }

    /// Waits until the journal has synced this position, or has failed to.
    pub async fn durable(&self, position: GroupNumber) -> Result<()> {
        let has_answer =
            |now: &Progress| now.synced >= position || now.fault.is_some() || now.has_stopped;
        let cause = match self.progress.subscribe().wait_for(has_answer).await {
            Ok(progress) if progress.synced >= position => return Ok(()),
            Ok(progress) => progress.fault.clone(),
            Err(_) => None,
        };
        let cause = cause.unwrap_or_else(|| self.closed());
        let message = format_args!("not acknowledged, but may still be stored: {cause}");
        Err(Error::new(ErrorKind::InDoubt, message).caused_by(cause))
    }

    /// Waits until the journal's thread has ended and its log is free.
    pub async fn stopped(&self) {
        let _ = self.has_stopped.subscribe().wait_for(|&has_stopped| has_stopped).await;
    }
}

impl Guest for Engine {
    fn report(&self, facts: &mut Facts) -> Stats {
        let stats = self.stats();
        self.host.meters.count(&stats, &self.published);
        self.with(|core, now| core.view().report(facts, now));
        stats
    }

    fn with_core(&self, change: &mut dyn FnMut(&mut Core, Now)) {
        self.with(|core, now| (!core.is_stopping()).then(|| change(core, now)));
    }

    fn forget_all(&self) {
        self.forget_all();
    }
}

/// Fails the engine if what holds this ends before the engine is stopping, as in a panic.
struct Vital(Arc<Engine>, &'static str);

impl Drop for Vital {
    fn drop(&mut self) {
        let Self(engine, name) = self;
        let message = format_args!(
            "the coalescer has failed: its {name} ended in a panic or with the runtime; open it again"
        );
        engine.fail(Error::new(ErrorKind::Closed, message));
    }
}
