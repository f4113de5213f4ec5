//! One partition of the journal's topic.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use coalescer_engine::journal::shared::{self, Header, Partition, Records};
use coalescer_front::cluster::Stall;
use coalescer_model::Result;
use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Message,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    producer::{BaseRecord, DeliveryResult, ProducerContext, ThreadedProducer},
};
use tokio::sync::oneshot;

use crate::{
    Detached, JournalTopic, Reader, TIMEOUT, Topic, Trouble, code, needs_person, readers::Readers,
};

struct Reports(Trouble);

impl ClientContext for Reports {
    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Box<oneshot::Sender<KafkaResult<u64>>>;

    fn delivery(&self, result: &DeliveryResult<'_>, waiting: Self::DeliveryOpaque) {
        let offset = result.as_ref().map(|message| message.offset() as u64);
        let _ = waiting.send(offset.map_err(|(error, _)| error.clone()));
    }
}

struct Producer(Detached<ThreadedProducer<Reports>>);

impl Producer {
    fn new(topic: &Topic, settings: &[(&str, &str)]) -> Result<Self> {
        topic.client(Reports(topic.trouble.clone()), settings).map(Self)
    }

    async fn append(&self, topic: &Topic, number: u16, record: &[u8]) -> Result<u64> {
        let (sender, report) = oneshot::channel();
        let record = BaseRecord::<(), _, _>::with_opaque_to(&topic.name, Box::new(sender))
            .partition(number.into())
            .payload(record);
        let refused = |error| match code(&error) {
            // librdkafka tries again until then, and keeps the broker's answer to itself.
            Some(RDKafkaErrorCode::MessageTimedOut) => {
                topic.failed("its broker is away, or too few replicas are in sync")
            }
            _ => topic.refused("Write", error),
        };
        self.0.send(record).map_err(|(error, _)| refused(error))?;
        // An offset of -1 would not show a claim before it.
        let known =
            |offset| i64::try_from(offset).map(|_| offset).map_err(|_| topic.failed("no offset"));
        report.await.map_err(|error| topic.failed(error))?.map_err(refused).and_then(known)
    }
}

/// There are several, since a broker answers the requests of one connection in turn.
const PRODUCERS: usize = 4;

/// By broker, each producer's number. The shards that use that connection hold a share of it.
#[derive(Default)]
struct Seats(BTreeMap<Option<i32>, [Arc<usize>; PRODUCERS]>);

impl Seats {
    fn take(&mut self, broker: Option<i32>) -> Arc<usize> {
        let seats = self.0.entry(broker).or_insert_with(|| std::array::from_fn(Arc::new));
        seats.iter().min_by_key(|it| Arc::strong_count(it)).unwrap_or(&seats[0]).clone()
    }
}

/// What the shards of an instance share.
pub struct Clients {
    producers: [Mutex<Weak<Producer>>; PRODUCERS],
    seats: Mutex<Seats>,
    pub readers: Arc<Readers>,
}

impl Clients {
    pub fn new(topic: &Topic) -> Self {
        let readers = Readers::new(topic, tokio::runtime::Handle::current());
        Self { producers: Default::default(), seats: Mutex::default(), readers }
    }

    fn producer(&self, topic: &Topic, seat: usize) -> Result<Arc<Producer>> {
        let mut place = self.producers[seat].lock();
        let settings = [("request.timeout.ms", "5000"), ("socket.timeout.ms", "6000")];
        let new = || Producer::new(topic, &settings).map(Arc::new);
        place.upgrade().map_or_else(new, Ok).inspect(|it| *place = Arc::downgrade(it))
    }
}

pub struct JournalPartition {
    journal: Arc<JournalTopic>,
    number: u16,
    producer: Arc<Producer>,
    _seat: Arc<usize>,
    readers: Arc<Readers>,
    stall: Stall,
}

impl JournalPartition {
    pub(crate) fn new(
        journal: Arc<JournalTopic>,
        clients: &Clients,
        number: u16,
        stall: Stall,
    ) -> Result<Self> {
        let seat = clients.seats.lock().take(journal.shape.leaders.get(&number.into()).copied());
        let (producer, readers) =
            (clients.producer(&journal.topic, *seat)?, clients.readers.clone());
        Ok(Self { journal, number, producer, _seat: seat, readers, stall })
    }

    /// Tries the right to write. Brokers judge that first, and then refuse two acknowledgements.
    /// One that took the record all the same would only make the shard's owner start again.
    pub fn try_write(journal: Arc<JournalTopic>) -> Result<()> {
        let (topic, claim) = (&journal.topic, Header::claim(journal.shards));
        let producer = Producer::new(topic, &[("request.required.acks", "2")])?;
        let appended = futures::executor::block_on(producer.append(topic, 0, &claim));
        appended.err().filter(needs_person).map_or(Ok(()), Err)
    }
}

impl Drop for JournalPartition {
    fn drop(&mut self) {
        self.journal.needless.forget(self.number);
    }
}

impl Partition for JournalPartition {
    async fn append(&mut self, record: &[u8]) -> Result<u64> {
        self.stall.begin();
        let offset = self.producer.append(&self.journal.topic, self.number, record).await;
        self.stall.end();
        offset
    }

    fn readers(&self) -> shared::Readers {
        let (topic, readers) = (self.journal.topic.clone(), self.readers.clone());
        let reader = JournalReader { topic, readers, number: self.number.into() };
        Arc::new(move || Ok(Box::new(reader.clone())))
    }

    fn delete_before(&mut self, offset: u64) {
        self.journal.needless.add(self.number, offset);
    }

    fn largest_record(&self) -> usize {
        self.journal.largest_record
    }
}

#[derive(Clone)]
struct JournalReader {
    topic: Topic,
    readers: Arc<Readers>,
    number: u32,
}

impl shared::Reader for JournalReader {
    fn read(&mut self, from: u64, last: u64, visit: Records<'_>) -> Result<()> {
        let reader = self.readers.lend_blocking(self.number)?;
        self.read_with(&reader, (from, last), visit).map(|()| reader.give_back())
    }
}

impl JournalReader {
    fn read_with(
        &self,
        reader: &Reader,
        (from, last): (u64, u64),
        visit: Records<'_>,
    ) -> Result<()> {
        let topic = &self.topic;
        reader.start(from.max(reader.span()?.0))?;
        let mut heard = Instant::now();
        while heard.elapsed() < 2 * TIMEOUT {
            let record = reader.next(Duration::from_millis(100))?;
            let Some(record) = record.filter(|it| it.partition() == self.number) else { continue };
            if record.offset() > last {
                return Err(topic.failed("another instance has taken the shard over"));
            }
            if visit(record.offset(), record.bytes())?.is_break() || record.offset() == last {
                return Ok(());
            }
            heard = Instant::now();
        }
        Err(topic.failed("the journal cannot be read"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_takes_the_connection_to_its_broker_that_the_fewest_have() {
        let mut seats = Seats::default();
        let mut taken = Vec::from_iter([2, 0, 2, 2, 0, 2, 2].map(|it| seats.take(Some(it))));
        assert_eq!(taken, [0, 0, 1, 2, 1, 3, 0].map(Arc::new));
        taken.remove(3);
        assert_eq!(*seats.take(Some(2)), 2);
    }
}
