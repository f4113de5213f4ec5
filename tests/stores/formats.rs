//! What format version 1 left in each store still reads whole, and still fences.

use std::{path::Path, process::Command};

use coalescer::{
    RecordId, Timestamp, Update,
    sink::{Flush, FlushId, Outcome},
};

use crate::{
    common::{servers::*, *},
    shared,
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1");

fn fixture(name: &str) -> String {
    std::fs::read_to_string(Path::new(FIXTURES).join(name)).unwrap()
}

/// The flushes that made the fixtures.
fn flushes() -> Vec<Flush> {
    let flush = |(line, sequence)| {
        let patch = Update::from_json(line).unwrap().into_patch(Timestamp::now()).unwrap();
        Flush::new(FlushId { writer: 7, sequence }, "kinds".into(), patch)
    };
    fixture("flushes.jsonl").lines().zip(1..).map(flush).collect()
}

async fn check(url: &str) {
    let (sink, id) =
        (coalescer::sink::connect(&shared::config(url, "").0).unwrap(), RecordId::from("kinds"));
    // The take first, because a write may prune a writer that has long been silent.
    let outcomes = sink.write(&flushes()[1..]).await;
    assert!(
        matches!(&outcomes[..], [Outcome::Answered(it)] if it.to_string() == r#"{"stock":5}"#),
        "{outcomes:?}"
    );
    let record = sink.read(&id, &[]).await.unwrap().record;
    assert_eq!(json(&record.to_json(&id)), json(&fixture("record.json")));
}

/// Of the record's 14, a hold that has since expired has 10.
async fn check_holds(url: &str) {
    let (coalescer, _data) = shared::open(url, "").await;
    let receipt = coalescer.write(incr("k", 1).at_most("n", 5)).await.unwrap();
    assert_eq!((receipt.granted(), count(&coalescer, "k").await), (Some(true), Some(5)));
}

fn copy(name: &str) -> tempfile::TempDir {
    let directory = scratch();
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(Path::new(FIXTURES).join(name))
            .arg(directory.path())
            .status()
            .unwrap()
            .success()
    );
    directory
}

#[test]
async fn sqlite_and_sled() {
    for (scheme, name) in [("sqlite", "store.db"), ("sled", "sled")] {
        let directory = copy(name);
        check(&format!("{scheme}://{}/{name}", directory.path().display())).await;
    }
}

#[test]
async fn holds_in_sqlite_and_sled() {
    let directory = copy("holds/sled");
    check_holds(&format!("sled://{}/sled", directory.path().display())).await;
    let path = directory.path().join("store.db");
    rusqlite::Connection::open(&path).unwrap().execute_batch(&fixture("holds/sqlite.sql")).unwrap();
    check_holds(&format!("sqlite://{}", path.display())).await;
}

#[test]
#[ignore = "needs Redis"]
async fn redis() {
    check(&redis_with("redis.jsonl").url()).await;
    check_holds(&redis_with("holds/redis.jsonl").url()).await;
}

fn redis_with(commands: &str) -> Redis {
    let redis = Redis::start(&[]);
    for line in fixture(commands).lines() {
        // Each character stands for one byte.
        let words = serde_json::from_str::<Vec<String>>(line).unwrap();
        let words =
            Vec::from_iter(words.iter().map(|word| Vec::from_iter(word.chars().map(|c| c as u8))));
        let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(words).exec(&mut connection).unwrap();
    }
    redis
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    let postgres = Postgres::start(&[]);
    postgres.session().await.batch_execute(&fixture("postgres.sql")).await.unwrap();
    check(&postgres.url()).await;
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn mysql() {
    let mysql = mysql::Mysql::start(&[]);
    mysql.session().await.run(&fixture("mysql.sql")).await;
    check(&mysql.url()).await;
}

fn native(value: &serde_json::Value) -> aerospike::Value {
    use serde_json::Value as Json;
    let name = |name: &str| name.parse::<i64>().map_or_else(|_| name.into(), Into::into);
    match value {
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => {
            number.as_i64().map_or_else(|| number.as_f64().unwrap().into(), Into::into)
        }
        Json::String(text) => text
            .strip_prefix("0x")
            .map_or_else(|| text.as_str().into(), |it| hex::decode(it).unwrap().into()),
        Json::Array(items) => aerospike::Value::List(items.iter().map(native).collect()),
        Json::Object(map) => aerospike::Value::SortedMap(
            map.iter().map(|(key, it)| (name(key), native(it))).collect(),
        ),
        Json::Null => aerospike::Value::Nil,
    }
}

#[test]
#[ignore = "needs Aerospike"]
async fn aerospike() {
    let _turn = crate::aerospike::CLUSTER.lock().await;
    let (outsider, bins) =
        (crate::aerospike::Outsider::connect().await, json(&fixture("aerospike.json")));
    let bins = Vec::from_iter(
        bins.as_object().unwrap().iter().map(|(name, it)| aerospike::Bin::new(name, native(it))),
    );
    outsider
        .client
        .put(&Default::default(), &outsider.key("records", "kinds"), &bins)
        .await
        .unwrap();
    check(&aerospike_url()).await;
}
