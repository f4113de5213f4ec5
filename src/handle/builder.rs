//! Configures and starts a coalescer.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{Ack, Coalescer, Running};
use crate::{
    Config, Error, ErrorKind, Result,
    buffer::{self, Settings},
    clock::random,
    config::Table,
    flush::{self, Clock, Scheduler, Shared},
    journal::{Directory, Log},
    layout::Layouts,
    sink::{self, Sink, support::blocking},
};

/// Configures a [`Coalescer`]. Every other setting is in [`Config`]: see [`with`](Self::with).
#[must_use]
pub struct Builder {
    config: Config,
    sink: Option<Arc<dyn Sink>>,
}

impl From<Config> for Builder {
    fn from(config: Config) -> Self {
        Self { config, sink: None }
    }
}

impl Builder {
    /// Changes any settings.
    pub fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    /// Changes one table's settings.
    pub fn table(self, name: impl Into<String>, change: impl FnOnce(&mut Table)) -> Self {
        self.with(|config| change(config.tables.entry(name.into()).or_default()))
    }

    /// Writes to the store at this URL.
    pub fn sink_url(self, url: impl Into<String>) -> Self {
        self.with(|config| config.sink = Some(url.into().into()))
    }

    /// Writes to this sink.
    pub fn sink(self, sink: impl Sink) -> Self {
        self.shared_sink(Arc::new(sink))
    }

    /// Writes to a sink that you keep a hold of.
    pub fn shared_sink(mut self, sink: Arc<dyn Sink>) -> Self {
        self.sink = Some(sink);
        self
    }

    /// How long a record's updates gather.
    pub fn window(self, window: Duration) -> Self {
        self.with(|config| config.window = window)
    }

    /// Sends a quiet record's first update at once, then at most one write a window.
    pub fn eager(self, eager: bool) -> Self {
        self.with(|config| config.eager = eager)
    }

    /// The cap on memory, in bytes.
    pub fn max_memory(self, bytes: u64) -> Self {
        self.with(|config| config.max_memory = bytes)
    }

    /// The cap on the journal, in bytes.
    pub fn max_journal(self, bytes: u64) -> Self {
        self.with(|config| config.max_journal = bytes)
    }

    /// Locks the directory, recovers the journal and starts flushing on the current Tokio runtime.
    /// It succeeds while the store is down.
    pub async fn open(self) -> Result<Coalescer> {
        self.open_with(None).await
    }

    #[cfg(feature = "server")]
    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// Its metrics go to this recorder, or else to the program's.
    pub(crate) async fn open_with(
        self,
        recorder: Option<Box<dyn metrics::Recorder + Send + Sync>>,
    ) -> Result<Coalescer> {
        let Self { config, sink } = self;
        config.validate()?;
        let layouts = Layouts::new(&config)?;
        let sink = layouts.guard(sink.map_or_else(|| sink::connect(&config), Ok)?);
        let (clock, seed) = (Clock::start(), random()?);
        let (config, sink, mut buffer, mut log) = blocking(move || {
            let mut disk = Box::new(Directory::lock(&config.data)?);
            disk.padding = (config.max_journal / 1024).min(128 << 10) as usize;
            let settings = Settings::new(&config, sink.name());
            let recovered = buffer::recover(&*disk, settings, sink.clone(), seed, clock.now())?;
            if recovered.scan.torn_bytes > 0 {
                tracing::info!(
                    bytes = recovered.scan.torn_bytes,
                    "cutting a torn write from the journal"
                );
            }
            let log = Log::new(disk, !seed, recovered.scan.bytes);
            let buffer = recovered.checked(config.change_store)?;
            Ok((config, sink, buffer, log))
        })
        .await?;
        check(&*sink, config.store_timeout).await?;
        let (buffer, log) = blocking(move || {
            flush::write_base(&mut buffer, &mut log, clock.now(), false)?;
            Ok((buffer, log))
        })
        .await?;

        let scheduler = Scheduler::new(&config, seed);
        let share = || Arc::new(Shared::new(buffer, scheduler, sink, clock, config.store_timeout));
        let shared = match recorder {
            Some(recorder) => metrics::with_local_recorder(&*recorder, share),
            None => share(),
        };
        let for_writer = shared.clone();
        let writer = std::thread::Builder::new()
            .name("coalescer-journal".into())
            .spawn(move || flush::run_writer(&for_writer, log))
            .map_err(Error::unavailable)?;
        let mut tasks = vec![
            tokio::spawn(flush::drive(shared.clone())),
            tokio::spawn(flush::watch(shared.clone())),
        ];
        if config.reads.cache > 0 {
            tasks.push(tokio::spawn(super::read::refresh(shared.clone(), config.reads.refresh)));
        }
        let running = Running { shared, layouts, tasks, writer: Mutex::new(Some(writer)) };
        Ok(Coalescer { running: Arc::new(running), ack: Ack::default(), max_wait: None })
    }
}

async fn check(sink: &dyn Sink, store_timeout: Duration) -> Result<()> {
    let checked =
        tokio::time::timeout(store_timeout.min(Duration::from_secs(5)), sink.check()).await;
    match checked.unwrap_or_else(|_| Err(Error::unavailable("no answer"))) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            tracing::warn!(%error, "the store is unavailable; updates will wait in the journal");
            Ok(())
        }
        other => other,
    }
}
