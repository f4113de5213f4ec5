//! PostgreSQL is never hurt, and one table's or row's trouble stays its own.

use coalescer::{
    Ack, ErrorKind, Read, RecordId, Timestamp, Update,
    sink::{self, Flush, FlushId, Outcome},
};
use tokio::time::timeout;

use crate::{
    common::*,
    postgres::{text, with_schema},
    shared::{config, open, open_watched},
};

const TWO: &str = "CREATE TABLE a (id int PRIMARY KEY, n bigint, note text);
    CREATE TABLE b (LIKE a INCLUDING ALL)";
const MAPPING: &str = "[tables.a]\nkey = ['id']\non_missing = 'create'\n[tables.b]\nkey = ['id']\non_missing = 'create'";
const BACKENDS: &str = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'coalescer'";

fn row(table: &str, id: i64) -> RecordId {
    RecordId::new(table, id)
}

pub fn flushes(updates: impl IntoIterator<Item = Update>) -> Vec<Flush> {
    let writer = fastrand::u64(..) >> 1;
    let flush = |(sequence, update): (u64, Update)| {
        let record = update.record().clone();
        Flush::new(
            FlushId { writer, sequence },
            record,
            update.into_patch(Timestamp::now()).unwrap(),
        )
    };
    (1..).zip(updates).map(flush).collect()
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn abandoned_reads_of_a_locked_table_stay_within_the_pool() {
    let (postgres, session) = with_schema(TWO).await;
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    let migration = postgres.session().await;
    migration.batch_execute("BEGIN; ALTER TABLE a ADD COLUMN more int").await.unwrap();
    for round in 1..=8 {
        let fresh = Read::default().fresh();
        let gets = (0..30).map(|id| timeout(ms(300), coalescer.get_with(row("a", id), &fresh)));
        let write = timeout(ms(5000), coalescer.write(incr(row("b", 1), 1)));
        let (gets, write) = tokio::join!(futures::future::join_all(gets), write);
        assert!(gets.iter().all(|get| !matches!(get, Ok(Ok(_)))));
        // Once the table is known to be locked, its reads are told so and do not wait.
        assert!(round < 8 || gets.iter().any(Result::is_ok));
        write.unwrap().unwrap();
        assert_eq!(count(&coalescer, row("b", 1)).await, Some(round));
        assert!(text(&session, BACKENDS).await.parse::<u32>().unwrap() <= 8);
    }
    coalescer.with_ack(Ack::Durable).write(incr(row("a", 1), 1)).await.unwrap();
    until("the cause", async || {
        coalescer.stats().store_error.is_some_and(|it| it.contains("locked"))
    })
    .await;
    migration.batch_execute("COMMIT").await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(text(&session, "SELECT n FROM a").await, "1");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn an_abandoned_write_leaves_nothing_running() {
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(600); END';
        CREATE TRIGGER slow BEFORE INSERT ON a FOR EACH ROW EXECUTE FUNCTION slow()";
    let (postgres, session) = with_schema(&format!("{TWO}; {slow}")).await;
    let toml = format!("pool_size = 1\nstore_timeout = '10m'\n{MAPPING}");
    let sink = sink::connect(&config(&postgres.url(), &toml).0).unwrap();
    let stuck = flushes([incr(row("a", 1), 1)]);
    let sleeping = format!("{BACKENDS} AND wait_event = 'PgSleep'");
    tokio::select! {
        outcomes = sink.write(&stuck) => panic!("{outcomes:?}"),
        () = until("the trigger runs", async || text(&session, &sleeping).await == "1") => {}
    }
    assert_eq!(sink.write(&flushes([incr(row("b", 1), 1)])).await, [Outcome::Applied]);
    assert_eq!([text(&session, &sleeping).await, text(&session, BACKENDS).await], ["0", "1"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_rejected_row_is_a_prompt_dead_letter_every_time() {
    let (postgres, _session) =
        with_schema(&format!("{TWO}; ALTER TABLE a ADD CHECK (n >= 0)")).await;
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    for id in 0..100 {
        let result = timeout(ms(10_000), coalescer.write(incr(row("a", id), -1))).await.unwrap();
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Rejected);
    }
    assert_eq!((coalescer.stats().dead_letters, coalescer.stats().in_doubt), (100, 0));
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_locked_or_missing_table_fails_its_own_flushes_alone() {
    let (postgres, session) = with_schema(TWO).await;
    let sink = sink::connect(&config(&postgres.url(), MAPPING).0).unwrap();
    for (trouble, cause) in [
        ("BEGIN; LOCK TABLE a", "locked"),
        ("ROLLBACK; BEGIN; LOCK TABLE a IN SHARE MODE", "locked"),
        ("ROLLBACK; DROP TABLE a", "does not exist"),
    ] {
        session.batch_execute(trouble).await.unwrap();
        let updates = [row("b", 1), row("a", 1), row("a", 2), row("b", 2), "doc".into()];
        let outcomes = sink.write(&flushes(updates.map(|record| incr(record, 1)))).await;
        let waits = |it: &Outcome| matches!(it, Outcome::Unavailable(why) if why.contains(cause));
        assert!(outcomes[1..3].iter().all(waits), "{outcomes:?}");
        assert_eq!([0, 3, 4].map(|place| &outcomes[place]), [&Outcome::Applied; 3]);
    }
    assert_eq!(text(&session, "SELECT sum(n) FROM b").await, "6");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn the_backlog_of_a_locked_table_leaves_room_for_another() {
    let (postgres, session) = with_schema(TWO).await;
    let (coalescer, _data) =
        open(&postgres.url(), &format!("max_memory = '2MiB'\n{MAPPING}")).await;
    session.batch_execute("BEGIN; LOCK TABLE a").await.unwrap();
    let hasty = coalescer.with_ack(Ack::Buffered).with_max_wait(ms(500));
    let large = |table, id| Update::new(row(table, id)).set("note", "x".repeat(1000));
    let mut id = 0;
    let refusal = loop {
        id += 1;
        if let Err(error) = hasty.write(large("a", id)).await {
            break error;
        }
    };
    assert!(refusal.retry_after().is_some(), "{refusal}");
    // Another table is entitled to a thirty-second, 64 KiB, and a record takes 1.3 with its bookkeeping.
    let others =
        coalescer.with_max_wait(ms(2000)).write_atomic((0..48).map(|id| large("b", id))).await;
    assert_eq!(others.unwrap().len(), 48);
}

const REFUSING: &str = "CREATE FUNCTION judge() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF new.id < 0 THEN RAISE insufficient_privilege; END IF; RETURN new; END $$;
    CREATE TRIGGER judge BEFORE INSERT ON a FOR EACH ROW EXECUTE FUNCTION judge()";

#[test]
#[ignore = "needs PostgreSQL"]
async fn an_outage_that_a_trigger_raises_holds_back_its_row_alone() {
    let (postgres, _session) = with_schema(&format!("{TWO}; {REFUSING}")).await;
    let sink = sink::connect(&config(&postgres.url(), MAPPING).0).unwrap();
    let outcomes = sink.write(&flushes((-2..30).map(|id| incr(row("a", id), 1)))).await;
    assert!(outcomes[..2].iter().all(|it| matches!(it, Outcome::Unavailable(_))), "{outcomes:?}");
    assert_eq!(outcomes[2..], vec![Outcome::Applied; 30]);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn rows_that_a_trigger_keeps_refusing_delay_no_later_ones() {
    let (postgres, session) = with_schema(&format!("{TWO}; {REFUSING}")).await;
    let (coalescer, sink, _data) = open_watched(&postgres.url(), MAPPING).await;
    let coalescer = coalescer.with_ack(Ack::Durable);
    coalescer.write_atomic((-200..0).map(|id| incr(row("a", id), 1))).await.unwrap();
    until("they fail", async || coalescer.stats().unavailable > 200).await;
    coalescer.write_atomic((0..1000).map(|id| incr(row("a", id), 1))).await.unwrap();
    until("the rest", async || text(&session, "SELECT count(*) FROM a").await == "1000").await;
    assert_eq!(sink.sizes_of_batches_with(|flush| flush.record().key >= 0.into()), [1000]);
    session.batch_execute("DROP TRIGGER judge ON a").await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(text(&session, "SELECT sum(n) FROM a").await, "1200");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_locked_or_missing_partition_holds_back_its_own_rows() {
    let schema = "CREATE TABLE hits (page varchar(9), day date, n int, PRIMARY KEY (page, day)) PARTITION BY RANGE (day);
        CREATE TABLE old PARTITION OF hits FOR VALUES FROM ('2025-01-01') TO ('2026-01-01');
        CREATE TABLE new PARTITION OF hits FOR VALUES FROM ('2026-01-01') TO ('2027-01-01')";
    let (postgres, session) = with_schema(schema).await;
    let (coalescer, _data) =
        open(&postgres.url(), "[tables.hits]\nkey = ['page', 'day']\non_missing = 'create'").await;
    let hit = |year| RecordId::new("hits", ("a\"\\,{", format!("{year}-06-01")));
    session.batch_execute("BEGIN; LOCK TABLE old").await.unwrap();
    let all = [2025, 2026, 2027].map(|year| incr(hit(year), 1));
    coalescer.with_ack(Ack::Durable).write_atomic(all).await.unwrap();
    timeout(ms(20_000), coalescer.write(incr(hit(2026), 1))).await.unwrap().unwrap();
    assert_eq!(count(&coalescer, hit(2026)).await, Some(2));
    until("the missing one waits", async || coalescer.stats().unavailable > 0).await;
    let next =
        "COMMIT; CREATE TABLE next PARTITION OF hits FOR VALUES FROM ('2027-01-01') TO (MAXVALUE)";
    session.batch_execute(next).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(text(&session, "SELECT array_agg(n ORDER BY day) FROM hits").await, "{1,2,1}");
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn two_instances_that_ask_of_one_slow_row_take_turns() {
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.03); RETURN NULL; END';
        CREATE TRIGGER slow AFTER UPDATE ON a FOR EACH ROW EXECUTE FUNCTION slow()";
    let (postgres, _session) = with_schema(&format!("{TWO}; {slow}")).await;
    let instances = [open(&postgres.url(), MAPPING).await, open(&postgres.url(), MAPPING).await];
    let answered = [0, 0].map(std::sync::atomic::AtomicU32::new);
    let counts = || answered.each_ref().map(|it| it.load(std::sync::atomic::Ordering::SeqCst));
    let ask = async |place: usize| {
        while counts().iter().sum::<u32>() < 300 {
            instances[place].0.write(incr(row("a", 1), 1).at_most("n", 1000)).await.unwrap();
            answered[place].fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        }
    };
    tokio::join!(ask(0), ask(1));
    assert!(counts().iter().all(|&count| count >= 30), "{:?}", counts());
}

#[test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_good_row_passes_a_flood_of_rejected_ones() {
    let check = "ALTER TABLE a ADD CHECK (n % 2 = 0)";
    let (postgres, _session) = with_schema(&format!("{TWO}; {check}")).await;
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    coalescer
        .with_ack(Ack::Durable)
        .write_batch((1..=20_000).map(|id| incr(row("a", id), 1)))
        .await;
    until("the flood shows", async || coalescer.stats().dead_letters > 0).await;
    for _ in 0..10 {
        coalescer.write(incr(row("a", 0), 2)).await.unwrap();
    }
    assert!(coalescer.stats().rejected < 10_000, "{:?}", coalescer.stats());
}
