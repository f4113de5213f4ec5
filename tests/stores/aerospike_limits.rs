//! Aerospike's own limits and settings: each is named, followed when it changes, and kept apart.

use aerospike::{AdminPolicy, Bin, Bins, ReadPolicy, UdfLang, Value, WritePolicy, task::Task};
use coalescer::{
    Ack, Builder, ErrorKind, RecordId, Timestamp, Update,
    sink::{Finding, Outcome, Severity},
};
use futures::{FutureExt, future::join_all};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    aerospike::{CLUSTER, Outsider},
    common::{
        servers::{aerospike_url as url, free_port},
        *,
    },
    sender::{Sender, assert_no_start, is_rejected, is_unavailable},
    shared::{config, fresh, open},
};

/// A namespace of the same cluster whose settings may change, and whose sets may be used up.
fn spare_url() -> String {
    std::env::var("COALESCER_TEST_AEROSPIKE_SPARE").expect("see docs/testing.md")
}

fn namespace(url: &str) -> String {
    format!("namespace;id={}", url.rsplit('/').next().unwrap())
}

async fn configure(context: &str, setting: &str) {
    let (outsider, command) =
        (Outsider::connect().await, format!("set-config:context={context};{setting}"));
    for node in outsider.client.nodes() {
        let replies = node.info(&AdminPolicy::default(), &[&command]).await.unwrap();
        assert_eq!(replies[&command], "ok", "{command}");
    }
    outsider.client.close().await.unwrap();
}

/// Puts the setting back even if the test fails, since the cluster outlives it.
async fn restoring(context: &str, setting: &str, test: impl Future<Output = ()>) {
    let outcome = std::panic::AssertUnwindSafe(test).catch_unwind().await;
    configure(context, setting).await;
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// A setting that refuses an update, the one that allows it, and that update.
fn changeable_limits() -> [(&'static str, &'static str, Update); 2] {
    [
        ("nsup-period=0", "nsup-period=120", incr(fresh("k"), 1).ttl(HOUR)),
        (
            "max-record-size=65536",
            "max-record-size=1048576",
            Update::new(fresh("k")).set("text", "x".repeat(100_000)),
        ),
    ]
}

#[test]
#[ignore = "needs Aerospike, with a spare namespace"]
async fn the_sink_learns_a_changed_limit_again() {
    let (_turn, context) = (CLUSTER.lock().await, namespace(&spare_url()));
    for (strict, loose, update) in changeable_limits() {
        configure(&context, strict).await;
        restoring(&context, loose, async {
            let mut sender = Sender::new(&spare_url(), "");
            sender.sink.check().await.unwrap();
            let mut record = update.record().clone();
            let mut patch = update.clone().into_patch(Timestamp::now()).unwrap();
            let before = patch.clone();
            let why = sender.sink.prepare(&mut record, &mut patch).unwrap_err().to_string();
            assert!(why.contains(strict.split('=').next().unwrap()), "{why}");
            configure(&context, loose).await;
            assert!(sender.sink.relearn(&record.table).await);
            sender.sink.prepare(&mut record, &mut patch).unwrap();
            assert_eq!((patch, sender.send(update).await), (before, Outcome::Applied));
        })
        .await;
    }
}

#[test]
#[ignore = "needs Aerospike, with a spare namespace"]
async fn a_refused_update_is_accepted_once_the_limit_is_raised() {
    let (_turn, context) = (CLUSTER.lock().await, namespace(&spare_url()));
    for (strict, loose, update) in changeable_limits() {
        configure(&context, strict).await;
        restoring(&context, loose, async {
            let (coalescer, _data) = open(&spare_url(), "").await;
            let error = coalescer.write(update.clone()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            configure(&context, loose).await;
            outlast(ms(1000)).await;
            coalescer.write(update).await.unwrap();
        })
        .await;
    }
}

#[test]
#[ignore = "needs Aerospike, with a spare namespace"]
async fn deletes_go_on_after_expiry_is_turned_off() {
    let (_turn, context) = (CLUSTER.lock().await, namespace(&spare_url()));
    restoring(&context, "nsup-period=120", async {
        let ((coalescer, _data), key) = (open(&spare_url(), "").await, fresh("k"));
        coalescer.write(incr(&key, 1)).await.unwrap();
        configure(&context, "nsup-period=0").await;
        let deleted = tokio::time::timeout(ms(30_000), coalescer.write(Update::new(&key).delete()));
        deleted.await.unwrap().unwrap();
        assert_eq!(count(&coalescer, &key).await, None);
    })
    .await;
}

#[test]
#[ignore = "needs Aerospike, with a spare namespace"]
async fn the_limit_on_sets_is_named() {
    let _turn = CLUSTER.lock().await;
    let (coalescer, _data) = open(&spare_url(), "").await;
    coalescer.write(incr(fresh("k"), 1)).await.unwrap();
    let mut sender = Sender::new(&spare_url(), "");
    let outcomes = sender.send_all((0..4095).map(|n| incr(1, 1).table(format!("set{n}")))).await;
    let refused = Vec::from_iter(outcomes.iter().filter(|it| **it != Outcome::Applied));
    assert!((1..100).contains(&refused.len()), "{refused:?}");
    assert!(refused.iter().all(|outcome| is_rejected(outcome, "4,095 sets")), "{refused:?}");

    // This instance may have started before the sets were used up.
    let late = || incr(1, 1).incr("m", 1).table("late");
    let error = tokio::time::timeout(ms(10_000), coalescer.write(late())).await.unwrap();
    assert!(error.as_ref().unwrap_err().to_string().contains("4,095 sets"), "{error:?}");
    assert_eq!(coalescer.write(late()).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(count(&coalescer, RecordId::new("late", 1)).await, None);
    coalescer.write(incr(fresh("k"), 1)).await.unwrap();
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn batches_fit_the_servers_limit_also_when_it_is_lowered() {
    let _turn = CLUSTER.lock().await;
    configure("service", "batch-max-requests=100").await;
    restoring("service", "batch-max-requests=0", async {
        let ((coalescer, _data), prefix) = (open(&url(), "").await, fresh("k"));
        let updates = || (0..5000).map(|n| incr(format!("{prefix}:{n}"), 1));
        coalescer.write_atomic(updates()).await.unwrap();
        assert_eq!(coalescer.stats().unavailable, 0);
        configure("service", "batch-max-requests=30").await;
        coalescer.write_atomic(updates()).await.unwrap();
        assert_eq!(coalescer.stats().in_doubt, 0);
        for n in (0..5000).step_by(7) {
            assert_eq!(count(&coalescer, format!("{prefix}:{n}")).await, Some(2));
        }
    })
    .await;
}

/// Leaves the set `full` without room for another record.
async fn fill_a_set() -> String {
    let context = format!("{};set=full", namespace(&url()));
    let updates = (0..20).map(|_| incr(fresh("k"), 1).table("full"));
    assert_eq!(Sender::new(&url(), "").send_all(updates).await, vec![Outcome::Applied; 20]);
    configure(&context, "stop-writes-count=1").await;
    context
}

#[test]
#[ignore = "needs Aerospike"]
async fn a_full_set_fails_alone_in_its_call() {
    let _turn = CLUSTER.lock().await;
    restoring(&fill_a_set().await, "stop-writes-count=0", async {
        let updates = (0..400).map(|n| {
            let update = incr(fresh("k"), 1).table(["records", "full"][n % 2]);
            if n % 4 < 2 { update } else { update.returning() }
        });
        for (n, outcome) in Sender::new(&url(), "").send_all(updates).await.iter().enumerate() {
            let is_stored = matches!(outcome, Outcome::Applied | Outcome::Answered(_));
            let is_full = is_unavailable(outcome, "\"full\" is at its stop-writes-count");
            assert!(if n % 2 == 0 { is_stored } else { is_full }, "{outcome:?}");
        }
    })
    .await;
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn a_full_set_holds_up_no_other() {
    let _turn = CLUSTER.lock().await;
    let (coalescer, _data) = open(&url(), "").await;
    restoring(&fill_a_set().await, "stop-writes-count=0", async {
        let updates = |table, count| (0..count).map(move |_| incr(fresh("k"), 1).table(table));
        coalescer.with_ack(Ack::Durable).write_atomic(updates("full", 200)).await.unwrap();
        until("they are refused", async || coalescer.stats().unavailable >= 200).await;
        // Long enough for them to open a breaker, if they could.
        outlast(ms(2000)).await;
        let others = coalescer.write_atomic(updates("records", 1000));
        tokio::time::timeout(ms(3000), others).await.expect("they are stored at once").unwrap();
    })
    .await;
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.stats().dead_letters, 0);
}

async fn inspect(url: &str, toml: &str) -> Vec<Finding> {
    Sender::new(url, toml).sink.inspect().await
}

fn has(findings: &[Finding], severity: Severity, subject: &str, words: &str) -> bool {
    findings.iter().any(|it| {
        it.severity == severity && it.subject.starts_with(subject) && it.message.contains(words)
    })
}

#[test]
#[ignore = "needs Aerospike"]
async fn an_inspection_names_each_node_and_table_and_changes_nothing() {
    let (_turn, outsider, table) = (CLUSTER.lock().await, Outsider::connect().await, fresh("t"));
    let toml = format!("aerospike.commit_level = 'master'\n[tables.{table}]\nchunk_above = '4KiB'");
    let found = inspect(&url(), &toml).await;
    assert!(found.iter().all(|it| it.severity < Severity::Failure), "{found:#?}");
    assert!(has(&found, Severity::Risk, "aerospike", "commit_level"));
    for subject in [&format!("tables.{table}"), "coalescer_parts"] {
        assert!(has(&found, Severity::Fine, subject, "read and written"));
    }
    for node in outsider.client.nodes() {
        assert!(has(&found, Severity::Fine, &format!("node {}", node.name()), node.address()));
        let sets = node.info(&AdminPolicy::default(), &["sets"]).await.unwrap();
        assert!(!sets["sets"].contains(&table));
    }
}

#[test]
#[ignore = "needs Aerospike, with a spare namespace and alternate ports"]
async fn an_inspection_gives_each_failure_its_remedy() {
    let (_turn, context) = (CLUSTER.lock().await, namespace(&spare_url()));
    let chunked = "[tables.docs]\nchunk_above = '512KiB'";
    let settings = [
        ("nsup-period=0", "nsup-period=120", Severity::Risk, "set nsup-period"),
        ("default-ttl=600", "default-ttl=0", Severity::Risk, "set default-ttl"),
        ("evict-used-pct=60", "evict-used-pct=0", Severity::Risk, "evicts"),
        ("max-record-size=65536", "max-record-size=1048576", Severity::Failure, "raise max-record"),
        ("max-record-size=262144", "max-record-size=1048576", Severity::Risk, "lower chunk_above"),
    ];
    for (bad, good, severity, remedy) in settings {
        assert!(!has(&inspect(&spare_url(), chunked).await, severity, "namespace", remedy));
        configure(&context, bad).await;
        restoring(&context, good, async {
            let found = inspect(&spare_url(), chunked).await;
            assert!(has(&found, severity, "namespace", remedy), "{found:#?}");
        })
        .await;
    }
    restoring(&fill_a_set().await, "stop-writes-count=0", async {
        let found = inspect(&url(), "[tables.full]").await;
        assert!(has(&found, Severity::Failure, "tables.full", "stop-writes-count"), "{found:#?}");
    })
    .await;
    let failures = [
        (url() + "s", "", "connection", "has no namespace"),
        (url(), "[tables.'a:b']", "tables.a:b", "rename the table"),
        (url(), "aerospike.use_alternate_addresses = true", "nodes", "access-address"),
        (format!("aerospike://127.0.0.1:{}/test", free_port()), "", "connection", "that it runs"),
    ];
    for (url, toml, subject, remedy) in failures {
        let found = inspect(&url, toml).await;
        assert!(has(&found, Severity::Failure, subject, remedy), "{found:#?}");
    }
}

/// Gives the record a bin `bad` whose text is not UTF-8. Only a UDF can, from this client.
async fn spoil(outsider: &Outsider, key: &str) {
    let source = b"function spoil(r) r.bad = 'a\\255' r.n = 5 aerospike:create(r) end";
    let policy = AdminPolicy::default();
    let task = outsider.client.register_udf(&policy, source, "spoil.lua", UdfLang::Lua).await;
    task.unwrap().wait_till_complete(None).await.unwrap();
    let key = outsider.key("records", key);
    outsider
        .client
        .execute_udf(&WritePolicy::default(), &key, "spoil", "spoil", &[])
        .await
        .unwrap();
}

#[test]
#[ignore = "needs Aerospike"]
async fn an_undecodable_bin_stops_neither_other_records_nor_other_bins() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key, doomed) = (Outsider::connect().await, fresh("k"), fresh("k"));
    spoil(&outsider, &key).await;
    spoil(&outsider, &doomed).await;
    let keys = [key.clone()].into_iter().chain((0..200).map(|_| fresh("k")));
    let takes = keys.map(|key| Update::new(key).take("n", 1));
    let outcomes = Sender::new(&url(), "").send_all(takes).await;
    assert!(outcomes.iter().all(|it| matches!(it, Outcome::Answered(_))), "{outcomes:?}");

    let (coalescer, _data) = open(&url(), "").await;
    let unread = coalescer.get(&key).await.unwrap_err();
    let unchanged = coalescer.write(Update::new(&key).incr("bad", 1)).await.unwrap_err();
    assert_eq!((unread.kind(), unchanged.kind()), (ErrorKind::Invalid, ErrorKind::Rejected));
    assert!([unread, unchanged].iter().all(|error| error.to_string().contains("UTF-8")));
    coalescer.write(incr(&key, -1).returning().unset("bad")).await.unwrap();
    assert_eq!(fields(&coalescer, &key).await, json!({"n": 3}));
    coalescer.write(Update::new(&doomed).expire_at(Timestamp::UNIX_EPOCH)).await.unwrap();
    assert_eq!(fields(&coalescer, &doomed).await, json!(null));
}

#[test]
#[ignore = "needs Aerospike"]
async fn a_foreign_value_in_a_map_survives_a_rewrite_of_its_neighbours() {
    let _turn = CLUSTER.lock().await;
    let (outsider, key) = (Outsider::connect().await, fresh("k"));
    let own = outsider.key("records", &*key);
    let map = |views: i64| {
        let entries = [(Value::Blob(vec![1]), 7.into()), ("views".into(), views.into())];
        Value::SortedMap(entries.into())
    };
    let bins = [Bin::new("n", 5.into()), Bin::new("map", map(1))];
    outsider.client.put(&WritePolicy::default(), &own, &bins).await.unwrap();
    let (coalescer, _data) = open(&url(), "").await;
    let merged = [Update::new(&key).take("n", 1), Update::new(&key).incr(("map", "views"), 2)];
    assert!(coalescer.write_batch(merged).await.iter().all(Result::is_ok));
    assert_eq!(coalescer.stats().store_writes, 1);
    let after = outsider.client.get(&ReadPolicy::default(), &own, Bins::All).await.unwrap();
    assert_eq!([&after.bins["n"], &after.bins["map"]], [&4.into(), &map(3)]);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Aerospike"]
async fn reads_leave_connections_for_flushes() {
    let _turn = CLUSTER.lock().await;
    let mut sender = Sender::new(&url(), "[aerospike]\nmax_connections = 6");
    let (sink, record) = (sender.sink.clone(), RecordId::from(fresh("k")));
    let reads = join_all((0..2000).map(|_| sink.read(&record, &[])));
    let writes = async {
        for _ in 0..20 {
            assert_eq!(sender.send(incr(&record, 1)).await, Outcome::Applied);
        }
    };
    let (reads, ()) = tokio::join!(reads, writes);
    assert_eq!(reads.iter().find_map(|read| read.as_ref().err()), None);
}

#[test]
#[ignore = "needs Aerospike, with alternate ports"]
async fn a_peer_that_advertises_an_unreachable_address_stops_the_start() {
    let _turn = CLUSTER.lock().await;
    // Nothing listens on the alternate ports unless a test relays them.
    let (config, _data) = config(&url(), "[aerospike]\nuse_alternate_addresses = true");
    assert_no_start(config, &["cannot be reached at 127.0.0.1:", "access-address"]).await;
}

#[test]
#[ignore = "needs Aerospike, and commands that pause and resume one of its nodes"]
async fn a_peer_that_has_just_stopped_lets_the_start_go_on() {
    let _turn = CLUSTER.lock().await;
    let run = |name| {
        let command = std::env::var(name).unwrap();
        assert!(
            std::process::Command::new("sh").args(["-c", &command]).status().unwrap().success()
        );
    };
    let (config, _data) = config(&url(), "");
    run("COALESCER_TEST_AEROSPIKE_PAUSE");
    let opened = Builder::from(config).open().await;
    run("COALESCER_TEST_AEROSPIKE_RESUME");
    // The next test needs the whole cluster.
    run("COALESCER_TEST_AEROSPIKE_RESTART");
    opened.unwrap().with_ack(Ack::Stored).write(incr(fresh("k"), 1)).await.unwrap();
}

#[test]
async fn tls_files_without_a_name_stop_the_start_and_a_cluster_that_is_down_does_not() {
    let url = format!("aerospike://127.0.0.1:{}/test", free_port());
    let (mut config, data) = config(&url, "");
    drop(Builder::from(config.clone()).open().await.unwrap());
    config.sink_tls = certificates::issue(data.path());
    assert_no_start(config, &["[sink_tls]", "aerospike.tls_name"]).await;
}

/// The Community Edition has no users, so this answers each login as the Enterprise Edition does.
#[test]
async fn a_refused_login_stops_the_start() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("aerospike://app:hunter2@{}/test", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let mut invalid_credential = [0; 24];
        invalid_credential[..10].copy_from_slice(&[2, 2, 0, 0, 0, 0, 0, 16, 0, 65]);
        while let Ok((mut client, _)) = listener.accept().await {
            let _ = client.read(&mut [0; 1024]).await;
            let _ = client.write_all(&invalid_credential).await;
        }
    });
    let (config, _data) = config(&url, "");
    assert!(!assert_no_start(config, &["user and password"]).await.contains("hunter2"));
}
