//! Aerospike, on the cluster that `COALESCER_TEST_AEROSPIKE` names. Its namespace must allow expiry.

use std::collections::BTreeMap;

use aerospike::{Bin, Bins, Client, Expiration, Key, ReadPolicy, Value, WritePolicy};
use coalescer::{Ack, Decimal, ErrorKind, RecordId, Timestamp, Update};
use serde_json::json;

use crate::{
    common::{servers::aerospike_url as url, *},
    shared::{self, Traffic, fresh, open},
};

/// Another application on the same cluster.
pub struct Outsider {
    pub client: Client,
    namespace: String,
}

impl Outsider {
    pub async fn connect() -> Self {
        let url = url();
        let (hosts, namespace) = url.trim_start_matches("aerospike://").split_once('/').unwrap();
        Self {
            client: Client::new(
                &aerospike::ClientPolicy { max_error_rate: 0, ..Default::default() },
                &hosts,
            )
            .await
            .unwrap(),
            namespace: namespace.into(),
        }
    }

    pub fn key(&self, set: &str, key: impl Into<Value>) -> Key {
        Key::new(&self.namespace, set, key.into()).unwrap()
    }

    pub async fn get(&self, key: &Key) -> Option<aerospike::Record> {
        self.client.get(&ReadPolicy::default(), key, Bins::All).await.ok()
    }

    /// Over all nodes: reads of single records, alone or in a batch, and those that found nothing.
    async fn reads(&self) -> u64 {
        let (command, mut reads) = (format!("namespace/{}", self.namespace), 0);
        for node in self.client.nodes() {
            let info = node.info(&Default::default(), &[&command]).await.unwrap();
            let pairs = info[&command].split(';').filter_map(|pair| pair.split_once('='));
            let counts = pairs.filter(|(name, _)| {
                name.ends_with("read_success") || name.ends_with("read_not_found")
            });
            reads += counts.map(|(_, count)| count.parse::<u64>().unwrap()).sum::<u64>();
        }
        reads
    }
}

/// The tests share one cluster, whose counts and health some of them depend on.
pub static CLUSTER: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[test]
#[ignore = "needs Aerospike"]
async fn it_conforms_and_benches() {
    let _turn = CLUSTER.lock().await;
    shared::conforms(&url()).await;
    shared::benches(&url());
}

#[test]
#[ignore = "needs Aerospike and the access log"]
async fn it_gives_the_access_logs_records() {
    let _turn = CLUSTER.lock().await;
    shared::gives_the_access_logs_records(&url()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn it_holds_large_records() {
    let _turn = CLUSTER.lock().await;
    shared::holds_large_records(&url(), 1_000_000).await;
}

#[test]
#[ignore = "needs Aerospike"]
async fn every_operation_but_delete_and_take_goes_without_a_read() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (Outsider::connect().await, fresh("k"));
    let (coalescer, _data) = open(&url(), "").await;
    let reads = outsider.reads().await;
    for path in [|name: &str| coalescer::Path::from(name), |name: &str| ("map", 7, name).into()] {
        for round in 1..=3 {
            let update = Update::new(&key)
                .incr(path("int"), 2)
                .max(path("top"), round)
                .set_if_absent(path("first"), round);
            let update = update.incr(
                path("mixed"),
                if round == 2 { 0.5.into() } else { coalescer::Value::Int(1) },
            );
            let update =
                update.incr(path("money"), Decimal::new(5, 3 - round)).set(path("text"), "x");
            let update =
                update.min(path("time"), Timestamp::from_second((9 - round).into()).unwrap());
            let update =
                update.append_capped(path("list"), [round], 2).add(path("set"), [round, 1]);
            let update = if round == 1 {
                update.add(path("gone"), [1])
            } else {
                update.remove(path("gone"), [1])
            };
            coalescer.write(update.ttl_if_none(HOUR)).await.unwrap();
        }
    }
    assert_eq!(outsider.reads().await, reads);
    let mut expected = json!({"int": 6, "top": 3, "first": 1, "mixed": 2.5, "money": {"$decimal": "5.55"}, "text": "x",
        "time": {"$time": "1970-01-01T00:00:06Z"}, "list": [2, 3], "set": [1, 2, 3]});
    expected["map"] = json!({"7": expected});
    assert_eq!(fields(&coalescer, &key).await, expected);
    assert!(outsider.reads().await > reads);
}

#[test]
#[ignore = "needs Aerospike"]
async fn existing_records_keep_their_native_types_keys_and_expiry() {
    let _turn = CLUSTER.lock().await;
    let (outsider, number) = (Outsider::connect().await, fastrand::i64(..));
    let (coalescer, _data) =
        open(&url(), "[tables.ads]\nsend_key = true\n[aerospike]\nfence_bin = 'cf'").await;
    let nested = |views: Value| Value::SortedMap(BTreeMap::from([(Value::Int(8457), views)]));
    let blob = number.to_le_bytes().to_vec();
    for (key, id) in [
        (outsider.key("ads", number), RecordId::new("ads", number)),
        (outsider.key("ads", blob.clone()), RecordId::new("ads", blob)),
    ] {
        let place = Value::GeoJson(r#"{"type":"Point","coordinates":[1,2]}"#.into());
        let bins = [
            Bin::new("n", 1.into()),
            Bin::new("views", nested(1.into())),
            Bin::new("place", place.clone()),
        ];
        let policy =
            WritePolicy { expiration: Expiration::Seconds(3600), ..WritePolicy::default() };
        outsider.client.put(&policy, &key, &bins).await.unwrap();
        let before = outsider.get(&key).await.unwrap();
        coalescer.write(incr(&id, 1).incr(("views", 8457), 1.5)).await.unwrap();
        assert!(coalescer.take(&id, "n", 1).await.unwrap());
        let after = outsider.get(&key).await.unwrap();
        assert_eq!(
            [&after.bins["n"], &after.bins["views"], &after.bins["place"]],
            [&1.into(), &nested(2.5.into()), &place]
        );
        assert!(after.expiration() == before.expiration() && after.bins.contains_key("cf"));
        let mut has_key = ReadPolicy::default();
        has_key.base_policy.filter_expression = Some(aerospike::expressions::key_exists());
        outsider.client.get(&has_key, &key, Bins::None).await.unwrap();
    }
}

#[test]
#[ignore = "needs Aerospike"]
async fn what_it_cannot_hold_is_refused_or_a_dead_letter_for_its_field() {
    let _turn = CLUSTER.lock().await;
    let (coalescer, _data) = open(&url(), "[tables.packed]\ncompress_above = 1000").await;
    let key = fresh("k");
    let (new, noise) = (
        || Update::new(&key),
        |len| Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(len)),
    );
    let refused = [
        (new().incr("sixteen_letters_", 1), "15 bytes"),
        (new().incr("_fence", 1), "the fence"),
        (new().incr("n", 1).table("s".repeat(64)), "63 bytes"),
        (new().ttl(HOUR * 24 * 366 * 10), "ten years"),
        (
            new().set("photo", noise(2 << 20)).table("packed"),
            "field \"photo\": 2097152 bytes do not fit",
        ),
    ];
    for (update, message) in refused {
        let error = coalescer.write(update).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(message),
            "{error}"
        );
    }
    coalescer.write(new().set("a", noise(700_000))).await.unwrap();
    let results = coalescer.write_batch([new().set("b", noise(700_000)), incr(&key, 1)]).await;
    assert!(
        results[0].as_ref().unwrap_err().to_string().contains("max-record-size")
            && results[1].is_ok()
    );
    coalescer.write(new().set("c", true)).await.unwrap();
    coalescer.write(new().delete()).await.unwrap();
}

#[test]
#[ignore = "needs Aerospike"]
async fn a_delete_leaves_the_fence_for_a_while_unless_it_is_plain_and_old_writers_are_pruned() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (Outsider::connect().await, fresh("k"));
    let (coalescer, _data) = open(&url(), "[tables.plain]\nplain_delete = true").await;
    let [kept, plain] = ["records", "plain"].map(|set| outsider.key(set, &*key));
    let silent = Value::SortedMap(BTreeMap::from([(
        7.into(),
        Value::List(vec![1_000_000.into(), 5.into()]),
    )]));
    outsider
        .client
        .put(&WritePolicy::default(), &kept, &[Bin::new("_fence", silent)])
        .await
        .unwrap();
    coalescer.write_atomic([incr(&key, 1), incr(&key, 1).table("plain")]).await.unwrap();
    assert!(!outsider.get(&kept).await.unwrap().bins["_fence"].to_string().contains("1000000,"));
    coalescer
        .write_atomic([Update::new(&key).delete(), Update::new(&key).delete().table("plain")])
        .await
        .unwrap();
    let left = outsider.get(&kept).await.unwrap();
    assert!(
        left.bins.len() == 1
            && left.time_to_live() > Some(HOUR * 24 * 7)
            && outsider.get(&plain).await.is_none()
    );
    coalescer.write(incr(&key, 1)).await.unwrap();
    assert_eq!(outsider.get(&kept).await.unwrap().time_to_live(), None);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn fifty_instances_on_one_record_reach_the_exact_total() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (Outsider::connect().await, fresh("k"));
    let instance = async |_| {
        let (coalescer, _data) = open(&url(), "").await;
        for _ in 0..200 {
            coalescer.with_ack(Ack::Durable).write(incr(&key, 1)).await.unwrap();
        }
        coalescer.shutdown(ms(60_000)).await.unwrap();
    };
    futures::future::join_all((0..50).map(instance)).await;
    let key = outsider.key("records", &*key);
    let size = [aerospike::operations::exp::read_exp(
        "size",
        aerospike::expressions::record_size(),
        Default::default(),
    )];
    let size = outsider.client.operate(&WritePolicy::default(), &key, &size).await.unwrap();
    println!("the record with fifty writers in its fence takes {} bytes", size.bins["size"]);
    assert!(size.bins["size"] < Value::Int(1200));
    assert_eq!(outsider.get(&key).await.unwrap().bins["n"], Value::Int(10_000));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike, and commands that pause and resume one of its nodes"]
async fn a_paused_node_stops_no_other_and_loses_nothing() {
    let _turn = CLUSTER.lock().await;
    let run = |name| {
        let command = std::env::var(name).unwrap_or_else(|_| panic!("{name} is needed"));
        assert!(
            std::process::Command::new("sh").args(["-c", &command]).status().unwrap().success()
        );
    };
    let (coalescer, _data) = open(&url(), "").await;
    let traffic = Traffic::start(&coalescer);
    traffic.await_progress().await;
    run("COALESCER_TEST_AEROSPIKE_PAUSE");
    let went_on = tokio::time::timeout(ms(30_000), async {
        traffic.await_error("Aerospike").await;
        traffic.await_progress().await;
    });
    let went_on = went_on.await;
    run("COALESCER_TEST_AEROSPIKE_RESUME");
    went_on.unwrap();
    outlast(ms(8000)).await;
    traffic.check_totals().await;
}

#[test]
#[ignore = "needs Aerospike"]
async fn odd_patches_and_other_programs_records_are_stored_or_rejected_and_never_stuck() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (Outsider::connect().await, fresh("k"));
    let (coalescer, _data) = open(&url(), "").await;
    coalescer.write(Update::new(&key).delete()).await.unwrap();
    let (policy, own) = (
        WritePolicy { expiration: Expiration::Seconds(3600), ..WritePolicy::default() },
        outsider.key("records", &*key),
    );
    outsider.client.put(&policy, &own, &[Bin::new("best", f64::INFINITY.into())]).await.unwrap();
    coalescer.write(incr(&key, 1).append("list", [1, 2, 3])).await.unwrap();
    assert!(outsider.get(&own).await.unwrap().time_to_live().is_some_and(|ttl| ttl <= HOUR));
    coalescer.write(Update::new(&key).append_capped("list", [0; 0], 1)).await.unwrap();
    assert_eq!(outsider.get(&own).await.unwrap().bins["list"], Value::List(vec![3.into()]));
    assert_eq!(
        coalescer.write(Update::new(&key).min("best", 5)).await.unwrap_err().kind(),
        ErrorKind::Rejected
    );

    let (config, _data) = shared::config(&url(), "[tables.records]\non_reject = 'record'");
    let whole = coalescer::Builder::from(config).open().await.unwrap().with_ack(Ack::Stored);
    let wide = (0..70_000).fold(Update::new(&key), |update, n| update.set(format!("f{n}"), 1));
    assert_eq!(whole.write(wide).await.unwrap_err().kind(), ErrorKind::Rejected);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn key_busy_counts_as_busy_and_outside_writers_starve_no_take() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (std::sync::Arc::new(Outsider::connect().await), fresh("k"));
    let (coalescer, _data) = open(&url(), "max_window = '20ms'").await;
    let mut others = tokio::task::JoinSet::new();
    for _ in 0..96 {
        let (outsider, key) = (outsider.clone(), outsider.key("records", &*key));
        others.spawn(async move {
            loop {
                let _ = outsider
                    .client
                    .add(&WritePolicy::default(), &key, &[Bin::new("views", 1.into())])
                    .await;
            }
        });
    }
    until("key busy", async || {
        coalescer.write(incr(&key, 1)).await.unwrap();
        coalescer.stats().busy >= 5
    })
    .await;
    until("all are taken", async || !coalescer.take(&key, "n", 1).await.unwrap()).await;
    let stats = coalescer.stats();
    assert_eq!(
        (stats.in_doubt, stats.open_breakers, count(&coalescer, &key).await),
        (0, 0, Some(0))
    );
}
