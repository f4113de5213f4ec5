//! Turns the records of one partition into batches of updates and dead letters.

use std::{sync::Arc, time::Duration};

use coalescer_engine::{Account, Holder, Reserved};
use coalescer_ingest::{MOST_RULES, Rules, frames::Frames};
use coalescer_model::{Error, RecordId, Rejection, Result, UNREADABLE, Update};

use super::position::ReadOffset;
use crate::{Reader, reader::Record};

/// Few enough that the gaps in a batch's numbers fit what the engine keeps of a producer.
pub const BATCH_UPDATES: usize = 4096 - MOST_RULES;
/// What an update takes on its way to the journal, besides three copies of its content.
const UPDATE_BYTES: usize = 640;
/// How much of an unreadable event its dead letter holds.
const KEPT_BYTES: usize = 16 << 10;
pub const POLL: Duration = Duration::from_millis(100);

/// Each with its number. A dead letter is an update with a mistake.
pub type Numbered = Vec<(u64, Update)>;

pub struct Batch {
    pub start: ReadOffset,
    pub end: ReadOffset,
    pub updates: Numbered,
    pub letters: Numbered,
    pub room: Reserved,
}

pub fn letter(name: &str, offset: u64, event: &[u8], why: impl std::fmt::Display) -> Update {
    let event = String::from_utf8_lossy(&event[..event.len().min(KEPT_BYTES)]);
    let update =
        Update::new(RecordId::new(UNREADABLE, (name, offset as i64))).set("event", &*event);
    let reason = Rejection::new(format_args!("{name} at offset {offset}: {why}"));
    update.mistaken(reason)
}

/// A Schema Registry's serializer puts the schema's id in front: a 0 and four bytes, or a 1 and
/// sixteen. No JSON starts with either.
fn without_schema_id(record: &[u8]) -> Result<&[u8]> {
    let rest = match record {
        [0, rest @ ..] => rest.get(4..),
        [1, rest @ ..] => rest.get(16..),
        _ => return Ok(record),
    };
    let not_json =
        || Error::invalid("it is binary, such as Avro or Protobuf, and only JSON is read");
    rest.filter(|it| it.trim_ascii_start().starts_with(b"{")).ok_or_else(not_json)
}

/// Makes one partition's batches.
pub struct Parser {
    name: String,
    batch: Batch,
    frames: Frames,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.updates.len() + self.letters.len()
    }

    /// Takes the one that follows it, if both fit into one.
    pub fn join(&mut self, mut next: Self) -> Result<(), Box<Self>> {
        if self.len() + next.len() > BATCH_UPDATES {
            return Err(next.into());
        }
        self.updates.append(&mut next.updates);
        self.letters.append(&mut next.letters);
        self.room.resize(self.room.bytes() + next.room.bytes());
        self.end = next.end;
        Ok(())
    }

    fn at(position: ReadOffset, account: &Arc<Account>) -> Self {
        let ((updates, letters), room) = (Default::default(), account.open(Holder::Source));
        Self { start: position, end: position, updates, letters, room }
    }
}

impl Parser {
    pub fn new(name: String, position: ReadOffset, account: &Arc<Account>) -> Self {
        Self { name, batch: Batch::at(position, account), frames: Frames::default() }
    }

    pub fn position(&self) -> ReadOffset {
        self.batch.end
    }

    /// Adds a record to the batch, and gives how many updates that makes and their weight.
    pub fn add(&mut self, record: &Record<'_>, rules: &mut Option<Rules>) -> (usize, u64) {
        let (count, Batch { start, end, updates, letters, .. }) =
            (self.batch.len(), &mut self.batch);
        let (offset, first) = (record.offset(), updates.len());
        let mut made = |rule, update| updates.push((start.number(offset, rule), update));
        let event = without_schema_id(record.bytes());
        let parsed = match event.clone() {
            Ok(event) => self.frames.parse(event, |text| match rules {
                None => Update::from_json(text).map(|update| made(0, update)),
                Some(rules) => rules.apply_to_json(text, made),
            }),
            Err(why) => Some(Err(why)),
        };
        let mut new = &updates[first..];
        if let Some(Err(why)) = parsed {
            updates.truncate(first);
            let letter = letter(&self.name, offset, event.unwrap_or(record.bytes()), why);
            letters.push((start.number(offset, 0), letter));
            new = &letters[letters.len() - 1..];
        }
        let weigh =
            |(_, it): &(_, Update)| UPDATE_BYTES + 3 * (it.record.weight() + it.patch.weight());
        let weight = new.iter().map(weigh).sum::<usize>() as u64;
        (end.next, end.last) = (offset + 1, Some((offset, record.hash())));
        (self.batch.len() - count, weight)
    }

    /// Past offsets that hold no record, such as the ends of transactions.
    pub fn skip_to(&mut self, offset: u64) {
        self.batch.end.next = self.batch.end.next.max(offset);
    }

    /// The batch, which holds so many bytes of the account, unless it has come no further.
    pub fn finish(&mut self, reader: &Reader, weight: u64) -> Result<Option<Batch>> {
        let Batch { start, end, room, .. } = &mut self.batch;
        if reader.may_have_left(start.topic) {
            let name = &self.name;
            return Err(Error::unavailable(format_args!("{name} may have been made anew")));
        }
        end.topic = reader.topic_id().or(start.topic);
        room.resize(weight);
        let next = (end != start).then(|| Batch::at(*end, room.account()));
        Ok(next.map(|next| std::mem::replace(&mut self.batch, next)))
    }
}
