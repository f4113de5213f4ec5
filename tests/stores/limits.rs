//! Budgets and rate windows on real stores, from several instances.

use coalescer::{Bound, Decimal, RecordId, Update};
use futures::future::join_all;

use crate::{
    common::{servers::*, *},
    shared::{fresh, open},
};

/// Three instances with the store's answers, and then one with its own.
async fn holds_a_budget(url: &str, toml: &str, id: RecordId) {
    let instances = join_all([(); 3].map(|()| open(url, toml))).await;
    let (local, _data) = open(url, &format!("answers = 'local'\n{toml}")).await;
    let charge = Update::new(&id).incr("spend", Decimal::new(30, 2)).incr("requests", 1);
    let charge = charge.at_most("spend", Bound::field("budget"));
    let everyone = Vec::from_iter(instances.iter().map(|(coalescer, _)| coalescer));
    for (budget, callers, expected) in [(10, everyone, 33), (20, vec![&local], 33)] {
        local.write(Update::new(&id).set("budget", budget)).await.unwrap();
        let calls = callers.iter().cycle().take(300).map(|caller| caller.write(charge.clone()));
        let receipts = join_all(calls).await.into_iter().map(Result::unwrap);
        assert_eq!(receipts.filter(|it| it.granted() == Some(true)).count(), expected);
    }
    let record = instances[0].0.get(&id).await.unwrap().unwrap();
    let spend = Decimal::new(1980, 2).into();
    assert_eq!((record.int("requests"), record.get("spend")), (Some(66), Some(&spend)));
}

async fn holds_a_rate(url: &str) {
    for answers in ["store", "local"] {
        let (coalescer, _data) =
            open(url, &format!("answers = '{answers}'\nreads.refresh = '100ms'")).await;
        let key = fresh("w");
        for _ in 0..2 {
            let hit = |_| coalescer.write(incr(&key, 1).ttl_if_none(ms(2000)).at_most("n", 5));
            let receipts = join_all((0..20).map(hit)).await.into_iter().map(Result::unwrap);
            assert_eq!(receipts.filter(|it| it.granted() == Some(true)).count(), 5, "{answers}");
            until("the window ends", async || count(&coalescer, &key).await.is_none()).await;
        }
        assert_eq!(coalescer.stats().outside_changes, 0);
    }
}

async fn holds_both(url: &str) {
    holds_a_budget(url, "", fresh("k").into()).await;
    holds_a_rate(url).await;
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    let postgres = Postgres::start(&[]);
    postgres
        .session()
        .await
        .batch_execute(include_str!("../../examples/gateway.sql"))
        .await
        .unwrap();
    let trial = RecordId::new("api_keys", "trial");
    holds_a_budget(
        &postgres.url(),
        "[tables.api_keys]\nkey = ['id']\non_missing = 'create'",
        trial,
    )
    .await;
    holds_both(&postgres.url()).await;
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn mysql() {
    let mysql = mysql::Mysql::start(&[]);
    let keys = "CREATE TABLE api_keys (id varchar(9) PRIMARY KEY, budget decimal(12, 2),
        spend decimal(12, 2) NOT NULL DEFAULT 0, requests bigint unsigned NOT NULL DEFAULT 0)";
    mysql.session().await.run(keys).await;
    let trial = RecordId::new("api_keys", "trial");
    holds_a_budget(&mysql.url(), "[tables.api_keys]\nkey = ['id']\non_missing = 'create'", trial)
        .await;
    holds_both(&mysql.url()).await;
}

#[test]
#[ignore = "needs Redis"]
async fn redis_cluster() {
    let cluster = RedisCluster::start();
    holds_both(&cluster.url()).await;
}

#[test]
#[ignore = "needs Aerospike"]
async fn aerospike() {
    let _turn = crate::aerospike::CLUSTER.lock().await;
    holds_both(&aerospike_url()).await;
}

#[test]
fn load_stops_where_local_answers_cannot_read_the_store() {
    let (data, url) = (tempfile::tempdir().unwrap(), format!("redis://127.0.0.1:{}", free_port()));
    let lines = (0..50_000).map(|key| format!("{{\"key\":{key},\"take\":{{\"n\":1}}}}\n"));
    let load = ["load", "-", "--answers", "local", "--sink", &url];
    let output =
        command::finish(&mut command::command(data.path(), &load), String::from_iter(lines));
    assert!(output.status != 0 && output.err.matches("no local copy").count() == 1, "{output:?}");
}
