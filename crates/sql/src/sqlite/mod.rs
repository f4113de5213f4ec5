//! SQLite: the store that needs no set-up. A batch and its fence are one transaction.

mod batch;
mod case;
mod catalogue;
mod cells;
mod counts;
mod database;
mod failure;
mod fence;
mod file;
mod inspect;
mod mapped;
mod outbox;
mod queue;
mod records;
mod statements;

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
};

use coalescer_model::{
    BATCH_TABLE, Config, Error, Flush, Key, Outcome, Patch, Record, RecordId, Rejection, Result,
    book::Book,
    sink::{
        Finding, Inventory, Severity, Sink, Snapshot, async_trait, holds::Holds, inventory::PAGE,
        outbox::Outbox,
    },
};
use coalescer_support::{blocking, clock::wall_clock, fetch::Rooms};
use rusqlite::{Connection, types::Value as Cell};

use self::{
    database::{Database, learn, namesakes},
    failure::Failure,
    queue::Queue,
    records::{id, page},
};
pub use self::{failure::unavailable, file::Link};
use crate::{
    holds,
    shared::{self, Mapped, Mappings},
};

/// Writes to a SQLite file, which it creates if need be.
#[derive(Clone)]
pub struct SqliteSink(Arc<Database>);

impl SqliteSink {
    /// A sink for the file at `path`, with the table mappings of `config`.
    pub fn new(path: impl AsRef<Path>, config: &Config) -> Result<Self> {
        let path = std::path::absolute(path)
            .map_err(|e| Error::config(format_args!("sqlite path: {e}")))?;
        Ok(Self::at(Some(path), config))
    }

    /// The default store, in the data directory. The directory can move and keep it.
    pub fn embedded(config: &Config) -> Self {
        Self::at(None, config)
    }

    /// Documents in memory, for tests.
    #[doc(hidden)]
    pub fn in_memory() -> Self {
        let (path, name) = (PathBuf::from(file::MEMORY), "a store in memory".into());
        let (mappings, queue) = (Mappings::new(&Config::default()).into(), Queue::default());
        // A second connection would have a database of its own.
        let writer = Link::new(path.clone(), false);
        let reader = writer.clone();
        Self(Arc::new(Database { path, name, is_embedded: false, mappings, queue, writer, reader }))
    }

    /// Without a path, it is the embedded store.
    fn at(path: Option<PathBuf>, config: &Config) -> Self {
        let is_embedded = path.is_none();
        let (name, path) = match path {
            Some(path) => (format!("sqlite://{}", path.display()), path),
            None => ("the embedded SQLite store".into(), config.data.join("store.db")),
        };
        let (writer, reader) =
            (Link::new(path.clone(), is_embedded), Link::new(path.clone(), is_embedded));
        let (mappings, queue) = (Mappings::new(config).into(), Queue::default());
        Self(Arc::new(Database { path, name, is_embedded, mappings, queue, writer, reader }))
    }

    /// Visits every document and then every row of the mapped tables, each ordered by table and
    /// key. This blocks.
    pub fn dump(&self, mut visit: impl FnMut(RecordId, Record) -> ControlFlow<()>) -> Result<()> {
        let Database { path, mappings, .. } = &*self.0;
        if !path.exists() {
            return Err(Error::config(format_args!("there is no store at {}", path.display())));
        }
        let mut db = file::open(path)?;
        let db = db.transaction().map_err(unavailable)?;
        let mut visit = |id, mut record: Record| {
            record.estimate();
            visit(id, record)
        };
        let mut flow = records::dump(&db, wall_clock(), &mut visit).map_err(Failure::into_error)?;
        for table in mappings.iter() {
            if flow.is_continue() {
                let mut visit = |key, row| visit(RecordId::new(&table.name, key), row);
                flow = mapped::dump(&db, &*learn(&db, table)?, &mut visit).map_err(unavailable)?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for SqliteSink {
    fn name(&self) -> String {
        self.0.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        self.0.queue.write(flushes, &self.0.writer, &self.0.mappings).await
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let (this, id, writers) = (self.0.clone(), record.clone(), writers.to_vec());
        let rooms = Rooms::current();
        let read = move |db: &mut Connection| rooms.enter(|| this.read(db, &id, &writers));
        self.0.reader.run(|db| read(db).map_err(Failure::into_error)).await
    }

    async fn check(&self) -> Result<()> {
        let this = self.0.clone();
        let check = move |db: &mut Connection| {
            if let Some(risk) = file::journal_mode_risk(db, &this.path).map_err(unavailable)? {
                tracing::warn!("SQLite: {risk}");
            }
            let check = |table: &Mapped| {
                let wrong =
                    |why: String| Error::config(format_args!("tables.{}: {why}", table.name));
                let schema = learn(db, table)?;
                mapped::check(db, &schema).map_err(|error| match error.into() {
                    Failure::Table(error) => wrong(error.to_string()),
                    other => other.into_error(),
                })?;
                shared::failure(&schema).map(wrong).map_or(Ok(()), Err)
            };
            let wrong =
                |table| check(table).err().filter(|error| Mapped::stops_start(table, error));
            let wrong = this.mappings.iter().filter_map(wrong);
            let slips = namesakes(db, &this.mappings);
            let slips = slips.map(|it| Error::config(it.message).context(it.subject));
            shared::report(wrong.chain(slips).collect())
        };
        self.0.writer.run(check).await?;
        shared::judge(crate::outbox::findings(&self.0).await)
    }

    async fn inspect(&self) -> Vec<Finding> {
        let this = self.0.clone();
        let found = blocking(move || Ok(inspect::findings(&this))).await;
        let failure = |error| Finding::new(Severity::Failure, "store", error);
        let outbox =
            crate::outbox::findings(&self.0).await.into_iter().map(|it| it.unwrap_or_else(failure));
        found.unwrap_or_else(|error| vec![failure(error)]).into_iter().chain(outbox).collect()
    }

    #[inline]
    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.0.mappings.prepare(record, patch)
    }

    async fn relearn(&self, table: &str) -> bool {
        let Some(mapped) = self.0.mappings.get(table) else { return false };
        let (this, table) = (self.0.clone(), table.to_owned());
        let ask = move |db: &mut Connection| {
            this.mappings.get(&table).map(|it| learn(db, it)).transpose()
        };
        mapped.relearning.run(self.0.reader.run(ask)).await
    }

    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        self.0.mappings.respell(record, patch)
    }

    fn inventory(&self) -> Option<&dyn coalescer_model::sink::Inventory> {
        Some(self)
    }

    fn outbox(&self) -> Option<Box<dyn Outbox + '_>> {
        Some(Box::new(crate::outbox::Tables(&self.0)))
    }

    fn holds(&self) -> Option<&dyn Holds> {
        Some(self)
    }

    fn likes_key_order(&self, table: &str) -> bool {
        table != BATCH_TABLE && self.0.mappings.get(table).is_none()
    }

    fn has_defaults(&self, table: &str) -> bool {
        self.0.mappings.has_defaults(table)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.0.mappings.node(&record.table)
    }
}

#[async_trait]
impl Inventory for SqliteSink {
    fn may_have_layout(&self, table: &str) -> bool {
        self.0.mappings.get(table).is_none()
    }

    fn holds_documents(&self) -> bool {
        true
    }

    async fn list(&self, visit: &mut (dyn FnMut(RecordId) + Send)) -> coalescer_model::Result<()> {
        let mut next = Some((String::new(), Cell::Integer(0), false));
        while let Some(after) = next {
            let rows = self.0.reader.run(|db| page(db, after).map_err(unavailable)).await?;
            rows.iter().flat_map(id).for_each(&mut *visit);
            next = rows.into_iter().nth(PAGE - 1);
        }
        Ok(())
    }
}

#[async_trait]
impl Holds for SqliteSink {
    fn batch_key(&self, records: &[&RecordId]) -> Result<Key> {
        Ok(holds::batch_key(records))
    }

    async fn book(&self, record: &RecordId, wants_holds: bool) -> Result<Book> {
        holds::book(&self.0, record, wants_holds).await
    }

    async fn sweep(&self) -> Result<bool> {
        holds::sweep(&self.0, self).await
    }
}
