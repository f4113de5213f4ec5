//! A declared counter on PostgreSQL, under stock `pgbench`.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio_postgres::Client;

use crate::{
    common::{command, memory::Watch, ms, servers::*, service::Service},
    report::{Table, median, verdict},
};

const TABLES: &str = "
    CREATE TABLE posts (id bigint PRIMARY KEY, likes bigint NOT NULL DEFAULT 0);
    CREATE TABLE slots (slot int PRIMARY KEY, likes bigint NOT NULL DEFAULT 0);
    CREATE TABLE likes (id bigserial PRIMARY KEY, post_id bigint NOT NULL);
    CREATE TABLE plain_likes (id bigserial PRIMARY KEY, post_id bigint NOT NULL);
    CREATE TABLE plain_posts AS SELECT 1 AS id, 0::bigint AS likes;
    INSERT INTO posts (id) SELECT generate_series(1, 1000); INSERT INTO slots (slot) SELECT generate_series(0, 15)";
const LIKE: &str = "INSERT INTO likes (post_id) VALUES (1);";
const PLAIN: &str = "INSERT INTO plain_likes (post_id) VALUES (1);";

/// Transactions a second.
async fn pgbench(postgres: &Postgres, statements: &str, seconds: u64, flags: &[&str]) -> f64 {
    let script = postgres.directory.path().join("script");
    std::fs::write(&script, format!("\\set slot random(0, 15)\nBEGIN;\n{statements}\nCOMMIT;\n"))
        .unwrap();
    let mut command = Command::new("pgbench");
    command.args(["-n", "-c", "64", "-j", "2", "-M", "prepared", "-T", &seconds.to_string()]);
    command.args(flags).arg("-f").arg(script).arg(postgres.url());
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let rate =
        text.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
    rate.unwrap_or_else(|| panic!("{output:?}"))
}

async fn number(db: &Client, sql: &str) -> i64 {
    db.query_one(sql, &[]).await.unwrap().get(0)
}

/// The lags of another post's likes, in their order, while `load` runs.
async fn lags<T>(db: &Client, load: impl Future<Output = T>) -> (T, Vec<Duration>) {
    let (is_over, count) = (AtomicBool::new(false), "SELECT likes FROM posts WHERE id = 2");
    let probe = async {
        let mut lags = Vec::new();
        while !is_over.load(Relaxed) {
            tokio::time::sleep(ms(fastrand::u64(..100))).await;
            let before = number(db, count).await;
            db.batch_execute("INSERT INTO likes (post_id) VALUES (2)").await.unwrap();
            let committed = Instant::now();
            while number(db, count).await == before {
                tokio::time::sleep(ms(10)).await;
            }
            lags.push(committed.elapsed());
        }
        lags
    };
    tokio::join!(async { (load.await, is_over.store(true, Relaxed)).0 }, probe)
}

fn percentile(lags: &[Duration], percent: usize) -> u128 {
    let mut lags = lags.to_vec();
    lags.sort();
    lags[(lags.len() - 1) * percent / 100].as_millis()
}

async fn start() -> (Postgres, Client, Service) {
    let (postgres, files) = (Postgres::start(&[]), scratch());
    let (db, config) = (postgres.session().await, files.path().join("config.toml"));
    let counter =
        "[[counters]]\nfrom = 'likes'\ntable = 'posts'\nkey = ['post_id']\ncount = 'likes'";
    let settings = format!("sink = '{}'\n{counter}", postgres.url());
    std::fs::write(&config, &settings).unwrap();
    db.batch_execute(TABLES).await.unwrap();
    db.batch_execute(
        &command::run(files.path(), &["sql", "--config", config.to_str().unwrap()]).out,
    )
    .await
    .unwrap();
    let service = Service::start(&settings);
    (postgres, db, service)
}

async fn check(db: &Client, service: &Service) {
    service.client().flush().await.unwrap();
    let missing = "SELECT (SELECT count(*) FROM likes) - sum(likes)::bigint FROM posts";
    assert_eq!(number(db, missing).await, 0);
}

pub async fn rates() {
    let ((postgres, db, mut service), mut table, mut all) =
        (start().await, Table::new(), Vec::new());
    for (peer, more, target) in [
        ("no counter", "", Some(0.75)),
        ("a direct UPDATE", "UPDATE plain_posts SET likes = likes + 1 WHERE id = 1;", Some(4.0)),
        ("16 slotted rows", "UPDATE slots SET likes = likes + 1 WHERE slot = :slot;", None),
    ] {
        let round = async || {
            let (own, some) = lags(&db, pgbench(&postgres, LIKE, 3, &[])).await;
            all.extend(some);
            (own, pgbench(&postgres, &format!("{PLAIN}\n{more}"), 3, &[]).await)
        };
        table.row("64 clients like one post", peer, median(round).await, target);
    }
    service.kill();
    let backlog =
        "INSERT INTO likes (post_id) SELECT 1 + n % 1000 FROM generate_series(1, 1000000) AS n";
    db.batch_execute(backlog).await.unwrap();
    db.batch_execute("CREATE TABLE bare (LIKE coalescer_outbox INCLUDING INDEXES); INSERT INTO bare TABLE coalescer_outbox").await.unwrap();
    let started = Instant::now();
    let rows = db.simple_query("DELETE FROM bare RETURNING id, body").await.unwrap().len();
    let bare = rows as f64 / started.elapsed().as_secs_f64();
    db.batch_execute("UPDATE coalescer_outbox_state SET until_ms = 0").await.unwrap();
    service.restart();
    let (watch, started, client) = (Watch::start(&service), Instant::now(), service.client());
    while client.stats().await.unwrap().outbox_applied < 1_000_000 {
        tokio::time::sleep(ms(20)).await;
    }
    let own = 1e6 / started.elapsed().as_secs_f64();
    table.row(
        "A backlog of a million rows, for 1,000 posts",
        "DELETE … RETURNING",
        (own, bare),
        Some(0.5),
    );
    check(&db, &service).await;
    let lag = percentile(&all, 99);
    println!("\n99th percentile of lag: {lag} ms; target 300, {}", verdict(lag < 300));
    println!("Peak memory with the backlog: {} MiB", watch.peak_mib());
}

pub async fn beside_a_long_transaction() {
    let seconds = std::env::var("COALESCER_SOAK_SECONDS").map_or(600, |it| it.parse().unwrap());
    let (postgres, db, service) = start().await;
    let long = postgres.session().await;
    long.batch_execute(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; INSERT INTO likes (post_id) VALUES (3)",
    )
    .await
    .unwrap();
    let (rate, all) = lags(&db, pgbench(&postgres, LIKE, seconds, &["-R", "2000"])).await;
    long.batch_execute("COMMIT").await.unwrap();
    check(&db, &service).await;
    println!(
        "{rate:.0} likes a second for {seconds} s\n\n| Fifth | Median lag, ms | 99th percentile |\n|--:|--:|--:|"
    );
    for (fifth, lags) in (1..).zip(all.chunks(all.len().div_ceil(5))) {
        println!("| {fifth} | {} | {} |", percentile(lags, 50), percentile(lags, 99));
    }
}
