//! Keeps a sink from using a store whose fields are split into another number of records.
//!
//! The first instance to reach the store notes the numbers there, and every later one compares.

use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::{
    Error, RecordId, Result,
    model::{Name, Text},
    sink::{
        Finding, Flush, Outcome, Patch, Rejection, Severity, Sink, Snapshot, async_trait,
        notes::{self, TABLE},
        support::failed,
    },
};

type Splits = Vec<(Text, Vec<(Name, u16)>)>;

struct Guarded {
    sink: Arc<dyn Sink>,
    splits: Splits,
    verified: OnceCell<()>,
}

pub fn wrap(sink: Arc<dyn Sink>, splits: Splits) -> Arc<dyn Sink> {
    if splits.is_empty() {
        sink
    } else {
        Arc::new(Guarded { sink, splits, verified: OnceCell::new() })
    }
}

impl Guarded {
    async fn verify(&self) -> Result<()> {
        let compare_all = async || {
            for (table, fields) in &self.splits {
                for (field, count) in fields {
                    self.compare(table, field, (*count).into()).await?;
                }
            }
            Ok(())
        };
        self.verified.get_or_try_init(compare_all).await.copied()
    }

    async fn compare(&self, table: &Text, field: &Name, count: i64) -> Result<()> {
        let key = (table.clone(), field.to_text());
        let found = notes::set_if_absent(&*self.sink, key, "parts", count).await?.as_i64();
        found.filter(|&found| found != count).map_or(Ok(()), |found| {
            Err(Error::config(format_args!("tables.{table}: {}", mismatch(field, found, count))))
        })
    }

    /// Compares, and notes nothing.
    async fn look(&self, table: &Text, field: &Name, count: i64) -> Finding {
        let found = notes::read(&*self.sink, (table.clone(), field.to_text())).await;
        let (severity, message) = match found.map(|note| note.int("parts")) {
            Ok(Some(found)) if found != count => (Severity::Failure, mismatch(field, found, count)),
            Ok(Some(_)) => (Severity::Fine, format!("field {field} is in {count} records, as set")),
            Ok(None) => {
                (Severity::Fine, format!("the first start will split field {field} {count} ways"))
            }
            Err(error) => (
                Severity::Risk,
                format!(
                    "the split of field {field} was not compared: {error}; check again once {TABLE} can be read"
                ),
            ),
        };
        Finding::new(severity, format_args!("tables.{table}"), message)
    }
}

fn mismatch(field: &Name, found: i64, count: i64) -> String {
    format!(
        "the store holds field {field} in {found} records, not {count}; the number cannot change, so set it to {found}"
    )
}

#[async_trait]
impl Sink for Guarded {
    fn name(&self) -> String {
        self.sink.name()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        match self.verify().await {
            Ok(()) => self.sink.write(flushes).await,
            Err(error) => failed(&error, flushes),
        }
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.verify().await?;
        self.sink.read(record, writers).await
    }

    async fn read_any(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.verify().await?;
        self.sink.read_any(record, writers).await
    }

    async fn check(&self) -> Result<()> {
        self.sink.check().await?;
        self.verify().await
    }

    async fn inspect(&self) -> Vec<Finding> {
        let mut findings = self.sink.inspect().await;
        for (table, fields) in &self.splits {
            for (field, count) in fields {
                findings.push(self.look(table, field, (*count).into()).await);
            }
        }
        findings
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.sink.prepare(record, patch)
    }

    async fn relearn(&self, table: &str) -> bool {
        self.sink.relearn(table).await
    }

    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        self.sink.respell(record, patch)
    }

    fn has_defaults(&self, table: &str) -> bool {
        self.sink.has_defaults(table)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.sink.node(record)
    }

    fn shard(&self, record: &RecordId) -> u16 {
        self.sink.shard(record)
    }
}

#[cfg(all(test, feature = "sqlite"))]
mod tests {
    use super::*;
    use crate::{Config, sink::SqliteSink};

    #[tokio::test]
    async fn an_inspection_reports_another_split_and_notes_none() {
        let directory = tempfile::tempdir().unwrap();
        let store = SqliteSink::new(directory.path().join("store.db"), &Config::default());
        let store: Arc<dyn Sink> = Arc::new(store.unwrap());
        store.check().await.unwrap();
        let guarded = |n| wrap(store.clone(), vec![("posts".into(), vec![("fans".into(), n)])]);
        let verdict = async |n| guarded(n).inspect().await.pop().unwrap();
        assert_eq!(verdict(8).await.severity, Severity::Fine);
        guarded(4).check().await.unwrap();
        assert_eq!(verdict(4).await.severity, Severity::Fine);
        let Finding { severity, subject, message } = verdict(8).await;
        assert_eq!((severity, &*subject), (Severity::Failure, "tables.posts"));
        assert!(message.contains("in 4 records, not 8"), "{message}");
    }
}
