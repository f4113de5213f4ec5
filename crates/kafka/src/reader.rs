//! Reads partitions from offsets of its caller's choice, in no consumer group.

use std::{collections::BTreeMap, time::Duration};

use coalescer_model::{Error, Result};
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Message, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, Consumer, ConsumerContext, DefaultConsumerContext},
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
    metadata::Metadata,
};

use crate::{Detached, TIMEOUT, Topic, Trouble};

/// Far more lines and errors than a new client queues, even with all of its debug log on.
const MOST_EVENTS: usize = 10_000;

/// librdkafka reads on in a topic that is made anew, and tells of that only in its debug log. Those
/// lines come through the records' own queue, ahead of the new topic's records.
struct Witness {
    trouble: Trouble,
    seen: Mutex<Seen>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// A hash of the topic's id. Brokers before Kafka 2.8 have none.
    id: Option<u64>,
    /// A broker has said that it does not have the partition.
    was_missing: bool,
    lines: u64,
}

impl ClientContext for Witness {
    fn error(&self, error: KafkaError, reason: &str) {
        self.trouble.error(error, reason);
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        let ids = line.split_once(" changed id from ").and_then(|(_, ids)| ids.split_once(" to "));
        let mut seen = self.seen.lock();
        seen.lines += 1;
        match (facility, ids) {
            ("METADATA", Some((_, new))) => {
                seen.id = Some(xxhash_rust::xxh3::xxh3_64(new.as_bytes()))
            }
            ("BROKERUA", _) => seen.was_missing = true,
            _ => {}
        }
        DefaultConsumerContext.log(level, facility, line);
    }
}

impl ConsumerContext for Witness {}

pub struct Reader {
    topic: Topic,
    partition: i32,
    consumer: Detached<BaseConsumer<Witness>>,
}

pub struct Record<'a>(BorrowedMessage<'a>);

impl Record<'_> {
    pub fn offset(&self) -> u64 {
        self.0.offset() as u64
    }

    pub fn partition(&self) -> u32 {
        self.0.partition() as u32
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
    /// For records that are known to be there.
    pub fn new(topic: &Topic, partition: u32) -> Result<Self> {
        Self::with(topic, partition, &[("fetch.wait.max.ms", "10")])
    }

    /// For those of many partitions as they come. Its partitions are [added](Self::add).
    pub(super) fn following(topic: &Topic) -> Result<Self> {
        // A partition has one batch under way, so a fetch that one could fill would leave the others idle.
        Self::with(topic, 0, &[("fetch.wait.max.ms", "100"), ("fetch.message.max.bytes", "131072")])
    }

    pub(super) fn on(self, partition: u32) -> Self {
        Self { partition: partition as i32, ..self }
    }

    fn with(topic: &Topic, partition: u32, own: &[(&str, &str)]) -> Result<Self> {
        let settings = [
            // librdkafka wants one, and it is never joined.
            ("group.id", &*topic.group),
            ("debug", "topic"),
            ("fetch.error.backoff.ms", "50"),
            ("fetch.queue.backoff.ms", "2"),
            // One fetch takes the larger of these two, and a small record ten times its bytes.
            ("queued.max.messages.kbytes", "512"),
            ("message.max.bytes", "524288"),
            ("queued.min.messages", "8192"),
        ];
        let witness = Witness { trouble: topic.trouble.clone(), seen: Mutex::default() };
        let consumer = topic.client(witness, &[&settings, own].concat())?;
        Ok(Self { topic: topic.clone(), partition: partition as i32, consumer })
    }

    /// `None` if there is no such topic. It is for a reader that has not started.
    pub(super) fn find(&self) -> Result<Option<Shape>> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic.name), TIMEOUT);
        // Only a poll brings the topic's id, or the reason why a connection fails.
        for _ in 0..MOST_EVENTS {
            let lines = self.seen().lines;
            if self.consumer.poll(Duration::ZERO).is_none() && self.seen().lines == lines {
                break;
            }
        }
        Shape::of(&self.topic, &metadata.map_err(|_| self.topic.failed("no broker answers"))?)
    }

    /// Likewise, for a topic that must be there.
    pub fn describe(&self) -> Result<Shape> {
        let name = &self.topic.name;
        self.find()?.ok_or_else(|| Error::config(format_args!("there is no Kafka topic {name}")))
    }

    fn seen(&self) -> Seen {
        *self.consumer.context().seen.lock()
    }

    /// It differs for a topic that is made anew. `None` until it is known, and if there is none.
    pub fn topic_id(&self) -> Option<u64> {
        self.seen().id
    }

    /// Whether all that it has given may not be from the topic with this id.
    pub fn may_have_left(&self, known: Option<u64>) -> bool {
        let Seen { id, was_missing, .. } = self.seen();
        id.map_or(was_missing, |id| known.is_some_and(|known| known != id))
    }

    /// The oldest offset, and the one after the newest that can be read.
    pub fn span(&self) -> Result<(u64, u64)> {
        let span = self.consumer.fetch_watermarks(&self.topic.name, self.partition, TIMEOUT);
        let (low, high) = span.map_err(|error| self.topic.refused("Read", error))?;
        Ok((low as u64, high as u64))
    }

    pub fn start(&self, from: u64) -> Result<()> {
        self.assign(Offset::Offset(from as i64))
    }

    pub fn start_at_oldest(&self) -> Result<()> {
        self.assign(Offset::Beginning)
    }

    fn assign(&self, from: Offset) -> Result<()> {
        let list = self.list([(self.partition as u32, from)])?;
        self.consumer.assign(&list).map_err(|error| self.topic.failed(error))
    }

    pub(super) fn stop(&self) -> Result<()> {
        self.consumer.unassign().map_err(|error| self.topic.failed(error))
    }

    fn list(&self, all: impl IntoIterator<Item = (u32, Offset)>) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for (partition, offset) in all {
            let listed = list.add_partition_offset(&self.topic.name, partition as i32, offset);
            listed.map_err(|error| self.topic.failed(error))?;
        }
        Ok(list)
    }

    pub(super) fn add(&self, partition: u32, from: u64) -> Result<()> {
        let list = self.list([(partition, Offset::Offset(from as i64))])?;
        self.consumer.incremental_assign(&list).map_err(|error| self.topic.failed(error))
    }

    /// None of its records that have been fetched is given after this.
    pub(super) fn remove(&self, partition: u32) -> Result<()> {
        let list = self.list([(partition, Offset::Invalid)])?;
        self.consumer.incremental_unassign(&list).map_err(|error| self.topic.failed(error))
    }

    /// For each of these partitions, the offset after the newest record that can be read.
    pub(super) fn ends(&self, partitions: Vec<u32>) -> Result<BTreeMap<u32, u64>> {
        let list = self.list(partitions.into_iter().map(|it| (it, Offset::End)))?;
        let refused = |error| self.topic.refused("Read", error);
        let list = self.consumer.offsets_for_times(list, TIMEOUT).map_err(refused)?;
        list.elements().iter().try_for_each(|it| it.error()).map_err(refused)?;
        Ok(offsets(&list))
    }

    /// `None` if nothing has come in this time. It rides out brokers that are away, and needs no
    /// right on the group.
    pub fn next(&self, wait: Duration) -> Result<Option<Record<'_>>> {
        use RDKafkaErrorCode::*;
        match self.consumer.poll(wait).transpose() {
            Ok(message) => Ok(message.map(Record)),
            // It is of one partition, whose reader finds that nothing comes, and says this.
            Err(
                error
                @ KafkaError::MessageConsumption(BadMessage | BadCompression | NotImplemented),
            ) => {
                self.topic.trouble.error(error.clone(), &error.to_string());
                Ok(None)
            }
            Err(KafkaError::MessageConsumption(
                AllBrokersDown
                | BrokerTransportFailure
                | Resolve
                | OperationTimedOut
                | GroupAuthorizationFailed,
            )) => Ok(None),
            Err(error) => Err(self.topic.refused("Read", error)),
        }
    }

    /// The offset that it has come to in each partition, past the ends of transactions too.
    pub fn positions(&self) -> BTreeMap<u32, u64> {
        self.consumer.position().map(|list| offsets(&list)).unwrap_or_default()
    }
}

fn offsets(list: &TopicPartitionList) -> BTreeMap<u32, u64> {
    let known = |it: &rdkafka::topic_partition_list::TopicPartitionListElem<'_>| match it.offset() {
        Offset::Offset(offset) => Some((it.partition() as u32, offset as u64)),
        _ => None,
    };
    list.elements().iter().filter_map(known).collect()
}

#[derive(Default)]
pub struct Shape {
    pub partitions: u32,
    /// The fewest that a partition has, in all and in sync. One without a leader has none in sync.
    pub replicas: usize,
    pub in_sync: usize,
    /// By partition, the broker that leads it while all is well.
    pub(super) leaders: BTreeMap<i32, i32>,
}

impl Shape {
    /// `None` if there is no such topic.
    pub(super) fn of(topic: &Topic, metadata: &Metadata) -> Result<Option<Self>> {
        let Some(found) = metadata.topics().first() else { return Ok(None) };
        let all = found.partitions();
        let replicas = all.iter().map(|it| it.replicas().len()).min();
        let in_sync = all.iter().map(|it| if it.leader() < 0 { 0 } else { it.isr().len() }).min();
        match (found.error().map(RDKafkaErrorCode::from), replicas.zip(in_sync)) {
            (None, Some((replicas, in_sync))) => {
                let leaders = all.iter().filter_map(|it| Some((it.id(), *it.replicas().first()?)));
                let (partitions, leaders) = (all.len() as u32, leaders.collect());
                Ok(Some(Self { partitions, replicas, in_sync, leaders }))
            }
            (None | Some(RDKafkaErrorCode::UnknownTopicOrPartition), _) => Ok(None),
            (Some(code), _) => Err(topic.refused("Read", KafkaError::MetadataFetch(code))),
        }
    }
}
