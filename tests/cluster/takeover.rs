//! Instances that die, stop, join or are paused, and Kafka that goes away.

use std::time::Instant;

use coalescer::{Client, ErrorKind, Update, Value};

use crate::{
    broker,
    common::{
        command,
        http::*,
        kafka::{Cluster, Kafka, Setup},
        resp::Front,
        *,
    },
    store,
};

const KEYS: i64 = 48;

async fn counts(client: &Client) -> Vec<i64> {
    let records = client.get_many(0..KEYS, &Default::default()).await.unwrap();
    records.iter().map(|it| it.as_ref().unwrap().int("n").unwrap()).collect()
}

async fn add_to_all(client: &Client, id: &str) -> usize {
    let results = client.write_batch((0..KEYS).map(|key| incr(key, 1).id(id))).await;
    results.into_iter().filter(|it| !it.as_ref().unwrap().duplicate).count()
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn all_that_is_pending_moves_with_its_shard() {
    let (kafka, (_store, sink)) = (broker(), store());
    // Each group of this update takes many records, and the journal is checkpointed several times.
    let keep = [("retention.ms", "-1"), ("max.message.bytes", "20000")];
    kafka.create("moves", 4, &keep);
    let toml = format!(
        "{sink}\nwindow = '1h'\nanswers = 'local'\nmax_journal = '64MiB'\nflush_size = '8MiB'\n\
         history = '0s'"
    );
    let mut cluster = Cluster::start(&kafka.url("moves"), 2, &toml);
    let client = cluster.client();
    client.write(Update::new("bad").set("n", "text")).await.unwrap();
    client.flush().await.unwrap();
    client.write(incr("bad", 1)).await.unwrap();
    client.flush().await.unwrap();
    assert_eq!(add_to_all(&client, "first").await, KEYS as usize);
    let large = |n: u8| Value::Bytes(vec![n; 300_000]);
    for n in 0..20 {
        client.write(Update::new("large").set("v", large(n))).await.unwrap();
    }
    let take = || Update::new(0).take("n", 1).id("take");
    assert_eq!(client.write(take()).await.unwrap().granted(), Some(true));
    let load = ["load", "-", "--resume", "log", "--key", "url", "--count", "n"];
    let rows = String::from_iter((1..KEYS).map(|key| format!("k{key}\n")));
    assert!(
        cluster.0[0].service.run(&load, &format!("url\n{rows}")).out.starts_with("47 accepted")
    );
    until("old records are deleted", async || (0..4).any(|it| kafka.span("moves", it).0 > 0)).await;

    // No instance that has seen any of this is left, and neither is its disk.
    let new = Front::start(&format!("service.journal = '{}'\n{toml}", kafka.url("moves")));
    cluster.0 = vec![new];
    let (killed, client) = (Instant::now(), cluster.client());
    assert_eq!(add_to_all(&client, "first").await, 0);
    println!("writes were taken again after {:?}", killed.elapsed());
    let again = client.write(take()).await.unwrap();
    assert_eq!((again.duplicate, again.granted()), (true, Some(true)));
    assert_eq!(counts(&client).await, Vec::from_iter((0..KEYS).map(|key| key.min(1))));
    assert!(client.get("large").await.unwrap().unwrap().get("v") == Some(&large(19)));
    assert_eq!(client.dead_letters(0, 9).await.unwrap().len(), 1);
    assert!(
        cluster.0[0].service.run(&load, &format!("url\n{rows}k1\n")).out.starts_with("1 accepted")
    );
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_planned_stop_and_a_new_instance_fail_no_write() {
    let (kafka, (_store, sink)) = (broker(), store());
    let mut cluster = Cluster::start(&kafka.url("planned"), 3, &sink);
    let workload = workload::Workload::start(cluster.client(), Some(cluster.0[0].port));
    for instance in [1, 2] {
        let rounds = workload.rounds();
        until("the writers go on", async || workload.rounds() > rounds + 20).await;
        tokio::task::block_in_place(|| {
            let service = &mut cluster.0[instance].service;
            service.terminate();
            assert!(service.wait().success() && service.log().contains("given up"));
            cluster.await_balance();
            cluster.0[instance].service.restart();
            cluster.await_balance();
        });
    }
    assert!(workload.check().await > 0);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn an_owner_that_was_paused_past_its_session_neither_acknowledges_nor_reads_for_itself() {
    let (kafka, (_store, sink)) = (broker(), store());
    let toml = format!("{sink}\nwindow = '1h'\nanswers = 'local'");
    let cluster = Cluster::start(&kafka.url("paused"), 2, &toml);
    let [paused, other] = [0, 1].map(|n| cluster.0[n].service.client());
    let limited =
        |key: i64| format!(r#"{{"key":{key},"incr":{{"n":1}},"limit":{{"n":{{"at_most":2}}}}}}"#);
    let charge_all = async |client: &Client| {
        let results = client
            .write_batch((0..KEYS).map(|key| Update::from_json(&limited(key)).unwrap()))
            .await;
        assert!(results.iter().all(|it| it.as_ref().unwrap().granted() == Some(true)));
    };
    charge_all(&paused).await;
    cluster.0[0].service.signal("STOP");
    until("the other has all", async || cluster.0[1].metric("served_shards") == 12.0).await;
    charge_all(&other).await;

    // These wait in its socket, so it takes them before it hears from Kafka.
    let port = cluster.0[0].service.port;
    let calls = (0..KEYS).map(async |key| {
        let (path, body) = (format!("GET /v1/records/records/{key}"), limited(key));
        tokio::join!(call(port, &path, "", ""), call(port, "POST /v1/updates", JSON, &body))
    });
    let wake = async {
        tokio::time::sleep(ms(300)).await;
        cluster.0[0].service.signal("CONT");
    };
    for (read, write) in tokio::join!(futures::future::join_all(calls), wake).0 {
        assert_eq!(read.json()["fields"]["n"], 2, "{read:?}");
        assert!(write.status >= 500 || write.json()["results"][0]["granted"] == false, "{write:?}");
    }
    cluster.await_balance();
    other.flush().await.unwrap();
    assert_eq!(counts(&paused).await, [2; KEYS as usize]);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn while_kafka_is_away_writes_get_a_retryable_error() {
    let (kafka, (_store, sink)) = (Kafka::start(Setup::default()), store());
    let cluster = Cluster::start(&kafka.url("away"), 1, &format!("{sink}\nwindow = '1h'"));
    let (client, service) = (cluster.client(), &cluster.0[0].service);
    add_to_all(&client, "before").await;
    let broker = &kafka.brokers[0].as_ref().unwrap().0;
    command::signal(broker, "STOP");
    let during = tokio::spawn({
        let client = client.clone();
        async move { client.write_batch((0..KEYS).map(|key| incr(key, 1))).await }
    });
    outlast(ms(2000)).await;
    let refused =
        call(service.port, "POST /v1/updates?max_wait=0", JSON, r#"{"key":1,"incr":{"n":1}}"#)
            .await;
    assert!(refused.status == 503 && refused.head.contains("retry-after"), "{refused:?}");
    until("it turns unready", async || service.fetch("/readyz").0 == 503).await;
    let error = client.instances().next().unwrap().1.write(incr(1, 1)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    command::signal(broker, "CONT");
    assert!(during.await.unwrap().iter().all(Result::is_ok));
    assert_eq!(counts(&client).await, [2; KEYS as usize]);
}
