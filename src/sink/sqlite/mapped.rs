//! Rows of a table that the user already has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rusqlite::{
    Connection, ErrorCode, params_from_iter,
    types::{Value as Cell, ValueRef},
};

use super::{Failure, unavailable};
use crate::{
    Result,
    model::{Answer, Flush, Key, Millis, Record, Rejection, Text, Value, json::read},
    sink::{
        names,
        sql::{Column, ColumnType, Mapped, NO_ROW_CHANGED, Schema, quote},
    },
};

/// SQLite goes by words in the declared type. These follow its rules of affinity, with the usual
/// names for what it has no type for.
fn column_type(declared: &str) -> ColumnType {
    let declared = declared.to_uppercase();
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    match () {
        () if has(&["JSON"]) || declared.ends_with("[]") => ColumnType::Json,
        () if has(&["BOOL"]) => ColumnType::Bool,
        () if has(&["DATETIME", "TIMESTAMP"]) => ColumnType::Time,
        () if has(&["DECIMAL", "NUMERIC"]) => ColumnType::Decimal(None),
        () if has(&["INT"]) => ColumnType::Integer,
        () if has(&["REAL", "FLOA", "DOUB"]) => ColumnType::Float,
        () if has(&["BLOB"]) => ColumnType::Bytes,
        () if declared.is_empty() || declared == "ANY" => ColumnType::Any,
        () => ColumnType::Text,
    }
}

pub fn learn(db: &Connection, mapped: &Mapped) -> Result<Arc<Schema>> {
    let name = mapped.path.last().map_or("", String::as_str);
    let catalogue = || {
        let (mut columns, mut unique) = (Vec::new(), BTreeMap::<String, BTreeSet<String>>::new());
        let mut select =
            db.prepare("SELECT name, type, \"notnull\", pk, dflt_value FROM pragma_table_info(?)")?;
        let mut rows = select.query([name])?;
        while let Some(row) = rows.next()? {
            let (name, sql_type): (String, String) = (row.get(0)?, row.get(1)?);
            if row.get::<_, i64>(3)? > 0 {
                unique.entry(String::new()).or_default().insert(name.clone());
            }
            let kind = column_type(&sql_type);
            columns.push(Column {
                name,
                default: kind.default(row.get::<_, Option<String>>(4)?.as_deref()),
                kind,
                sql_type,
                is_required: row.get(2)?,
            });
        }
        let mut select = db.prepare(
            "SELECT list.name, coalesce(info.name, '') FROM pragma_index_list(?) AS list,
             pragma_index_info(list.name) AS info WHERE list.\"unique\" AND NOT list.partial",
        )?;
        let mut rows = select.query([name])?;
        while let Some(row) = rows.next()? {
            unique.entry(row.get(0)?).or_default().insert(row.get(1)?);
        }
        rusqlite::Result::<_>::Ok((columns, unique.into_values().collect::<Vec<_>>()))
    };
    let (columns, unique) = catalogue().map_err(unavailable)?;
    mapped.learn(columns, &unique)
}

/// A type such as STRING or UUID has numeric affinity, so "007" would come back as 7.
fn is_mangled(column: &Column, text: &str) -> bool {
    let is_numeric = || {
        !["CHAR", "CLOB", "TEXT"].iter().any(|word| column.sql_type.to_uppercase().contains(word))
    };
    let is_number =
        text.trim().parse::<f64>().is_ok() && text.contains(|c: char| c.is_ascii_digit());
    column.kind == ColumnType::Text && is_number && names::integer(text).is_none() && is_numeric()
}

fn to_cell(column: &Column, value: Value) -> Result<Cell, Rejection> {
    Ok(match value {
        Value::Null => Cell::Null,
        _ if column.kind == ColumnType::Json => Cell::Text(value.to_string()),
        Value::Bool(flag) => Cell::Integer(flag.into()),
        Value::Int(number) => Cell::Integer(number),
        Value::Float(number) => Cell::Real(number),
        // Unless its type also says TEXT, the column turns digits into a float.
        Value::Decimal(number)
            if number.normalize().mantissa().abs() >= 10i128.pow(15)
                && !column.sql_type.to_uppercase().contains("TEXT") =>
        {
            return Err(Rejection::new(
                "the column keeps 15 digits; declare it DECIMAL TEXT for more",
            ));
        }
        Value::Decimal(number) => Cell::Text(number.to_string()),
        Value::Time(time) => Cell::Text(time.to_string()),
        Value::Text(text) if is_mangled(column, &text) => {
            return Err(Rejection::new(
                "the column would turn this text into a number; declare it TEXT",
            ));
        }
        Value::Text(text) => Cell::Text(text),
        Value::Bytes(bytes) => Cell::Blob(bytes),
        other => Cell::Text(other.to_string()),
    })
}

fn from_cell(kind: &ColumnType, cell: ValueRef<'_>) -> Result<Value, Rejection> {
    let value = match cell {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Float(number),
        ValueRef::Text(_) => cell.as_str().map_err(Rejection::new)?.into(),
        ValueRef::Blob(bytes) => bytes.into(),
    };
    match (kind, value) {
        (ColumnType::Json, Value::Text(text)) => read::value(read::raw(&text)?, 1),
        (ColumnType::Text, Value::Int(number)) => Ok(number.to_string().into()),
        (ColumnType::Bool, Value::Int(number)) => Ok(Value::Bool(number != 0)),
        (ColumnType::Decimal(_), Value::Text(text)) => read::decimal(&text).map(Value::Decimal),
        (ColumnType::Decimal(_), value) => kind.coerce(value),
        // SQLite's own functions write UTC without an offset.
        (ColumnType::Time, Value::Text(text)) => {
            read::time(&text).or_else(|_| read::time(&format!("{text}Z"))).map(Value::Time)
        }
        (_, value) => Ok(value),
    }
}

/// One row's address: its table, and the condition and values that find it.
struct Address {
    table: String,
    condition: String,
    key: Vec<Cell>,
}

impl Address {
    fn new(mapped: &Mapped, schema: &Schema, key: &Key) -> Result<Self, Rejection> {
        let cells = schema
            .key
            .iter()
            .zip(schema.key_values(key)?)
            .map(|(column, value)| to_cell(column, value));
        let condition = list(schema.key.iter(), " = ?", " AND ");
        Ok(Self { table: mapped.sql_name(), condition, key: cells.collect::<Result<_, _>>()? })
    }

    fn read(
        &self,
        db: &Connection,
        fields: &[(&Text, &Column)],
    ) -> Result<Option<Record>, Failure> {
        let Self { table, condition, key } = self;
        // Without the table's name, SQLite would take a dropped column's name for a string.
        let columns: String =
            fields.iter().map(|(_, column)| format!("t.{}, ", quote(&column.name))).collect();
        let mut select =
            db.prepare_cached(&format!("SELECT {columns}1 FROM {table} AS t WHERE {condition}"))?;
        let mut rows = select.query(params_from_iter(key))?;
        let Some(row) = rows.next()? else { return Ok(None) };
        let mut record = Record::default();
        for (index, &(field, column)) in fields.iter().enumerate() {
            record.insert(
                field.clone(),
                from_cell(&column.kind, row.get_ref(index)?).map_err(|e| e.at(field.clone()))?,
            );
        }
        Ok(Some(record))
    }
}

fn list<'a>(columns: impl Iterator<Item = &'a Column>, suffix: &str, between: &str) -> String {
    let mut list = String::with_capacity(64);
    for column in columns {
        list.extend([if list.is_empty() { "" } else { between }, &quote(&column.name), suffix]);
    }
    list
}

pub fn read(db: &Connection, mapped: &Mapped, key: &Key) -> Result<Option<Record>, Failure> {
    let schema = mapped.schema().map_or_else(|| learn(db, mapped), Ok)?;
    Address::new(mapped, &schema, key)?.read(db, &Vec::from_iter(&schema.fields))
}

/// Without a savepoint, a statement that fails takes the transaction with it.
pub fn write(
    db: &Connection,
    mapped: &Mapped,
    flush: &Flush,
    now: Millis,
    uses_savepoint: bool,
) -> Result<Answer, Failure> {
    let patch = flush.patch();
    let schema = mapped
        .schema()
        .filter(|schema| schema.knows(patch))
        .map_or_else(|| learn(db, mapped), Ok)?;
    let address = Address::new(mapped, &schema, &flush.record().key)?;
    let stored = address.read(db, &schema.inputs(patch))?;
    let change = mapped.change(&schema, stored, patch, now)?;
    let columns = || change.cells.iter().map(|(column, _)| *column);
    let cells = change.cells.iter().map(|(column, value)| to_cell(column, value.clone()));
    let cells = [cells.collect::<Result<_, _>>()?, address.key.clone()].concat();
    let Address { table, condition, key } = &address;
    let statements = || {
        if change.deletes {
            change_row(db, &format!("DELETE FROM {table} WHERE {condition}"), key)?;
        }
        let sql = if change.inserts {
            let (columns, marks) =
                (list(columns().chain(&schema.key), "", ", "), vec!["?"; cells.len()].join(", "));
            format!("INSERT INTO {table} ({columns}) VALUES ({marks})")
        } else if change.cells.is_empty() {
            return Ok(());
        } else {
            format!("UPDATE {table} SET {} WHERE {condition}", list(columns(), " = ?", ", "))
        };
        change_row(db, &sql, &cells)
    };
    if !uses_savepoint {
        return statements().map(|()| change.answer).map_err(|failure| match failure {
            Failure::Rejected(_) => Failure::NeedsSavepoints,
            other => other,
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
