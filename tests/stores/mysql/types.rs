//! Values and declarations at the edge of what the servers allow.

use coalescer::{Ack, Decimal, ErrorKind, RecordId, Update};
use serde_json::json;

use super::{refusal, with_schema};
use crate::{
    common::{servers::mysql::Mysql, *},
    shared::open,
};

const MAPPING: &str = "[tables.t]\nkey = ['id']\non_missing = 'create'\nwindow = '1h'";

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn numbers_wider_than_ours_and_booleans_are_added_to_beside_a_limit() {
    let schema = "CREATE TABLE t (id bigint unsigned PRIMARY KEY, n int, hits bigint unsigned,
            wei decimal(65, 0), strikes boolean NOT NULL DEFAULT false);
        INSERT INTO t VALUES (18446744073709551615, 5, 9223372036854775807,
            100000000000000000000000000000000000000000, true)";
    let (mysql, session) = with_schema(&[], schema).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    let last = RecordId::new("t", u64::MAX.to_string());
    let buffered = coalescer.with_ack(Ack::Buffered);
    for id in [last.clone(), RecordId::new("t", 1)] {
        buffered
            .write(Update::new(id).incr("hits", 2).incr("wei", -1).incr("strikes", 1))
            .await
            .unwrap();
    }
    for _ in 0..2 {
        buffered
            .write(Update::new(RecordId::new("t", 1)).incr("hits", i64::MAX - 1))
            .await
            .unwrap();
    }
    assert!(coalescer.take(&last, "n", 5).await.unwrap());
    coalescer.flush().await.unwrap();
    assert_eq!(
        session.run("SELECT * FROM t ORDER BY id").await,
        "1 NULL 18446744073709551614 -1 1, 18446744073709551615 0 9223372036854775809 99999999999999999999999999999999999999999 2"
    );
    buffered.write(Update::new(&last).set("hits", Decimal::from(u64::MAX))).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(fields(&coalescer, &last).await["hits"], json!(u64::MAX));
    let (beyond, _) =
        tokio::join!(coalescer.write(Update::new(&last).incr("hits", 1)), coalescer.flush());
    assert_eq!(beyond.unwrap_err().kind(), ErrorKind::Rejected);
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn defaults_that_the_catalogue_garbles_are_taken_from_the_table() {
    let schema = "CREATE TABLE t (id int PRIMARY KEY, n float NOT NULL DEFAULT 1234567.5,
        mood varchar(9) DEFAULT '😀', salt varbinary(9) DEFAULT 0xff00) CHARACTER SET utf8mb4;
        INSERT INTO t (id) VALUES (0)";
    let (mysql, _) = with_schema(&[], schema).await;
    let (coalescer, _data) = open(&mysql.url(), MAPPING).await;
    let row = RecordId::new("t", 1);
    coalescer.with_ack(Ack::Buffered).write(incr(&row, 1)).await.unwrap();
    let expected = json!({"n": 1_234_568.5, "mood": "😀", "salt": {"$bytes": "/wA="}});
    assert_eq!(fields(&coalescer, &row).await, expected);
    coalescer.flush().await.unwrap();
    assert_eq!(fields(&coalescer, &row).await, expected);
}

#[test]
#[ignore = "needs MariaDB"]
async fn a_key_with_only_a_hash_index_is_refused_and_the_manuals_remedy_works() {
    let mysql = Mysql::start_program(None, &[]);
    let session = mysql.session().await;
    let schema = "CREATE TABLE pages (url varchar(1000) NOT NULL UNIQUE, n int DEFAULT 0,
        title varchar(1000) DEFAULT (uuid()) UNIQUE) CHARACTER SET utf8mb4";
    session.run(schema).await;
    let toml = "[tables.pages]\nkey = ['url']\non_missing = 'create'";
    let error = refusal(&mysql.url(), toml).await;
    assert!(error.contains("is a hash") && error.contains("varchar(768)"), "{error}");
    let mut manual = include_str!("../../../docs/mysql.md").lines();
    session.run(manual.find(|line| line.starts_with("ALTER TABLE pages")).unwrap()).await;
    let (coalescer, _data) = open(&mysql.url(), toml).await;
    let [locked, free] = ["/a", "/b"].map(|url| incr(RecordId::new("pages", url), 1));
    coalescer.write_atomic([locked.clone(), free.clone()]).await.unwrap();
    session.run("BEGIN; SELECT 1 FROM pages WHERE url = '/a' FOR UPDATE").await;
    coalescer.with_ack(Ack::Durable).write(locked).await.unwrap();
    coalescer.write(free).await.unwrap();
    session.run("COMMIT").await;
    coalescer.flush().await.unwrap();
    assert_eq!(session.run("SELECT n FROM pages").await, "2, 2");
}
