//! One table's flushes and their fence in one transaction of three round trips.
//!
//! Rows are locked without waiting and inserted in key order, and the fence is locked last, so
//! instances cannot deadlock.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Write,
    pin::Pin,
};

use futures::future::maybe_done;
use tokio_postgres::{Client, Row, error::SqlState, types::Type};

use super::{
    cells,
    table::{Edit, Table},
    unavailable,
};
use crate::{
    Error, ErrorKind,
    clock::wall_clock,
    model::{Answer, Fence, Flush, Mark, Outcome, Rejection},
    sink::{
        sql::{Column, quote},
        support::writers,
    },
};

/// Why a transaction was undone.
pub enum Failure {
    /// Someone else got in between, and another try will see what they did.
    Raced,
    /// A statement changed too few rows: someone else inserted one, or a trigger passed it by.
    Short,
    /// A row's write had to wait for someone else.
    Blocked,
    /// A row's data is at fault.
    Rejected(Rejection),
    Store(Error),
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(cause) = error.as_db_error() else { return Self::Store(unavailable(error)) };
        let waits = [
            SqlState::LOCK_NOT_AVAILABLE,
            SqlState::T_R_DEADLOCK_DETECTED,
            SqlState::T_R_SERIALIZATION_FAILURE,
        ];
        let is_the_rows = match cause.code().code() {
            _ if waits.contains(cause.code()) => return Self::Blocked,
            // An identity column, text that its type cannot parse, and a row policy's check.
            "428C9" | "42601" => true,
            "42501" => cause.routine() == Some("ExecWithCheckOptions"),
            // A trigger can raise any code, so those that an operator can mend are the ones listed.
            code => !OUTAGES.iter().any(|class| code.starts_with(class)),
        };
        if is_the_rows {
            Self::Rejected(Rejection::new(cause.message()))
        } else {
            Self::Store(unavailable(error))
        }
    }
}

const OUTAGES: [&str; 17] = [
    "08", "0A", "25", "26", "28", "2D", "3D", "3F", "40", "42", "53", "55", "57", "58", "F0", "HV",
    "XX",
];

pub fn parse_fence(marks: impl IntoIterator<Item = (i64, String)>) -> crate::Result<Fence> {
    let mark = |(writer, text): (i64, String)| Some((writer as u64, Mark::parse(&text)?));
    let writers = marks.into_iter().map(mark).collect::<Option<_>>();
    Ok(Fence {
        writers: writers.ok_or_else(|| {
            Error::unavailable("PostgreSQL: a row of coalescer_fences is damaged")
        })?,
    })
}

async fn fence(client: &Client, sql: &str, writers: &[i64]) -> Result<Fence, Failure> {
    let rows = client.query_typed(sql, &[(&writers, Type::INT8_ARRAY)]).await?;
    let marks = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    parse_fence(marks.collect::<Result<Vec<_>, tokio_postgres::Error>>()?).map_err(Failure::Store)
}

const READ_FENCE: &str = "SELECT writer, applied FROM coalescer_fences WHERE writer = ANY ($1)";
const LOCK_FENCE: &str = "INSERT INTO coalescer_fences SELECT unnest($1), '', now()
    ON CONFLICT (writer) DO UPDATE SET seen = now() RETURNING writer, applied";
const WRITE_FENCE: &str = "UPDATE coalescer_fences SET applied = v.applied
    FROM unnest($1, $2) AS v (id, applied) WHERE writer = v.id";

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Delete,
    Update,
    Insert,
}

/// The rows of one statement, as the inside of a JSON array.
#[derive(Default)]
struct Rows<'a> {
    columns: Vec<&'a Column>,
    json: String,
    count: u64,
}

#[derive(Default)]
struct Statements<'a>(BTreeMap<(Verb, Vec<&'a str>), Rows<'a>>);

impl<'a> Statements<'a> {
    fn add(&mut self, key: &str, edit: &Edit<'a>) {
        let mut add = |verb, columns: &[&'a Column], cells: &[String]| {
            let names = columns.iter().map(|column| &*column.name).collect();
            let rows = self
                .0
                .entry((verb, names))
                .or_insert_with(|| Rows { columns: columns.into(), ..Rows::default() });
            rows.json.extend([if rows.count == 0 { "" } else { "," }, key]);
            cells
                .iter()
                .enumerate()
                .for_each(|(n, cell)| _ = write!(rows.json, ",\"c{n}\":{cell}"));
            rows.json.push('}');
            rows.count += 1;
        };
        if edit.deletes {
            add(Verb::Delete, &[], &[]);
        }
        if !edit.cells.is_empty() {
            add(if edit.inserts { Verb::Insert } else { Verb::Update }, &edit.columns, &edit.cells);
        }
    }
}

async fn run(
    client: &Client,
    table: &Table<'_>,
    verb: Verb,
    rows: &Rows<'_>,
) -> Result<(), Failure> {
    let (name, values, matches) = (&table.name, table.values(&rows.columns), table.matches());
    let list = |items: &mut dyn Iterator<Item = String>| Vec::from_iter(items).join(", ");
    let columns = || rows.columns.iter().map(|column| quote(&column.name)).enumerate();
    let sql = match verb {
        Verb::Delete => format!("DELETE FROM {name} AS t USING {values} WHERE {matches}"),
        Verb::Update => {
            let changes = list(&mut columns().map(|(n, column)| format!("{column} = v.c{n}")));
            format!("UPDATE {name} AS t SET {changes} FROM {values} WHERE {matches}")
        }
        Verb::Insert => {
            let key = list(&mut table.schema.key.iter().map(|column| quote(&column.name)));
            let parts = list(&mut (0..table.schema.key.len()).map(|n| format!("k{n}")));
            let (names, cells) = (
                list(&mut columns().map(|it| it.1)),
                list(&mut columns().map(|it| format!("c{}", it.0))),
            );
            format!(
                "INSERT INTO {name} ({key}, {names}) OVERRIDING SYSTEM VALUE SELECT {parts}, {cells} FROM {values} ORDER BY {parts} ON CONFLICT ({key}) DO NOTHING"
            )
        }
    };
    let count = client.execute_typed(&sql, &[(&format!("[{}]", rows.json), Type::TEXT)]).await?;
    if count == rows.count { Ok(()) } else { Err(Failure::Short) }
}

/// For each key that has a row: its place in the list, then, unless someone else has the row
/// locked, the row's address and the cells.
async fn lock(
    client: &Client,
    table: &Table<'_>,
    columns: &[&Column],
    keys: &[&str],
) -> Result<Vec<Row>, Failure> {
    let (name, values, matches) = (&table.name, table.values(&[]), table.matches());
    let cells: String =
        columns.iter().map(|column| format!(", {}", cells::select(column))).collect();
    let sql = format!(
        "SELECT v.ordinality, locked.* FROM {values}
         CROSS JOIN LATERAL (SELECT FROM {name} AS t WHERE {matches} LIMIT 1) AS seen
         LEFT JOIN LATERAL (SELECT t.tableoid::text || t.ctid::text {cells} FROM {name} AS t WHERE {matches}
             FOR NO KEY UPDATE SKIP LOCKED) AS locked ON true"
    );
    let json = if keys.is_empty() { "[]".into() } else { format!("[{}}}]", keys.join("},")) };
    Ok(client.query_typed(&sql, &[(&json, Type::TEXT)]).await?)
}

/// Ends with a commit, or else leaves the transaction for the caller to undo.
pub async fn write(
    client: &Client,
    table: &Table<'_>,
    flushes: &[Flush],
    begin: &str,
) -> Result<Vec<Outcome>, Failure> {
    let keys = Vec::from_iter(
        flushes
            .iter()
            .map(|flush| (!flush.patch().is_empty()).then(|| table.key_json(flush.record()))),
    );
    let (places, sought): (Vec<_>, Vec<_>) = keys
        .iter()
        .enumerate()
        .filter_map(|(place, key)| Some((place, &**key.as_ref()?.as_ref().ok()?)))
        .unzip();
    let (inputs, writers) = (
        table.inputs(flushes.iter()),
        Vec::from_iter(writers(flushes).into_iter().map(|it| it as i64)),
    );
    // A wait for the whole table says nothing about any row.
    let begin = async {
        let sql = format!(
            "{begin}; LOCK TABLE {} IN ROW EXCLUSIVE MODE; SET LOCAL lock_timeout = '50ms'",
            table.name
        );
        client.batch_execute(&sql).await.map_err(|error| Failure::Store(unavailable(error)))
    };
    let columns = Vec::from_iter(inputs.iter().map(|(_, column)| *column));
    let (begun, before, rows) = futures::join!(
        begin,
        fence(client, READ_FENCE, &writers),
        lock(client, table, &columns, &sought)
    );
    let ((), before, rows) = (begun?, before?, rows?);

    let (mut found, mut addresses) = (vec![None; flushes.len()], HashSet::new());
    for row in &rows {
        let address: Option<&str> = row.try_get(1)?;
        let cells = (2..row.len())
            .map(|index| row.try_get(index))
            .collect::<Result<Vec<Option<&str>>, _>>()?;
        // Two spellings of a key, as of a UUID, can name one row. The second waits its turn.
        let is_ours = address.is_some_and(|address| addresses.insert(address));
        if let Some(&place) = places.get(row.try_get::<_, i64>(0)? as usize - 1) {
            found[place] = Some(is_ours.then_some(cells));
        }
    }
    let (now, mut statements) = (wall_clock(), Statements::default());
    let mut plan = |flush, key: Option<Result<String, _>>, found: Option<Option<Vec<_>>>| {
        before.check(flush).map_or(Ok(()), Err)?;
        let Some(key) = key.transpose().map_err(Outcome::Rejected)? else {
            return Ok(Answer::default());
        };
        let stored = found.map(|cells| cells.ok_or(Outcome::Busy)).transpose()?;
        let edit = table.edit(flush, &inputs, stored.as_deref(), now).map_err(Outcome::Rejected)?;
        statements.add(&key, &edit);
        Ok(edit.answer)
    };
    let located = flushes.iter().zip(keys).zip(found);
    let plans = Vec::from_iter(located.map(|((flush, key), found)| plan(flush, key, found)));

    let mut sent = Vec::from_iter(
        statements
            .0
            .iter()
            .map(|((verb, _), rows)| maybe_done(Box::pin(run(client, table, *verb, rows)))),
    );
    // A statement is sent when it is first polled, and their order matters.
    for statement in &mut sent {
        let _ = futures::poll!(statement);
    }
    let (patient, fence) = futures::join!(
        client.batch_execute("SET LOCAL lock_timeout = '5s'"),
        fence(client, LOCK_FENCE, &writers)
    );
    for mut statement in sent {
        (&mut statement).await;
        Pin::new(&mut statement).take_output().transpose()?;
    }
    let ((), mut fence) = (patient?, fence?);
    let mut settle =
        |(flush, plan): (&Flush, Result<Answer, Outcome>)| match (plan, fence.check(flush)) {
            // Another copy of it committed after the fence was first read.
            (Ok(_), Some(_)) => Err(Failure::Raced),
            (Ok(answer), None) => Ok(fence.insert(flush, answer)),
            (Err(outcome), known) => Ok(known.unwrap_or(outcome)),
        };
    let outcomes = flushes.iter().zip(plans).map(&mut settle).collect::<Result<_, _>>()?;

    let (ids, marks): (Vec<_>, Vec<_>) =
        fence.writers.iter().map(|(&writer, mark)| (writer as i64, mark.to_string())).unzip();
    let marks = [(&ids as _, Type::INT8_ARRAY), (&marks as _, Type::TEXT_ARRAY)];
    // After a failed statement, COMMIT rolls back.
    let (fenced, committed) =
        futures::join!(client.execute_typed(WRITE_FENCE, &marks), client.batch_execute("COMMIT"));
    fenced
        .and(committed)
        .map_err(|error| Failure::Store(Error::new(ErrorKind::InDoubt, unavailable(error))))?;
    Ok(outcomes)
}
