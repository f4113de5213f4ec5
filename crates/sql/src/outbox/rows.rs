//! The statements on the outbox's own tables.

use std::time::Duration;

use coalescer_model::{
    Flush, Ranges, Rejection, Result, limits,
    sink::outbox::{Fate, LEASE, Letter, Page, Row, Survey},
};

use super::{
    database::{Cells, Database, Mode},
    flavor::{
        Flavor::{self, *},
        joined,
    },
};

pub const TAKEN: &str = "another instance has applied these rows of the outbox";
/// A longer body is fetched apart, so that no reply is larger than expected.
const SHORT: usize = 512;
/// MariaDB makes a join of a list of 1,000.
const LIST: usize = 900;

/// The statements that delete the rows which these flushes claim, and how many they must meet.
pub fn claims<'a>(flavor: Flavor, flushes: impl Iterator<Item = &'a Flush>) -> (Vec<String>, u64) {
    let mut all = Vec::from_iter(flushes.flat_map(Flush::claims).flat_map(Ranges::as_slice));
    all.sort_unstable();
    let mut ids = Ranges::default();
    all.iter().for_each(|&&(first, last)| ids.insert(first, last));
    // A row that two of them claim counts twice, so that the count is not met.
    let rows = all.iter().map(|(first, last)| last - first + 1).sum();
    // MySQL would lock the row after a range too, and so wait for an open transaction.
    let is_long = |(first, last): &(u64, u64)| last - first >= 32 && flavor != Mysql;
    let (long, short): (Vec<_>, Vec<_>) = ids.as_slice().iter().copied().partition(is_long);
    let short = Vec::from_iter(short.iter().flat_map(|it| it.0..=it.1).map(|id| id.to_string()));
    let long = long.into_iter().map(|(first, last)| format!("id BETWEEN {first} AND {last}"));
    let conditions = long.chain(short.chunks(LIST).map(|ids| format!("id IN ({})", ids.join(","))));
    let delete = match flavor {
        Mysql => "DELETE o FROM coalescer_outbox AS o FORCE INDEX (PRIMARY)",
        Postgres | Sqlite => "DELETE FROM coalescer_outbox",
    };
    let deletes = conditions.map(|it| format!("{delete} WHERE {it}"));
    (by_index(flavor).into_iter().chain(deletes).collect(), rows)
}

/// The statistics of a table that is mostly dead rows mislead the planner.
fn by_index(flavor: Flavor) -> Option<String> {
    (flavor == Postgres)
        .then(|| "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off".into())
}

/// The cells that [`with_bodies`] takes.
fn columns(flavor: Flavor) -> String {
    let bytes = if flavor == Sqlite { "length(CAST(body AS BLOB))" } else { "octet_length(body)" };
    format!("id, created_ms, {bytes}, CASE WHEN {bytes} <= {SHORT} THEN body END")
}

/// The first rows of these ranges.
fn select(flavor: Flavor, what: &str, ranges: &[(u64, u64)], limit: usize) -> String {
    let rest = format!("ORDER BY id LIMIT {limit}");
    let each =
        |spell: fn(&(u64, u64)) -> String, between| joined(ranges.iter().map(spell), between);
    match (flavor, ranges) {
        (Postgres, [_, _, ..]) => format!(
            "SELECT o.* FROM (VALUES {}) AS r (low, high), LATERAL (SELECT {what} FROM coalescer_outbox
             WHERE id BETWEEN low AND high {rest}) AS o {rest}",
            each(|(first, last)| format!("({first},{last})"), ",")
        ),
        (Sqlite, [_, _, ..]) => format!(
            "SELECT {what} FROM (VALUES {}) CROSS JOIN coalescer_outbox
             WHERE id BETWEEN column1 AND column2 {rest}",
            each(|(first, last)| format!("({first},{last})"), ",")
        ),
        _ => format!(
            "SELECT {what} FROM coalescer_outbox WHERE {} {rest}",
            each(|(first, last)| format!("id BETWEEN {first} AND {last}"), " OR ")
        ),
    }
}

/// Ends with the row that passes `most` bytes.
async fn with_bodies(
    db: &dyn Database,
    table: &str,
    found: &mut [Cells],
    most: usize,
) -> Result<Vec<Row>> {
    let (mut rows, mut long, mut bytes) = (Vec::with_capacity(found.len()), Vec::new(), 0);
    for cells in found {
        let length: usize = cells.number(2)?;
        if (SHORT + 1..=limits::UPDATE_BYTES).contains(&length) {
            long.push(cells.text(0).to_owned());
        }
        rows.push(Row { id: cells.number(0)?, time: cells.number(1)?, body: cells.take(3) });
        bytes += length;
        if bytes > most {
            break;
        }
    }
    if !long.is_empty() {
        let select = |ids: &[String]| {
            format!("SELECT id, body FROM {table} WHERE id IN ({})", ids.join(","))
        };
        let statements = by_index(db.flavor()).into_iter().chain(long.chunks(LIST).map(select));
        for mut cells in db.run(Mode::Read, statements.collect()).await?.rows {
            if let Ok(place) = rows.binary_search_by_key(&cells.number(0)?, |row| row.id) {
                rows[place].body = cells.take(1);
            }
        }
    }
    Ok(rows)
}

pub async fn read(db: &dyn Database, ids: &Ranges, limit: usize, bytes: usize) -> Result<Page> {
    let (flavor, ids) = (db.flavor(), ids.as_slice());
    // The last range is the long one, and by itself it needs no sorting.
    let parts: [_; 2] = ids.split_at(ids.len().saturating_sub(1)).into();
    let parts = parts.into_iter().filter(|it| !it.is_empty());
    let selects = parts.map(|it| select(flavor, &columns(flavor), it, limit));
    let mut reply =
        db.run(Mode::Read, by_index(flavor).into_iter().chain(selects).collect()).await?;
    reply.rows.truncate(limit);
    let rows = with_bodies(db, "coalescer_outbox", &mut reply.rows, bytes).await?;
    let is_whole = rows.len() == reply.rows.len() && rows.len() < limit;
    Ok(Page { rows, is_whole, server: reply.server })
}

pub async fn writers(db: &dyn Database, gaps: &Ranges) -> Result<Option<Vec<String>>> {
    // A transaction has this lock before it gets an id. A prepared one has no name that lasts.
    let holders = "SELECT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_locks
        WHERE relation = 'coalescer_outbox'::regclass AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let (mode, sql) = match db.flavor() {
        Postgres => (Mode::Read, holders.into()),
        Mysql => (Mode::Peek, select(Mysql, "NULL", gaps.as_slice(), 1)),
        // It has one writer at a time.
        Sqlite => return Ok(Some(Vec::new())),
    };
    Ok(db.run(mode, vec![sql]).await?.rows.iter_mut().map(|it| it.take(0)).collect())
}

pub async fn lead(db: &dyn Database, own: i64) -> Result<bool> {
    let (now, lease) = (db.flavor().now(), LEASE.as_millis());
    // The last condition is for a clock that was set back.
    let take = format!(
        "UPDATE coalescer_outbox_state SET value = {own}, until_ms = {now} + {lease}
         WHERE name = 'drainer' AND (value = {own} OR until_ms < {now} OR until_ms > {now} + 2 * {lease})"
    );
    let ask =
        format!("SELECT 1 FROM coalescer_outbox_state WHERE name = 'drainer' AND value = {own}");
    Ok(!db.run(Mode::Write, vec![take, ask]).await?.rows.is_empty())
}

pub async fn survey(db: &dyn Database) -> Result<Survey> {
    let sql = format!(
        "SELECT count(*), min(id), max(id), {} - min(created_ms),
         (SELECT count(*) FROM coalescer_outbox_letters) FROM coalescer_outbox WHERE id > 0",
        db.flavor().now()
    );
    let Some(it) = db.run(Mode::Read, vec![sql]).await?.rows.pop() else {
        return Ok(Survey::default());
    };
    let age = Duration::from_millis(it.number::<i64>(3)?.max(0) as u64);
    let (rows, first, last, letters) = (it.number(0)?, it.number(1)?, it.number(2)?, it.number(4)?);
    Ok(Survey { rows, first, last, age, letters })
}

pub async fn set_aside(db: &dyn Database, rows: &[(u64, Rejection)]) -> Result<()> {
    let flavor = db.flavor();
    let statements = |alike: &[(u64, Rejection)]| {
        let (ids, why) = (joined(alike.iter().map(|it| it.0.to_string()), ","), &alike[0].1);
        let field = why.field().map_or("NULL".into(), |it| flavor.text(&it));
        let (reason, lock) = (flavor.text(&why.to_string()), flavor.for_update());
        let index = if flavor == Mysql { "FORCE INDEX (PRIMARY)" } else { "" };
        let rows = format!("FROM coalescer_outbox {index} WHERE id IN ({ids})");
        [
            format!(
                "INSERT INTO coalescer_outbox_letters (body, field, reason)
                 SELECT body, {field}, {reason} {rows} ORDER BY id{lock}"
            ),
            format!("DELETE {} {rows}", if flavor == Mysql { "coalescer_outbox" } else { "" }),
        ]
    };
    for some in rows.chunks(LIST) {
        let all = some.chunk_by(|one, next| one.1 == next.1).flat_map(statements);
        db.run(Mode::Write, by_index(flavor).into_iter().chain(all).collect()).await?;
    }
    Ok(())
}

pub async fn letters(db: &dyn Database, after: u64, limit: usize) -> Result<Vec<Letter>> {
    let (table, columns, limit) =
        ("coalescer_outbox_letters", columns(db.flavor()), limit.min(1000));
    let sql = format!(
        "SELECT {columns}, field, reason FROM {table} WHERE id > {after} ORDER BY id LIMIT {limit}"
    );
    let mut found = db.run(Mode::Read, vec![sql]).await?.rows;
    let rows = with_bodies(db, table, &mut found, 1 << 20).await?;
    let letter = |(row, mut cells): (Row, Cells)| Letter {
        row,
        field: cells.take(4).map(Into::into),
        reason: cells.take(5).unwrap_or_default(),
    };
    Ok(rows.into_iter().zip(found).map(letter).collect())
}

pub async fn end_letter(db: &dyn Database, id: u64, fate: Fate<'_>) -> Result<()> {
    let (row, lock) =
        (format!("FROM coalescer_outbox_letters WHERE id = {id}"), db.flavor().for_update());
    let body = match fate {
        Fate::Drop => None,
        Fate::Retry => Some("body".into()),
        Fate::Mend(body) => Some(db.flavor().text(body)),
    };
    let insert =
        body.map(|it| format!("INSERT INTO coalescer_outbox (body) SELECT {it} {row}{lock}"));
    db.run(Mode::Write, insert.into_iter().chain([format!("DELETE {row}")]).collect())
        .await
        .map(drop)
}
