//! What the catalogue says of a mapped table.

use coalescer_model::Value;
use tokio_postgres::{Error, Row, error::SqlState, types::Type};

use super::{
    cells,
    failure::{denied, is_lock_timeout},
    pool::{Lease, pipeline},
};
use crate::{
    server::{Purpose, cells::from_json},
    shared::{
        Column, ColumnType, Definition, Folding, IndexPart, Initial, Limit, Mapped, Origin, Rights,
        Traits, check, quote,
    },
};

/// Each column, with the base type behind any domains and behind an array.
///
/// A default varies if it calls a volatile function of the server's, reads the clock, or takes a
/// time from a function of the user's. Other functions are tried.
const COLUMNS: &str = "
    WITH RECURSIVE typed (number, type, modifier, is_array, is_required, domains, depth) AS (
        SELECT attnum, atttypid, atttypmod, false, attnotnull, '{}'::oid[], 0 FROM pg_attribute
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
      UNION ALL
        SELECT number, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
            greatest(modifier, typtypmod), is_array OR typtype <> 'd',
            is_required OR typnotnull AND NOT is_array, domains || type, depth + 1
        FROM typed JOIN pg_type ON oid = type WHERE typtype = 'd' OR typcategory = 'A')
    SELECT attname::text AS name, format_type(atttypid, atttypmod) AS sql_type, is_required,
        base.typname::text AS base, modifier, is_array, attidentity::text AS identity,
        attgenerated <> '' AS is_computed, pg_get_expr(tree, 0) AS initial,
        has_column_privilege(attrelid, attnum, 'SELECT') AS may_select,
        has_column_privilege(attrelid, attnum, 'INSERT') AS may_insert,
        has_column_privilege(attrelid, attnum, 'UPDATE') AS may_update,
        CASE base.typtype WHEN 'e' THEN array(SELECT enumlabel::text FROM pg_enum
            WHERE enumtypid = type ORDER BY enumsortorder) END AS labels,
        array(SELECT pg_get_expr(conbin, 0) FROM pg_constraint
            WHERE contypid = ANY (domains) AND contype = 'c' ORDER BY oid) AS checks,
        NOT EXISTS (SELECT FROM pg_collation WHERE oid = attcollation AND NOT collisdeterministic) AS is_bytewise,
        lower('I') = 'i' AS has_ascii_case, calls.is_serial,
        calls.varies OR tree::text ~ 'SQLVALUEFUNCTION' OR pg_get_expr(tree, 0) ~ '''now''::text' IS TRUE AS varies
    FROM (SELECT DISTINCT ON (number) * FROM typed ORDER BY number, depth DESC) AS typed
        JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = number
        JOIN pg_type AS base ON base.oid = type JOIN pg_type AS own ON own.oid = atttypid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum),
        LATERAL (SELECT CASE attgenerated WHEN '' THEN coalesce(adbin, own.typdefaultbin) END AS tree) AS initial,
        LATERAL (SELECT bool_or(proname = 'nextval') IS TRUE AS is_serial,
                bool_or(provolatile = 'v' AND prolang IN (12, 13)
                    OR proname IN ('now', 'transaction_timestamp', 'statement_timestamp')
                    OR provolatile <> 'i' AND oid >= 16384 AND base.typcategory = 'D') IS TRUE AS varies
            FROM pg_proc WHERE oid = ANY (array(
                SELECT id[1]::oid FROM regexp_matches(tree::text, 'funcid ([0-9]+)', 'g') AS id))) AS calls
    ORDER BY number";

/// The indexes that `ON CONFLICT` can use, with each collation that is not its column's.
const UNIQUE: &str = "
    SELECT array_agg(attname::text ORDER BY place), array_agg(CASE WHEN compared_by <> attcollation
        THEN format('%s.%I', collnamespace::regnamespace, collname) END ORDER BY place)
    FROM pg_index, unnest(indkey::int2[], indcollation::oid[]) WITH ORDINALITY AS part (number, compared_by, place)
        JOIN pg_attribute ON attrelid = to_regclass($1) AND attnum = number
        LEFT JOIN pg_collation ON pg_collation.oid = compared_by
    WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indimmediate
        AND indpred IS NULL AND indexprs IS NULL AND place <= indnkeyatts
    GROUP BY indexrelid ORDER BY bool_and(collisdeterministic IS NOT FALSE), indexrelid";

const TABLE: &str = "
    SELECT relkind = 'p' AS is_partitioned, row_security_active(t.oid) AS has_row_security,
        has_table_privilege(t.oid, 'DELETE') AS may_delete, quote_ident(current_user) AS role,
        EXISTS (SELECT FROM pg_trigger WHERE tgtype & 3 = 3 AND tgrelid = ANY (
            t.oid || array(SELECT inhrelid FROM pg_inherits WHERE inhparent = t.oid))) AS has_before_trigger,
        EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND confrelid = t.oid) AS is_referred_to,
        relhassubclass AND relkind = 'r' AS has_heirs, relhasrules AS has_rules,
        array(SELECT relname::text FROM pg_class WHERE oid = ANY (array(
            SELECT unnest(ARRAY[conrelid, confrelid]) FROM pg_constraint
            WHERE contype = 'f' AND t.oid IN (conrelid, confrelid)))) AS linked,
        array(SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint
            WHERE conrelid = t.oid AND contype = 'c' ORDER BY oid) AS checks
    FROM pg_class AS t WHERE t.oid = to_regclass($1)";

fn column_type(base: &str, modifier: i32, is_array: bool) -> (ColumnType, Limit) {
    let length = usize::try_from(modifier - 4).ok();
    let (kind, limit) = match base {
        "int2" => (ColumnType::Integer, Limit::Bits(16)),
        "int4" => (ColumnType::Integer, Limit::Bits(32)),
        "int8" => (ColumnType::Integer, Limit::None),
        "float4" => (ColumnType::Float, Limit::Single),
        "float8" => (ColumnType::Float, Limit::None),
        "numeric" if length.is_none() => (ColumnType::Decimal(None), Limit::None),
        "numeric" => {
            // The high half is the precision, and the low 11 bits are the signed scale.
            let (precision, scale) = ((modifier - 4) >> 16, (modifier - 4) << 21 >> 21);
            let limit = Limit::Digits { whole: precision - scale, scale };
            (ColumnType::Decimal(Some(scale.max(0) as u32)), limit)
        }
        "bool" => (ColumnType::Bool, Limit::None),
        "timestamp" | "timestamptz" => {
            (ColumnType::Time, Limit::Fraction(modifier.try_into().unwrap_or(6)))
        }
        "bytea" if !is_array => (ColumnType::Bytes, Limit::None),
        "json" | "jsonb" => (ColumnType::Json, Limit::None),
        "varchar" => (ColumnType::Text, length.map_or(Limit::None, Limit::Length)),
        "bpchar" => (ColumnType::Text, Limit::Padded(length.unwrap_or(usize::MAX))),
        "uuid" => (ColumnType::Text, Limit::Uuid),
        "date" => (ColumnType::Text, Limit::Date { has_infinity: true }),
        _ => (ColumnType::Text, Limit::None),
    };
    (if is_array { ColumnType::Array(kind.into()) } else { kind }, limit)
}

fn rules(checks: Vec<&str>) -> Vec<check::Rule> {
    checks.into_iter().flat_map(|sql| check::rules(&check::tokens(sql))).collect()
}

fn column(row: &Row, table_rules: &[check::Rule]) -> Result<Column, Error> {
    let (name, base): (String, &str) = (row.try_get("name")?, row.try_get("base")?);
    let (kind, limit) = column_type(base, row.try_get("modifier")?, row.try_get("is_array")?);
    let origin = match row.try_get("identity")? {
        "a" => Origin::AlwaysIdentity,
        "d" => Origin::Identity,
        _ if row.try_get("is_computed")? => Origin::Computed,
        _ if row.try_get("is_serial")? => Origin::Serial,
        _ => Origin::Writer,
    };
    // A domain's checks are on its value alone.
    let mut rules = rules(row.try_get("checks")?);
    rules.extend(table_rules.iter().filter(|rule| rule.column == name).cloned());
    let is_plain_text = matches!(base, "text" | "varchar") && row.try_get("is_bytewise")?;
    rules.retain(|_| kind != ColumnType::Text || is_plain_text);
    let has_initial = row.try_get::<_, Option<&str>>("initial")?.is_some();
    let is_citext = base == "citext" && row.try_get("has_ascii_case")?;
    Ok(Column {
        sql_type: row.try_get("sql_type")?,
        limit: row.try_get::<_, Option<_>>("labels")?.map_or(limit, Limit::Labels),
        is_required: row.try_get("is_required")?,
        has_zone: base == "timestamptz" && kind == ColumnType::Time,
        initial: if has_initial { Initial::Varies } else { Initial::Null },
        rights: Rights {
            select: row.try_get("may_select")?,
            insert: row.try_get("may_insert")?,
            update: row.try_get("may_update")?,
        },
        folding: is_citext.then_some(Folding::AsciiCase),
        name,
        kind,
        rules,
        origin,
        ..Column::default()
    })
}

fn index(row: &Row) -> Result<Vec<IndexPart>, Error> {
    let (columns, collations): (Vec<_>, Vec<_>) = (row.try_get(0)?, row.try_get(1)?);
    let part = |(column, collation)| IndexPart { column, collation, folding: None };
    Ok(columns.into_iter().zip(collations).map(part).collect())
}

/// Has the server work out a default twice, in a transaction that cannot write.
async fn evaluate(lease: &Lease, column: &mut Column, expression: &str) -> Result<(), Error> {
    let sql = format!(
        "SELECT {} FROM (SELECT ({expression})::{} AS {} FROM generate_series(1, 2)) AS t",
        cells::select(column),
        column.sql_type,
        quote(&column.name)
    );
    let (rows, undone) =
        futures::join!(lease.query_typed(&sql, &[]), lease.batch_execute("ROLLBACK TO initial"));
    match rows.as_deref() {
        Ok([first, second]) if first.try_get::<_, Option<&str>>(0)? == second.try_get(0)? => {
            column.initial = match from_json(&column.kind, first.try_get(0)?) {
                Value::Null => Initial::Null,
                value => Initial::Constant(value),
            };
        }
        // A wait says nothing of the default.
        Err(error) if is_lock_timeout(error) || error.code() == Some(&SqlState::QUERY_CANCELED) => {
            return rows.map(drop);
        }
        _ => {}
    }
    undone
}

async fn define(lease: &Lease, name: &str) -> Result<Definition, Error> {
    let (begin, name) = (lease.opening(Purpose::Read), [(&name as _, Type::TEXT)]);
    let begin = format!("{begin}; SAVEPOINT initial");
    let (begun, table, rows, unique) = futures::join!(
        lease.batch_execute(&begin),
        lease.query_typed_opt(TABLE, &name),
        lease.query_typed(COLUMNS, &name),
        lease.query_typed(UNIQUE, &name)
    );
    let ((), table, rows, unique) = (begun?, table?, rows?, unique?);
    let Some(table) = table else {
        return lease.batch_execute("COMMIT").await.map(|()| Definition::default());
    };
    let rules = rules(table.try_get("checks")?);
    let mut columns = rows.iter().map(|row| column(row, &rules)).collect::<Result<Vec<_>, _>>()?;
    let mut defaults = Vec::new();
    for (column, row) in columns.iter_mut().zip(&rows) {
        if let (Some(sql), Some(false)) = (row.try_get("initial")?, row.try_get("varies")?) {
            defaults.push(evaluate(lease, column, sql));
        }
    }
    let (evaluated, ended) = futures::join!(pipeline(defaults), lease.batch_execute("COMMIT"));
    evaluated.into_iter().chain([ended]).collect::<Result<(), _>>()?;
    Ok(Definition {
        columns,
        unique: unique.iter().map(index).collect::<Result<_, _>>()?,
        linked: table.try_get("linked")?,
        traits: Traits {
            has_before_trigger: table.try_get("has_before_trigger")?,
            is_referred_to: table.try_get("is_referred_to")?,
            has_heirs: table.try_get("has_heirs")?,
            has_rules: table.try_get("has_rules")?,
            has_row_security: table.try_get("has_row_security")?,
            is_partitioned: table.try_get("is_partitioned")?,
            forbids_delete: !table.try_get("may_delete")?,
            role: table.try_get("role")?,
            ..Traits::default()
        },
    })
}

pub async fn learn(lease: &Lease, mapped: &Mapped) -> coalescer_model::Result<Definition> {
    let definition = define(lease, &mapped.sql_name(quote)).await;
    if definition.is_err() {
        lease.note_wait(&definition);
    }
    definition.map_err(|error| denied(error, "GRANT USAGE on that schema to the role"))
}
