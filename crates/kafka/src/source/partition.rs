//! Reads one partition of the source, a batch at a time.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use coalescer_ingest::MOST_RULES;
use coalescer_model::{Error, ErrorKind, Result, Text, Update, json};
use coalescer_support::clock::wall_clock;

use super::{
    PAUSE, REPLACED, Source,
    claim::Claim,
    feed::Feed,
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
        self.source.ends.lock().remove(&self.number);
    }
}

struct Reading<'a, 'b> {
    source: &'a Source,
    number: u32,
    /// As `TOPIC/PARTITION`.
    name: String,
    producer: Text,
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
    let producer = format!("kafka:{name}").into();
    let measured = (Instant::now(), None);
    let mut reading =
        Reading { source, number, name, producer, release, progress, measured, noted: None };
    let mut position = reading.find_start().await?;
    let (feed, name) = (source.feed()?, reading.name.clone());
    let account = &source.backend.host().memory.account;
    let subscribe = |from| feed.subscribe(number, Parser::new(name.clone(), from, account));
    let (mut batches, mut released) = (subscribe(position), release.clone());
    loop {
        let batch = tokio::select! {
            batch = batches.next() => Some(batch?),
            () = tokio::time::sleep(REPORT.saturating_sub(reading.measured.0.elapsed())) => None,
            () = released.comes() => None,
        };
        if let Some(batch) = batch {
            let end = batch.end;
            match reading.send(batch).await? {
                None => position = end,
                // It waits with one update in its hands, and then reads the rest again.
                Some((first, is_letter)) => {
                    drop(batches);
                    reading.insist(first, (position, is_letter), Some(&feed)).await?;
                    batches = subscribe(position);
                }
            }
        }
        if release.is_due() {
            return reading.note(position).await;
        }
        if reading.is_time_to_measure() {
            // Only a second of reading shows that an earlier trouble is over.
            match reading.measure(position, &feed).and(reading.note(position).await) {
                Err(error) if needs_person(&error) => return Err(error),
                outcome => reading.progress.set_trouble(outcome.err()),
            }
        }
    }
}

fn another_journal(name: &str, how_far: &str) -> Error {
    let message = format_args!(
        "another journal has read {name} into this store, {how_far}, so this one would count \
         events again; if that one is gone, give --adopt-source"
    );
    Error::new(ErrorKind::Locked, message)
}

impl Reading<'_, '_> {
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
    fn measure(&mut self, position: ReadOffset, feed: &Feed) -> Result<()> {
        let end = self.source.ends.lock().get(&self.number).cloned().unwrap_or(Ok(0));
        let (_, before) =
            std::mem::replace(&mut self.measured, (Instant::now(), Some(position.next)));
        let had_lag = self.progress.lag > 0;
        self.progress.set_lag(end?.saturating_sub(position.next));
        if had_lag
            && self.progress.lag > 0
            && before == Some(position.next)
            && feed.is_idle.load(Relaxed)
        {
            let (name, next) = (&self.name, position.next);
            return Err(self
                .source
                .topic
                .failed(format_args!("{name} gives nothing from offset {next}")));
        }
        Ok(())
    }

    async fn find_start(&mut self) -> Result<ReadOffset> {
        let (source, name) = (self.source, self.name.clone());
        let may_adopt = source.backend.host().config.kafka.adopt_source;
        let (offset, text) =
            source.group.notes(self.number..self.number + 1).await?.pop().unwrap_or_default();
        let journal = text.trim_end_matches(REPLACED);
        let kept = source.backend.position(&self.producer).await?;
        let kept = kept.map(|(_, text)| ReadOffset::parse(&text)).transpose()?;
        // The id is taken first, so that all that is judged below is of this topic or a later one.
        let look = |reader: &Reader| {
            reader.describe().and_then(|_| Ok((reader.topic_id(), reader.span()?)))
        };
        let (topic, (oldest, end)) = source.readers.with(self.number, look).await?;
        let mut position = kept.unwrap_or_default();
        source.ends.lock().insert(self.number, Ok(end));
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
            let letter = (position.number(oldest - 1, MOST_RULES - 1), letter);
            self.insist(letter, (position, true), None).await?;
            (position.next, position.last) = (oldest, None);
        }
        self.note(position).await?;
        if !journal.is_empty() {
            // The group has vouched for this journal, so a store that is down need not hold it up.
            tokio::spawn(async move { claim.make(&host, true).await });
        }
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
        let (name, number) = (self.name.clone(), self.number);
        self.source
            .readers
            .with(number, move |reader| {
                let started = Instant::now();
                reader.start(offset)?;
                while started.elapsed() < FETCH {
                    match reader.next(POLL)?.filter(|it| it.partition() == number) {
                        Some(it) if it.offset() == offset => return Ok(it.hash() != hash),
                        None if reader.positions().get(&number) <= Some(&offset) => {}
                        _ => return Ok(has_other_id),
                    }
                }
                Err(Error::unavailable(format_args!("{name} gives nothing from offset {offset}")))
            })
            .await
    }

    /// Gives the first update that has found no room, and whether that is a dead letter.
    async fn send(&mut self, batch: Batch) -> Result<Option<((u64, Update), bool)>> {
        let Batch { start, end, updates, mut letters, room: _room } = batch;
        if let Some((first, _)) = self.offer(updates, start, Some(&mut letters)).await {
            return Ok(Some((first, false)));
        }
        letters.sort_by_key(|(number, _)| *number);
        if let Some((first, _)) = self.offer(letters, start, None).await {
            return Ok(Some((first, true)));
        }
        // Updates are journaled with their batch's start, and the first start names no record.
        if start.last.is_none() && end.last.is_some() {
            note(&self.source.backend, end.origin(&self.producer, Vec::new())).await?;
        }
        Ok(None)
    }

    /// Goes on until the update is accepted or invalid.
    async fn insist(
        &mut self,
        mut update: (u64, Update),
        (position, is_letter): (ReadOffset, bool),
        feed: Option<&Feed>,
    ) -> Result<()> {
        let mut invalid = Vec::new();
        while let Some((again, cause)) =
            self.offer(vec![update], position, (!is_letter).then_some(&mut invalid)).await
        {
            if self.release.is_due() {
                return Err(cause);
            }
            tracing::debug!(partition = self.number, %cause, "the source waits");
            if let Some(feed) = feed.filter(|_| self.is_time_to_measure()) {
                // The cause says more than a failed measure would. A cap has its own verdict.
                let _ = self.measure(position, feed);
                self.progress.set_trouble((!cause.is_full()).then(|| cause.clone()));
            }
            tokio::time::sleep(PAUSE).await;
            update = again;
        }
        Ok(())
    }

    /// One try. It gives the first update that must go again, and adds the invalid ones to `letters`.
    /// Without those, the updates are dead letters themselves.
    async fn offer(
        &self,
        all: Numbered,
        position: ReadOffset,
        mut letters: Option<&mut Numbered>,
    ) -> Option<((u64, Update), Error)> {
        all.first()?;
        let origin = position.origin(&self.producer, all.iter().map(|it| it.0).collect());
        let updates = all.iter().map(|(_, update)| Ok(update.clone()));
        let results = self.source.check(updates, origin, letters.is_none()).run().await;
        for ((number, update), result) in all.into_iter().zip(results) {
            match (result, &mut letters) {
                (Err(why), Some(letters)) if why.kind() == ErrorKind::Invalid => {
                    let offset = position.next
                        + (number - position.number(position.next, 0)) / MOST_RULES as u64;
                    let event = json::update_to_string(update, wall_clock());
                    letters.push((number, letter(&self.name, offset, event.as_bytes(), why)));
                }
                (Err(why), _) if why.kind() != ErrorKind::Rejected => {
                    return Some(((number, update), why));
                }
                _ => {}
            }
        }
        None
    }
}
