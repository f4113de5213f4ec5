//! PostgreSQL: a JSONB table of the sink's own, or typed columns of the user's tables.

mod batch;
mod catalogue;
mod cells;
mod failure;
mod own;
mod pool;
mod read;
mod rows;
mod table;
mod transaction;
mod url;

use std::sync::Arc;

use tokio::sync::OnceCell;

#[cfg(feature = "cli")]
pub(crate) use self::failure::unavailable;
pub(crate) use self::url::Address;
use self::{
    own::Sweeper,
    pool::{Lease, Pool, Purpose},
    table::Table,
};
use super::{
    Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait,
    sql::{self, Mapped, Mappings, Schema},
};
use crate::{Config, ErrorKind, Key, RecordId, Result};

pub struct PostgresSink {
    name: String,
    pool: Pool,
    mappings: Mappings,
    has_tables: OnceCell<()>,
    sweeper: Sweeper,
}

/// A table as it was learned before this call, and so may have been altered since.
type Remembered<'a> = Option<&'a Mapped>;

impl PostgresSink {
    pub fn new(url: &str, config: &Config) -> Result<Self> {
        let (address, mappings) = (Address::parse(url, &config.sink_tls)?, Mappings::new(config));
        let nodes = 1 + mappings.iter().len();
        Ok(Self {
            name: address.name.clone(),
            pool: Pool::new(address, config, nodes)?,
            mappings,
            has_tables: OnceCell::new(),
            sweeper: Sweeper::default(),
        })
    }

    async fn lease(&self, node: u64, purpose: Purpose) -> Result<Lease<'_>> {
        let lease = self.pool.lease(node, purpose).await?;
        self.has_tables.get_or_try_init(|| own::create_tables(&lease)).await?;
        Ok(lease)
    }

    async fn table(&self, lease: &Lease<'_>, name: &str) -> Result<(Table, Remembered<'_>)> {
        let Some(mapped) = self.mappings.get(name) else { return Ok((Table::documents(), None)) };
        Ok(match mapped.fresh_schema() {
            Some(schema) => (Table::mapped(schema), Some(mapped)),
            None => (Table::mapped(catalogue::learn(lease, mapped).await?), None),
        })
    }

    /// Answers flushes of one node. Those that an error leaves unanswered were not applied.
    async fn write_node(&self, flushes: &[Flush], outcomes: &mut [Option<Outcome>]) -> Result<()> {
        let Some(record) = flushes.first().map(Flush::record) else { return Ok(()) };
        let lease = self.lease(self.node(record), Purpose::Write).await?;
        let (table, remembered) = self.table(&lease, &record.table).await?;
        let written = batch::write(&lease, &table, flushes, outcomes).await;
        written.inspect_err(|_| remembered.into_iter().for_each(Mapped::mark_stale))?;
        // A refusal is final only under the table's present definition.
        let is_refused = |it: &Option<Outcome>| matches!(it, Some(Outcome::Rejected(_)));
        if let Some(mapped) = remembered.filter(|_| outcomes.iter().any(is_refused)) {
            let learned = catalogue::learn(&lease, mapped).await;
            if learned.as_ref() != Ok(&table.schema) {
                outcomes.iter_mut().filter(|it| is_refused(it)).for_each(|it| *it = None);
                batch::write(&lease, &Table::mapped(learned?), flushes, outcomes).await?;
            }
        }
        self.sweeper.sweep(lease, flushes.len()).await;
        Ok(())
    }

    async fn learn(&self, mapped: &Mapped, purpose: Purpose) -> Result<Arc<Schema>> {
        let lease = self.lease(mapped.node, purpose).await?;
        catalogue::learn(&lease, mapped).await.inspect(|_| lease.release())
    }
}

#[async_trait]
impl Sink for PostgresSink {
    fn name(&self) -> String {
        self.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let mut all = Vec::with_capacity(flushes.len());
        for flushes in flushes.chunk_by(|a, b| self.node(a.record()) == self.node(b.record())) {
            let mut outcomes = vec![None; flushes.len()];
            let unanswered = match self.write_node(flushes, &mut outcomes).await {
                Ok(()) => Outcome::Busy,
                Err(error) => Outcome::Unavailable(error.to_string()),
            };
            all.extend(outcomes.into_iter().map(|it| it.unwrap_or_else(|| unanswered.clone())));
        }
        all
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let lease = self.lease(self.node(record), Purpose::Read).await?;
        let (table, remembered) = self.table(&lease, &record.table).await?;
        let snapshot = match (read::read(&lease, &table, record, writers).await, remembered) {
            // A column may have been dropped.
            (Err(error), Some(mapped))
                if error.kind() == ErrorKind::Unavailable && !lease.is_stalled() =>
            {
                let table = Table::mapped(catalogue::learn(&lease, mapped).await?);
                read::read(&lease, &table, record, writers).await
            }
            (snapshot, _) => snapshot,
        };
        snapshot.inspect(|_| lease.release())
    }

    async fn check(&self) -> Result<()> {
        let lease = self.lease(0, Purpose::Write).await?;
        let mut errors = own::check(&lease, self.mappings.iter().len() > 0).await?;
        lease.release();
        for mapped in self.mappings.iter() {
            let schema = self.learn(mapped, Purpose::Write).await;
            errors.extend(schema.and_then(|schema| catalogue::review(mapped, &schema)).err());
        }
        sql::report(errors)
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        let has_nul = |part: &Key| matches!(part, Key::Text(text) if text.contains('\0'));
        if record.table.contains('\0') || record.key.parts().iter().any(has_nul) {
            return Err(Rejection::new(format_args!("key: {}", cells::NO_NUL)));
        }
        let is_short = matches!(record.key, Key::Int(_))
            || matches!(&record.key, Key::Text(text) if text.len() <= table::KEY_BYTES);
        if !is_short
            && self.mappings.get(&record.table).is_none()
            && table::spell_key(&record.key).0.len() > table::KEY_BYTES
        {
            return Err(Rejection::new(format_args!(
                "key: PostgreSQL's index holds {} bytes of it",
                table::KEY_BYTES
            )));
        }
        cells::refuse_nul(&patch.fields)?;
        self.mappings.prepare(record, patch)
    }

    async fn relearn(&self, table: &str) -> bool {
        let Some(mapped) = self.mappings.get(table) else { return false };
        mapped.relearning.run(self.learn(mapped, Purpose::Read)).await
    }

    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        self.mappings.respell(record, patch)
    }

    fn has_defaults(&self, table: &str) -> bool {
        self.mappings.has_defaults(table)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.mappings.node(&record.table)
    }
}
