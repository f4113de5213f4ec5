//! Opening a data directory for a command, and waiting for it to drain.

use std::time::{Duration, Instant};

use coalescer::{Builder, Coalescer, Config, Error, ErrorKind, Result, Stats};

use crate::{Success, output::note};

/// For commands that only make sense on data that exists, where a new directory would hide a typo.
pub async fn open_existing(config: Config) -> Result<Coalescer> {
    if config.sink.is_none() && !config.data.is_dir() {
        return Err(Error::new(
            ErrorKind::Config,
            format_args!("there is no data directory {}", config.data.display()),
        ));
    }
    Builder::from(config).open().await
}

/// Gives up once nothing has been accepted or settled for a while.
pub struct Patience {
    timeout: Duration,
    progress: u64,
    since: Instant,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, progress: 0, since: Instant::now() }
    }

    /// How long to wait between two checks.
    pub fn interval(&self) -> Duration {
        (self.timeout / 4).clamp(Duration::from_millis(10), Duration::from_millis(250))
    }

    pub fn check(&mut self, stats: &Stats) -> Result<()> {
        let progress = stats.accepted + stats.store_writes + stats.rejected;
        if progress != self.progress {
            (self.progress, self.since) = (progress, Instant::now());
        } else if self.since.elapsed() > self.timeout {
            let cause =
                stats.store_error.as_ref().map_or(String::new(), |error| format!(" ({error})"));
            let (timeout, records) =
                (humantime::format_duration(self.timeout), stats.pending_records);
            let message = format_args!(
                "no progress for {timeout}{cause}; {records} record(s) stay in the journal for `coalescer flush`"
            );
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(())
    }
}

/// Flushes for as long as there is progress.
pub async fn drain(
    coalescer: &Coalescer,
    timeout: Duration,
    mut watch: impl FnMut(&Stats),
) -> Result<()> {
    let (mut patience, mut flush) = (Patience::new(timeout), std::pin::pin!(coalescer.flush()));
    loop {
        if let Ok(flushed) = tokio::time::timeout(patience.interval(), &mut flush).await {
            return flushed;
        }
        let stats = coalescer.stats();
        watch(&stats);
        patience.check(&stats)?;
    }
}

/// Names the dead letters made since the start, and says whether there were none.
pub fn report_letters(coalescer: &Coalescer) -> Success {
    let made = coalescer.stats().dead_letters_made as usize;
    let letters = coalescer.dead_letters(0, usize::MAX);
    for letter in &letters[letters.len().saturating_sub(made)..] {
        note(format_args!("dead letter {}: {}: {}", letter.id, letter.record, letter.reason));
    }
    made == 0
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
