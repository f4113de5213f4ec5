//! Starts an engine on a log, and stops it.

use std::{sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch::Sender, task::JoinHandle};

use super::{Engine, Host, Progress, driver, journal, read, restored::Restored, watch};
use crate::{
    Error, ErrorKind, Result,
    clock::random,
    engine::core::{self, Core},
    hotkeys::Detection,
    journal::Log,
    sink::support::blocking,
};

/// How long a start waits for a store that does not answer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// An engine with its thread and its tasks. Dropping it stops them.
pub struct Running {
    pub engine: Arc<Engine>,
    tasks: Vec<JoinHandle<()>>,
    thread: Mutex<Option<thread::JoinHandle<()>>>,
}

impl Running {
    /// Recovers the log, checks the store, and begins to flush. It succeeds while the store is down.
    pub async fn start(host: Arc<Host>, log: impl Log) -> Result<Self> {
        let (core, log) = recover(host.clone(), log).await?;
        let restored = Restored::new(&core, host.config.allow_restored);
        let checks = async {
            host.sink.check().await?;
            restored.check(&host, &core.some_records(Restored::SAMPLE)).await
        };
        let checked =
            tokio::time::timeout(host.config.store_timeout.min(CHECK_TIMEOUT), checks).await;
        match checked.unwrap_or_else(|_| Err(Error::unavailable("no answer"))) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "the store is unavailable; updates will wait in the journal");
            }
            other => other?,
        }
        let (mut core, mut log, clock) = (core, log, host.clock);
        restored.forget_if_checked(&mut core);
        let (core, log) =
            blocking(move || core.write_base(&mut log, clock.now()).map(|()| (core, log))).await?;

        let engine = Arc::new(Engine {
            progress: Sender::new(Progress {
                synced: core.staging.tail.position(),
                ..Progress::default()
            }),
            core: Mutex::new(core),
            wake_journal: Default::default(),
            wake_driver: Default::default(),
            settled: Default::default(),
            failure: Default::default(),
            counted: Default::default(),
            reads: read::Reads::new(&host.config.reads),
            restored,
            told: Default::default(),
            detection: Detection::new(&host.config.monitor),
            host,
        });
        engine.host.add(&engine);
        Self::spawn(engine, log)
    }

    fn spawn(engine: Arc<Engine>, log: impl Log) -> Result<Self> {
        let own = engine.clone();
        let thread = thread::Builder::new().name("coalescer-journal".into());
        let thread =
            thread.spawn(move || journal::run(&own, Box::new(log))).map_err(Error::unavailable)?;
        let mut tasks = vec![
            tokio::spawn(driver::run(super::Vital(engine.clone(), "flushing task"))),
            tokio::spawn(watch::run(engine.clone())),
        ];
        if engine.host.config.reads.cache > 0 {
            tasks.push(tokio::spawn(read::refresh(engine.clone())));
        }
        Ok(Self { engine, tasks, thread: Mutex::new(Some(thread)) })
    }

    /// What is not stored stays in the journal.
    pub fn stop(&self) {
        self.engine.locked(Core::stop);
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
        // Waits for a few syncs at most, so that the log can be opened again at once.
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

async fn recover<L: Log>(host: Arc<Host>, mut log: L) -> Result<(Core, L)> {
    blocking(move || {
        let recovered = core::recover(
            &mut log,
            host.settings.clone(),
            host.sink.clone(),
            random()?,
            host.clock.now(),
        )?;
        if recovered.scan.torn_bytes > 0 {
            tracing::info!(
                bytes = recovered.scan.torn_bytes,
                "cutting a torn write from the journal"
            );
        }
        Ok((recovered.checked(host.config.change_store)?, log))
    })
    .await
}
