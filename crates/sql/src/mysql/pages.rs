//! A page of the default table's keys.

use coalescer_model::{
    Result,
    sink::{async_trait, inventory::PAGE},
};

use super::{
    failure::unavailable,
    pool::{Lease, Reply},
};
use crate::server::{Pages, RowKey};

#[async_trait]
impl Pages for Lease {
    async fn page(&mut self, after: &RowKey) -> Result<Vec<RowKey>> {
        let [key, table, kind] = after.each_ref().map(hex::encode);
        // A comparison of rows alone would walk the index from its start.
        let sql = format!(
            "SELECT `key`, tbl, key_type FROM coalescer_records WHERE `key` >= X'{key}'
             AND (`key`, tbl, key_type) > (X'{key}', X'{table}', X'{kind}')
             ORDER BY `key`, tbl, key_type LIMIT {PAGE}"
        );
        let replies = self.run(sql).await.map_err(unavailable)?;
        Ok(replies.iter().flat_map(Reply::arrays).collect())
    }
}
