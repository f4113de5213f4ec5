//! The cluster and a topic as input, beside Kafka's own tools on the same three brokers.

use std::time::{Duration, Instant};

use coalescer::{Client, Key};
use coalescer_bench::Percentiles;

use crate::{
    common::{
        kafka::{Cluster, Kafka, Setup, java},
        ms,
        resp::Front,
        servers::{Redis, scratch},
    },
    load::{self, RUN, keys, like},
    report::{Table, median, verdict},
};

const JAVA: &str = "-Xmx1g -XX:+UseSerialGC";
const EVENTS: usize = 3_000_000;

fn brokers() -> Kafka {
    Kafka::start(Setup { brokers: 3, java: JAVA, ..Setup::default() })
}

/// The store is a Redis that does not sync, so that it takes little of the two cores.
fn store() -> (Redis, String) {
    let redis = Redis::start(&["--appendonly", "no"]);
    let sink = format!("sink = '{}'", redis.url());
    (redis, sink)
}

fn tool(class: &str, args: &str) -> String {
    let output =
        java(JAVA, &format!("org.apache.kafka.tools.{class}")).args(args.split(' ')).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().lines().last().unwrap().into()
}

/// Sends increments of 1,000 records as JSON, and gives how many a second.
fn produce(kafka: &Kafka, topic: &str) -> f64 {
    let (directory, line) =
        (scratch(), |n| format!("{{\"key\":\"post{n}\",\"incr\":{{\"likes\":1}}}}\n"));
    let file = directory.path().join("payloads");
    std::fs::write(&file, String::from_iter((0..1000).map(line))).unwrap();
    let args = format!(
        "--bootstrap-server {} --topic {topic} --num-records {EVENTS} --throughput -1 \
         --payload-file {} --command-property acks=all",
        kafka.hosts(),
        file.display()
    );
    tool("ProducerPerformance", &args).split(' ').nth(3).unwrap().parse().unwrap()
}

/// Its rate while it fetches, without the time that it takes to join its group.
fn consume(kafka: &Kafka, topic: &str) -> f64 {
    let args =
        format!("--bootstrap-server {} --topic {topic} --num-records {EVENTS}", kafka.hosts());
    tool("ConsumerPerformance", &args).rsplit(", ").next().unwrap().parse().unwrap()
}

fn cpu_seconds<'a>(processes: impl Iterator<Item = &'a crate::common::command::Guard>) -> f64 {
    processes.map(|process| crate::common::command::cpu_seconds(process.0.id())[0]).sum()
}

/// In µs, from the middle of a run. The reads that check its total would count otherwise, and each
/// of those takes an append.
async fn cpu_per_update(client: &Client, seconds: impl Fn() -> [f64; 2]) -> [f64; 2] {
    let look = async || (client.stats().await.unwrap().accepted, seconds());
    let before_run = look().await.0;
    while look().await.0 == before_run {
        tokio::time::sleep(ms(100)).await;
    }
    let (first, (), last) = (look().await, tokio::time::sleep(RUN * 3 / 4).await, look().await);
    [0, 1].map(|it| (last.1[it] - first.1[it]) / (last.0 - first.0) as f64 * 1e6)
}

/// From its first event until its last is acknowledged.
async fn source_rate(kafka: &Kafka, is_cluster: bool) -> f64 {
    let ((_redis, sink), name) = (store(), fastrand::u32(..));
    let journal = if is_cluster {
        format!("service.journal = '{}'", kafka.url(&format!("j{name}")))
    } else {
        String::new()
    };
    let toml = format!(
        "{sink}\n{journal}\nservice.source = '{}'\nkafka.source_group = 'g{name}'",
        kafka.url("events")
    );
    let front = Front::start(&toml);
    let (client, mut started) = (front.service.client(), None);
    loop {
        let accepted = client.stats().await.unwrap().accepted as usize;
        started = started.or((accepted > 0).then(|| (Instant::now(), accepted)));
        if let Some((at, first)) = started.filter(|_| accepted == EVENTS) {
            let rate = (EVENTS - first) as f64 / at.elapsed().as_secs_f64();
            let keys = Vec::from_iter((0..1000).map(|n| Key::from(format!("post{n}"))));
            assert_eq!(load::total(&client.into(), &keys).await, EVENTS);
            return rate;
        }
        tokio::time::sleep(ms(50)).await;
    }
}

pub async fn rates() {
    let (kafka, (_redis, sink)) = (brokers(), store());
    ["events", "peer"]
        .iter()
        .for_each(|topic| kafka.create(topic, 12, &[("min.insync.replicas", "2")]));
    produce(&kafka, "events");
    let producer = median(async || (produce(&kafka, "peer"), 1.0)).await.0;
    let (mut table, mut notes) = (Table::new(), Vec::new());
    for instances in [1, 3] {
        let cluster = Cluster::start(&kafka.url(&format!("rate{instances}")), instances, &sink);
        let client = cluster.client();
        let rate =
            async |callers, batch| load::rate(client.clone().into(), 1000, callers, batch).await;
        // The brokers compile their code as they go.
        for _ in 0..4 {
            rate(64, 100).await;
        }
        for (callers, batch) in [(64, 100), (64, 1000)] {
            let rates = median(async || (rate(callers, batch).await, producer)).await;
            let load = format!("{instances} instance(s), {callers} callers, batches of {batch}");
            table.row(
                &load,
                "`kafka-producer-perf-test`",
                rates,
                Some(if batch == 100 { 1.5 } else { 1.0 }),
            );
            let own = || cpu_seconds(cluster.0.iter().filter_map(|it| it.service.process.as_ref()));
            let both = || [own(), cpu_seconds(kafka.brokers.iter().flatten())];
            let spent = tokio::join!(rate(callers, batch), cpu_per_update(&client, both));
            let [own, brokers] = spent.1;
            notes.push(format!("{load}: an update takes {own:.2} µs of the instances' CPU, and {brokers:.2} of the brokers'."));
        }
        let (key, mut times) = (&keys(1)[0], Vec::new());
        for _ in 0..2000 {
            let sent = Instant::now();
            client.write(like(key)).await.unwrap();
            times.push(sent.elapsed());
        }
        let Percentiles { p50, p99, .. } = Percentiles::of(times);
        notes.push(format!("{instances} instance(s), one caller: {p50:.1} ms at the median, {p99:.1} at the 99th percentile."));
    }
    let consumer = median(async || (consume(&kafka, "events"), 1.0)).await.0;
    for (load, is_cluster) in
        [("A source, with a local journal", false), ("A source, in a cluster of one", true)]
    {
        let rates = median(async || (source_rate(&kafka, is_cluster).await, consumer)).await;
        table.row(load, "`kafka-consumer-perf-test`", rates, Some(0.5));
    }
    println!("\n{}", notes.join("\n"));
}

/// While `event` happens, the longest wait of a writer on each of many records, shortest first.
async fn pauses(client: &Client, event: impl FnOnce()) -> Vec<Duration> {
    let (stop, stopped) = tokio::sync::watch::channel(());
    let writer = |key: &Key| {
        let (client, update, stopped) = (client.clone(), like(key), stopped.clone());
        tokio::spawn(async move {
            let mut longest = Duration::ZERO;
            while stopped.has_changed().is_ok() {
                let sent = Instant::now();
                client.write(update.clone()).await.unwrap();
                longest = longest.max(sent.elapsed());
                tokio::time::sleep(ms(50)).await;
            }
            longest
        })
    };
    let writers = Vec::from_iter(keys(48).iter().map(writer));
    tokio::time::sleep(ms(500)).await;
    tokio::task::block_in_place(event);
    drop(stop);
    let mut pauses = futures::future::try_join_all(writers).await.unwrap();
    pauses.sort();
    pauses
}

pub async fn takeover() {
    let kafka = brokers();
    println!(
        "| Event | Pending records in all | Longest pause, s | Median record's, s | Target |\n|---|--:|--:|--:|---|"
    );
    for (round, pending) in [0, 100_000, 1_000_000].into_iter().enumerate() {
        let (_redis, sink) = store();
        let toml = format!("{sink}\nwindow = '1h'\nmax_memory = '1GiB'\nmax_journal = '4GiB'");
        let mut cluster = Cluster::start(&kafka.url(&format!("takeover{round}")), 3, &toml);
        let client = cluster.client();
        for (event, target) in
            [("A planned stop", 2.0), ("A new instance", 2.0), ("An instance is killed", 15.0)]
        {
            let all = keys(pending);
            for batch in all.chunks(10_000) {
                assert!(client.write_batch(batch.iter().map(like)).await.iter().all(Result::is_ok));
            }
            let pauses = pauses(&client, || {
                let service = &mut cluster.0[2].service;
                match event {
                    "A planned stop" => {
                        service.terminate();
                        let status = service.wait();
                        assert!(status.success(), "{status}: {}", service.log());
                    }
                    "A new instance" => service.restart(),
                    _ => service.kill(),
                }
                // The gauges are a moment behind.
                std::thread::sleep(ms(600));
                cluster.await_balance();
            });
            let pauses = pauses.await;
            let [middle, longest] =
                [pauses[pauses.len() / 2], pauses[pauses.len() - 1]].map(|it| it.as_secs_f64());
            println!(
                "| {event} | {pending} | {longest:.2} | {middle:.2} | {target}, {} |",
                verdict(longest < target)
            );
            client.flush().await.unwrap();
            let some = Vec::from_iter(all.iter().step_by(997).cloned());
            assert_eq!(load::total(&client.clone().into(), &some).await, some.len());
        }
    }
}
