//! Plain upserts on a table of the run's own.

use std::{ops::Range, sync::Arc};

use coalescer_model::{
    Config, RecordId, Result, Text,
    sink::{Sink, async_trait},
};
use coalescer_sql::postgres::{Address, Connection, unavailable};
use tokio_postgres::{Statement, types::Type};

use super::store::{Direct, Writer};

pub struct Table {
    address: Address,
    name: Text,
}

struct Session {
    client: Connection,
    one: Statement,
    many: Statement,
}

impl Table {
    pub fn new(url: &str, config: &Config, run: u64) -> Result<Self> {
        let name = format!("coalescer_bench_{run:x}").into();
        Ok(Self { address: Address::parse(url, &config.sink_tls)?, name })
    }
}

#[async_trait]
impl Direct for Table {
    async fn create(&self, config: &mut Config) -> Result<Arc<dyn Sink>> {
        let sql = format!(
            "CREATE TABLE {} (id bigint PRIMARY KEY, n bigint NOT NULL DEFAULT 0)",
            self.name
        );
        // The sink's own tables come first, so that `remove` finds them whatever fails.
        coalescer_engine::connect(config)?.check().await?;
        self.address.connect().await?.batch_execute(&sql).await.map_err(unavailable)?;
        config.tables.entry(self.name.to_string()).or_default().key = vec!["id".into()];
        coalescer_engine::connect(config)
    }

    fn record(&self, number: u32) -> RecordId {
        RecordId::new(self.name.clone(), number)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let client = self.address.connect().await?;
        let upsert = |rows| {
            format!(
                "INSERT INTO {} AS t {rows} ON CONFLICT (id) DO UPDATE SET n = t.n + excluded.n",
                self.name
            )
        };
        let one = client.prepare(&upsert("VALUES ($1, 1)")).await.map_err(unavailable)?;
        let many =
            upsert("SELECT id, count(*) FROM unnest($1::bigint[]) AS id GROUP BY id ORDER BY id");
        let many = client.prepare(&many).await.map_err(unavailable)?;
        Ok(Box::new(Session { client, one, many }))
    }

    async fn total(&self, Range { start, end }: Range<u32>) -> Result<i64> {
        let sql = format!(
            "SELECT coalesce(sum(n), 0)::bigint FROM {} WHERE id >= {start} AND id < {end}",
            self.name
        );
        self.address
            .connect()
            .await?
            .query_one(&sql, &[])
            .await
            .and_then(|row| row.try_get(0))
            .map_err(unavailable)
    }

    async fn remove(&self, _: Range<u32>, fences: &[(u16, u64)]) -> Result<()> {
        let (client, writers) =
            (self.address.connect().await?, Vec::from_iter(fences.iter().map(|it| it.1 as i64)));
        client
            .batch_execute(&format!("DROP TABLE IF EXISTS {}", self.name))
            .await
            .map_err(unavailable)?;
        let sql = "DELETE FROM coalescer_fences WHERE writer = ANY ($1)";
        client
            .execute_typed(sql, &[(&writers, Type::INT8_ARRAY)])
            .await
            .map(drop)
            .map_err(unavailable)
    }
}

#[async_trait]
impl Writer for Session {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let ids = Vec::from_iter(numbers.iter().map(|&number| i64::from(number)));
        let written = match &ids[..] {
            [id] => self.client.execute(&self.one, &[id]).await,
            _ => self.client.execute(&self.many, &[&ids]).await,
        };
        written.map(|_| ids.len()).map_err(unavailable)
    }
}
