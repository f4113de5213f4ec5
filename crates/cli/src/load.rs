//! `coalescer load`: sends files, reports their bad lines, and goes on.

use std::{collections::BTreeSet, error::Error as _, path::Path, time::Duration};

use coalescer_client::target::{Ahead, Target};
use coalescer_engine::{Builder, Receipt, Stats};
use coalescer_ingest::{Batch, Claim, Input, Parsed, Position};
use coalescer_model::{Config, Error, ErrorKind, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::{
    args,
    loads::{self, Bookmark, Start},
    named,
    output::{Success, note, print},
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
    /// Updates that changed nothing, because their row does not exist.
    #[serde(skip_serializing_if = "Option::is_none")]
    missing: Option<u64>,
}

impl Counts {
    fn add(&mut self, receipt: &Receipt) {
        *(if receipt.duplicate { &mut self.duplicates } else { &mut self.accepted }) += 1;
        if let Some(is_granted) = receipt.granted() {
            *self.granted.get_or_insert(0) += u64::from(is_granted);
        }
        if receipt.missing() {
            *self.missing.get_or_insert(0) += 1;
        }
    }
}

struct Load {
    target: Target,
    config: Config,
    flags: args::Load,
    bar: ProgressBar,
    counts: Counts,
    has_rejections: bool,
    /// The file that is being sent. Its lines before `next_line` are all acknowledged or reported.
    name: String,
    next_line: u64,
    /// Of the files that the same command would go on with.
    bookmarks: Vec<Bookmark>,
}

fn wrong_call(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// Finds what is wrong with the call, before anything is loaded.
fn check(config: &Config, flags: &args::Load) -> Result<()> {
    let (source, mut seen) = (&flags.source, BTreeSet::new());
    if flags.resume.is_some() && source.files.len() > 1 {
        return Err(wrong_call("--resume names one input, so give it one file"));
    }
    for file in &source.files {
        // A named pipe can be opened only once.
        let is_pipe = file.exists() && !file.is_file() && !file.is_dir();
        let is_file = !is_pipe && source.open(file, config)?.len.is_some();
        if flags.rotated && !is_file {
            return Err(wrong_call("--rotated needs a file, which can be read twice"));
        }
        if !seen.insert(file.canonicalize().unwrap_or(file.clone())) {
            return Err(wrong_call(format_args!("{} is given twice", file.display())));
        }
    }
    Ok(())
}

/// The input of `--resume`, at the place where it goes on.
async fn open_named(
    target: &Target,
    name: &str,
    config: &Config,
    flags: &args::Load,
) -> Result<Input> {
    let open = || flags.source.open(&flags.source.files[0], config);
    let (mut input, resume) = (open()?, named::resume(target, name).await?);
    let is_new = flags.restart || flags.rotated && open()?.continues(&resume)?.is_none();
    input.resume(if is_new { resume.rotated() } else { resume }).map(|()| input)
}

pub async fn run(config: Config, mut flags: args::Load) -> Result<Success> {
    check(&config, &flags)?;
    if flags.dry_run && flags.resume.is_none() {
        return dry_run(flags.source.files.iter().map(|file| flags.source.open(file, &config)));
    }
    let target = Target::open(Builder::from(config.clone())).await?;
    if flags.source.has_rules(&config) {
        // A service that does not answer is told of by the load itself.
        flags.source.has_typed_keys = target.has_typed_keys().await.unwrap_or_default();
    }
    if let Some(name) = flags.resume.as_ref().filter(|_| flags.dry_run) {
        return dry_run([open_named(&target, name, &config, &flags).await]);
    }
    let stopped = target::stop_signal();
    let mut load = Load {
        target: target.with_max_wait(TRY.min(config.timeout / 4)),
        config,
        flags,
        bar: ProgressBar::hidden(),
        counts: Counts::default(),
        has_rejections: false,
        name: String::new(),
        next_line: u64::MAX,
        bookmarks: Vec::new(),
    };
    let outcome = tokio::select! {
        outcome = load.send_and_store() => Some(outcome),
        () = stopped => None,
    };
    load.bar.finish_and_clear();
    let (is_stopped, mut stored) = (outcome.is_none(), String::new());
    let outcome = outcome.unwrap_or_else(|| {
        Err(load.incomplete(Error::new(ErrorKind::Closed, "stopped by a signal")))
    });
    let mut counts = std::mem::take(&mut load.counts);
    // A service stores in its own time, along with other callers' updates.
    if let Target::Embedded(coalescer) = &load.target {
        if is_stopped && let Err(error) = coalescer.shutdown(GRACE).await {
            note(format_args!("coalescer: {error}"));
        }
        target::report_letters(&load.target, 0).await?;
        let Stats { store_writes, dead_letters_made, missing_rows, .. } = coalescer.stats();
        counts.missing = (missing_rows > 0).then_some(missing_rows);
        (counts.store_writes, counts.dead_letters) = (store_writes, dead_letters_made);
        stored = format!(", {store_writes} store writes, {dead_letters_made} dead letters");
    }
    if load.flags.json {
        print(serde_json::to_string(&counts).unwrap_or_default())?;
    } else {
        let Counts { accepted, duplicates, refused, granted, missing, .. } = counts;
        let granted = granted.map_or(String::new(), |count| format!(", {count} granted"));
        let missing = missing.map_or(String::new(), |count| format!(", {count} for missing rows"));
        print(format_args!(
            "{accepted} accepted, {duplicates} duplicates, {refused} refused{stored}{granted}{missing}"
        ))?;
    }
    if let Err(error) = outcome {
        let advice = "; with this data directory or service, the same command goes on from there";
        let advice = if load.bookmarks.is_empty() { "" } else { advice };
        return Err(Error::new(error.kind(), format_args!("{error}{advice}")));
    }
    // This comes last: whoever kills the load before it has printed its counts will run it again.
    load.note_in_time(loads::end_loads(&load.target, &load.bookmarks)).await?;
    Ok(counts.dead_letters + counts.refused == 0 && !load.has_rejections)
}

fn check_ahead(target: &Target, name: &str, batch: &Batch) -> Option<Ahead> {
    let updates = batch.updates.iter().map(|(_, update)| update.to_update());
    target.check_ahead(batch.position.as_ref().map(|it| &it.0), name, updates)
}

fn dry_run(inputs: impl IntoIterator<Item = Result<Input>>) -> Result<Success> {
    let (mut updates, mut refused) = (0, 0);
    for input in inputs {
        let input = input?;
        let name = input.name.clone();
        for batch in input {
            let batch = batch?;
            for line in batch.lines().take(SHOWN.saturating_sub(updates)) {
                print(line)?;
            }
            for (line, error) in &batch.mistakes {
                note(format_args!("{name}:{line}: {error}"));
            }
            (updates, refused) = (updates + batch.updates.len(), refused + batch.mistakes.len());
        }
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
    /// It stops at a file that cannot be read to its end, and stores what came before.
    async fn send_and_store(&mut self) -> Result<()> {
        let mut unread = Ok(());
        for file in self.flags.source.files.clone() {
            (self.name, self.next_line) = (file.display().to_string(), 1);
            unread = match self.open(&file).await {
                Ok((input, start)) => self.send_file(input, start).await?,
                Err(error) if error.kind() == ErrorKind::Config => Err(error),
                Err(error) => return Err(self.incomplete(error)),
            };
            if unread.is_err() {
                break;
            }
        }
        self.next_line = u64::MAX;
        if let Target::Service(_) = self.target {
            return unread;
        }
        let show = |stats: &Stats| {
            self.bar.set_message(format!("storing {} records", stats.pending_records))
        };
        self.target.drain(self.config.timeout, show).await.and(unread)
    }

    async fn open(&mut self, file: &Path) -> Result<(Input, Option<Start>)> {
        let Self { target, config, flags, .. } = &*self;
        if let Some(name) = &flags.resume {
            return Ok((open_named(target, name, config, flags).await?, None));
        }
        let mut input = flags.source.open(file, config)?;
        // Nothing says that a pipe will bring the same lines again.
        if input.len.is_none() {
            return Ok((input, None));
        }
        let start =
            loads::start_load(target, file, flags.source.open(file, config)?, flags.restart)
                .await?;
        input.resume(start.resume.clone())?;
        self.bar.finish_and_clear();
        if let Some(process) = start.running {
            note(format_args!(
                "coalescer: process {process} is loading {} too, and both loads count",
                self.name
            ));
        }
        if let Some(lines) = start.lines {
            note(format_args!(
                "coalescer: going on with the interrupted load of {}, which had read {lines} lines \
                 or more",
                self.name
            ));
        }
        Ok((input, Some(start)))
    }

    /// Awaits the noting of positions, which waits for as long as the journal has no room.
    async fn note_in_time(&self, noting: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::time::timeout(self.config.timeout, noting).await.unwrap_or_else(|_| {
            let message = "the journal has no room to note how far the load is; flush it, or \
                           raise max_journal";
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }

    /// Waits out an outage, as the sending would.
    async fn claim(&self, claim: &Claim) -> Result<()> {
        let place = match &self.config.client.servers[..] {
            [] => {
                let data = self.config.data.canonicalize().unwrap_or(self.config.data.clone());
                let machine = whoami::hostname().unwrap_or_default();
                format!("the data directory {machine}:{}", data.display())
            }
            servers => format!("the service at {}", servers[0]),
        };
        let mut cause = String::from("it does not answer, or the journal is full");
        let claimed = named::claim(&self.target, claim, &place, |error| cause = error.to_string());
        let (kind, why) = match tokio::time::timeout(self.config.timeout, claimed).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) if error.kind() == ErrorKind::Locked && self.flags.restart => {
                return Ok(());
            }
            Ok(Err(error)) => (error.kind(), error.to_string()),
            Err(_) => (
                ErrorKind::Unavailable,
                format!("nothing was loaded, since the store cannot note who reads it: {cause}"),
            ),
        };
        Err(Error::new(kind, format_args!("{}: {why}", self.name)))
    }

    /// The inner error is the file's own.
    async fn send_file(
        &mut self,
        mut input: Input,
        mut start: Option<Start>,
    ) -> Result<Result<()>> {
        self.bar.finish_and_clear();
        self.bar = progress_bar(input.len);
        // Parsing goes on in its own thread while the last batch is synced.
        let (sender, mut batches) = tokio::sync::mpsc::channel(2);
        let parser = std::thread::spawn(move || {
            input.try_for_each(|lines| {
                let has_failed = lines.is_err();
                sender.blocking_send(lines).ok().filter(|()| !has_failed)
            })
        });
        let (mut unread, mut reached, mut ahead) = (Ok(()), None, None);
        let (target, name) = (self.target.clone(), self.name.clone());
        loop {
            let next = match ahead.take() {
                None => batches.recv().await.map(|batch| (batch, None)),
                ahead => ahead,
            };
            let Some((batch, checked)) = next else { break };
            match batch {
                Ok(mut batch) => {
                    let (offset, position) = (batch.offset, batch.position_after.take());
                    if let Some(start) = start.take() {
                        let noted =
                            self.note_in_time(loads::set_bookmarks(&self.target, &start)).await;
                        noted.map_err(|error| self.incomplete(error))?;
                        self.bookmarks.push(start.bookmark);
                    }
                    if let Some(claim) = batch.claim.take() {
                        self.claim(&claim).await?;
                    }
                    // The next batch is checked while the journal syncs this one.
                    let check = async {
                        let batch = batches.try_recv().ok()?;
                        let checked =
                            batch.as_ref().ok().and_then(|it| check_ahead(&target, &name, it));
                        Some((batch, checked))
                    };
                    let sent;
                    (sent, ahead) = futures::future::join(self.send(batch, checked), check).await;
                    sent.map_err(|error| self.incomplete(error))?;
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
        if parser.join().is_err() {
            unread = Err(self.incomplete(Error::new(ErrorKind::Unavailable, "the reading failed")));
        }
        if let Some(position) = reached {
            self.target.note(&position.0).await?;
        }
        Ok(unread)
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

    async fn send(&mut self, batch: Batch, checked: Option<Ahead>) -> Result<()> {
        let Batch { updates: mut waiting, mistakes: mut reports, position, unfinished, .. } = batch;
        let last = waiting.last().map(|it| it.0).max(reports.last().map(|it| it.0));
        let end = last.map_or(self.next_line, |line| line + 1);
        let (target, timeout) = (self.target.clone(), self.config.timeout);
        let outcome = target
            .patiently(timeout, self.offer(&mut waiting, &mut reports, position, checked), |_| ())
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
        waiting: &mut Vec<(u64, Parsed)>,
        reports: &mut Vec<(u64, Error)>,
        mut position: Option<Position>,
        mut checked: Option<Ahead>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        while !waiting.is_empty() && outcome.is_ok() {
            let updates = &mut waiting.iter().map(|(_, update)| update.to_update());
            let origin = position.as_ref().map(|it| &it.0);
            let results = match checked.take() {
                Some(ahead) => ahead.run().await,
                None => self.target.write_from(origin, &self.name, updates).await,
            };
            // With a sound journal, the cap on dead letters can make single records unavailable.
            // A position would pass such a line for good.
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
