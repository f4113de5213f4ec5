//! Starts an engine on a log, and stops it.

use std::{sync::Arc, thread};

use coalescer_core::{Core, journal::Log};
use coalescer_model::{Error, Result};
use coalescer_support::{blocking, blocking_apart, clock::random};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::watch::Sender, task::JoinHandle};

use super::{
    Engine, Host, Progress, cache::Reads, driver, journal, read, repair, restored::Restored, room,
    shelf, watch,
};
use crate::hotkeys::Detection;

/// An engine with its thread and its tasks. Dropping it stops them.
pub struct Running {
    pub engine: Arc<Engine>,
    tasks: Vec<JoinHandle<()>>,
    thread: Mutex<Option<thread::JoinHandle<()>>>,
    shelf: shelf::Held,
}

impl Running {
    /// Recovers the log, checks the store, and begins to flush. It succeeds while the store is down.
    pub async fn start(host: Arc<Host>, log: impl Log) -> Result<Self> {
        let sink = host.sink();
        let (core, log) = recover(host.clone(), log).await?;
        let restored = Restored::new(&core, host.config.allow_restored);
        // A takeover must not wait for the store. Its first flushes are checked instead.
        if !log.properties().can_be_taken_over {
            host.check_store(restored.check(&host, &restored.sample)).await?;
            if !host.signs.lock().needs_check() {
                // So that a first read shows no hold that expired while nothing ran.
                let _ = tokio::time::timeout(std::time::Duration::from_secs(1), host.sweep_holds())
                    .await;
            }
        }
        let (mut core, mut log, clock) = (core, log, host.clock);
        restored.forget_if_checked(&mut core, clock.now());
        let (core, log) = blocking(move || {
            core.journaling().write_base(&mut log, clock.now()).map(|()| (core, log))
        })
        .await?;

        let engine = Arc::new(Engine {
            has_stopped: Sender::new(false),
            progress: Sender::new(Progress { synced: core.view().staged(), ..Progress::default() }),
            core: core.into(),
            partitions: Default::default(),
            wake_journal: Default::default(),
            wake_journal_task: Default::default(),
            wake_driver: Default::default(),
            wake_room: Default::default(),
            wake_repair: Default::default(),
            wake_shelf: Default::default(),
            wake_others: Default::default(),
            settled: Default::default(),
            failure: Default::default(),
            reads: Reads::new(&host.config.reads, &host.settings),
            restored,
            log: log.properties(),
            history: log.history(),
            published: Default::default(),
            twins: Default::default(),
            detection: Detection::new(&host.config.monitor, log.properties().shards),
            host,
        });
        engine.host.add(engine.clone());
        // A reload has passed it by, and so has not looked at what it has pending.
        if !Arc::ptr_eq(&sink, &engine.host.sink()) {
            return Err(Error::unavailable("the settings were reloaded while it started"));
        }
        Self::spawn(engine, log)
    }

    fn spawn(engine: Arc<Engine>, log: impl Log) -> Result<Self> {
        let (own, shelf) = (engine.clone(), Arc::new(Mutex::new(log.shelf())));
        let (journal, mut thread) = (journal::run(own, Box::new(log)), None);
        if engine.log.can_be_taken_over {
            tokio::spawn(journal);
        } else {
            let named = thread::Builder::new().name("coalescer-journal".into());
            let run = move || _ = journal.now_or_never();
            thread = Some(named.spawn(run).map_err(Error::unavailable)?);
        }
        let mut tasks = vec![
            tokio::spawn(driver::run(super::Vital(engine.clone(), "flushing task"))),
            tokio::spawn(room::run(super::Vital(engine.clone(), "task for memory"))),
            tokio::spawn(watch::run(engine.clone())),
        ];
        if shelf.lock().is_some() {
            let vital = super::Vital(engine.clone(), "task for ids");
            tasks.push(tokio::spawn(shelf::run(vital, shelf.clone())));
        }
        if engine.host.sink().is_witnessed() {
            tasks.push(tokio::spawn(repair::run(super::Vital(engine.clone(), "repairing task"))));
        }
        if engine.host.config.reads.cache > 0 {
            tasks.push(tokio::spawn(read::refresh(engine.clone())));
        }
        Ok(Self { engine, tasks, thread: Mutex::new(thread), shelf })
    }

    /// What is not stored stays in the journal.
    pub fn stop(&self) {
        // First, and it waits for a file that is being written, while the directory is still ours.
        self.shelf.lock().take();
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
    blocking_apart(move || {
        let (settings, sink) = (host.settings.clone(), host.sink());
        let (core, recovered) =
            Core::recover(&mut log, settings, sink, random()?, host.clock.now())?;
        if recovered.scan.torn_bytes > 0 {
            tracing::info!(
                bytes = recovered.scan.torn_bytes,
                "cutting a torn write from the journal"
            );
        }
        if core.view().has_unread() {
            tracing::info!("some of the journal is read later, once max_memory has room for it");
        }
        recovered.check(&core.view(), host.config.change_store).map(|()| (core, log))
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use coalescer_core::{
        Submission, Terms,
        journal::{Entry, Group, Groups, History, Scan, Usage, Visitor},
    };
    use coalescer_model::bytes::{Input, Stored};
    use coalescer_model::{Config, ErrorKind, Update};
    use coalescer_sql::sqlite::SqliteSink;

    use super::*;
    use crate::Intake;

    /// A log that is not in files. It panics at an entry that holds the word.
    #[derive(Clone, Default)]
    struct Remote(Arc<Mutex<Vec<u8>>>);

    impl Log for Remote {
        fn replay(&mut self, visit: &mut dyn FnMut(Option<Entry<'static>>)) -> Result<Scan> {
            let bytes = self.0.lock();
            let mut input = Input::new(&bytes);
            std::iter::from_fn(|| Entry::take(&mut input).ok())
                .for_each(|entry| visit(Some(entry)));
            Ok(Scan::default())
        }

        fn write(&mut self, group: &mut Group) -> Result<bool> {
            assert!(!group.bytes.windows(5).any(|word| word == b"panic"));
            self.0.lock().extend(&group.bytes[Group::HEADER..]);
            Ok(true)
        }

        fn reclaim(&mut self, _: bool) -> Result<()> {
            Ok(())
        }

        fn usage(&self) -> Usage {
            Usage { bytes: 0, free: u64::MAX, reserved: 0, end: 0 }
        }

        fn history(&self) -> Arc<dyn History> {
            Arc::new(self.clone())
        }
    }

    impl History for Remote {
        fn read(&self, _: u64, _: Groups<'_>) -> Result<()> {
            Ok(())
        }

        fn replay(&self, _: (u64, u64), visit: Visitor<'_>) -> Result<()> {
            Log::replay(&mut self.clone(), visit).map(drop)
        }
    }

    async fn write(engine: &Arc<Engine>, key: &str) -> Result<coalescer_core::Receipt> {
        let mut submission = Submission::new(Terms::default(), 1);
        submission.push(&mut Update::new(key).incr("n", 1), None, false);
        engine.offer(&mut submission, false);
        engine.acknowledge(submission, std::time::Instant::now()).await.remove(0)
    }

    #[test]
    async fn any_log_will_do_and_a_panic_in_it_fails_the_engine() {
        let (data, log) = (tempfile::tempdir().unwrap(), Remote::default());
        let mut config = Config::default();
        config.data = data.path().into();
        config.window = Duration::from_secs(3600);
        let intake = Intake::open(&config, Arc::new(SqliteSink::embedded(&config))).unwrap();
        let host = Arc::new(Host::new(config, intake, None));
        let engine = &Running::start(host.clone(), log.clone()).await.unwrap();
        write(&engine.engine, "k").await.unwrap();
        assert_eq!(write(&engine.engine, "panic").await.unwrap_err().kind(), ErrorKind::InDoubt);
        assert!(
            write(&engine.engine, "k").await.unwrap_err().to_string().contains("journal's thread")
        );

        let next = Running::start(host, log).await.unwrap();
        assert_eq!(next.engine.read(&"k".into(), true).await.unwrap().int("n"), Some(1));
    }
}
