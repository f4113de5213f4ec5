//! What the engines of one process share: the sink, the caps on memory and writes, and the metrics.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Engine, meters::Meters};
use crate::{
    Config, Error, ErrorKind, Result,
    clock::wall_clock,
    engine::core::{Micros, Now, Settings, Stats, micros},
    sink::Sink,
};

/// How long a start waits for a store that does not answer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> Now {
        Now { wall: wall_clock(), steady: micros(self.0.elapsed()) }
    }

    pub fn instant(self, steady: Micros) -> Instant {
        self.0 + Duration::from_micros(steady)
    }
}

pub struct Host {
    pub sink: Arc<dyn Sink>,
    pub config: Config,
    pub settings: Settings,
    pub meters: Meters,
    pub clock: Clock,
    pub runtime: tokio::runtime::Handle,
    engines: Mutex<Vec<Weak<Engine>>>,
    /// An engine that is alone keeps no count here.
    is_shared: AtomicBool,
    memory: AtomicU64,
}

impl Host {
    /// Its metrics go to the recorder that is in place, and its tasks to the current runtime.
    pub fn new(config: Config, sink: Arc<dyn Sink>) -> Self {
        Self {
            settings: Settings::new(&config, sink.name()),
            meters: Meters::new(&config.monitor),
            clock: Clock::start(),
            runtime: tokio::runtime::Handle::current(),
            engines: Mutex::default(),
            is_shared: AtomicBool::new(false),
            memory: AtomicU64::new(0),
            sink,
            config,
        }
    }

    /// Checks the store, and then `more`. A store that is down stops no start.
    pub async fn check_store(&self, more: impl Future<Output = Result<()>>) -> Result<()> {
        let checks = async { self.sink.check().await.map(|()| more)?.await };
        let checked =
            tokio::time::timeout(self.config.store_timeout.min(CHECK_TIMEOUT), checks).await;
        match checked.unwrap_or_else(|_| Err(Error::unavailable("no answer"))) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                tracing::warn!(%error, "the store is unavailable; updates will wait in the journal");
                Ok(())
            }
            other => other,
        }
    }

    /// One in so many parts of `max_memory`, for what waits outside the buffer.
    #[cfg(feature = "server")]
    pub fn part_of_memory(&self, parts: u64) -> usize {
        const SMALLEST: usize = 4 << 20;
        ((self.settings.max_memory / parts) as usize).max(SMALLEST)
    }

    pub(super) fn add(&self, engine: &Arc<Engine>) {
        let mut engines = self.engines.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(engine));
        self.is_shared.fetch_or(engines.len() > 1, Relaxed);
        drop(engines);
        self.engines().iter().for_each(|engine| engine.locked(|_| ()));
    }

    fn engines(&self) -> Vec<Arc<Engine>> {
        self.engines.lock().iter().filter_map(Weak::upgrade).collect()
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    pub(super) fn memory(&self) -> u64 {
        self.memory.load(Relaxed)
    }

    pub(super) fn count_memory(&self, before: u64, now: u64) {
        self.memory.fetch_add(now.wrapping_sub(before), Relaxed);
    }

    /// Has every engine look whether its waiting writers fit now.
    pub(super) fn wake_all(&self) {
        self.engines().iter().for_each(|engine| engine.wake_driver.notify_one());
    }

    /// Brings the counters and gauges up to date.
    pub fn publish(&self) {
        let count = |engine: &Arc<Engine>| {
            let stats = engine.stats();
            self.meters.count(&stats, &engine.told);
            stats
        };
        let all = self.engines().iter().map(count).reduce(Stats::join).unwrap_or_default();
        self.meters.show(&Stats { max_memory_bytes: self.settings.max_memory, ..all });
    }
}
