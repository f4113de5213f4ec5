//! A Kafka topic as input. Each partition is a producer with a position, so its events take
//! effect once, whoever reads them and however often.
//!
//! Two journals know nothing of each other's positions. So the consumer group and the store keep
//! a note of which journal reads the topic, and any other stops.

mod claim;
mod feed;
mod parser;
mod partition;
mod position;
mod run;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use coalescer_engine::{Ack, Origin, Reserved, Terms};
use coalescer_front::backend::{Backend, Checked};
use coalescer_ingest::Rules;
use coalescer_model::{Error, Result, Text, Update};
use coalescer_support::clock::random;
use metrics::Gauge;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::feed::Feed;
use crate::{Group, Reader, Topic, readers::Readers, reserve_for_clients, stoppage::patiently};

const PAUSE: Duration = Duration::from_millis(250);
/// For trouble that needs a person.
const LONG_PAUSE: Duration = Duration::from_secs(5);
/// How long one try waits for room.
const TRY: Duration = Duration::from_millis(500);
/// Ends the note of a partition that is no longer the one that was read, for `check` to see.
const REPLACED: &str = " (replaced)";

pub struct Source {
    backend: Backend,
    topic: Topic,
    group: Arc<Group>,
    feed: Mutex<Weak<Feed>>,
    /// For finding where a partition goes on.
    readers: Arc<Readers>,
    _room: Reserved,
    /// Where each partition that is being read ends, or why that is unknown.
    ends: Mutex<BTreeMap<u32, Result<u64>>>,
    /// Names this journal in the group's notes.
    identity: tokio::sync::OnceCell<Text>,
    lag: Gauge,
    /// By partition, why it is not being read.
    troubles: Mutex<BTreeMap<u32, Error>>,
    /// Why this instance must not read at all.
    refusal: watch::Sender<Option<Error>>,
}

pub fn gauge() -> Gauge {
    let name = "coalescer_source_lag_events";
    metrics::describe_gauge!(name, "Offsets of the source that this instance has yet to read.");
    metrics::gauge!(name)
}

impl Source {
    pub async fn open(backend: &Backend, url: &str, lag: Gauge) -> Result<Arc<Self>> {
        let (config, store) = (&backend.host().config, &backend.host().settings.store.name);
        Rules::new(&config.rules)?;
        let topic = Topic::source(url, config, store)?;
        if matches!(backend, Backend::Cluster(cluster) if cluster.topic == topic.name) {
            return Err(Error::config("the source and the journal need a topic each"));
        }
        let checked = topic.clone();
        patiently(config.timeout, move || Reader::new(&checked, 0)?.describe()).await?;
        tracing::info!(topic = topic.name, group = topic.group, "reading a topic");
        Ok(Arc::new(Self {
            backend: backend.clone(),
            group: Group::new(&topic)?,
            feed: Mutex::default(),
            readers: Readers::new(&topic, backend.host().runtime.clone()),
            _room: reserve_for_clients(backend.host()),
            ends: Mutex::default(),
            topic,
            identity: Default::default(),
            lag,
            troubles: Mutex::default(),
            refusal: Default::default(),
        }))
    }

    /// It lives for as long as a partition reads from it.
    fn feed(&self) -> Result<Arc<Feed>> {
        let mut feed = self.feed.lock();
        let new = || Feed::start(&self.topic, self.backend.host().clone());
        let running = feed.upgrade().filter(|it| !it.has_failed());
        running.map_or_else(new, Ok).inspect(|it| *feed = Arc::downgrade(it))
    }

    /// A cluster goes by its topic, unless it has taken over a local journal's positions.
    async fn identity(&self) -> Result<&Text> {
        let find = async {
            let producer = Text::from(format!("kafka:{}", self.topic.name));
            let identity = match (self.backend.position(&producer).await?, &self.backend) {
                (Some((_, identity)), _) => return Ok(identity),
                (None, Backend::Cluster(cluster)) => {
                    return Ok(format!("topic {}", cluster.topic).into());
                }
                (None, Backend::Alone(_)) => Text::from(format!("journal {:016x}", random()?)),
            };
            let position = Some(identity.clone());
            note(&self.backend, Origin { producer, position, ..Origin::default() }).await?;
            Ok(identity)
        };
        self.identity.get_or_try_init(|| find).await
    }

    fn check(
        &self,
        updates: impl Iterator<Item = Result<Update>>,
        origin: Origin,
        are_letters: bool,
    ) -> Checked {
        let caller = format!("kafka:{}", self.topic.name).into();
        let terms = Terms { origin: Some(origin), are_letters, caller, ..Terms::default() };
        self.backend.check(updates, terms, (Ack::Durable, TRY))
    }
}

fn replaced(topic: &Topic, partition: u32) -> Error {
    Error::config(format_args!(
        "{}/{partition} does not hold what was read of it, so the topic was made anew or has lost \
         records; to read it from its start, give --adopt-source",
        topic.name
    ))
}

/// Fails if an instance has noted that it waits at a partition that was replaced.
pub async fn check_notes(topic: &Topic, group: &Arc<Group>, partitions: u32) -> Result<()> {
    let notes = group.notes(0..partitions).await?;
    let waiting = notes.iter().position(|(_, text)| text.ends_with(REPLACED));
    waiting.map_or(Ok(()), |partition| Err(replaced(topic, partition as u32)))
}

/// Ends when the journal holds the position, or a further one.
pub async fn note(backend: &Backend, origin: Origin) -> Result<()> {
    let (producer, floor) = (origin.producer.clone(), origin.floor);
    let terms = Terms { origin: Some(origin), ..Terms::default() };
    let results = backend.check(std::iter::empty(), terms, (Ack::Durable, TRY)).run().await;
    results.into_iter().try_for_each(|result| result.map(drop))?;
    match backend.position(&producer).await? {
        Some((noted, _)) if noted >= floor => Ok(()),
        _ => Err(Error::unavailable("the journal has no room for the position")),
    }
}
