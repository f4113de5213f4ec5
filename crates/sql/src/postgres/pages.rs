//! A page of the default table's keys.

use coalescer_model::{
    Result,
    sink::{async_trait, inventory::PAGE},
};
use tokio_postgres::{Row, types::Type};

use super::{failure::unavailable, pool::Lease};
use crate::server::{Pages, Purpose, RowKey};

#[async_trait]
impl Pages for Lease {
    async fn page(&mut self, [key, table, kind]: &RowKey) -> Result<Vec<RowKey>> {
        let sql = format!(
            "SELECT key, tbl, key_type FROM coalescer_records WHERE (key, tbl, key_type) > ($1, $2, $3)
             ORDER BY key, tbl, key_type LIMIT {PAGE}"
        );
        let after = [(key as _, Type::TEXT), (table as _, Type::TEXT), (kind as _, Type::TEXT)];
        let begin = self.opening(Purpose::Read);
        let (begun, rows, ended) = futures::join!(
            self.batch_execute(&begin),
            self.query_typed(&sql, &after),
            self.batch_execute("COMMIT")
        );
        let key = |row: &Row| Ok([row.try_get(0)?, row.try_get(1)?, row.try_get(2)?]);
        let keys = begun.and(rows).and_then(|rows| rows.iter().map(key).collect());
        keys.and_then(|keys| ended.map(|()| keys)).map_err(unavailable)
    }
}
