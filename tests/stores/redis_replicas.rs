//! Reads from replicas, which never hide or double an instance's own writes.

use coalescer::{Ack, Builder, Coalescer, Read, RecordId, Update};

use crate::{
    common::{proxy::Proxy, replicated::*, servers::*, *},
    shared::{config, open},
};

const REPLICAS: &str = "redis.read_from = 'replicas'";

/// Reads until this replica has answered, and each read must give `n`.
async fn await_read(coalescer: &Coalescer, key: &str, n: i64, replica: &Redis) {
    let before = reads(replica);
    until("the replica answers", async || {
        assert_eq!(count(coalescer, key).await, Some(n));
        reads(replica) > before
    })
    .await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_replica_that_lags_hides_nothing_even_from_before_a_restart() {
    let redis = master(&[]);
    let relay = Proxy::start(0, redis.port).await;
    let follower = replica(relay.port, &[]);
    let (settings, _data) = config(&redis.url(), REPLICAS);
    let start =
        async || Builder::from(settings.clone()).open().await.unwrap().with_ack(Ack::Stored);
    let coalescer = start().await;
    coalescer.write(incr("k", 1).add("fans", [1])).await.unwrap();
    await_read(&coalescer, "k", 1, &follower).await;

    relay.silence(true);
    for n in 2..20 {
        let ack = if n % 2 == 0 { Ack::Stored } else { Ack::Durable };
        coalescer.with_ack(ack).write(incr("k", 1)).await.unwrap();
        assert_eq!(count(&coalescer, "k").await, Some(n));
    }
    coalescer.flush().await.unwrap();
    drop(coalescer);
    let (coalescer, asked) = (start().await, calls(&follower, "evalsha_ro"));
    until("the replica is asked", async || {
        assert_eq!(count(&coalescer, "k").await, Some(19));
        calls(&follower, "evalsha_ro") > asked
    })
    .await;
    assert_eq!(follower.run::<i64>("HGET k n"), 1);

    relay.silence(false);
    await_read(&coalescer, "k", 19, &follower).await;
    relay.silence(true);
    redis.run::<()>("HINCRBY k n 1");
    let fresh = coalescer.get_with("k", &Read::default().fresh()).await.unwrap();
    assert_eq!(fresh.unwrap().int("n"), Some(20));
    until("another writer's change shows", async || count(&coalescer, "k").await == Some(20)).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn every_read_is_exact_while_writes_go_on_and_a_replica_hangs_and_dies() {
    let redis = master(&[]);
    let mut followers = [replica(redis.port, &[]), replica(redis.port, &[])];
    let sentinel = Sentinel::start(redis.port, "");
    let (coalescer, _data) = open(&sentinel.url(), "redis.read_from = 'any'").await;
    let (coalescer, mut n) = (coalescer.with_ack(Ack::Buffered), 0);
    let mut go_on_until_read = async |nodes: &[&Redis]| {
        let before = Vec::from_iter(nodes.iter().map(|node| reads(node)));
        until("each has answered", async || {
            for _ in 0..20 {
                n += 1;
                coalescer.write(incr("k", 1)).await.unwrap();
                assert_eq!(count(&coalescer, "k").await, Some(n));
            }
            nodes.iter().zip(&before).all(|(node, before)| reads(node) > before + 50)
        })
        .await;
    };
    go_on_until_read(&[&redis, &followers[0], &followers[1]]).await;
    followers[0].run::<()>("CLIENT PAUSE 600000 ALL");
    go_on_until_read(&[&redis, &followers[1]]).await;
    followers[1].kill();
    go_on_until_read(&[&redis]).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn local_answers_and_a_user_without_info_read_the_master() {
    let redis = master(&[]);
    let relay = Proxy::start(0, redis.port).await;
    let follower = replica(relay.port, &[]);
    let (coalescer, _data) = open(&redis.url(), &format!("answers = 'local'\n{REPLICAS}")).await;
    redis.run::<()>("HSET stock n 1");
    await_read(&coalescer, "stock", 1, &follower).await;
    relay.silence(true);
    redis.run::<()>("HSET stock n 0");
    assert!(!coalescer.take("stock", "n", 1).await.unwrap());

    redis.run::<()>("ACL SETUSER app on >pw ~* +@read +@write +@scripting +@connection");
    let (plain, _data) = open(&redis.url().replace("//", "//app:pw@"), REPLICAS).await;
    plain.write(Update::new(RecordId::from("stock")).set("n", 7)).await.unwrap();
    assert_eq!(count(&plain, "stock").await, Some(7));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_clusters_replica_never_shows_a_record_that_is_half_moved() {
    let cluster = RedisCluster::start();
    let follower = add_replica(&cluster, 0);
    let (coalescer, _data) = open(&cluster.url(), REPLICAS).await;
    // The first node has the slot of `b`.
    coalescer.write(incr("b", 1).add("fans", [1])).await.unwrap();
    await_read(&coalescer, "b", 1, &follower).await;

    let (source, target) = (&cluster.0[0], &cluster.0[1]);
    let [from, to] = [source, target].map(|node| node.run::<String>("CLUSTER MYID"));
    let migrate =
        |key: &str| source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
    target.run::<()>(&format!("CLUSTER SETSLOT 3300 IMPORTING {from}"));
    source.run::<()>(&format!("CLUSTER SETSLOT 3300 MIGRATING {to}"));
    migrate("{b}~types");
    let keys = || follower.run::<Vec<String>>("CLUSTER GETKEYSINSLOT 3300 9");
    await_that("the replica has lost it", || !keys().contains(&"{b}~types".into()));
    let whole = serde_json::json!({"n": 1, "fans": [1]});
    // Valkey's replicas know of the move, and refuse.
    let refused = || info(&follower, "errorstat_TRYAGAIN:count=").parse().unwrap_or(0);
    let before = reads(&follower);
    until("the replica is asked", async || {
        let read = tokio::time::timeout(ms(100), fields(&coalescer, "b")).await;
        assert!(read.is_err() || read.as_ref() == Ok(&whole), "{read:?}");
        reads(&follower) + refused() > before + 2
    })
    .await;
    source.run::<Vec<String>>("CLUSTER GETKEYSINSLOT 3300 9").iter().for_each(|key| migrate(key));
    for node in [target, source, &cluster.0[2]] {
        node.run::<()>(&format!("CLUSTER SETSLOT 3300 NODE {to}"));
    }
    assert_eq!(fields(&coalescer, "b").await, whole);
}
