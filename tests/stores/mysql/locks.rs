//! The server is never hurt, and one table's or row's trouble stays its own.

use coalescer::{
    Ack, Read, RecordId, Update,
    sink::{self, Outcome},
};
use tokio::time::timeout;

use super::with_schema;
use crate::{
    common::*,
    postgres_locks::flushes,
    shared::{config, open},
};

const TWO: &str =
    "CREATE TABLE a (id int PRIMARY KEY, n bigint, parent int); CREATE TABLE b LIKE a";
const MAPPING: &str = "[tables.a]\nkey = ['id']\non_missing = 'create'\n[tables.b]\nkey = ['id']\non_missing = 'create'";

fn row(table: &str, id: i64) -> RecordId {
    RecordId::new(table, id)
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn a_locked_or_half_inserted_row_is_busy_alone_under_any_kind_of_key() {
    let (mysql, session) = with_schema(&[], "DO 1").await;
    type Spell = fn(i64) -> String;
    let kinds: [(_, Spell); 6] = [
        ("bigint unsigned", |n| n.to_string()),
        ("varchar(9) COLLATE utf8mb4_unicode_ci", |n| format!("k{n}")),
        ("char(9) CHARACTER SET latin1", |n| format!("k{n}")),
        ("date", |n| format!("2026-01-{n:02}")),
        ("datetime", |n| format!("2026-01-{n:02}T00:00:00Z")),
        ("decimal(4)", |n| n.to_string()),
    ];
    for (kind, spell) in kinds {
        let [first, last] = [1, 9].map(|n| spell(n).replace('Z', ""));
        session
            .run(&format!("DROP TABLE IF EXISTS a; CREATE TABLE a (id {kind} UNIQUE, n int)"))
            .await;
        let sink = sink::connect(
            &config(&mysql.url(), "[tables.a]\nkey = ['id']\non_missing = 'create'").0,
        )
        .unwrap();
        let key = |n| spell(n).parse().map_or_else(|_| spell(n).into(), coalescer::Key::Int);
        let write = async |last| {
            sink.write(&flushes((1..=last).map(|n| incr(RecordId::new("a", key(n)), 1)))).await
        };
        assert_eq!(write(5).await, vec![Outcome::Applied; 5], "{kind}");
        let hold = format!(
            "BEGIN; UPDATE a SET n = 10 WHERE id = '{first}'; INSERT INTO a VALUES ('{last}', 10)"
        );
        session.run(&hold).await;
        let mut expected = vec![Outcome::Applied; 9];
        (expected[0], expected[8]) = (Outcome::Busy, Outcome::Busy);
        assert_eq!(write(9).await, expected, "{kind}");
        assert_eq!(session.run("COMMIT; SELECT sum(n) FROM a").await, "31", "{kind}");
    }
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn a_timeout_on_a_gap_or_a_parent_undoes_the_whole_batch_and_delays_that_row_alone() {
    let schema = format!(
        "{TWO}; ALTER TABLE a ADD FOREIGN KEY (parent) REFERENCES b (id);
         INSERT INTO a (id, n) VALUES (1, 0), (2, 0), (3, 0), (100, 0); INSERT INTO b (id) VALUES (1)"
    );
    let (mysql, session) = with_schema(&[], &schema).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    session.run("BEGIN; SELECT * FROM a WHERE id > 100 FOR UPDATE; UPDATE b SET n = 1").await;
    // The first statement succeeds each time, and the server keeps it when a later one times out.
    let updates = [
        incr(row("a", 1), 1),
        incr(row("a", 2), 1),
        incr(row("a", 3), 1).set("parent", 1),
        incr(row("a", 200), 1),
    ];
    coalescer.with_ack(Ack::Durable).write_atomic(updates).await.unwrap();
    until("the others commit", async || coalescer.stats().pending_records == 2).await;
    session.run("COMMIT").await;
    coalescer.flush().await.unwrap();
    assert_eq!(session.run("SELECT n FROM a ORDER BY id").await, "1, 1, 1, 0, 1");
    let stats = coalescer.stats();
    assert!(stats.busy >= 2 && stats.unavailable + stats.in_doubt == 0, "{stats:?}");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn instances_that_write_in_opposite_orders_stay_exact() {
    let (mysql, session) = with_schema(&[], TWO).await;
    let write = async |sign: i64| {
        let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
        for round in 0..15 {
            let update = |n: i64| incr(row("a", round * 100 + (sign * n).rem_euclid(200)), 1);
            coalescer.write_atomic((0..200).map(update)).await.unwrap();
        }
        coalescer.stats().unavailable
    };
    assert_eq!(tokio::join!(write(1), write(-1), write(3)), (0, 0, 0));
    assert_eq!(session.run("SELECT sum(n) FROM a").await, "9000");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn a_locked_table_stops_no_other_and_its_abandoned_reads_stay_within_the_pool() {
    let (mysql, session) = with_schema(&[], TWO).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    session.run("LOCK TABLES a WRITE").await;
    let other = mysql.session().await;
    for round in 1..=6 {
        let fresh = Read::default().fresh();
        let gets = (0..30).map(|id| timeout(ms(300), coalescer.get_with(row("a", id), &fresh)));
        let (gets, write) =
            tokio::join!(futures::future::join_all(gets), coalescer.write(incr(row("b", 1), 1)));
        assert!(gets.iter().all(|get| !matches!(get, Ok(Ok(_)))));
        write.unwrap();
        assert_eq!(count(&coalescer, row("b", 1)).await, Some(round));
        let waiting = "SELECT count(*) FROM information_schema.processlist WHERE state LIKE 'Waiting for table%'";
        assert!(other.run(waiting).await.parse::<u32>().unwrap() <= 4);
    }
    coalescer.with_ack(Ack::Durable).write(incr(row("a", 1), 1)).await.unwrap();
    until("the cause", async || {
        coalescer.stats().store_error.is_some_and(|it| it.contains("locked"))
    })
    .await;
    session.run("UNLOCK TABLES").await;
    coalescer.flush().await.unwrap();
    assert_eq!(session.run("SELECT n FROM a").await, "1");
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn an_abandoned_write_leaves_nothing_running() {
    let slow = "CREATE TRIGGER slow BEFORE INSERT ON a FOR EACH ROW SET new.n = sleep(600)";
    let (mysql, session) = with_schema(&[], &format!("{TWO}; {slow}")).await;
    let toml = format!("pool_size = 1\nstore_timeout = '10m'\n{MAPPING}");
    let sink = sink::connect(&config(&mysql.url(), &toml).0).unwrap();
    let stuck = flushes([incr(row("a", 1), 1)]);
    let sleeping = "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'";
    tokio::select! {
        outcomes = sink.write(&stuck) => panic!("{outcomes:?}"),
        () = until("the trigger runs", async || session.run(sleeping).await == "1") => {}
    }
    assert_eq!(sink.write(&flushes([incr(row("b", 1), 1)])).await, [Outcome::Applied]);
    until("it ends", async || session.run(sleeping).await == "0").await;
    assert_eq!(session.run("SELECT count(*) FROM a").await, "0");
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn a_missing_partition_holds_back_its_own_rows_and_a_run_of_new_rows_hides_no_old_one() {
    let schema = "CREATE TABLE a (id int PRIMARY KEY, n int) PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN (9000));
        INSERT INTO a VALUES (-1, 7), (-2, 7)";
    let (mysql, session) = with_schema(&[], schema).await;
    let sink =
        sink::connect(&config(&mysql.url(), "[tables.a]\nkey = ['id']\non_missing = 'create'").0)
            .unwrap();
    for run in 0..12 {
        let old = (run == 10).then(|| [incr(row("a", -1), 1), Update::new(row("a", -2)).delete()]);
        let updates =
            (0..200).map(|id| incr(row("a", 200 * run + id), 1)).chain(old.into_iter().flatten());
        assert!(sink.write(&flushes(updates)).await.iter().all(|it| *it == Outcome::Applied));
    }
    let outcomes = sink.write(&flushes([9000, 0].map(|id| incr(row("a", id), 1)))).await;
    assert!(matches!(&outcomes[..], [Outcome::Unavailable(_), Outcome::Applied]), "{outcomes:?}");
    assert_eq!(session.run("SELECT count(*), sum(n) FROM a").await, "2401 2409");
}
