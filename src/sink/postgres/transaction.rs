//! One table's flushes and their fence in one transaction of three round trips.
//!
//! Rows are locked without waiting and inserted in key order, and the fence is locked last, so
//! instances cannot deadlock.

use std::{collections::HashSet, ptr::from_ref};

use tokio_postgres::{Row, error::SqlState, types::Type};

use super::{
    cells,
    failure::Failure,
    own::{LOCK_FENCE, READ_FENCE, WRITE_FENCE, fence},
    pool::{Lease, Purpose, pipeline},
    rows::Rows,
    table::{Edit, Lookup, Table},
};
use crate::{
    Error, Value,
    clock::wall_clock,
    model::{Answer, Fence, Flush, Outcome, Rejection},
    sink::{
        sql::{Column, Inputs, quote},
        support::writers,
    },
};

/// A smaller batch says little of the table, and gains little by going unread.
const LARGE: usize = 100;

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Delete,
    Update,
    Insert,
}

/// One for each verb and choice of columns.
struct Statements<'a>(Vec<(Verb, Rows<'a>)>);

impl<'a> Statements<'a> {
    fn add(&mut self, table: &'a Table, key: &[Value], edit: &Edit<'a>) {
        let mut add = |verb, columns: &[&'a Column], cells: &[Value]| {
            let is_same = |(own, rows): &(Verb, Rows<'_>)| {
                *own == verb
                    && rows.columns().map(from_ref).eq(columns.iter().copied().map(from_ref))
            };
            let place = self.0.iter().rposition(is_same).unwrap_or_else(|| {
                self.0.push((verb, Rows::new(&table.schema.key, columns)));
                self.0.len() - 1
            });
            self.0[place].1.push(key.iter().chain(cells));
        };
        if edit.deletes {
            add(Verb::Delete, &[], &[]);
        }
        if edit.inserts || !edit.cells.is_empty() {
            add(if edit.inserts { Verb::Insert } else { Verb::Update }, &edit.columns, &edit.cells);
        }
    }
}

#[derive(Clone)]
enum Found<'a> {
    Nothing,
    /// A row that we could not lock.
    Withheld,
    Cells(Vec<Option<&'a str>>),
}

pub struct Transaction<'a> {
    lease: &'a Lease<'a>,
    table: &'a Table,
    flushes: &'a [Flush],
    lookup: Lookup,
    is_retry: bool,
}

impl<'a> Transaction<'a> {
    /// A retry takes more care: it locks only the partitions that it needs, and under a row policy
    /// it fails on a locked row, so that any row that it still cannot lock is a forbidden one.
    pub fn new(lease: &'a Lease, table: &'a Table, flushes: &'a [Flush], is_retry: bool) -> Self {
        let known = flushes.iter().filter(|_| is_retry).map(|flush| &flush.record().key);
        Self { lease, table, flushes, lookup: table.lookup(known), is_retry }
    }

    /// Ends with a commit, or else leaves the transaction for the caller to undo.
    pub async fn run(&self) -> Result<Vec<Outcome>, Failure> {
        let Self { lease, table, flushes, .. } = *self;
        let key = |flush: &Flush| {
            (!flush.patch().is_empty()).then(|| table.key(flush.record(), flush.patch()))
        };
        let keys = Vec::from_iter(flushes.iter().map(key));
        let (mut places, mut sought) = (Vec::new(), Rows::new(&table.schema.key, &[]));
        for (place, key) in keys.iter().enumerate() {
            if let Some(Ok(key)) = key {
                places.push(place);
                sought.push(key);
            }
        }
        let inputs = table.inputs(flushes);
        let writers = Vec::from_iter(writers(flushes).into_iter().map(|it| it as i64));

        // Where rows keep being new, they are inserted unread. If one is there, a retry reads them.
        let is_large = flushes.len() >= LARGE;
        let is_blind = is_large
            && !self.is_retry
            && lease.expects_new_rows()
            && !table.schema.traits.has_before_trigger;
        let lock =
            async { if is_blind { Ok(Vec::new()) } else { self.lock(&inputs, &sought).await } };

        let begin = lease.begin(Purpose::Write);
        let (begun, before, rows) =
            futures::join!(lease.batch_execute(&begin), fence(lease, READ_FENCE, &writers), lock);
        let ((), before, rows) = (begun?, before?, rows?);
        if is_large || !rows.is_empty() {
            lease.note_rows(rows.is_empty());
        }

        let (now, mut statements) = (wall_clock(), Statements(Vec::new()));
        let mut plan = |flush, key: Option<Result<Vec<Value>, Rejection>>, found| {
            before.check(flush).map_or(Ok(()), Err)?;
            let Some(key) = key.transpose().map_err(Outcome::Rejected)? else {
                return Ok(Answer::default());
            };
            let stored = match found {
                Found::Nothing => None,
                Found::Withheld => return Err(Outcome::Busy),
                Found::Cells(cells) => Some(cells),
            };
            let edit = table.edit(flush, &inputs, stored.as_deref(), now)?;
            statements.add(table, &key, &edit);
            Ok(edit.answer)
        };
        let located = flushes.iter().zip(keys).zip(self.found(&rows, &places)?);
        let plans = Vec::from_iter(located.map(|((flush, key), found)| plan(flush, key, found)));

        // Only an insert proves that its row was missing.
        let inserts = statements.0.iter().filter(|(verb, _)| *verb == Verb::Insert);
        if is_blind && inserts.map(|(_, rows)| rows.count).sum::<u64>() != sought.count {
            lease.note_rows(false);
            return Err(Failure::Short);
        }
        statements.0.sort_by_cached_key(|(verb, rows)| {
            (*verb, Vec::from_iter(rows.columns().map(|it| &it.name)))
        });
        let changes = statements.0.iter().map(|(verb, rows)| self.change(*verb, rows));
        let changes = Vec::from_iter(changes);
        let (hasty, changed, patient, fence) = futures::join!(
            lease.batch_execute("SET LOCAL lock_timeout = '50ms'"),
            pipeline(changes),
            lease.batch_execute("SET LOCAL lock_timeout = '5s'"),
            fence(lease, LOCK_FENCE, &writers)
        );
        hasty?;
        changed.into_iter().collect::<Result<(), _>>()?;
        patient?;
        self.commit(fence?, plans).await
    }

    /// For each key that has a row: its place in the list, then, if we could lock the row, its
    /// name and its cells. It skips locked rows, so any wait is for a table.
    async fn lock(&self, inputs: &Inputs<'_>, keys: &Rows<'_>) -> Result<Vec<Row>, Failure> {
        let Self { lease, table, lookup, is_retry, .. } = self;
        let (schema, condition) = (&table.schema, &lookup.condition);
        let mut parameters = lookup.parameters();
        let (name, values, row_name) =
            (&schema.name, keys.relation(&mut parameters), table.row_name());
        let cells: String =
            inputs.iter().map(|(_, column)| format!(", {}", cells::select(column))).collect();
        let locked =
            if *is_retry && schema.traits.has_row_security { "NOWAIT" } else { "SKIP LOCKED" };
        let sql = format!(
            "SELECT v.ordinality, locked.* FROM {values}
             CROSS JOIN LATERAL (SELECT FROM {name} AS t WHERE {condition} LIMIT 1) AS seen
             LEFT JOIN LATERAL (SELECT {row_name} {cells} FROM {name} AS t WHERE {condition}
                 FOR NO KEY UPDATE {locked}) AS locked ON true"
        );
        if keys.count == 0 {
            return Ok(Vec::new());
        }
        let rows = lease.query_typed(&sql, &parameters).await;
        if !is_retry {
            lease.note_wait(&rows);
        }
        rows.map_err(|error| match Failure::of_rows(error, schema) {
            // This statement is the same for every row.
            Failure::Row(Outcome::Unavailable(why)) => Failure::Store(Error::unavailable(why)),
            other => other,
        })
    }

    /// What `lock` gave, for each flush.
    fn found<'r>(&self, rows: &'r [Row], places: &[usize]) -> Result<Vec<Found<'r>>, Failure> {
        let (mut found, mut names) = (vec![Found::Nothing; self.flushes.len()], HashSet::new());
        for row in rows {
            let name: Option<&str> = row.try_get(1)?;
            let cells = (2..row.len()).map(|index| row.try_get(index));
            let Some(&place) = places.get(row.try_get::<_, i64>(0)? as usize - 1) else { continue };
            found[place] = match name {
                None => Found::Withheld,
                // Only the store knew that two keys name one row. The second must go apart.
                Some(name) if !name.is_empty() && !names.insert(name) => {
                    return Err(Failure::Short);
                }
                Some(_) => Found::Cells(cells.collect::<Result<_, _>>()?),
            };
        }
        Ok(found)
    }

    async fn change(&self, verb: Verb, rows: &Rows<'_>) -> Result<(), Failure> {
        let Self { lease, table, lookup, .. } = self;
        let (schema, condition) = (&table.schema, &lookup.condition);
        let mut parameters = if verb == Verb::Insert { Vec::new() } else { lookup.parameters() };
        let (name, values) = (&schema.name, rows.relation(&mut parameters));
        let columns = rows.columns().map(|column| quote(&column.name)).enumerate();
        let sql = match verb {
            Verb::Delete => format!("DELETE FROM {name} AS t USING {values} WHERE {condition}"),
            Verb::Update => {
                let changes = Vec::from_iter(columns.map(|(n, it)| format!("{it} = v.c{n}")));
                let changes = changes.join(", ");
                format!("UPDATE {name} AS t SET {changes} FROM {values} WHERE {condition}")
            }
            Verb::Insert => {
                let key = Vec::from_iter(schema.key.iter().map(|it| quote(&it.name))).join(", ");
                let parts = Vec::from_iter((0..schema.key.len()).map(|n| format!("k{n}")));
                let parts = parts.join(", ");
                let (names, cells): (String, String) =
                    columns.map(|(n, it)| (format!(", {it}"), format!(", c{n}"))).unzip();
                // The clause costs each row another search of the index, so only a retry has it.
                let rival = format!("ON CONFLICT ({key}) DO NOTHING");
                let rival = if self.is_retry { &*rival } else { "" };
                format!(
                    "INSERT INTO {name} ({key}{names}) SELECT {parts}{cells} FROM {values}
                     ORDER BY {parts} {rival}"
                )
            }
        };
        let count = lease.execute_typed(&sql, &parameters).await;
        let count = count.map_err(|error| match error.code() {
            Some(&SqlState::UNIQUE_VIOLATION) if verb == Verb::Insert && !self.is_retry => {
                Failure::Short
            }
            _ => Failure::of_rows(error, schema),
        })?;
        if count == rows.count { Ok(()) } else { Err(Failure::Short) }
    }

    async fn commit(
        &self,
        mut fence: Fence,
        plans: Vec<Result<Answer, Outcome>>,
    ) -> Result<Vec<Outcome>, Failure> {
        let settle = |(flush, plan): (&Flush, Result<_, _>)| match (plan, fence.check(flush)) {
            // Another copy of it committed after the fence was first read.
            (Ok(_), Some(_)) => Err(Failure::Raced),
            (Ok(answer), None) => Ok(fence.insert(flush, answer)),
            (Err(outcome), known) => Ok(known.unwrap_or(outcome)),
        };
        let outcomes = self.flushes.iter().zip(plans).map(settle).collect::<Result<_, _>>()?;
        let (ids, marks): (Vec<_>, Vec<_>) =
            fence.writers.iter().map(|(&writer, mark)| (writer as i64, mark.to_string())).unzip();
        let marks = [(&ids as _, Type::INT8_ARRAY), (&marks as _, Type::TEXT_ARRAY)];
        // After a failed statement, COMMIT rolls back.
        let (fenced, committed) = futures::join!(
            self.lease.execute_typed(WRITE_FENCE, &marks),
            self.lease.batch_execute("COMMIT")
        );
        fenced.and(committed).map_err(Failure::in_doubt)?;
        Ok(outcomes)
    }
}
