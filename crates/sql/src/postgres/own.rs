//! The sink's own tables: their creation, the rights on them, the fence and the sweep.

use coalescer_model::{
    Error, Fence, Result,
    sink::{FENCE_KEPT_SECONDS, Finding, Server, Severity},
};
use tokio_postgres::{Client, SimpleQueryMessage, types::Type};

use super::{
    failure::{denied, not_connected, unavailable},
    pool::Lease,
};
use crate::{
    outbox::{Mode, Reply},
    server::{Failure, Purpose, parse_fence, review},
    shared,
};

/// The lock keeps instances that start together from creating the tables twice.
const CREATE: &str = "
    SET LOCAL lock_timeout = '3s';
    SELECT pg_advisory_xact_lock(hashtext('coalescer_format'));
    CREATE TABLE IF NOT EXISTS coalescer_format (version bigint NOT NULL);
    INSERT INTO coalescer_format SELECT 1 WHERE NOT EXISTS (SELECT FROM coalescer_format);
    CREATE TABLE IF NOT EXISTS coalescer_fences (
        writer bigint PRIMARY KEY, applied text NOT NULL, seen timestamptz NOT NULL);
    CREATE TABLE IF NOT EXISTS coalescer_records (
        tbl text COLLATE \"C\", key text COLLATE \"C\", key_type text COLLATE \"C\",
        fields jsonb NOT NULL, expires_at timestamptz, PRIMARY KEY (key, tbl, key_type))
        WITH (fillfactor = 85);
    CREATE INDEX IF NOT EXISTS coalescer_expiry ON coalescer_records (expires_at)
        WHERE expires_at IS NOT NULL;";

/// Checks the tables' format. If they are missing, gives the remedy for a role that may not create
/// them.
async fn find_tables(lease: &Lease) -> Result<Result<(), String>> {
    let sql = "SELECT to_regclass('coalescer_format') IS NOT NULL, quote_ident(current_user),
        coalesce(quote_ident(current_schema()), 'public')";
    let row = lease.query_typed_one(sql, &[]).await.map_err(unavailable)?;
    let text = |index| row.try_get::<_, &str>(index).map_err(unavailable);
    let (role, schema) = (text(1)?, text(2)?);
    let missing = format!(
        "coalescer needs its own tables: run GRANT USAGE, CREATE ON SCHEMA {schema} TO {role}, \
         or create them as docs/sql.md shows"
    );
    if !row.try_get(0).map_err(unavailable)? {
        return Ok(Err(missing));
    }
    let sql = "SELECT coalesce(max(version), 0)::bigint FROM coalescer_format";
    let version = lease.query_typed_one(sql, &[]).await.and_then(|row| row.try_get(0));
    let remedy = format!("run: GRANT SELECT ON coalescer_format TO {role}");
    match version.map_err(|error| denied(error, remedy))? {
        // A dump of the schema has no rows.
        0 => Ok(Err(missing)),
        version => shared::check_format(version).map(Ok),
    }
}

/// A pooler may make its own login to the server only now.
async fn begin(lease: &Lease) -> Result<()> {
    lease.batch_execute(&lease.opening(Purpose::Write)).await.map_err(not_connected)
}

pub async fn create_tables(lease: &Lease) -> Result<()> {
    begin(lease).await?;
    if let Err(remedy) = find_tables(lease).await? {
        lease.batch_execute(CREATE).await.map_err(|error| denied(error, remedy))?;
    }
    lease.batch_execute("COMMIT").await.map_err(unavailable)
}

/// For each table, the GRANT that is missing, and whether flushes need it or only the sweep.
const GRANTS: &str = "
    SELECT name, format('GRANT %s ON %s TO %I', string_agg(needed, ', '), name, current_user),
        bool_or(needed <> 'DELETE'), to_regclass(name) IS NULL
    FROM unnest('{coalescer_fences, coalescer_records}'::text[]) AS name,
        unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) AS needed
    WHERE has_table_privilege(to_regclass(name), needed) IS NOT TRUE GROUP BY name";

const SERVER: &str = "
    SELECT current_setting('server_version'), current_setting('server_version_num')::int >= 120000,
        current_setting('transaction_read_only')::bool, current_setting('fsync')::bool,
        has_schema_privilege(current_schema(), 'CREATE') IS TRUE";

pub async fn inspect(lease: &Lease, has_mapped_tables: bool) -> Result<Vec<Finding>> {
    begin(lease).await?;
    let server = lease.query_typed_one(SERVER, &[]).await.map_err(unavailable)?;
    let flag = |index| server.try_get::<_, bool>(index).map_err(unavailable);
    let (is_recent, is_read_only, syncs, may_create) = (flag(1)?, flag(2)?, flag(3)?, flag(4)?);
    if is_read_only {
        let why = "PostgreSQL: the server is read-only; name the primary in the URL";
        return Err(Error::unavailable(why));
    }
    let version = format!("PostgreSQL {}", server.try_get::<_, &str>(0).map_err(unavailable)?);
    let mut findings = vec![review::version(version, is_recent, "PostgreSQL 12")];
    if !syncs {
        let why = "it is off, so a power cut loses what was stored; turn it on";
        findings.push(Finding::new(Severity::Risk, "fsync", why));
    }
    let faults = match find_tables(lease).await? {
        Ok(()) => missing_grants(lease, has_mapped_tables).await.map_err(unavailable)?,
        Err(remedy) => vec![review::absent(may_create, remedy)],
    };
    findings.extend(review::or_fine(faults));
    lease.batch_execute("COMMIT").await.map(|()| findings).map_err(unavailable)
}

async fn missing_grants(
    lease: &Lease,
    has_mapped_tables: bool,
) -> Result<Vec<Finding>, tokio_postgres::Error> {
    let finding = |row: tokio_postgres::Row| {
        let (table, grant): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        let message = match row.try_get(3)? {
            true => format!("{table} does not exist; create it as docs/sql.md shows"),
            false => format!("permission denied for table {table}; run: {grant}"),
        };
        Ok(review::own(table, row.try_get(2)?, has_mapped_tables, message))
    };
    lease.query_typed(GRANTS, &[]).await?.into_iter().map(finding).collect()
}

pub const READ_FENCE: &str = "SELECT writer, applied FROM coalescer_fences WHERE writer = ANY ($1)";
pub const LOCK_FENCE: &str = "INSERT INTO coalescer_fences SELECT unnest($1), '', now()
    ON CONFLICT (writer) DO UPDATE SET seen = now() RETURNING writer, applied";
const WRITE_FENCE: &str = "UPDATE coalescer_fences SET applied = v.applied
    FROM unnest($1, $2) AS v (id, applied) WHERE writer = v.id";

pub async fn read_fence(client: &Client, sql: &str, writers: &[i64]) -> Result<Fence> {
    let rows = client.query_typed(sql, &[(&writers, Type::INT8_ARRAY)]).await;
    let rows = rows.map_err(|error| unavailable(error).context("the fence"))?;
    let marks = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    parse_fence(marks.collect::<Result<Vec<_>, _>>().map_err(unavailable)?)
}

pub async fn fence(client: &Client, sql: &str, writers: &[i64]) -> Result<Fence, Failure> {
    read_fence(client, sql, writers).await.map_err(Failure::Store)
}

/// Notes which server the transaction has reached.
pub async fn identify(lease: &Lease) -> Result<(), tokio_postgres::Error> {
    let sql = "SELECT timestamptz_send(pg_postmaster_start_time()) WHERE NOT pg_is_in_recovery()";
    let rows = lease.query_typed(sql, &[]).await?;
    *lease.server.lock() = rows.first().map(|row| row.try_get(0)).transpose()?.map(Server::named);
    Ok(())
}

pub async fn open(lease: &Lease) -> Result<()> {
    let begin = lease.opening(Purpose::Write);
    let (begun, identified) = futures::join!(lease.batch_execute(&begin), identify(lease));
    begun.and(identified).map_err(unavailable)
}

pub async fn execute(lease: &Lease, mode: Option<Mode>, sql: &str) -> Result<Reply> {
    let level = if mode == Some(Mode::Write) { "READ COMMITTED" } else { "REPEATABLE READ" };
    // A recount may take long. Every other caller has a deadline of its own.
    let whole = mode.map(|_| {
        format!(
            "BEGIN ISOLATION LEVEL {level}; SET LOCAL lock_timeout = '2s'; SET LOCAL statement_timeout = 0;
             SET LOCAL jit = off; SET LOCAL DateStyle = ISO; {sql};
             SELECT timestamptz_send(pg_postmaster_start_time()); COMMIT"
        )
    });
    let mut reply = Reply::default();
    for message in lease.simple_query(whole.as_deref().unwrap_or(sql)).await.map_err(unavailable)? {
        match message {
            SimpleQueryMessage::Row(row) => {
                reply.push((0..row.len()).map(|it| row.get(it).map(Into::into)))
            }
            SimpleQueryMessage::CommandComplete(rows) => reply.changed += rows,
            _ => {}
        }
    }
    if let Some(started) = reply.rows.pop_if(|_| mode.is_some()) {
        reply.server = Server::named(started.text(0).as_bytes()).id;
    }
    Ok(reply)
}

pub async fn commit(lease: &Lease, fence: &Fence) -> Result<()> {
    let (ids, marks): (Vec<_>, Vec<_>) =
        fence.writers.iter().map(|(&writer, mark)| (writer as i64, mark.to_string())).unzip();
    let marks = [(&ids as _, Type::INT8_ARRAY), (&marks as _, Type::TEXT_ARRAY)];
    // After a failed statement, COMMIT rolls back.
    let (fenced, committed) =
        futures::join!(lease.execute_typed(WRITE_FENCE, &marks), lease.batch_execute("COMMIT"));
    fenced.and(committed).map_err(unavailable)
}

pub async fn sweep(lease: &Lease, second: i64, rows: i64) -> Result<()> {
    let begin = format!("{}; SET LOCAL lock_timeout = 10", lease.opening(Purpose::Write));
    let sql = format!(
        "{begin}; DELETE FROM coalescer_fences WHERE seen < now() - interval '{FENCE_KEPT_SECONDS} seconds';
         COMMIT; {begin};
         DELETE FROM coalescer_records WHERE ctid = ANY (array(SELECT ctid FROM coalescer_records
             WHERE expires_at <= to_timestamp({second}) ORDER BY expires_at LIMIT {rows} FOR UPDATE SKIP LOCKED));
         COMMIT"
    );
    lease.batch_execute(&sql).await.map_err(unavailable)
}
