//! A real sink behind a wrapper that injects faults and records what passes.

use std::sync::Arc;

use coalescer::{
    Builder, Coalescer, Config, RecordId, Result,
    sink::{Flush, Outcome, Sink, Snapshot, SqliteSink, async_trait},
};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::RwLock;

pub enum Fault {
    /// Answers without reaching the store.
    Answer(Outcome),
    /// Reaches the store, and loses the reply.
    LoseReply,
}

pub fn down() -> Option<Fault> {
    Some(Fault::Answer(Outcome::Unavailable("injected outage".into())))
}

type Plan = Box<dyn FnMut(&Flush) -> Option<Fault> + Send>;

pub struct Faulty {
    pub inner: Arc<dyn Sink>,
    plan: Mutex<Plan>,
    batches: Mutex<Vec<Vec<Flush>>>,
    /// Hold these to stop writes before they reach the store, and reads before or after.
    pub writes: RwLock<()>,
    pub before_reads: RwLock<()>,
    pub after_reads: RwLock<()>,
    /// Like `before_reads`, for the table `other_node` alone.
    pub before_other_reads: RwLock<()>,
}

impl Faulty {
    pub fn new(inner: Arc<dyn Sink>) -> Arc<Self> {
        let (writes, before_reads, after_reads, before_other_reads) = Default::default();
        Arc::new(Self {
            inner,
            plan: Mutex::new(Box::new(|_| None)),
            batches: Mutex::default(),
            writes,
            before_reads,
            after_reads,
            before_other_reads,
        })
    }

    pub fn inject(&self, plan: impl FnMut(&Flush) -> Option<Fault> + Send + 'static) {
        *self.plan.lock() = Box::new(plan);
    }

    pub fn heal(&self) {
        self.inject(|_| None);
    }

    pub fn batches(&self) -> Vec<Vec<Flush>> {
        self.batches.lock().clone()
    }

    /// `[n]` for n such flushes shows that they went at once, together, and with no others.
    pub fn sizes_of_batches_with(&self, is_it: impl Fn(&Flush) -> bool) -> Vec<usize> {
        self.batches.lock().iter().filter(|it| it.iter().any(&is_it)).map(Vec::len).collect()
    }

    /// The field `n` as the store itself has it.
    pub async fn stored(&self, record: impl Into<RecordId>) -> Option<i64> {
        self.inner.read(&record.into(), &[]).await.unwrap().record.int("n")
    }
}

#[async_trait]
impl Sink for Faulty {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn inner(&self) -> Option<&dyn Sink> {
        Some(&*self.inner)
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        self.batches.lock().push(flushes.to_vec());
        drop(self.writes.read().await);
        let faults: Vec<_> = flushes.iter().map(&mut *self.plan.lock()).collect();
        let passing = flushes
            .iter()
            .zip(&faults)
            .filter(|(_, fault)| !matches!(fault, Some(Fault::Answer(_))));
        let passing: Vec<_> = passing.map(|(flush, _)| flush.clone()).collect();
        let mut real =
            if passing.is_empty() { Vec::new() } else { self.inner.write(&passing).await }
                .into_iter();
        let answer = |fault| match fault {
            Some(Fault::Answer(outcome)) => outcome,
            Some(Fault::LoseReply) => {
                real.next().map(|_| Outcome::InDoubt("injected".into())).unwrap()
            }
            None => real.next().unwrap(),
        };
        faults.into_iter().map(answer).collect()
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        drop(self.before_reads.read().await);
        if self.node(record) == 1 {
            drop(self.before_other_reads.read().await);
        }
        let snapshot = self.inner.read(record, writers).await;
        drop(self.after_reads.read().await);
        snapshot
    }

    fn node(&self, record: &RecordId) -> u64 {
        u64::from(&*record.table == "other_node")
    }
}

/// A data directory, and SQLite in it behind the wrapper.
pub struct Rig {
    pub data: TempDir,
    pub sink: Arc<Faulty>,
}

impl Rig {
    pub fn new() -> Self {
        let data = tempfile::tempdir().unwrap();
        let mut config = Config::default();
        config.data = data.path().into();
        Self { sink: Faulty::new(Arc::new(SqliteSink::embedded(&config))), data }
    }

    pub fn builder(&self, window: std::time::Duration) -> Builder {
        Coalescer::builder(self.data.path()).shared_sink(self.sink.clone()).window(window)
    }

    pub async fn open(&self, window: std::time::Duration) -> Coalescer {
        self.builder(window).open().await.unwrap()
    }

    pub fn segments(&self) -> Vec<std::path::PathBuf> {
        let entries = std::fs::read_dir(self.data.path().join("journal")).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        paths.sort();
        paths
    }
}
