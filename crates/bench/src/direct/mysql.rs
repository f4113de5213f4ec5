//! Plain upserts on a table of the run's own.

use std::{ops::Range, sync::Arc};

use coalescer_model::{
    Config, Error, RecordId, Result, Text,
    sink::{Sink, async_trait},
};
use coalescer_sql::mysql::{Servers, unavailable};
use mysql_async::{Conn, Statement, prelude::Queryable};

use super::store::{Direct, Writer};

const ADD_ONE: &str = "ON DUPLICATE KEY UPDATE n = n + 1";

pub struct Table {
    servers: Servers,
    name: Text,
}

struct Session {
    connection: Conn,
    name: Text,
    one: Statement,
}

impl Table {
    pub fn new(url: &str, config: &Config, run: u64) -> Result<Self> {
        let name = format!("coalescer_bench_{run:x}").into();
        Ok(Self { servers: Servers::parse(url, &config.sink_tls)?, name })
    }

    async fn connection(&self) -> Result<Conn> {
        let [host] = &self.servers.hosts[..] else {
            return Err(Error::config("bench: name the primary alone"));
        };
        host.log_in().await.map_err(unavailable)
    }
}

#[async_trait]
impl Direct for Table {
    async fn create(&self, config: &mut Config) -> Result<Arc<dyn Sink>> {
        let columns = "(id bigint PRIMARY KEY, n bigint NOT NULL DEFAULT 0) ENGINE = InnoDB";
        // The sink's own tables come first, so that `remove` finds them whatever fails.
        coalescer_engine::connect(config)?.check().await?;
        let sql = format!("CREATE TABLE {} {columns}", self.name);
        self.connection().await?.query_drop(sql).await.map_err(unavailable)?;
        config.tables.entry(self.name.to_string()).or_default().key = vec!["id".into()];
        coalescer_engine::connect(config)
    }

    fn record(&self, number: u32) -> RecordId {
        RecordId::new(self.name.clone(), number)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let (mut connection, name) = (self.connection().await?, self.name.clone());
        let one = connection.prep(format!("INSERT INTO {name} VALUES (?, 1) {ADD_ONE}")).await;
        Ok(Box::new(Session { one: one.map_err(unavailable)?, connection, name }))
    }

    async fn total(&self, Range { start, end }: Range<u32>) -> Result<i64> {
        let name = &self.name;
        let sql =
            format!("SELECT coalesce(sum(n), 0) FROM {name} WHERE id >= {start} AND id < {end}");
        let total = self.connection().await?.query_first(sql).await.map_err(unavailable)?;
        Ok(total.unwrap_or_default())
    }

    async fn remove(&self, _: Range<u32>, fences: &[(u16, u64)]) -> Result<()> {
        let mut connection = self.connection().await?;
        let sql = format!("DROP TABLE IF EXISTS {}", self.name);
        connection.query_drop(sql).await.map_err(unavailable)?;
        let (sql, writers) = ("DELETE FROM coalescer_fences WHERE writer = ?", fences.iter());
        let writers = Vec::from_iter(writers.map(|&(_, writer)| (writer,)));
        connection.exec_batch(sql, writers).await.map_err(unavailable)
    }
}

#[async_trait]
impl Writer for Session {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let written = match numbers {
            &[id] => self.connection.exec_drop(&self.one, (id,)).await,
            _ => {
                let mut ids = numbers.to_vec();
                ids.sort_unstable();
                let rows = Vec::from_iter(ids.iter().map(|id| format!("({id},1)"))).join(",");
                let sql = format!("INSERT INTO {} VALUES {rows} {ADD_ONE}", self.name);
                self.connection.query_drop(sql).await
            }
        };
        written.map(|()| numbers.len()).map_err(unavailable)
    }
}
