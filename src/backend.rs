//! What a service's front ends call: one coalescer, or a cluster.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

#[cfg(feature = "kafka")]
use crate::cluster::{self, Cluster};
use crate::{
    Ack, Coalescer, DeadLetter, Read, Receipt, Record, RecordId, Result, Stats, Text, Update,
    engine::{Host, Terms},
    handle::{self, Intake},
    hotkeys::Top,
};

#[derive(Clone)]
pub enum Backend {
    Alone(Coalescer),
    #[cfg(feature = "kafka")]
    Cluster(Arc<Cluster>),
}

macro_rules! either {
    ($backend:expr, $alone:ident => $one:expr, $cluster:ident => $many:expr) => {
        match $backend {
            Backend::Alone($alone) => $one,
            #[cfg(feature = "kafka")]
            Backend::Cluster($cluster) => $many,
        }
    };
}

/// Keeps the requests of a stream in order.
#[derive(Default)]
pub struct Order(#[cfg(feature = "kafka")] cluster::Order);

/// A write that has passed the checks that need no waiting, so that its request can be freed.
#[allow(clippy::large_enum_variant, reason = "it lives on the stack of one call")]
pub enum Checked {
    Alone(Coalescer, handle::Checked),
    #[cfg(feature = "kafka")]
    Cluster(Arc<Cluster>, cluster::Divided, (Terms, Ack, Duration)),
}

#[allow(clippy::large_enum_variant, reason = "it lives on the stack of one call")]
pub enum Admitted {
    Alone(Coalescer, handle::Admitted),
    #[cfg(feature = "kafka")]
    Cluster(futures::future::BoxFuture<'static, Vec<Result<Receipt>>>),
}

impl Checked {
    #[cfg_attr(
        not(feature = "kafka"),
        expect(unused_variables, reason = "one engine has one order")
    )]
    pub async fn admit(self, order: &mut Order) -> Admitted {
        match self {
            Self::Alone(coalescer, checked) => {
                let admitted = coalescer.admit(checked).await;
                Admitted::Alone(coalescer, admitted)
            }
            #[cfg(feature = "kafka")]
            Self::Cluster(cluster, divided, terms) => {
                Admitted::Cluster(Box::pin(cluster.write(divided, terms, &mut order.0)).await)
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
            #[cfg(feature = "kafka")]
            Self::Cluster(results) => results.await,
        }
    }
}

impl Backend {
    pub fn host(&self) -> &Arc<Host> {
        either!(self, it => &it.engine().host, it => &it.host)
    }

    pub fn intake(&self) -> &Intake {
        either!(self, it => it.intake(), it => &it.intake)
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
        let mut stats =
            self.engines().iter().map(Coalescer::stats).reduce(Stats::join).unwrap_or_default();
        stats.max_memory_bytes = host.settings.max_memory;
        stats.journal_error =
            stats.journal_error.or(is_cut_off.then(|| "Kafka does not answer".into()));
        stats
    }

    /// One whose writes do not wait for room while a part of `max_memory` is waiting.
    pub fn with_waiting_room(&self, parts: u64) -> Self {
        let room = handle::Room::new(self.host().part_of_memory(parts));
        either!(self, it => Self::Alone(it.with_room(room)), _it => self.clone())
    }

    #[inline]
    pub fn check(
        &self,
        updates: impl IntoIterator<Item = Result<Update>>,
        terms: Terms,
        (ack, max_wait): (Ack, Duration),
    ) -> Checked {
        either!(self, it => {
            let coalescer = it.on_terms(ack, max_wait);
            let checked = coalescer.check(updates, terms);
            Checked::Alone(coalescer, checked)
        }, it => Checked::Cluster(it.clone(), it.divide(updates.into_iter(), &terms), (terms, ack, max_wait)))
    }

    pub async fn get(&self, record: &RecordId, how: &Read) -> Result<Option<Record>> {
        either!(self, it => it.get_with(record, how).await, it => Box::pin(it.get(record, how)).await)
    }

    #[cfg_attr(not(feature = "resp"), expect(dead_code, reason = "the others bound their replies"))]
    pub async fn get_many(&self, records: &[RecordId], how: &Read) -> Result<Vec<Option<Record>>> {
        let reads = stream::iter(0..records.len()).map(|place| self.get(&records[place], how));
        reads.buffered(16).try_collect().await
    }

    pub async fn flush(&self) -> Result<()> {
        either!(self, it => it.flush().await, it => it.flush().await)
    }

    /// Waits until what these records have pending is stored.
    #[cfg(feature = "resp")]
    pub async fn settle(&self, records: &[RecordId]) -> Result<()> {
        either!(self, it => it.engine().settle(records).await, it => Box::pin(it.settle(records)).await)
    }

    pub async fn stats(&self) -> Stats {
        either!(self, it => it.stats(), it => it.stats().await)
    }

    pub async fn top(&self) -> Top {
        either!(self, it => it.top(), it => it.top().await)
    }

    /// It may end early, and only an empty page is the last.
    pub async fn dead_letters(
        &self,
        after: u64,
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<DeadLetter>> {
        either!(self, it => Ok(it.dead_letters_within(after, limit, bytes)), it => it.dead_letters(after, limit).await)
    }

    pub async fn retry_dead_letters(&self, ids: &[u64]) -> Result<()> {
        either!(self, it => it.retry_dead_letters(ids).await, it => it.retry_dead_letters(ids).await)
    }

    pub async fn mend_dead_letters(&self, ids: &[u64], mend: &handle::Mend) -> Result<()> {
        either!(self, it => it.mend_dead_letters(ids, mend).await, it => it.mend_dead_letters(ids, mend).await)
    }

    pub async fn drop_dead_letters(&self, ids: &[u64]) -> Result<()> {
        either!(self, it => it.drop_dead_letters(ids).await, it => it.drop_dead_letters(ids).await)
    }

    pub async fn position(&self, name: &Text) -> Result<Option<(u64, Text)>> {
        either!(self, it => it.position(name).await, it => it.position(name).await)
    }

    /// By shard. There are none outside a cluster.
    pub fn owners(&self) -> Vec<String> {
        either!(self, _it => Vec::new(), it => it.owners())
    }
}
