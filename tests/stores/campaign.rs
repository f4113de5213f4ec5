//! The real service against each real store, with SIGKILL on both sides and replies cut short.
//!
//! `COALESCER_KILLS` sets the kills for each store. Every eighth hits the store.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use coalescer::{Bound, Client, Decimal, ErrorKind, RecordId, Update, config};
use serde_json::json;
use tokio::task::block_in_place;

use crate::{
    common::{
        proxy::Proxy,
        resp::{Front, Talk},
        servers::*,
        *,
    },
    shared::fresh,
};

const WRITERS: usize = 4;
const RECORDS: usize = 20;

/// The table with local answers, and one without.
const JUDGED: [&str; 2] = ["local", "records"];

/// Gives its rounds, and how many of its takes were granted, and of its charges in each table.
async fn write(
    client: Client,
    prefix: String,
    writer: usize,
    is_over: Arc<AtomicBool>,
) -> (i64, i64, [i64; 2]) {
    let (mut rounds, mut granted, mut charged) = (0, 0, [0; 2]);
    while !is_over.load(Relaxed) {
        let update = |n: usize| match incr(format!("{prefix}:{n}"), 1) {
            update if n.is_multiple_of(2) => update,
            update => update.incr("sum", Decimal::ONE).set(("last", writer.to_string()), rounds),
        };
        client
            .write_batch((0..RECORDS).map(update))
            .await
            .into_iter()
            .for_each(|result| drop(result.unwrap()));
        if writer == 0 {
            client.write(incr(&prefix, 1)).await.unwrap();
            granted += i64::from(
                client.write(Update::new(&prefix).take("n", 2)).await.unwrap().granted().unwrap(),
            );
        }
        // Each round adds 1 to the budget, and tries to spend 3.
        for (table, charged) in JUDGED.into_iter().zip(&mut charged) {
            let update = || Update::new(format!("{prefix}:budget")).table(table);
            client.write(update().incr("budget", 1)).await.unwrap();
            let charge =
                update().incr("n", 3).incr("calls", 1).at_most("n", Bound::field("budget"));
            *charged += i64::from(loop {
                // A new start has no copy, and cannot read one while the store is down.
                match client.write(charge.clone()).await {
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        tokio::time::sleep(ms(50)).await
                    }
                    result => break result.unwrap().granted().unwrap(),
                }
            });
        }
        rounds += 1;
        tokio::time::sleep(ms(3)).await;
    }
    (rounds, granted, charged)
}

/// Counts by the Redis protocol, which has no safe resend. So after each doubt it takes a new key.
/// Gives each key with the last reply for it.
fn count_by_resp(port: u16, prefix: &str, is_over: &AtomicBool) -> Vec<(String, i64)> {
    let mut counts = Vec::new();
    while !is_over.load(Relaxed) {
        std::thread::sleep(ms(20));
        let Some(mut talk) = Talk::to(port) else { continue };
        let (key, mut count) = (format!("{prefix}:resp:{}", counts.len()), 0);
        while !is_over.load(Relaxed) {
            let reply = talk.run(&format!("HINCRBY {key} n 1"));
            match reply.parse::<i64>() {
                Ok(number) => {
                    count += 1;
                    assert_eq!(number, count, "{key}");
                }
                Err(_) if reply.starts_with("-TRYAGAIN") => {}
                Err(_) => break,
            }
            std::thread::sleep(ms(3));
        }
        counts.push((key, count));
    }
    counts
}

async fn campaign(
    url: &str,
    toml: &str,
    proxies: &[Proxy],
    mut restart_store: Option<&mut (dyn FnMut() + Send)>,
) {
    let kills = std::env::var("COALESCER_KILLS").map_or(24, |kills| kills.parse().unwrap());
    let Front { mut service, port } = block_in_place(|| {
        Front::start(&format!(
            "sink = '{url}'\nwindow = '5ms'\nmax_window = '200ms'\n{toml}\n[tables.local]\nanswers = 'local'"
        ))
    });
    let (front, mut settings) = (Proxy::start(0, service.port).await, config::Client::default());
    (settings.servers, settings.retry_for) =
        (vec![format!("127.0.0.1:{}", front.port)], ms(120_000));
    let (client, prefix, is_over) =
        (Client::new(&settings).unwrap(), fresh("c"), Arc::<AtomicBool>::default());
    let writers = (0..WRITERS)
        .map(|n| tokio::spawn(write(client.clone(), prefix.clone(), n, is_over.clone())));
    let writers = futures::future::join_all(writers);
    let counters = JUDGED.map(|table| {
        let (prefix, is_over) = (format!("{table}:{prefix}"), is_over.clone());
        tokio::task::spawn_blocking(move || count_by_resp(port, &prefix, &is_over))
    });
    proxies.iter().chain([&front]).for_each(|proxy| proxy.cut_one_in(60));
    for kill in 1..=kills {
        until("writes land", async || client.stats().await.unwrap().store_writes > 0).await;
        tokio::time::sleep(ms(fastrand::u64(..200))).await;
        block_in_place(|| match restart_store.as_mut().filter(|_| kill % 8 == 0) {
            Some(restart) => restart(),
            None => service.restart(),
        });
    }
    proxies.iter().chain([&front]).for_each(|proxy| proxy.cut_one_in(0));
    is_over.store(true, Relaxed);
    let ends = Vec::from_iter(writers.await.into_iter().map(Result::unwrap));
    let counters = futures::future::join_all(counters).await;
    client.flush().await.unwrap();
    for counts in counters.into_iter().map(Result::unwrap) {
        assert!(counts.iter().any(|&(_, count)| count > 0));
        for (key, count) in counts {
            let read =
                || Talk::to(port).unwrap().run(&format!("HINCRBY {key} n 0")).parse::<i64>().ok();
            let stored = block_in_place(|| (0..100).find_map(|_| read())).unwrap();
            assert!([count, count + 1].contains(&stored), "{key}: {stored} after {count}");
        }
    }

    assert_eq!(client.dead_letters(0, 1).await.unwrap(), []);
    let found = async |id: RecordId| loop {
        // The store's client may still hold a connection that was cut.
        if let Ok(record) = client.get(&id).await {
            break json(&record.unwrap().to_json(&id))["fields"].take();
        }
    };
    let total: i64 = ends.iter().map(|(rounds, ..)| rounds).sum();
    let last = serde_json::Map::from_iter(
        ends.iter().enumerate().map(|(n, (rounds, ..))| (n.to_string(), json!(rounds - 1))),
    );
    for n in 0..RECORDS {
        let whole = json!({"n": total, "sum": {"$decimal": total.to_string()}, "last": last});
        assert_eq!(
            found(format!("{prefix}:{n}").into()).await,
            if n.is_multiple_of(2) { json!({"n": total}) } else { whole }
        );
    }
    for (place, table) in JUDGED.into_iter().enumerate() {
        // No limit was passed, and no room was denied.
        let calls: i64 = ends.iter().map(|(.., charged)| charged[place]).sum();
        let whole = json!({"budget": total, "n": total / 3 * 3, "calls": total / 3});
        let id = RecordId::new(table, format!("{prefix}:budget"));
        assert_eq!((calls, found(id).await), (total / 3, whole), "{table}");
    }
    assert_eq!(
        (ends[0].1, found(prefix.into()).await),
        (ends[0].0 / 2, json!({"n": ends[0].0 % 2}))
    );
    let cuts: u32 = proxies.iter().map(Proxy::cuts).sum();
    println!(
        "{url}: {kills} kills, {} and {cuts} replies of the service and the store cut, {} updates, all exact",
        front.cuts(),
        total * RECORDS as i64
    );
    assert!(proxies.is_empty() || cuts > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite() {
    let directory = scratch();
    campaign(&format!("sqlite://{}/store.db", directory.path().display()), "", &[], None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sled() {
    let directory = scratch();
    campaign(&format!("sled://{}", directory.path().display()), "", &[], None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn redis() {
    let mut redis = Redis::start(&[]);
    let proxy = Proxy::start(0, redis.port).await;
    campaign(
        &format!("redis://127.0.0.1:{}", proxy.port),
        "",
        &[proxy],
        Some(&mut || redis.restart()),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn redis_cluster() {
    let mut cluster = RedisCluster::start();
    campaign(&cluster.url(), "", &[], Some(&mut || cluster.0[fastrand::usize(..3)].restart()))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    let mut postgres = Postgres::start(&[]);
    let proxy = Proxy::start(0, postgres.port).await;
    campaign(
        &format!("postgres://app@127.0.0.1:{}/postgres", proxy.port),
        "",
        &[proxy],
        Some(&mut || postgres.restart()),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Aerospike, with alternate ports and a command that restarts a node"]
async fn aerospike() {
    let _turn = crate::aerospike::CLUSTER.lock().await;
    let variable = |name| {
        std::env::var(name).unwrap_or_else(|_| panic!("{name} is needed: see docs/testing.md"))
    };
    let mut proxies = Vec::new();
    for pair in variable("COALESCER_TEST_AEROSPIKE_PORTS").split(',') {
        let (alternate, own) = pair.split_once('=').unwrap();
        proxies.push(Proxy::start(alternate.parse().unwrap(), own.parse().unwrap()).await);
    }
    let hosts =
        Vec::from_iter(proxies.iter().map(|proxy| format!("127.0.0.1:{}", proxy.port))).join(",");
    let url = format!("aerospike://{hosts}/{}", aerospike_url().rsplit('/').next().unwrap());
    let command = variable("COALESCER_TEST_AEROSPIKE_RESTART");
    let mut restart = || {
        assert!(std::process::Command::new("sh").args(["-c", &command]).status().unwrap().success())
    };
    campaign(&url, "[aerospike]\nuse_alternate_addresses = true", &proxies, Some(&mut restart))
        .await;
}
