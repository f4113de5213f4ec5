//! `coalescer load`: sends a file, reports its bad lines, and goes on.

use std::{error::Error as _, time::Duration};

use coalescer::{
    Builder, Config, Error, ErrorKind, Receipt, Result, Stats, Update,
    ingest::{Batch, Input, Position},
    target::Target,
};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::{
    Success, args,
    output::{note, print},
    target,
};

/// Nobody waits for one line of a file, and with many records a short window merges little.
pub const FILE_WINDOW: Duration = Duration::from_secs(1);
/// The updates that a dry run prints.
const SHOWN: usize = 10;
/// How long a stopped load may go on storing what it has accepted.
const GRACE: Duration = Duration::from_secs(3);
/// How long one try waits for room, so that the counts stay true if the load gives up.
const TRY: Duration = Duration::from_millis(200);

#[derive(Default, Serialize)]
struct Counts {
    accepted: u64,
    duplicates: u64,
    refused: u64,
    store_writes: u64,
    dead_letters: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    granted: Option<u64>,
}

impl Counts {
    fn add(&mut self, receipt: &Receipt) {
        *(if receipt.duplicate { &mut self.duplicates } else { &mut self.accepted }) += 1;
        if let Some(is_granted) = receipt.granted() {
            *self.granted.get_or_insert(0) += u64::from(is_granted);
        }
    }
}

struct Load {
    target: Target,
    name: String,
    timeout: Duration,
    bar: ProgressBar,
    counts: Counts,
    has_rejections: bool,
    /// The lines before this one are all acknowledged or reported.
    next_line: u64,
}

pub async fn run(config: Config, flags: args::Load) -> Result<Success> {
    let (mut input, timeout) = (flags.source.open(&config)?, config.timeout);
    if flags.dry_run && flags.resume.is_none() {
        return dry_run(input);
    }
    if flags.rotated && input.len.is_none() {
        return Err(Error::new(
            ErrorKind::Config,
            "--rotated needs a file, which can be read twice",
        ));
    }
    let target = Target::open(Builder::from(config.clone())).await?;
    if let Some(name) = &flags.resume {
        let resume = target.resume(name).await?;
        let is_new = flags.rotated && !flags.source.open(&config)?.continues(&resume)?;
        input.resume(if is_new { resume.rotated() } else { resume })?;
    }
    if flags.dry_run {
        return dry_run(input);
    }
    let (target, stopped) = (target.with_max_wait(TRY.min(timeout / 4)), target::stop_signal());
    let (name, bar) = (input.name.clone(), progress_bar(input.len));
    let mut load = Load {
        target,
        name,
        timeout,
        bar,
        counts: Counts::default(),
        has_rejections: false,
        next_line: 1,
    };
    let outcome = tokio::select! {
        outcome = load.send_and_store(input) => Some(outcome),
        () = stopped => None,
    };
    load.bar.finish_and_clear();
    let (is_stopped, mut stored) = (outcome.is_none(), String::new());
    let outcome = outcome.unwrap_or_else(|| {
        Err(load.incomplete(Error::new(ErrorKind::Closed, "stopped by a signal")))
    });
    let mut counts = load.counts;
    // A service stores in its own time, along with other callers' updates.
    if let Target::Embedded(coalescer) = &load.target {
        if is_stopped && let Err(error) = coalescer.shutdown(GRACE).await {
            note(format_args!("coalescer: {error}"));
        }
        target::report_letters(&load.target, 0).await?;
        let Stats { store_writes, dead_letters_made, .. } = coalescer.stats();
        (counts.store_writes, counts.dead_letters) = (store_writes, dead_letters_made);
        stored = format!(", {store_writes} store writes, {dead_letters_made} dead letters");
    }
    if flags.json {
        print(serde_json::to_string(&counts).unwrap_or_default())?;
    } else {
        let Counts { accepted, duplicates, refused, granted, .. } = counts;
        let granted = granted.map_or(String::new(), |count| format!(", {count} granted"));
        print(format_args!(
            "{accepted} accepted, {duplicates} duplicates, {refused} refused{stored}{granted}"
        ))?;
    }
    outcome.map(|()| counts.dead_letters + counts.refused == 0 && !load.has_rejections)
}

fn dry_run(input: Input) -> Result<Success> {
    let (name, mut updates, mut refused) = (input.name.clone(), 0, 0);
    for batch in input {
        let batch = batch?;
        for line in batch.lines().take(SHOWN.saturating_sub(updates)) {
            print(line)?;
        }
        batch
            .mistakes
            .iter()
            .for_each(|(line, error)| note(format_args!("{name}:{line}: {error}")));
        (updates, refused) = (updates + batch.updates.len(), refused + batch.mistakes.len());
    }
    note(format_args!("{updates} updates, {refused} refused, and nothing was sent"));
    Ok(refused == 0)
}

/// It draws only on a terminal.
fn progress_bar(len: Option<u64>) -> ProgressBar {
    let (bar, template) = match len {
        Some(len) => (ProgressBar::new(len), "{wide_bar} {bytes}/{total_bytes} {msg}"),
        None => (ProgressBar::new_spinner(), "{spinner} {bytes} {msg}"),
    };
    bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    )
}

impl Load {
    async fn send_and_store(&mut self, mut input: Input) -> Result<()> {
        // Parsing goes on in its own thread while the last batch is synced.
        let (sender, mut batches) = tokio::sync::mpsc::channel(2);
        std::thread::spawn(move || {
            input.try_for_each(|lines| {
                let has_failed = lines.is_err();
                sender.blocking_send(lines).ok().filter(|()| !has_failed)
            })
        });
        let (mut unread, mut reached) = (Ok(()), None);
        while let Some(batch) = batches.recv().await {
            match batch {
                Ok(mut batch) => {
                    let (offset, position) = (batch.offset, batch.position_after.take());
                    self.send(batch).await.map_err(|error| self.incomplete(error))?;
                    reached = position;
                    self.bar.set_position(offset);
                    self.bar.set_message(format!("{} accepted", self.counts.accepted));
                }
                Err(error) if error.kind() == ErrorKind::Config && self.next_line > 1 => {
                    unread = Err(self.incomplete(error))
                }
                Err(error) => unread = Err(error),
            }
        }
        if let Some(position) = reached {
            self.target.note(&position).await?;
        }
        self.next_line = u64::MAX;
        if let Target::Service(_) = self.target {
            return unread;
        }
        let show = |stats: &Stats| {
            self.bar.set_message(format!("storing {} records", stats.pending_records))
        };
        self.target.drain(self.timeout, show).await.and(unread)
    }

    fn incomplete(&self, error: Error) -> Error {
        if self.next_line == u64::MAX {
            return error;
        }
        Error::new(
            error.kind(),
            format_args!(
                "{error}; {} is loaded for certain only before line {}",
                self.name, self.next_line
            ),
        )
    }

    async fn send(&mut self, batch: Batch) -> Result<()> {
        let Batch { updates: mut waiting, mistakes: mut reports, position, unfinished, .. } = batch;
        let last = waiting.last().map(|it| it.0).max(reports.last().map(|it| it.0));
        let end = last.map_or(self.next_line, |line| line + 1);
        let (target, timeout) = (self.target.clone(), self.timeout);
        let outcome = target
            .patiently(timeout, self.offer(&mut waiting, &mut reports, position), |_| ())
            .await
            .flatten();
        self.next_line = waiting.first().map_or(end, |(line, _)| *line);
        reports.sort_by_key(|(line, _)| *line);
        for (line, error) in reports {
            self.counts.refused += u64::from(error.kind() != ErrorKind::Rejected);
            self.bar.suspend(|| note(format_args!("{}:{line}: {error}", self.name)));
        }
        if let Some((line, why)) = unfinished {
            self.bar.suspend(|| {
                note(format_args!(
                    "{}:{line}: {why}, so the rest is left for the next run",
                    self.name
                ))
            });
        }
        outcome
    }

    /// Goes on until no update is waiting, or one fails in a way that the next would too.
    async fn offer(
        &mut self,
        waiting: &mut Vec<(u64, Update)>,
        reports: &mut Vec<(u64, Error)>,
        mut position: Option<Position>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        while !waiting.is_empty() && outcome.is_ok() {
            let updates = waiting.iter().map(|(_, update)| update.clone());
            let results = self.target.write_from(position.as_ref(), updates).await;
            // With a sound journal, the cap on dead letters can make single records unavailable.
            // A named input's position would pass such a line for good.
            let is_sound = position.is_none()
                && matches!(&self.target, Target::Embedded(it) if it.stats().journal_error.is_none());
            let mut stays = Vec::with_capacity(results.len());
            for (&(line, _), result) in waiting.iter().zip(results) {
                let error = result.map(|receipt| self.counts.add(&receipt)).err();
                stays.push(error.is_some_and(|error| {
                    match error.kind() {
                        ErrorKind::RecordFull | ErrorKind::BufferFull => return true,
                        ErrorKind::Invalid => {}
                        // One with a source is the store's outage, which later lines would meet too.
                        ErrorKind::Unavailable if is_sound && error.source().is_none() => {}
                        ErrorKind::Rejected => {
                            self.counts.accepted += 1;
                            self.has_rejections = true;
                        }
                        _ => {
                            outcome = Err(error);
                            return true;
                        }
                    }
                    reports.push((line, error));
                    false
                }));
            }
            position.iter_mut().for_each(|position| position.keep(&stays));
            let mut stays = stays.into_iter();
            waiting.retain(|_| stays.next() == Some(true));
        }
        outcome
    }
}
