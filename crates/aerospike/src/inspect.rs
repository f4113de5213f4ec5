//! What `coalescer check` says of a cluster. Nothing here changes a record.

use std::collections::{BTreeSet, HashMap};

use aerospike::{
    BatchOperation, BatchWritePolicy, Bins, Node, RecordExistsAction, expressions as exp,
    operations,
};
use coalescer_model::{
    Error, ErrorKind, Outcome, Patch, RecordId, Result,
    sink::{
        Finding,
        Severity::{Failure, Fine, Risk},
        Sink,
        cells::PART_BYTES,
    },
};
use futures::future::join;

use crate::{
    AerospikeSink, PARTS_SET,
    cluster::Cluster,
    codes::Verdict,
    info::{info, pairs},
    peers,
};

/// The first that tells a record's size in an expression, which flushes ask for.
const OLDEST_VERSION: u32 = 7;
const EVICTIONS: [&str; 3] =
    ["storage-engine.evict-used-pct", "evict-indexes-memory-pct", "evict-sys-memory-pct"];

fn failure(subject: &str, error: &Error) -> Finding {
    let remedy = match error.kind() {
        ErrorKind::Unavailable => "; see that it runs, and that its address and port are right",
        _ => "",
    };
    Finding::new(Failure, subject, format_args!("{}{remedy}", error.to_string().trim_end()))
}

impl AerospikeSink {
    pub(super) async fn findings(&self) -> Vec<Finding> {
        let warnings = self.warnings.iter().map(|warning| Finding::new(Risk, "aerospike", warning));
        let mut findings = Vec::from_iter(warnings);
        let (cluster, silent) = join(self.cluster(), peers::silent(&self.settings)).await;
        match silent {
            Ok(silent) => {
                findings.extend(silent.iter().map(|it| Finding::new(Failure, "nodes", it)))
            }
            Err(error) => findings.push(failure("nodes", &error)),
        }
        let cluster = match cluster {
            Ok(cluster) => cluster,
            Err(error) => return [findings, vec![failure("connection", &error)]].concat(),
        };
        let mut nodes = cluster.client.nodes();
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        for node in &nodes {
            let subject = format!("node {}", node.name());
            let found = self.inspect_node(node, &subject).await;
            // The nodes mostly have the same settings.
            for finding in found.unwrap_or_else(|error| vec![failure(&subject, &error)]) {
                if !findings.contains(&finding) {
                    findings.push(finding);
                }
            }
        }
        let mut tables = BTreeSet::from_iter(self.tables.keys().map(String::as_str));
        tables.extend(self.tables.is_empty().then_some(RecordId::DEFAULT_TABLE));
        for table in tables {
            let tried = match self.prepare(&mut RecordId::new(table, 0), &mut Patch::default()) {
                Ok(()) => self.try_set(cluster, table).await,
                Err(why) => Err(format!("{why}; rename the table")),
            };
            findings.push(judged(&format!("tables.{table}"), tried));
        }
        if self.tables.values().any(|table| table.chunk_above.is_some()) {
            findings.push(judged(PARTS_SET, self.try_set(cluster, PARTS_SET).await));
        }
        findings
    }

    async fn inspect_node(&self, node: &Node, subject: &str) -> Result<Vec<Finding>> {
        let (build, edition) = (info(node, "build").await?, info(node, "edition").await?);
        let seen = format!("answers at {}, and is {edition} {build}", node.address());
        let major = build.split('.').next().and_then(|major| major.parse::<u32>().ok());
        let own = match major.is_some_and(|major| major < OLDEST_VERSION) {
            true => Finding::new(Failure, subject, format!("{seen}; upgrade to {OLDEST_VERSION}")),
            false => Finding::new(Fine, subject, seen),
        };
        let namespace = info(node, &format!("namespace/{}", self.settings.namespace)).await?;
        Ok([vec![own], self.judge_namespace(&pairs(&namespace).collect())].concat())
    }

    fn judge_namespace(&self, settings: &HashMap<&str, &str>) -> Vec<Finding> {
        let is = |name, value| settings.get(name) == Some(&value);
        let number = |name| settings.get(name).and_then(|it| it.parse().ok()).unwrap_or(0u64);
        let is_on_disk = ["storage-engine.file[0]", "storage-engine.device[0]"]
            .iter()
            .any(|name| settings.contains_key(name));
        let (copies, record_bytes) =
            (number("effective_replication_factor"), number("max-record-size"));
        let chunk_above = self.tables.values().filter_map(|table| table.chunk_above).max();
        let cases = [
            (true, Fine, "exists"),
            (
                is("stop_writes", "true") || is("clock_skew_stop_writes", "true"),
                Failure,
                "takes no writes; give it room, or set the nodes' clocks right",
            ),
            (
                number("dead_partitions") + number("unavailable_partitions") > 0,
                Failure,
                "has dead or unavailable partitions; bring the roster's nodes back, or revive them",
            ),
            (
                chunk_above.is_some() && (1..PART_BYTES as u64 + 1024).contains(&record_bytes),
                Failure,
                "has no room for a part of a chunked value; raise max-record-size to 128 KiB",
            ),
            (
                chunk_above.is_some_and(|above| (1..=above).contains(&record_bytes)),
                Risk,
                "refuses values between max-record-size and chunk_above; lower chunk_above",
            ),
            (
                chunk_above.is_some() && number("default-read-touch-ttl-pct") > 0,
                Risk,
                "lets a read prolong a record, which can then outlive its parts; set \
                 default-read-touch-ttl-pct to 0",
            ),
            (
                is("storage-engine", "memory") && !is_on_disk,
                Risk,
                "is in memory only, so it is lost if all nodes stop; give it a file or a device",
            ),
            (
                copies == 1,
                Risk,
                "keeps one copy of each record, which is lost with its node; run two nodes or \
                 more, with a replication-factor of 2",
            ),
            (
                copies > 1 && !is("strong-consistency", "true"),
                Risk,
                "can lose writes when a split cluster heals; strong-consistency rules that out",
            ),
            (
                is("nsup-period", "0") && !is("allow-ttl-without-nsup", "true"),
                Risk,
                "allows no expiry, so an update with a ttl is refused, and a deleted record's \
                 fence stays for good; set nsup-period",
            ),
            (
                number("default-ttl") > 0,
                Risk,
                "lets new records expire, and their fences with them; set default-ttl to 0 unless \
                 that is meant",
            ),
            (
                EVICTIONS.into_iter().any(|name| number(name) > 0),
                Risk,
                "evicts records that have an expiry, and their fences with them; set \
                 evict-used-pct and evict-indexes-memory-pct to 0",
            ),
        ];
        let finding = |(_, severity, what)| {
            Finding::new(severity, "namespace", format_args!("{} {what}", self.settings.namespace))
        };
        cases.into_iter().filter(|case| case.0).map(finding).collect()
    }

    /// A node judges the login's rights before the filter, which no record passes.
    async fn try_set(&self, cluster: &Cluster, set: &str) -> Result<(), String> {
        let key = self.key(&RecordId::new(set, "coalescer check")).map_err(|it| it.to_string())?;
        let policy = BatchWritePolicy {
            record_exists_action: RecordExistsAction::UpdateOnly,
            filter_expression: Some(exp::bool_val(false)),
            ..self.settings.write.clone()
        };
        let write = BatchOperation::write(&policy, key.clone(), vec![operations::touch()]);
        let read = cluster.read(&self.settings.batch, &[(&key, Bins::None)]).await;
        let written = cluster.send(&self.settings.batch, vec![write]).await;
        read.into_iter().chain(written).try_for_each(|(verdict, _)| match verdict {
            Verdict::Failed(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => Err(why),
            _ => Ok(()),
        })?;
        cluster.limits(|limits| limits.check_set(set)).map_err(|why| why.to_string())?;
        for node in cluster.client.nodes() {
            let command = format!("sets/{}/{set}", self.settings.namespace);
            if is_full(&info(&node, &command).await.unwrap_or_default()) {
                return Err(
                    "its set is at stop-writes-count or stop-writes-size; raise that".into()
                );
            }
        }
        Ok(())
    }
}

fn judged(subject: &str, tried: Result<(), String>) -> Finding {
    match tried {
        Ok(()) => Finding::new(Fine, subject, "its set can be read and written"),
        Err(why) => Finding::new(Failure, subject, why),
    }
}

/// Reads a set's `name=value:name=value;`.
fn is_full(reply: &str) -> bool {
    let pairs = reply.split([':', ';']).filter_map(|pair| pair.split_once('='));
    let numbers: HashMap<_, u64> =
        pairs.filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect();
    [("objects", "stop-writes-count"), ("data_used_bytes", "stop-writes-size")].iter().any(
        |(used, most)| {
            numbers.get(most).is_some_and(|most| *most > 0 && numbers.get(used) >= Some(most))
        },
    )
}
