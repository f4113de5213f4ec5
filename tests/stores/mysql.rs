//! MySQL and MariaDB, with the sink's own table and with a user's.

pub mod access;
mod locks;
mod logins;
mod types;
mod zones;

use coalescer::{Ack, Builder, Decimal, ErrorKind, RecordId, Timestamp, Update, Value};
use serde_json::json;

use crate::{
    common::{servers::mysql::*, *},
    shared::{self, Traffic, open},
};

/// Defaults under which plain statements would clamp, truncate, shift times and never commit.
pub const HOSTILE: &[&str] = &[
    "sql-mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH",
    "default-time-zone=+05:30",
    "autocommit=0",
    "character-set-server=latin1",
    "collation-server=latin1_swedish_ci",
    "transaction-isolation=SERIALIZABLE",
];

const SPEND: &str = r#"CREATE TABLE spend (customer bigint, day date, n int CHECK (n >= 0),
    stock smallint unsigned, total decimal(8, 2), rate double, price double(9, 2), single float, note varchar(4),
    old varchar(9) CHARACTER SET utf8mb3, vip boolean, flags bit(9), seen timestamp(3) NULL,
    plain datetime, extra json, photo blob, state enum('on', 'it''s', 'a\\b') NOT NULL,
    `odd `` name` varchar(9) DEFAULT 'it''s', twice int AS (n * 2), PRIMARY KEY (day, customer))
    CHARACTER SET utf8mb4"#;
const MAPPING: &str = "[tables.spend]\nkey = ['customer', 'day']\non_missing = 'create'";

fn day(customer: i64) -> RecordId {
    RecordId::new("spend", (customer, "2026-01-31"))
}

async fn with_schema(settings: &[&str], sql: &str) -> (Mysql, Session) {
    let mysql = Mysql::start(settings);
    let session = mysql.session().await;
    session.run(sql).await;
    (mysql, session)
}

/// Why the start stops.
async fn refusal(url: &str, toml: &str) -> String {
    let (config, _data) = shared::config(url, toml);
    let error = Builder::from(config).open().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    error.to_string()
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn it_conforms_and_benches() {
    let mysql = Mysql::start(HOSTILE);
    shared::conforms(&mysql.url()).await;
    shared::holds_large_records(&mysql.url(), 20_000).await;
    let mysql = Mysql::start(&[]);
    shared::benches(&mysql.url());
    let session = mysql.session().await;
    assert_eq!(session.run("SHOW TABLES LIKE '%bench%'").await, "");
    assert_eq!(session.run("SELECT count(*) FROM coalescer_fences").await, "0");
}

#[test]
#[ignore = "needs MariaDB or MySQL, and the access log"]
async fn it_gives_the_access_logs_records() {
    shared::gives_the_access_logs_records(&Mysql::start(&[]).url()).await;
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn a_mapped_table_gets_typed_columns_whatever_the_servers_defaults() {
    let (mysql, session) = with_schema(HOSTILE, SPEND).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    let time: Timestamp = "2026-01-31T10:00:00.5Z".parse().unwrap();
    coalescer.write(Update::new(day(7)).set("single", 1_234_561)).await.unwrap();
    for _ in 0..2 {
        let update = |customer| {
            let update =
                incr(day(customer), 2).incr("total", Decimal::new(10, 2)).incr("single", 1);
            let update =
                update.max("rate", 0.1).set("vip", true).set("note", "'\\\0😀").incr("flags", 200);
            let update = update.max("seen", time).min("plain", time).incr(("extra", "views"), 1);
            update.set("photo", vec![0u8, 255]).set("state", "a\\b")
        };
        coalescer.write_atomic([7, 8, 9].map(update)).await.unwrap();
    }
    let sql = "SELECT n, total, rate, single + 0e0, hex(note), vip, flags + 0, seen, plain,
        json_extract(extra, '$.views'), hex(photo), state, `odd `` name` FROM spend WHERE customer = 7";
    assert_eq!(
        session.run(sql).await,
        "4 0.20 0.1 1234563 275C00F09F9880 1 400 2026-01-31 10:00:00.500 2026-01-31 10:00:01 2 00FF a\\b it's"
    );
    let expected = json!({"n": 4, "total": {"$decimal": "0.20"}, "rate": 0.1, "single": 2.0,
        "note": "'\\\0😀", "vip": true, "flags": 400, "seen": {"$time": "2026-01-31T10:00:00.5Z"},
        "plain": {"$time": "2026-01-31T10:00:01Z"}, "extra": {"views": 2},
        "photo": {"$bytes": "AP8="}, "state": "a\\b", "odd ` name": "it's"});
    assert_eq!(fields(&coalescer, day(9)).await, expected);
    assert!(coalescer.take(day(7), "n", 4).await.unwrap());
    assert!(!coalescer.take(day(7), "n", 1).await.unwrap());
    coalescer.write(incr(day(7), 9).delete()).await.unwrap();
    assert_eq!(
        session.run("SELECT n, vip, state FROM spend WHERE customer = 7").await,
        "9 NULL on"
    );
}

/// The server works out one type for each column of a statement's rows.
#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn rows_of_one_statement_keep_their_own_lengths_and_digits() {
    let schema = "CREATE TABLE t (id varbinary(9) PRIMARY KEY, text longtext CHARACTER SET utf8mb4,
        bytes longblob, money decimal(60, 28), ratio double, n bigint)";
    let (mysql, _) = with_schema(&[], schema).await;
    let (coalescer, _data) =
        open(&mysql.url(), "[tables.t]\nkey = ['id']\non_missing = 'create'").await;
    let id = |n: usize| RecordId::new("t", n.to_le_bytes().to_vec());
    let values = |n: usize| -> [(_, Value); 5] {
        let length = [0, 1, 600, 70_000][n % 4] * (1 + n / 90);
        [
            ("text", "😀 ".repeat(length).into()),
            ("bytes", vec![n as u8 + 128; length].into()),
            ("money", [Decimal::new(1, 28), Decimal::MAX, Decimal::ONE][n % 3].into()),
            ("ratio", [1.0, 1e300, 1.0 / 3.0][n % 3].into()),
            ("n", [0, i64::MIN, i64::MAX][n % 3].into()),
        ]
    };
    for shift in 0..2 {
        let update = |n| {
            let set = |update: Update, (field, value)| match n + shift {
                1 => update.unset(field),
                _ => update.set(field, value),
            };
            values(n + shift).into_iter().fold(Update::new(id(n)), set)
        };
        assert!(coalescer.write_batch((0..100).map(update)).await.iter().all(Result::is_ok));
    }
    assert_eq!(coalescer.get(id(0)).await.unwrap(), None);
    for n in 1..100 {
        let record = coalescer.get(id(n)).await.unwrap().unwrap();
        for (field, value) in values(n + 1) {
            assert!(record.get(field) == Some(&value), "{field} of row {n}");
        }
    }
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn nothing_is_clamped_or_truncated() {
    let (mysql, session) = with_schema(HOSTILE, SPEND).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    let late: Timestamp = "2200-01-01T00:00:00Z".parse().unwrap();
    let update = |customer| Update::new(day(customer));
    let bad = [
        (incr(day(1), -1), ErrorKind::Rejected, "onstraint"),
        (incr(day(2), 1i64 << 31), ErrorKind::Rejected, "out of range"),
        (update(3).incr("stock", -1), ErrorKind::Rejected, "out of range"),
        (update(4).set("stock", 65_536), ErrorKind::Invalid, "out of range"),
        (update(4).set("n", -1), ErrorKind::Invalid, "CHECK"),
        (update(4).set("note", "too long"), ErrorKind::Invalid, "too long"),
        (update(4).set("photo", vec![0u8; 65_536]), ErrorKind::Invalid, "too long"),
        (update(4).set("old", "😀"), ErrorKind::Invalid, "character set"),
        (update(4).set("state", "onn"), ErrorKind::Invalid, "enum"),
        (update(4).set("seen", late), ErrorKind::Invalid, "out of range"),
        (update(4).set("total", Decimal::new(1, 3)), ErrorKind::Invalid, "round"),
        (update(4).incr("price", 0.004), ErrorKind::Invalid, "round"),
        (incr(RecordId::new("spend", (7, "infinity")), 1), ErrorKind::Invalid, "date"),
        (update(4).set("twice", 1), ErrorKind::Invalid, "generates"),
        (incr(RecordId::new("spend", (7, "2026-02-30")), 1), ErrorKind::Invalid, "date"),
    ];
    let good = (10..110).map(|customer| incr(day(customer), 1).set("stock", 65_535));
    let good = good.chain([0.1, 0.2].map(|by| update(10).incr("price", by)));
    let results = coalescer.write_batch(bad.iter().map(|it| it.0.clone()).chain(good)).await;
    for ((_, kind, cause), result) in bad.iter().zip(&results) {
        let error = result.as_ref().unwrap_err();
        let says = error.to_string().to_lowercase().contains(&cause.to_lowercase());
        assert!(error.kind() == *kind && says, "{cause}: {error}");
    }
    assert_eq!(
        session.run("SELECT count(*), sum(n), min(stock), max(price) FROM spend").await,
        "100 100 65535 0.30"
    );
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn keys_are_equal_where_their_collation_says_so() {
    let table = |name, collation| {
        format!(
            "CREATE TABLE {name} (id varchar(9) COLLATE {collation} PRIMARY KEY, n int, last int);"
        )
    };
    let tables = [
        ("blind", "utf8mb4_general_ci"),
        ("padded", "utf8mb4_bin"),
        ("turkish", "utf8mb4_turkish_ci"),
        ("latin", "latin1_bin"),
        ("wide", "utf8mb4_unicode_ci"),
    ];
    let (mysql, session) =
        with_schema(&[], &String::from_iter(tables.map(|(a, b)| table(a, b)))).await;
    let toml = tables
        .map(|(name, _)| format!("[tables.{name}]\nkey = ['id']\non_missing = 'create'\n"))
        .concat()
        + "[tables.records]";
    let (coalescer, _data) = open(&mysql.url(), &toml).await;
    for (table, keys, rows) in [
        ("blind", ["Ann", "ANN ", "ann", "Ann"], "Ann 8 3"),
        ("padded", ["a", "a ", "A", "a"], "A 2 2, a 6 3"),
        ("turkish", ["I", "i", "I", "i"], "I 4 2, i 4 3"),
        ("records", ["a", "A", "a ", "a"], "A 2 1, a 4 3, a  2 2"),
    ] {
        for _ in 0..2 {
            let update = |(last, key)| incr(RecordId::new(table, key), 1).set("last", last);
            coalescer.write_atomic((0..).zip(keys).map(update)).await.unwrap();
        }
        let sql = match table {
            "records" => "SELECT `key`, json_extract(fields, '$.n'), json_extract(fields, '$.last')
                FROM coalescer_records ORDER BY `key`"
                .into(),
            _ => format!("SELECT * FROM {table} ORDER BY hex(id)"),
        };
        assert_eq!(session.run(&sql).await, rows);
    }
    // Only the server knows that these are one key, first as new rows and then as old ones.
    for _ in 0..2 {
        coalescer
            .write_atomic(["é", "e", "È"].map(|key| incr(RecordId::new("blind", key), 1)))
            .await
            .unwrap();
    }
    assert_eq!(session.run("SELECT n FROM blind WHERE id = 'e'").await, "6");
    // A zero-width space counts for nothing, and these two go in different statements.
    let wide = |key| incr(RecordId::new("wide", key), 1);
    coalescer.write(wide("")).await.unwrap();
    coalescer.write_atomic([wide(""), wide("\u{200b}").set("last", 1)]).await.unwrap();
    assert_eq!(session.run("SELECT n, last FROM wide").await, "3 1");
    // The server would turn a letter that the column lacks into a question mark.
    coalescer.write(incr(RecordId::new("latin", "?"), 1)).await.unwrap();
    let error = coalescer.write(incr(RecordId::new("latin", "ж"), 1)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
    assert_eq!(session.run("SELECT id, n FROM latin").await, "? 1");
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn constraints_between_rows_triggers_and_altered_tables_drop_nothing_unseen() {
    let schema = "CREATE TABLE posts (id int AUTO_INCREMENT PRIMARY KEY, n int NOT NULL DEFAULT (2 * 50),
            slug varchar(9) UNIQUE, big bigint unsigned DEFAULT 18446744073709551615, made datetime DEFAULT now());
        CREATE TABLE likes (id int PRIMARY KEY, n int, FOREIGN KEY (id) REFERENCES posts (id));
        CREATE TRIGGER judge BEFORE UPDATE ON likes FOR EACH ROW
            IF new.n > 5 THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'frozen';
            ELSEIF new.n = 5 THEN SET new.n = (SELECT n FROM posts); END IF";
    let (mysql, session) = with_schema(&[], schema).await;
    let toml = "[tables.posts]\nkey = ['id']\non_missing = 'create'\n[tables.likes]\nkey = ['id']\non_missing = 'create'";
    let (coalescer, _data) = open(&mysql.url(), toml).await;
    let [post, like] = ["posts", "likes"].map(|table| move |id: i64| RecordId::new(table, id));
    let pairs = (0..200).flat_map(|id| [incr(post(id), -1), incr(like(id), 1)]);
    assert!(coalescer.write_batch(pairs).await.iter().all(Result::is_ok));
    assert_eq!(session.run("SELECT min(id), sum(n), count(made) FROM posts").await, "0 19800 200");
    assert_eq!(fields(&coalescer, post(1)).await["big"], json!(u64::MAX));
    coalescer.write(Update::new(post(1)).set("slug", "a")).await.unwrap();
    for (update, cause) in [
        (incr(like(999), 1), "foreign key"),
        (incr(like(1), 9), "frozen"),
        (incr(like(1), 4), "more than 1 row"),
        (Update::new(post(2)).set("slug", "a"), "Duplicate"),
        (Update::new(post(500)).set("slug", "a"), "Duplicate"),
    ] {
        let error = coalescer.write(update).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Rejected && error.to_string().contains(cause),
            "{error}"
        );
    }
    session.run("ALTER TABLE posts ADD shares int, DROP slug").await;
    let share = Update::new(post(1)).incr("shares", 1);
    until("the column is seen", async || coalescer.write(share.clone()).await.is_ok()).await;
    assert_eq!(session.run("SELECT sum(shares), sum(n) FROM posts").await, "1 19800");
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn a_batch_is_divided_to_fit_the_packet_and_a_larger_record_names_the_limit() {
    let mysql = Mysql::start(&["max-allowed-packet=1M"]);
    let (coalescer, _data) = open(&mysql.url(), "").await;
    let large = |key, bytes| Update::new(key).set("text", "'".repeat(bytes));
    let results = coalescer
        .write_batch((0..20).map(|key| large(key, if key == 7 { 600_000 } else { 100_000 })))
        .await;
    let error = results[7].as_ref().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Rejected && error.to_string().contains("max_allowed_packet"),
        "{error}"
    );
    assert_eq!(mysql.session().await.run("SELECT count(*) FROM coalescer_records").await, "19");
    assert_eq!(coalescer.stats().in_doubt, 0);
}

#[test(flavor = "multi_thread")]
#[ignore = "needs MariaDB or MySQL"]
async fn a_crash_and_a_missing_table_make_no_dead_letter_and_what_has_expired_goes() {
    let mut mysql = Mysql::start(&[]);
    let (coalescer, _data) = open(&mysql.url(), "").await;
    coalescer.with_ack(Ack::Durable).write(incr("brief", 1).ttl(ms(500))).await.unwrap();
    let traffic = Traffic::start(&coalescer);
    traffic.await_progress().await;
    tokio::task::block_in_place(|| mysql.restart());
    traffic.await_progress().await;
    let session = mysql.session().await;
    session.run("RENAME TABLE coalescer_records TO away").await;
    traffic.await_error("doesn't exist").await;
    session.run("RENAME TABLE away TO coalescer_records").await;
    session.run("INSERT INTO coalescer_fences VALUES (7, '1', '2001-01-01')").await;
    let left = "SELECT 1 FROM coalescer_records WHERE `key` = 'brief'
        UNION SELECT 2 FROM coalescer_fences WHERE writer = 7";
    until("the sweep", async || session.run(left).await.is_empty()).await;
    traffic.check_totals().await;
}
