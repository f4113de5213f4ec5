//! What can be known without writing: what stops every flush, and what weakens the promises.
//!
//! A start and `coalescer check` examine each master alike. The latter also tries the rest.

use std::{collections::BTreeSet, sync::Arc};

use coalescer_model::{
    Error, ErrorKind, RecordId, Result,
    config::Kind,
    sink::{
        Finding,
        Severity::{Failure, Fine, Risk},
    },
};
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use redis::Value;

use crate::{
    RedisSink,
    keys::Place,
    node::{Host, Lane, Node},
    replicas::Status,
    reply, script,
};

const SETTINGS: [&str; 2] = ["appendfsync", "lazyfree-lazy-expire"];

/// What a master that takes flushes says of itself. A user may be denied both.
struct Examined {
    info: Value,
    settings: Value,
}

impl RedisSink {
    /// A node that is down does not hide what is wrong with another.
    pub(super) async fn check_nodes(&self) -> Result<()> {
        let mut outcome = self.nodes.refresh().await;
        if outcome
            .as_ref()
            .is_err_and(|it| it.kind() == ErrorKind::Config || !self.nodes.is_cluster)
        {
            return outcome;
        }
        let masters = self.nodes.masters();
        let mut checks: FuturesUnordered<_> =
            masters.iter().map(|(slot, node)| self.examine(*slot, node)).collect();
        let mut risks = BTreeSet::new();
        while let Some(checked) = checks.next().await {
            match checked {
                Ok(examined) => {
                    risks.extend(self.risks(&examined).into_iter().map(|it| it.message))
                }
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        risks.into_iter().for_each(|risk| tracing::warn!("redis: {risk}"));
        outcome
    }

    async fn examine(&self, slot: u16, node: &Node) -> Result<Examined> {
        let connection = &mut node.connect_for(Lane::Writes).await?;
        // Without arguments, the script proves its rights and writes nothing.
        let trial = script::WRITE.call(&self.fence_prefix(slot), &[0], [].into_iter());
        node.ask(connection, &trial).await?.map_err(|error| node.refusal(&error))?;
        if let Some(wait) = &self.wait {
            let remedy = match wait.is_synced {
                true => "redis.wait_fsync needs Redis 7.2 or Valkey, with appendonly yes",
                false => "redis.wait_replicas needs a server that has WAIT",
            };
            node.ask(connection, &wait.trial())
                .await?
                .map_err(|error| node.lack(&error, remedy))?;
        }
        let info = node.ask(connection, &redis::cmd("INFO")).await?;
        let settings = node.ask(connection, redis::cmd("CONFIG").arg("GET").arg(&SETTINGS)).await?;
        Ok(Examined { info: info.unwrap_or_default(), settings: settings.unwrap_or_default() })
    }

    fn risks(&self, Examined { info, settings }: &Examined) -> Vec<Finding> {
        let text = reply::text(info);
        let lines = reply::info(&text);
        let differs =
            |name: &str, value: &str| lines.get(name).is_some_and(|found| *found != value);
        let syncs_late = !["", "always"].contains(&&*reply::field(settings, SETTINGS[0]));
        let (awaited, is_synced) =
            self.wait.as_ref().map_or((0, false), |it| (it.replicas, it.is_synced));
        let (awaited, replicas) =
            (usize::from(awaited), Status::parse(info).map(|it| it.replicas.len()));
        let risks = [
            (
                differs("maxmemory", "0") && differs("maxmemory_policy", "noeviction"),
                (Risk, "eviction"),
                "an eviction policy can drop records and fences, so updates can be lost or doubled; set noeviction",
            ),
            (
                differs("aof_enabled", "1") || syncs_late && !is_synced,
                (Risk, "persistence"),
                "a crash of the server loses stored updates; set appendonly yes and appendfsync always",
            ),
            (
                awaited == 0 && replicas > Some(0),
                (Risk, "replicas"),
                "a failover to a replica that is behind loses stored updates; set redis.wait_replicas",
            ),
            (
                replicas.is_some_and(|replicas| replicas < awaited),
                (Failure, "replicas"),
                "fewer replicas are online than redis.wait_replicas, so no flush counts as stored; start more, or lower it",
            ),
            (
                self.replicas.is_some() && replicas.unwrap_or(0) == 0,
                (Risk, "reads"),
                "INFO shows no replica for redis.read_from, so reads go to the master; add one, and grant the user +info",
            ),
        ];
        let found = risks.into_iter().filter(|(applies, ..)| *applies);
        found.map(|(_, (severity, subject), why)| Finding::new(severity, subject, why)).collect()
    }

    pub(super) async fn inspect_nodes(&self) -> Vec<Finding> {
        let mut findings = self.inspect_sentinels().await;
        if let Err(error) = self.nodes.refresh().await {
            findings.push(failure(&error));
            return findings;
        }
        let masters = self.nodes.masters();
        let each = join_all(masters.iter().map(|(slot, node)| self.inspect_master(*slot, node)));
        findings.extend(each.await.concat());
        if findings.iter().all(|finding| finding.severity != Failure) {
            let tables = BTreeSet::from_iter(self.shapes.tables());
            findings.extend(join_all(tables.iter().map(|table| self.inspect_table(table))).await);
        }
        findings
    }

    async fn inspect_sentinels(&self) -> Vec<Finding> {
        let Some(sentinels) = &self.nodes.sentinels else { return Vec::new() };
        let inspect = async |node: &Arc<Node>| match sentinels.ask(node).await {
            Ok((_, (host, port))) => Finding::new(
                Fine,
                "sentinel",
                format_args!("{node} names the master {host}:{port}"),
            ),
            Err(error) => Finding::new(Risk, "sentinel", failure(&error).message),
        };
        join_all(sentinels.nodes.iter().map(inspect)).await
    }

    async fn inspect_master(&self, slot: u16, node: &Node) -> Vec<Finding> {
        let examined = match self.examine(slot, node).await {
            Ok(examined) => examined,
            Err(error) => return vec![failure(&error)],
        };
        let text = reply::text(&examined.info);
        let lines = reply::info(&text);
        let version = match (lines.get("valkey_version"), lines.get("redis_version")) {
            (Some(version), _) => format!("Valkey {version}"),
            (_, version) => format!("version {}", version.unwrap_or(&"7 or later")),
        };
        let mut findings = vec![
            Finding::new(Fine, "connection", "it answers, and takes writes"),
            Finding::new(Fine, "version", version),
            Finding::new(Fine, "rights", "the user may run scripts and write the fence"),
        ];
        findings.extend(self.risks(&examined));
        if &*reply::field(&examined.settings, SETTINGS[1]) == "no" {
            let why = "a large key that expires holds up the server; set lazyfree-lazy-expire yes";
            findings.push(Finding::new(Risk, "expiry", why));
        }
        if lines.is_empty() || reply::items(&examined.settings).is_empty() {
            let why = "eviction, persistence or replicas could not be looked at; grant +info +config|get, or see to them yourself";
            findings.push(Finding::new(Risk, "settings", why));
        }
        findings.iter_mut().for_each(|it| it.message = format!("{node}: {}", it.message));
        let status = self.replicas.as_ref().and_then(|_| Status::parse(&examined.info));
        let replicas = status.into_iter().flat_map(|status| status.replicas);
        findings.extend(join_all(replicas.map(|host| self.inspect_replica(host))).await);
        findings
    }

    async fn inspect_replica(&self, host: Host) -> Finding {
        let reach = async || {
            let node = self.nodes.node(host.clone())?;
            node.connect_for(Lane::Replica).await.map(|_| node)
        };
        match reach().await {
            Ok(node) => {
                Finding::new(Fine, "reads", format_args!("{node}: this replica takes reads"))
            }
            Err(error) => {
                let remedy = "give the replica the master's users, and a replica-announce-ip that can be reached";
                Finding::new(Risk, "reads", format_args!("{error}; {remedy}"))
            }
        }
    }

    /// Redis judges the rights to a call's keys before it runs the script.
    async fn inspect_table(&self, table: &str) -> Finding {
        let (key, subject) =
            (self.shapes.name(&RecordId::new(table, "KEY")), format!("tables.{table}"));
        let shape = self.shapes.of(table);
        let copies = (1..shape.copies).map(|number| Place::of_copy(&key, number, shape.copies));
        let mut masters = BTreeSet::new();
        for place in
            [Place::of_record(key.clone(), self.nodes.is_cluster)].into_iter().chain(copies)
        {
            let mut keys = place.keys(&[]);
            if shape.kind != Kind::Hash && shape.copies == 1 {
                keys.truncate(1);
            }
            let trial = script::WRITE.call(
                &self.fence_prefix(place.slot),
                &[0],
                keys.iter().map(Vec::as_slice),
            );
            masters.insert(self.nodes.owner(place.slot));
            if self.run(&self.nodes.master(place.slot), Lane::Writes, trial).await.is_err() {
                let [key, base] = [&place.key, &place.base].map(|name| name.escape_ascii());
                let why = format_args!(
                    "the user may not write {key} and {base}*; grant the table's keys"
                );
                return Finding::new(Risk, subject, why);
            }
        }
        let key = key.escape_ascii();
        match (shape.copies, masters.len()) {
            (1, _) => Finding::new(Fine, subject, format_args!("the user may write {key}")),
            (_, 1) => {
                let why = format_args!(
                    "all copies of {key} lie on one master; add masters, or rebalance the slots"
                );
                Finding::new(Risk, subject, why)
            }
            (copies, masters) => {
                let seen = format_args!(
                    "the user may write {key}, whose {copies} copies lie on {masters} masters"
                );
                Finding::new(Fine, subject, seen)
            }
        }
    }
}

/// An error that waiting cannot mend has its remedy already, and so have some others.
fn failure(error: &Error) -> Finding {
    let has_remedy = error.to_string().contains("; ");
    let remedy = if has_remedy { "" } else { "; see that it runs, and that the URL leads to it" };
    Finding::new(Failure, "connection", format_args!("{error}{remedy}"))
}
