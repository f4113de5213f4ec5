//! The statements of a recount.

use coalescer_model::{
    Result,
    sink::outbox::{Piece, Tally},
};

use super::{
    counter::{Counter, Table},
    database::{Database, Mode},
    flavor::{Flavor::*, joined},
};

/// A piece ends after so many rows of the source, or of the target. One key is never divided.
const SOURCE_ROWS: usize = 100_000;
const TARGET_ROWS: usize = 20_000;

/// The condition for the keys whose first part lies between these literals.
fn range(counter: &Counter, table: &Table, after: Option<&str>, upto: Option<&str>) -> String {
    let bounds = [(">", after), ("<=", upto)].into_iter();
    let bounds = bounds.filter_map(|(sign, it)| {
        Some(format!("{}{} {sign} {}", table.key[0], counter.collate, it?))
    });
    joined(table.key.iter().map(|it| format!("{it} IS NOT NULL")).chain(bounds), " AND ")
}

async fn end(db: &dyn Database, counter: &Counter, after: Option<&str>) -> Result<Option<String>> {
    let collate = &counter.collate;
    let last = |table: &Table, rows: usize| {
        let (first, name, range) = (&table.key[0], &table.sql, range(counter, table, after, None));
        format!(
            "SELECT k FROM (SELECT {first} AS k FROM {name} WHERE {range} ORDER BY {first}{collate} LIMIT 1 OFFSET {rows}) AS t"
        )
    };
    let literal = if counter.flavor == Postgres { "quote_literal" } else { "quote" };
    let (source, target) = (last(&counter.source, SOURCE_ROWS), last(&counter.target, TARGET_ROWS));
    let sql = format!(
        "SELECT {literal}(k) FROM ({source} UNION ALL {target}) AS ends ORDER BY k{collate} LIMIT 1"
    );
    Ok(db.run(Mode::Read, vec![sql]).await?.rows.pop().and_then(|mut it| it.take(0)))
}

/// For each key: whether the target has it, the stored values, and the counted ones.
fn compare(counter: &Counter, after: Option<&str>, upto: Option<&str>) -> String {
    let Counter { source, target, fields, collate, .. } = counter;
    let parts = Vec::from_iter((0..target.key.len()).map(|n| format!("k{n}")));
    let values = Vec::from_iter((0..2 * fields.len()).map(|n| format!("v{n}")));
    let zeros = vec!["0".to_owned(); fields.len()];
    let stored = fields.iter().map(|it| format!("coalesce({}, 0)", it.column)).chain(zeros.clone());
    let stored = target.key.iter().cloned().chain(stored).zip(parts.iter().chain(&values));
    let counted = [source.key.clone(), zeros, counter.totals()].concat().join(", ");
    let mut key = parts.clone();
    key[0] += collate;
    format!(
        "SELECT 'tally', {}, max(present), {} FROM (
             SELECT 1 AS present, {} FROM {} WHERE {}
             UNION ALL SELECT 0, {counted} {} AND {} GROUP BY {}) AS sides GROUP BY {}",
        counter.key_json(&parts),
        joined(values.iter().map(|it| format!("sum({it})")), ", "),
        joined(stored.map(|(value, name)| format!("{value} AS {name}")), ", "),
        target.sql,
        range(counter, target, after, upto),
        counter.counted_rows(),
        range(counter, source, after, upto),
        source.key.join(", "),
        key.join(", "),
    )
}

pub async fn piece(db: &dyn Database, place: usize, after: Option<&str>) -> Result<Piece> {
    let (flavor, counter) = (db.flavor(), Counter::learn(db, place).await?);
    let next = end(db, &counter, after).await?;
    let (prefix, length) = (flavor.text(&counter.prefix), counter.prefix.chars().count());
    // Rows that a policy hides would be taken for gone. This makes it an error.
    let unhidden = (flavor == Postgres).then(|| "SET LOCAL row_security = off".into());
    let statements = unhidden.into_iter().chain([
        "SELECT 'version', value FROM coalescer_outbox_state WHERE name = 'recount'".into(),
        compare(&counter, after, next.as_deref()),
        format!("SELECT 'pending', body FROM coalescer_outbox WHERE substr(body, 1, {length}) = {prefix} ORDER BY id"),
    ]);
    let mut piece = Piece { tallies: Vec::new(), pending: Vec::new(), version: 0, next };
    for mut row in db.run(Mode::Read, statements.collect()).await?.rows {
        match row.text(0) {
            "version" => piece.version = row.number(1)?,
            "pending" => piece.pending.extend(row.take(1)),
            _ if row.text(2) == "1" || counter.creates_rows => {
                let mut stored =
                    (3..row.0.len()).map(|it| row.number(it)).collect::<Result<Vec<_>>>()?;
                let counted = stored.split_off(stored.len() / 2);
                piece.tallies.push(Tally { key: row.text(1).into(), stored, counted });
            }
            _ => {}
        }
    }
    Ok(piece)
}

pub async fn correct(db: &dyn Database, version: i64, bodies: &[String]) -> Result<Option<i64>> {
    let (flavor, next) = (db.flavor(), fastrand::i64(1..));
    let is_ours = format!("FROM coalescer_outbox_state WHERE name = 'recount' AND value = {next}");
    // SQLite joins at most 500 queries.
    let insert = |some: &[String]| {
        let rows = joined(
            some.iter().map(|it| format!("SELECT {} AS body", flavor.text(it))),
            " UNION ALL ",
        );
        format!(
            "INSERT INTO coalescer_outbox (body) SELECT body FROM ({rows}) AS bodies WHERE EXISTS (SELECT 1 {is_ours})"
        )
    };
    let take = format!(
        "UPDATE coalescer_outbox_state SET value = {next} WHERE name = 'recount' AND value = {version}"
    );
    let statements = [take]
        .into_iter()
        .chain(bodies.chunks(100).map(insert))
        .chain([format!("SELECT 1 {is_ours}")]);
    Ok(db.run(Mode::Write, statements.collect()).await?.rows.first().map(|_| next))
}
