//! A topic as input.

use coalescer::{Client, RecordId};
use rdkafka::{
    Offset, TopicPartitionList,
    admin::AdminOptions,
    producer::{BaseProducer, BaseRecord, Producer},
};

use crate::{
    await_critical, broker,
    common::{
        kafka::{Cluster, WAIT},
        resp::Front,
        servers::{Redis, await_that},
        *,
    },
    start::serve,
    store,
};

const RULES: &str = "[[rules]]\nkey = ['url']\ncount = 'n'\n[[rules]]\ntable = 'users'\nkey = ['user']\nincr = { n = 'size' }";
pub const ONE: &str = r#"{"key":"k","incr":{"n":1}}"#;

async fn total(client: &Client, records: impl Iterator<Item = RecordId>) -> i64 {
    let records = client.get_many(records, &Default::default()).await.unwrap_or_default();
    records.into_iter().flatten().filter_map(|it| it.int("n")).sum()
}

pub async fn count_of_k(front: &Front) -> i64 {
    total(&front.service.client(), ["k".into()].into_iter()).await
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn events_count_once_through_kills_and_rebalances() {
    const ROUND: i32 = 20_000;
    let kafka = broker();
    for (topic, instances) in [("alone", 1), ("shared", 3)] {
        let (_store, sink) = store();
        kafka.create(topic, 4, &[]);
        let toml = format!("{sink}\nservice.source = '{}'\n{RULES}", kafka.url(topic));
        let mut cluster = match instances {
            1 => Cluster(vec![Front::start(&toml)]),
            _ => Cluster::start(&kafka.url("journal"), instances, &toml),
        };
        let (client, urls) = (cluster.client(), || (0..100).map(RecordId::from));
        let event = |n: i32| match n {
            7 => (3, "nonsense".into()),
            _ => (n % 4, format!(r#"{{"url":{},"user":{},"size":2}}"#, n % 100, n % 37)),
        };
        for round in 0..4 {
            let before = total(&client, urls()).await;
            kafka.produce(topic, (0..ROUND).map(event));
            until("some are read", async || total(&client, urls()).await > before).await;
            let service = &mut cluster.0[round % instances].service;
            if round % 2 == 1 {
                service.terminate();
                assert!(service.wait().success());
            }
            service.restart();
        }
        let events = 4 * i64::from(ROUND - 1);
        let is_read = |front: &Front| front.metric("source_lag_events") == 0.0;
        until("all are read", async || {
            total(&client, urls()).await >= events && cluster.0.iter().all(is_read)
        })
        .await;
        client.flush().await.unwrap();
        let users = (0..37).map(|user| RecordId::new("users", user));
        assert_eq!(
            [total(&client, urls()).await, total(&client, users).await],
            [events, 2 * events]
        );
        let mut letters = Vec::from_iter(
            client.dead_letters(0, 9).await.unwrap().into_iter().map(|it| it.reason),
        );
        letters.sort_by_key(|it| (it.len(), it.clone()));
        let place = |offset| format!("{topic}/3 at offset {offset}: not valid JSON");
        assert!(
            letters.len() == 4
                && letters
                    .iter()
                    .zip([1, 5001, 10_001, 15_001])
                    .all(|(it, at)| it.starts_with(&place(at))),
            "{letters:?}"
        );
    }
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn aborted_events_do_not_count_and_refused_or_deleted_ones_are_dead_letters() {
    let (kafka, (_store, sink)) = (broker(), store());
    kafka.create("odd", 1, &[]);
    let producer: BaseProducer = kafka
        .config()
        .set("transactional.id", "t")
        .set("compression.type", "zstd")
        .create()
        .unwrap();
    producer.init_transactions(WAIT).unwrap();
    let refused = r#"{"table":"typo","key":1,"incr":{"n":1}}"#;
    for (events, commits) in [([ONE, ONE], true), ([ONE, ONE], false), ([refused, ONE], true)] {
        producer.begin_transaction().unwrap();
        events
            .iter()
            .for_each(|&it| producer.send(BaseRecord::<(), _>::to("odd").payload(it)).unwrap());
        producer.flush(WAIT).unwrap();
        if commits { producer.commit_transaction(WAIT) } else { producer.abort_transaction(WAIT) }
            .unwrap();
    }
    let toml = format!(
        "{sink}\nservice.source = '{}'\nstrict_tables = true\n[tables.records]",
        kafka.url("odd")
    );
    let mut front = Front::start(&toml);
    until("all is read", async || {
        count_of_k(&front).await >= 3 && front.metric("source_lag_events") == 0.0
    })
    .await;
    front.service.terminate();
    front.service.wait();

    kafka.produce("odd", (0..10).map(|_| (0, ONE.into())));
    let mut before = TopicPartitionList::new();
    before.add_partition_offset("odd", 0, Offset::Offset(15)).unwrap();
    kafka.admin().delete_records(&before, &AdminOptions::new()).await.unwrap();
    front.service.restart();
    until("the rest is read", async || count_of_k(&front).await >= 7).await;
    let client = front.service.client();
    let letters = client.dead_letters(0, 9).await.unwrap();
    assert!(
        letters[0].reason.starts_with("odd/0 at offset 6: table")
            && letters[0].to_json().contains("typo"),
        "{letters:?}"
    );
    assert!(letters[1].reason.ends_with("to 14 were deleted before they were read"), "{letters:?}");
    assert!(
        client
            .retry_dead_letters(&[letters[0].id])
            .await
            .unwrap_err()
            .to_string()
            .contains("mend it")
    );
    assert_eq!((letters.len(), count_of_k(&front).await), (2, 7));
    let (id, with) = (letters[0].id.to_string(), r#"{"incr":{"n":1}}"#);
    let mend =
        ["dead-letters", "mend", &id, "--to-table", "records", "--to-key", "k", "--with", with];
    let output = front.service.run(&mend, "");
    assert_eq!((output.status, count_of_k(&front).await), (0, 8), "{output:?}");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka and Redis"]
async fn an_update_that_waits_for_the_store_is_not_passed_by_its_records_next() {
    let (kafka, mut redis) = (broker(), Redis::start(&[]));
    kafka.create("ordered", 1, &[]);
    let limited = r#"{"key":"k","incr":{"n":5},"limit":{"n":{"at_most":1000}}}"#;
    let (sink, source) = (redis.url(), kafka.url("ordered"));
    let front =
        Front::start(&format!("sink = '{sink}'\nanswers = 'local'\nservice.source = '{source}'"));
    kafka.produce("ordered", [(0, r#"{"key":"first","incr":{"n":1}}"#.into())]);
    await_that("it reads", || front.metric(r#"flushes_total{outcome="applied"}"#) > 0.0);
    redis.kill();
    kafka.produce("ordered", [limited, r#"{"key":"k","set":{"n":100}}"#].map(|it| (0, it.into())));
    let client = front.service.client();
    until("it is refused", async || client.stats().await.unwrap().refused > 0).await;
    redis.restart();
    until("both are taken", async || client.stats().await.unwrap().accepted == 3).await;
    until("the store answers", async || count_of_k(&front).await > 0).await;
    assert_eq!(count_of_k(&front).await, 100);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_second_journal_or_a_new_topic_is_noticed_and_read_only_if_it_is_adopted() {
    let (kafka, (data, sink)) = (broker(), store());
    kafka.create("once", 2, &[]);
    let produce = |count| kafka.produce("once", (0..count).map(|n| (n % 2, ONE.into())));
    let toml = format!("{sink}\nservice.source = '{}'", kafka.url("once"));
    let adopting = format!("{toml}\nkafka.adopt_source = true");
    let mut first = Front::start(&toml);
    produce(10);
    until("it is read", async || count_of_k(&first).await == 10).await;
    let second = serve(data.path(), &toml);
    assert!(second.status == 2 && second.err.contains("would count events again"), "{second:?}");
    produce(10);
    until("the first goes on", async || count_of_k(&first).await >= 20).await;
    first.service.terminate();
    first.service.wait();

    produce(10);
    let mut heir = Front::start(&adopting);
    until("the heir goes on", async || count_of_k(&heir).await >= 30).await;
    heir.service.terminate();
    heir.service.wait();

    kafka.admin().delete_topics(&["once"], &AdminOptions::new()).await.unwrap();
    kafka.create("once", 2, &[]);
    produce(100);
    let port = format!("service.resp = '127.0.0.1:{}'", heir.port);
    heir.service.configure(&format!("{port}\n{toml}"));
    heir.service.restart();
    await_critical(&heir, "source_stopped", "made anew");
    await_that("both partitions are judged", || heir.metric("source_lag_events") == 100.0);
    assert_eq!(count_of_k(&heir).await, 30);
    heir.service.terminate();
    heir.service.wait();
    heir.service.configure(&adopting);
    heir.service.restart();
    until("the new topic is read", async || count_of_k(&heir).await >= 130).await;
    assert_eq!(count_of_k(&heir).await, 130);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn json_behind_a_schema_id_counts_and_other_encodings_are_dead_letters() {
    let (kafka, (_store, sink)) = (broker(), store());
    kafka.create("registry", 1, &[]);
    let guid = format!("\x01{}{ONE}", "{".repeat(16));
    // The last two are Avro's 5 and an empty message of Protobuf, not blank records.
    let events = [&format!("\0\0\0\0{{{ONE}"), &guid, ONE, "\0\0\0\0\x01\n", "\0\0\0\0\x01\0"];
    kafka.produce("registry", events.map(|it| (0, it.into())));
    let front = Front::start(&format!("{sink}\nservice.source = '{}'", kafka.url("registry")));
    let client = front.service.client();
    until("all is read", async || client.dead_letters(0, 9).await.unwrap().len() >= 2).await;
    let letters = client.dead_letters(0, 9).await.unwrap();
    assert!(letters.iter().all(|it| it.reason.contains("Avro or Protobuf")), "{letters:?}");
    assert_eq!((letters.len(), count_of_k(&front).await), (2, 3));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_second_journal_is_refused_though_kafka_has_forgotten_the_group() {
    let (kafka, (data, sink)) = (broker(), store());
    kafka.create("forgotten", 1, &[]);
    kafka.produce("forgotten", vec![(0, ONE.into()); 10]);
    let source = kafka.url("forgotten");
    let toml = format!("{sink}\nservice.source = '{source}'\nkafka.source_group = 'week'");
    let forget = async |front: &mut Front| {
        front.service.terminate();
        front.service.wait();
        let (admin, options) = (kafka.admin(), AdminOptions::new());
        let is_deleted =
            async || admin.delete_groups(&["week"], &options).await.unwrap()[0].is_ok();
        until("the group is forgotten", is_deleted).await;
    };
    let mut first = Front::start(&toml);
    until("it is read", async || count_of_k(&first).await == 10).await;
    forget(&mut first).await;
    let second = serve(data.path(), &toml);
    assert!(second.status == 2 && second.err.contains("Kafka has forgotten"), "{second:?}");

    first.service.restart();
    kafka.produce("forgotten", [(0, ONE.into())]);
    until("the first goes on", async || count_of_k(&first).await >= 11).await;
    assert_eq!(count_of_k(&first).await, 11);
    forget(&mut first).await;
    let heir = Front::start(&format!("{toml}\nkafka.adopt_source = true"));
    until("the heir reads from the start", async || count_of_k(&heir).await == 22).await;
}
