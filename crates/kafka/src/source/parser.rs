//! Turns the records of one partition into batches of updates and dead letters.

use std::{sync::Arc, time::Duration};

use coalescer_ingest::{MOST_RULES, Rules, frames::Frames};
use coalescer_model::{Error, RecordId, Rejection, Result, UNREADABLE, Update};

use super::position::ReadOffset;
use crate::Reader;

/// Few enough that the gaps in a batch's numbers fit what the engine keeps of a producer.
const BATCH_UPDATES: usize = 4096 - MOST_RULES;
const BATCH_BYTES: usize = 1 << 20;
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

pub struct Parser {
    pub reader: Arc<Reader>,
    pub rules: Option<Rules>,
    pub name: String,
    pub position: ReadOffset,
}

impl Parser {
    /// It takes what has arrived, and waits a little for a first record.
    pub fn next_batch(&mut self) -> Result<Batch> {
        let (start, frames) = (self.position, Frames::default());
        let (mut updates, mut letters, mut bytes) = (Numbered::new(), Numbered::new(), 0);
        let mut last = None;
        while updates.len() + letters.len() < BATCH_UPDATES && bytes < BATCH_BYTES {
            let wait = if last.is_none() { POLL } else { Duration::ZERO };
            let Some(record) = self.reader.next(wait)? else { break };
            updates.reserve_exact(if last.is_none() { BATCH_UPDATES } else { 0 });
            let (offset, count) = (record.offset(), updates.len());
            let mut made = |rule, update| updates.push((start.number(offset, rule), update));
            let event = without_schema_id(record.bytes());
            let parsed = match event.clone() {
                Ok(event) => frames.parse(event, |text| match &mut self.rules {
                    None => Update::from_json(text).map(|update| made(0, update)),
                    Some(rules) => rules.apply_to_json(text, made),
                }),
                Err(why) => Some(Err(why)),
            };
            if let Some(Err(why)) = parsed {
                updates.truncate(count);
                let letter = letter(&self.name, offset, event.unwrap_or(record.bytes()), why);
                letters.push((start.number(offset, 0), letter));
            }
            bytes += record.bytes().len() + 1;
            last = Some(record);
        }
        if self.reader.may_have_left(start.topic) {
            let name = &self.name;
            return Err(Error::unavailable(format_args!("{name} may have been made anew")));
        }
        self.position.topic = self.reader.topic_id().or(start.topic);
        match last {
            Some(record) => {
                self.position.next = record.offset() + 1;
                self.position.last = Some((record.offset(), record.hash()));
            }
            None => self.position.next = self.reader.position().unwrap_or(0).max(start.next),
        }
        Ok(Batch { start, end: self.position, updates, letters })
    }
}
