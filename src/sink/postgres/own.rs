//! The sink's own tables: their creation, the rights on them, the fence and the sweep.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tokio_postgres::{Client, types::Type};

use super::{
    failure::{Failure, denied, unavailable},
    pool::{Lease, Purpose},
};
use crate::{
    Error, Result,
    clock::wall_clock,
    model::{Fence, Mark},
    sink::{sql, support::FENCE_KEPT_SECONDS},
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

pub async fn create_tables(lease: &Lease<'_>) -> Result<()> {
    lease.batch_execute(&lease.begin(Purpose::Write)).await.map_err(unavailable)?;
    let sql = "SELECT to_regclass('coalescer_format') IS NOT NULL, quote_ident(current_user),
        coalesce(quote_ident(current_schema()), 'public')";
    let row = lease.query_typed_one(sql, &[]).await.map_err(unavailable)?;
    let text = |index| row.try_get::<_, &str>(index).map_err(unavailable);
    let (role, schema) = (text(1)?, text(2)?);
    if !row.try_get(0).map_err(unavailable)? {
        let remedy = format!(
            "coalescer needs its own tables: run GRANT USAGE, CREATE ON SCHEMA {schema} TO {role}, \
             or create them as docs/sql.md shows"
        );
        lease.batch_execute(CREATE).await.map_err(|error| denied(error, remedy))?;
    }
    let sql = "SELECT coalesce(max(version), 0)::bigint FROM coalescer_format";
    let version = lease.query_typed_one(sql, &[]).await.and_then(|row| row.try_get(0));
    let remedy = format!("run: GRANT SELECT ON coalescer_format TO {role}");
    sql::check_format(version.map_err(|error| denied(error, remedy))?)?;
    lease.batch_execute("COMMIT").await.map_err(unavailable)
}

/// For each table, the GRANT that is missing, and whether flushes need it or only the sweep.
const GRANTS: &str = "
    SELECT name, format('GRANT %s ON %s TO %I', string_agg(needed, ', '), name, current_user),
        bool_or(needed <> 'DELETE'), to_regclass(name) IS NULL
    FROM unnest('{coalescer_fences, coalescer_records}'::text[]) AS name,
        unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) AS needed
    WHERE has_table_privilege(to_regclass(name), needed) IS NOT TRUE GROUP BY name";

/// What keeps flushes from using these tables. Beside mapped tables, documents may not be in use.
pub async fn check(lease: &Lease<'_>, has_mapped_tables: bool) -> Result<Vec<Error>> {
    let inspect = async {
        lease.batch_execute(&lease.begin(Purpose::Write)).await?;
        let mut errors = Vec::new();
        for row in lease.query_typed(GRANTS, &[]).await? {
            let (table, grant): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
            let error = match row.try_get(3)? {
                true => format!("{table} does not exist; create it as docs/sql.md shows"),
                false => format!("permission denied for table {table}; run: {grant}"),
            };
            if row.try_get(2)? && (table == "coalescer_fences" || !has_mapped_tables) {
                errors.push(Error::config(format_args!("PostgreSQL: {error}")));
            } else {
                tracing::warn!("PostgreSQL: {error}");
            }
        }
        let mode = lease.query_typed_one("SHOW transaction_read_only", &[]).await?;
        if mode.try_get::<_, &str>(0)? == "on" {
            let why = "PostgreSQL: the server is read-only; name the primary in the URL";
            errors.push(Error::unavailable(why));
        }
        lease.batch_execute("COMMIT").await.map(|()| errors)
    };
    inspect.await.map_err(unavailable)
}

pub const READ_FENCE: &str = "SELECT writer, applied FROM coalescer_fences WHERE writer = ANY ($1)";
pub const LOCK_FENCE: &str = "INSERT INTO coalescer_fences SELECT unnest($1), '', now()
    ON CONFLICT (writer) DO UPDATE SET seen = now() RETURNING writer, applied";
pub const WRITE_FENCE: &str = "UPDATE coalescer_fences SET applied = v.applied
    FROM unnest($1, $2) AS v (id, applied) WHERE writer = v.id";

pub fn parse_fence(marks: impl IntoIterator<Item = (i64, String)>) -> Result<Fence> {
    let mark = |(writer, text): (i64, String)| Some((writer as u64, Mark::parse(&text)?));
    let writers = marks.into_iter().map(mark).collect::<Option<_>>();
    let damaged = || Error::unavailable("PostgreSQL: a row of coalescer_fences is damaged");
    Ok(Fence { writers: writers.ok_or_else(damaged)? })
}

pub async fn fence(client: &Client, sql: &str, writers: &[i64]) -> Result<Fence, Failure> {
    let rows = client.query_typed(sql, &[(&writers, Type::INT8_ARRAY)]).await;
    let rows = rows.map_err(|error| Failure::Store(unavailable(error).context("the fence")))?;
    let marks = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    parse_fence(marks.collect::<Result<Vec<_>, tokio_postgres::Error>>()?).map_err(Failure::Store)
}

#[derive(Default)]
pub struct Sweeper {
    last_second: AtomicI64,
    written_since: AtomicI64,
}

impl Sweeper {
    /// Once a second, removes silent writers, and more expired rows than were written since.
    pub async fn sweep(&self, lease: Lease<'_>, written: usize) {
        let second = wall_clock() / 1000;
        self.written_since.fetch_add(written as i64, Relaxed);
        if self.last_second.swap(second, Relaxed) == second {
            return lease.release();
        }
        let begin = format!("{}; SET LOCAL lock_timeout = 10", lease.begin(Purpose::Write));
        let sql = format!(
            "{begin}; DELETE FROM coalescer_fences WHERE seen < now() - interval '{FENCE_KEPT_SECONDS} seconds';
             COMMIT; {begin};
             DELETE FROM coalescer_records WHERE ctid = ANY (array(SELECT ctid FROM coalescer_records
                 WHERE expires_at <= to_timestamp({second}) ORDER BY expires_at LIMIT {} FOR UPDATE SKIP LOCKED));
             COMMIT",
            1000 + self.written_since.swap(0, Relaxed)
        );
        // What is left is swept the next time.
        if lease.batch_execute(&sql).await.is_ok() {
            lease.release();
        }
    }
}
