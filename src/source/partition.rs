//! Reads one partition of the source, a batch at a time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use metrics::Gauge;

use super::{PAUSE, Source, note, position::Position};
use crate::{
    Error, ErrorKind, RecordId, Result, Text, Update,
    clock::wall_clock,
    ingest::{MOST_RULES, Rules, frames::Frames},
    kafka::{Reader, Release},
    model::{Rejection, UNREADABLE, json},
    sink::support::blocking,
};

/// Few enough that the gaps in a batch's numbers fit what the engine keeps of a producer.
const BATCH_UPDATES: usize = 4096 - MOST_RULES;
const BATCH_BYTES: usize = 1 << 20;
/// How much of an unreadable event its dead letter holds.
const KEPT_BYTES: usize = 16 << 10;
const POLL: Duration = Duration::from_millis(100);
/// How often the lag is measured, and the group is told of the position.
const REPORT: Duration = Duration::from_secs(1);

/// One partition's part of the gauge.
pub struct Lag(Gauge, u64);

impl Lag {
    pub fn new(gauge: Gauge) -> Self {
        Self(gauge, 0)
    }

    fn set(&mut self, offsets: u64) {
        self.0.increment(offsets as f64 - std::mem::replace(&mut self.1, offsets) as f64);
    }
}

impl Drop for Lag {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Each with its number. A dead letter is an update with a mistake.
type Numbered = Vec<(u64, Update)>;

struct Batch {
    start: Position,
    end: Position,
    updates: Numbered,
    letters: Numbered,
}

struct Reading<'a> {
    source: &'a Source,
    number: u32,
    /// As `TOPIC/PARTITION`.
    name: String,
    producer: Text,
    reader: Arc<Reader>,
    release: &'a Release,
    lag: &'a mut Lag,
    measured: Instant,
}

/// `Locked` says that another journal reads the topic.
pub async fn read(source: &Source, number: u32, release: &Release, lag: &mut Lag) -> Result<()> {
    let name = format!("{}/{number}", source.topic.name);
    let reader = Arc::new(Reader::new(&source.topic, number)?);
    let producer = format!("kafka:{name}").into();
    let mut reading =
        Reading { source, number, name, producer, reader, release, lag, measured: Instant::now() };
    let (mut position, mut noted) = (reading.find_start().await?, None);

    // The next batch is parsed while this one is journaled.
    let (sender, mut batches) = tokio::sync::mpsc::channel(1);
    let (rules, reader) =
        (Rules::new(&source.backend.host().config.rules)?, reading.reader.clone());
    let mut parser = Parser { reader, rules, name: reading.name.clone(), position };
    let parse = move || while sender.blocking_send(parser.next_batch()).is_ok() {};
    std::thread::Builder::new()
        .name("coalescer-source".into())
        .spawn(parse)
        .map_err(Error::unavailable)?;

    while let Some(batch) = batches.recv().await {
        let Batch { start, end, updates, mut letters } = batch?;
        letters.extend(reading.send(updates, start, false).await?);
        letters.sort_by_key(|(number, _)| *number);
        reading.send(letters, start, true).await?;
        position = end;
        let is_last = release.is_due();
        if (is_last || reading.measure(position).await) && noted != Some(position) {
            reading
                .note(position)
                .await
                .or_else(|error| if is_last { Err(error) } else { Ok(()) })?;
            noted = Some(position);
        }
        if is_last {
            break;
        }
    }
    Ok(())
}

impl Reading<'_> {
    async fn span(&self) -> Result<(u64, u64)> {
        let reader = self.reader.clone();
        blocking(move || reader.span()).await
    }

    /// The journal comes first, so the group's offset is never past it.
    async fn note(&self, position: Position) -> Result<()> {
        note(&self.source.backend, position.origin(&self.producer, Vec::new())).await?;
        self.source.group.note(self.number, position.next, self.source.identity().await?).await
    }

    /// Says whether it was time to.
    async fn measure(&mut self, position: Position) -> bool {
        let is_time = self.measured.elapsed() >= REPORT;
        if is_time {
            if let Ok((_, end)) = self.span().await {
                self.lag.set(end.saturating_sub(position.next));
            }
            self.measured = Instant::now();
        }
        is_time
    }

    async fn find_start(&mut self) -> Result<Position> {
        let (source, name) = (self.source, &self.name);
        let may_adopt = source.backend.host().config.kafka.adopt_source;
        let (offset, journal) =
            source.group.notes(self.number..self.number + 1).await?.pop().unwrap_or_default();
        let kept = source.backend.position(&self.producer).await?;
        let kept = kept.map(|(_, text)| Position::parse(&text)).transpose()?;
        let (mut position, (oldest, end)) = (kept.unwrap_or_default(), self.span().await?);
        self.lag.set(end.saturating_sub(position.next.max(oldest)));

        let is_foreign = !journal.is_empty() && journal != **source.identity().await?;
        let adopted = xxhash_rust::xxh3::xxh3_64_with_seed(journal.as_bytes(), offset);
        if (is_foreign || offset > position.next) && position.adopted != adopted {
            if !may_adopt {
                return Err(Error::new(
                    ErrorKind::Locked,
                    format_args!(
                        "another journal has read {name} into this store, up to offset {offset}, so \
                         this one would count events again; if that one is gone, give --adopt-source"
                    ),
                ));
            }
            position = position.anew(offset);
            position.adopted = adopted;
        } else if self.is_another_topic(position, (oldest, end)).await? {
            if !may_adopt {
                self.lag.set(end - oldest);
                return Err(Error::config(format_args!(
                    "{name} does not hold what was read of it, so the topic was made anew or has \
                     lost records; to read it from its start, give --adopt-source"
                )));
            }
            position = position.anew(oldest);
        } else if kept.is_none() {
            position.next = oldest;
        }
        if position.next < oldest {
            let why = format!(
                "offsets {} to {} were deleted before they were read",
                position.next,
                oldest - 1
            );
            let letter = letter(name, oldest - 1, &[], why);
            self.send(vec![(position.number(oldest - 1, MOST_RULES - 1), letter)], position, true)
                .await?;
            (position.next, position.last) = (oldest, None);
        }
        self.note(position).await?;
        self.reader.start(Some(position.next))?;
        Ok(position)
    }

    async fn is_another_topic(
        &self,
        position: Position,
        (oldest, end): (u64, u64),
    ) -> Result<bool> {
        let Some((offset, hash)) =
            position.last.filter(|last| last.0 >= oldest && position.next <= end)
        else {
            return Ok(position.next > end);
        };
        let reader = self.reader.clone();
        reader.start(Some(offset))?;
        // Compaction may have taken the record, and then nothing tells.
        let differs = move || {
            let found = (0..50).find_map(|_| reader.next(POLL).transpose()).transpose()?;
            Ok(found.is_some_and(|it| it.offset() == offset && it.hash() != hash))
        };
        blocking(differs).await
    }

    /// Goes on until each is accepted or invalid, and gives the invalid ones as dead letters.
    async fn send(
        &mut self,
        mut waiting: Numbered,
        position: Position,
        are_letters: bool,
    ) -> Result<Numbered> {
        let mut letters = Vec::new();
        while !waiting.is_empty() {
            let origin = position.origin(&self.producer, waiting.iter().map(|it| it.0).collect());
            let updates = waiting.iter().map(|(_, update)| Ok(update.clone()));
            let results = self.source.check(updates, origin, are_letters).run().await;
            if results.iter().all(Result::is_ok) {
                break;
            }
            let mut cause = None;
            for ((number, update), result) in std::mem::take(&mut waiting).into_iter().zip(results)
            {
                match result.as_ref().map_err(Error::kind) {
                    Ok(_) | Err(ErrorKind::Rejected) => {}
                    Err(ErrorKind::Invalid) if !are_letters => {
                        let offset = position.next
                            + (number - position.number(position.next, 0)) / MOST_RULES as u64;
                        let (event, why) =
                            (json::update_to_string(update, wall_clock()), result.err());
                        letters.extend(why.map(|why| {
                            (number, letter(&self.name, offset, event.as_bytes(), why))
                        }));
                    }
                    Err(_) => {
                        waiting.push((number, update));
                        cause = result.err();
                    }
                }
            }
            match cause {
                Some(cause) if self.release.is_due() => return Err(cause),
                Some(cause) => {
                    tracing::debug!(partition = self.number, %cause, "the source waits");
                    self.measure(position).await;
                    tokio::time::sleep(if cause.is_full() { Duration::ZERO } else { PAUSE }).await;
                }
                None => {}
            }
        }
        Ok(letters)
    }
}

fn letter(name: &str, offset: u64, event: &[u8], why: impl std::fmt::Display) -> Update {
    let event = String::from_utf8_lossy(&event[..event.len().min(KEPT_BYTES)]);
    let update =
        Update::new(RecordId::new(UNREADABLE, (name, offset as i64))).set("event", &*event);
    let reason = Rejection::new(format_args!("{name} at offset {offset}: {why}"));
    Update { mistake: Some(reason), ..update }
}

struct Parser {
    reader: Arc<Reader>,
    rules: Option<Rules>,
    name: String,
    position: Position,
}

impl Parser {
    /// It takes what has arrived, and waits a little for a first record.
    fn next_batch(&mut self) -> Result<Batch> {
        let (start, frames) = (self.position, Frames::default());
        let (mut updates, mut letters, mut bytes) = (Numbered::new(), Numbered::new(), 0);
        let mut last = None;
        while updates.len() + letters.len() < BATCH_UPDATES && bytes < BATCH_BYTES {
            let wait = if last.is_none() { POLL } else { Duration::ZERO };
            let Some(record) = self.reader.next(wait)? else { break };
            updates.reserve_exact(if last.is_none() { BATCH_UPDATES } else { 0 });
            let (offset, count) = (record.offset(), updates.len());
            let mut made = |rule, update| updates.push((start.number(offset, rule), update));
            let parsed = frames.parse(record.bytes(), |text| match &mut self.rules {
                None => Update::from_json(text).map(|update| made(0, update)),
                Some(rules) => rules.apply_to_json(text, made),
            });
            if let Some(Err(why)) = parsed {
                updates.truncate(count);
                letters.push((
                    start.number(offset, 0),
                    letter(&self.name, offset, record.bytes(), why),
                ));
            }
            bytes += record.bytes().len() + 1;
            last = Some(record);
        }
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
