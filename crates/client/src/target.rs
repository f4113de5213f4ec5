//! What a command or a binding talks to: a data directory that it opens, or running services.

use std::time::{Duration, Instant};

use coalescer_engine::{
    Ack, Api, Builder, Checked, Coalescer, Origin, Receipt, Request, Stats, Terms, ask,
};
use coalescer_model::{Error, ErrorKind, Result, Text, Update};
use futures::future::BoxFuture;

use crate::Client;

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

impl From<Coalescer> for Target {
    fn from(coalescer: Coalescer) -> Self {
        Self::Embedded(coalescer)
    }
}

impl From<Client> for Target {
    fn from(client: Client) -> Self {
        Self::Service(client)
    }
}

impl std::ops::Deref for Target {
    type Target = dyn Api;

    fn deref(&self) -> &dyn Api {
        either!(self, it => it)
    }
}

/// An embedded write that is checked, which changes nothing and so may be done ahead.
pub struct Ahead(Coalescer, Checked);

impl Ahead {
    pub fn run(self) -> BoxFuture<'static, Vec<Result<Receipt>>> {
        Box::pin(async move { self.0.run(self.1).await })
    }
}

fn terms(origin: Option<&Origin>, caller: &str) -> Terms {
    Terms { origin: origin.cloned(), caller: caller.into(), ..Terms::default() }
}

// A future is compiled where it is polled. The large ones are boxed, so that is here alone.
impl Target {
    /// The record whose key a person has typed.
    pub async fn find(
        &self,
        table: &str,
        key: &str,
        how: &coalescer_engine::Read,
    ) -> Result<Option<(coalescer_model::RecordId, coalescer_model::Record)>> {
        let get = |id| ask(&**self, Request::Get(id, how.clone()));
        let found = coalescer_engine::find(table, key, self.has_typed_keys(), get).await?;
        let Self::Embedded(coalescer) = self else { return Ok(found) };
        let sink = &coalescer.intake().sink;
        Ok(found.map(|(id, record)| (sink.as_stored(&id).unwrap_or(id), record)))
    }

    /// Whether the store takes the keys `7` and `"7"` for two.
    pub async fn has_typed_keys(&self) -> Result<bool> {
        match self {
            Self::Embedded(coalescer) => Ok(coalescer.intake().has_typed_keys()),
            Self::Service(client) => client.has_typed_keys().await,
        }
    }

    /// The floor and the position that a producer gave last.
    pub async fn position(&self, producer: &Text) -> Result<Option<(u64, Text)>> {
        ask(&**self, Request::Position(producer.clone())).await
    }

    /// Journals the origin's position, if there is one, in one step with the updates. A service
    /// names their caller by itself.
    pub fn write_from<'a>(
        &'a self,
        origin: Option<&'a Origin>,
        caller: &'a str,
        updates: &'a mut (dyn Iterator<Item = Update> + Send),
    ) -> BoxFuture<'a, Vec<Result<Receipt>>> {
        Box::pin(async move {
            match self {
                Self::Service(client) => {
                    client.without_withdrawals().write_from(origin, updates).await
                }
                Self::Embedded(it) => {
                    it.run(it.check(updates.map(Ok), terms(origin, caller))).await
                }
            }
        })
    }

    /// The start of [`write_from`](Self::write_from). A service has none.
    pub fn check_ahead(
        &self,
        origin: Option<&Origin>,
        caller: &str,
        updates: impl Iterator<Item = Update>,
    ) -> Option<Ahead> {
        let Self::Embedded(it) = self else { return None };
        Some(Ahead(it.clone(), it.check(updates.map(Ok), terms(origin, caller))))
    }

    /// Ends when the position is durable, or says that the journal has no room for it.
    pub async fn note(&self, origin: &Origin) -> Result<bool> {
        match self {
            Self::Service(client) => client.note_position(origin).await?,
            Self::Embedded(_) => {
                drop(self.write_from(Some(origin), "", &mut std::iter::empty()).await)
            }
        }
        let kept = self.position(&origin.producer).await?;
        Ok(kept.is_some_and(|(floor, _)| floor >= origin.floor))
    }

    pub fn open(builder: Builder) -> BoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            match &builder.config().client {
                client if client.servers.is_empty() => builder.open().await.map(Into::into),
                client => Client::new(client).map(Into::into),
            }
        })
    }

    #[must_use]
    pub fn with_ack(&self, ack: Ack) -> Self {
        either!(self, it => it.with_ack(ack).into())
    }

    #[must_use]
    pub fn with_max_wait(&self, max_wait: Duration) -> Self {
        either!(self, it => it.with_max_wait(max_wait).into())
    }

    pub async fn write_batch(
        &self,
        updates: impl IntoIterator<Item = Update>,
    ) -> Vec<Result<Receipt>> {
        either!(self, it => it.write_batch(updates).await)
    }

    /// Whether it is several instances that each number their own dead letters.
    pub async fn is_fleet(&self) -> bool {
        match self {
            Self::Embedded(_) => false,
            Self::Service(client) => client.is_fleet().await,
        }
    }

    /// Awaits `work`, and gives up once there has been no progress for `timeout`.
    pub async fn patiently<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = T>,
        mut watch: impl FnMut(&Stats),
    ) -> Result<T> {
        let pause = (timeout / 4).clamp(Duration::from_millis(10), Duration::from_millis(250));
        let stalled = async {
            let (mut since, mut best) = (Instant::now(), None::<(Instant, Stats)>);
            loop {
                tokio::time::sleep(pause).await;
                let stats = self.stats().await;
                if let Ok(stats) = &stats {
                    watch(stats);
                    if best
                        .as_ref()
                        .is_none_or(|(at, before)| self.has_progressed(before, stats, at.elapsed()))
                    {
                        since = if best.is_some() { Instant::now() } else { since };
                        best = Some((Instant::now(), stats.clone()));
                    }
                }
                if since.elapsed() > timeout + pause {
                    return stats;
                }
            }
        };
        let Stats { store_error, pending_records, outbox_rows, .. } = tokio::select! {
            biased;
            output = work => return Ok(output),
            stats = stalled => stats?,
        };
        let (timeout, cause) = (
            humantime::format_duration(timeout),
            store_error.map_or(String::new(), |error| format!(" ({error})")),
        );
        let outbox = if outbox_rows > 0 {
            format!(", and {outbox_rows} row(s) in the outbox")
        } else {
            String::new()
        };
        let message = format_args!(
            "no progress for {timeout}{cause}; {pending_records} record(s) stay in the journal for `coalescer flush`{outbox}"
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    fn has_progressed(&self, before: &Stats, now: &Stats, between: Duration) -> bool {
        let count = |stats: &Stats| {
            stats.accepted + stats.store_writes + stats.rejected + stats.outbox_applied
        };
        match self {
            Self::Embedded(_) => count(now) > count(before),
            // Other callers keep a service's counts rising, whatever is stuck.
            Self::Service(_) => {
                now.pending_records < before.pending_records
                    || now.outbox_rows < before.outbox_rows
                    || now.store_writes > before.store_writes
                        && now.oldest_age + Duration::from_millis(100) < before.oldest_age + between
            }
        }
    }

    /// Flushes for as long as there is progress.
    pub async fn drain(&self, timeout: Duration, watch: impl FnMut(&Stats)) -> Result<()> {
        self.patiently(timeout, self.flush(), watch).await?
    }
}
