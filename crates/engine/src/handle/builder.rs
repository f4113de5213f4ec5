//! Configures and starts a coalescer.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use arc_swap::ArcSwap;
use coalescer_model::{Config, Patch, RecordId, Result, config::Table, route::Owners, sink::Sink};
use coalescer_support::{blocking, clock::random};

use super::{Ack, Coalescer, Inner, Intake, Outbox, routing::Routing};
use crate::{
    connect::opens_once,
    journal::{Directory, Segments},
    layout::Layouts,
    runtime::{Host, Running},
};

/// The most zeros that are written ahead in a segment.
const PADDING: u64 = 128 << 10;

/// Configures a [`Coalescer`]. Every other setting is in [`Config`]: see [`with`](Self::with).
#[must_use]
pub struct Builder {
    config: Config,
    sink: Option<Arc<dyn Sink>>,
}

impl From<Config> for Builder {
    fn from(config: Config) -> Self {
        Self { config, sink: None }.with(|_| ())
    }
}

impl Builder {
    /// Changes any settings.
    pub fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self.config.join_password();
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
    /// Reads of the store run there too, so it must keep running.
    /// It succeeds while the store is down.
    pub async fn open(self) -> Result<Coalescer> {
        Coalescer::open_local(self.host()?).await
    }

    /// Opens one for tests, which has no files and stores each write before it returns.
    ///
    /// It ignores the store's URL, the outbox and the counters, and keeps every table's records as
    /// documents in memory. A [sink of your own](Self::sink) is used.
    #[cfg(feature = "sqlite")]
    pub async fn open_in_memory(self) -> Result<Coalescer> {
        let Self { mut config, sink } = self;
        (config.sink, config.sink_password, config.outbox) = (None, None, false);
        config.counters.clear();
        config.window = Duration::ZERO;
        config.tables.values_mut().for_each(|table| table.window = None);
        let in_memory = || Arc::new(coalescer_sql::sqlite::SqliteSink::in_memory()) as _;
        let host = Self { config, sink: Some(sink.unwrap_or_else(in_memory)) }.host()?;
        let log = Segments::new(crate::journal::Memory::default(), random()?);
        let opened = Coalescer::new(Running::start(host, log).await?, None, false);
        Ok(Coalescer { ack: Ack::Stored, least_ack: Ack::Stored, ..opened })
    }

    #[doc(hidden)]
    pub fn config(&self) -> &Config {
        &self.config
    }

    #[doc(hidden)]
    pub fn has_own_sink(&self) -> bool {
        self.sink.is_some()
    }

    /// Its metrics go to the recorder that is in place.
    #[doc(hidden)]
    pub fn host(self) -> Result<Arc<Host>> {
        let Self { config, sink: own } = self;
        config.validate()?;
        // Before the sink, whose opening may make files.
        Layouts::new(&config)?;
        let sink = own.clone().map_or_else(|| crate::connect(&config), Ok)?;
        let kept = own.or_else(|| opens_once(&config).then(|| sink.clone()));
        let intake = Intake::open(&config, sink)?;
        Outbox::check(&config, &intake)?;
        Ok(Arc::new(Host::new(config, intake, kept)))
    }
}

impl Coalescer {
    /// Opens another coalescer with the same settings, and a journal of its own in `data`.
    ///
    /// The two share the sink and its connections, `max_memory`, `max_writes_per_second` and the
    /// metrics. Each has its own ids and dead letters, so send a record's updates to one of them.
    pub async fn open_beside(&self, data: impl AsRef<Path>) -> Result<Self> {
        start(self.host().clone(), data.as_ref().into(), false).await
    }

    #[doc(hidden)]
    pub async fn open_local(host: Arc<Host>) -> Result<Self> {
        let data = host.config.data.clone();
        start(host, data, true).await
    }

    #[doc(hidden)]
    pub async fn open_shard(
        host: Arc<Host>,
        owners: Owners,
        shard: u16,
        log: impl coalescer_core::journal::Log,
    ) -> Result<Self> {
        let intake = host.intake().for_shard(Some(Routing { owners, own: shard.into() }));
        Ok(Self::new(Running::start(host, log).await?, Some(intake), false))
    }

    /// An earlier release's journal can hold updates under `"7"`, where reads and new updates now
    /// go to `7`. So those are stored first. While the store is down, they stay pending.
    async fn store_old_spellings(&self) {
        let sink = self.host().sink();
        let is_old = |record: &RecordId| {
            !sink.has_defaults(&record.table)
                && sink.respell(record, &mut Patch::default()).is_some()
        };
        if self.engine().with(|core, _| core.view().any_pending(is_old)) {
            let _ = tokio::time::timeout(
                self.engine().host.config.store_timeout,
                self.engine().flush(),
            )
            .await;
        }
    }

    fn new(running: Running, own_intake: Option<Intake>, drains: bool) -> Self {
        let draining = drains.then(|| Outbox::start(&running.engine.host).into());
        let own_intake = own_intake.map(ArcSwap::from_pointee);
        let inner = Arc::new(Inner { running, own_intake, draining });
        Self { inner, ack: Ack::default(), least_ack: Ack::Buffered, max_wait: Duration::MAX }
    }
}

async fn start(host: Arc<Host>, data: PathBuf, drains: bool) -> Result<Coalescer> {
    let mut disk = blocking(move || Directory::lock(&data)).await?;
    disk.padding = (host.config.max_journal / 1024).min(PADDING) as usize;
    let running = Running::start(host, Segments::new(disk, random()?)).await?;
    let coalescer = Coalescer::new(running, None, drains);
    coalescer.store_old_spellings().await;
    Ok(coalescer)
}
