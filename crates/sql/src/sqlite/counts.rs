//! Increments of one column, as upserts that need no read.

use coalescer_model::{Flush, Name, Value};
use rusqlite::Connection;

use super::Failure;
use crate::shared::{Column, ColumnType, Initial, Schema, quote};

/// So many increments go in one statement, which costs SQLite half as much as one for each.
pub const RUN: usize = 32;

/// An upsert first tries to insert, which triggers would see, and which can use up a rowid.
pub fn may_upsert(schema: &Schema) -> bool {
    let is_rowid = |it: &Column| it.initial == Initial::Varies && it.kind == ColumnType::Integer;
    schema.creates_rows() && !schema.traits.has_triggers && !schema.fields.values().any(is_rowid)
}

/// The field's column and what a new row has there, if both are integers.
pub fn column<'a>(schema: &'a Schema, field: &Name) -> Option<(&'a Column, i64)> {
    let column = schema.column(field).ok().filter(|_| schema.backing(field).is_none())?;
    match (&column.kind, &column.initial) {
        (ColumnType::Integer, Initial::Null) => Some((column, 0)),
        (ColumnType::Integer, Initial::Constant(Value::Int(start))) => Some((column, *start)),
        _ => None,
    }
}

pub fn are_many(flushes: &[Flush]) -> bool {
    flushes.len() >= RUN && flushes.iter().all(|flush| flush.patch().as_count().is_some())
}

/// A statement of several rows keeps the pages that it changes, by default in a temporary file,
/// for which a container may have no place. Other work keeps that default, since it can be large.
pub fn in_memory<T>(
    db: &mut Connection,
    work: impl FnOnce(&mut Connection) -> Result<T, Failure>,
) -> Result<T, Failure> {
    db.execute_batch("PRAGMA temp_store = MEMORY")?;
    let done = work(db);
    // The work may be committed by now, so nothing must pass for its failure.
    let _ = db.execute_batch("PRAGMA temp_store = DEFAULT");
    done
}

/// The field, if the first [`RUN`] are different flushes that only add to that.
pub fn run_of(flushes: &[Flush]) -> Option<&Name> {
    let (field, _) = flushes.first()?.patch().as_count()?;
    let follows = |pair: &[Flush]| {
        pair[0].id() < pair[1].id() && pair[1].patch().as_count().is_some_and(|it| it.0 == field)
    };
    flushes.get(..RUN)?.windows(2).all(follows).then_some(field)
}

/// For each row, its parameters are the value of a new row, and then the key. It passes over a row
/// whose sum would be no integer: SQLite makes a float of one that overflows.
pub fn sql(schema: &Schema, column: &Column, rows: usize) -> String {
    let (table, n) = (&schema.name, quote(&column.name));
    let names = Vec::from_iter(schema.key.iter().map(|it| quote(&it.name))).join(", ");
    let collated = |it: &Column| {
        format!("{} COLLATE {}", quote(&it.name), it.collation.as_deref().unwrap_or("BINARY"))
    };
    let key = match &schema.key[..] {
        [only] if only.kind == ColumnType::Integer => quote(&only.name),
        key => Vec::from_iter(key.iter().map(collated)).join(", "),
    };
    let values = vec![format!("(?{})", ", ?".repeat(schema.key.len())); rows].join(", ");
    let by = match column.initial {
        Initial::Constant(Value::Int(start)) if start != 0 => format!("(excluded.{n} - ({start}))"),
        _ => format!("excluded.{n}"),
    };
    format!(
        "INSERT OR ABORT INTO {table} AS t ({n}, {names}) VALUES {values} ON CONFLICT ({key})
         DO UPDATE SET {n} = coalesce(t.{n}, 0) + {by}
         WHERE typeof(t.{n}) IN ('integer', 'null') AND typeof(coalesce(t.{n}, 0) + {by}) = 'integer'"
    )
}
