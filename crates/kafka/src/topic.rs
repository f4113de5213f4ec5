//! Creates the journal's topic, and refuses one whose settings could lose entries.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use coalescer_engine::journal::shared::Header;
use coalescer_model::{Error, Result, route::MOST_SHARDS};
use futures::executor::block_on;
use parking_lot::Mutex;
use rdkafka::{
    admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication},
    error::{KafkaError, RDKafkaErrorCode},
};
use tokio::sync::Notify;

use crate::{Detached, Reader, TIMEOUT, Topic, Trouble, reader::Shape};

/// It divides evenly among 2, 3, 4 and 6 instances.
const DEFAULT_SHARDS: u16 = 12;
/// Well within what brokers and clients take by default.
const LARGEST_RECORD: usize = 512 << 10;
/// For Kafka's own framing around a record.
const FRAMING: usize = 512;
const KEEP_ALL: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("retention.ms", "-1"),
    ("retention.bytes", "-1"),
    ("unclean.leader.election.enable", "false"),
];
/// Redpanda has neither, since it acknowledges and elects by majority.
const OF_IN_SYNC_SETS: [&str; 2] = ["min.insync.replicas", "unclean.leader.election.enable"];

pub struct JournalTopic {
    pub topic: Topic,
    pub shards: u16,
    pub shape: Shape,
    /// How many replicas a write needs.
    pub quorum: usize,
    pub(super) largest_record: usize,
    pub(super) admin: Detached<AdminClient<Trouble>>,
    pub(super) needless: Needless,
}

pub(super) fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(2 * TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

impl JournalTopic {
    /// One try. After `Unavailable`, another may succeed.
    pub fn open(topic: &Topic, shards: Option<u16>) -> Result<Self> {
        let Some(this) = Self::find(topic, shards)? else {
            Self::unread(topic)?.create(shards, options())?;
            return Err(topic.failed("it is being created"));
        };
        if this.shape.replicas == 1 {
            tracing::warn!("the journal has one replica, so it is lost with that broker's disk");
        }
        Ok(this)
    }

    /// Asks whether the topic could be created. Gives the replicas that it would get.
    pub fn try_create(topic: &Topic, shards: Option<u16>) -> Result<usize> {
        Self::unread(topic)?.create(shards, options().validate_only(true))
    }

    fn unread(topic: &Topic) -> Result<Self> {
        Ok(Self {
            admin: topic.client(topic.trouble.clone(), &[])?,
            topic: topic.clone(),
            shards: 0,
            shape: Shape::default(),
            quorum: 0,
            largest_record: 0,
            needless: Needless::default(),
        })
    }

    /// Checks the topic if there is one, and changes nothing.
    pub fn find(topic: &Topic, shards: Option<u16>) -> Result<Option<Self>> {
        if shards.is_some_and(|shards| !(1..=MOST_SHARDS).contains(&shards)) {
            return Err(Error::config(format_args!("shards is from 1 to {MOST_SHARDS}")));
        }
        let mut this = Self::unread(topic)?;
        let reader = Reader::new(topic, 0)?;
        let Some(shape) = reader.find()? else { return Ok(None) };
        let partitions = shape.partitions;
        this.shape = shape;
        (this.quorum, this.largest_record) = block_on(this.check_settings())?;
        let known = known_shards(topic, &reader)?;
        this.shards = known.unwrap_or(partitions.min(MOST_SHARDS.into()) as u16);
        if shards.is_some_and(|shards| shards != this.shards) {
            return Err(Error::config(format_args!(
                "the topic {} has {} shards, and that cannot change; for another number, flush and \
                 move to a new topic",
                topic.name, this.shards
            )));
        }
        if partitions > this.shards.into() {
            tracing::warn!(
                this.shards,
                "the topic has more partitions than shards; they stay unused"
            );
        }
        Ok(Some(this))
    }

    fn create(&self, shards: Option<u16>, options: AdminOptions) -> Result<usize> {
        let metadata = self.admin.inner().fetch_metadata(Some(&self.topic.name), TIMEOUT);
        let replicas = metadata.map_err(|error| self.topic.failed(error))?.brokers().len().min(3);
        let new = NewTopic::new(
            &self.topic.name,
            shards.unwrap_or(DEFAULT_SHARDS).into(),
            TopicReplication::Fixed(replicas as i32),
        );
        // Kafka trusts its replicas in place of a sync. A lone broker has none.
        let safety = match replicas {
            1 => &[("min.insync.replicas", "1"), ("flush.messages", "1")][..],
            _ => &[("min.insync.replicas", "2")],
        };
        // Only whole segments leave a broker's disk.
        let settings = KEEP_ALL.iter().chain(safety).chain(&[("segment.bytes", "67108864")]);
        let new = settings.fold(new, |new, (key, value)| new.set(key, value));
        let created = block_on(self.admin.create_topics([&new], &options));
        let refused = |error| self.topic.refused("Create", error).context("it cannot be created");
        match created.map_err(refused)?.pop() {
            Some(Err((_, code))) if code != RDKafkaErrorCode::TopicAlreadyExists => {
                Err(refused(KafkaError::AdminOp(code)))
            }
            _ => Ok(replicas),
        }
    }

    /// Never ends. The settings can change at any time, and so can the topic that has this name.
    pub async fn watch_settings(&self, report: impl Fn(Option<Error>)) {
        loop {
            tokio::time::sleep(2 * TIMEOUT).await;
            match self.check_settings().await {
                // Other verdicts tell of an outage, and it says nothing of the settings.
                Err(error) if error.retry_after().is_some() => {}
                checked => report(checked.err()),
            }
        }
    }

    /// Gives how many replicas a write needs, and the size of the largest record.
    async fn check_settings(&self) -> Result<(usize, usize)> {
        let (topic, name) = (&self.topic, &self.topic.name);
        let described =
            self.admin.describe_configs([&ResourceSpecifier::Topic(name)], &options()).await;
        let described = described.map_err(|error| topic.failed(error))?.pop().and_then(Result::ok);
        let described = described.filter(|it| !it.entries.is_empty());
        // The client library drops the broker's error code here.
        let unread = || topic.failed("its settings cannot be read, which takes DescribeConfigs");
        let described = described.ok_or_else(unread)?;
        let value = |key| described.get(key).and_then(|it| it.value.as_deref()).unwrap_or_default();
        let number = |key| value(key).parse::<usize>().unwrap_or(0);
        let is_by_majority = OF_IN_SYNC_SETS.iter().all(|key| described.get(key).is_none());
        let replicas = self.shape.replicas;
        let quorum = match is_by_majority {
            true => replicas / 2 + 1,
            false => number("min.insync.replicas"),
        };
        let mut remedies =
            Vec::from_iter(KEEP_ALL.into_iter().filter(|&(key, safe)| value(key) != safe));
        remedies.retain(|(key, _)| !(is_by_majority && OF_IN_SYNC_SETS.contains(key)));
        remedies.extend((quorum < replicas.min(2)).then_some(("min.insync.replicas", "2")));
        remedies.extend(
            (number("max.message.bytes") < 4096).then_some(("max.message.bytes", "1048588")),
        );
        if remedies.is_empty() {
            return Ok((quorum, LARGEST_RECORD.min(number("max.message.bytes") - FRAMING)));
        }
        let found =
            Vec::from_iter(remedies.iter().map(|&(key, _)| format!("{key}={}", value(key))));
        let remedies = Vec::from_iter(remedies.iter().map(|(key, value)| format!("{key}={value}")));
        Err(Error::config(format_args!(
            "the topic {name} could lose entries, with {}; run kafka-configs.sh --bootstrap-server \
             HOST:PORT --alter --topic {name} --add-config {}",
            found.join(", "),
            remedies.join(",")
        )))
    }
}

/// How many shards the topic's records were spread over, whatever its partitions are now.
fn known_shards(topic: &Topic, reader: &Reader) -> Result<Option<u16>> {
    let (low, high) = reader.span()?;
    if low == high {
        return Ok(None);
    }
    reader.start_at_oldest()?;
    let started = Instant::now();
    while started.elapsed() < TIMEOUT {
        if let Some(record) = reader.next(Duration::from_millis(100))? {
            return Header::of_first(record.bytes()).map(|header| Some(header.shards));
        }
    }
    Err(topic.failed("its first record cannot be read"))
}

/// By partition, the offset before which all can go and has not gone yet.
#[derive(Default)]
pub(super) struct Needless {
    pub(super) offsets: Mutex<BTreeMap<u16, u64>>,
    pub(super) has_grown: Notify,
}

impl Needless {
    pub fn add(&self, partition: u16, offset: u64) {
        self.offsets.lock().insert(partition, offset);
        self.has_grown.notify_one();
    }

    /// Only its owner can vouch for a partition's offset.
    pub fn forget(&self, partition: u16) {
        self.offsets.lock().remove(&partition);
    }
}
