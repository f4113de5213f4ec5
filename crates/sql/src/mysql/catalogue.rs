//! What the catalogue says of a mapped table.

use coalescer_model::{Error, Result, Value};

use super::{
    cells::{self, quoted},
    columns,
    failure::{LOCK_TIMEOUT, LOCKED, NO_TABLE, code, denied, unavailable},
    pool::{Lease, Reply},
};
use crate::{
    server::cells::from_json,
    shared::{
        Column, ColumnType, Definition, IndexPart, Initial, Limit, Mapped, Traits, backtick,
        check::{self, Token},
    },
};

pub async fn define(lease: &mut Lease, mapped: &Mapped) -> Result<Definition> {
    let server = lease.server.clone();
    let (database, table) = match &mapped.path[..] {
        [table] => (quoted(&server.database), quoted(table)),
        [database, table] => (quoted(database), quoted(table)),
        _ => return Err(Error::config("sql_table is TABLE or DATABASE.TABLE")),
    };
    let (name, this) =
        (mapped.sql_name(backtick), format!("table_schema = {database} AND table_name = {table}"));
    let is_usable = if server.is_mariadb { "ignored = 'NO'" } else { "is_visible = 'YES'" };
    let neighbours = Vec::from_iter(mapped.neighbours().map(quoted)).join(", ");
    // MariaDB adds this column to each unique index of a table that keeps its history.
    let row_end = format!(
        "SELECT column_name FROM information_schema.columns
         WHERE {this} AND generation_expression = 'ROW END'"
    );
    let sql = format!(
        "{} WHERE {this} ORDER BY ordinal_position;
         SELECT engine FROM information_schema.tables WHERE {this};
         SELECT index_name, IF(sub_part IS NULL, column_name, ''), index_type
             FROM information_schema.statistics WHERE {this} AND non_unique = 0 AND {is_usable}
             AND coalesce(column_name, '') NOT IN ({row_end})
             ORDER BY index_type, index_name, seq_in_index;
         SELECT 1 FROM information_schema.triggers WHERE event_object_schema = {database}
             AND event_object_table = {table} AND action_timing = 'BEFORE';
         SELECT IF(table_name = {table}, referenced_table_name, table_name)
             FROM information_schema.key_column_usage WHERE table_schema = {database}
             AND table_name IN ({neighbours}) AND referenced_table_name IS NOT NULL
             AND {table} IN (table_name, referenced_table_name)",
        columns::SELECT
    );
    let traits = Traits { has_backticks: true, role: server.account.clone(), ..Traits::default() };
    let grant = format!("run: GRANT SELECT, INSERT, UPDATE ON {name} TO {}", server.account);
    let failure = |error| match code(&error) {
        Some(LOCK_TIMEOUT) => Error::unavailable(LOCKED),
        _ => denied(error, &grant),
    };
    // The catalogue hides a table without rights, and MariaDB's hides constraints. This does not.
    let create = match lease.run(format!("SHOW CREATE TABLE {name}")).await {
        Err(error) if code(&error) == Some(NO_TABLE) => {
            return Ok(Definition { traits, ..Definition::default() });
        }
        shown => shown
            .map_err(failure)?
            .iter()
            .flat_map(Reply::arrays)
            .map(|[_, sql]| sql)
            .collect::<String>(),
    };
    let replies = lease.run(sql).await.map_err(failure)?;
    let [listed, engine, indexes, triggers, linked] = &replies[..] else {
        return Err(Error::unavailable("MySQL: the catalogue gave too few answers"));
    };
    if listed.rows.is_empty() {
        return Err(Error::unavailable(format_args!("MySQL: {name} is being altered")));
    }
    // The catalogue leaves out a column without rights, which must not pass for one that is gone.
    if create.lines().filter(|line| line.starts_with("  `")).count() > listed.rows.len() {
        return Err(Error::config(format_args!(
            "MySQL: {name} has columns that are hidden from the account; {grant}"
        )));
    }
    let [engine] = engine.arrays().next().unwrap_or_default();
    refuse_engine(&name, &engine).map_err(Error::config)?;
    let (mut columns, defaults): (Vec<_>, Vec<_>) =
        listed.arrays().map(|row| columns::column(row, &name, &server)).unzip();
    // Each constraint has a line of its own.
    for line in create.lines().filter(|line| !line.contains("NOT ENFORCED")) {
        check::in_table(&columns::tokens(line)).for_each(|check| add_check(&mut columns, check));
    }
    evaluate(lease, columns.iter_mut().zip(defaults)).await?;
    // MariaDB opens every table to answer this, so it is asked once, and only where it matters.
    let is_referred_to = match mapped.last_schema() {
        Some(schema) => schema.traits.is_referred_to,
        None if mapped.has_on_missing() => false,
        None => {
            let referrers = lease.run(format!(
                "SELECT 1 FROM information_schema.key_column_usage WHERE
                 referenced_table_schema = {database} AND referenced_table_name = {table} LIMIT 1"
            ));
            referrers.await.map_err(failure)?.iter().any(|reply| !reply.rows.is_empty())
        }
    };
    let traits = Traits { is_referred_to, ..traits };
    let (index, parts) = key_index(&name, indexes, mapped.key(), &columns)?.unzip();
    Ok(Definition {
        columns,
        unique: Vec::from_iter(parts),
        linked: linked.arrays().map(|[table]| table).collect(),
        traits: Traits { has_before_trigger: !triggers.rows.is_empty(), index, ..traits },
    })
}

/// A row and the fence must change together.
pub fn refuse_engine(table: &str, engine: &str) -> Result<(), String> {
    match engine {
        "InnoDB" => Ok(()),
        "" => Err(format!("{table} is a view; map the table behind it")),
        _ => Err(format!(
            "{table} uses the engine {engine}, and coalescer needs InnoDB's transactions; \
             run: ALTER TABLE {table} ENGINE = InnoDB"
        )),
    }
}

/// The unique index on the whole of exactly these columns, with its name.
fn key_index(
    table: &str,
    indexes: &Reply,
    key: &[String],
    columns: &[Column],
) -> Result<Option<(String, Vec<IndexPart>)>> {
    let parts = Vec::from_iter(indexes.arrays::<3>());
    let is_on_key = |index: &&[[String; 3]]| {
        index.len() == key.len() && index.iter().all(|[_, column, _]| key.contains(column))
    };
    let Some([[name, _, kind], ..]) = parts.chunk_by(|[a, ..], [b, ..]| a == b).find(is_on_key)
    else {
        return Ok(None);
    };
    if kind == "HASH" {
        return Err(Error::config(format_args!(
            "the unique index {} of {table} is a hash, by which MariaDB cannot find rows, so each flush \
             would scan and lock them all; drop any USING HASH, and shorten the key to 3,072 bytes, \
             as with ALTER TABLE {table} MODIFY to varchar(768), or to varchar(3072) CHARACTER SET ascii",
            backtick(name)
        )));
    }
    let part = |column: &Column| IndexPart {
        column: column.name.clone(),
        collation: column.collation.clone(),
        folding: None,
    };
    let key = columns.iter().filter(|column| key.contains(&column.name));
    Ok(Some((name.clone(), key.map(part).collect())))
}

fn add_check(columns: &mut [Column], tokens: &[Token]) {
    // MariaDB's JSON is text with this check.
    if let [_, function, _, Token::Quoted(name), _, _] = tokens
        && function.is("json_valid")
        && let Some(column) = columns.iter_mut().find(|column| column.name == *name)
    {
        (column.kind, column.limit) = (ColumnType::Json, Limit::None);
    }
    // What is said of text is for its collation to judge.
    for rule in check::rules(tokens) {
        let is_its = |it: &&mut Column| it.name == rule.column && it.kind != ColumnType::Text;
        columns.iter_mut().find(is_its).into_iter().for_each(|it| it.rules.push(rule.clone()));
    }
}

/// Has the server work out the defaults that do not vary.
async fn evaluate(
    lease: &mut Lease,
    defaults: impl Iterator<Item = (&mut Column, Option<String>)> + Send,
) -> Result<()> {
    let (columns, expressions): (Vec<_>, Vec<_>) =
        defaults.filter_map(|(column, sql)| Some((column, sql?))).unzip();
    if columns.is_empty() {
        return Ok(());
    }
    let replies = lease.run(format!("SELECT {}", expressions.join(", "))).await;
    let replies = replies.map_err(|error| unavailable(error).context("the defaults"))?;
    let cells = replies.into_iter().flat_map(|reply| reply.rows).flatten();
    for (column, cell) in columns.into_iter().zip(cells) {
        let cell = cell.map(|cell| cells::to_json(column, cell));
        column.initial = match from_json(&column.kind, cell.as_deref()) {
            // A zero date is no time, but it does fill its column.
            Value::Null if column.is_required => Initial::Varies,
            Value::Null => Initial::Null,
            value => Initial::Constant(column.hold(value.clone()).unwrap_or(value)),
        };
    }
    Ok(())
}
