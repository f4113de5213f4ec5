//! Plain `add` on a bin, without retries.

use std::{ops::Range, sync::Arc};

use aerospike::{
    BatchDeletePolicy, BatchOperation, BatchReadPolicy, Bin, Bins, ResultCode, Value, WritePolicy,
    operations,
};
use coalescer_aerospike::{cluster::Lazy, settings::Settings};
use coalescer_model::{Config, Error, RecordId, Result, sink::async_trait};

use super::store::{Direct, FIELD, Writer, chunks};

/// A namespace never forgets a set's name, so all runs share one.
const SET: &str = "coalescer_bench";

fn unavailable(error: &aerospike::Error) -> Error {
    Error::unavailable(format_args!("Aerospike: {}", error.base_message()))
}

#[derive(Clone)]
pub struct Set {
    settings: Arc<Settings>,
    cluster: Arc<Lazy>,
    run: u64,
}

impl Set {
    pub fn new(url: &str, config: &Config, run: u64) -> Result<Self> {
        let mut config = config.clone();
        // Each direct writer needs a connection, and the client's breaker would hide key busy.
        (config.aerospike.max_connections, config.aerospike.max_error_rate) = (4096, 0);
        Ok(Self { settings: Settings::new(url, &config)?.into(), cluster: Arc::default(), run })
    }

    fn id(&self, number: u32) -> i64 {
        (self.run << 32 | u64::from(number)) as i64
    }

    fn key(&self, number: u32) -> Result<aerospike::Key> {
        let id = Value::Int(self.id(number));
        aerospike::Key::new(&*self.settings.namespace, SET, id).map_err(Error::invalid)
    }

    async fn send(
        &self,
        numbers: impl Iterator<Item = u32>,
        row: impl Fn(aerospike::Key) -> BatchOperation,
    ) -> Result<Vec<BatchOperation>> {
        let rows = numbers.map(|number| self.key(number).map(&row));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        let cluster = self.cluster.connect(&self.settings).await?;
        for batch in rows.chunks_mut(cluster.limits(|it| it.batch_rows)) {
            // Each row tells what became of it.
            let _ = cluster.client.batch(&self.settings.batch, batch).await;
        }
        Ok(rows)
    }

    async fn each(
        &self,
        numbers: Range<u32>,
        row: fn(aerospike::Key) -> BatchOperation,
    ) -> Result<i64> {
        let mut total = 0;
        for chunk in chunks(numbers) {
            for row in self.send(chunk, row).await? {
                let count = row.record().and_then(|record| record.bins.get(FIELD));
                match (row.error(), count) {
                    (Some(error), _) if !error.matches(&[ResultCode::KeyNotFoundError]) => {
                        return Err(unavailable(error));
                    }
                    (_, Some(Value::Int(count))) => total += count,
                    _ => {}
                }
            }
        }
        Ok(total)
    }
}

#[async_trait]
impl Direct for Set {
    fn record(&self, number: u32) -> RecordId {
        RecordId::new(SET, self.id(number))
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        self.cluster.connect(&self.settings).await.map(|_| Box::new(self.clone()) as _)
    }

    async fn total(&self, numbers: Range<u32>) -> Result<i64> {
        self.each(numbers, |key| BatchOperation::read(&BatchReadPolicy::default(), key, Bins::All))
            .await
    }

    async fn remove(&self, numbers: Range<u32>, _: &[(u16, u64)]) -> Result<()> {
        self.each(numbers, |key| BatchOperation::delete(&BatchDeletePolicy::default(), key))
            .await
            .map(drop)
    }
}

#[async_trait]
impl Writer for Set {
    async fn increment(&mut self, numbers: &[u32]) -> Result<usize> {
        let add = operations::add(&Bin::new(FIELD, Value::Int(1)));
        if let [number] = numbers {
            let (client, batch) =
                (&self.cluster.connect(&self.settings).await?.client, &self.settings.batch);
            let policy =
                WritePolicy { base_policy: batch.base_policy.clone(), ..WritePolicy::default() };
            let key = self.key(*number)?;
            let added = client.operate(&policy, &key, &[add]).await;
            return added.map(|_| 1).map_err(|error| unavailable(&error));
        }
        let row = |key| BatchOperation::write(&self.settings.write, key, vec![add.clone()]);
        let rows = self.send(numbers.iter().copied(), row).await?;
        Ok(rows.iter().filter(|row| row.result_code() == Some(ResultCode::Ok)).count())
    }
}
