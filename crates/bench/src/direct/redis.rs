//! Plain `HINCRBY`, pipelined to each node.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use coalescer_model::{Config, Error, RecordId, Result, Text, sink::async_trait};
use coalescer_redis::{
    keys::{fence_prefix, slot},
    nodes::Nodes,
};
use futures::future::try_join_all;
use redis::{Pipeline, Value, aio::MultiplexedConnection};

use super::store::{Direct, FIELD, Writer, chunks};

#[derive(Clone)]
pub struct Keys {
    nodes: Arc<Nodes>,
    table: Text,
    connections: BTreeMap<u16, MultiplexedConnection>,
}

impl Keys {
    pub fn new(scheme: &str, url: &str, config: &Config, run: u64) -> Result<Self> {
        let nodes = Arc::new(Nodes::new(scheme, url, config)?);
        Ok(Self { nodes, table: format!("bench{run:x}").into(), connections: BTreeMap::new() })
    }

    fn names(&self, numbers: impl Iterator<Item = u32>) -> Vec<Vec<u8>> {
        numbers.map(|number| format!("{}:{number}", self.table).into()).collect()
    }

    /// Runs the command on each key. The replies are in no order.
    async fn send(
        &mut self,
        command: &str,
        keys: Vec<Vec<u8>>,
        rest: &[&str],
    ) -> Result<Vec<Value>> {
        let mut pipelines = BTreeMap::<u16, Pipeline>::new();
        self.nodes.refresh().await?;
        for key in keys {
            pipelines
                .entry(self.nodes.owner(if self.nodes.is_cluster { slot(&key) } else { 0 }))
                .or_default()
                .cmd(command)
                .arg(&key[..])
                .arg(rest);
        }
        let mut calls = Vec::new();
        for (node, pipeline) in pipelines {
            let mut connection = match self.connections.get(&node) {
                Some(connection) => connection.clone(),
                None => self
                    .connections
                    .entry(node)
                    .or_insert(self.nodes.at(node).connect().await?)
                    .clone(),
            };
            calls.push(async move {
                connection.send_packed_commands(&pipeline, 0, pipeline.len()).await
            });
        }
        let replies = try_join_all(calls).await;
        let replies =
            replies.map_err(|error| Error::unavailable(format_args!("Redis: {error}")))?;
        Ok(replies.into_iter().flatten().collect())
    }
}

#[async_trait]
impl Direct for Keys {
    fn record(&self, number: u32) -> RecordId {
        RecordId::new(self.table.clone(), number)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        let mut writer = self.clone();
        writer.send("EXISTS", self.names(0..16), &[]).await?;
        Ok(Box::new(writer))
    }

    async fn total(&self, numbers: Range<u32>) -> Result<i64> {
        let (mut keys, mut total) = (self.clone(), 0);
        for chunk in chunks(numbers) {
            let counts = keys.send("HGET", self.names(chunk), &[FIELD]).await?;
            total += counts
                .iter()
                .filter_map(|count| redis::from_redis_value_ref::<i64>(count).ok())
                .sum::<i64>();
        }
        Ok(total)
    }

    async fn remove(&self, numbers: Range<u32>, fences: &[(u16, u64)]) -> Result<()> {
        let mut keys = self.clone();
        for chunk in chunks(numbers) {
            keys.send("DEL", self.names(chunk), &[]).await?;
        }
        let prefix = |slot| fence_prefix(self.nodes.is_cluster.then_some(slot));
        let fences =
            fences.iter().map(|&(slot, writer)| format!("{}{writer}", prefix(slot)).into());
        keys.send("DEL", fences.collect(), &[]).await.map(drop)
    }
}

#[async_trait]
impl Writer for Keys {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let replies =
            self.send("HINCRBY", self.names(numbers.iter().copied()), &[FIELD, "1"]).await?;
        Ok(replies.iter().filter(|reply| matches!(reply, Value::Int(_))).count())
    }
}
