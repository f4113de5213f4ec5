//! What stops a start, who may call whom, and the way from a local journal.

use coalescer::{Client, config};
use rdkafka::admin::{AdminOptions, NewPartitions};

use crate::{
    broker,
    common::{
        certificates,
        command::{self, Output},
        kafka::{Cluster, Kafka, Setup, hosts},
        servers::*,
        service::Service,
        *,
    },
    store,
};

/// For a start that is to fail.
pub fn serve(data: &std::path::Path, toml: &str) -> Output {
    let file = data.join("other.toml");
    std::fs::write(&file, toml).unwrap();
    let any = "127.0.0.1:0";
    command::run(
        data,
        &["serve", "--listen", any, "--http", any, "--config", file.to_str().unwrap()],
    )
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_topic_that_could_lose_entries_or_is_not_ours_stops_the_start() {
    let (kafka, (data, sink)) = (broker(), store());
    let risky = [
        ("cleanup.policy", "compact"),
        ("unclean.leader.election.enable", "true"),
        ("retention.bytes", "9"),
    ];
    kafka.create("risky", 1, &risky);
    kafka.create("orders", 1, &[("retention.ms", "-1")]);
    kafka.produce("orders", [(0, "an order".into())]);
    let remedy = "--add-config cleanup.policy=delete,retention.ms=-1,retention.bytes=-1,unclean.leader.election.enable=false";
    let cases = [
        ("risky", sink.clone(), remedy),
        ("orders", sink.clone(), "holds other records"),
        ("new", String::new(), "needs a sink"),
        ("new", format!("{sink}\nkafka.properties.'request.required.acks' = '1'"), "must stay all"),
        ("new", format!("{sink}\nkafka.properties.'topic.acks' = 'secret-word'"), "must stay all"),
        ("new", format!("{sink}\nservice.write_tokens = ['w']"), "admin token"),
        (
            "new",
            format!(
                "{sink}\nkafka.properties = {{ acks = 'all', 'sasl.pasword' = 'secret-word' }}"
            ),
            "kafka: ",
        ),
    ];
    for (topic, toml, message) in cases {
        let refused =
            serve(data.path(), &format!("service.journal = '{}'\n{toml}", kafka.url(topic)));
        assert!(
            refused.status == 2
                && refused.err.contains(message)
                && !refused.err.contains("secret-word"),
            "{refused:?}"
        );
    }
    assert_eq!(kafka.span("orders", 0), (0, 1));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn more_partitions_change_no_records_shard() {
    let (kafka, (data, sink)) = (broker(), store());
    let toml = format!("{sink}\nwindow = '1h'");
    let mut first = Cluster::start(&kafka.url("grown"), 1, &format!("{toml}\nkafka.shards = 3"));
    let updates = || (0..30).map(|key| incr(key, 1).id("once"));
    first.client().write_batch(updates()).await;
    first.0[0].service.signal("KILL");
    first.0[0].service.wait();
    let grown = kafka
        .admin()
        .create_partitions(&[NewPartitions::new("grown", 5)], &AdminOptions::new())
        .await;
    assert!(grown.unwrap()[0].is_ok());
    let refused = serve(
        data.path(),
        &format!("service.journal = '{}'\nkafka.shards = 5\n{toml}", kafka.url("grown")),
    );
    assert!(refused.status == 2 && refused.err.contains("has 3 shards"), "{refused:?}");
    let second = Cluster::start(&kafka.url("grown"), 1, &toml);
    assert!(
        second
            .client()
            .write_batch(updates())
            .await
            .iter()
            .all(|it| it.as_ref().unwrap().duplicate)
    );
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn tls_and_logins_hold_toward_kafka_and_between_instances() {
    let (data, sink) = store();
    let tls = certificates::issue(data.path());
    let [ca, cert, key] =
        [&tls.ca, &tls.cert, &tls.key].map(|it| it.as_ref().unwrap().display().to_string());
    let both = data.path().join("broker.pem");
    std::fs::write(&both, [&key, &cert].map(|it| std::fs::read(it).unwrap()).concat()).unwrap();
    let settings = format!(
        "ssl.keystore.type=PEM\nssl.keystore.location={}\nsasl.enabled.mechanisms=PLAIN\n\
         listener.name.l1.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
         required user_app=\"right-word\";",
        both.display()
    );
    let listeners = vec![("SASL_SSL", Vec::new())];
    let kafka = Kafka::start(Setup { settings: &settings, listeners, ..Setup::default() });
    let toml = |password| {
        format!(
            "{sink}\ntimeout = '1s'\nservice.journal = 'kafka://{}/secure'\n\
             service.write_tokens = ['w']\nservice.admin_tokens = ['a']\n\
             service.tls = {{ ca = '{ca}', cert = '{cert}', key = '{key}' }}\n\
             kafka = {{ username = 'app', password = '{password}', tls = {{ ca = '{ca}' }} }}",
            hosts(&kafka.ports[1])
        )
    };
    let refused = serve(data.path(), &toml("wrong-word"));
    assert!(
        refused.err.contains("Invalid username or password") && !refused.err.contains("wrong-word"),
        "{refused:?}"
    );

    let services = [(); 2].map(|()| Service::start(&toml("right-word").replace("'1s'", "'30s'")));
    await_that("both have shards", || services.iter().all(|it| it.log().contains("taken over")));
    let mut settings = config::Client::default();
    (settings.servers, settings.token, settings.tls) =
        (vec![services[0].address()], Some("w".into()), tls);
    let forwarding = Client::new(&settings).unwrap().instances().next().unwrap().1;
    let is_taken = async || {
        forwarding
            .write_batch((0..50).map(|key| incr(key, 1).id("i")))
            .await
            .iter()
            .all(Result::is_ok)
    };
    until("writes are forwarded", is_taken).await;
    assert!(services.iter().all(|it| !it.log().contains("right-word")));

    // One that has another token is refused by its peers.
    let stranger =
        Service::start(&toml("right-word").replace("['a']", "['b']").replace("'1s'", "'30s'"));
    settings.servers = vec![stranger.address()];
    let client = Client::new(&settings).unwrap().instances().next().unwrap().1;
    let is_denied = async || {
        client
            .get_many(0..50, &Default::default())
            .await
            .is_err_and(|it| it.to_string().contains("valid bearer token"))
    };
    until("its calls are denied", is_denied).await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_local_journal_becomes_a_cluster_with_its_positions() {
    let (kafka, (_store, sink)) = (broker(), store());
    kafka.create("clicks", 2, &[]);
    let clicks = |count| {
        kafka.produce(
            "clicks",
            (0..count).map(|n| (n % 2, r#"{"key":"clicks","incr":{"n":1}}"#.into())),
        )
    };
    let alone = format!("{sink}\nwindow = '1h'\nservice.source = '{}'", kafka.url("clicks"));
    let joined = format!("{alone}\nservice.journal = '{}'", kafka.url("joined"));
    let mut service = Service::start(&alone);
    let client = service.client();
    let total = async |key| client.get(key).await.unwrap().and_then(|it| it.int("n"));
    let load = ["load", "-", "--resume", "log", "--key", "url", "--count", "n"];
    clicks(10);
    service.run(&load, "url\nrows\n");
    until("the clicks are read", async || total("clicks").await == Some(10)).await;
    service.kill();
    let refused = serve(service.data.path(), &joined);
    assert!(refused.status == 2 && refused.err.contains("2 pending record(s)"), "{refused:?}");

    service.restart();
    clicks(2);
    until("it reads again", async || total("clicks").await == Some(12)).await;
    service.terminate();
    service.wait();
    assert_eq!(serve(service.data.path(), &format!("{joined}\nkafka.shards = 0")).status, 2);
    service.configure(&joined);
    service.restart();
    clicks(3);
    await_that("the positions have moved", || {
        service.log().contains("has the local journal's positions")
    });
    service.run(&load, "url\nrows\nrows\n");
    until("the new clicks are read", async || total("clicks").await >= Some(15)).await;
    assert_eq!([total("clicks").await, total("rows").await], [Some(15), Some(2)]);
}
