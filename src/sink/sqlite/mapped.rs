//! Rows of a table that the user already has.

use std::ops::ControlFlow;

use rusqlite::{Connection, ErrorCode, params_from_iter, types::Value as Cell};

use super::{Failure, cells};
use crate::{
    model::{Answer, Flush, Key, Patch, Record, Rejection, Value},
    sink::sql::{Column, ColumnType, Inputs, NO_ROW_CHANGED, Schema, quote},
};

/// One row's address: the condition and the values that find it.
struct Address {
    condition: String,
    key: Vec<Cell>,
}

/// Each column's quoted name, with the same text before and after it.
fn list<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    [before, after]: [&str; 2],
    between: &str,
) -> String {
    let mut list = String::with_capacity(64);
    for column in columns {
        let between = if list.is_empty() { "" } else { between };
        list.extend([between, before, &quote(&column.name), after]);
    }
    list
}

/// Without the table's name, SQLite would take a dropped column's name for a string.
fn select<'a>(schema: &'a Schema, columns: impl Iterator<Item = &'a Column>) -> String {
    let columns = list(columns, ["t.", ", "], "");
    format!("SELECT {columns}1 FROM {} AS t", schema.name)
}

/// Compares as the unique index does, which also lets SQLite use it.
fn condition(schema: &Schema, time_test: &str) -> String {
    let mut condition = String::with_capacity(64);
    for column in &schema.key {
        let test = if column.kind == ColumnType::Time { time_test } else { " = ?" };
        let collation = column.collation.as_deref().unwrap_or("BINARY");
        let and = if condition.is_empty() { "" } else { " AND " };
        condition.extend([and, &quote(&column.name), " COLLATE ", collation, test]);
    }
    condition
}

impl Address {
    fn new(db: &Connection, schema: &Schema, key: &Key, patch: &Patch) -> Result<Self, Failure> {
        let values = schema.key_values(key, patch)?;
        let has_time = values.iter().any(|value| matches!(value, Value::Time(_)));
        let stored = if has_time { Self::stored_spelling(db, schema, &values)? } else { None };
        let cells = schema.key.iter().zip(values).map(|(column, it)| cells::to_cell(column, it));
        Ok(Self {
            condition: condition(schema, " = ?"),
            key: stored.unwrap_or_else(|| cells.collect()),
        })
    }

    /// The key as its row spells it. Times are text, and not everyone writes them alike.
    fn stored_spelling(
        db: &Connection,
        schema: &Schema,
        key: &[Value],
    ) -> rusqlite::Result<Option<Vec<Cell>>> {
        let choices = schema.key.iter().zip(key).flat_map(|(column, value)| match value {
            Value::Time(time) => cells::spellings(*time).map(Cell::Text).into(),
            other => vec![cells::to_cell(column, other.clone())],
        });
        let among = format!(" IN ({})", ["?"; cells::SPELLINGS].join(", "));
        let (select, condition) = (select(schema, schema.key.iter()), condition(schema, &among));
        let mut select = db.prepare_cached(&format!("{select} WHERE {condition}"))?;
        let mut rows = select.query(params_from_iter(choices))?;
        rows.next()?.map(|row| (0..key.len()).map(|index| row.get(index)).collect()).transpose()
    }

    fn read(
        &self,
        db: &Connection,
        schema: &Schema,
        fields: &Inputs<'_>,
        patch: &Patch,
    ) -> Result<Option<Record>, Failure> {
        let select = select(schema, fields.iter().map(|(_, column)| *column));
        let mut select = db.prepare_cached(&format!("{select} WHERE {}", self.condition))?;
        let mut rows = select.query(params_from_iter(&self.key))?;
        Ok(rows.next()?.map(|row| record(row, fields, patch)).transpose()?)
    }
}

fn record(row: &rusqlite::Row, fields: &Inputs<'_>, patch: &Patch) -> rusqlite::Result<Record> {
    let mut record = Record::default();
    for (index, &(field, column)) in fields.iter().enumerate() {
        let change = patch.fields.get(&field.clone().into());
        record.insert(field.clone(), cells::to_value(&column.kind, row.get_ref(index)?, change));
    }
    Ok(record)
}

pub fn read(db: &Connection, schema: &Schema, key: &Key) -> Result<Option<Record>, Failure> {
    let none = Patch::default();
    Address::new(db, schema, key, &none)?.read(db, schema, &schema.readable(), &none)
}

/// Fails if no row could be found, as under a collation that only the user's program has.
pub fn check(db: &Connection, schema: &Schema) -> rusqlite::Result<()> {
    let (select, condition) = (select(schema, schema.key.iter()), condition(schema, " = ?"));
    db.prepare(&format!("{select} WHERE {condition}")).map(drop)
}

/// Visits the rows in the order of their keys. One with a NULL in its key is no record.
pub fn dump(
    db: &Connection,
    schema: &Schema,
    visit: &mut dyn FnMut(Key, Record) -> ControlFlow<()>,
) -> rusqlite::Result<ControlFlow<()>> {
    let fields = schema.readable();
    let select = select(schema, fields.iter().map(|(_, column)| *column).chain(&schema.key));
    let order = list(&schema.key, ["t.", ""], ", ");
    let mut select = db.prepare(&format!("{select} ORDER BY {order}"))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let part = |(n, column): (usize, &Column)| {
            Ok(cells::to_value(&column.kind, row.get_ref(fields.len() + n)?, None))
        };
        let key = schema.key.iter().enumerate().map(part).collect::<rusqlite::Result<_>>()?;
        if let Some(key) = Schema::stored_key(key)
            && visit(key, record(row, &fields, &Patch::default())?).is_break()
        {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Without a savepoint, a statement that fails takes the transaction with it.
pub fn write(
    db: &Connection,
    schema: &Schema,
    flush: &Flush,
    uses_savepoint: bool,
) -> Result<Answer, Failure> {
    let patch = flush.patch();
    let address = Address::new(db, schema, &flush.record().key, patch)?;
    let change = schema.change(address.read(db, schema, &schema.inputs(patch), patch)?, patch)?;
    let (columns, mut cells): (Vec<_>, Vec<_>) =
        change.cells.into_iter().map(|it| (it.column, cells::to_cell(it.column, it.value))).unzip();
    cells.extend_from_slice(&address.key);
    let (table, condition) = (&schema.name, &address.condition);
    let statements = || {
        if change.deletes {
            change_row(db, &format!("DELETE FROM {table} WHERE {condition}"), &address.key)?;
        }
        let sql = if change.inserts {
            let columns = list(columns.into_iter().chain(&schema.key), ["", ""], ", ");
            let marks = vec!["?"; cells.len()].join(", ");
            format!("INSERT INTO {table} ({columns}) VALUES ({marks})")
        } else if columns.is_empty() {
            return Ok(());
        } else {
            format!("UPDATE {table} SET {} WHERE {condition}", list(columns, ["", " = ?"], ", "))
        };
        change_row(db, &sql, &cells)
    };
    if !uses_savepoint {
        return statements().map(|()| change.answer).map_err(|failure| match failure {
            Failure::Store(error) => Failure::Store(error),
            _ => Failure::NeedsSavepoints,
        });
    }
    db.prepare_cached("SAVEPOINT row")?.execute([])?;
    let written = statements();
    if !db.is_autocommit() {
        if written.is_err() {
            db.execute_batch("ROLLBACK TO row")?;
        }
        db.prepare_cached("RELEASE row")?.execute([])?;
    }
    written.map(|()| change.answer)
}

fn change_row(db: &Connection, sql: &str, cells: &[Cell]) -> Result<(), Failure> {
    match db.prepare_cached(sql)?.execute(params_from_iter(cells)) {
        Ok(0) => Err(Rejection::new(NO_ROW_CHANGED).into()),
        Ok(_) => Ok(()),
        // The statement is sound, so a function in a trigger or an index failed on this row's data.
        Err(error)
            if error.sqlite_error_code() == Some(ErrorCode::Unknown) && db.prepare(sql).is_ok() =>
        {
            Err(Rejection::new(error).into())
        }
        Err(error) => Err(error.into()),
    }
}
