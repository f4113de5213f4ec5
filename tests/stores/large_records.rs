//! Stores that read and write a record whole, with records far larger than their updates.
#![cfg(target_os = "linux")]

use coalescer::{Ack, ErrorKind, Update};
use futures::future::join_all;

use crate::common::{
    memory::{Watch, sized},
    servers::{Postgres, Redis, mysql::Mysql, scratch},
    service::Service,
    *,
};
use crate::sql_store::Store;

const MAPPED: &str = "[tables.records]\nkey = ['id']\non_missing = 'create'";

fn max_memory_mib() -> u64 {
    sized(48, 256)
}

fn start(settings: &str) -> (Service, Watch) {
    let memory = max_memory_mib();
    let service = Service::start(&format!(
        "max_memory = '{memory}MiB'\nservice.max_wait = '10m'\n{settings}"
    ));
    let watch = Watch::start(&service);
    (service, watch)
}

/// Text that no store compresses away.
fn text(bytes: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| rng.alphanumeric()).take(bytes).collect()
}

async fn stays_within_the_bound(settings: &str) {
    use_large_records(settings).await.1.assert_within(max_memory_mib());
}

async fn use_large_records(settings: &str) -> (Service, Watch) {
    let (service, watch) = start(settings);
    let client = service.client().with_ack(Ack::Stored);

    // Together they are as large as the bound, and one batch of small updates reaches them all.
    let (count, item) = (sized(180, 700), text(512 << 10));
    for key in 0..count {
        client.write(Update::new(key).append("items", [&*item])).await.unwrap();
    }
    let updates = (0..count).map(|key| incr(key, key).append("items", ["last"]));
    client.write_batch(updates).await.into_iter().for_each(|it| _ = it.unwrap());
    let read = async |key| {
        let record = client.get(key).await.unwrap().unwrap();
        assert_eq!(record.int("n"), Some(key));
        assert!(
            record.get("items")
                == Some(&coalescer::Value::List(vec![item.as_str().into(), "last".into()]))
        );
    };
    join_all((0..count).step_by(4).map(read)).await;

    // One record grows until it is refused, and can still be read, changed and deleted.
    let (limit, item) = (max_memory_mib() / 8, text(1 << 20));
    let grow = || client.write(Update::new(-1).append("items", [&*item]));
    for _ in 1..limit {
        grow().await.unwrap();
    }
    let error = grow().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
    assert!(error.to_string().contains("an eighth of max_memory"), "{error}");
    client.write(incr(-1, 7)).await.unwrap();
    let read = async |_| assert_eq!(client.get(-1).await.unwrap().unwrap().int("n"), Some(7));
    join_all((0..8).map(read)).await;
    client.write(Update::new(-1).delete()).await.unwrap();
    assert_eq!(client.get(-1).await.unwrap(), None);
    (service, watch)
}

#[test(flavor = "multi_thread")]
async fn on_sqlite() {
    stays_within_the_bound("window = '1ms'").await;
}

/// The database's own cache and pages come on top of the bound.
#[test(flavor = "multi_thread")]
async fn on_sled() {
    let directory = scratch();
    let sink = format!("sled://{}", directory.path().display());
    use_large_records(&format!("window = '1ms'\nsink = '{sink}'")).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn on_postgres() {
    let postgres = Postgres::start(&[]);
    let settings = format!("window = '1ms'\nsink = '{}'", postgres.url());
    stays_within_the_bound(&settings).await;
    let table = "CREATE TABLE records (id int PRIMARY KEY, n int, items jsonb)";
    postgres.session().await.batch_execute(table).await.unwrap();
    stays_within_the_bound(&format!("{settings}\n{MAPPED}")).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB"]
async fn on_mysql() {
    let mysql = Mysql::start(&["max-allowed-packet=256M"]);
    stays_within_the_bound(&format!("window = '1ms'\nsink = '{}'", mysql.url())).await;
}

/// Parsed, a small map takes a hundred times its text.
async fn many_small_maps_are_refused_in_time(settings: &str) {
    let (service, watch) = start(settings);
    let item = coalescer::Value::Map([("a".into(), 1.into())].into());
    let client = service.client().with_ack(Ack::Stored);
    let grow =
        || client.write(Update::new("k").append("items", vec![item.clone(); sized(5000, 25_000)]));
    let mut rounds = 0;
    let error = loop {
        match async { grow().await.and(client.get("k").await) }.await {
            Ok(record) => assert!(record.is_some() && rounds < 10),
            Err(error) => break error,
        }
        rounds += 1;
    };
    assert!(rounds > 4 && error.to_string().contains("max_memory; raise"), "{rounds}: {error}");
    watch.assert_within(max_memory_mib());
}

#[test(flavor = "multi_thread")]
async fn small_maps_on_sqlite() {
    many_small_maps_are_refused_in_time("").await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn small_maps_on_redis() {
    let redis = Redis::start(&[]);
    many_small_maps_are_refused_in_time(&format!("sink = '{}'", redis.url())).await;
}

#[test(flavor = "multi_thread")]
async fn a_record_that_was_stored_larger_can_shrink_and_its_read_names_the_setting() {
    let mut service = Service::start("");
    let (client, item) = (service.client().with_ack(Ack::Stored), text(3 << 20));
    client.write(Update::new("k").append("items", [&*item; 2]).incr("n", 1)).await.unwrap();
    service.configure("max_memory = '32MiB'");
    service.restart();
    let error = client.get("k").await.unwrap_err();
    assert!(error.to_string().contains("within max_memory; raise that"), "{error}");
    client.write(incr("k", 1)).await.unwrap();
    client.write(Update::new("k").unset("items")).await.unwrap();
    assert_eq!(client.get("k").await.unwrap().unwrap().int("n"), Some(2));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_redis_set_list_or_map_that_could_never_fit_is_refused_within_the_bound() {
    let redis = Redis::start(&[]);
    let (service, watch) = start(&format!("sink = '{}'", redis.url()));
    let (client, padding) = (service.client().with_ack(Ack::Stored), text(1000));
    for round in 0..2 * max_memory_mib() {
        let items = || (0..1000).map(|n| format!("{round}-{n}{padding}"));
        let map = items().fold(Update::new("map"), |update, name| update.incr(("fans", name), 1));
        let updates = [
            Update::new("set").add("fans", items()),
            Update::new("list").append("fans", items()),
            map,
        ];
        client.write_batch(updates).await.into_iter().for_each(|it| _ = it.unwrap());
        if round == max_memory_mib() / 16 {
            let read = async |key| assert!(client.get(key).await.unwrap().is_some());
            join_all(["set", "list", "map"].repeat(8).into_iter().map(read)).await;
        }
    }
    for key in ["set", "list", "map"] {
        let error = client.get(key).await.unwrap_err();
        assert!(error.to_string().contains("within max_memory; raise that"), "{key}: {error}");
    }
    watch.assert_within(max_memory_mib());
}

/// A driver's buffers have grown to the record's size by then. `made` counts the server's sessions so far.
async fn a_read_without_room_closes_its_connection(store: Store, made: &str) {
    let (db, mut service) = (store.session().await, Service::start(&store.settings("")));
    let (client, item) = (service.client().with_ack(Ack::Stored), text(3 << 20));
    client.write(Update::new("k").append("items", [&*item; 2])).await.unwrap();
    service.configure(&store.settings("max_memory = '32MiB'"));
    service.restart();
    let made = async || {
        db.run(made).await.trim_matches(|it: char| !it.is_numeric()).parse::<u32>().unwrap()
    };
    let before = made().await;
    for _ in 0..20 {
        assert!(client.get("k").await.unwrap_err().to_string().contains("within max_memory"));
    }
    // Some were open before, and PostgreSQL counts with a delay.
    until("most have needed a new one", async || made().await >= before + 15).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_refused_read_on_postgres() {
    let store = Store::Postgres(Postgres::start(&[]), None);
    let made = "SELECT sum(sessions)::text FROM pg_stat_database";
    a_read_without_room_closes_its_connection(store, made).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn a_refused_read_on_mysql() {
    let store = Store::Mysql(Mysql::start(&[]));
    a_read_without_room_closes_its_connection(store, "SHOW GLOBAL STATUS LIKE 'Connections'").await;
}
