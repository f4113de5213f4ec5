//! Large text and bytes in parts, for stores that one large value would stall or not fit.
//!
//! The parts are written first, under names of their own. Then the flush goes to the store as any
//! other does, with a manifest in place of the value. Then the parts of what it replaced are
//! removed. Only then does it count as stored, so after a crash its resend finishes the work.

mod ledger;
mod manifest;
mod tidy;

use std::{collections::HashMap, sync::Arc, time::Duration};

use coalescer_model::{
    Config, Error, Flush, Name, Outcome, Patch, Record, RecordId, Result,
    config::{Kind, Table},
    sink::{Inventory, Sink, Snapshot, async_trait, cells::Cells},
};
use coalescer_support::clock::wall_clock;
use futures::{StreamExt, stream};
use parking_lot::RwLock;

use self::{
    ledger::Hold,
    manifest::{Large, Manifest},
    tidy::{LEDGER, PARTS_AT_ONCE, Tidying},
};

/// A manifest takes less than a tenth of this.
const LEAST_ABOVE: u64 = 1024;
/// No value is longer.
const NONE: u64 = u64::MAX;
/// Records of one batch whose parts are seen to at once.
const RECORDS_AT_ONCE: usize = 32;
/// How often a read is tried while its value is being replaced, or a part is busy.
const READS: usize = 100;
const PAUSE: Duration = Duration::from_millis(20);

struct Chunked<S> {
    store: S,
    /// The `chunk_above` of each table that has one. One that only other instances chunk has [`NONE`].
    tables: RwLock<HashMap<String, u64, foldhash::fast::RandomState>>,
}

/// The store as a sink that keeps large values in parts, where a table asks for that, and reads
/// and removes such values wherever it meets them.
pub fn wrap(store: impl Cells + Inventory, config: &Config) -> Result<Arc<dyn Sink>> {
    let mut tables = HashMap::default();
    for (name, table) in &config.tables {
        let Some(above) = table.chunk_above else { continue };
        if let Some(why) = objection(table, above) {
            return Err(Error::config(format_args!("tables.{name}: chunk_above {why}")));
        }
        tables.insert(name.clone(), above);
    }
    Ok(Arc::new(Chunked { store, tables: RwLock::new(tables) }))
}

fn objection(table: &Table, above: u64) -> Option<&'static str> {
    let holds_text = matches!(table.kind, None | Some(Kind::Hash | Kind::Counter));
    let objections = [
        (above < LEAST_ABOVE, "is at least 1KiB"),
        (!holds_text, "needs a hash or a string, since only a field's own value is chunked"),
        (
            table.plain_delete,
            "cannot go with plain_delete, under which a late flush could bring back a value \
             whose parts are gone",
        ),
    ];
    objections.into_iter().find_map(|(applies, why)| applies.then_some(why))
}

/// One flush on its way.
struct Job<'a> {
    given: &'a Flush,
    /// With manifests in place of `large`.
    sent: Flush,
    large: Vec<Large>,
    hold: Option<Hold>,
    /// Whether parts may be left over, or with the wrong expiry, once it is settled.
    needs_tidying: bool,
    outcome: Option<Outcome>,
}

impl<'a> Job<'a> {
    fn new(given: &'a Flush, above: Option<u64>) -> Self {
        let Some(above) = above else {
            let (sent, large) = (given.clone(), Vec::new());
            return Self { given, sent, large, hold: None, needs_tidying: false, outcome: None };
        };
        let (sent, large) = manifest::take_large(given, above);
        let hold = Hold::of(given, &large, wall_clock());
        let replaces =
            |piece: &Patch| piece.delete || piece.fields.iter().any(|(_, it)| it.is_constant());
        let needs_tidying =
            hold.is_some() || given.cancels().is_some() || given.patch().pieces().any(replaces);
        Self { given, sent, large, hold, needs_tidying, outcome: None }
    }

    async fn tidy(&self, store: &dyn Cells, hold: Option<Hold>) -> Result<(), Outcome> {
        Tidying { store, flush: &self.sent, large: &self.large }.run(hold).await
    }

    async fn begin(&mut self, store: &dyn Cells) {
        self.outcome = self.tidy(store, self.hold).await.err().map(|failure| match failure {
            // Whatever became of a part, the record is unchanged.
            Outcome::InDoubt(why) => Outcome::Unavailable(why),
            other => other,
        });
    }

    /// A rejected flush keeps its parts until the flush that cancels it is settled.
    fn is_ready_to_finish(&self) -> bool {
        self.needs_tidying && self.outcome.as_ref().is_some_and(Outcome::is_stored)
    }

    async fn finish(&mut self, store: &dyn Cells) {
        let why = match self.tidy(store, None).await {
            Ok(()) => return,
            // No resend would do better. The list still names the parts, for a later flush.
            Err(Outcome::Rejected(why)) => {
                let RecordId { table, key, .. } = self.given.record();
                return tracing::warn!(?table, key = %key.masked(), "old parts of a value are left: {why}");
            }
            Err(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => why,
            Err(_) => "they are busy".into(),
        };
        self.outcome = Some(Outcome::InDoubt(format!("a value's parts are not tidied yet: {why}")));
    }
}

impl<S: Cells> Chunked<S> {
    fn above(&self, record: &RecordId) -> Option<u64> {
        self.tables.read().get(&*record.table).copied()
    }

    /// Whether the record has no list of parts, so that what looks like a manifest is plain text.
    async fn has_no_parts(&self, record: &RecordId) -> Result<bool> {
        Ok(self.read_parts(record, &[LEDGER.into()]).await?.iter().all(Option::is_none))
    }

    /// Waits for parts that are busy, as those of a Redis slot are while it moves.
    async fn read_parts(
        &self,
        record: &RecordId,
        names: &[String],
    ) -> Result<Vec<Option<Vec<u8>>>> {
        for _ in 0..READS {
            match self.store.cells(record, names).await {
                Ok(parts) => return Ok(parts),
                Err(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => {
                    return Err(Error::unavailable(why));
                }
                Err(Outcome::Rejected(why)) => return Err(why.into()),
                Err(_) => tokio::time::sleep(PAUSE).await,
            }
        }
        Err(Error::unavailable("a part of the value is busy"))
    }

    /// The whole value, or `None` if a part is gone.
    async fn gather(&self, record: &RecordId, manifest: &Manifest) -> Result<Option<Vec<u8>>> {
        let mut data = Vec::with_capacity(manifest.bytes);
        for names in manifest.parts().chunks(PARTS_AT_ONCE) {
            for part in self.read_parts(record, names).await? {
                let Some(part) = part else { return Ok(None) };
                data.extend_from_slice(&part);
            }
        }
        Ok(Some(data).filter(|data| data.len() == manifest.bytes))
    }

    /// Puts each value in its manifest's place, up to the first that lacks a part, which it gives.
    async fn fill(&self, id: &RecordId, record: &mut Record) -> Result<Option<(Name, Manifest)>> {
        for (field, value) in &mut record.fields {
            let Some(manifest) = Manifest::of(value) else { continue };
            match self.gather(id, &manifest).await? {
                Some(data) => *value = manifest::restore(value, data),
                None => return Ok(Some((field.clone(), manifest))),
            }
        }
        Ok(None)
    }
}

#[async_trait]
impl<S: Cells + Inventory> Inventory for Chunked<S> {
    fn may_have_layout(&self, table: &str) -> bool {
        self.store.may_have_layout(table)
    }

    async fn may_read_notes(&self) -> Result<bool> {
        self.store.may_read_notes().await
    }

    async fn list(&self, visit: &mut (dyn FnMut(RecordId) + Send)) -> Result<()> {
        self.store.list(visit).await
    }

    fn expect_chunks(&self, table: &str) {
        if !self.tables.read().contains_key(table) {
            self.tables.write().entry(table.into()).or_insert(NONE);
        }
    }
}

fn has_manifest(record: &Record) -> bool {
    record.fields.values().any(|value| Manifest::of(value).is_some())
}

#[async_trait]
impl<S: Cells + Inventory> Sink for Chunked<S> {
    fn name(&self) -> String {
        self.store.name()
    }

    fn inner(&self) -> Option<&dyn Sink> {
        Some(&self.store)
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let above = |flush: &Flush| self.above(flush.record());
        if self.tables.read().is_empty() || flushes.iter().all(|flush| above(flush).is_none()) {
            return self.store.write(flushes).await;
        }
        let mut jobs = Vec::from_iter(flushes.iter().map(|flush| Job::new(flush, above(flush))));
        let held = Vec::from_iter(jobs.iter_mut().filter(|job| job.hold.is_some()));
        stream::iter(held).for_each_concurrent(RECORDS_AT_ONCE, |job| job.begin(&self.store)).await;

        let ready = Vec::from_iter(jobs.iter_mut().filter(|job| job.outcome.is_none()));
        let sent = Vec::from_iter(ready.iter().map(|job| job.sent.clone()));
        for (job, outcome) in ready.into_iter().zip(self.store.write(&sent).await) {
            job.given.report_as(&job.sent);
            job.outcome = Some(outcome);
        }

        let done = Vec::from_iter(jobs.iter_mut().filter(|job| job.is_ready_to_finish()));
        stream::iter(done)
            .for_each_concurrent(RECORDS_AT_ONCE, |job| job.finish(&self.store))
            .await;
        jobs.into_iter().filter_map(|job| job.outcome).collect()
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let mut lacking = None;
        for _ in 0..READS {
            let mut snapshot = self.store.read(record, writers).await?;
            if !has_manifest(&snapshot.record) || !self.store.may_have_layout(&record.table) {
                return Ok(snapshot);
            }
            let Some(found) = self.fill(record, &mut snapshot.record).await? else {
                self.expect_chunks(&record.table);
                return Ok(snapshot);
            };
            // Parts go only after their manifest has, so it cannot be read again.
            if lacking.replace(found.clone()) == Some(found.clone()) {
                if self.above(record).is_none() && self.has_no_parts(record).await? {
                    return Ok(snapshot);
                }
                return Err(Error::invalid(format_args!(
                    "the store has lost a part of the value in field {}; set or unset that field",
                    found.0
                )));
            }
        }
        Err(Error::unavailable("a chunked value is replaced faster than it can be read"))
    }

    async fn read_any(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        // A replica that lags may name parts that are gone.
        if self.above(record).is_none() {
            let snapshot = self.store.read_any(record, writers).await?;
            if !has_manifest(&snapshot.record) {
                return Ok(snapshot);
            }
        }
        self.read(record, writers).await
    }

    fn inventory(&self) -> Option<&dyn Inventory> {
        Some(self)
    }
}
