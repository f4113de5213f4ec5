//! The statements that change a batch's rows.
//!
//! New values are worked out from rows that were read before any was written, so no trigger may
//! change a row in between. All deletes and updates therefore go as one statement. Its AFTER
//! triggers run once it has written every row, and it fails if a BEFORE trigger got to one first.

use coalescer_model::Fence;
use tokio_postgres::error::SqlState;

use super::lookup;
use crate::{
    postgres::{
        failure::of_rows,
        lookup::Lookup,
        own::{LOCK_FENCE, fence},
        pool::{Lease, pipeline},
        rows::{Parameters, Rows},
    },
    server::{Attempt, Failure, Statement, Verb},
    shared::{Schema, quote},
};

/// The protocol counts a statement's parameters in 16 bits, and the driver with a sign.
const MOST_PARAMETERS: usize = i16::MAX as usize;

struct Changer<'a> {
    lease: &'a Lease,
    schema: &'a Schema,
    lookup: Lookup,
    is_retry: bool,
}

pub async fn change(
    lease: &Lease,
    attempt: &Attempt<'_>,
    statements: &[Statement<'_>],
) -> Result<Fence, Failure> {
    let schema = &*attempt.table.schema;
    let changer = Changer { lease, schema, lookup: lookup(attempt), is_retry: attempt.is_retry };
    // A statement that a rule rewrites cannot be part of another.
    let go_together =
        |_: &Statement, next: &Statement| next.verb != Verb::Insert && !schema.traits.has_rules;
    let groups = Vec::from_iter(statements.chunk_by(go_together));
    let changes = Vec::from_iter(groups.iter().map(|group| changer.run(group)));
    let (hasty, changed, patient, fence) = futures::join!(
        lease.batch_execute("SET LOCAL lock_timeout = '50ms'"),
        pipeline(changes),
        lease.batch_execute("SET LOCAL lock_timeout = '5s'"),
        fence(lease, LOCK_FENCE, &attempt.writers)
    );
    hasty?;
    let mut passed_by = Vec::new();
    for (group, counts) in groups.into_iter().zip(changed) {
        let all = group.iter().zip(counts?);
        for (statement, _) in all.filter(|(it, count)| *count != it.rows().len() as u64) {
            passed_by.push((statement, changer.proof(statement).ok_or(Failure::Short)?));
        }
    }
    patient?;
    let fence = fence?;
    for (statement, proof) in passed_by {
        changer.prove(statement, &proof).await?;
    }
    Ok(fence)
}

impl Changer<'_> {
    fn rows<'a>(&'a self, statement: &Statement<'a>) -> Rows<'a> {
        Rows::new(&self.schema.key, &statement.columns, statement.rows())
    }

    /// Gives how many rows each statement has changed.
    async fn run(&self, group: &[Statement<'_>]) -> Result<Vec<u64>, Failure> {
        let inserts = group.iter().any(|it| it.verb == Verb::Insert);
        let rows = Vec::from_iter(group.iter().map(|it| self.rows(it)));
        let mut parameters: Parameters =
            if inserts { Vec::new() } else { self.lookup.parameters() };
        let mut all = Vec::new();
        for (statement, rows) in group.iter().zip(&rows) {
            all.push(self.sql(statement, &rows.relation(&mut parameters)));
        }
        if parameters.len() > MOST_PARAMETERS {
            return Err(Failure::Short);
        }
        let failure = |error: tokio_postgres::Error| match error.code() {
            Some(&SqlState::UNIQUE_VIOLATION) if inserts && !self.is_retry => Failure::Short,
            _ => of_rows(error, self.schema),
        };
        if let [only] = &all[..] {
            return Ok(vec![self.lease.execute_typed(only, &parameters).await.map_err(failure)?]);
        }
        let parts = all.iter().enumerate().map(|(n, sql)| {
            let name = format!("coalescer_{n}");
            (format!("{name} AS ({sql} RETURNING 1)"), format!("(SELECT count(*) FROM {name})"))
        });
        let (parts, counts): (Vec<_>, Vec<_>) = parts.unzip();
        let sql = format!("WITH {} SELECT ARRAY[{}]", parts.join(", "), counts.join(", "));
        let counts = self.lease.query_typed_one(&sql, &parameters).await.map_err(failure)?;
        Ok(counts.try_get::<_, Vec<i64>>(0)?.into_iter().map(|count| count as u64).collect())
    }

    fn sql(&self, statement: &Statement<'_>, values: &str) -> String {
        let (Schema { name, key, .. }, condition) = (self.schema, &self.lookup.condition);
        let columns = statement.columns.iter().map(|column| quote(&column.name)).enumerate();
        match statement.verb {
            Verb::Delete => format!("DELETE FROM {name} AS t USING {values} WHERE {condition}"),
            Verb::Update => {
                let changes = Vec::from_iter(columns.map(|(n, it)| format!("{it} = v.c{n}")));
                let changes = changes.join(", ");
                format!("UPDATE {name} AS t SET {changes} FROM {values} WHERE {condition}")
            }
            Verb::Insert => {
                let parts = Vec::from_iter((0..key.len()).map(|n| format!("k{n}"))).join(", ");
                let key = Vec::from_iter(key.iter().map(|it| quote(&it.name))).join(", ");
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
        }
    }

    /// A row that a BEFORE trigger has passed by is not counted. This condition shows that it is
    /// as the statement wanted all the same.
    fn proof(&self, statement: &Statement<'_>) -> Option<String> {
        let (traits, columns) = (&self.schema.traits, &statement.columns);
        match statement.verb {
            _ if !traits.has_before_trigger => None,
            // It has gone to an inheriting table. No other open transaction's rows can be seen.
            Verb::Insert if traits.has_heirs => {
                Some("txid_status(txid_current() - age(t.xmin)) = 'in progress'".into())
            }
            // It holds these values already, as with `suppress_redundant_updates_trigger`.
            Verb::Update if columns.iter().all(|column| column.rights.select) => {
                let same = columns.iter().enumerate().map(|(n, column)| {
                    let (name, kind) = (quote(&column.name), &column.sql_type);
                    format!("t.{name}::text IS NOT DISTINCT FROM v.c{n}::{kind}::text")
                });
                Some(Vec::from_iter(same).join(" AND "))
            }
            _ => None,
        }
    }

    async fn prove(&self, statement: &Statement<'_>, proof: &str) -> Result<(), Failure> {
        let (rows, mut parameters) = (self.rows(statement), self.lookup.parameters());
        let (name, condition) = (&self.schema.name, &self.lookup.condition);
        let sql = format!(
            "SELECT bool_and((SELECT bool_and({proof}) FROM {name} AS t WHERE {condition}) IS TRUE)
             FROM {}",
            rows.relation(&mut parameters)
        );
        let row = self.lease.query_typed_one(&sql, &parameters).await;
        match row.map_err(|error| of_rows(error, self.schema))?.try_get(0)? {
            true => Ok(()),
            false => Err(Failure::Short),
        }
    }
}
