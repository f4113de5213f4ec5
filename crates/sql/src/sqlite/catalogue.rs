//! What the catalogue says of a mapped table.

use std::sync::Arc;

use coalescer_model::{Result, Value};
use rusqlite::{Connection, OptionalExtension, Row};

use super::{cells, unavailable};
use crate::shared::{
    Column, ColumnType, Definition, Folding, IndexPart, Initial, Limit, Mapped, Origin, Schema,
    Traits,
    check::{self, Token},
    quote,
};

/// SQLite goes by words in the declared type. These follow its rules of affinity, with the usual
/// names for what it has no type for.
fn column_type(declared: &str) -> (ColumnType, Limit) {
    let declared = declared.to_uppercase();
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let affinity =
        if has(&["CHAR", "CLOB", "TEXT"]) { Limit::None } else { Limit::NumericAffinity };
    match () {
        () if has(&["JSON"]) || declared.ends_with("[]") => (ColumnType::Json, Limit::None),
        () if has(&["BOOL"]) => (ColumnType::Bool, Limit::None),
        () if has(&["DATETIME", "TIMESTAMP"]) => (ColumnType::Time, Limit::None),
        () if has(&["DECIMAL", "NUMERIC"]) => (ColumnType::Decimal(None), affinity),
        () if has(&["INT"]) => (ColumnType::Integer, Limit::None),
        () if has(&["REAL", "FLOA", "DOUB"]) => (ColumnType::Float, Limit::None),
        () if has(&["BLOB"]) => (ColumnType::Bytes, Limit::None),
        () if declared.is_empty() || declared == "ANY" => (ColumnType::Any, Limit::None),
        () => (ColumnType::Text, affinity),
    }
}

/// Has SQLite work out a default, in a scratch database. A generated column has the same affinity,
/// and takes no expression that varies.
fn evaluate(column: &Column, expression: &str) -> rusqlite::Result<Initial> {
    let sql_type = if column.kind == ColumnType::Any { "BLOB" } else { &column.sql_type };
    let scratch = Connection::open_in_memory()?;
    let create = format!(
        "CREATE TABLE t (coalescer_0, coalescer_1 {} AS ({expression}\n))",
        quote(sql_type)
    );
    let value = scratch.execute(&create, []).and_then(|_| {
        let insert = "INSERT INTO t VALUES (0) RETURNING coalescer_1";
        scratch.query_one(insert, [], |row| Ok(cells::to_value(&column.kind, row.get_ref(0)?, &[])))
    });
    Ok(match (value, &check::tokens(expression)[..]) {
        (Ok(Value::Null), _) => Initial::Null,
        (Ok(value), _) => Initial::Constant(value),
        // A bare name stands for its text.
        (Err(_), [Token::Word(word)]) if !word.starts_with("current_") => {
            Initial::Constant(expression.into())
        }
        (Err(_), [Token::Quoted(text)]) => Initial::Constant(text.into()),
        (Err(_), _) => Initial::Varies,
    })
}

fn rows<T>(
    db: &Connection,
    sql: &str,
    table: &str,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map([table], read)?.collect()
}

fn column(
    db: &Connection,
    table: &str,
    row: &Row,
    all: &[check::Rule],
) -> rusqlite::Result<Column> {
    let (name, sql_type): (String, String) = (row.get("name")?, row.get("type")?);
    let (kind, limit) = column_type(&sql_type);
    let collation = db.column_metadata(None, table, &name).ok().and_then(|it| it.1);
    // Rules compare text by its bytes, and numbers as numbers.
    let has_rules = match kind {
        ColumnType::Text => limit == Limit::None && collation.as_deref() == Some(c"BINARY"),
        ColumnType::Decimal(_) => limit == Limit::NumericAffinity,
        _ => matches!(kind, ColumnType::Integer | ColumnType::Float),
    };
    let rules = all.iter().filter(|rule| has_rules && rule.column.eq_ignore_ascii_case(&name));
    let mut column = Column {
        rules: rules.cloned().collect(),
        is_required: row.get("notnull")?,
        origin: if row.get::<_, i64>("hidden")? > 0 { Origin::Computed } else { Origin::Writer },
        name,
        kind,
        sql_type,
        limit,
        ..Column::default()
    };
    if row.get("is_rowid")? {
        (column.is_required, column.initial) = (true, Initial::Varies);
    } else if let Some(expression) = row.get::<_, Option<String>>("dflt_value")? {
        column.initial = evaluate(&column, &expression)?;
    }
    Ok(column)
}

fn unique_indexes(db: &Connection, table: &str) -> rusqlite::Result<Vec<Vec<IndexPart>>> {
    let part = |row: &Row| {
        let collation: String = row.get(1)?;
        let folding = match &*collation.to_uppercase() {
            "NOCASE" => Some(Folding::AsciiCase),
            "RTRIM" => Some(Folding::TrailingSpaces),
            _ => None,
        };
        Ok(IndexPart { column: row.get(0)?, collation: Some(quote(&collation)), folding })
    };
    let sql = "SELECT name FROM pragma_index_list(?) WHERE \"unique\" AND NOT partial";
    let names: Vec<String> = rows(db, sql, table, |row| row.get(0))?;
    let sql = "SELECT coalesce(name, ''), coll FROM pragma_index_xinfo(?) WHERE key";
    let indexes = names.iter().map(|name| rows(db, sql, name, part));
    let mut indexes = indexes.collect::<rusqlite::Result<Vec<_>>>()?;
    indexes.sort_by_key(|index| index.iter().all(|part| part.folding.is_none()));
    // An INTEGER PRIMARY KEY has no index of its own.
    indexes.push(rows(
        db,
        "SELECT name, 'BINARY' FROM pragma_table_info(?) WHERE pk",
        table,
        part,
    )?);
    Ok(indexes)
}

const COLUMNS: &str = "
    SELECT *, pk AND NOT EXISTS (SELECT * FROM pragma_index_list(?1) WHERE origin = 'pk') AS is_rowid
    FROM pragma_table_xinfo(?1)";

const LINKED: &str = "
    SELECT iif(t.name = ?1 COLLATE NOCASE, link.\"table\", t.name)
    FROM sqlite_schema AS t, pragma_foreign_key_list(t.name) AS link
    WHERE t.type = 'table' AND ?1 COLLATE NOCASE IN (t.name, link.\"table\")";

const REFERRERS: &str = "
    SELECT 1 FROM sqlite_schema AS t, pragma_foreign_key_list(t.name) AS link
    WHERE t.type = 'table' AND link.\"table\" = ? COLLATE NOCASE";

fn define(db: &Connection, table: &str, version: i64) -> rusqlite::Result<Definition> {
    let sql = "SELECT sql FROM sqlite_schema WHERE type = 'table' AND name = ? COLLATE NOCASE";
    let created: Option<String> = db.query_one(sql, [table], |row| row.get(0)).optional()?;
    let rules = check::rules_in_table(&created.unwrap_or_default());
    let sql = "SELECT 1 FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE";
    let has_triggers = db.prepare_cached(sql)?.exists([table])?;
    let is_referred_to = db.prepare_cached(REFERRERS)?.exists([table])?;
    Ok(Definition {
        columns: rows(db, COLUMNS, table, |row| column(db, table, row, &rules))?,
        unique: unique_indexes(db, table)?,
        linked: rows(db, LINKED, table, |row| row.get(0))?,
        // SQLite's triggers cannot change the row that is written.
        traits: Traits { version, has_triggers, is_referred_to, ..Traits::default() },
    })
}

/// Changes with any DDL.
pub fn version(db: &Connection) -> rusqlite::Result<i64> {
    db.prepare_cached("PRAGMA schema_version")?.query_one([], |row| row.get(0))
}

/// The table as it is in this transaction, which has seen this `version`.
pub fn schema(db: &Connection, mapped: &Mapped, version: i64) -> Result<Arc<Schema>> {
    if let Some(schema) = mapped.fresh_schema().filter(|it| it.traits.version == version) {
        return Ok(schema);
    }
    let table = mapped.path.last().map_or("", String::as_str);
    mapped.learn(define(db, table, version).map_err(unavailable)?)
}
