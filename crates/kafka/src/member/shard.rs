//! The life of the engine of a shard that this instance owns.

use std::{sync::Arc, time::Duration};

use coalescer_engine::{Coalescer, journal::shared::Shared};
use coalescer_front::cluster::{Shard, Stall};
use coalescer_model::{Error, Result};

use super::Member;
use crate::{JournalPartition, Release, needs_person};

/// How long a shard that is given up goes on storing, so that callers who wait get their answers.
const DRAIN: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_millis(100);
const TURN: Duration = Duration::from_secs(2);
const LONG_PAUSE: Duration = Duration::from_secs(5);

impl Member {
    /// Any trouble with the journal ends the engine. The next one starts as a takeover does.
    pub(super) async fn own(self: Arc<Self>, shard: u16, mut release: Release) {
        let mut why = Error::unavailable("it is being taken over");
        let mut last = None;
        while !release.is_due() {
            self.set(shard, &release, Shard::Waiting(why.clone()));
            let (coalescer, stall) = tokio::select! {
                started = self.start_in_turn(shard) => match started {
                    Ok(started) => started,
                    Err(error) => {
                        // The diagnosis tells of what does not pass, as a rebalance does.
                        tracing::debug!(shard, %error, "the shard cannot start");
                        let pause = if needs_person(&error) { LONG_PAUSE } else { PAUSE };
                        why = error;
                        self.set(shard, &release, Shard::Waiting(why.clone()));
                        let _ = tokio::time::timeout(pause, release.comes()).await;
                        continue;
                    }
                },
                () = release.comes() => break,
            };
            let recovered_records = coalescer.stats().pending_records;
            tracing::info!(shard, recovered_records, "the shard is taken over");
            self.set(shard, &release, Shard::Serving(coalescer.clone(), stall));
            tokio::select! {
                error = coalescer.fault() => why = Error::unavailable(error),
                () = release.comes() => {
                    last = Some(coalescer);
                    break;
                }
            }
            tracing::warn!(shard, error = %why, "the shard starts again");
            tokio::spawn(async move { coalescer.shutdown(Duration::ZERO).await });
        }
        {
            let holder = self.holders[usize::from(shard)].lock();
            if holder.as_ref().is_none_or(Release::is_due) {
                *self.cluster.shards[usize::from(shard)].lock() = Shard::Elsewhere;
            }
        }
        if let Some(coalescer) = last {
            let _ = coalescer.shutdown(DRAIN).await;
            tracing::info!(shard, "the shard is given up");
        }
    }

    /// A task that is past its release must not disturb the one that came after it.
    fn set(&self, shard: u16, release: &Release, new: Shard) {
        let mut holder = self.holders[usize::from(shard)].lock();
        if !release.is_due() {
            *holder = Some(release.clone());
            *self.cluster.shards[usize::from(shard)].lock() = new;
        }
    }

    /// One that takes long, as when its broker is away, lets the next begin.
    async fn start_in_turn(&self, shard: u16) -> Result<(Coalescer, Stall)> {
        let turn = self.starts.acquire().await;
        let mut start = Box::pin(self.start(shard));
        let started = tokio::time::timeout(TURN, &mut start).await;
        drop(turn);
        if let Ok(started) = started { started } else { start.await }
    }

    async fn start(&self, shard: u16) -> Result<(Coalescer, Stall)> {
        // This also keeps an instance that was dropped from the group from claiming the shard back.
        self.group.note(shard.into(), 0, &self.cluster.address).await?;
        let stall = Stall::default();
        let partition =
            JournalPartition::new(self.journal.clone(), &self.clients, shard, stall.clone())?;
        let (log, cluster) = (Shared::new(partition, shard, self.journal.shards), &self.cluster);
        Ok((
            Coalescer::open_shard(cluster.host.clone(), cluster.owners(), shard, log).await?,
            stall,
        ))
    }
}
