//! Redis and Valkey, alone, behind Sentinels or as a cluster. A script applies flushes together
//! with their fence.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod case;
mod check;
mod copies;
mod inventory;
pub mod keys;
mod known;
pub mod node;
pub mod nodes;
mod parts;
mod program;
pub mod raw;
mod read;
mod read_replica;
mod replicas;
pub mod reply;
mod script;
mod seen;
mod sentinel;
mod snapshot;
mod value;
mod vet;
pub mod wait;
mod write;

use std::time::Duration;

use coalescer_model::{
    Config, Flush, Name, Op, Outcome, Patch, RecordId, Rejection, Result,
    config::Kind,
    sink::{
        Finding, Sink, Snapshot, async_trait, failed,
        holds::{Holds, Usage},
        names,
    },
};
use coalescer_support::agenda::Agenda;
use redis::ServerError;

use self::{
    keys::Shapes,
    known::Copies,
    node::{Lane, Node},
    nodes::Nodes,
    replicas::Replicas,
    wait::Wait,
};

/// A master that is silent for longer may have been replaced.
const LOOK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RedisSink {
    nodes: Nodes,
    shapes: Shapes,
    wait: Option<Wait>,
    replicas: Option<Replicas>,
    copies: Copies,
    usage: Usage,
    agenda: Agenda,
}

impl RedisSink {
    pub fn new(scheme: &str, url: &str, config: &Config) -> Result<Self> {
        Ok(Self {
            nodes: Nodes::new(scheme, url, config)?,
            shapes: Shapes::new(config)?,
            wait: Wait::new(config),
            replicas: Replicas::new(config.redis.read_from),
            copies: Copies::default(),
            usage: Usage::new(config),
            agenda: Agenda::default(),
        })
    }

    fn slot(&self, key: &[u8]) -> u16 {
        if self.nodes.is_cluster { keys::slot(key) } else { 0 }
    }

    fn fence_prefix(&self, slot: u16) -> String {
        keys::fence_prefix(self.nodes.is_cluster.then_some(slot))
    }

    /// What an error in place of a script's reply means. `None` says to send it again at once.
    fn refusal(&self, error: &ServerError, node: &Node) -> Option<Outcome> {
        let details = error.details().unwrap_or_default();
        let why = node.refusal(error).to_string();
        match error.code() {
            "MOVED" if self.nodes.is_cluster => self.nodes.moved(details, node),
            "NOSCRIPT" => {}
            // The slot is being moved. Its keys may lie on two nodes until that ends.
            "ASK" | "TRYAGAIN" => return Some(Outcome::Busy),
            "LOADING" | "BUSY" | "OOM" | "MISCONF" | "NOREPLICAS" | "NOPERM" => {
                return Some(Outcome::Unavailable(why));
            }
            "READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "NOAUTH" | "MOVED" | "CROSSSLOT" => {
                self.nodes.suspect_slots();
                return Some(Outcome::Unavailable(why));
            }
            _ => return Some(Outcome::InDoubt(why)),
        }
        None
    }
}

#[async_trait]
impl Sink for RedisSink {
    fn name(&self) -> String {
        self.nodes.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        match self.nodes.refresh().await {
            // Where no node of a cluster tells the slots, the write says why.
            Err(error) if !self.nodes.is_cluster => failed(&error, flushes),
            _ if self.nodes.is_cluster => self.write_with_copies(flushes).await,
            _ => self.write_all(flushes).await,
        }
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.read_master(&mut self.reading(record, writers)).await
    }

    async fn read_any(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        match self.read_copy(record, writers).await {
            Some(snapshot) => Ok(snapshot),
            None => self.read_nearest(&mut self.reading(record, writers)).await,
        }
    }

    async fn check(&self) -> Result<()> {
        self.check_nodes().await
    }

    async fn inspect(&self) -> Vec<Finding> {
        self.inspect_nodes().await
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.shapes.prepare(record)?;
        if record.is_raw() {
            return raw::check(patch);
        }
        names::spell_as_text(patch)?;
        let (shape, mut outcome) = (self.shapes.of(&record.table), Ok(()));
        if shape.kind == Kind::Hash {
            return outcome;
        }
        let only_field =
            || Rejection::new(format_args!("this table's only field is {}", shape.field));
        let is_foreign = |field: &Name| shape.kind.is_one_field() && *field != shape.field;
        if let Some(field) = patch.asked_fields().find(|field| is_foreign(field)) {
            return Err(only_field().at(field.clone()));
        }
        patch.each_op(|path, op| {
            let checked = match (path, op) {
                ([field], _) if is_foreign(field) => Err(only_field()),
                ([_], Op::Unset) => Ok(()),
                ([_], Op::Set(value) | Op::SetIfAbsent(value)) => value::check(shape.kind, value),
                ([_], Op::Incr(number) | Op::Min(number) | Op::Max(number)) => {
                    number.to_value().map_or(Ok(()), |value| value::check(shape.kind, &value))
                }
                ([_], Op::Add(_) | Op::Remove(_)) if shape.kind == Kind::Set => Ok(()),
                ([_], Op::Distinct(_)) if shape.kind == Kind::Counter => Ok(()),
                ([_], Op::Append(..)) if shape.kind == Kind::List => Ok(()),
                _ => Err(value::misfit(shape.kind, "what this operation makes")),
            };
            outcome = outcome.clone().and(checked.map_err(|why| why.at(path[0].clone())));
        });
        outcome
    }

    fn inventory(&self) -> Option<&dyn coalescer_model::sink::Inventory> {
        Some(self)
    }

    fn holds(&self) -> Option<&dyn Holds> {
        Some(self)
    }

    fn is_witnessed(&self) -> bool {
        true
    }

    async fn show_servers(&self) {
        if self.nodes.refresh().await.is_err() {
            return;
        }
        let show = async |(_, node): (u16, std::sync::Arc<Node>)| {
            let nothing = redis::pipe();
            let shown =
                tokio::time::timeout(LOOK_TIMEOUT, self.nodes.send(&node, Lane::Reads, &nothing));
            if !matches!(shown.await, Ok(Ok(errors)) if errors.is_empty()) {
                self.nodes.suspect_slots();
            }
        };
        futures::future::join_all(self.nodes.masters().into_iter().map(show)).await;
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.nodes.owner(self.shard(record)).into()
    }

    fn shard(&self, record: &RecordId) -> u16 {
        if self.nodes.is_cluster { keys::slot(&self.shapes.name(record)) } else { 0 }
    }
}
