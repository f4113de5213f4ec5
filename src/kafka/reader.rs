//! Reads one partition from an offset of its caller's choice, in no consumer group.

use std::time::Duration;

use rdkafka::{
    Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
};

use super::{Detached, TIMEOUT, Topic, Trouble};
use crate::Result;

impl ConsumerContext for Trouble {}

pub struct Reader {
    topic: Topic,
    partition: i32,
    consumer: Detached<BaseConsumer<Trouble>>,
}

pub struct Record<'a>(BorrowedMessage<'a>);

impl Record<'_> {
    pub fn offset(&self) -> u64 {
        self.0.offset() as u64
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.payload().unwrap_or_default()
    }

    /// Tells it from the record at the same offset of a topic that was made anew.
    pub fn hash(&self) -> u64 {
        let time = self.0.timestamp().to_millis().unwrap_or(0);
        xxhash_rust::xxh3::xxh3_64_with_seed(self.bytes(), time as u64)
    }
}

impl Reader {
    pub fn new(topic: &Topic, partition: u32) -> Result<Self> {
        let settings = [
            // librdkafka wants one, and it is never joined.
            ("group.id", "coalescer-reader"),
            ("enable.auto.commit", "false"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
            ("check.crcs", "true"),
            ("fetch.wait.max.ms", "100"),
            ("fetch.error.backoff.ms", "50"),
            ("fetch.queue.backoff.ms", "2"),
            ("queued.max.messages.kbytes", "4096"),
        ];
        let consumer = topic.client(topic.trouble.clone(), &settings)?;
        Ok(Self { topic: topic.clone(), partition: partition as i32, consumer })
    }

    /// The topic's number of partitions.
    pub fn partitions(&self) -> Result<u32> {
        self.topic.describe(self.consumer.client())?.map(|it| it.partitions).ok_or_else(|| {
            crate::Error::config(format_args!("there is no Kafka topic {}", self.topic.name))
        })
    }

    /// The oldest offset, and the one after the newest that can be read.
    pub fn span(&self) -> Result<(u64, u64)> {
        let span = self.consumer.fetch_watermarks(&self.topic.name, self.partition, TIMEOUT);
        span.map(|(low, high)| (low as u64, high as u64)).map_err(|error| self.topic.failed(error))
    }

    /// From the oldest record, if no offset is given.
    pub fn start(&self, from: Option<u64>) -> Result<()> {
        let mut list = TopicPartitionList::new();
        let offset = from.map_or(Offset::Beginning, |from| Offset::Offset(from as i64));
        let listed = list.add_partition_offset(&self.topic.name, self.partition, offset);
        listed.and_then(|()| self.consumer.assign(&list)).map_err(|error| self.topic.failed(error))
    }

    /// `None` if nothing has come in this time. It rides out brokers that are away.
    pub fn next(&self, wait: Duration) -> Result<Option<Record<'_>>> {
        use RDKafkaErrorCode::*;
        match self.consumer.poll(wait).transpose() {
            Ok(message) => Ok(message.map(Record)),
            Err(KafkaError::MessageConsumption(
                AllBrokersDown
                | BrokerTransportFailure
                | Resolve
                | OperationTimedOut
                | GroupAuthorizationFailed,
            )) => Ok(None),
            Err(error) => Err(self.topic.failed(error)),
        }
    }

    /// The offset that it has come to, past the ends of transactions too.
    pub fn position(&self) -> Option<u64> {
        let list = self.consumer.position().ok()?;
        match list.elements().first()?.offset() {
            Offset::Offset(offset) => Some(offset as u64),
            _ => None,
        }
    }
}
