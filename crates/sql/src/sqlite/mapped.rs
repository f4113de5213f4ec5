//! Rows of a table that the user already has.

use std::{mem::take, ops::ControlFlow};

use coalescer_model::{Answer, Flush, Key, Name, Patch, Record, Rejection, Value};
use rusqlite::{CachedStatement, Connection, ErrorCode, params_from_iter, types::Value as Cell};

use super::{Failure, cells, counts, failure::make_room};
use crate::shared::{
    Column, ColumnType, Inputs, NO_ROW_CHANGED, NewCell, RowChange, Schema, quote,
};

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Select,
    Delete,
    Insert,
    Update,
    /// Adds to a column of integers in so many rows, or else inserts them.
    Count(usize),
}

/// One table, with the statements that this transaction has used on it.
pub struct Rows<'a> {
    db: &'a Connection,
    schema: &'a Schema,
    statements: Vec<(Verb, Vec<&'a Column>, CachedStatement<'a>)>,
    /// Whether an increment may go without a read.
    counts: bool,
}

/// Past this many, statements go back to the connection's cache.
const STATEMENTS: usize = 16;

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

/// Its parameters are the values that it writes, and then the key.
fn sql(schema: &Schema, verb: Verb, columns: &[&Column]) -> String {
    let (table, condition, columns) = (&schema.name, condition(schema, " = ?"), columns.iter());
    match verb {
        Verb::Select => format!("{} WHERE {condition}", select(schema, columns.copied())),
        Verb::Delete => format!("DELETE FROM {table} WHERE {condition}"),
        Verb::Insert => {
            let marks = vec!["?"; columns.len() + schema.key.len()].join(", ");
            let columns = list(columns.copied().chain(&schema.key), ["", ""], ", ");
            format!("INSERT INTO {table} ({columns}) VALUES ({marks})")
        }
        Verb::Count(rows) => columns.map(|it| counts::sql(schema, it, rows)).collect(),
        Verb::Update => {
            let changes = list(columns.copied(), ["", " = ?"], ", ");
            format!("UPDATE {table} SET {changes} WHERE {condition}")
        }
    }
}

fn record(
    schema: &Schema,
    row: &rusqlite::Row,
    fields: &Inputs<'_>,
    patch: &Patch,
) -> rusqlite::Result<Record> {
    let mut record = Record::default();
    for (index, &(field, column)) in fields.iter().enumerate() {
        let changes = patch.reading(&field.clone().into());
        record.insert(field.clone(), cells::to_value(&column.kind, row.get_ref(index)?, &changes));
    }
    schema.join_sketches(&mut record);
    Ok(record)
}

pub fn read(db: &Connection, schema: &Schema, key: &Key) -> Result<Option<Record>, Failure> {
    let (mut rows, none) = (Rows::new(db, schema), Patch::default());
    rows.read(&rows.key_cells(key, &none)?, &schema.readable(), &none)
}

/// Fails if no row could be found, as under a collation that only the user's program has.
pub fn check(db: &Connection, schema: &Schema) -> rusqlite::Result<()> {
    let (select, condition) = (select(schema, schema.key.iter()), condition(schema, " = ?"));
    db.prepare(&format!("{select} WHERE {condition}")).map(drop)
}

/// Fails if no row could be written, as under a broken trigger. It runs no statement.
pub fn check_writes(db: &Connection, schema: &Schema) -> rusqlite::Result<()> {
    let columns = schema.fields.keys().filter_map(|it| schema.column(&it.clone().into()).ok());
    let columns = Vec::from_iter(columns);
    let verbs = [(Verb::Update, !columns.is_empty()), (Verb::Insert, schema.creates_rows())];
    let mut used = verbs.into_iter().filter(|&(_, is_used)| is_used);
    used.try_for_each(|(verb, _)| db.prepare(&sql(schema, verb, &columns)).map(drop))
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
            Ok(cells::to_value(&column.kind, row.get_ref(fields.len() + n)?, &[]))
        };
        let key = schema.key.iter().enumerate().map(part).collect::<rusqlite::Result<_>>()?;
        if let Some(key) = Schema::stored_key(key)
            && visit(key, record(schema, row, &fields, &Patch::default())?).is_break()
        {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

impl<'a> Rows<'a> {
    pub fn new(db: &'a Connection, schema: &'a Schema) -> Self {
        Self { db, schema, statements: Vec::new(), counts: counts::may_upsert(schema) }
    }

    fn statement(
        &mut self,
        verb: Verb,
        columns: impl Iterator<Item = &'a Column> + Clone,
    ) -> rusqlite::Result<&mut CachedStatement<'a>> {
        let places = columns.clone().map(std::ptr::from_ref);
        let known = self.statements.iter().position(|(own, those, _)| {
            *own == verb && places.clone().eq(those.iter().copied().map(std::ptr::from_ref))
        });
        if known.is_none() {
            self.statements.truncate(STATEMENTS);
            let columns = Vec::from_iter(columns);
            let statement = self.db.prepare_cached(&sql(self.schema, verb, &columns))?;
            self.statements.insert(0, (verb, columns, statement));
        }
        Ok(&mut self.statements[known.unwrap_or(0)].2)
    }

    /// The values that find the key's row.
    fn key_cells(&self, key: &Key, patch: &Patch) -> Result<Vec<Cell>, Failure> {
        let values = self.schema.key_values(key, patch)?;
        if values.iter().any(|value| matches!(value, Value::Time(_)))
            && let Some(stored) = stored_spelling(self.db, self.schema, &values)?
        {
            return Ok(stored);
        }
        let columns = self.schema.key.iter();
        Ok(values.into_iter().zip(columns).map(|(it, column)| cells::to_cell(column, it)).collect())
    }

    fn read(
        &mut self,
        key: &[Cell],
        fields: &Inputs<'a>,
        patch: &Patch,
    ) -> Result<Option<Record>, Failure> {
        let schema = self.schema;
        let select = self.statement(Verb::Select, fields.iter().map(|(_, column)| *column))?;
        let mut rows = select.query(params_from_iter(key))?;
        let Some(row) = rows.next()? else { return Ok(None) };
        make_room(row, fields.len())?;
        Ok(Some(record(schema, row, fields, patch)?))
    }

    /// Without a savepoint, a statement that fails takes the transaction with it.
    pub fn write(&mut self, flush: &Flush, uses_savepoint: bool) -> Result<Answer, Failure> {
        let (db, schema, patch) = (self.db, self.schema, flush.patch());
        if let Some((field, _)) = patch.as_count()
            && self.count(std::slice::from_ref(flush), field)?
        {
            return Ok(Answer::default());
        }
        let key = self.key_cells(&flush.record().key, patch)?;
        if patch.has_premises() {
            let row = self.read(&key, &schema.readable(), &Patch::default())?;
            if patch.is_stale(&row.unwrap_or_default()) {
                return Ok(Answer::stale());
            }
        }
        let mut change = schema.change(self.read(&key, &schema.inputs(patch), patch)?, patch)?;
        schema.check_answer(flush, &change.answer)?;
        if !uses_savepoint {
            return match self.change(&mut change, &key) {
                Ok(()) => Ok(change.answer),
                Err(Failure::Store(error)) => Err(Failure::Store(error)),
                Err(_) => Err(Failure::NeedsSavepoints),
            };
        }
        db.prepare_cached("SAVEPOINT row")?.execute([])?;
        let written = self.change(&mut change, &key);
        if !db.is_autocommit() {
            if written.is_err() {
                db.execute_batch("ROLLBACK TO row")?;
            }
            db.prepare_cached("RELEASE row")?.execute([])?;
        }
        written.map(|()| change.answer)
    }

    /// Writes the first flushes together if they are a [run](counts::run_of) and all `is_plain`, and
    /// says how many those are.
    pub fn write_run(
        &mut self,
        flushes: &[Flush],
        is_plain: impl Fn(&Flush) -> bool,
    ) -> Result<usize, Failure> {
        let Some(field) = counts::run_of(flushes).filter(|_| self.counts) else { return Ok(0) };
        let run = &flushes[..counts::RUN];
        Ok(if run.iter().all(is_plain) && self.count(run, field)? { run.len() } else { 0 })
    }

    /// Says whether one statement did it. If not, nothing has changed, and reads will tell why.
    fn count(&mut self, flushes: &[Flush], field: &Name) -> Result<bool, Failure> {
        let column = counts::column(self.schema, field).filter(|_| self.counts);
        let Some((column, start)) = column else { return Ok(false) };
        let mut cells = Vec::with_capacity(flushes.len() * (1 + self.schema.key.len()));
        for flush in flushes {
            let first = flush.patch().as_count().and_then(|(_, by)| start.checked_add(by));
            let Some(first) = first else { return Ok(false) };
            cells.push(Cell::Integer(first));
            match (&flush.record().key, &self.schema.key[..]) {
                (Key::Int(key), [only]) if only.kind == ColumnType::Integer => {
                    cells.push(Cell::Integer(*key))
                }
                (key, _) => match self.key_cells(key, flush.patch()) {
                    Ok(key) => cells.extend(key),
                    Err(Failure::Store(error)) => return Err(Failure::Store(error)),
                    Err(_) => return Ok(false),
                },
            }
        }
        let upsert = self.statement(Verb::Count(flushes.len()), [column].into_iter());
        match upsert.and_then(|it| it.execute(params_from_iter(&cells))).map_err(Failure::from) {
            Ok(0) => Ok(false),
            Ok(rows) if rows == flushes.len() => Ok(true),
            // Nothing tells which rows it has passed over.
            Ok(_) => Err(Failure::NeedsSavepoints),
            Err(Failure::Store(error)) => Err(Failure::Store(error)),
            Err(_) => {
                self.counts = false;
                Ok(false)
            }
        }
    }

    fn change(&mut self, change: &mut RowChange<'a>, key: &[Cell]) -> Result<(), Failure> {
        if change.deletes {
            self.run(Verb::Delete, &mut [], key)?;
        }
        match change.inserts {
            true => self.run(Verb::Insert, &mut change.cells, key),
            false if change.cells.is_empty() => Ok(()),
            false => self.run(Verb::Update, &mut change.cells, key),
        }
    }

    fn run(&mut self, verb: Verb, new: &mut [NewCell<'a>], key: &[Cell]) -> Result<(), Failure> {
        let (db, schema) = (self.db, self.schema);
        let statement = self.statement(verb, new.iter().map(|it| it.column))?;
        let values = new.iter_mut().map(|it| cells::to_cell(it.column, take(&mut it.value)));
        let written = statement.execute(params_from_iter(values.chain(key.iter().cloned())));
        let sql = || sql(schema, verb, &Vec::from_iter(new.iter().map(|it| it.column)));
        match written {
            Ok(0) => Err(Rejection::new(NO_ROW_CHANGED).into()),
            Ok(_) => Ok(()),
            // The statement is sound, so a function in a trigger or an index failed on this row's data.
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::Unknown)
                    && db.prepare(&sql()).is_ok() =>
            {
                Err(Rejection::new(error).into())
            }
            Err(error) => Err(error.into()),
        }
    }
}
