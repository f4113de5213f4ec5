//! Aerospike: a table is a set and a field is a bin. Each flush is one `operate` with its fence.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod batch;
pub mod cluster;
mod codes;
mod counters;
mod fence;
mod holds;
mod info;
mod inspect;
mod limits;
mod native;
mod number;
mod parts;
mod peers;
mod place;
mod rewrite;
pub mod settings;
mod value;
mod write;

use std::{collections::BTreeMap, sync::Arc};

use aerospike::{BatchOperation, BatchWritePolicy, Bins, ResultCode, Value as Stored};
use coalescer_model::{
    Config, Error, Flush, Key, Outcome, Patch, RecordId, Rejection, Result,
    book::Book,
    config::{KeyType, Table},
    no_other,
    sink::{
        Finding, Sink, Snapshot, async_trait, failed,
        holds::{Holds, Usage},
        names,
    },
};
use coalescer_support::agenda::Agenda;
use futures::future::try_join;

use self::{
    cluster::{Cluster, Lazy},
    limits::Limits,
    settings::Settings,
};

pub const PARTS_SET: &str = "coalescer_parts";
pub struct AerospikeSink {
    settings: Settings,
    tables: BTreeMap<String, Table>,
    warnings: Vec<&'static str>,
    cluster: Lazy,
    usage: Usage,
    agenda: Agenda,
}

impl AerospikeSink {
    pub fn new(url: &str, config: &Config) -> Result<Self> {
        let warnings = settings::warnings(config);
        warnings.iter().for_each(|warning| tracing::warn!("aerospike: {warning}"));
        Ok(Self {
            settings: Settings::new(url, config)?,
            tables: config.tables.clone(),
            warnings,
            cluster: Lazy::default(),
            usage: Usage::new(config),
            agenda: Agenda::default(),
        })
    }

    async fn cluster(&self) -> Result<&Arc<Cluster>> {
        self.cluster.connect(&self.settings).await
    }

    fn key(&self, record: &RecordId) -> Result<aerospike::Key> {
        let key = match &record.key {
            Key::Int(number) => Stored::Int(*number),
            Key::Text(text) => Stored::String(text.to_string()),
            Key::Bytes(bytes) => Stored::Blob(bytes.to_vec()),
            composite => Stored::String(composite.to_string()),
        };
        aerospike::Key::new(&self.settings.namespace, &*record.table, key).map_err(Error::invalid)
    }

    async fn read_found(&self, record: &RecordId) -> Result<rewrite::Found> {
        // A login that is refused now is no fault of the caller's.
        let (cluster, key) = (self.cluster().await.map_err(Error::unavailable)?, self.key(record)?);
        let _turn = cluster.turn_to_read(&key).await;
        let answer = cluster.read(&self.settings.read, &[(&key, Bins::All)]).await.pop();
        match answer.map(|answer| self.found(answer)) {
            Some(Ok(found)) => Ok(found),
            Some(Err(Outcome::Rejected(why))) => Err(why.into()),
            Some(Err(Outcome::Unavailable(why))) => Err(Error::unavailable(why)),
            _ => Err(Error::unavailable("Aerospike: the record is busy")),
        }
    }

    fn policy(&self, record: &RecordId) -> BatchWritePolicy {
        let send_key = self.tables.get(&*record.table).is_some_and(|table| table.send_key);
        BatchWritePolicy { send_key, ..self.settings.write.clone() }
    }
}

/// Aerospike keeps a digest in place of each key, so its notes cannot be listed.
#[async_trait]
impl coalescer_model::sink::Inventory for AerospikeSink {
    async fn may_read_notes(&self) -> Result<bool> {
        let (cluster, key) =
            (self.cluster().await?, self.key(&coalescer_support::notes::id("any"))?);
        let mut rows = [BatchOperation::read(&Default::default(), key, Bins::None)];
        let failure = cluster.client.batch(&self.settings.read, &mut rows).await.err();
        // Any other failure shows when a note is read.
        let mut errors = rows[0].error().into_iter().chain(&failure);
        Ok(!errors.any(|error| error.matches(&[ResultCode::RoleViolation]))
            && rows[0].result_code() != Some(ResultCode::RoleViolation))
    }
}

#[async_trait]
impl Sink for AerospikeSink {
    fn name(&self) -> String {
        self.settings.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        self.write_all(flushes).await.unwrap_or_else(|error| failed(&error, flushes))
    }

    async fn read(&self, record: &RecordId, _: &[u64]) -> Result<Snapshot> {
        self.read_found(record).await.map(rewrite::Found::into_snapshot)
    }

    async fn check(&self) -> Result<()> {
        // Side by side, since the client may wait seconds for a peer that it cannot reach.
        let (_, silent) = try_join(self.cluster(), peers::silent(&self.settings)).await?;
        silent.iter().for_each(|why| tracing::warn!("{why}"));
        Ok(())
    }

    async fn inspect(&self) -> Vec<Finding> {
        self.findings().await
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        if record.table.len() > 63 || record.table.bytes().any(|byte| b"\0:;".contains(&byte)) {
            return Err(Rejection::new(
                "table: a set's name has at most 63 bytes, and no colon, semicolon or NUL",
            ));
        }
        if &*record.table == PARTS_SET {
            return Err(Rejection::new("table: this set holds the parts of chunked values"));
        }
        let table = self.tables.get(&*record.table);
        match table.and_then(|table| table.key_type) {
            Some(KeyType::Integer) => names::unify_digits(&mut record.key),
            Some(KeyType::Text) => names::spell_digits(&mut record.key),
            None => {}
            _ => no_other(),
        }
        if let Key::Composite(_) = record.key {
            record.key = record.key.to_string().into();
        }
        patch.fields.iter().map(|(name, _)| name).chain(patch.asked_fields()).try_for_each(
            |name| {
                let why = match &*name.to_text() {
                    bin if bin == self.settings.section.fence_bin => "the fence has this name",
                    holds::BIN => "the record's holds have this name",
                    bin if !(1..=15).contains(&bin.len()) || bin.contains('\0') => {
                        "a bin's name has 1 to 15 bytes, and no NUL"
                    }
                    _ => return Ok(()),
                };
                Err(Rejection::new(why).at(name.clone()))
            },
        )?;
        let chunk_above = table.and_then(|table| table.chunk_above);
        let check = |limits: &Limits| limits.check(&record.table, patch, chunk_above);
        self.cluster.get().map_or_else(|| check(&Limits::default()), |it| it.limits(check))
    }

    async fn relearn(&self, _: &str) -> bool {
        let Some(cluster) = self.cluster.get() else { return false };
        cluster.relearn().await
    }

    fn inventory(&self) -> Option<&dyn coalescer_model::sink::Inventory> {
        Some(self)
    }

    fn holds(&self) -> Option<&dyn Holds> {
        Some(self)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.cluster
            .get()
            .zip(self.key(record).ok())
            .map_or(0, |(cluster, key)| cluster.master(&key))
    }
}

#[async_trait]
impl Holds for AerospikeSink {
    fn batch_key(&self, _: &[&RecordId]) -> Result<Key> {
        Err(Error::invalid(
            "Aerospike writes each record by itself, so it cannot judge an atomic batch; set \
             answers = \"local\" on its tables",
        ))
    }

    async fn book(&self, record: &RecordId, wants_holds: bool) -> Result<Book> {
        match wants_holds || self.agenda.is_used(self, &self.usage).await? {
            true => Ok(self.read_found(record).await?.holds()?.book()),
            false => Ok(Book::default()),
        }
    }

    async fn sweep(&self) -> Result<bool> {
        self.agenda.sweep(self, &self.usage).await
    }
}
