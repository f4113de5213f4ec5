//! Other brokers than three of today's Kafka, and topics that are replaced while they are read.

use std::{
    io::{Read, Result, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread::spawn,
};

use rdkafka::{
    Offset, TopicPartitionList,
    admin::{AdminOptions, AlterConfig, ResourceSpecifier},
};

use crate::{
    await_critical, broker, check,
    common::{
        kafka::{Cluster, Kafka, Setup, hosts},
        resp::Front,
        servers::{await_that, free_port},
        *,
    },
    conditions,
    source::{ONE, count_of_k},
    store,
};

/// Makes a broker answer as Redpanda 24 does: with neither setting of in-sync sets, and only in the
/// versions that have no topic ids.
fn disguise(reply: &mut [u8], is_first: bool) {
    for name in [&b"min.insync.replicas"[..], b"unclean.leader.election.enable"] {
        while let Some(at) = reply.windows(name.len()).position(|it| it == name) {
            reply[at] = b'x';
        }
    }
    // ApiVersions: an id, an error and a count, and then each call's key and its range of versions.
    if is_first && reply[4..6] == [0, 0] {
        let count = usize::from(reply[6]) - 1;
        for call in reply[7..].chunks_exact_mut(7).take(count) {
            match call[..2] {
                [0, 1] => call[5] = 11,
                [0, 3] => call[5] = 8,
                _ => {}
            }
        }
    }
}

fn relay(mut client: TcpStream, to: u16) -> Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", to))?;
    let (mut requests, mut forth) = (client.try_clone()?, server.try_clone()?);
    spawn(move || {
        let _ = std::io::copy(&mut requests, &mut forth);
        forth.shutdown(Shutdown::Both)
    });
    let mut pass = |is_first| {
        let mut length = [0; 4];
        server.read_exact(&mut length)?;
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        server.read_exact(&mut reply)?;
        disguise(&mut reply, is_first);
        client.write_all(&[&length[..], &reply].concat())
    };
    let _ = (0..).try_for_each(|n: u64| pass(n == 0));
    client.shutdown(Shutdown::Both)
}

async fn make_anew(kafka: &Kafka, topic: &str, events: usize) {
    kafka.admin().delete_topics(&[topic], &AdminOptions::new()).await.unwrap();
    kafka.create(topic, 1, &[]);
    kafka.produce(topic, vec![(0, ONE.into()); events]);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn brokers_without_in_sync_sets_or_topic_ids_serve_a_cluster_and_a_source() {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = listener.local_addr().unwrap().port();
    let listeners = vec![("PLAINTEXT", vec![port])];
    let (kafka, (data, sink)) = (Kafka::start(Setup { listeners, ..Setup::default() }), store());
    let to = kafka.ports[1][0];
    spawn(move || listener.incoming().flatten().for_each(|it| drop(spawn(move || relay(it, to)))));

    let url = |topic| format!("kafka://{}/{topic}", hosts(&[port]));
    kafka.create("events", 1, &[]);
    kafka.produce("events", vec![(0, ONE.into()); 100]);
    let toml = format!("{sink}\nkafka.shards = 2\nservice.source = '{}'", url("events"));
    let cluster = Cluster::start(&url("journal"), 1, &toml);
    until("it is read", async || count_of_k(&cluster.0[0]).await == 100).await;
    let checked = check(data.path(), &format!("{toml}\nservice.journal = '{}'", url("journal")));
    assert_eq!(checked.status, 0, "{checked:?}");

    make_anew(&kafka, "events", 300).await;
    await_critical(&cluster.0[0], "source_stopped", "the topic was made anew");
    assert_eq!(count_of_k(&cluster.0[0]).await, 100);
}

#[test]
#[ignore = "needs Kafka"]
fn check_says_that_neither_of_two_brokers_may_fail() {
    let (kafka, (data, sink)) = (Kafka::start(Setup { brokers: 2, ..Setup::default() }), store());
    let toml = format!("{sink}\nservice.journal = '{}'", kafka.url("pair"));
    let expect_risk = |words| {
        let output = check(data.path(), &toml);
        let line = output.out.lines().find(|it| it.starts_with("risk  journal"));
        let says_so =
            line.is_some_and(|it| it.contains(words) && it.contains("no broker may fail"));
        assert!(output.status == 0 && says_so, "{output:?}");
    };
    expect_risk("on two brokers");
    let _cluster = Cluster::start(&kafka.url("pair"), 1, &format!("{sink}\nkafka.shards = 1"));
    expect_risk("has 2 replicas");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_topic_that_is_made_anew_under_its_reader_waits_until_it_is_adopted() {
    let (kafka, (data, sink)) = (broker(), store());
    kafka.create("anew", 1, &[]);
    kafka.produce("anew", vec![(0, ONE.into()); 100]);
    let toml = format!("{sink}\nservice.source = '{}'", kafka.url("anew"));
    let mut front = Front::start(&toml);
    until("it is read", async || count_of_k(&front).await == 100).await;
    make_anew(&kafka, "anew", 300).await;
    await_critical(&front, "source_stopped", "the topic was made anew");
    await_that("all are behind", || front.metric("source_lag_events") == 300.0);
    assert_eq!(count_of_k(&front).await, 100);
    let checked = check(data.path(), &toml);
    assert!(checked.status == 1 && checked.out.contains("made anew"), "{checked:?}");

    // Without the record that was read last, only the topic's id tells.
    front.service.terminate();
    front.service.wait();
    let mut before = TopicPartitionList::new();
    before.add_partition_offset("anew", 0, Offset::Offset(100)).unwrap();
    kafka.admin().delete_records(&before, &AdminOptions::new()).await.unwrap();
    front.service.restart();
    await_critical(&front, "source_stopped", "the topic was made anew");
    assert_eq!(count_of_k(&front).await, 100);

    front.service.terminate();
    front.service.wait();
    front.service.configure(&format!("{toml}\nkafka.adopt_source = true"));
    front.service.restart();
    until("the new topic is read", async || count_of_k(&front).await >= 300).await;
    await_that("check passes", || check(data.path(), &toml).status == 0);
    assert_eq!(count_of_k(&front).await, 300);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn a_retention_that_the_journal_gets_later_is_critical() {
    let (kafka, (_store, sink)) = (broker(), store());
    let cluster = Cluster::start(&kafka.url("altered"), 1, &format!("{sink}\nkafka.shards = 1"));
    let retain = async |time| {
        let change =
            AlterConfig::new(ResourceSpecifier::Topic("altered")).set("retention.ms", time);
        assert!(
            kafka.admin().alter_configs([&change], &AdminOptions::new()).await.unwrap()[0].is_ok()
        );
    };
    retain("3600000").await;
    await_critical(&cluster.0[0], "journal_at_risk", "retention.ms=3600000");
    retain("-1").await;
    await_that("it is over", || !conditions(&cluster.0[0]).contains(&"journal_at_risk".into()));
}
