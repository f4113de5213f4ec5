//! Plain `add` on a bin, without retries.

use std::{ops::Range, sync::Arc};

use aerospike::{
    BatchDeletePolicy, BatchOperation, BatchReadPolicy, Bin, Bins, ResultCode, Value, WritePolicy,
    operations,
};

use super::{Direct, FIELD, Writer, chunks};
use crate::{
    Config, Error, RecordId, Result,
    sink::{AerospikeSink, async_trait},
};

fn unavailable(error: &aerospike::Error) -> Error {
    Error::unavailable(format_args!("Aerospike: {}", error.base_message()))
}

#[derive(Clone)]
pub struct Set {
    sink: Arc<AerospikeSink>,
    run: u64,
}

impl Set {
    pub fn new(url: &str, config: &Config, run: u64) -> Result<Self> {
        let mut config = config.clone();
        // Each direct writer needs a connection, and the client's breaker would hide key busy.
        (config.aerospike.max_connections, config.aerospike.max_error_rate) = (4096, 0);
        Ok(Self { sink: Arc::new(AerospikeSink::new(url, &config)?), run })
    }

    async fn send(
        &self,
        numbers: impl Iterator<Item = u32>,
        row: impl Fn(aerospike::Key) -> BatchOperation,
    ) -> Result<Vec<BatchOperation>> {
        let rows = numbers.map(|number| self.sink.key(&self.record(number)).map(&row));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        let (client, policy) = self.sink.client().await?;
        for batch in rows.chunks_mut(self.sink.batch_rows()) {
            // Each row tells what became of it.
            let _ = client.batch(policy, batch).await;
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
    // A namespace never forgets a set's name, so all runs share one.
    fn record(&self, number: u32) -> RecordId {
        RecordId::new("coalescer_bench", (self.run << 32 | u64::from(number)) as i64)
    }

    async fn writer(&self) -> Result<Box<dyn Writer>> {
        self.sink.client().await.map(|_| Box::new(self.clone()) as _)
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
            let (client, batch) = self.sink.client().await?;
            let policy =
                WritePolicy { base_policy: batch.base_policy.clone(), ..WritePolicy::default() };
            let key = self.sink.key(&self.record(*number))?;
            let added = client.operate(&policy, &key, &[add]).await;
            return added.map(|_| 1).map_err(|error| unavailable(&error));
        }
        let policy = self.sink.policy(&self.record(0));
        let row = |key| BatchOperation::write(&policy, key, vec![add.clone()]);
        let rows = self.send(numbers.iter().copied(), row).await?;
        Ok(rows.iter().filter(|row| row.result_code() == Some(ResultCode::Ok)).count())
    }
}
