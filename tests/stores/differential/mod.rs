//! Random updates to a mapped table, against the same updates one by one in plain SQL.
//!
//! `COALESCER_TEST_SEEDS` says how many tables to try.

mod generate;
mod kinds;

use std::{collections::BTreeMap, panic::AssertUnwindSafe};

use coalescer::{Ack, Coalescer, ErrorKind, RecordId};
use fastrand::Rng;
use futures::FutureExt;

use self::generate::{Dialect, Step, Table, pick};
use crate::{
    common::{servers::mysql, *},
    postgres::with_schema,
    shared::open,
};

enum Store {
    Mysql(mysql::Session),
    Postgres(tokio_postgres::Client),
    Sqlite(rusqlite::Connection),
}

impl Store {
    /// Runs statements as one transaction, and keeps it if they succeed and `commits`.
    async fn attempt(&self, sql: &str, commits: bool) -> Result<(), String> {
        let run = async |sql: &str| match self {
            Self::Mysql(db) => db.rows(sql).await.map(drop),
            Self::Postgres(db) => db.batch_execute(sql).await.map_err(|it| format!("{it:?}")),
            Self::Sqlite(db) => db.execute_batch(sql).map_err(|it| it.to_string()),
        };
        let result = run(&format!("BEGIN; {sql}")).await;
        run(if commits && result.is_ok() { "COMMIT" } else { "ROLLBACK" }).await.unwrap();
        result
    }

    /// The rows of one table that the other lacks, as text.
    async fn surplus(&self, table: &str, other: &str) -> Vec<String> {
        match self {
            Self::Mysql(db) => {
                let columns = "SELECT IF(data_type = 'float', concat(column_name, ' + 0e0'),
                    IF(data_type = 'longtext', concat('json_normalize(', column_name, ')'),
                    IF(data_type IN ('bit', 'varbinary', 'point'), concat('hex(', column_name, ')'), column_name)))
                    FROM information_schema.columns WHERE table_name = 'ours'
                    AND column_name NOT IN ('since', 'till') ORDER BY ordinal_position";
                let columns = db.run(columns).await;
                let rows = async |table| db.rows(&format!("SELECT {columns} FROM {table}")).await;
                let others = rows(other).await.unwrap();
                rows(table).await.unwrap().into_iter().filter(|row| !others.contains(row)).collect()
            }
            Self::Postgres(db) => {
                let rows = |table| format!("SELECT to_jsonb(t) AS row FROM {table} AS t");
                let sql = format!(
                    "SELECT row::text FROM ({} EXCEPT {}) AS rows",
                    rows(table),
                    rows(other)
                );
                db.query(&sql, &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
            }
            Self::Sqlite(db) => {
                let rows = |table| {
                    let mut select = db.prepare(&format!("SELECT * FROM {table}")).unwrap();
                    let cells = 0..select.column_count();
                    let rows = select.query_map([], |row| {
                        let cell = |index| row.get_unwrap::<_, rusqlite::types::Value>(index);
                        Ok(format!("{:?}", Vec::from_iter(cells.clone().map(cell))))
                    });
                    rows.unwrap().map(Result::unwrap).collect::<Vec<_>>()
                };
                let others = rows(other);
                rows(table).into_iter().filter(|row| !others.contains(row)).collect()
            }
        }
    }
}

/// One window's updates. Gives how many of them were compared.
async fn window(
    store: &Store,
    coalescer: &Coalescer,
    names: &str,
    steps: Vec<Step>,
    context: &str,
) -> usize {
    // Rows with an update that only the stored value makes fail. It is judged with its neighbours.
    let mut excused = Vec::new();
    let mut accepted = Vec::new();
    for step in steps {
        let result = coalescer.write(step.update.clone()).await;
        let twin = store.attempt(&step.sql, result.is_ok()).await;
        match (result, twin) {
            (Ok(_), Ok(())) => accepted.push(step),
            (Ok(_), Err(_)) => excused.push(step.condition),
            (Err(error), twin) => assert!(
                error.kind() == ErrorKind::Invalid && (twin.is_err() || step.may_be_refused),
                "{context}\n{}\nwas refused: {error}",
                step.sql
            ),
        }
    }
    let mut foreseen = BTreeMap::<&RecordId, _>::new();
    for record in accepted.iter().map(|step| step.update.record()) {
        foreseen.insert(record, coalescer.get(record).await.unwrap());
    }
    // An error that is taken for an outage would keep its row waiting for ever.
    let flushed = tokio::time::timeout(ms(30_000), coalescer.flush()).await;
    assert!(matches!(flushed, Ok(Ok(_))), "{context}\n{:?}", coalescer.stats().store_error);
    let letters = coalescer.dead_letters(0, 1000);
    let context = format!(
        "{context}\n{:#?}\n{letters:#?}",
        Vec::from_iter(accepted.iter().map(|it| &it.sql))
    );
    for letter in &letters {
        coalescer.drop_dead_letters(&[letter.id]).await.unwrap();
    }
    for condition in &excused {
        let copy = format!(
            "DELETE FROM twin WHERE {condition}; INSERT INTO twin ({names}) SELECT {names} FROM ours WHERE {condition}"
        );
        store.attempt(&copy, true).await.unwrap();
    }
    let surplus = (store.surplus("ours", "twin").await, store.surplus("twin", "ours").await);
    assert_eq!(surplus, (Vec::new(), Vec::new()), "{context}");
    if !letters.is_empty() {
        assert!(!excused.is_empty(), "{context}");
        return 0;
    }
    for (record, foreseen) in foreseen {
        let [before, after] = [foreseen, coalescer.get(record).await.unwrap()]
            .map(|it| it.map(|it| it.to_json(record)));
        assert_eq!(before, after, "{context}");
    }
    if excused.is_empty() { accepted.len() } else { 0 }
}

/// One table. Gives how many updates were compared.
async fn run(store: &Store, dialect: Dialect, url: &str, seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let table = Table::new(&mut rng, dialect);
    let both = |sql: String| ["ours", "twin"].map(|name| sql.replace('#', name)).join(";");
    let create = both(format!("DROP TABLE IF EXISTS #; CREATE TABLE # {}", table.definition));
    assert_eq!(store.attempt(&create, true).await, Ok(()), "seed {seed}: {}", table.definition);
    for _ in 0..5 {
        let insert = both(format!("INSERT INTO # {}", table.edge_row(&mut rng)));
        let _ = store.attempt(&insert, true).await;
    }
    let settings = [(); 3].map(|()| format!("-c{}", pick(&mut rng, kinds::SERVER_SETTINGS)));
    let url = if dialect == Dialect::Postgres {
        format!("{url}?options={}", settings.join("%20"))
    } else {
        url.into()
    };
    let toml = "[tables.ours]\nkey = ['id', 'part']\non_missing = 'create'\nwindow = '1h'";
    let (coalescer, _data) = open(&url, toml).await;
    let coalescer = coalescer.with_ack(Ack::Buffered);
    let (context, mut compared) = (format!("seed {seed}, {url}: {}", table.definition), 0);
    for _ in 0..5 {
        let steps = Vec::from_iter((0..rng.usize(1..30)).map(|_| table.step(&mut rng)));
        compared += window(store, &coalescer, &table.names(), steps, &context).await;
    }
    coalescer.shutdown(HOUR).await.unwrap();
    compared
}

async fn compare(store: Store, dialect: Dialect, url: &str) {
    let seeds = std::env::var("COALESCER_TEST_SEEDS").map_or(25, |count| count.parse().unwrap());
    let (mut compared, mut failed) = (0, Vec::new());
    for seed in 0..seeds {
        match AssertUnwindSafe(run(&store, dialect, url, seed)).catch_unwind().await {
            Ok(count) => compared += count,
            Err(_) => failed.push(seed),
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    assert!(compared as u64 > 10 * seeds, "only {compared} updates were in windows with no excuse");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn postgres_ends_as_plain_sql_does() {
    let (postgres, session) = with_schema(kinds::POSTGRES_TYPES).await;
    session.batch_execute("SET synchronous_commit = off").await.unwrap();
    compare(Store::Postgres(session), Dialect::Postgres, &postgres.url()).await;
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn mysql_ends_as_plain_sql_does() {
    let mysql = mysql::Mysql::start(crate::mysql::HOSTILE);
    let session = mysql.session().await;
    // Times round as ours do, and a backslash is a character as in the other dialects.
    let rounds = if mysql.is_mariadb() { ",TIME_ROUND_FRACTIONAL" } else { "" };
    let settings = format!(
        "SET sql_mode = 'STRICT_ALL_TABLES,NO_BACKSLASH_ESCAPES{rounds}';
         SET GLOBAL innodb_flush_log_at_trx_commit = 0, GLOBAL sync_binlog = 0"
    );
    session.run(&settings).await;
    compare(Store::Mysql(session), Dialect::Mysql, &mysql.url()).await;
}

#[test]
async fn sqlite_ends_as_plain_sql_does() {
    let data = tempfile::tempdir().unwrap();
    let path = data.path().join("app.db");
    let db = rusqlite::Connection::open(&path).unwrap();
    db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF").unwrap();
    compare(Store::Sqlite(db), Dialect::Sqlite, &format!("sqlite://{}", path.display())).await;
}
