//! Exact totals through each way in which Redis says no.

use crate::{
    common::{servers::*, *},
    shared::{Traffic, open},
};

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn one_server_refuses_in_every_way_and_restarts() {
    let mut redis = Redis::start(&[
        "--busy-reply-threshold",
        "10",
        "--key-load-delay",
        "200",
        "--loading-process-events-interval-bytes",
        "1024",
    ]);
    let (coalescer, _data) = open(&redis.url(), "").await;
    let traffic = Traffic::start(&coalescer);
    let faults = [
        ("OOM", "CONFIG SET maxmemory 1".into(), "CONFIG SET maxmemory 0"),
        ("READONLY", format!("REPLICAOF 127.0.0.1 {}", free_port()), "REPLICAOF NO ONE"),
        (
            "NOREPLICAS",
            "CONFIG SET min-replicas-to-write 1".into(),
            "CONFIG SET min-replicas-to-write 0",
        ),
    ];
    for (error, cause, cure) in faults {
        traffic.await_progress().await;
        redis.run::<()>(&cause);
        traffic.await_error(error).await;
        redis.run::<()>(cure);
    }
    traffic.await_progress().await;
    redis.run::<()>("SCRIPT FLUSH");
    traffic.await_progress().await;

    let url = redis.url();
    let endless = std::thread::spawn(|| {
        redis::cmd("EVAL")
            .arg("while true do end")
            .arg(0)
            .exec(&mut redis::Client::open(url)?.get_connection()?)
    });
    traffic.await_error("BUSY").await;
    redis.run::<()>("SCRIPT KILL");
    endless.join().unwrap().unwrap_err();

    traffic.await_progress().await;
    redis.restart();
    traffic.await_error("loading").await;
    traffic.await_progress().await;
    traffic.check_totals().await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_cluster_is_resharded_key_by_key_and_a_node_restarts() {
    let mut cluster = RedisCluster::start();
    let (coalescer, _data) = open(&cluster.url(), "").await;
    let traffic = Traffic::start(&coalescer);
    for n in 0..12 {
        traffic.await_progress().await;
        let slot: usize = cluster.0[0].run(&format!("CLUSTER KEYSLOT {}", traffic.key(n)));
        let count = |node: &Redis| node.run::<u64>(&format!("CLUSTER COUNTKEYSINSLOT {slot}"));
        until("the record is stored", async || cluster.0.iter().any(|node| count(node) > 0)).await;
        let place = cluster.0.iter().position(|node| count(node) > 0).unwrap();
        let (source, target) = (&cluster.0[place], &cluster.0[(place + 1) % 3]);
        let [from, to] = [source, target].map(|node| node.run::<String>("CLUSTER MYID"));
        let busy = coalescer.stats().busy;
        target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from}"));
        source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to}"));
        for key in source.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")) {
            source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
            traffic.await_progress().await;
        }
        until("the half-moved slot answers busy", async || coalescer.stats().busy > busy).await;
        for node in [target, source, &cluster.0[(place + 2) % 3]] {
            node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to}"));
        }
    }
    cluster.0[2].kill();
    traffic.await_error("Redis").await;
    traffic.await_progress().await;
    cluster.0[2].restart();
    cluster.await_health();
    traffic.check_totals().await;
}
