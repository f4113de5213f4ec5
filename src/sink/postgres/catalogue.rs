//! The sink's own tables, and what the catalogue says of a mapped one.

use std::{collections::BTreeSet, sync::Arc};

use tokio_postgres::{Client, types::Type};

use super::unavailable;
use crate::{
    Result,
    sink::sql::{self, Column, ColumnType, Mapped, Schema},
};

/// The lock keeps instances that start together from creating the tables twice.
const CREATE: &str = "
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

pub async fn create_tables(client: &Client) -> Result<()> {
    let exists =
        client.query_typed_one("SELECT to_regclass('coalescer_format') IS NOT NULL", &[]).await;
    if !exists.and_then(|row| row.try_get(0)).map_err(unavailable)? {
        client.batch_execute(CREATE).await.map_err(unavailable)?;
    }
    let version =
        client.query_typed_one("SELECT max(version)::bigint FROM coalescer_format", &[]).await;
    sql::check_format(version.and_then(|row| row.try_get(0)).map_err(unavailable)?)
}

/// Each writable column, with the base type behind any domains and behind an array.
const COLUMNS: &str = "
    WITH RECURSIVE typed (name, sql_type, is_required, type, modifier, is_array, depth) AS (
        SELECT attname::text, format_type(atttypid, atttypmod), attnotnull, atttypid, atttypmod, false, 0
        FROM pg_attribute
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
      UNION ALL
        SELECT name, sql_type, is_required, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
            greatest(modifier, typtypmod), is_array OR typtype <> 'd', depth + 1
        FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd' OR typcategory = 'A')
    SELECT DISTINCT ON (name) name, sql_type, is_required, typname::text, modifier, is_array,
        (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
         WHERE adrelid = to_regclass($1) AND attname = name)
    FROM typed JOIN pg_type ON oid = type ORDER BY name, depth DESC";

/// The indexes that `ON CONFLICT` can use.
const UNIQUE: &str = "
    SELECT array(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1]))
    FROM pg_index WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indimmediate
        AND indpred IS NULL AND indexprs IS NULL";

fn column_type(base: &str, modifier: i32, is_array: bool) -> ColumnType {
    let kind = match base {
        "int2" | "int4" | "int8" => ColumnType::Integer,
        "float4" | "float8" => ColumnType::Float,
        // The low 11 bits are the scale, which is negative from 1024 on.
        "numeric" => ColumnType::Decimal(
            (modifier >= 4)
                .then(|| (modifier as u32 - 4) & 0x7ff)
                .map(|it| if it < 1024 { it } else { 0 }),
        ),
        "bool" => ColumnType::Bool,
        "timestamp" | "timestamptz" => ColumnType::Time,
        "bytea" if !is_array => ColumnType::Bytes,
        "json" | "jsonb" => ColumnType::Json,
        _ => ColumnType::Text,
    };
    if is_array { ColumnType::Array(kind.into()) } else { kind }
}

pub async fn learn(client: &Client, mapped: &Mapped) -> Result<Arc<Schema>> {
    let name = mapped.sql_name();
    let catalogue = async {
        let mut columns = Vec::new();
        for row in client.query_typed(COLUMNS, &[(&name, Type::TEXT)]).await? {
            let kind = column_type(row.try_get(3)?, row.try_get(4)?, row.try_get(5)?);
            columns.push(Column {
                name: row.try_get(0)?,
                sql_type: row.try_get(1)?,
                is_required: row.try_get(2)?,
                default: kind.default(row.try_get(6)?),
                kind,
            });
        }
        let indexes = client.query_typed(UNIQUE, &[(&name, Type::TEXT)]).await?;
        let indexes =
            indexes.iter().map(|row| row.try_get::<_, Vec<String>>(0).map(BTreeSet::from_iter));
        Ok((columns, indexes.collect::<Result<Vec<_>, _>>()?))
    };
    let (columns, unique) = catalogue.await.map_err(unavailable)?;
    mapped.learn(columns, &unique)
}
