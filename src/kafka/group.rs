//! A consumer group that only hands partitions out, and keeps a note on each.
//!
//! Its word is never needed for exactness: two instances may both think that they have a partition.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::join_all;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance},
    error::KafkaError,
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};

use super::{Detached, TIMEOUT, Topic, Trouble};
use crate::{Result, sink::support::blocking};

/// How long the work on a partition has to end, before another instance gets it regardless.
const HANDOVER: Duration = Duration::from_secs(1);

enum Change {
    Given(Vec<u32>),
    /// The rebalance goes on once the sender is dropped.
    Taken(Vec<u32>, std::sync::mpsc::Sender<()>),
}

struct Listener(Trouble, mpsc::UnboundedSender<Change>);

fn numbers(list: &TopicPartitionList) -> Vec<u32> {
    list.elements().iter().map(|it| it.partition() as u32).collect()
}

impl ClientContext for Listener {
    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ConsumerContext for Listener {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Revoke(list) = rebalance {
            let (sender, ended) = std::sync::mpsc::channel();
            let _ = self.1.send(Change::Taken(numbers(list), sender));
            let _ = ended.recv_timeout(HANDOVER);
        }
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(list) = rebalance {
            let _ = consumer.pause(list);
            let _ = self.1.send(Change::Given(numbers(list)));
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
}

impl Group {
    /// It joins once it [runs](Self::run).
    pub fn new(topic: &Topic, name: &str) -> Result<Arc<Self>> {
        let settings = [
            ("group.id", name),
            ("group.protocol", "classic"),
            // Only the partitions that move are interrupted.
            ("partition.assignment.strategy", "cooperative-sticky"),
            ("enable.auto.commit", "false"),
            ("coordinator.query.interval.ms", "1000"),
            ("topic.metadata.refresh.interval.ms", "10000"),
        ];
        let (sender, changes) = mpsc::unbounded_channel();
        let consumer = topic.client(Listener(topic.trouble.clone(), sender), &settings)?;
        let group = Arc::new(Self { topic: topic.clone(), consumer, changes: changes.into() });
        let weak = Arc::downgrade(&group);
        let poll = move || {
            while let Some(group) = Weak::upgrade(&weak) {
                if let Some(Err(error)) = group.consumer.poll(Duration::from_millis(100)) {
                    tracing::debug!(%error, "the consumer group has an error");
                }
            }
        };
        let thread = std::thread::Builder::new().name("coalescer-group".into());
        thread.spawn(poll).map_err(crate::Error::unavailable)?;
        Ok(group)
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
    pub async fn notes(
        self: &Arc<Self>,
        partitions: std::ops::Range<u32>,
    ) -> Result<Vec<(u64, String)>> {
        let this = self.clone();
        blocking(move || {
            let mut list = TopicPartitionList::new();
            partitions.for_each(|it| _ = list.add_partition(&this.topic.name, it as i32));
            let list = this.consumer.committed_offsets(list, TIMEOUT);
            let mut notes = Vec::new();
            for note in list.map_err(|error| this.topic.failed(error))?.elements() {
                note.error().map_err(|error| this.topic.failed(error))?;
                let offset =
                    if let Offset::Offset(offset) = note.offset() { offset as u64 } else { 0 };
                notes.push((offset, note.metadata().into()));
            }
            Ok(notes)
        })
        .await
    }

    /// It fails for an instance that has been dropped from the group.
    pub async fn note(self: &Arc<Self>, partition: u32, offset: u64, text: &str) -> Result<()> {
        let (this, text) = (self.clone(), text.to_owned());
        blocking(move || {
            let mut list = TopicPartitionList::new();
            let mut note = list.add_partition(&this.topic.name, partition as i32);
            note.set_metadata(text);
            let noted = note.set_offset(Offset::Offset(offset as i64));
            let noted = noted.and_then(|()| this.consumer.commit(&list, CommitMode::Sync));
            noted.map_err(|error| this.topic.failed(error))
        })
        .await
    }
}
