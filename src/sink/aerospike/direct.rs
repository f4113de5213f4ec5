//! Plain `add` on a bin, without retries.

use std::{ops::Range, sync::Arc};

use aerospike::{BatchDeletePolicy, BatchOperation, Bin, Value, WritePolicy, operations};

use super::{
    AerospikeSink,
    codes::{Verdict, describe},
    read,
};
use crate::{
    Config, Error, RecordId, Result,
    bench::direct::{Direct, FIELD, Writer, chunks},
    sink::async_trait,
};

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
    ) -> Result<impl Iterator<Item = (Verdict, Option<aerospike::Record>)>> {
        let rows = numbers
            .map(|number| self.sink.key(&self.record(number)).map(&row))
            .collect::<Result<_>>()?;
        Ok(AerospikeSink::send(self.sink.cluster().await?, &self.sink.settings.batch, rows).await)
    }

    async fn each(
        &self,
        numbers: Range<u32>,
        row: fn(aerospike::Key) -> BatchOperation,
    ) -> Result<i64> {
        let mut total = 0;
        for chunk in chunks(numbers) {
            for (verdict, record) in self.send(chunk, row).await? {
                match (verdict, record.as_ref().and_then(|record| record.bins.get(FIELD))) {
                    (Verdict::Failed(why), _) => {
                        return Err(Error::unavailable(format_args!("{why:?}")));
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
        self.sink.cluster().await.map(|_| Box::new(self.clone()) as _)
    }

    async fn total(&self, numbers: Range<u32>) -> Result<i64> {
        self.each(numbers, |key| read(key, aerospike::Bins::All)).await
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
        let (add, settings) =
            (operations::add(&Bin::new(FIELD, Value::Int(1))), &self.sink.settings);
        if let [number] = numbers {
            let policy = WritePolicy {
                base_policy: settings.batch.base_policy.clone(),
                ..WritePolicy::default()
            };
            let (client, key) =
                (&self.sink.cluster().await?.client, self.sink.key(&self.record(*number))?);
            return client
                .operate(&policy, &key, &[add])
                .await
                .map(|_| 1)
                .map_err(|error| Error::unavailable(describe(&error)));
        }
        let rows = self
            .send(numbers.iter().copied(), |key| {
                BatchOperation::write(&settings.write, key, vec![add.clone()])
            })
            .await?;
        Ok(rows.filter(|(verdict, _)| matches!(verdict, Verdict::Done)).count())
    }
}
