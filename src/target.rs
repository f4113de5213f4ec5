//! What a command talks to: a data directory that it opens, or running services.
//!
//! It is public for the binary's sake, and not part of the library's API.
#![allow(missing_docs)]

use std::time::{Duration, Instant};

use crate::{
    Ack, Builder, Client, Coalescer, DeadLetter, Error, ErrorKind, Receipt, Record, RecordId,
    Result, Stats, Update,
};

#[derive(Clone)]
pub enum Target {
    Embedded(Coalescer),
    Service(Client),
}

macro_rules! either {
    ($target:expr, $it:ident => $call:expr) => {
        match $target {
            Target::Embedded($it) => $call,
            Target::Service($it) => $call,
        }
    };
}

conversions!(Target: Coalescer => |coalescer| Target::Embedded(coalescer));
conversions!(Target: Client => |client| Target::Service(client));

impl Target {
    pub async fn open(builder: Builder) -> Result<Self> {
        match &builder.config().client {
            client if client.servers.is_empty() => builder.open().await.map(Into::into),
            client => Client::new(client).map(Into::into),
        }
    }

    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        either!(self, it => it.with_ack(ack).into())
    }

    pub async fn write_batch(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        either!(self, it => it.write_batch(updates).await)
    }

    pub async fn get(&self, record: &RecordId) -> Result<Option<Record>> {
        either!(self, it => it.get(record).await)
    }

    pub async fn flush(&self) -> Result<()> {
        either!(self, it => it.flush().await)
    }

    pub async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
        either!(self, it => it.retry_dead_letters(ids).await)
    }

    pub async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
        either!(self, it => it.drop_dead_letters(ids).await)
    }

    pub async fn dead_letters(&self) -> Result<Vec<DeadLetter>> {
        match self {
            Self::Embedded(coalescer) => Ok(coalescer.dead_letters(0, usize::MAX)),
            Self::Service(client) => client.dead_letters(0, usize::MAX).await,
        }
    }

    pub async fn stats(&self) -> Result<Stats> {
        match self {
            Self::Embedded(coalescer) => Ok(coalescer.stats()),
            Self::Service(client) => client.stats().await,
        }
    }

    /// Awaits `work`, and gives up once nothing has been accepted or settled for `timeout`.
    pub async fn patiently<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = T>,
        mut watch: impl FnMut(&Stats),
    ) -> Result<T> {
        let stalled = async {
            let (mut progress, mut since) = (None, Instant::now());
            loop {
                tokio::time::sleep(
                    (timeout / 4).clamp(Duration::from_millis(10), Duration::from_millis(250)),
                )
                .await;
                // A client's own calls give up on a service that is gone.
                let Ok(stats) = self.stats().await else { continue };
                watch(&stats);
                let now = stats.accepted + stats.store_writes + stats.rejected;
                if progress.replace(now).is_some_and(|before| before != now) {
                    since = Instant::now();
                } else if since.elapsed() > timeout {
                    return stats;
                }
            }
        };
        let Stats { store_error, pending_records, .. } = tokio::select! {
            biased;
            output = work => return Ok(output),
            stats = stalled => stats,
        };
        let (timeout, cause) = (
            humantime::format_duration(timeout),
            store_error.map_or(String::new(), |error| format!(" ({error})")),
        );
        let message = format_args!(
            "no progress for {timeout}{cause}; {pending_records} record(s) stay in the journal for `coalescer flush`"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Flushes for as long as there is progress.
    pub async fn drain(&self, timeout: Duration, watch: impl FnMut(&Stats)) -> Result<()> {
        self.patiently(timeout, self.flush(), watch).await?
    }
}
