//! Metrics, logs, and the files for Prometheus and Grafana.

use std::process::{Command, Stdio};

use crate::{
    common::{
        command::Guard,
        faulty::down,
        servers::free_port,
        service::{Service, fetch},
        *,
    },
    rig::Served,
};

async fn metric(served: &Served, name: &str) -> f64 {
    let (_, text) = served.fetch("/metrics", "").await;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
}

#[test]
async fn metrics_count_what_happened_and_age_rises_while_the_store_is_down() {
    let served = Served::start(|config| config.window = HOUR).await;
    served
        .client
        .write_batch([
            incr("secret-key", 1).id("i"),
            incr("secret-key", 1).id("i"),
            incr("secret-key", 1),
        ])
        .await;
    served.coalescer.write(incr("k", 1).table("")).await.unwrap_err();
    served.client.flush().await.unwrap();
    let expected = [
        ("coalescer_updates_total{result=\"accepted\"}", 2.0),
        ("coalescer_updates_total{result=\"duplicate\"}", 1.0),
        ("coalescer_updates_total{result=\"refused\"}", 1.0),
        ("coalescer_flushes_total{outcome=\"applied\"}", 1.0),
        ("coalescer_updates_per_flush_sum", 2.0),
        ("coalescer_lag_seconds_bucket{le=\"+Inf\"}", 1.0),
        ("coalescer_oldest_unstored_age_seconds", 0.0),
    ];
    for (name, value) in expected {
        assert_eq!(metric(&served, name).await, value, "{name}");
    }
    let (text, docs) =
        (served.fetch("/metrics", "").await.1, include_str!("../../docs/monitoring.md"));
    assert!(!text.contains("secret-key"));
    for name in
        text.lines().filter_map(|line| line.strip_prefix("# TYPE coalescer_")?.split(' ').next())
    {
        assert!(docs.contains(&format!("`{name}`")), "{name} is not documented");
    }

    served.rig.sink.inject(|_| down());
    served.client.write(incr("k", 1)).await.unwrap();
    tokio::time::timeout(ms(100), served.client.flush()).await.unwrap_err();
    until("the breaker opens", async || metric(&served, "coalescer_open_breakers").await == 1.0)
        .await;
    let age = metric(&served, "coalescer_oldest_unstored_age_seconds").await;
    until("it ages", async || {
        metric(&served, "coalescer_oldest_unstored_age_seconds").await > age + 0.29
    })
    .await;
}

#[test(flavor = "multi_thread")]
async fn an_outage_is_one_line_of_the_log_and_a_hot_record_another() {
    let store = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let toml = format!(
        "sink = 'redis://:hunter2@{}'\nstore_timeout = '20ms'\n[monitor]\nperiod = '1s'",
        store.local_addr().unwrap()
    );
    let service = Service::start(&toml);
    let client = service.client();
    until("it is hot", async || {
        client.write_batch((0..500).map(|n| incr(format!("k\n{}", n / 450 * n), 1))).await;
        service.log().contains("a record is hot")
    })
    .await;
    until("it cools", async || service.log().contains("a record has cooled")).await;
    let log = service.log();
    assert!(
        log.matches("store_unavailable").count() == 1
            && log.lines().count() == 4
            && !log.contains("hunter2"),
        "{log}"
    );
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Prometheus"]
async fn prometheus_scrapes_the_service_and_every_query_finds_data() {
    let (service, directory, port) =
        (Service::start("window = '5ms'"), tempfile::tempdir().unwrap(), free_port());
    let (ops, config) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/ops/monitoring"),
        directory.path().join("prometheus.yml"),
    );
    let job = format!(
        "{{job_name: coalescer, static_configs: [{{targets: ['127.0.0.1:{}']}}]}}",
        service.http
    );
    std::fs::write(&config, format!("global: {{scrape_interval: 500ms}}\nscrape_configs: [{job}]"))
        .unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus
        .arg(format!("--config.file={}", config.display()))
        .arg(format!("--web.listen-address=127.0.0.1:{port}"));
    prometheus
        .arg(format!("--storage.tsdb.path={}", directory.path().display()))
        .stderr(Stdio::null());
    let _prometheus = Guard(prometheus.spawn().unwrap());

    let dashboard = json(&std::fs::read_to_string(format!("{ops}/dashboard.json")).unwrap());
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let fill = |query: &str| query.replace("$__rate_interval", "1m").replace("$instance", ".*");
    let mut queries = Vec::from_iter(targets.map(|target| fill(target["expr"].as_str().unwrap())));
    // An alert on a metric that does not exist would never fire.
    let alerts = std::fs::read_to_string(format!("{ops}/alerts.yml")).unwrap();
    let words = alerts.split(|c: char| c != '_' && !c.is_alphanumeric());
    // The cluster's tests read the rest.
    let is_own = |word: &&str| !word.ends_with("shards") && !word.contains("source");
    queries.extend(
        words.filter(|word| word.starts_with("coalescer_")).filter(is_own).map(String::from),
    );
    let client = service.client();
    assert!(queries.len() > 30);
    for query in queries {
        let path = format!(
            "/api/v1/query?query={}",
            String::from_iter(url::form_urlencoded::byte_serialize(query.as_bytes()))
        );
        until(&query, async || {
            client.write(incr("k", 1)).await.unwrap();
            let value = fetch(port, &path, "")
                .filter(|(status, _)| *status == 200)
                .map(|(_, body)| json(&body));
            value.is_some_and(|it| {
                it["data"]["result"].as_array().unwrap().iter().any(|it| it["value"][1] != "NaN")
            })
        })
        .await;
    }
    let checked = command::finish(
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()),
        service.fetch("/metrics").1,
    );
    assert_eq!(checked.status, 0);
}
