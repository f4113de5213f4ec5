//! A cluster and its source under Kafka's ACLs, with the rights that `docs/cluster.md` lists.

use std::path::Path;

use crate::{
    await_critical, check,
    common::{
        kafka::{Cluster, Kafka, Setup, hosts, java},
        servers::await_that,
        *,
    },
    conditions,
    start::serve,
    store,
};

const PASSWORD: &str = "right-word";
const ONE: &str = r#"{"key":"k","incr":{"n":1}}"#;

/// The test itself comes in by the plain listener, and may do everything.
fn broker() -> Kafka {
    let settings = format!(
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
         super.users=User:ANONYMOUS\nsasl.enabled.mechanisms=PLAIN\n\
         listener.name.l1.plain.sasl.jaas.config=\
         org.apache.kafka.common.security.plain.PlainLoginModule required user_app=\"{PASSWORD}\";"
    );
    let listeners = vec![("SASL_PLAINTEXT", Vec::new())];
    Kafka::start(Setup { settings: &settings, listeners, ..Setup::default() })
}

/// Runs `kafka-acls.sh`.
fn acls(kafka: &Kafka, flags: &str) {
    let mut tool = java(Setup::default().java, "org.apache.kafka.tools.AclCommand");
    tool.args(["--bootstrap-server", &kafka.hosts(), "--force"]).args(flags.split_whitespace());
    let output = tool.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
fn expect_denials(data: &Path, toml: &str, denied: &[&str]) {
    let output = check(data, toml);
    let failures = Vec::from_iter(output.out.lines().filter(|it| it.starts_with("FAIL")));
    let are_these = failures.len() == denied.len()
        && failures.iter().zip(denied).all(|(failure, right)| failure.contains(right));
    assert!(are_these && output.status == i32::from(!denied.is_empty()), "{output:?}");
    assert!(!format!("{output:?}").contains(PASSWORD));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Kafka"]
async fn the_listed_rights_suffice_and_each_that_is_denied_is_named() {
    let (kafka, (data, sink)) = (broker(), store());
    let (data, url) = (data.path(), |topic| format!("kafka://{}/{topic}", hosts(&kafka.ports[1])));
    kafka.create("clicks", 2, &[]);
    let clicks = || kafka.produce("clicks", (0..10).map(|n| (n % 2, ONE.into())));
    let login = format!(
        "{sink}\nhistory = '0s'\nservice.source = '{}'\n\
         kafka = {{ username = 'app', password = '{PASSWORD}', shards = 2 }}",
        url("clicks")
    );
    let toml = format!("service.journal = '{}'\n{login}", url("coalescer"));
    expect_denials(data, &toml, &["Read on the topic coalescer", "Read on the topic clicks"]);
    let refused = serve(data, &toml);
    assert!(refused.status == 2 && refused.err.contains("ACLs deny"), "{refused:?}");

    let manual = include_str!("../../docs/cluster.md").lines();
    let grants = Vec::from_iter(manual.filter_map(|line| line.strip_prefix("allow --")));
    assert_eq!(grants.len(), 4);
    for grant in grants {
        acls(&kafka, &format!("--add --allow-principal User:app --{grant}"));
    }
    let deny = |how, what| acls(&kafka, &format!("--{how} --deny-principal User:app {what}"));
    let create = "--topic coalescer --operation Create";
    deny("add", create);
    expect_denials(data, &toml, &["Create on the topic coalescer"]);
    deny("remove", create);
    expect_denials(data, &toml, &[]);

    // It serves, reads, reclaims and takes over.
    let mut cluster = Cluster::start(&url("coalescer"), 2, &login);
    let client = cluster.client();
    let counts = async |n| {
        let total = async || client.get("k").await.ok()??.int("n");
        until("the clicks are counted", async || total().await == Some(n)).await
    };
    clicks();
    counts(10).await;
    cluster.0[1].service.kill();
    cluster.await_balance();
    clicks();
    counts(20).await;
    await_that("old records are deleted", || (0..2).any(|it| kafka.span("coalescer", it).0 > 0));
    let front = &cluster.0[0];
    let troubles = ["shard_unserved", "source_stopped", "journal_growing", "journal_failing"];
    let is_calm = || conditions(front).iter().all(|it| !troubles.contains(&it.as_str()));
    await_that("nothing is wrong", is_calm);
    expect_denials(data, &toml, &[]);
    assert!(!front.service.log().contains("starts again"), "the trial of Write was taken");

    // Rights go while it runs, and come back.
    let delete = "--topic coalescer --operation Delete";
    let group = "--group coalescer-source- --resource-pattern-type prefixed --operation All";
    [delete, group].into_iter().for_each(|what| deny("add", what));
    let denied = ["Delete on the topic coalescer", "Read on the group coalescer-source-clicks-"];
    await_critical(front, "journal_growing", denied[0]);
    await_critical(front, "source_stopped", denied[1]);
    expect_denials(data, &toml, &denied);
    [delete, group].into_iter().for_each(|what| deny("remove", what));
    clicks();
    counts(30).await;
    await_that("nothing is wrong", is_calm);

    let (write, read) = ("--topic coalescer --operation Write", "--topic clicks --operation Read");
    [write, read].into_iter().for_each(|what| deny("add", what));
    let denied = ["Write on the topic coalescer", "Read on the topic clicks"];
    expect_denials(data, &toml, &denied);
    let write_one = async || {
        let (path, port) = ("POST /v1/updates?max_wait=0", front.service.port);
        http::call(port, path, http::JSON, r#"{"key":"other","incr":{"n":1}}"#).await
    };
    until("callers are told to retry", async || write_one().await.status == 503).await;
    await_critical(front, "shard_unserved", denied[0]);
    deny("remove", write);
    await_critical(front, "source_stopped", denied[1]);
    deny("remove", read);
    clicks();
    counts(40).await;

    // A new instance that may look at its groups, and not join them.
    deny("add", "--group * --operation Read");
    cluster.0[0].service.restart();
    let denied = ["Read on the group coalescer-coalescer", "Read on the group coalescer-source-"];
    await_critical(&cluster.0[0], "shard_unserved", denied[0]);
    await_critical(&cluster.0[0], "source_stopped", denied[1]);
    expect_denials(data, &toml, &denied);

    deny("add", "--topic coalescer --operation DescribeConfigs");
    let output = check(data, &toml);
    assert!(output.out.contains("takes DescribeConfigs"), "{output:?}");
    assert!(cluster.0.iter().all(|it| !it.service.log().contains(PASSWORD)));
}
