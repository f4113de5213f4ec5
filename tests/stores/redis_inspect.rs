//! What `coalescer check` says of Redis.

use coalescer::sink::Severity::{self, Failure, Fine, Risk};

use crate::{
    common::{replicated::*, servers::*},
    sender::Sender,
};

/// Each of `expected` must be found, and nothing else that is not fine.
async fn assert_finds(url: &str, toml: &str, expected: &[(Severity, &str, &str)]) {
    let found = Sender::new(url, toml).sink.inspect().await;
    let matches = |it: &coalescer::sink::Finding,
                   (severity, subject, word): &(Severity, &str, &str)| {
        it.severity == *severity && it.subject == *subject && it.message.contains(word)
    };
    assert!(expected.iter().all(|wanted| found.iter().any(|it| matches(it, wanted))), "{found:#?}");
    let mut faults = found.iter().filter(|it| it.severity != Fine);
    assert!(faults.all(|it| expected.iter().any(|wanted| matches(it, wanted))), "{found:#?}");
}

#[test]
#[ignore = "needs Redis"]
async fn each_fault_is_found_with_its_remedy_and_nothing_is_written() {
    let mut redis = master(&["--lazyfree-lazy-expire", "yes"]);
    let url = redis.url();
    let fine = [(Fine, "connection", ""), (Fine, "version", "."), (Fine, "tables.app", "app:KEY")];
    assert_finds(&url, "[tables.app]", &fine).await;
    let lacking = [(Failure, "replicas", "start more"), (Risk, "reads", "add one")];
    let toml = "redis = { wait_replicas = 1, read_from = 'any' }";
    assert_finds(&url, toml, &lacking).await;

    redis.run::<()>("ACL SETUSER app on >pw ~app:* ~{app:* ~coalescer:fence:* +@read +@write +@scripting +@connection");
    let user = url.replace("//", "//app:pw@");
    let denied =
        [(Risk, "settings", "+info"), (Fine, "tables.app", ""), (Risk, "tables.shut", "shut:KEY")];
    assert_finds(&user, "[tables.app]\n[tables.shut]", &denied).await;
    redis.run::<()>("ACL SETUSER app -@scripting");
    assert_finds(&user, "", &[(Failure, "connection", "+@scripting")]).await;

    let follower = replica(redis.port, &[]);
    await_that("it is online", || redis.run::<String>("INFO replication").contains("state=online"));
    assert_finds(&url, toml, &[(Fine, "reads", &follower.port.to_string())]).await;
    assert_finds(&follower.url(), "", &[(Failure, "connection", "lead to the master")]).await;
    redis.run::<()>("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru appendfsync no lazyfree-lazy-expire no");
    let risks = [
        (Risk, "eviction", "set noeviction"),
        (Risk, "persistence", "appendfsync always"),
        (Risk, "replicas", "set redis.wait_replicas"),
        (Risk, "expiry", "lazyfree-lazy-expire yes"),
    ];
    assert_finds(&url, "", &risks).await;
    assert_eq!(
        (redis.run::<u64>("DBSIZE"), &*info(&redis, "rdb_changes_since_last_save:")),
        (0, "0")
    );
    redis.kill();
    assert_finds(&url, "", &[(Failure, "connection", "see that it runs")]).await;
}

#[test]
#[ignore = "needs Redis"]
async fn every_sentinel_and_every_master_is_tried() {
    let redis = master(&["--lazyfree-lazy-expire", "yes"]);
    let (sentinel, dead) = (Sentinel::start(redis.port, ""), free_port().to_string());
    let url = sentinel.url().replace("//", &format!("//127.0.0.1:{dead},"));
    let expected =
        [(Risk, "sentinel", &*dead), (Fine, "sentinel", "names the master"), (Fine, "rights", "")];
    assert_finds(&url, "", &expected).await;

    let mut cluster = RedisCluster::start();
    cluster.0.iter().for_each(|node| node.run("CONFIG SET lazyfree-lazy-expire yes"));
    let spread = [(Fine, "tables.hot", "3 copies lie on 3 masters")];
    assert_finds(&cluster.url(), "tables.hot.copies = 3", &spread).await;
    cluster.0[2].kill();
    let expected = [(Failure, "connection", &*cluster.0[2].port.to_string()), (Fine, "rights", "")];
    assert_finds(&cluster.url(), "", &expected).await;
}
