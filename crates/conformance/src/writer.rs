//! Seals and sends flushes as the coalescer would, so that each check can choose their order.

use coalescer_model::{
    Flush, FlushId, Outcome, Patch, Question, Record, RecordId, Timestamp, Update, Value, json,
    sink::{Sink, Snapshot},
};
use coalescer_support::clock::{random, wall_clock};

pub(crate) fn comparable_fields(record: &Record) -> Value {
    comparable(&Value::Map(record.fields.clone()))
}

pub struct Writer<'a> {
    pub sink: &'a dyn Sink,
    pub id: u64,
    sequences: std::collections::BTreeMap<u16, u64>,
}

impl<'a> Writer<'a> {
    pub fn new(sink: &'a dyn Sink) -> Self {
        Self { sink, id: random().unwrap() >> 1, sequences: Default::default() }
    }

    pub fn record(&self, name: impl std::fmt::Display) -> RecordId {
        RecordId::new("conformance", format!("{}:{name}", self.id))
    }

    pub fn next_id(&mut self, record: &RecordId) -> FlushId {
        let shard = self.sink.shard(record);
        let sequence = self.sequences.entry(shard).or_default();
        *sequence += 1;
        FlushId { writer: self.id ^ u64::from(shard), sequence: *sequence }
    }

    pub fn seal_all(&mut self, updates: impl IntoIterator<Item = Update>) -> Flush {
        let (mut record, mut merged) = (self.record(""), Patch::default());
        for (asker, update) in (0u128..).zip(updates) {
            record = update.record().clone();
            let mut patch = update.into_patch(Timestamp::now()).unwrap();
            // A sink prepares an update's changes before they are moved into its question.
            let mut question = patch.take_questions().pop();
            let changes = question.as_mut().map_or(&mut patch, |question| &mut question.change);
            self.sink.prepare(&mut record, changes).unwrap();
            if let Some(question) = question {
                patch.push_question(Question { asker: asker.to_be_bytes(), ..question });
            }
            merged.accepts(&patch, wall_clock()).unwrap();
            merged.merge(patch, wall_clock());
        }
        Flush::new(self.next_id(&record), record, merged)
    }

    pub fn seal(&mut self, update: Update) -> Flush {
        self.seal_all([update])
    }

    /// Sends a batch, and again what is answered busy.
    pub async fn send_all(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let mut outcomes = self.sink.write(flushes).await;
        assert_eq!(outcomes.len(), flushes.len(), "one answer for each flush");
        for (flush, outcome) in flushes.iter().zip(&mut outcomes) {
            for _ in 0..100 {
                if *outcome == Outcome::Busy {
                    *outcome = self.sink.write(std::slice::from_ref(flush)).await.remove(0);
                }
            }
        }
        outcomes
    }

    pub async fn send(&self, flush: &Flush) -> Outcome {
        self.send_all(std::slice::from_ref(flush)).await.remove(0)
    }

    pub async fn apply(&mut self, update: Update) -> Flush {
        let flush = self.seal(update);
        assert_eq!(self.send(&flush).await, Outcome::Applied, "{flush:?}");
        flush
    }

    pub async fn snapshot(&self, record: &RecordId) -> Snapshot {
        let mut record = record.clone();
        self.sink.prepare(&mut record, &mut Patch::default()).unwrap();
        let writer = self.id ^ u64::from(self.sink.shard(&record));
        let mut snapshot = self.sink.read(&record, &[writer]).await.unwrap();
        snapshot.record.expire(wall_clock());
        snapshot
    }

    pub async fn fields(&self, record: &RecordId) -> String {
        json::to_string(&self.snapshot(record).await.record)
    }
}

/// Stores differ in whether they tell a set from a sorted list, and a name from its digits. Equal
/// decimals may differ in trailing zeros.
fn comparable(value: &Value) -> Value {
    match value {
        Value::Set(members) => Value::List(members.iter().map(Value::from).collect()),
        Value::List(items) => Value::List(items.iter().map(comparable).collect()),
        Value::Map(map) => {
            Value::Map(map.iter().map(|(name, v)| (name.to_text().into(), comparable(v))).collect())
        }
        other => other.clone(),
    }
}
