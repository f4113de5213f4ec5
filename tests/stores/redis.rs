//! Redis as its other readers see it.

use std::collections::BTreeMap;

use coalescer::{Builder, Decimal, ErrorKind, RecordId, Update, Value};
use serde_json::json;

use crate::{
    common::{servers::*, *},
    shared::{self, open},
};

#[test]
#[ignore = "needs Redis"]
async fn one_server_conforms_and_benches() {
    let redis = Redis::start(&[]);
    shared::benches(&redis.url());
    assert_eq!(redis.run::<u64>("DBSIZE"), 0);
    shared::conforms(&redis.url()).await;
}

#[test]
#[ignore = "needs Redis"]
async fn a_cluster_conforms_and_benches() {
    let cluster = RedisCluster::start();
    shared::benches(&cluster.url());
    assert!(cluster.0.iter().all(|node| node.run::<u64>("DBSIZE") == 0));
    shared::conforms(&cluster.url()).await;
}

#[test]
#[ignore = "needs Redis and the access log"]
async fn both_give_the_access_logs_records() {
    shared::gives_the_access_logs_records(&Redis::start(&[]).url()).await;
    shared::gives_the_access_logs_records(&RedisCluster::start().url()).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_cluster_holds_large_records() {
    shared::holds_large_records(&RedisCluster::start().url(), 1_000_000).await;
}

#[test]
#[ignore = "needs Redis"]
async fn existing_hashes_go_on_in_the_documented_layout() {
    let redis = Redis::start(&[]);
    redis.run::<()>("HSET post:1 n 201605131024011014 price 10.50 rate 2 title hello");
    redis.run::<()>("EXPIRE post:1 3600");
    let (coalescer, _data) = open(&redis.url(), "").await;
    let update =
        incr("post:1", 1).incr("price", Decimal::new(25, 2)).incr("rate", 0.1).set("zip", "12345");
    coalescer
        .write(update.add("fans", ["u7"]).append("log", ["a", "7"]).incr(("views", "NZ"), 3))
        .await
        .unwrap();
    let hash = |key: &str| json!(redis.run::<BTreeMap<String, String>>(&format!("HGETALL {key}")));
    assert_eq!(
        hash("post:1"),
        json!({"n": "201605131024011015", "price": "10.75", "rate": "2.1", "title": "hello", "zip": "12345"})
    );
    assert_eq!(hash("{post:1}#views"), json!({"NZ": "3"}));
    assert_eq!(
        hash("{post:1}~types"),
        json!({"fans": "set", "log": "list", "views": "hash", "zip": "text", "price": "decimal"})
    );
    assert_eq!(redis.run::<Vec<String>>("SMEMBERS {post:1}#fans"), ["u7"]);
    assert_eq!(redis.run::<Vec<String>>("LRANGE {post:1}#log 0 -1"), ["a", "\"7\""]);
    assert_eq!(
        redis.run::<i64>("PEXPIRETIME {post:1}#log"),
        redis.run::<i64>("PEXPIRETIME post:1")
    );

    coalescer
        .write_atomic((0..3000).map(|key| incr(RecordId::new("users", key), 1)))
        .await
        .unwrap();
    coalescer.write(Update::new("post:1").delete()).await.unwrap();
    let fences: Vec<String> = redis.run("KEYS coalescer:fence:*");
    assert_eq!(
        (hash("users:42"), redis.run::<u64>("DBSIZE"), fences.len()),
        (json!({"n": "1"}), 3001, 1)
    );
    assert_eq!(redis.run::<String>(&format!("GET {}", fences[0])), "1-3002");
    assert_eq!(
        coalescer.write(incr("{post:1}#fans", 1)).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    redis.run::<()>("SET taken text");
    let error = coalescer.write(incr("taken", 1)).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Rejected && error.to_string().contains("holds a string"),
        "{error}"
    );
}

#[test]
#[ignore = "needs Redis"]
async fn a_noted_type_ends_with_the_value_that_it_was_noted_for() {
    let redis = Redis::start(&[]);
    let (coalescer, _data) = open(&redis.url(), "").await;
    let code = || Update::new("k");
    for old in [Value::from("42"), Value::Bytes(b"42".into())] {
        coalescer.write(code().set("code", old.clone())).await.unwrap();
        let error = coalescer.write(code().incr("code", 1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected);
        assert_eq!(coalescer.get("k").await.unwrap().unwrap().get("code"), Some(&old));
        redis.run::<()>("DEL k");
        redis.run::<()>("HINCRBY k code 5");
        assert_eq!(fields(&coalescer, "k").await, json!({"code": 5}));
        coalescer.write(code().incr("code", 1)).await.unwrap();
        assert_eq!(redis.run::<i64>("HGET k code"), 6);
        coalescer.write(code().incr("code", 36)).await.unwrap();
        assert_eq!(fields(&coalescer, "k").await, json!({"code": 42}));
    }
    coalescer.write(code().set("code", "7").ttl(HOUR)).await.unwrap();
    assert!(redis.run::<i64>("TTL {k}~texts") > 0);
    coalescer.write(code().unset("code").never_expire()).await.unwrap();
    assert_eq!(redis.run::<Vec<String>>("KEYS *k*"), [""; 0]);
}

#[test]
#[ignore = "needs Redis"]
async fn what_other_programs_left_is_read_and_stops_no_neighbour() {
    let redis = Redis::start(&[]);
    let (coalescer, _data) = open(&redis.url(), "").await;
    coalescer.write(incr("k", 1).add("fans", [1]).append("log", [1])).await.unwrap();
    redis.run::<()>("SET {k}#fans text");
    redis.run::<()>("RPUSH {k}#log 1.50");
    redis.run::<()>("HSET k huge 18446744073709551615");
    let seeded = incr("k", 1).set_if_absent("log", Value::List(vec![0.into()]));
    coalescer.write_atomic([seeded, Update::new("k").append("log", [2])]).await.unwrap();
    assert_eq!(redis.run::<Vec<String>>("LRANGE {k}#log 0 -1"), ["1", "1.50", "2"]);
    assert_eq!(
        fields(&coalescer, "k").await,
        json!({"n": 2, "log": [1, 1.5, 2], "huge": "18446744073709551615"})
    );
}

#[test]
#[ignore = "needs Redis"]
async fn counters_and_leaderboards_are_plain_keys() {
    let redis = Redis::start(&[]);
    let toml = "[tables.boards]\nkind = 'zset'\nkey_template = 'board:{key}'\n[tables.hits]\nkind = 'counter'\nkey_template = '{key}:hits'";
    let (coalescer, _data) = open(&redis.url(), toml).await;
    let (board, hits) =
        (|| Update::new(RecordId::new("boards", "s7")), || Update::new(RecordId::new("hits", 7)));
    redis.run::<()>("SET 7:hits 9007199254740992 EX 3600");
    redis.run::<()>("ZADD board:s7 9000 ann 9007199254740992 top");
    for update in [
        board().max("ann", 9100).incr("bob", 1.5),
        board().max("ann", 50).incr("bob", 1),
        hits().incr("value", 1),
        hits().min("value", 9007199254740991i64),
    ] {
        coalescer.write(update).await.unwrap();
    }
    assert!(coalescer.take(RecordId::new("hits", 7), "value", 1).await.unwrap());
    assert_eq!(
        redis.run::<Vec<String>>("ZRANGE board:s7 0 1 WITHSCORES"),
        ["bob", "2.5", "ann", "9100"]
    );
    assert!(
        redis.run::<i64>("GET 7:hits") == 9007199254740990 && redis.run::<i64>("TTL 7:hits") > 0
    );
    assert_eq!(
        fields(&coalescer, RecordId::new("hits", 7)).await,
        json!({"value": 9007199254740990i64})
    );
    for update in [
        board().set("ann", 9007199254740993i64),
        board().set("ann", "x"),
        board().add("ann", [1]),
        hits().incr("other", 1),
    ] {
        assert_eq!(coalescer.write(update).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(
        coalescer.write(board().incr("top", 1)).await.unwrap_err().kind(),
        ErrorKind::Rejected
    );
    coalescer.write(board().unset("top")).await.unwrap();
    assert_eq!(
        fields(&coalescer, RecordId::new("boards", "s7")).await,
        json!({"ann": 9100, "bob": 2.5})
    );
}

#[test]
#[ignore = "needs Redis"]
async fn acl_users_log_in_over_tls_and_a_missing_right_writes_nothing() {
    let (files, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
    let tls = certificates::issue(files.path());
    let [ca, cert, key] =
        [&tls.ca, &tls.cert, &tls.key].map(|path| path.as_ref().unwrap().to_str().unwrap());
    let redis = Redis::start(&[
        "--tls-port",
        &port,
        "--tls-ca-cert-file",
        ca,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
    ]);
    let (mut config, _data) =
        shared::config(&format!("rediss://app:s%40cret@localhost:{port}"), "");
    config.sink_tls = tls.clone();
    redis.run::<()>("ACL SETUSER app on >s@cret ~* +@all");
    let coalescer = Builder::from(config).open().await.unwrap();
    redis.run::<()>("ACL DELUSER app");
    coalescer.write(incr("k", 1).add("set", [1])).await.unwrap();
    until("a refused login", async || coalescer.stats().unavailable > 0).await;
    assert!(!coalescer.stats().store_error.unwrap().contains("cret"));
    redis.run::<()>("ACL SETUSER app on >s@cret ~* +@all -sadd");
    until("a missing right", async || coalescer.stats().store_error.unwrap().contains("SADD"))
        .await;
    assert!(!redis.run::<bool>("EXISTS k"));
    redis.run::<()>("ACL SETUSER app -@all +@read +@write +@scripting +@connection");
    coalescer.flush().await.unwrap();
    assert_eq!(
        (fields(&coalescer, "k").await, coalescer.stats().dead_letters),
        (json!({"n": 1, "set": [1]}), 0)
    );
}

#[test]
#[ignore = "needs Redis"]
fn risky_settings_draw_a_warning_and_the_wrong_scheme_an_error() {
    let redis = Redis::start(&[
        "--maxmemory",
        "100mb",
        "--maxmemory-policy",
        "allkeys-lru",
        "--appendfsync",
        "everysec",
    ]);
    let data = tempfile::tempdir().unwrap();
    let output = command::run(data.path(), &["flush", "--sink", &redis.url()]);
    assert!(
        output.status == 0
            && output.err.contains("eviction policy")
            && output.err.contains("appendfsync always"),
        "{output:?}"
    );
    let output = command::run(
        data.path(),
        &["flush", "--sink", &redis.url().replace("redis:", "redis+cluster:")],
    );
    assert!(output.status == 2 && output.err.contains("for a single server"), "{output:?}");
}

#[test]
#[ignore = "needs Redis"]
async fn plain_strings_sets_and_lists_are_written_where_they_lie() {
    let redis = Redis::start(&[]);
    let (config, _data) =
        shared::config(&redis.url(), "[tables.tags]\nkind = 'set'\nfield = 'all'");
    let coalescer = Builder::from(config).open().await.unwrap().with_ack(coalescer::Ack::Stored);
    for command in ["SET n 40 EX 900", "SET text old", "SADD set a 7", "RPUSH list a b"] {
        redis.run::<()>(command);
    }
    let tags = || Update::new(RecordId::new("tags", 1));
    let updates = [
        Update::new("n").incr("value", 2).at_most("value", 42),
        Update::new("text").set("value", "new"),
        Update::new("set").add("value", ["8", "[x]"]),
        Update::new("list").append_capped("value", ["true"], 2).ttl(HOUR),
        tags().add("all", ["new"]),
    ];
    coalescer.write_batch(updates).await.into_iter().for_each(|result| drop(result.unwrap()));
    assert_eq!(redis.run::<Vec<String>>("MGET n text"), ["42", "new"]);
    assert_eq!(redis.run::<Vec<u8>>("SMISMEMBER set a 7 8 [x]"), [1; 4]);
    assert_eq!(redis.run::<Vec<String>>("LRANGE list 0 -1"), ["b", "true"]);
    assert_eq!(redis.run::<Vec<String>>("SMEMBERS tags:1"), ["new"]);
    assert!(redis.run::<i64>("TTL n") > 0 && redis.run::<i64>("TTL list") > 0);
    assert_eq!(redis.run::<Vec<String>>("KEYS {*"), [""; 0]);
    assert_eq!(fields(&coalescer, "set").await, json!({"value": [7, 8, "[x]", "a"]}));
    assert_eq!(fields(&coalescer, "n").await, json!({"value": 42}));

    let refusal = async |update| coalescer.write(update).await.unwrap_err().kind();
    assert_eq!(refusal(Update::new("set").incr("value", 1)).await, ErrorKind::Rejected);
    assert_eq!(refusal(tags().append("all", [1])).await, ErrorKind::Invalid);
    coalescer.write(Update::new("list").delete()).await.unwrap();
    assert_eq!(redis.run::<(u8, u8)>("SMISMEMBER set a 8"), (1, 1));
    assert!(!redis.run::<bool>("EXISTS list"));
}
