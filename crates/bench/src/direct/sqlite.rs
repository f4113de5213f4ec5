//! Plain upserts on a table of the run's own, a transaction to each call.

use std::{ops::Range, sync::Arc};

use coalescer_model::{
    Config, RecordId, Result, Text,
    sink::{Sink, async_trait},
};
use coalescer_sql::sqlite::{Link, unavailable};
use rusqlite::Connection;

use super::store::{Direct, Writer};

#[derive(Clone)]
pub struct Table {
    link: Link,
    name: Text,
}

impl Table {
    pub fn new(path: &str, run: u64) -> Self {
        Self {
            link: Link::new(path.into(), false),
            name: format!("coalescer_bench_{run:x}").into(),
        }
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let name = self.name.clone();
        self.link.run(move |db| work(db, &name).map_err(unavailable)).await
    }
}

#[async_trait]
impl Direct for Table {
    async fn create(&self, config: &mut Config) -> Result<Arc<dyn Sink>> {
        self.with(|db, name| {
            db.execute_batch(&format!("CREATE TABLE {name} (id INTEGER PRIMARY KEY, n INTEGER)"))
        })
        .await?;
        let table = config.tables.entry(self.name.to_string()).or_default();
        (table.key, table.on_missing) =
            (vec!["id".into()], coalescer_model::config::OnMissing::Create);
        coalescer_engine::connect(config)
    }

    fn record(&self, number: u32) -> RecordId {
        RecordId::new(self.name.clone(), number)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.clone()))
    }

    async fn total(&self, Range { start, end }: Range<u32>) -> Result<i64> {
        self.with(move |db, name| {
            let sum = format!("SELECT coalesce(sum(n), 0) FROM {name} WHERE id >= ? AND id < ?");
            db.query_one(&sum, [start, end], |row| row.get(0))
        })
        .await
    }

    async fn remove(&self, _: Range<u32>, fences: &[(u16, u64)]) -> Result<()> {
        let writers = Vec::from_iter(fences.iter().map(|(_, writer)| writer.to_string())).join(",");
        self.with(move |db, name| db.execute_batch(&format!("DROP TABLE IF EXISTS {name}; DELETE FROM coalescer_fences WHERE writer IN ({writers})"))).await
    }
}

#[async_trait]
impl Writer for Table {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let numbers = numbers.to_vec();
        self.with(move |db, name| {
            let db = db.transaction()?;
            let mut upsert = db.prepare_cached(&format!(
                "INSERT INTO {name} VALUES (?, 1) ON CONFLICT DO UPDATE SET n = n + 1"
            ))?;
            numbers.iter().try_for_each(|number| upsert.execute([number]).map(drop))?;
            drop(upsert);
            db.commit().map(|()| numbers.len())
        })
        .await
    }
}
