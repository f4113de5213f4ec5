//! A shard that this instance owns: its engine's life, and its answers to requests.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};

use super::{
    Cluster,
    message::{Request, Response},
};
use crate::{
    Coalescer, Error, Result,
    grpc::{
        limits::{Shape, decode},
        report::to_mend,
    },
    journal::shared::Shared,
    kafka::{JournalPartition, Release, Stall, needs_person},
};

/// How long a shard that is given up goes on storing, so that callers who wait get their answers.
const DRAIN: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_millis(100);
const LONG_PAUSE: Duration = Duration::from_secs(5);
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub enum State {
    #[default]
    Elsewhere,
    Waiting(Error),
    Serving(Coalescer, Stall),
}

impl Cluster {
    /// Any trouble with the journal ends the engine. The next one starts as a takeover does.
    pub(super) async fn own(self: Arc<Self>, shard: u16, mut release: Release) {
        let mut why = Error::unavailable("it is being taken over");
        let mut last = None;
        while !release.is_due() {
            self.set(shard, &release, State::Waiting(why.clone()));
            let (coalescer, stall) = tokio::select! {
                started = self.start(shard) => match started {
                    Ok(started) => started,
                    Err(error) => {
                        // The diagnosis tells of what does not pass, as a rebalance does.
                        tracing::debug!(shard, %error, "the shard cannot start");
                        let pause = if needs_person(&error) { LONG_PAUSE } else { PAUSE };
                        why = error;
                        self.set(shard, &release, State::Waiting(why.clone()));
                        let _ = tokio::time::timeout(pause, release.comes()).await;
                        continue;
                    }
                },
                () = release.comes() => break,
            };
            let recovered_records = coalescer.stats().pending_records;
            tracing::info!(shard, recovered_records, "the shard is taken over");
            self.set(shard, &release, State::Serving(coalescer.clone(), stall));
            tokio::select! {
                error = coalescer.engine().fault() => why = Error::unavailable(error),
                () = release.comes() => {
                    last = Some(coalescer);
                    break;
                }
            }
            tracing::warn!(shard, error = %why, "the shard starts again");
            tokio::spawn(async move { coalescer.shutdown(Duration::ZERO).await });
        }
        self.states[usize::from(shard)].send_if_modified(|(holder, state)| {
            holder.as_ref().is_none_or(Release::is_due) && {
                *state = State::Elsewhere;
                true
            }
        });
        if let Some(coalescer) = last {
            let _ = coalescer.shutdown(DRAIN).await;
            tracing::info!(shard, "the shard is given up");
        }
    }

    /// A task that is past its release must not disturb the one that came after it.
    fn set(&self, shard: u16, release: &Release, new: State) {
        self.states[usize::from(shard)].send_if_modified(|state| {
            !release.is_due() && {
                *state = (Some(release.clone()), new);
                true
            }
        });
    }

    async fn start(&self, shard: u16) -> Result<(Coalescer, Stall)> {
        // This also keeps an instance that was dropped from the group from claiming the shard back.
        self.group.note(shard.into(), 0, &self.address).await?;
        let stall = Stall::default();
        let partition = JournalPartition::new(self.journal.clone(), shard, stall.clone())?;
        let log = Shared::new(partition, self.shards());
        Ok((Coalescer::open_shard(self.host.clone(), (shard, self.shards()), log).await?, stall))
    }

    /// Ends once the request has its place in the shard's order. What it gives has the result.
    pub(super) async fn serve(
        &self,
        shard: Coalescer,
        request: Request,
    ) -> BoxFuture<'static, Result<Response>> {
        match request {
            Request::Write { updates, terms, ack, max_wait } => {
                let shard = shard.on_terms(ack, max_wait).with_room(self.waiting.clone());
                let admitted = shard.admit(shard.check(updates.into_iter().map(Ok), terms)).await;
                async move { Ok(Response::Results(shard.acknowledge(admitted).await)) }.boxed()
            }
            Request::Commands(bytes) => match self.commands.get() {
                Some(run) => {
                    run(shard, bytes).map(|replies| Ok(Response::Replies(replies))).boxed()
                }
                None => {
                    let why = "the key's owner does not speak the Redis protocol; give it --resp";
                    std::future::ready(Err(Error::config(why))).boxed()
                }
            },
            request => answer(shard, request).boxed(),
        }
    }
}

async fn answer(shard: Coalescer, request: Request) -> Result<Response> {
    let done = |()| Response::Done;
    match request {
        Request::Get(record, how) => shard.get_with(record, &how).await.map(Response::Record),
        Request::Flush => shard.flush().await.map(done),
        Request::Stats => Ok(Response::Stats(shard.stats().into())),
        Request::Top => Ok(Response::Top(shard.top().into())),
        Request::Letters { after, limit } => {
            Ok(Response::Letters(shard.dead_letters_within(after, limit as usize, PAGE_BYTES)))
        }
        Request::RetryLetters(ids) => shard.retry_dead_letters(&ids).await.map(done),
        Request::MendLetters(bytes) => {
            let (ids, mend) = to_mend(decode(Shape::Ids, &bytes)?)?;
            shard.mend_dead_letters(&ids, &mend).await.map(done)
        }
        Request::DropLetters(ids) => shard.drop_dead_letters(&ids).await.map(done),
        Request::Position(name) => shard.position(&name).await.map(Response::Position),
        Request::Settle(records) => {
            shard.engine().settle(&records).await?;
            shard.engine().journaled().await.map(done)
        }
        Request::Write { .. } | Request::Commands(_) => Err(Error::invalid("it needs admission")),
    }
}
