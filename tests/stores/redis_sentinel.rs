//! Following the Sentinels, and what a failover loses with and without waiting for replicas.

use coalescer::{Ack, Builder, sink::Outcome};

use crate::{
    common::{replicated::*, servers::*, *},
    sender::{Sender, assert_no_start, is_unavailable},
    shared::{self, Traffic, config, open},
};

fn is_in_doubt(outcome: &Outcome, word: &str) -> bool {
    matches!(outcome, Outcome::InDoubt(why) if why.contains(word))
}

#[test]
#[ignore = "needs Redis"]
async fn it_conforms_and_benches_behind_a_sentinel() {
    let redis = master(&[]);
    let sentinel = Sentinel::start(redis.port, "");
    shared::benches(&sentinel.url());
    shared::conforms(&sentinel.url()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_failover_loses_nothing_whether_replicas_are_waited_for_or_not() {
    let mut old = master(&[]);
    let replicas = [replica(old.port, &[]), replica(old.port, &[])];
    let sentinel = Sentinel::start(old.port, "");
    sentinel.await_replicas(2);
    let (careless, _data) = open(&sentinel.url(), "").await;
    let (careful, _data) = open(&sentinel.url(), "redis.wait_replicas = 1").await;
    careless.write(incr("k", 1)).await.unwrap();
    let traffic = Traffic::start(&careful);
    traffic.await_progress().await;

    replicas.iter().for_each(cut_off);
    careless.write(incr("k", 10)).await.unwrap();
    traffic.await_error("0 of the 1 replicas").await;
    old.kill();
    replicas.iter().for_each(link_again);
    traffic.await_progress().await;
    assert_ne!(sentinel.master_port(), old.port);
    traffic.check_totals().await;
    careless.write(incr("k", 100)).await.unwrap();
    assert_eq!(count(&careless, "k").await, Some(111));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn an_old_master_that_runs_on_is_left_and_the_name_stays() {
    let old = master(&[]);
    let new = replica(old.port, &[]);
    let sentinel = Sentinel::start(old.port, "");
    sentinel.await_replicas(1);
    let url =
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main/2", free_port(), sentinel.port);
    let mut sender = Sender::new(&url, "");
    let name = sender.sink.name();
    assert_eq!(sender.send(incr("before", 1)).await, Outcome::Applied);
    let keys = |redis: &Redis| info(redis, "db2:keys=").parse().unwrap_or(0);
    until("the replica has the record and the fence", async || keys(&new) == 2).await;

    sentinel.fail_over();
    // The Sentinel cannot tell the old master, which so goes on taking writes.
    old.run::<()>("ACL SETUSER default -replicaof -slaveof");
    until("flushes reach the new master", async || {
        sender.send(incr("after", 1)).await;
        keys(&new) == 3
    })
    .await;
    assert_eq!(info(&old, "role:"), "master");
    assert_eq!([sender.sink.name(), Sender::new(&url, "").sink.name()], [name.clone(), name]);

    drop(sentinel);
    outlast(ms(1100)).await;
    assert_eq!(sender.send(incr("alone", 1)).await, Outcome::Applied);
    assert_eq!(keys(&new), 4);
}

#[test]
#[ignore = "needs Redis"]
async fn the_latest_failover_counts_and_a_replica_is_never_written() {
    let (old, new) = (master(&[]), master(&[]));
    let stale = Sentinel::start(old.port, "");
    let current = Sentinel::start(new.port, "sentinel config-epoch main 5");
    for (first, second) in [(&stale, &current), (&current, &stale)] {
        let url =
            format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", first.port, second.port);
        let (mut sender, key) = (Sender::new(&url, ""), shared::fresh("k"));
        until("the new master has it", async || {
            sender.send(incr(&*key, 1)).await;
            new.run(&format!("EXISTS {key}"))
        })
        .await;
    }
    old.run::<()>("CONFIG SET replica-read-only no");
    old.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    let outcome = Sender::new(&stale.url(), "").send(incr("k", 1)).await;
    assert!(is_unavailable(&outcome, "a replica now"), "{outcome:?}");
}

#[test]
#[ignore = "needs Redis"]
async fn each_mistake_is_named_and_sentinels_that_are_down_stop_no_start() {
    let redis = master(&["--requirepass", "hunter1"]);
    let sentinel =
        Sentinel::start(redis.port, "requirepass hunter2\nsentinel auth-pass main hunter1");
    let url = sentinel.url().replace("//", "//:hunter1@");
    let login = "redis.sentinel_password = 'hunter2'";
    for (url, toml, words) in [
        (url.clone(), "", "redis.sentinel_user and sentinel_password"),
        (
            url.clone(),
            "redis.sentinel_password = 'hunter3'",
            "redis.sentinel_user and sentinel_password",
        ),
        (sentinel.url(), login, "give one in the URL"),
        (url.replace("main", "other"), login, "SENTINEL MASTERS"),
        (url.replace("/main", ""), login, "/MASTER/DATABASE"),
        (format!("{url}/x"), login, "/MASTER/DATABASE"),
        (format!("{url}/99"), login, "out of range"),
        (
            format!("redis+sentinel://127.0.0.1:{}/main", redis.port),
            "redis.sentinel_password = 'hunter1'",
            "no Sentinel",
        ),
    ] {
        let (config, _data) = config(&url, toml);
        assert!(!assert_no_start(config, &[words]).await.contains("hunter"));
    }

    let port = free_port();
    let (config, _data) =
        config(&url.replace(&sentinel.port.to_string(), &port.to_string()), login);
    let coalescer = Builder::from(config).open().await.unwrap();
    coalescer.write(incr("k", 1)).await.unwrap();
    until("it says why", async || {
        coalescer.stats().store_error.is_some_and(|it| it.contains("Sentinel at"))
    })
    .await;
    let _relay = proxy::Proxy::start(port, sentinel.port).await;
    coalescer.flush().await.unwrap();
    assert_eq!(count(&coalescer, "k").await, Some(1));
}

#[test]
#[ignore = "needs Redis"]
async fn tls_reaches_the_sentinel_and_the_master() {
    let (files, port, own) = (scratch(), free_port(), free_port());
    let tls = certificates::issue(files.path());
    let [ca, cert, key] =
        [&tls.ca, &tls.cert, &tls.key].map(|it| it.as_ref().unwrap().to_str().unwrap());
    let files = ["--tls-ca-cert-file", ca, "--tls-cert-file", cert, "--tls-key-file", key];
    let redis = master(&[&["--tls-port", &port.to_string()][..], &files].concat());
    let settings = format!(
        "tls-port {own}\ntls-replication yes\ntls-ca-cert-file {ca}\ntls-cert-file {cert}\ntls-key-file {key}\n\
         sentinel resolve-hostnames yes\nsentinel announce-hostnames yes\nsentinel monitor named localhost {port} 1"
    );
    let _sentinel = Sentinel::start(free_port(), &settings);
    let (mut config, _data) = config(&format!("rediss+sentinel://localhost:{own}/named"), "");
    config.sink_tls = tls.clone();
    let coalescer = Builder::from(config).open().await.unwrap().with_ack(Ack::Stored);
    coalescer.write(incr("k", 1)).await.unwrap();
    assert_eq!(redis.run::<i64>("HGET k n"), 1);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_resend_that_the_fence_skips_is_waited_for_too() {
    let redis = master(&[]);
    let relay = proxy::Proxy::start(0, redis.port).await;
    let follower = replica(relay.port, &[]);
    let toml = "redis.wait_replicas = 1\nstore_timeout = '3s'";
    let mut sender = Sender::new(&redis.url(), toml);
    until("the replica confirms", async || sender.send(incr("first", 1)).await == Outcome::Applied)
        .await;

    relay.silence(true);
    let flushes = [incr("k", 1), incr("stock", 5).at_most("n", 9)].map(|it| sender.seal(it));
    // The second sink's connection has written nothing before.
    for sink in [sender.sink.clone(), Sender::new(&redis.url(), toml).sink] {
        let outcomes = sink.write(&flushes).await;
        assert!(outcomes.iter().all(|it| is_in_doubt(it, "0 of the 1 replicas")), "{outcomes:?}");
    }
    let flushes =
        Vec::from_iter(flushes.into_iter().chain((0..8).map(|n| sender.seal(incr(n, 1)))));
    let waits = futures::future::join_all(flushes.chunks(1).map(|it| sender.sink.write(it))).await;
    // Behind one another on one connection, the later ones would have timed out.
    assert!(waits.iter().all(|it| is_in_doubt(&it[0], "0 of the 1 replicas")), "{waits:?}");

    relay.silence(false);
    until("they are stored", async || {
        matches!(sender.sink.write(&flushes).await[..2], [Outcome::Applied, Outcome::Answered(_)])
    })
    .await;
    assert_eq!([follower.run::<i64>("HGET k n"), follower.run("HGET stock n")], [1, 5]);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_sync_to_disk_is_waited_for_or_refused_at_the_start() {
    let redis = master(&["--appendfsync", "everysec"]);
    let toml = "redis = { wait_replicas = 1, wait_fsync = true }";
    if info(&redis, "redis_version:").starts_with("7.0") {
        let (config, _data) = config(&redis.url(), toml);
        assert_no_start(config, &["redis.wait_fsync needs Redis 7.2"]).await;
        return;
    }
    let follower = replica(redis.port, &["--appendonly", "no"]);
    let mut sender = Sender::new(&redis.url(), toml);
    let flush = [sender.seal(incr("k", 1))];
    let outcomes = sender.sink.write(&flush).await;
    assert!(is_in_doubt(&outcomes[0], "sync"), "{outcomes:?}");
    follower.run::<()>("CONFIG SET appendonly yes");
    until("both have synced", async || sender.sink.write(&flush).await == [Outcome::Applied]).await;
    assert_eq!(follower.run::<i64>("HGET k n"), 1);

    redis.run::<()>("CONFIG SET appendonly no");
    let (config, _data) = config(&redis.url(), toml);
    assert_no_start(config, &["appendonly yes"]).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_clusters_failover_loses_nothing_where_replicas_are_waited_for() {
    let mut cluster = RedisCluster::start();
    let replicas = [0, 1, 2, 0].map(|place| add_replica(&cluster, place));
    let (coalescer, _data) = open(&cluster.url(), "redis.wait_replicas = 1").await;
    let traffic = Traffic::start(&coalescer);
    traffic.await_progress().await;
    let [heir, other] = [&replicas[0], &replicas[3]];
    cut_off(other);
    traffic.await_progress().await;
    cut_off(heir);
    traffic.await_error("0 of the 1 replicas").await;
    cluster.0[0].kill();
    heir.run::<()>("CLUSTER FAILOVER TAKEOVER");
    link_again(other);
    traffic.check_totals().await;
}
