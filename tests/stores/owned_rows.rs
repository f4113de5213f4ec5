//! On SQL servers, no row that the application owns is made.

use coalescer::{Bound, Builder, ErrorKind, RecordId};

use crate::{
    common::{servers::*, *},
    postgres::with_schema,
    shared::{config, open},
};

const TABLES: [&str; 5] = [
    "CREATE TABLE posts (id serial PRIMARY KEY, n int NOT NULL DEFAULT 0)",
    "CREATE TABLE shops (id int PRIMARY KEY, n int NOT NULL DEFAULT 0)",
    "CREATE TABLE visits (id int PRIMARY KEY, n int NOT NULL DEFAULT 0,
        FOREIGN KEY (id) REFERENCES shops (id))",
    "CREATE TABLE teams (id int PRIMARY KEY, n int NOT NULL DEFAULT 0, budget int)",
    "INSERT INTO shops (id) VALUES (2)",
];

async fn makes_only_tallies(url: &str) {
    for (table, sign) in
        [("posts", "generates its key"), ("shops", "foreign key"), ("teams", "has no default")]
    {
        let mapping = format!("[tables.{table}]\nkey = ['id']");
        let (config, _data) = config(url, &mapping);
        let error = Builder::from(config).open().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(sign), "{error}");

        let (coalescer, _data) = open(url, &format!("{mapping}\non_missing = 'skip'")).await;
        let row = RecordId::new(table, 3);
        let bound = if table == "teams" { Bound::field("budget") } else { 9.into() };
        let results =
            coalescer.write_batch([incr(&row, 1), incr(&row, 1).at_most("n", bound)]).await;
        let told = results.into_iter().map(Result::unwrap).map(|it| (it.granted(), it.missing()));
        assert_eq!(Vec::from_iter(told), [(None, true), (Some(false), true)]);
        assert_eq!((count(&coalescer, row).await, coalescer.stats().dead_letters), (None, 0));
    }
    let (config, _data) = config(url, "[tables.teams]\n[tables.visits]\nkey = ['id']");
    let error = Builder::from(config).open().await.unwrap_err().to_string();
    assert!(error.starts_with("tables.teams: the store has a table of this name"), "{error}");

    let (coalescer, _data) = open(url, "[tables.records]\n[tables.visits]\nkey = ['id']").await;
    coalescer.write(incr(RecordId::new("visits", 2), 1)).await.unwrap();
    assert_eq!(count(&coalescer, RecordId::new("visits", 2)).await, Some(1));
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn postgres() {
    let (postgres, _session) = with_schema(&TABLES.join(";")).await;
    makes_only_tallies(&postgres.url()).await;
}

#[test]
#[ignore = "needs MariaDB or MySQL"]
async fn mysql() {
    let mysql = mysql::Mysql::start(&[]);
    mysql.session().await.run(&TABLES.join(";")).await;
    makes_only_tallies(&mysql.url()).await;
}
