//! What a service's front ends call: one coalescer, or a cluster.

use std::{ops::Deref, sync::Arc, time::Duration};

use async_trait::async_trait;
use coalescer_engine::{
    Ack, Coalescer, Feed, Host, Intake, Read, Receipt, Request, Reserved, Respond, Response, Stats,
    Terms, ask, fetching,
};
use coalescer_model::{Record, RecordId, Result, Text};
use futures::{StreamExt, stream};

pub use crate::cluster::Order;
use crate::{
    cluster::{self, Cluster},
    reply_room::{ReplyRoom, SMALL_REPLY},
};

const READS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub enum Backend {
    Alone(Coalescer),
    Cluster(Arc<Cluster>),
}

macro_rules! either {
    ($backend:expr, $alone:ident => $one:expr, $cluster:ident => $many:expr) => {
        match $backend {
            Backend::Alone($alone) => $one,
            Backend::Cluster($cluster) => $many,
        }
    };
}

/// A write that has passed the checks that need no waiting, so that its request can be freed.
#[allow(clippy::large_enum_variant, reason = "it lives on the stack of one call")]
pub enum Checked {
    Alone(Coalescer, coalescer_engine::Checked),
    Cluster(Arc<Cluster>, cluster::Divided, (Terms, Ack, Duration)),
}

#[allow(clippy::large_enum_variant, reason = "it lives on the stack of one call")]
pub enum Admitted {
    Alone(Coalescer, coalescer_engine::Admitted),
    Cluster(futures::future::BoxFuture<'static, Vec<Result<Receipt>>>),
}

impl Checked {
    /// The call holds this part of the account for as long as it needs it.
    #[inline]
    pub fn holding(self, room: Reserved) -> Self {
        match self {
            Self::Alone(coalescer, checked) => Self::Alone(coalescer, checked.holding(room)),
            Self::Cluster(cluster, divided, terms) => {
                Self::Cluster(cluster, divided.holding(room), terms)
            }
        }
    }

    pub async fn admit(self, order: &mut Order) -> Admitted {
        match self {
            Self::Alone(coalescer, checked) => {
                let admitted = coalescer.admit(checked).await;
                Admitted::Alone(coalescer, admitted)
            }
            Self::Cluster(cluster, divided, terms) => {
                Admitted::Cluster(Box::pin(cluster.write(divided, terms, order)).await)
            }
        }
    }

    pub async fn run(self) -> Vec<Result<Receipt>> {
        self.admit(&mut Order::default()).await.acknowledge().await
    }
}

impl Admitted {
    pub async fn acknowledge(self) -> Vec<Result<Receipt>> {
        match self {
            Self::Alone(coalescer, admitted) => coalescer.acknowledge(admitted).await,
            Self::Cluster(results) => results.await,
        }
    }
}

impl Backend {
    pub fn host(&self) -> &Arc<Host> {
        either!(self, it => it.host(), it => &it.host)
    }

    #[inline]
    pub fn intake(&self) -> impl Deref<Target = Arc<Intake>> + use<> {
        either!(self, it => it.intake(), it => it.host.intake())
    }

    /// For callers, who may ask a listed instance for any record.
    #[must_use]
    pub fn forwarding(&self) -> Self {
        let listed = self.alone().and_then(Cluster::of_listed);
        listed.map_or_else(|| self.clone(), |listed| Self::Cluster(listed.into()))
    }

    /// `None` in a cluster.
    pub fn alone(&self) -> Option<&Coalescer> {
        either!(self, it => Some(it), _it => None)
    }

    /// Those that run in this process.
    pub fn engines(&self) -> Vec<Coalescer> {
        either!(self, it => vec![it.clone()], it => it.engines())
    }

    /// Of this process alone.
    pub fn own_stats(&self) -> Stats {
        let (host, is_cut_off) = (self.host(), either!(self, _it => false, it => it.is_cut_off()));
        let all = self.engines().iter().map(Coalescer::own_stats).reduce(Stats::join);
        let mut stats = host.with_memory(all.unwrap_or_default());
        stats.journal_error =
            stats.journal_error.or(is_cut_off.then(|| "Kafka does not answer".into()));
        stats
    }

    #[inline]
    pub fn check(
        &self,
        updates: impl Feed,
        terms: Terms,
        (ack, max_wait): (Ack, Duration),
    ) -> Checked {
        either!(self, it => {
            let coalescer = it.on_terms(ack, max_wait);
            let checked = coalescer.check(updates, terms);
            Checked::Alone(coalescer, checked)
        }, it => Checked::Cluster(it.clone(), it.divide(updates.rest(), &terms), (terms, ack, max_wait)))
    }

    /// A record that comes from another instance takes its room while it travels.
    pub async fn get(
        &self,
        record: &RecordId,
        how: &Read,
        room: &ReplyRoom,
    ) -> Result<Option<Record>> {
        either!(self, it => it.get_with(record, how).await, it => it.get(record, how, room).await)
    }

    /// Gives what `keep` makes of each record, in order, and counts the bytes that it names.
    pub async fn get_each<T: Clone + Default>(
        &self,
        (records, how): (&[RecordId], &Read),
        room: &ReplyRoom,
        keep: impl FnMut(Option<Record>) -> Result<(T, usize)>,
    ) -> Result<Vec<T>> {
        let keep = &parking_lot::Mutex::new(keep);
        // A record keeps the room in which it was fetched until its reply is made.
        let read = |place: usize| async move {
            let one = || async move {
                let record = self.get(&records[place], how, room).await?;
                keep.lock()(record)
            };
            (place, fetching(self.host(), one).await)
        };
        let (mut kept, mut count, mut bytes) = (vec![T::default(); records.len()], 0, 0);
        while count < records.len() {
            // The first record goes alone, and the others side by side only while they are small.
            let at_once = if count == 0 || bytes / count > SMALL_REPLY { 1 } else { READS_AT_ONCE };
            let end = records.len().min(count + at_once * at_once);
            let mut reads = stream::iter(count..end).map(read).buffer_unordered(at_once);
            while let Some((place, made)) = reads.next().await {
                let size;
                (kept[place], size) = made?;
                (count, bytes) = (count + 1, bytes + size);
                room.add(size).inspect_err(|_| room.had_read(count, records.len()))?;
            }
        }
        Ok(kept)
    }

    /// Stores what is pending. A cluster's engines end with their shards instead.
    pub async fn shutdown(&self) -> Result<()> {
        let deadline = self.host().config.service.drain_timeout;
        either!(self, it => it.stop(deadline).await, _it => Ok(()))
    }

    /// The floor and the position that a producer gave last.
    pub async fn position(&self, producer: &Text) -> Result<Option<(u64, Text)>> {
        ask(self, Request::Position(producer.clone())).await
    }

    /// By shard. There are none outside a cluster.
    pub fn owners(&self) -> Vec<String> {
        match self {
            Self::Cluster(it) if it.own_of_listed().is_none() => it.owners().addresses().into(),
            _ => Vec::new(),
        }
    }
}

#[async_trait]
impl Respond for Backend {
    async fn respond(&self, request: Request) -> Result<Response> {
        use Request::*;
        match self {
            // Each has its own, and clients add them up.
            Self::Cluster(it) if let Some(own) = it.own_of_listed() => match request {
                Stats | Top | History(_) | Letters { .. } => own.respond(request).await,
                RetryLetters(_) | MendLetters(..) | DropLetters(_) => own.respond(request).await,
                // Without an admin token it cannot call the others, and answers for itself.
                _ if cluster::Peers::validate(&it.host.config).is_err() => {
                    own.respond(request).await
                }
                _ => it.respond(request).await,
            },
            Self::Cluster(it) if let Some(outbox) = coalescer_engine::Outbox::new(&it.host) => {
                outbox.respond(request, |request| it.respond(request)).await
            }
            _ => either!(self, it => it.respond(request), it => it.respond(request)).await,
        }
    }
}
