//! A row and the fence in one statement, and so as of one moment.

use tokio_postgres::types::Type;

use super::{
    cells,
    failure::unavailable,
    own::parse_fence,
    pool::{Lease, Purpose},
    rows::Rows,
    table::Table,
};
use crate::{Error, RecordId, Result, model::Patch, sink::Snapshot};

/// Leaves no transaction open, unless the connection is lost.
pub async fn read(
    lease: &Lease<'_>,
    table: &Table,
    id: &RecordId,
    writers: &[u64],
) -> Result<Snapshot> {
    let (schema, lookup) = (&table.schema, table.lookup([&id.key].into_iter()));
    let cells: String =
        schema.readable().iter().map(|(_, it)| format!(", {}", cells::select(it))).collect();
    let mut key = Rows::new(&schema.key, &[]);
    key.push(&table.key(id, &Patch::default())?);
    let writers = Vec::from_iter(writers.iter().map(|&writer| writer as i64));
    let mut parameters = lookup.parameters();
    let relation = key.relation(&mut parameters);
    parameters.push((&writers, Type::INT8_ARRAY));
    let sql = format!(
        "SELECT fence.*, found.* FROM {relation}
         LEFT JOIN LATERAL (SELECT true {cells} FROM {} AS t WHERE {} LIMIT 1) AS found ON true,
         (SELECT array_agg(writer), array_agg(applied) FROM coalescer_fences WHERE writer = ANY (${})) AS fence",
        schema.name,
        lookup.condition,
        parameters.len()
    );
    let begin = lease.begin(Purpose::Read);
    let (begun, row, ended) = futures::join!(
        lease.batch_execute(&begin),
        lease.query_typed_one(&sql, &parameters),
        lease.batch_execute("COMMIT")
    );
    // One partition that answers says nothing of the others.
    if row.is_err() || !schema.traits.is_partitioned {
        lease.note_wait(&row);
    }
    let row = begun.and(row).map_err(|error| match error.code() {
        Some(code) if code.code().starts_with("22") => {
            Error::invalid(unavailable(error)).context("key")
        }
        _ => unavailable(error),
    })?;
    let parts = || {
        let writers = row.try_get::<_, Option<Vec<i64>>>(0)?.unwrap_or_default();
        let marks = row.try_get::<_, Option<Vec<String>>>(1)?.unwrap_or_default();
        let cells =
            (3..row.len()).map(|index| row.try_get(index)).collect::<Result<Vec<_>, _>>()?;
        Ok((writers.into_iter().zip(marks), row.try_get::<_, Option<bool>>(2)?.map(|_| cells)))
    };
    let (marks, cells) = ended.and_then(|()| parts()).map_err(unavailable)?;
    let snapshot = table.snapshot(cells.as_deref(), parse_fence(marks)?);
    snapshot.map_err(|why| Error::from(why).context("the stored record cannot be read"))
}
