//! Redis and Valkey, alone or as a cluster. A script applies flushes together with their fence.

#[cfg(feature = "cli")]
pub(crate) mod direct;
mod keys;
mod nodes;
mod program;
mod reply;
mod script;
mod value;
mod write;

use std::{collections::HashMap, time::Duration};

use redis::{ServerError, Value};

use self::{
    keys::Shapes,
    nodes::{Node, Nodes, unavailable},
};
use super::{Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait, names};
use crate::{Config, Error, RecordId, Result, config::Kind, model::Op};

/// How long a read waits for a slot that is being moved.
const READ_TRIES: u32 = 100;
const READ_PAUSE: Duration = Duration::from_millis(20);

pub struct RedisSink {
    nodes: Nodes,
    shapes: Shapes,
}

impl RedisSink {
    pub fn new(scheme: &str, url: &str, config: &Config) -> Result<Self> {
        Ok(Self { nodes: Nodes::new(scheme, url, config)?, shapes: Shapes::new(config)? })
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
        let why = format!("Redis: {} {details}", error.code());
        match error.code() {
            "MOVED" if self.nodes.is_cluster => self.nodes.moved(details, node),
            "NOSCRIPT" => node.disconnect(),
            // The slot is being moved. Its keys may lie on two nodes until that ends.
            "ASK" | "TRYAGAIN" => return Some(Outcome::Busy),
            "LOADING" | "BUSY" | "OOM" | "MISCONF" | "NOREPLICAS" | "NOPERM" => {
                return Some(Outcome::Unavailable(why));
            }
            "READONLY" | "MASTERDOWN" | "CLUSTERDOWN" | "NOAUTH" | "MOVED" | "CROSSSLOT" => {
                node.disconnect();
                self.nodes.suspect_slots();
                return Some(Outcome::Unavailable(why));
            }
            _ => return Some(Outcome::InDoubt(why)),
        }
        None
    }

    /// What in a server's settings weakens the promises.
    async fn inspect(&self, node: &Node) -> Result<Vec<&'static str>> {
        // A user may be denied both, and then nothing is known.
        let info = node
            .query(&redis::cmd("INFO"))
            .await
            .map(|info| reply::text(&info))
            .unwrap_or_default();
        let info: HashMap<_, _> = info.lines().filter_map(|line| line.split_once(':')).collect();
        let sync = node
            .query(redis::cmd("CONFIG").arg("GET").arg("appendfsync"))
            .await
            .unwrap_or_default();
        let differs = |name: &str, value: &str| info.get(name).is_some_and(|found| *found != value);
        let major = info
            .get("redis_version")
            .and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        if major.is_some_and(|major| major < 7) {
            return Err(Error::config("sink: Redis 7 or later is needed"));
        }
        if differs("cluster_enabled", if self.nodes.is_cluster { "1" } else { "0" }) {
            return Err(Error::config(
                "sink: use redis+cluster:// for a cluster, and redis:// for a single server",
            ));
        }
        let syncs_late =
            reply::items(&sync).get(1).is_some_and(|sync| reply::bytes(sync) != b"always");
        let risks = [
            (
                differs("maxmemory", "0") && differs("maxmemory_policy", "noeviction"),
                "an eviction policy can drop records and fences, so updates can be lost or doubled; set noeviction",
            ),
            (
                differs("aof_enabled", "1") || syncs_late,
                "without appendonly and appendfsync always, a crash of the server loses stored updates",
            ),
            (
                differs("connected_slaves", "0"),
                "a failover to a replica that is behind loses stored updates",
            ),
        ];
        Ok(risks.into_iter().filter_map(|(applies, risk)| applies.then_some(risk)).collect())
    }
}

#[async_trait]
impl Sink for RedisSink {
    fn name(&self) -> String {
        self.nodes.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        // Where no node tells the slots, the write says why.
        let _ = self.nodes.refresh().await;
        self.write_all(flushes).await
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let (key, shape) = (self.shapes.name(record), self.shapes.of(&record.table));
        let (slot, mut is_first_failure) = (self.slot(&key), true);
        let mut call = script::call(&script::READ, &self.fence_prefix(slot), writers);
        call.arg(program::type_name(shape.kind)).arg(&key[..]).arg(&keys::base(&key)[..]);
        for _ in 0..READ_TRIES {
            self.nodes.refresh().await?;
            let node = self.nodes.at(self.nodes.owner(slot));
            let mut connection =
                node.connection().await.inspect_err(|_| self.nodes.suspect_slots())?;
            match connection.send_packed_command(&call).await {
                Ok(Value::ServerError(error)) if error.code() == "WRONGTYPE" => {
                    return Err(Error::invalid(
                        "the stored record cannot be read: a key has another type",
                    ));
                }
                Ok(Value::ServerError(error)) => match self.refusal(&error, &node) {
                    Some(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => {
                        return Err(Error::unavailable(why));
                    }
                    Some(_) => tokio::time::sleep(READ_PAUSE).await,
                    None => {}
                },
                Ok(reply) => return reply::snapshot(&reply, shape, writers),
                Err(error) => {
                    node.disconnect();
                    self.nodes.suspect_slots();
                    // A connection that lay idle may have been closed long ago.
                    if error.is_timeout() || !std::mem::take(&mut is_first_failure) {
                        return Err(unavailable(error));
                    }
                }
            }
        }
        Err(unavailable("the record's slot is being moved"))
    }

    async fn check(&self) -> Result<()> {
        let slots = self.nodes.refresh().await;
        let mut risks = std::collections::BTreeSet::new();
        for node in self.nodes.masters() {
            risks.extend(self.inspect(&node).await?);
            node.connection().await?;
        }
        risks.into_iter().for_each(|risk| tracing::warn!("redis: {risk}"));
        slots
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.shapes.prepare(record)?;
        names::spell_as_text(patch)?;
        let (shape, mut outcome) = (self.shapes.of(&record.table), Ok(()));
        if shape.kind == Kind::Hash {
            return outcome;
        }
        patch.each_op(|path, op| {
            let checked = match (path, op) {
                ([field], _) if shape.kind == Kind::Counter && **field != shape.field => {
                    Err(Rejection::new(format_args!("this table's only field is {}", shape.field)))
                }
                ([_], Op::Unset) => Ok(()),
                ([_], Op::Set(value) | Op::SetIfAbsent(value)) => value::check(shape.kind, value),
                ([_], Op::Incr(number) | Op::Min(number) | Op::Max(number) | Op::Take(number)) => {
                    number.to_value().map_or(Ok(()), |value| value::check(shape.kind, &value))
                }
                _ => Err(Rejection::new("this table holds numbers, not lists, sets or maps")),
            };
            outcome = outcome.clone().and(checked.map_err(|why| why.at(path[0].clone())));
        });
        outcome
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.nodes.owner(self.shard(record)).into()
    }

    fn shard(&self, record: &RecordId) -> u16 {
        if self.nodes.is_cluster { keys::slot(&self.shapes.name(record)) } else { 0 }
    }
}
