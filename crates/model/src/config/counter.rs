//! Counts and sums that follow the rows of a SQL table.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::Table;

/// One `[[counters]]` section.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Counter {
    /// The SQL table whose rows are counted, as `table` or `schema.table`.
    pub from: String,
    /// A condition in SQL on such a row's own columns. Rows that fail it do not count.
    #[serde(rename = "where")]
    pub filter: Option<String>,
    /// The mapped table that holds the counts.
    pub table: String,
    /// The columns of `from` that make that table's key.
    pub key: Vec<String>,
    /// The field that holds the number of rows.
    pub count: Option<String>,
    /// The fields that hold sums, each with the column of `from` that it sums.
    pub incr: BTreeMap<String, String>,
    /// Keeps other programs from overwriting these fields.
    pub guard: bool,
}

impl Default for Counter {
    fn default() -> Self {
        Self {
            from: String::new(),
            filter: None,
            table: String::new(),
            key: Vec::new(),
            count: None,
            incr: BTreeMap::new(),
            guard: true,
        }
    }
}

impl Counter {
    /// Each with the column that it sums, or `None` for the count.
    #[doc(hidden)]
    pub fn fields(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let sums = self.incr.iter().map(|(field, column)| (&**field, Some(&**column)));
        self.count.iter().map(|field| (&**field, None)).chain(sums)
    }
}

/// A counter's table needs no section of its own if its key is `id`.
pub(super) fn imply_tables(counters: &[Counter], tables: &mut BTreeMap<String, Table>) {
    for counter in counters.iter().filter(|it| it.key.len() == 1 && !it.table.is_empty()) {
        let table = tables.entry(counter.table.clone()).or_default();
        if table.key.is_empty() {
            table.key = vec!["id".into()];
        }
    }
}

pub(super) fn check(counters: &[Counter], tables: &BTreeMap<String, Table>) -> Result<(), String> {
    let mut kept = BTreeSet::new();
    for counter @ Counter { from, table, key, .. } in counters {
        if from.is_empty() || table.is_empty() || key.is_empty() || counter.fields().count() == 0 {
            return Err("each needs from, table, key, and count or incr".into());
        }
        if tables.get(table).is_none_or(|it| it.key.len() != key.len()) {
            return Err(format!("give [tables.{table}] a key with a column for each of {key:?}"));
        }
        if let Some((field, _)) = counter.fields().find(|(field, _)| !kept.insert((table, *field)))
        {
            return Err(format!("{field:?} of {table:?} is declared twice"));
        }
    }
    Ok(())
}
