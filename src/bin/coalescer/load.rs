//! `coalescer load`: sends a file, reports its bad lines, and goes on.

use std::{path::Path, time::Duration};

use coalescer::{Builder, Coalescer, Config, Error, ErrorKind, Result, Update};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::{
    Success,
    input::Input,
    output::{note, print},
    target::{self, Patience},
};

/// How long a stopped load may go on storing what it has accepted.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize)]
struct Counts {
    accepted: u64,
    duplicates: u64,
    refused: u64,
    store_writes: u64,
    dead_letters: u64,
}

struct Load {
    coalescer: Coalescer,
    name: String,
    timeout: Duration,
    bar: ProgressBar,
    counts: Counts,
    /// The lines before this one are all acknowledged or reported.
    next_line: u64,
}

pub async fn run(config: Config, path: &Path, json: bool) -> Result<Success> {
    let (input, timeout, stopped) = (Input::open(path)?, config.timeout, target::stop_signal());
    let coalescer =
        Builder::from(config).open().await?.with_max_wait(Patience::new(timeout).interval());
    let (name, bar) = (input.name.clone(), progress_bar(input.len));
    let mut load = Load { coalescer, name, timeout, bar, counts: Counts::default(), next_line: 1 };
    let outcome = tokio::select! {
        outcome = load.send_and_store(input) => Some(outcome),
        () = stopped => None,
    };
    load.bar.finish_and_clear();
    let outcome = match outcome {
        Some(outcome) => outcome,
        None => {
            let stored = load.coalescer.shutdown(GRACE).await;
            stored.err().into_iter().for_each(|error| note(format_args!("coalescer: {error}")));
            Err(load.incomplete(Error::new(ErrorKind::Closed, "stopped by a signal")))
        }
    };
    let has_no_letters = target::report_letters(&load.coalescer);
    let stats = load.coalescer.stats();
    let counts = Counts {
        store_writes: stats.store_writes,
        dead_letters: stats.dead_letters_made,
        ..load.counts
    };
    if json {
        print(serde_json::to_string(&counts).unwrap_or_default())?;
    } else {
        let Counts { accepted, duplicates, refused, store_writes, dead_letters } = counts;
        print(format_args!(
            "{accepted} accepted, {duplicates} duplicates, {refused} refused, {store_writes} store writes, \
             {dead_letters} dead letters"
        ))?;
    }
    outcome.map(|()| has_no_letters && counts.refused == 0)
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
        let mut unread = Ok(());
        while let Some(lines) = batches.recv().await {
            match lines {
                Ok(lines) => {
                    self.send(lines.updates).await.map_err(|error| self.incomplete(error))?;
                    self.bar.inc(lines.bytes as u64);
                    self.bar.set_message(format!("{} accepted", self.counts.accepted));
                }
                Err(error) => unread = Err(error),
            }
        }
        self.next_line = u64::MAX;
        let show = |stats: &coalescer::Stats| {
            self.bar.set_message(format!("storing {} records", stats.pending_records))
        };
        target::drain(&self.coalescer, self.timeout, show).await.and(unread)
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

    async fn send(&mut self, lines: Vec<(u64, Result<Update>)>) -> Result<()> {
        let end = lines.last().map_or(self.next_line, |(line, _)| line + 1);
        let (mut waiting, mut refusals) = (Vec::new(), Vec::new());
        for (line, update) in lines {
            match update {
                Ok(update) => waiting.push((line, update)),
                Err(error) => refusals.push((line, error)),
            }
        }
        let (mut patience, mut outcome) = (Patience::new(self.timeout), Ok(()));
        while !waiting.is_empty() && outcome.is_ok() {
            let results =
                self.coalescer.write_batch(waiting.iter().map(|(_, update)| update.clone())).await;
            let (stats, mut results) = (self.coalescer.stats(), results.into_iter());
            waiting.retain(|&(line, _)| {
                match results.next() {
                    Some(Ok(receipt)) if receipt.duplicate => self.counts.duplicates += 1,
                    Some(Ok(_)) => self.counts.accepted += 1,
                    Some(Err(error)) => match error.kind() {
                        ErrorKind::RecordFull | ErrorKind::BufferFull => return true,
                        ErrorKind::Invalid => refusals.push((line, error)),
                        ErrorKind::Unavailable if stats.journal_error.is_none() => {
                            refusals.push((line, error))
                        }
                        _ => {
                            outcome = Err(error);
                            return true;
                        }
                    },
                    None => {}
                }
                false
            });
            self.next_line = waiting.first().map_or(end, |(line, _)| *line);
            outcome = outcome
                .and_then(|()| if waiting.is_empty() { Ok(()) } else { patience.check(&stats) });
        }
        refusals.sort_by_key(|(line, _)| *line);
        self.counts.refused += refusals.len() as u64;
        for (line, error) in refusals {
            self.bar.suspend(|| note(format_args!("{}:{line}: {error}", self.name)));
        }
        outcome
    }
}
