//! What can be known at start: what stops every flush, and what weakens the promises.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, stream::FuturesUnordered};
use redis::Value;

use super::{RedisSink, node::Node, reply, script};
use crate::{ErrorKind, Result};

impl RedisSink {
    /// A node that is down does not hide what is wrong with another.
    pub(super) async fn check_nodes(&self) -> Result<()> {
        let mut outcome = self.nodes.refresh().await;
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Config) {
            return outcome;
        }
        let masters = self.nodes.masters();
        let mut checks: FuturesUnordered<_> =
            masters.iter().map(|(slot, node)| self.check_node(*slot, node)).collect();
        let mut risks = BTreeSet::new();
        while let Some(checked) = checks.next().await {
            match checked {
                Ok(found) => risks.extend(found),
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        risks.into_iter().for_each(|risk| tracing::warn!("redis: {risk}"));
        outcome
    }

    async fn check_node(&self, slot: u16, node: &Node) -> Result<Vec<&'static str>> {
        let connection = &mut node.connect_with_scripts().await?;
        // Without arguments, the script proves its rights and writes nothing.
        let trial = script::call(&script::WRITE, &self.fence_prefix(slot), &[0]);
        node.ask(connection, &trial).await?.map_err(|error| node.refusal(&error))?;
        // A user may be denied both, and then nothing is known.
        let info = node.ask(connection, &redis::cmd("INFO")).await?;
        let sync = node.ask(connection, redis::cmd("CONFIG").arg("GET").arg("appendfsync")).await?;
        Ok(risks(&reply::text(&info.unwrap_or_default()), &sync.unwrap_or_default()))
    }
}

fn risks(info: &str, sync: &Value) -> Vec<&'static str> {
    let info: HashMap<_, _> = info.lines().filter_map(|line| line.split_once(':')).collect();
    let differs = |name: &str, value: &str| info.get(name).is_some_and(|found| *found != value);
    let syncs_late = reply::items(sync).get(1).is_some_and(|sync| reply::bytes(sync) != b"always");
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
    risks.into_iter().filter_map(|(applies, risk)| applies.then_some(risk)).collect()
}
