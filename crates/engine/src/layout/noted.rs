//! The layouts as the store has them noted.
//!
//! An instance notes its split fields and chunked tables, and waits for one [`LEASE`] before it
//! writes to them. Every instance goes by a reading of the notes that is younger than that. So it
//! knows of a layout before it can meet a record that has it, however long it has been running.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use coalescer_model::{
    Error, Key, Name, Patch, RecordId, Rejection, Result, Text, Update, Value,
    sink::{Finding, Severity, Sink},
};
use coalescer_support::notes;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::split::is_part;

const UNSPLIT: &str = "this was accepted without the table's split setting; send the update anew";
pub const LEASE: Duration = Duration::from_millis(500);
/// The note whose field of the same name is the set of all entries, as JSON.
const INDEX: &str = "layouts";
/// The field of a split's own note.
const PARTS: &str = "parts";

/// A table and its split field, or else a table with chunked values.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry(pub Text, pub Option<Text>);

impl Entry {
    /// From the key of a note.
    pub fn of(parts: &[Key]) -> Option<Self> {
        match parts {
            [Key::Text(table)] => Some(Self(table.clone(), None)),
            [Key::Text(table), Key::Text(field)] => Some(Self(table.clone(), Some(field.clone()))),
            _ => None,
        }
    }
}

/// Each with the number of records that its field is split into, or 0.
pub type Entries = BTreeMap<Entry, i64>;

pub struct Noted {
    /// Those of this instance's settings.
    own: Entries,
    /// The splits that the store has, and the settings lack.
    lacking: RwLock<Entries>,
    lacks_any: AtomicBool,
    /// When the last reading of the notes began.
    read_at: Mutex<Option<Instant>>,
    reading: tokio::sync::Mutex<()>,
}

pub fn index_id() -> RecordId {
    notes::id(INDEX)
}

async fn index(sink: &dyn Sink) -> Result<BTreeSet<Entry>> {
    let members = match notes::read(sink, INDEX).await?.get(INDEX) {
        Some(Value::Set(members)) => Vec::from_iter(members.iter().cloned()),
        Some(Value::List(items)) => items.iter().filter_map(Value::to_member).collect(),
        _ => Vec::new(),
    };
    Ok(members.iter().filter_map(|it| serde_json::from_str(&it.to_text()).ok()).collect())
}

async fn noted_parts(sink: &dyn Sink, table: &Text, field: &Text) -> Result<Option<i64>> {
    Ok(notes::read(sink, (table.clone(), field.clone())).await?.int(PARTS))
}

fn splits(entries: &Entries) -> impl Iterator<Item = (&Text, &Text, i64)> {
    entries.iter().filter_map(|(Entry(table, field), &count)| Some((table, field.as_ref()?, count)))
}

fn changes(patch: &Patch, field: &Text) -> bool {
    let field = Name::Text(field.clone());
    patch.pieces().any(|piece| piece.fields.get(&field).is_some())
}

fn mismatch(field: &Text, found: i64, count: i64) -> String {
    format!(
        "the store holds field {field:?} in {found} records, not {count}; the number cannot change, so set it to {found}"
    )
}

fn lack(table: &Text, field: &Text, count: i64) -> String {
    format!(
        "the store holds field {field:?} in {count} records, and this instance lacks that setting; \
         give [tables.{table}] split = {{ {field:?} = {count} }}"
    )
}

impl Noted {
    pub fn new(own: Entries) -> Self {
        let (lacking, lacks_any, read_at, reading) = Default::default();
        Self { own, lacking, lacks_any, read_at, reading }
    }

    pub fn lacks(&self, table: &str) -> bool {
        self.lacking.read().keys().any(|entry| *entry.0 == *table)
    }

    pub fn has_own(&self, table: &Text) -> bool {
        self.own.keys().any(|entry| entry.0 == *table)
    }

    /// Notes this instance's layouts. It fails where the store has a field split another way.
    pub async fn note_own(&self, sink: &dyn Sink) -> Result<()> {
        if self.own.is_empty() {
            return Ok(());
        }
        for (table, field, count) in splits(&self.own) {
            let found = notes::set_if_absent(sink, (table.clone(), field.clone()), PARTS, count);
            if let Some(found) = found.await?.as_i64().filter(|&found| found != count) {
                let why = mismatch(field, found, count);
                return Err(Error::config(format_args!("tables.{table}: {why}")));
            }
        }
        let listed = index(sink).await?;
        let new = self.own.keys().filter(|entry| !listed.contains(entry));
        let new = Vec::from_iter(new.filter_map(|entry| serde_json::to_string(entry).ok()));
        if new.is_empty() {
            return Ok(());
        }
        notes::write(sink, Update::new(index_id()).add(INDEX, new)).await
    }

    /// Whether the last reading began within a lease before this time.
    pub fn is_fresh(&self, at: Instant) -> bool {
        self.read_at.lock().is_some_and(|read_at| read_at + LEASE > at)
    }

    /// Reads the notes, unless that is fresh. `found` are the entries that the index may lack.
    pub async fn refresh(&self, sink: &dyn Sink, found: &BTreeSet<Entry>) -> Result<()> {
        let called = Instant::now();
        let _turn = self.reading.lock().await;
        if self.is_fresh(called) {
            return Ok(());
        }
        let (started, mut lacking) = (Instant::now(), Entries::new());
        for entry in index(sink).await?.union(found).filter(|it| !self.own.contains_key(it)) {
            match entry {
                Entry(table, None) => {
                    sink.inventory().iter().for_each(|it| it.expect_chunks(table))
                }
                Entry(table, Some(field)) => {
                    let count = noted_parts(sink, table, field).await?;
                    lacking.extend(count.map(|count| (entry.clone(), count)));
                }
            }
        }
        self.lacks_any.store(!lacking.is_empty(), Relaxed);
        *self.lacking.write() = lacking;
        *self.read_at.lock() = Some(started);
        Ok(())
    }

    /// Refuses a read that would leave out a split field.
    pub fn check_read(&self, record: &RecordId) -> Result<()> {
        match splits(&self.lacking.read()).find(|(table, ..)| **table == record.table) {
            Some((table, field, count)) => Err(Error::config(lack(table, field, count))),
            None => Ok(()),
        }
    }

    /// Refuses a patch that should have gone to the records of a split field too.
    #[inline]
    pub fn check_patch(&self, record: &RecordId, patch: &Patch) -> Result<(), Rejection> {
        if !self.lacks_any.load(Relaxed) || is_part(&record.key) {
            return Ok(());
        }
        let is_here = |(table, ..): &(&Text, &Text, i64)| **table == record.table;
        for (table, field, count) in splits(&self.lacking.read()).filter(is_here) {
            if patch.pieces().any(|piece| piece.delete || !piece.is_timeless()) {
                return Err(Rejection::new(lack(table, field, count)));
            } else if changes(patch, field) {
                return Err(Rejection::new(lack(table, field, count)).at(field.clone()));
            }
        }
        Ok(())
    }

    /// Likewise for a flush, which may have been accepted before this instance got the setting.
    #[inline]
    pub fn check_flush(&self, record: &RecordId, patch: &Patch) -> Result<(), Rejection> {
        let is_whole = |(table, field, _): &(&Text, &Text, i64)| {
            **table == record.table && changes(patch, field) && !is_part(&record.key)
        };
        match splits(&self.own).find(is_whole) {
            Some((_, field, _)) => Err(Rejection::new(UNSPLIT).at(field.clone())),
            None => self.check_patch(record, patch),
        }
    }

    /// Compares this instance's splits with the store's, and notes nothing.
    pub async fn inspect(&self, sink: &dyn Sink) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (table, field, count) in splits(&self.own) {
            let (severity, message) = match noted_parts(sink, table, field).await {
                Ok(Some(found)) if found != count => {
                    (Severity::Failure, mismatch(field, found, count))
                }
                Ok(Some(_)) => {
                    (Severity::Fine, format!("field {field:?} is in {count} records, as set"))
                }
                Ok(None) => (
                    Severity::Fine,
                    format!("the first start will split field {field:?} {count} ways"),
                ),
                Err(error) => (
                    Severity::Risk,
                    format!(
                        "the split of field {field:?} was not compared: {error}; check again once {} can be read",
                        notes::TABLE
                    ),
                ),
            };
            findings.push(Finding::new(severity, format_args!("tables.{table}"), message));
        }
        findings
    }
}
