//! SQLite files as people have them: their journal modes, types, defaults, keys and constraints.

use coalescer::{
    Ack, Builder, Coalescer, Config, Decimal, ErrorKind, Key, RecordId, Timestamp, Update,
    sink::{Flush, FlushId, Outcome, Sink, SqliteSink},
};
use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;

use crate::common::*;

/// A user's file, whose tables `t` and `parents` are mapped by `id`.
struct App {
    db: Connection,
    data: TempDir,
    toml: String,
}

impl App {
    fn new(schema: &str) -> Self {
        let data = tempfile::tempdir().unwrap();
        let path = data.path().join("app.db");
        let db = Connection::open(&path).unwrap();
        db.execute_batch(schema).unwrap();
        let mut toml = format!(
            "sink = 'sqlite://{}'\n[tables.records]\n[tables.t]\nkey = ['id']\non_missing = 'create'\n",
            path.display()
        );
        if schema.contains("parents") {
            toml += "[tables.parents]\nkey = ['id']\non_missing = 'create'\nwindow = '300ms'";
        }
        Self { db, data, toml }
    }

    async fn open(&self, window: std::time::Duration) -> Coalescer {
        let builder = Builder::from(Config::from_toml(&self.toml).unwrap()).window(window);
        builder.with(|config| config.data = self.data.path().join("data")).open().await.unwrap()
    }

    fn sink(&self) -> SqliteSink {
        let config = Config::from_toml(&self.toml).unwrap();
        SqliteSink::new(self.data.path().join("app.db"), &config).unwrap()
    }

    fn run(&self, args: &[&str], input: &str) -> command::Output {
        let file = self.data.path().join("app.toml");
        std::fs::write(&file, &self.toml).unwrap();
        let mut command = command::command(&self.data.path().join("data"), args);
        command::finish(command.arg("--config").arg(file), input)
    }

    fn text(&self, sql: &str) -> String {
        self.db.query_one(&format!("SELECT CAST(({sql}) AS TEXT)"), [], |row| row.get(0)).unwrap()
    }
}

fn row(key: impl Into<Key>) -> RecordId {
    RecordId::new("t", key)
}

fn on(key: impl Into<Key>) -> Update {
    Update::new(row(key))
}

fn flush(sequence: u64, update: Update) -> Flush {
    let record = update.record().clone();
    Flush::new(
        FlushId { writer: 1, sequence },
        record,
        update.into_patch(Timestamp::now()).unwrap(),
    )
}

async fn store(coalescer: &Coalescer, updates: impl IntoIterator<Item = Update>) {
    coalescer.write_atomic(updates).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.dead_letters(0, 1), []);
}

#[test]
fn a_journal_mode_that_locks_readers_out_is_named_and_dump_shows_mapped_rows() {
    let app = App::new(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT); INSERT INTO t VALUES (10, 1), (9, NULL)",
    );
    let updates =
        "{\"table\":\"t\",\"key\":2,\"incr\":{\"n\":5}}\n{\"key\":\"k\",\"incr\":{\"n\":7}}";
    let load = app.run(&["load", "-"], updates);
    assert!(load.status == 0 && load.err.contains("journal_mode = delete"), "{load:?}");
    app.db.pragma_update(None, "journal_mode", "WAL").unwrap();
    let dump = app.run(&["dump"], "");
    assert!(dump.status == 0 && !dump.err.contains("journal_mode"), "{dump:?}");
    let lines = dump.out.lines().map(json).map(|line| json!([line["key"], line["fields"]["n"]]));
    assert_eq!(json!(Vec::from_iter(lines)), json!([["k", 7], [2, 5], [9, null], [10, 1]]));
}

#[test]
async fn times_sort_as_sqlites_own_and_other_spellings_still_match() {
    let app = App::new(
        "CREATE TABLE t (id DATETIME PRIMARY KEY, n INT, seen DATETIME);
         INSERT INTO t VALUES ('2025-01-01T00:00:00.5Z', 1, '2025-01-01T00:00:00Z'), ('2025-01-02 00:00:00.000000', 1, NULL)",
    );
    let coalescer = app.open(HOUR).await;
    let new = ["00Z", "00.5Z", "00.55Z", "00.5501Z"].map(|it| format!("2026-01-31T10:00:{it}"));
    let old = ["2025-01-01T00:00:00.5Z", "2025-01-02T01:00:00+01:00"];
    store(&coalescer, (3..).zip(&new).map(|(n, key)| incr(row(key), n))).await;
    store(&coalescer, [incr(row(old[0]), 0), incr(row(old[1]), 1)]).await;
    let sorted =
        "SELECT group_concat(n, '' ORDER BY id) FROM t WHERE id < datetime('2026-01-31 11:00')";
    assert_eq!(app.text(sorted), "123456");
    assert_eq!(app.text("SELECT id FROM t WHERE n = 4"), "2026-01-31 10:00:00.500");
    assert_eq!(
        fields(&coalescer, row(old[0])).await["seen"],
        json!({"$time": "2025-01-01T00:00:00Z"})
    );
}

#[test]
async fn a_new_row_starts_from_its_defaults_however_they_are_spelled() {
    let app = App::new(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT DEFAULT (10 * 10), a INT DEFAULT '100', b REAL DEFAULT 0x64,
            plan TEXT DEFAULT free, note TEXT DEFAULT \"\", tags JSON DEFAULT (json_array('new')),
            seen DATETIME DEFAULT CURRENT_TIMESTAMP, last DATETIME DEFAULT (datetime('now')))",
    );
    let coalescer = app.open(HOUR).await;
    let update = || {
        let update = incr(row(1), -1).incr("a", -1).incr("b", -1).add("tags", ["x"]);
        let update = update.max("seen", Timestamp::UNIX_EPOCH).max("last", Timestamp::UNIX_EPOCH);
        update.set_if_absent("plan", "paid")
    };
    let time = json!({"$time": "1970-01-01T00:00:00Z"});
    let expected = json!({"n": 99, "a": 99, "b": 99.0, "plan": "free", "note": "", "tags": ["new", "x"], "seen": time, "last": time});
    for updates in [vec![update()], vec![update().delete()]] {
        coalescer.write_atomic(updates).await.unwrap();
        assert_eq!(fields(&coalescer, row(1)).await, expected);
        coalescer.flush().await.unwrap();
        assert_eq!(fields(&coalescer, row(1)).await, expected);
    }
}

#[test]
async fn what_the_index_takes_for_one_key_is_one_record_under_its_first_spelling() {
    for (columns, [first, second]) in [
        ("id TEXT COLLATE NOCASE PRIMARY KEY, v TEXT", ["Ann", "ANN"]),
        ("id TEXT, v TEXT, UNIQUE (id COLLATE NOCASE)", ["ann", "Ann"]),
        ("id TEXT COLLATE RTRIM UNIQUE, v TEXT", ["a ", "a"]),
    ] {
        let app = App::new(&format!("CREATE TABLE t ({columns})"));
        let coalescer = app.open(HOUR).await;
        let sets = [(first, "first"), (second, "second"), (first, "third")];
        store(&coalescer, sets.map(|(key, value)| on(key).set("v", value))).await;
        assert_eq!(fields(&coalescer, row(second)).await, json!({"v": "third"}));
        store(&coalescer, [on(second).set("v", "fourth")]).await;
        assert_eq!(app.text("SELECT group_concat(id || v) FROM t"), format!("{first}fourth"));
    }
}

#[test]
async fn whatever_a_column_holds_can_be_read_and_stops_no_change_to_its_neighbours() {
    let app = App::new(
        r#"CREATE TABLE t (id INT PRIMARY KEY, n DECIMAL, inf REAL, at DATETIME, raw TEXT, bad JSON, doc JSON);
           INSERT INTO t VALUES (1, 0.1 + 0.2, 9e999, 'soon', CAST(x'ff' AS TEXT), '{', '{"big":1e999,"fine":1.10}')"#,
    );
    let coalescer = app.open(HOUR).await;
    let update = on(1).incr("n", Decimal::ONE).incr("inf", 1).set_if_absent("bad", 1);
    store(&coalescer, [update.incr(("doc", "n"), 1)]).await;
    assert_eq!(
        coalescer.get(row(1)).await.unwrap().unwrap().to_json(&row(1)),
        r#"{"table":"t","key":1,"fields":{"at":"soon","bad":"{","doc":{"big":1e999,"fine":1.1,"n":1},"inf":"Infinity","n":{"$decimal":"1.3"},"raw":{"$bytes":"/w=="}}}"#
    );
    assert_eq!(app.text("SELECT bad || doc FROM t"), r#"{{"big":1e999,"fine":1.10,"n":1}"#);
}

#[test]
async fn what_the_schema_can_refuse_is_refused_alone_and_a_letter_names_what_a_row_lacks() {
    let app = App::new(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT NOT NULL CHECK (n >= 0), provider TEXT NOT NULL
            CHECK (provider IN ('a', 'b')), code STRING, total DECIMAL, twice AS (2 * n))",
    );
    let coalescer = app.open(HOUR).await;
    coalescer.write_atomic([on(1).set("provider", "a"), incr(row(2), 1)]).await.unwrap();
    for update in [
        on(1).unset("n"),
        on(1).set("n", -1),
        on(1).set("provider", "c"),
        on(1).set("code", "007"),
        on(1).set("total", Decimal::new(1_234_567_890_123_456, 2)),
        on(1).set("twice", 2),
    ] {
        coalescer.write(incr(row(1), 1)).await.unwrap();
        assert_eq!(coalescer.write(update).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    coalescer.flush().await.unwrap();
    assert_eq!(app.text("SELECT group_concat(n) FROM t"), "6");
    assert_eq!(coalescer.dead_letters(0, 1)[0].field.as_deref(), Some("provider"));
}

const FAMILY: &str = "CREATE TABLE parents (id INTEGER PRIMARY KEY, n INT);
    CREATE TABLE t (id INT PRIMARY KEY REFERENCES Parents, n INT)";

#[test]
async fn the_sink_reports_a_conflict_learns_again_and_fails_a_missing_table_alone() {
    let app = App::new(FAMILY);
    let (sink, parent) = (app.sink(), |id| incr(RecordId::new("parents", id), 1));
    let outcomes = sink.write(&[flush(1, incr(row(1), 1)), flush(2, parent(1))]).await;
    assert!(matches!(outcomes[..], [Outcome::Conflict(_), Outcome::Applied]), "{outcomes:?}");
    assert!(format!("{outcomes:?}").contains("[\"parents\"]"));

    let mut patch = on(1).incr("shares", 1).into_patch(Timestamp::now()).unwrap();
    app.db.execute_batch("ALTER TABLE t ADD shares INT").unwrap();
    assert!(sink.prepare(&mut row(1), &mut patch).is_err() && sink.relearn("t").await);
    assert_eq!(sink.prepare(&mut row(1), &mut patch), Ok(()));

    app.db.execute_batch("DROP TABLE t").unwrap();
    let outcomes = sink.write(&[flush(1, incr(row(1), 1)), flush(3, parent(2))]).await;
    assert!(matches!(outcomes[..], [Outcome::Unavailable(_), Outcome::Applied]), "{outcomes:?}");
}

#[test]
async fn a_child_waits_for_the_parent_that_was_accepted_before_it() {
    let app = App::new(FAMILY);
    let coalescer = app.open(ms(1)).await.with_ack(Ack::Stored);
    let pair = |id| ["parents", "t"].map(|table| incr(RecordId::new(table, id), 1));
    let results = coalescer.write_batch((0..50).flat_map(pair)).await;
    assert_eq!(results.iter().find(|result| result.is_err()), None);
    assert_eq!(app.text("SELECT count(*) FROM t"), "50");
}

#[test]
async fn a_column_that_is_added_while_serving_is_accepted() {
    let app = App::new("CREATE TABLE t (id INT PRIMARY KEY)");
    let coalescer = app.open(ms(1)).await.with_ack(Ack::Stored);
    assert_eq!(coalescer.write(incr(row(1), 1)).await.unwrap_err().kind(), ErrorKind::Invalid);
    app.db.execute_batch("ALTER TABLE t ADD n INT").unwrap();
    until("it is accepted", async || coalescer.write(incr(row(1), 1)).await.is_ok()).await;
    assert_eq!(app.text("SELECT n FROM t"), "1");
}

#[test]
async fn an_abandoned_write_is_interrupted() {
    let app = App::new(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT);
         CREATE VIEW endless AS WITH c (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c) SELECT i FROM c;
         CREATE TRIGGER slow AFTER INSERT ON t WHEN new.id = 1 BEGIN SELECT count(*) FROM endless; END",
    );
    let sink = app.sink();
    sink.check().await.unwrap();
    assert!(tokio::time::timeout(ms(200), sink.write(&[flush(1, incr(row(1), 1))])).await.is_err());
    assert_eq!(sink.write(&[flush(2, incr(row(2), 1))]).await, [Outcome::Applied]);
    assert_eq!(app.text("SELECT group_concat(id) FROM t"), "2");
}
