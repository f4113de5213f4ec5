//! Reads one partition of the source, a batch at a time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_ingest::{MOST_RULES, Rules};
use coalescer_model::{Error, ErrorKind, Result, Text, json};
use coalescer_support::{blocking, clock::wall_clock};

use super::{
    PAUSE, REPLACED, Source,
    claim::Claim,
    note,
    parser::{Batch, Numbered, POLL, Parser, letter},
    position::ReadOffset,
    replaced,
};
use crate::{Reader, Release, needs_person};

/// How often the lag is measured, and the group is told of the position.
const REPORT: Duration = Duration::from_secs(1);
/// How long a record that is known to be there may take to arrive.
const FETCH: Duration = Duration::from_secs(5);

/// One partition's part of the lag and of the diagnosis.
pub struct Progress<'a> {
    source: &'a Source,
    number: u32,
    lag: u64,
}

impl<'a> Progress<'a> {
    pub fn new(source: &'a Source, number: u32) -> Self {
        Self { source, number, lag: 0 }
    }

    fn set_lag(&mut self, offsets: u64) {
        let before = std::mem::replace(&mut self.lag, offsets);
        self.source.lag.increment(offsets as f64 - before as f64);
    }

    pub fn set_trouble(&self, trouble: Option<Error>) {
        let mut troubles = self.source.troubles.lock();
        match trouble {
            Some(trouble) => troubles.insert(self.number, trouble),
            None => troubles.remove(&self.number),
        };
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        self.set_lag(0);
        self.set_trouble(None);
    }
}

struct Reading<'a, 'b> {
    source: &'a Source,
    number: u32,
    /// As `TOPIC/PARTITION`.
    name: String,
    producer: Text,
    reader: Arc<Reader>,
    release: &'a Release,
    progress: &'a mut Progress<'b>,
    /// When the lag was last measured, and the offset that was next then.
    measured: (Instant, Option<u64>),
    /// The last position that the group has taken.
    noted: Option<ReadOffset>,
}

/// `Locked` says that another journal reads the topic.
pub async fn read(
    source: &Source,
    number: u32,
    release: &Release,
    progress: &mut Progress<'_>,
) -> Result<()> {
    let name = format!("{}/{number}", source.topic.name);
    let reader = Arc::new(Reader::new(&source.topic, number)?);
    let producer = format!("kafka:{name}").into();
    let measured = (Instant::now(), None);
    let mut reading = Reading {
        source,
        number,
        name,
        producer,
        reader,
        release,
        progress,
        measured,
        noted: None,
    };
    let position = reading.find_start().await?;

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
        // Updates are journaled with their batch's start, and the first start names no record.
        if start.last.is_none() && end.last.is_some() {
            note(&source.backend, end.origin(&reading.producer, Vec::new())).await?;
        }
        if release.is_due() {
            return reading.note(end).await;
        }
        if reading.is_time_to_measure() {
            // Only a second of reading shows that an earlier trouble is over.
            match reading.measure(end).await.and(reading.note(end).await) {
                Err(error) if needs_person(&error) => return Err(error),
                outcome => reading.progress.set_trouble(outcome.err()),
            }
        }
    }
    Err(Error::unavailable("its parser has stopped"))
}

fn another_journal(name: &str, how_far: &str) -> Error {
    let message = format_args!(
        "another journal has read {name} into this store, {how_far}, so this one would count \
         events again; if that one is gone, give --adopt-source"
    );
    Error::new(ErrorKind::Locked, message)
}

impl Reading<'_, '_> {
    async fn span(&self) -> Result<(u64, u64)> {
        let reader = self.reader.clone();
        blocking(move || reader.span()).await
    }

    /// The journal comes first, so the group's offset is never past it.
    async fn note(&mut self, position: ReadOffset) -> Result<()> {
        if self.noted != Some(position) {
            let source = self.source;
            note(&source.backend, position.origin(&self.producer, Vec::new())).await?;
            source.group.note(self.number, position.next, source.identity().await?).await?;
            self.noted = Some(position);
        }
        Ok(())
    }

    fn is_time_to_measure(&self) -> bool {
        self.measured.0.elapsed() >= REPORT
    }

    /// librdkafka retries most failed fetches in silence, so it fails too if events do not come.
    async fn measure(&mut self, position: ReadOffset) -> Result<()> {
        let span = self.span().await;
        let (_, before) =
            std::mem::replace(&mut self.measured, (Instant::now(), Some(position.next)));
        let had_lag = self.progress.lag > 0;
        self.progress.set_lag(span?.1.saturating_sub(position.next));
        if had_lag && self.progress.lag > 0 && before == Some(position.next) {
            let (name, next) = (&self.name, position.next);
            return Err(Error::unavailable(format_args!(
                "{name} gives nothing from offset {next}"
            )));
        }
        Ok(())
    }

    async fn find_start(&mut self) -> Result<ReadOffset> {
        let (source, name, reader) = (self.source, self.name.clone(), self.reader.clone());
        let may_adopt = source.backend.host().config.kafka.adopt_source;
        blocking(move || reader.describe()).await?;
        let (offset, text) =
            source.group.notes(self.number..self.number + 1).await?.pop().unwrap_or_default();
        let journal = text.trim_end_matches(REPLACED);
        let kept = source.backend.position(&self.producer).await?;
        let kept = kept.map(|(_, text)| ReadOffset::parse(&text)).transpose()?;
        // Taken first, so that all that is judged below is of this topic or a later one.
        let topic = self.reader.topic_id();
        let (mut position, (oldest, end)) = (kept.unwrap_or_default(), self.span().await?);
        self.progress.set_lag(end.saturating_sub(position.next.max(oldest)));

        let (host, identity) = (source.backend.host().clone(), source.identity().await?);
        let claim = Claim::new(&source.topic, topic, identity);
        if journal.is_empty() && !claim.make(&host, may_adopt).await? {
            return Err(another_journal(&name, "and Kafka has forgotten how far"));
        }
        let is_foreign = !journal.is_empty() && *journal != **identity;
        let adopted = xxhash_rust::xxh3::xxh3_64_with_seed(journal.as_bytes(), offset);
        if (is_foreign || offset > position.next) && position.adopted != adopted {
            if !may_adopt {
                return Err(another_journal(&name, &format!("up to offset {offset}")));
            }
            position = position.anew(offset);
            position.adopted = adopted;
        } else if self.is_another_topic(position, topic, (oldest, end)).await? {
            if !may_adopt {
                self.progress.set_lag(end.saturating_sub(oldest));
                let waits = format!("{identity}{REPLACED}");
                if text != waits {
                    source.group.note(self.number, oldest.min(position.next), &waits).await?;
                }
                return Err(replaced(&source.topic, self.number));
            }
            // The group may still have an offset of the old topic, which is not to be adopted.
            position = position.anew(oldest);
            position.adopted = adopted;
        } else if kept.is_none() {
            position.next = oldest;
        }
        position.topic = topic;
        if position.next < oldest {
            let why = format!(
                "offsets {} to {} were deleted before they were read",
                position.next,
                oldest - 1
            );
            let letter = letter(&name, oldest - 1, &[], why);
            self.send(vec![(position.number(oldest - 1, MOST_RULES - 1), letter)], position, true)
                .await?;
            (position.next, position.last) = (oldest, None);
        }
        self.note(position).await?;
        if !journal.is_empty() {
            // The group has vouched for this journal, so a store that is down need not hold it up.
            tokio::spawn(async move { claim.make(&host, true).await });
        }
        self.reader.start(Some(position.next))?;
        Ok(position)
    }

    /// The last record that was read decides, so that a true copy of the topic can take its place.
    /// Without that record the topic's id does, even at offset 0: a batch may have been under way.
    async fn is_another_topic(
        &self,
        position: ReadOffset,
        topic: Option<u64>,
        (oldest, end): (u64, u64),
    ) -> Result<bool> {
        let has_other_id = position.topic.zip(topic).is_some_and(|(old, new)| old != new);
        let last = position.last.filter(|last| last.0 >= oldest && position.next <= end);
        let Some((offset, hash)) = last else {
            return Ok(position.next > end || has_other_id);
        };
        let (reader, name, started) = (self.reader.clone(), self.name.clone(), Instant::now());
        reader.start(Some(offset))?;
        blocking(move || {
            while started.elapsed() < FETCH {
                match reader.next(POLL)? {
                    Some(it) if it.offset() == offset => return Ok(it.hash() != hash),
                    None if reader.position() <= Some(offset) => {}
                    _ => return Ok(has_other_id),
                }
            }
            Err(Error::unavailable(format_args!("{name} gives nothing from offset {offset}")))
        })
        .await
    }

    /// Goes on until each is accepted or invalid, and gives the invalid ones as dead letters.
    async fn send(
        &mut self,
        mut waiting: Numbered,
        position: ReadOffset,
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
                    if self.is_time_to_measure() {
                        // The cause says more than a failed measure would. A cap has its own verdict.
                        let _ = self.measure(position).await;
                        self.progress.set_trouble((!cause.is_full()).then(|| cause.clone()));
                    }
                    tokio::time::sleep(if cause.is_full() { Duration::ZERO } else { PAUSE }).await;
                }
                None => {}
            }
        }
        Ok(letters)
    }
}
