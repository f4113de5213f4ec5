//! What the nodes allow. An operator can change most of it while they run.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use aerospike::Node;
use coalescer_model::{
    Append, Error, Expiry, Op, Patch, Rejection, Result, sink::cells::is_chunked,
};
use coalescer_support::clock::wall_clock;
use futures::future::join_all;

use crate::{
    info::{info, pairs},
    value,
};

pub const LONGEST_TTL_SECONDS: i64 = 315_360_000;
const LARGEST_RECORD: usize = 8 << 20;
const MOST_SETS: usize = 4095;

pub struct Limits {
    pub allows_ttl: bool,
    pub batch_rows: usize,
    record_bytes: usize,
    /// Once a node has no room for another set, the names of those that it has.
    only_sets: Option<HashSet<String>>,
}

/// While no node has been reached.
impl Default for Limits {
    fn default() -> Self {
        Self {
            allows_ttl: true,
            batch_rows: usize::MAX,
            record_bytes: LARGEST_RECORD,
            only_sets: None,
        }
    }
}

impl Limits {
    /// Each node has settings of its own, and the strictest of those that answer count.
    /// The list of sets may take a megabyte, so it is read only on request.
    pub async fn learn(nodes: &[Arc<Node>], namespace: &str, with_sets: bool) -> Result<Self> {
        let answers = join_all(nodes.iter().map(|node| Self::of(node, namespace, with_sets))).await;
        let strictest = answers.into_iter().flatten().reduce(Self::and);
        strictest.ok_or_else(|| Error::unavailable("Aerospike: no node answers"))
    }

    async fn of(node: &Node, namespace: &str, with_sets: bool) -> Result<Self> {
        let own = info(node, &format!("namespace/{namespace}")).await?;
        let service = info(node, "get-config:context=service").await?;
        let settings: HashMap<_, _> = pairs(&own).chain(pairs(&service)).collect();
        let limit = |name| settings.get(name)?.parse().ok().filter(|&limit: &usize| limit > 0);
        let mut sets = HashSet::new();
        if with_sets {
            let listed = info(node, &format!("sets/{namespace}")).await?;
            let names = listed.split(';').filter_map(|set| set.split(':').nth(1));
            sets.extend(names.filter_map(|name| name.strip_prefix("set=")).map(String::from));
        }
        Ok(Self {
            allows_ttl: settings.get("nsup-period") != Some(&"0")
                || settings.get("allow-ttl-without-nsup") == Some(&"true"),
            batch_rows: limit("batch-max-requests").unwrap_or(usize::MAX),
            record_bytes: limit("max-record-size").unwrap_or(LARGEST_RECORD),
            only_sets: (sets.len() >= MOST_SETS).then_some(sets),
        })
    }

    fn and(self, other: Self) -> Self {
        Self {
            allows_ttl: self.allows_ttl && other.allows_ttl,
            batch_rows: self.batch_rows.min(other.batch_rows),
            record_bytes: self.record_bytes.min(other.record_bytes),
            only_sets: self.only_sets.into_iter().chain(other.only_sets).reduce(|a, b| &a & &b),
        }
    }

    pub fn are_sets_used_up(&self) -> bool {
        self.only_sets.is_some()
    }

    /// Refuses what the namespace cannot hold.
    pub fn check(
        &self,
        table: &str,
        patch: &Patch,
        chunk_above: Option<u64>,
    ) -> Result<(), Rejection> {
        if patch.is_empty() {
            return Ok(());
        }
        self.check_set(table)?;
        self.check_expiry(patch)?;
        self.check_size(patch, chunk_above)
    }

    pub fn check_set(&self, table: &str) -> Result<(), Rejection> {
        if self.only_sets.as_ref().is_some_and(|sets| !sets.contains(table)) {
            return Err(Rejection::new(
                "the namespace is at Aerospike's limit of 4,095 sets, and each table is a set; \
                 use a table that exists, or another namespace",
            ));
        }
        Ok(())
    }

    pub fn check_expiry(&self, patch: &Patch) -> Result<(), Rejection> {
        let (Expiry::At(deadline) | Expiry::IfNone(deadline)) = patch.expiry else { return Ok(()) };
        let seconds = deadline.saturating_sub(wall_clock()) / 1000;
        if seconds > LONGEST_TTL_SECONDS {
            return Err(Rejection::new("Aerospike keeps no expiry beyond ten years"));
        }
        if seconds >= 0 && !self.allows_ttl {
            return Err(Rejection::new("the namespace allows no expiry; set its nsup-period"));
        }
        Ok(())
    }

    fn check_size(&self, patch: &Patch, chunk_above: Option<u64>) -> Result<(), Rejection> {
        let limit = self.record_bytes;
        let mut bytes = 0;
        if patch.weight() > limit {
            patch.each_op(|path, op| match op {
                Op::Set(value) | Op::SetIfAbsent(value)
                    if path.len() == 1 && chunk_above.is_some_and(|it| is_chunked(value, it)) => {}
                Op::Set(value) | Op::SetIfAbsent(value) => bytes += value::least_bytes(value),
                Op::Append(Append { items, .. }) => {
                    bytes += items.iter().map(value::least_bytes).sum::<usize>()
                }
                Op::Add(members) => {
                    bytes +=
                        members.into_iter().map(|it| value::least_bytes(&it.into())).sum::<usize>()
                }
                _ => {}
            });
        }
        if bytes > limit {
            let why = Rejection::new(format_args!(
                "{bytes} bytes do not fit a record: the namespace's max-record-size is {limit}"
            ));
            return Err(patch.sole_field().into_iter().fold(why, Rejection::at));
        }
        Ok(())
    }
}
