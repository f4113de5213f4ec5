//! The connected cluster: what its namespace allows, and which node is master of each partition.

use std::{collections::HashMap, ops::Deref, sync::Arc, time::Duration};

use aerospike::{Client, ClientPolicy, Host, Node};
use base64::prelude::{BASE64_STANDARD, Engine};
use coalescer_model::{Error, Result};
use coalescer_support::Relearning;
use futures::{FutureExt, future::join_all};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{OnceCell, OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::Instant,
};

use crate::{codes::explain_connect, info::info, limits::Limits, settings::Settings};

const PARTITIONS: usize = 4096;
/// How long the limits are believed while nothing is refused.
const LIMITS_KEPT: Duration = Duration::from_secs(5);

/// Connects on first use.
#[derive(Default)]
pub struct Lazy {
    cluster: OnceCell<Arc<Cluster>>,
    failure: Mutex<Option<(Instant, Error)>>,
}

impl Lazy {
    pub fn get(&self) -> Option<&Arc<Cluster>> {
        self.cluster.get()
    }

    /// Those who waited behind an attempt share its failure, or each would wait for its own.
    pub async fn connect(&self, settings: &Settings) -> Result<&Arc<Cluster>> {
        let asked = Instant::now();
        let attempt = async || {
            if let Some((_, error)) = self.failure.lock().clone().filter(|(at, _)| *at > asked) {
                return Err(error);
            }
            let cluster = Cluster::connect(settings).await;
            cluster
                .inspect_err(|error| *self.failure.lock() = Some((Instant::now(), error.clone())))
        };
        self.cluster.get_or_try_init(attempt).await
    }
}

/// A client that is closed when dropped. It would go on tending the cluster for ever.
pub struct Connected(Client);

impl Connected {
    pub async fn to(policy: &ClientPolicy, hosts: &Vec<Host>) -> Result<Self> {
        Client::new(policy, hosts).await.map(Self).map_err(|error| explain_connect(&error))
    }
}

impl Deref for Connected {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.0.close().now_or_never();
    }
}

pub struct Cluster {
    pub client: Connected,
    namespace: String,
    limits: RwLock<Limits>,
    limits_due: Mutex<Instant>,
    relearning: Relearning,
    relearning_sets: Relearning,
    masters: Arc<Mutex<Masters>>,
    reads: Mutex<HashMap<u64, Arc<Semaphore>>>,
    reads_per_node: usize,
    parts: Semaphore,
}

/// The client has such a map too, but keeps it private.
struct Masters {
    by_partition: Vec<u64>,
    /// The version of each node's partitions that was last asked for.
    generations: HashMap<String, isize>,
}

impl Cluster {
    async fn connect(settings: &Settings) -> Result<Arc<Self>> {
        let client = Connected::to(&settings.client, &settings.hosts).await?;
        let (nodes, namespace) = (client.nodes(), &settings.namespace);
        let node = nodes.first().ok_or_else(|| Error::unavailable("Aerospike: no node answers"))?;
        let namespaces = info(node, "namespaces").await?;
        if !namespaces.split(';').any(|name| name == namespace) {
            return Err(Error::config(format_args!(
                "sink: the cluster has no namespace {namespace:?}; it has {namespaces:?}"
            )));
        }
        if settings.section.durable_delete && info(node, "edition").await?.contains("Community") {
            return Err(Error::config("aerospike.durable_delete needs the Enterprise Edition"));
        }
        let masters = Masters { by_partition: vec![0; PARTITIONS], generations: HashMap::new() };
        let cluster = Self {
            client,
            namespace: namespace.clone(),
            limits: Limits::learn(&nodes, namespace, true).await?.into(),
            limits_due: (Instant::now() + LIMITS_KEPT).into(),
            relearning: Relearning::default(),
            relearning_sets: Relearning::default(),
            masters: Arc::new(masters.into()),
            reads: Mutex::default(),
            reads_per_node: (settings.section.max_connections as usize / 2).max(1),
            parts: Semaphore::new((settings.section.max_connections as usize / 4).max(1)),
        };
        join_all(cluster.refreshes()).await;
        if settings.section.warm_up {
            let calls =
                |node| (0..settings.section.min_connections).map(move |_| info(node, "build"));
            join_all(nodes.iter().map(|node| &**node).flat_map(calls)).await;
        }
        Ok(Arc::new(cluster))
    }

    pub fn limits<T>(&self, look: impl FnOnce(&Limits) -> T) -> T {
        look(&self.limits.read())
    }

    /// Says whether the limits are now up to date.
    pub async fn relearn(&self) -> bool {
        self.relearning.run(self.learn(false)).await
    }

    /// Also finds out whether there is room for another set.
    pub async fn relearn_sets(&self) -> bool {
        self.relearning_sets.run(self.learn(true)).await
    }

    async fn learn(&self, with_sets: bool) -> Result<()> {
        let with_sets = with_sets || self.limits(Limits::are_sets_used_up);
        let learned = Limits::learn(&self.client.nodes(), &self.namespace, with_sets).await?;
        *self.limits.write() = learned;
        Ok(())
    }

    /// Follows moved partitions and changed limits, without delaying the caller.
    pub fn refresh_in_background(self: &Arc<Self>) {
        self.refreshes().into_iter().for_each(|task| drop(tokio::spawn(task)));
        let mut due = self.limits_due.lock();
        if *due <= Instant::now() {
            *due = Instant::now() + LIMITS_KEPT;
            let cluster = self.clone();
            tokio::spawn(async move { cluster.relearn().await });
        }
    }

    /// Reads take at most half of a node's connections, so that flushes always find one.
    pub async fn turn_to_read(&self, key: &aerospike::Key) -> Option<OwnedSemaphorePermit> {
        let (node, new) = (self.master(key), || Arc::new(Semaphore::new(self.reads_per_node)));
        let turns = self.reads.lock().entry(node).or_insert_with(new).clone();
        turns.acquire_owned().await.ok()
    }

    /// Calls for chunked values, which may go to any node, take at most a quarter.
    pub async fn turn_for_parts(&self) -> Option<SemaphorePermit<'_>> {
        self.parts.acquire().await.ok()
    }

    pub fn master(&self, key: &aerospike::Key) -> u64 {
        self.masters.lock().by_partition[key.partition_id()]
    }

    /// A task for each node whose partitions have changed.
    fn refreshes(&self) -> Vec<impl Future<Output = ()> + use<>> {
        let mut nodes = self.client.nodes();
        let generations = &mut self.masters.lock().generations;
        nodes.retain(|node| {
            let generation = node.partition_generation();
            generations.insert(node.name().into(), generation) != Some(generation)
        });
        nodes
            .into_iter()
            .map(|node| refresh(node, format!("{}:", self.namespace), self.masters.clone()))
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
