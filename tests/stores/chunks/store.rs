//! A real store, seen from outside: which parts it holds, and until when.

use std::collections::BTreeSet;

use aerospike::{Bins, PartitionFilter, QueryPolicy, Statement};
use coalescer::{RecordId, Timestamp, Update, Value};
use futures::TryStreamExt;

use crate::{
    aerospike::{CLUSTER, Outsider},
    common::servers::*,
    sender::Sender,
    shared::fresh,
};

pub const TOML: &str = "[tables.docs]\nchunk_above = '4KiB'";
pub const PART: usize = 128_000;

pub enum Store {
    Redis(Redis),
    Cluster(RedisCluster),
    /// With the parts that earlier runs have left.
    Aerospike(Box<Outsider>, BTreeSet<[u8; 20]>, #[allow(dead_code)] Turn),
}

type Turn = tokio::sync::MutexGuard<'static, ()>;

const NO_SYNC: [&str; 2] = ["--appendfsync", "no"];

impl Store {
    pub async fn redis() -> Self {
        Self::Redis(Redis::start(&NO_SYNC))
    }

    pub async fn redis_cluster() -> Self {
        let cluster = RedisCluster::start();
        cluster.0.iter().for_each(|node| node.run::<()>("CONFIG SET appendfsync no"));
        Self::Cluster(cluster)
    }

    pub async fn aerospike() -> Self {
        let (turn, outsider) = (CLUSTER.lock().await, Outsider::connect().await);
        let earlier = scan(&outsider).await.into_iter().map(|(digest, _)| digest).collect();
        Self::Aerospike(outsider.into(), earlier, turn)
    }

    pub fn url(&self) -> String {
        match self {
            Self::Redis(redis) => redis.url(),
            Self::Cluster(cluster) => cluster.url(),
            Self::Aerospike(..) => aerospike_url(),
        }
    }

    /// The second in which each part and each list of parts expires, or `i64::MAX`.
    pub async fn cells(&self) -> Vec<i64> {
        let of_node = |node: &Redis| {
            let keys = node.run::<Vec<String>>("KEYS *~parts*");
            let seconds = keys.into_iter().map(|key| node.try_run(&["EXPIRETIME", &key]).unwrap());
            // One may have gone since it was listed.
            Vec::from_iter(
                seconds.filter(|&at| at != -2).map(|at| if at < 0 { i64::MAX } else { at }),
            )
        };
        match self {
            Self::Redis(redis) => of_node(redis),
            Self::Cluster(cluster) => cluster.0.iter().flat_map(of_node).collect(),
            Self::Aerospike(outsider, earlier, _) => {
                let all = scan(outsider).await.into_iter();
                all.filter(|(digest, _)| !earlier.contains(digest)).map(|(_, at)| at).collect()
            }
        }
    }

    /// What stands in the field `body`.
    pub async fn manifest(&self, id: &RecordId) -> String {
        let name = format!("docs:{}", key_of(id));
        let read = |node: &Redis| node.try_run::<String>(&["HGET", &name, "body"]).ok();
        match self {
            Self::Redis(redis) => read(redis).unwrap(),
            Self::Cluster(cluster) => cluster.0.iter().find_map(read).unwrap(),
            Self::Aerospike(outsider, ..) => {
                outsider.get(&outsider.key("docs", key_of(id))).await.unwrap().bins["body"]
                    .to_string()
            }
        }
    }

    /// Removes a part, as an eviction would.
    pub async fn lose(&self, id: &RecordId, cell: &str) {
        let name = format!("{{docs:{}}}~{cell}", key_of(id));
        let removes = |node: &Redis| node.try_run::<i64>(&["DEL", &name]).ok() == Some(1);
        assert!(match self {
            Self::Redis(redis) => removes(redis),
            Self::Cluster(cluster) => cluster.0.iter().any(removes),
            Self::Aerospike(outsider, ..) => {
                let key = cell_key(outsider, key_of(id), cell);
                outsider.client.delete(&Default::default(), &key).await.unwrap()
            }
        });
    }
}

fn key_of(id: &RecordId) -> &str {
    let coalescer::Key::Text(key) = &id.key else { panic!("{id:?}") };
    key
}

pub fn cell_key(outsider: &Outsider, key: &str, cell: &str) -> aerospike::Key {
    let digest = hex::encode(outsider.key("docs", key).digest());
    outsider.key("coalescer_parts", format!("{digest}~{cell}"))
}

async fn scan(outsider: &Outsider) -> Vec<([u8; 20], i64)> {
    let any = outsider.key("coalescer_parts", 0);
    let statement = Statement::new(any.namespace(), any.set_name(), Bins::None);
    let policy = QueryPolicy::default();
    let records = outsider.client.query(&policy, PartitionFilter::all(), statement).await.unwrap();
    let cell = |record: aerospike::Record| {
        let at = match record.expiration() {
            0 => i64::MAX,
            at => aerospike::CITRUSLEAF_EPOCH_UNIX_SECS as i64 + i64::from(at),
        };
        (record.key.unwrap().digest(), at)
    };
    records.into_stream().map_ok(cell).try_collect().await.unwrap()
}

pub fn record() -> RecordId {
    RecordId::new("docs", fresh("k"))
}

/// Text in which no two parts are alike, nor any two versions.
pub fn text(version: u32, bytes: usize) -> Value {
    let lines = (0..bytes.div_ceil(1000))
        .map(|line| format!("{:é<500}", format!("{version:09} {line:010}")));
    let mut text = String::from_iter(lines.map(|line| line + "0123456789abcdefghij"));
    text.truncate(text.floor_char_boundary(bytes));
    text.into()
}

/// Looks at one record through a sink of its own.
pub struct Witness<'a> {
    store: &'a Store,
    sender: Sender,
}

impl<'a> Witness<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, sender: Sender::new(&store.url(), TOML) }
    }

    /// The field `body`, which must be whole, with no part that expires before the record.
    pub async fn body(&self, id: &RecordId) -> Option<Value> {
        let record = self.sender.sink.read(id, &[]).await.unwrap().record;
        let deadline = record.expires_at().map_or(i64::MAX, Timestamp::as_second);
        let cells = self.store.cells().await;
        let lasting = cells.iter().filter(|&&at| at >= deadline.saturating_sub(1)).count();
        assert!(lasting >= needed(&record), "{cells:?} for a record that ends at {deadline}");
        record.get("body").cloned()
    }

    /// The store holds this record's parts and no others, and they expire with it.
    pub async fn assert_tidy(&self, id: &RecordId) {
        let record = self.sender.sink.read(id, &[]).await.unwrap().record;
        let deadline = record.expires_at().map_or(i64::MAX, Timestamp::as_second);
        let cells = self.store.cells().await;
        assert_eq!(cells.len(), needed(&record), "{cells:?}");
        assert!(cells.iter().all(|at| (-1..30).contains(&(at - deadline))), "{cells:?} {deadline}");
    }

    pub async fn send(&mut self, update: Update) {
        assert_eq!(self.sender.send(update).await, coalescer::sink::Outcome::Applied);
    }

    pub async fn delete(&mut self, id: &RecordId) {
        self.send(Update::new(id).delete()).await;
        assert_eq!(self.store.cells().await, [0; 0]);
    }
}

/// The parts of its large values, and the list of those.
fn needed(record: &coalescer::Record) -> usize {
    let parts = |(_, value): (_, &Value)| {
        let bytes = match value {
            Value::Text(text) => text.as_bytes(),
            Value::Bytes(bytes) => bytes,
            _ => return 0,
        };
        let is_chunked = bytes.len() > 4096 || bytes.starts_with(b"coalescer1:parts:");
        if is_chunked { bytes.len().div_ceil(PART) } else { 0 }
    };
    let parts: usize = record.fields().map(parts).sum();
    parts + usize::from(parts > 0)
}
