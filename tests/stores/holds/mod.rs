//! Holds, periods, and batches that the store judges, on every store.

mod campaign;
mod rows;
mod scenarios;

use coalescer::{ErrorKind, Update};

use self::scenarios::Place;
use crate::{
    common::{servers::*, *},
    shared::open,
    sql_store::Store,
};

async fn on_sql(store: Store) {
    Place::at(&store.url(), "").every_scenario(true).await;
    rows::every_scenario(&store).await;
}

#[test(flavor = "multi_thread")]
async fn on_sqlite() {
    on_sql(Store::sqlite()).await;
}

#[test(flavor = "multi_thread")]
#[cfg(feature = "sled")]
async fn on_sled() {
    let directory = scratch();
    let sink = coalescer::sink::SledSink::open(directory.path()).unwrap();
    Place::of(std::sync::Arc::new(sink)).every_scenario(true).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    on_sql(Store::Postgres(Postgres::start(&[]), None)).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn on_mysql() {
    on_sql(Store::Mysql(mysql::Mysql::start(&[]))).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn redis_alone() {
    let redis = Redis::start(&[]);
    Place::at(&redis.url(), "").every_scenario(true).await;

    let (coalescer, _data) = open(&redis.url(), "[tables.stock]\nkind = 'counter'").await;
    let shoes = || Update::new("shoes").table("stock");
    redis.run::<()>("SET stock:shoes 3");
    coalescer.write(shoes().take("value", 2).hold("cart", ms(1000))).await.unwrap();
    assert_eq!(redis.run::<i64>("GET stock:shoes"), 1);
    until("it is put back", async || redis.run::<i64>("GET stock:shoes") == 3).await;
    assert_eq!(redis.run::<Vec<String>>("KEYS {stock:shoes}*"), [""; 0]);
}

async fn refuses_a_batch(url: &str, why: &str) {
    let (coalescer, _data) = open(url, "").await;
    let refusal =
        coalescer.write_atomic(["a", "b"].map(|it| incr(it, 1).at_most("n", 5))).await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::Invalid && refusal.to_string().contains(why), "{refusal}");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn redis_cluster() {
    let cluster = RedisCluster::start();
    Place::at(&cluster.url(), "{team}").every_scenario(true).await;
    refuses_a_batch(&cluster.url(), "one slot").await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn aerospike() {
    let _turn = crate::aerospike::CLUSTER.lock().await;
    Place::at(&aerospike_url(), "").every_scenario(false).await;
    refuses_a_batch(&aerospike_url(), "each record by itself").await;
}

#[test]
async fn what_cannot_be_undone_is_refused_at_once() {
    for (line, why) in [
        (r#""hold":{"id":"a","ttl":5},"set":{"n":1}"#, "expected incr or take"),
        (r#""hold":{"id":"a","ttl":5},"incr":{"n":1},"max":{"m":1}"#, "expected incr or take"),
        (r#""hold":{"id":"a","ttl":5},"map_incr":{"n":{"a":1}}"#, "expected incr or take"),
        (r#""hold":{"id":"a","ttl":5},"incr":{"n":1},"ttl":5"#, "expected incr or take"),
        (r#""hold":{"id":"a","ttl":5}"#, "expected incr or take"),
        (r#""hold":{"id":"a","ttl":0},"incr":{"n":1}"#, "ttl is above 0"),
        (r#""hold":{"id":"a"},"incr":{"n":1}"#, "SECONDS"),
        (r#""hold":{"id":"","ttl":5},"incr":{"n":1}"#, "1 to 255 bytes"),
        (r#""hold":{"id":"a","ttl":5},"settle":"a","incr":{"n":1}"#, "only one of"),
    ] {
        let refusal = Update::from_json(&format!(r#"{{"key":"k",{line}}}"#)).unwrap_err();
        assert!(refusal.to_string().contains(why), "{line}: {refusal}");
    }
}
