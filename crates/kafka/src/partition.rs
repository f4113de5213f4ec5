//! One partition of the journal's topic.

use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use coalescer_engine::journal::shared::{self, Header, Partition, Readers, Records};
use coalescer_front::cluster::Stall;
use coalescer_model::Result;
use rdkafka::{
    ClientContext, Message,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode},
    producer::{BaseRecord, DeliveryResult, ProducerContext, ThreadedProducer},
};

use crate::{Detached, JournalTopic, Reader, TIMEOUT, Topic, Trouble, code, needs_person};

struct Reports(Trouble, mpsc::Sender<KafkaResult<u64>>);

impl ClientContext for Reports {
    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let offset = result.as_ref().map(|message| message.offset() as u64);
        let _ = self.1.send(offset.map_err(|(error, _)| error.clone()));
    }
}

/// Each has a connection of its own, since a broker answers a connection's requests in turn.
pub struct JournalPartition {
    journal: Arc<JournalTopic>,
    number: u16,
    producer: Detached<ThreadedProducer<Reports>>,
    reports: mpsc::Receiver<KafkaResult<u64>>,
    stall: Stall,
}

impl JournalPartition {
    pub fn new(journal: Arc<JournalTopic>, number: u16, stall: Stall) -> Result<Self> {
        let settings = [("request.timeout.ms", "5000"), ("socket.timeout.ms", "6000")];
        Self::with(journal, number, stall, &settings)
    }

    /// Tries the right to write. Brokers judge that first, and then refuse two acknowledgements.
    /// One that took the record all the same would only make the shard's owner start again.
    pub fn try_write(journal: Arc<JournalTopic>) -> Result<()> {
        let (claim, settings) = (Header::claim(journal.shards), [("request.required.acks", "2")]);
        let appended = Self::with(journal, 0, Stall::default(), &settings)?.append(&claim);
        appended.err().filter(needs_person).map_or(Ok(()), Err)
    }

    fn with(
        journal: Arc<JournalTopic>,
        number: u16,
        stall: Stall,
        settings: &[(&str, &str)],
    ) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let producer =
            journal.topic.client(Reports(journal.topic.trouble.clone(), sender), settings)?;
        Ok(Self { journal, number, producer, reports, stall })
    }
}

impl Drop for JournalPartition {
    fn drop(&mut self) {
        self.journal.needless.forget(self.number);
    }
}

impl Partition for JournalPartition {
    fn append(&mut self, record: &[u8]) -> Result<u64> {
        let topic = &self.journal.topic;
        let record =
            BaseRecord::<(), _>::to(&topic.name).partition(self.number.into()).payload(record);
        let refused = |error| match code(&error) {
            // librdkafka tries again until then, and keeps the broker's answer to itself.
            Some(RDKafkaErrorCode::MessageTimedOut) => {
                topic.failed("its broker is away, or too few replicas are in sync")
            }
            _ => topic.refused("Write", error),
        };
        self.producer.send(record).map_err(|(error, _)| refused(error))?;
        self.stall.begin();
        let report = self.reports.recv().map_err(|error| topic.failed(error))?;
        self.stall.end();
        // An offset of -1 would not show a claim before it.
        let known =
            |offset| i64::try_from(offset).map(|_| offset).map_err(|_| topic.failed("no offset"));
        report.map_err(refused).and_then(known)
    }

    fn readers(&self) -> Readers {
        let (topic, number) = (self.journal.topic.clone(), self.number.into());
        Arc::new(move || {
            Ok(Box::new(JournalReader {
                reader: Reader::new(&topic, number)?,
                topic: topic.clone(),
            }))
        })
    }

    fn delete_before(&mut self, offset: u64) {
        self.journal.needless.add(self.number, offset);
    }

    fn largest_record(&self) -> usize {
        self.journal.largest_record
    }
}

struct JournalReader {
    topic: Topic,
    reader: Reader,
}

impl shared::Reader for JournalReader {
    fn read(&mut self, from: u64, last: u64, visit: Records<'_>) -> Result<()> {
        let Self { topic, reader } = self;
        reader.start(Some(from.max(reader.span()?.0)))?;
        let mut heard = Instant::now();
        while heard.elapsed() < 2 * TIMEOUT {
            let Some(record) = reader.next(Duration::from_millis(100))? else { continue };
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
