//! Opening what a command talks to, and reporting on it.

use coalescer_client::target::Target;
use coalescer_engine::{Builder, FIRST_OUTBOX_LETTER};
use coalescer_model::{Config, DeadLetter, Error, ErrorKind, Result};

use crate::output::{Success, note};

/// For commands that only make sense on data that exists, where a new directory would hide a typo.
pub async fn open_existing(config: Config) -> Result<Target> {
    if config.sink.is_none() && config.client.servers.is_empty() && !config.data.is_dir() {
        return Err(Error::new(
            ErrorKind::Config,
            format_args!("there is no data directory {}", config.data.display()),
        ));
    }
    Target::open(Builder::from(config)).await
}

/// The flags that lead another command to the same servers or data directory.
pub fn options(config: &Config) -> String {
    let (flag, value) = match &config.client.servers[..] {
        [] if config.data == Config::default().data => return String::new(),
        [] => ("--data", config.data.display().to_string()),
        servers => ("--server", servers.join(",")),
    };
    if value.chars().all(|c| c.is_alphanumeric() || "/:.,_-".contains(c)) {
        format!("{flag} {value}")
    } else {
        format!("{flag} '{}'", value.replace('\'', r"'\''"))
    }
}

/// How many dead letters had been made before the command began.
pub async fn letters_before(target: &Target) -> Result<u64> {
    match target {
        Target::Embedded(_) => Ok(0),
        Target::Service(client) => Ok(client.stats().await?.dead_letters_made),
    }
}

/// A token that may not list them sees none.
async fn in_outbox(target: &Target, after: u64) -> Vec<DeadLetter> {
    target.dead_letters(after, usize::MAX).await.unwrap_or_default()
}

/// Any instance may make the outbox's letters, so they are told apart by id, and not counted.
pub async fn newest_in_outbox(target: &Target) -> u64 {
    in_outbox(target, FIRST_OUTBOX_LETTER).await.last().map_or(FIRST_OUTBOX_LETTER, |it| it.id)
}

/// Names the outbox's letters after this one, and says whether there were none.
pub async fn report_outbox(target: &Target, newest: u64) -> Success {
    in_outbox(target, newest).await.iter().map(note_letter).count() == 0
}

fn note_letter(DeadLetter { id, record, reason, .. }: &DeadLetter) {
    note(format_args!("dead letter {id}: {record}: {reason}"));
}

/// Names the dead letters made since then, and says whether there were none.
pub async fn report_letters(target: &Target, before: u64) -> Result<Success> {
    let made = target.stats().await?.dead_letters_made.saturating_sub(before) as usize;
    match target {
        _ if made == 0 => {}
        Target::Embedded(coalescer) => {
            // One at a time, since all of them may fill their cap.
            let first = coalescer.dead_letters(0, 1).pop();
            let letters =
                std::iter::successors(first, |last| coalescer.dead_letters(last.id, 1).pop());
            for letter in
                letters.skip((coalescer.stats().dead_letters as usize).saturating_sub(made))
            {
                note_letter(&letter);
            }
        }
        Target::Service(_) => {
            note(format_args!("{made} new dead letter(s); see `coalescer dead-letters list`"))
        }
    }
    Ok(made == 0)
}

/// Ends on SIGINT or SIGTERM. Signals are caught from this call on.
pub fn stop_signal() -> impl Future<Output = ()> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::interrupt()).ok().zip(signal(SignalKind::terminate()).ok())
    };
    async move {
        #[cfg(unix)]
        if let Some((mut interrupt, mut terminate)) = signals {
            return tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
        }
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    }
}
