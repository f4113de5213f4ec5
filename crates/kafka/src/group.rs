//! A consumer group that only hands partitions out, and keeps a note on each.
//!
//! Its word is never needed for exactness: two instances may both think that they have a partition.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use coalescer_model::{Error, Result};
use coalescer_support::blocking;
use futures::future::join_all;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance},
    error::{KafkaError, KafkaResult},
};
use tokio::{
    sync::{Semaphore, mpsc, watch},
    task::JoinHandle,
};

use crate::{Detached, TIMEOUT, Topic, Trouble, is_denial};

/// How long the work on a partition has to end, before another instance gets it regardless.
const HANDOVER: Duration = Duration::from_secs(1);

enum Change {
    Given(Vec<u32>),
    /// The rebalance goes on once the sender is dropped.
    Taken(Vec<u32>, std::sync::mpsc::Sender<()>),
}

struct Listener {
    trouble: Trouble,
    changes: mpsc::UnboundedSender<Change>,
    standing: Mutex<Standing>,
}

#[derive(Default)]
struct Standing {
    /// It has been given its share of the partitions, which may be none, and has not lost it.
    is_member: bool,
    /// What Kafka has answered since the group last worked. librdkafka says some of it only once.
    refusal: Option<KafkaError>,
}

fn numbers(list: &TopicPartitionList) -> Vec<u32> {
    list.elements().iter().map(|it| it.partition() as u32).collect()
}

impl ClientContext for Listener {
    fn error(&self, error: KafkaError, reason: &str) {
        self.trouble.error(error, reason);
    }
}

impl ConsumerContext for Listener {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Revoke(list) = rebalance {
            self.standing.lock().is_member &= !consumer.assignment_lost();
            let (sender, ended) = std::sync::mpsc::channel();
            let _ = self.changes.send(Change::Taken(numbers(list), sender));
            let _ = ended.recv_timeout(HANDOVER);
        }
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(list) = rebalance {
            let _ = consumer.pause(list);
            *self.standing.lock() = Standing { is_member: true, refusal: None };
            let _ = self.changes.send(Change::Given(numbers(list)));
        }
    }
}

/// Tells the work on a partition to end.
#[derive(Clone)]
pub struct Release(watch::Receiver<()>);

impl Release {
    pub fn is_due(&self) -> bool {
        self.0.has_changed().is_err()
    }

    pub async fn comes(&mut self) {
        let _ = self.0.changed().await;
    }
}

pub struct Group {
    topic: Topic,
    consumer: Detached<BaseConsumer<Listener>>,
    changes: tokio::sync::Mutex<mpsc::UnboundedReceiver<Change>>,
    /// Each call takes a thread, and there may be one for each partition.
    calls: Semaphore,
}

impl Group {
    /// It joins once it [runs](Self::run).
    pub fn new(topic: &Topic) -> Result<Arc<Self>> {
        let settings = [
            ("group.id", &*topic.group),
            ("coordinator.query.interval.ms", "1000"),
            ("topic.metadata.refresh.interval.ms", "10000"),
        ];
        let (sender, changes) = mpsc::unbounded_channel();
        let listener = Listener {
            trouble: topic.trouble.clone(),
            changes: sender,
            standing: Mutex::default(),
        };
        let consumer = topic.client(listener, &settings)?;
        let (changes, calls) = (changes.into(), Semaphore::new(4));
        let group = Arc::new(Self { topic: topic.clone(), consumer, changes, calls });
        let weak = Arc::downgrade(&group);
        let poll = move || {
            while let Some(group) = Weak::upgrade(&weak) {
                if let Some(Err(error)) = group.consumer.poll(Duration::from_millis(100)) {
                    group.hear(error);
                }
            }
        };
        let thread = std::thread::Builder::new().name("coalescer-group".into());
        thread.spawn(poll).map_err(Error::unavailable)?;
        Ok(group)
    }

    /// Any other error is in the topic's [`Trouble`] by now.
    fn hear(&self, error: KafkaError) {
        let is_fatal = matches!(error, KafkaError::MessageConsumptionFatal(_));
        if is_fatal || is_denial(&error) {
            let mut standing = self.consumer.context().standing.lock();
            standing.is_member &= !is_fatal;
            standing.refusal = Some(error);
        }
    }

    /// Why this instance is given no partitions, if it is not in the group.
    pub fn absence(&self) -> Option<Error> {
        let is_member = self.consumer.context().standing.lock().is_member;
        let outside = || format!("this instance is not in the group {}", self.topic.group);
        (!is_member).then(|| self.refusal().unwrap_or_else(|| self.topic.failed(outside())))
    }

    fn refusal(&self) -> Option<Error> {
        let refusal = self.consumer.context().standing.lock().refusal.clone();
        refusal.map(|error| self.topic.refused("Read", error))
    }

    /// A call only times out if Kafka will not say which broker runs the group.
    fn failed(&self, error: KafkaError) -> Error {
        let earlier = self.refusal().filter(|_| !is_denial(&error));
        earlier.unwrap_or_else(|| self.topic.refused("Read", error))
    }

    /// Tries the rights to read the group and the topic, without joining. This blocks.
    pub fn try_read(&self) -> Result<()> {
        let started = Instant::now();
        while let Err(error) = self.fetch(0..1, TIMEOUT / 10) {
            if is_denial(&error) || self.refusal().is_some() || started.elapsed() > 2 * TIMEOUT {
                return Err(self.failed(error));
            }
            std::thread::sleep(TIMEOUT / 100);
        }
        // Brokers judge the rights before they find that there is no such partition.
        match self.commit(i32::MAX, 0, "") {
            Err(error) if is_denial(&error) => Err(self.failed(error)),
            _ => Ok(()),
        }
    }

    /// Runs `work` for each partition while this instance has it. After `stop`, it leaves the group.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        &self,
        work: impl Fn(u32, Release) -> F,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        self.consumer.subscribe(&[&self.topic.name]).map_err(|error| self.topic.failed(error))?;
        let (mut changes, mut stop) = (self.changes.lock().await, std::pin::pin!(stop));
        let mut running = BTreeMap::<u32, (watch::Sender<()>, JoinHandle<()>)>::new();
        let end = async |tasks: Vec<(_, JoinHandle<()>)>| {
            let tasks = Vec::from_iter(tasks.into_iter().map(|(_release, task)| task));
            let _ = tokio::time::timeout(HANDOVER, join_all(tasks)).await;
        };
        loop {
            match tokio::select! { change = changes.recv() => change, () = &mut stop => None } {
                Some(Change::Given(partitions)) => {
                    for partition in partitions {
                        let (sender, release) = watch::channel(());
                        running.insert(
                            partition,
                            (sender, tokio::spawn(work(partition, Release(release)))),
                        );
                    }
                }
                Some(Change::Taken(partitions, _waiting)) => {
                    end(partitions.iter().filter_map(|it| running.remove(it)).collect()).await
                }
                None => break,
            }
        }
        end(running.into_values().collect()).await;
        changes.close();
        self.consumer.unsubscribe();
        // Otherwise the others would wait for its session to run out.
        tokio::time::sleep(HANDOVER / 3).await;
        Ok(())
    }

    /// The offset and the text that were last noted for each of these partitions.
    pub async fn notes(self: &Arc<Self>, partitions: Range<u32>) -> Result<Vec<(u64, String)>> {
        self.call(move |this| this.fetch(partitions, TIMEOUT)).await
    }

    /// It fails for an instance that has been dropped from the group, and during a rebalance.
    pub async fn note(self: &Arc<Self>, partition: u32, offset: u64, text: &str) -> Result<()> {
        let text = text.to_owned();
        self.call(move |this| this.commit(partition as i32, offset, &text)).await
    }

    async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let silent =
            || self.refusal().unwrap_or_else(|| self.topic.failed("the group does not answer"));
        let _turn =
            tokio::time::timeout(TIMEOUT, self.calls.acquire()).await.map_err(|_| silent())?;
        let this = self.clone();
        blocking(move || call(&this).map_err(|error| this.failed(error))).await
    }

    fn fetch(&self, partitions: Range<u32>, limit: Duration) -> KafkaResult<Vec<(u64, String)>> {
        let mut list = TopicPartitionList::new();
        partitions.for_each(|it| _ = list.add_partition(&self.topic.name, it as i32));
        let mut notes = Vec::new();
        for note in self.consumer.committed_offsets(list, limit)?.elements() {
            note.error()?;
            let offset = if let Offset::Offset(offset) = note.offset() { offset as u64 } else { 0 };
            notes.push((offset, note.metadata().into()));
        }
        Ok(notes)
    }

    fn commit(&self, partition: i32, offset: u64, text: &str) -> KafkaResult<()> {
        let mut list = TopicPartitionList::new();
        let mut note = list.add_partition(&self.topic.name, partition);
        note.set_metadata(text);
        note.set_offset(Offset::Offset(offset as i64))?;
        self.consumer.commit(&list, CommitMode::Sync)?;
        self.consumer.context().standing.lock().refusal = None;
        Ok(())
    }
}
