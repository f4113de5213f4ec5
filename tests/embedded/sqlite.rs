//! The SQLite sink, with its own table and with a user's.

use coalescer::{
    Ack, Builder, Coalescer, Decimal, ErrorKind, RecordId, Timestamp, Update, config::OnMissing,
    sink::SqliteSink,
};
use rusqlite::Connection;
use serde_json::json;

use crate::common::*;

#[test]
async fn it_passes_the_conformance_suite_and_its_fence_stays_small() {
    let data = tempfile::tempdir().unwrap();
    let path = data.path().join("store.db");
    coalescer::conformance::check(&SqliteSink::new(&path, &Default::default()).unwrap()).await;
    let db = Connection::open(path).unwrap();
    let longest = "SELECT applied FROM coalescer_fences ORDER BY applied LIKE '%1200' DESC LIMIT 1";
    assert_eq!(db.query_one(longest, [], |row| row.get::<_, String>(0)).unwrap(), "1-1200");
}

fn mapped(data: &std::path::Path, schema: &str) -> (Builder, Connection) {
    let db = Connection::open(data.join("app.db")).unwrap();
    db.execute_batch(schema).unwrap();
    let builder = Coalescer::builder(data)
        .sink_url(format!("sqlite://{}/app.db", data.display()))
        .window(ms(1));
    let builder = builder.table("records", |_| ()).table("spend", |table| {
        (table.key, table.on_missing) = (vec!["customer".into(), "day".into()], OnMissing::Create);
    });
    (builder, db)
}

const SPEND: &str = "CREATE TABLE spend (customer INTEGER, day TEXT, n INTEGER CHECK (n >= 0), total DECIMAL(12, 2),
    rate REAL, vip BOOLEAN, seen TIMESTAMP, tags JSON, \"odd \"\" name\" TEXT DEFAULT 'kept', UNIQUE (day, customer))";

fn day(customer: impl Into<coalescer::Key>) -> RecordId {
    RecordId::new("spend", (customer.into(), "mon'day"))
}

#[test]
async fn a_mapped_table_gets_typed_columns() {
    let data = tempfile::tempdir().unwrap();
    let (builder, db) = mapped(data.path(), SPEND);
    let coalescer = builder.open().await.unwrap().with_ack(Ack::Stored);
    for customer in [day(7), day("7")] {
        let update =
            incr(customer, 2).incr("total", Decimal::new(10, 2)).max("rate", 1).set("vip", true);
        coalescer
            .write(update.max("seen", Timestamp::UNIX_EPOCH).add("tags", ["a"]))
            .await
            .unwrap();
    }
    let row = "SELECT json_array(customer, day, n, total, rate, vip, seen, tags, \"odd \"\" name\") FROM spend";
    let row = json(&db.query_one(row, [], |row| row.get::<_, String>(0)).unwrap());
    assert_eq!(
        row,
        json!([7, "mon'day", 4, 0.2, 1.0, 1, "1970-01-01 00:00:00", "[\"a\"]", "kept"])
    );
    assert_eq!(fields(&coalescer, day(7)).await["total"], json!({"$decimal": "0.2"}));

    let refused = [
        incr(day(7), 1).ttl(HOUR),
        Update::new(day(7)).incr("typo", 1),
        Update::new(day(7)).incr("n", 0.5),
        incr(day("x"), 1),
    ];
    for update in refused.into_iter().chain([incr(RecordId::new("spend", 7), 1)]) {
        assert_eq!(coalescer.write(update).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    let results =
        coalescer.write_batch([incr(day(7), -5).set("vip", false), incr(day(8), 1)]).await;
    assert!(
        results[0].as_ref().unwrap_err().to_string().contains("CHECK") && results[1].is_ok(),
        "{results:?}"
    );
    assert_eq!(fields(&coalescer, day(7)).await["vip"], json!(true));
    coalescer.write(Update::new(day(7)).delete()).await.unwrap();
    assert_eq!(
        db.query_one("SELECT count(*) FROM spend", [], |row| row.get::<_, i64>(0)).unwrap(),
        1
    );
}

#[test]
async fn a_wrong_mapping_stops_the_start() {
    for (schema, message) in [
        ("CREATE TABLE spend (customer)", "no column \"day\""),
        ("CREATE TABLE spend (customer, day)", "no unique index"),
    ] {
        let data = tempfile::tempdir().unwrap();
        let error = mapped(data.path(), schema).0.open().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains(message),
            "{error}"
        );
    }
}

#[test]
async fn a_missing_row_is_created_skipped_or_a_dead_letter() {
    for (on_missing, rows, letters) in [
        (OnMissing::Create, Some(1), 0),
        (OnMissing::Skip, None, 0),
        (OnMissing::DeadLetter, None, 1),
    ] {
        let data = tempfile::tempdir().unwrap();
        let builder =
            mapped(data.path(), SPEND).0.table("spend", |table| table.on_missing = on_missing);
        let coalescer = builder.open().await.unwrap();
        coalescer.write(incr(day(1), 1)).await.unwrap();
        coalescer.flush().await.unwrap();
        assert_eq!(
            (count(&coalescer, day(1)).await, coalescer.stats().dead_letters),
            (rows, letters)
        );
    }
}

#[test]
async fn a_deferred_constraint_takes_one_row_and_a_dropped_table_takes_none() {
    let data = tempfile::tempdir().unwrap();
    let schema = "CREATE TABLE customers (id INTEGER PRIMARY KEY); INSERT INTO customers VALUES (1), (3);
        CREATE TABLE spend (customer INTEGER REFERENCES customers DEFERRABLE INITIALLY DEFERRED, day TEXT, n INT,
        PRIMARY KEY (customer, day))";
    let (builder, db) = mapped(data.path(), schema);
    let coalescer = builder.open().await.unwrap();
    let results = coalescer
        .with_ack(Ack::Stored)
        .write_batch([1, 2, 3].map(|customer| incr(day(customer), 1)))
        .await;
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, false, true]);
    db.execute_batch("ALTER TABLE spend RENAME TO away").unwrap();
    coalescer.write(incr(day(1), 1)).await.unwrap();
    until("the error", async || coalescer.stats().unavailable > 0).await;
    coalescer.with_ack(Ack::Stored).write(incr("elsewhere", 1)).await.unwrap();
    db.execute_batch("ALTER TABLE away RENAME TO spend").unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!((count(&coalescer, day(1)).await, coalescer.stats().dead_letters), (Some(2), 1));
}

#[test]
async fn skipping_missing_rows_grants_no_take_and_brings_no_row_back() {
    let data = tempfile::tempdir().unwrap();
    let (builder, db) = mapped(data.path(), SPEND);
    db.execute_batch("INSERT INTO spend (customer, day, n) VALUES (1, 'mon''day', 5)").unwrap();
    let coalescer = builder
        .window(HOUR)
        .table("spend", |table| table.on_missing = OnMissing::Skip)
        .open()
        .await
        .unwrap();
    let results = coalescer.write_batch([incr(day(2), 10), Update::new(day(2)).take("n", 1)]).await;
    assert_eq!(results[1].as_ref().unwrap().granted(), Some(false));
    coalescer.write_atomic([Update::new(day(1)).delete(), incr(day(1), 1)]).await.unwrap();
    assert_eq!(count(&coalescer, day(1)).await, None);
    coalescer.flush().await.unwrap();
    assert_eq!(
        db.query_one("SELECT count(*) FROM spend", [], |row| row.get::<_, i64>(0)).unwrap(),
        0
    );
}

#[test]
async fn defaults_and_triggers_work_as_for_any_writer_and_drop_nothing_unseen() {
    let data = tempfile::tempdir().unwrap();
    let schema = "CREATE TABLE spend (customer INT, day TEXT, n INT DEFAULT 100, code STRING, raw TEXT,
            tags JSON NOT NULL DEFAULT '[]', PRIMARY KEY (customer, day));
        CREATE INDEX by_raw ON spend (raw ->> 'a');
        CREATE TABLE latest (id INT PRIMARY KEY, n INT);
        CREATE TRIGGER copy AFTER UPDATE ON spend BEGIN INSERT OR REPLACE INTO latest VALUES (1, new.n); END;
        CREATE TRIGGER cap BEFORE UPDATE ON spend WHEN new.n > 500 BEGIN SELECT RAISE(IGNORE); END";
    let coalescer = mapped(data.path(), schema).0.open().await.unwrap().with_ack(Ack::Stored);
    for update in
        [incr(day(1), -1).add("tags", [1]), incr(day(1), -1).remove("tags", [1]), incr(day(1), -1)]
    {
        coalescer.write(update).await.unwrap();
    }
    let new = || Update::new(day(1));
    for (update, cause) in [(incr(day(1), 999), "no row"), (new().set("raw", "{"), "malformed")] {
        let error = coalescer.write(update).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Rejected && error.to_string().contains(cause),
            "{error}"
        );
    }
    let error = coalescer.write(new().set("code", "007")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("TEXT"), "{error}");
    assert_eq!(fields(&coalescer, day(1)).await, json!({"n": 97}));
}

#[test]
async fn a_field_that_was_stored_whole_is_not_misread_once_it_is_split() {
    let data = tempfile::tempdir().unwrap();
    let builder = || Coalescer::builder(data.path()).window(ms(1));
    builder()
        .open()
        .await
        .unwrap()
        .with_ack(Ack::Stored)
        .write(Update::new("k").add("fans", [1]))
        .await
        .unwrap();
    let coalescer = builder()
        .table("records", |table| table.split = [("fans".into(), 4)].into())
        .open()
        .await
        .unwrap();
    assert!(coalescer.get("k").await.unwrap_err().to_string().contains("holds it whole"));
}

#[test]
async fn many_increments_of_one_column_fare_as_each_would_alone() {
    let odd_rows = [
        ("NULL", Some(json!(3))),
        ("9223372036854775805", None),
        ("'many'", None),
        ("997", None),
        ("0", Some(json!(3))),
    ];
    for (default, start) in [("", 0), ("DEFAULT -7", -7)] {
        for (stored, expected) in &odd_rows {
            let data = tempfile::tempdir().unwrap();
            let schema = format!(
                "CREATE TABLE spend (customer INTEGER, day TEXT, n INTEGER {default} CHECK (n <> 1000),
                    PRIMARY KEY (customer, day));
                INSERT INTO spend VALUES (10, 'mon''day', 5), (40, 'mon''day', {stored})"
            );
            let (builder, db) = mapped(data.path(), &schema);
            let coalescer = builder.window(HOUR).open().await.unwrap();
            coalescer.write_batch((0..100).map(|customer| incr(day(customer), 3))).await;
            coalescer.flush().await.unwrap();
            let column = |rows: &str| {
                let select = format!("SELECT json_group_array(DISTINCT n) FROM spend WHERE {rows}");
                json(&db.query_one(&select, [], |row| row.get::<_, String>(0)).unwrap())
            };
            assert_eq!(column("customer NOT IN (10, 40)"), json!([start + 3]), "{stored}");
            assert_eq!(column("customer = 10"), json!([8]), "{stored}");
            let unchanged = || json(&stored.replace('\'', "\""));
            assert_eq!(
                column("customer = 40"),
                json!([expected.clone().unwrap_or_else(unchanged)])
            );
            let stats = coalescer.stats();
            let letters = u64::from(expected.is_none());
            assert_eq!((stats.updates_stored, stats.dead_letters), (100 - letters, letters));
        }
    }
}
