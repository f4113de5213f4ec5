//! The connected cluster: what its namespace allows, and which node is master of each partition.

use std::{collections::HashMap, sync::Arc};

use aerospike::{AdminPolicy, Client, Node};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::join_all;
use parking_lot::Mutex;

use super::{codes::describe, settings::Settings};
use crate::{Error, Result};

const PARTITIONS: usize = 4096;

pub struct Cluster {
    pub client: Client,
    pub allows_ttl: bool,
    pub max_record_bytes: Option<usize>,
    masters: Arc<Mutex<Masters>>,
}

/// The client has such a map too, but keeps it private.
struct Masters {
    by_partition: Vec<u64>,
    /// The version of each node's partitions that was last asked for.
    generations: HashMap<String, isize>,
}

async fn info(node: &Node, command: &str) -> Result<String> {
    let replies = node.info(&AdminPolicy::default(), &[command]).await;
    let replies = replies.map_err(|error| Error::unavailable(describe(&error)))?;
    Ok(replies.get(command).cloned().unwrap_or_default())
}

impl Cluster {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        let client = Client::new(&settings.client, &settings.hosts).await;
        let client = client.map_err(|error| Error::unavailable(describe(&error)))?;
        let masters = Masters { by_partition: vec![0; PARTITIONS], generations: HashMap::new() };
        let mut cluster = Self {
            client,
            allows_ttl: true,
            max_record_bytes: None,
            masters: Arc::new(masters.into()),
        };
        let (nodes, namespace) = (cluster.client.nodes(), &settings.namespace);
        let node = nodes.first().ok_or_else(|| Error::unavailable("Aerospike: no node answers"))?;
        if !info(node, "namespaces").await?.split(';').any(|name| name == namespace) {
            return Err(Error::config(format_args!(
                "sink: the cluster has no namespace {namespace:?}"
            )));
        }
        if settings.section.durable_delete && info(node, "edition").await?.contains("Community") {
            return Err(Error::config("aerospike.durable_delete needs the Enterprise Edition"));
        }
        let config = info(node, &format!("namespace/{namespace}")).await?;
        let config: HashMap<_, _> =
            config.split(';').filter_map(|pair| pair.split_once('=')).collect();
        cluster.allows_ttl = config.get("nsup-period") != Some(&"0")
            || config.get("allow-ttl-without-nsup") == Some(&"true");
        cluster.max_record_bytes =
            config.get("max-record-size").and_then(|it| it.parse().ok()).filter(|&it| it > 0);
        join_all(cluster.refreshes(namespace)).await;
        if settings.section.warm_up {
            let calls =
                |node| (0..settings.section.min_connections).map(move |_| info(node, "build"));
            join_all(nodes.iter().map(|node| &**node).flat_map(calls)).await;
        }
        Ok(cluster)
    }

    pub fn master(&self, key: &aerospike::Key) -> u64 {
        self.masters.lock().by_partition[key.partition_id()]
    }

    /// A task for each node whose partitions have changed.
    pub fn refreshes(&self, namespace: &str) -> Vec<impl Future<Output = ()> + use<>> {
        let mut nodes = self.client.nodes();
        let generations = &mut self.masters.lock().generations;
        nodes.retain(|node| {
            let generation = node.partition_generation();
            generations.insert(node.name().into(), generation) != Some(generation)
        });
        nodes
            .into_iter()
            .map(|node| refresh(node, format!("{namespace}:"), self.masters.clone()))
            .collect()
    }
}

/// The reply is `namespace:regime,copies,master bitmap,replica bitmaps;` for each namespace.
async fn refresh(node: Arc<Node>, prefix: String, masters: Arc<Mutex<Masters>>) {
    let reply = info(&node, "replicas").await.unwrap_or_default();
    let bitmap = reply.split(';').find_map(|entry| entry.strip_prefix(&prefix)?.split(',').nth(2));
    let mut masters = masters.lock();
    let Some(bitmap) = bitmap.and_then(|bitmap| BASE64_STANDARD.decode(bitmap).ok()) else {
        masters.generations.remove(node.name());
        return;
    };
    let id = xxhash_rust::xxh3::xxh3_64(node.name().as_bytes());
    let bits = bitmap.iter().flat_map(|byte| (0..8).map(move |bit| byte & (0x80 >> bit) != 0));
    masters
        .by_partition
        .iter_mut()
        .zip(bits)
        .filter(|(_, is_own)| *is_own)
        .for_each(|(master, _)| *master = id);
}

impl Drop for Cluster {
    /// The client would go on tending the cluster for ever.
    fn drop(&mut self) {
        use futures::FutureExt;
        self.client.close().now_or_never();
    }
}
