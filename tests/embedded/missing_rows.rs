//! Rows that the application owns are never made, and a missing one is an ordinary answer.

use std::{path::Path, sync::Arc};

use coalescer::{
    Ack, Bound, Builder, Coalescer, Config, ErrorKind, Receipt, RecordId, Result, Update,
    sink::SqliteSink,
};
use rusqlite::Connection;

use crate::common::{faulty::*, *};

const TEAMS: &str =
    "CREATE TABLE teams (id TEXT PRIMARY KEY, budget INT, n INT NOT NULL DEFAULT 0);
    INSERT INTO teams VALUES ('search', 100, 0)";

fn database(home: &Path, schema: &str) -> Connection {
    let db = Connection::open(home.join("app.db")).unwrap();
    db.execute_batch(&format!("PRAGMA journal_mode = WAL; {schema}")).unwrap();
    db
}

/// `table` holds more settings of `teams`.
fn config(home: &Path, table: &str) -> Config {
    let toml = format!(
        "data = '{0}/data'\nsink = 'sqlite://{0}/app.db'\n[tables.teams]\nkey = ['id']\n{table}",
        home.display()
    );
    Config::from_toml(&toml).unwrap()
}

async fn open(home: &Path, table: &str) -> Result<Coalescer> {
    Builder::from(config(home, table)).open().await
}

fn team(name: &str) -> RecordId {
    RecordId::new("teams", name)
}

fn charge(name: &str) -> Update {
    incr(team(name), 10).at_most("n", Bound::field("budget"))
}

fn rows(db: &Connection) -> i64 {
    db.query_one("SELECT count(*) FROM teams", [], |row| row.get(0)).unwrap()
}

fn told(result: &Result<Receipt>) -> (Option<bool>, bool) {
    result.as_ref().map(|receipt| (receipt.granted(), receipt.missing())).unwrap()
}

#[test]
async fn only_a_plain_tally_gets_new_rows_without_being_asked() {
    for (schema, sign) in [
        ("teams (id INTEGER PRIMARY KEY, n INT DEFAULT 0)", "generates its key \"id\""),
        ("teams (id TEXT PRIMARY KEY DEFAULT (hex(randomblob(8))))", "generates its key"),
        ("teams (id TEXT PRIMARY KEY, n INT DEFAULT 0, budget INT)", "\"budget\" has no default"),
        ("teams (id TEXT PRIMARY KEY); CREATE TABLE keys (team REFERENCES Teams)", "foreign key"),
    ] {
        let home = tempfile::tempdir().unwrap();
        database(home.path(), &format!("CREATE TABLE {schema}"));
        let error = open(home.path(), "").await.unwrap_err();
        let says = |words: &str| error.to_string().contains(words);
        assert!(error.kind() == ErrorKind::Config && says(sign) && says("\"skip\" if"), "{error}");
        open(home.path(), "on_missing = 'skip'").await.unwrap();
    }
    let home = tempfile::tempdir().unwrap();
    let db = database(
        home.path(),
        "CREATE TABLE teams (id TEXT PRIMARY KEY, n INT DEFAULT 0, twice AS (2 * n),
            made TIMESTAMP DEFAULT CURRENT_TIMESTAMP)",
    );
    let coalescer = open(home.path(), "").await.unwrap().with_ack(Ack::Stored);
    assert_eq!(told(&coalescer.write(incr(team("new"), 1)).await), (None, false));

    // Once it is no tally, its rows still count, and a new one is kept for a look.
    db.execute_batch("ALTER TABLE teams ADD budget INT").unwrap();
    let results = coalescer.write_batch([incr(team("new"), 1), incr(team("newer"), 1)]).await;
    assert_eq!(results[1].as_ref().unwrap_err().kind(), ErrorKind::Rejected);
    assert_eq!((rows(&db), count(&coalescer, team("new")).await), (1, Some(2)));
}

#[test]
async fn a_forgotten_key_stops_the_start() {
    let home = tempfile::tempdir().unwrap();
    database(home.path(), &format!("{TEAMS}; CREATE TABLE Orgs (id)"));
    let mut config = config(home.path(), "on_missing = 'skip'\n[tables.orgs]\n[tables.records]");
    let error = Builder::from(config.clone()).open().await.unwrap_err().to_string();
    assert!(error.starts_with("tables.orgs: the store has") && !error.contains("tables.records"));
    config.allow_any_table();
    Builder::from(config).open().await.unwrap();
}

#[test]
async fn every_question_about_a_missing_row_is_told_no_and_makes_no_letter() {
    for on_missing in ["skip", "dead_letter"] {
        for answers in ["store", "local"] {
            let home = tempfile::tempdir().unwrap();
            let db = database(home.path(), TEAMS);
            let settings = format!("on_missing = '{on_missing}'\nanswers = '{answers}'");
            let coalescer = open(home.path(), &settings).await.unwrap();
            assert_eq!(told(&coalescer.write(charge("search")).await), (Some(true), false));
            coalescer.write(Update::new(team("search")).delete()).await.unwrap();
            let questions = ["search", "unknown"].map(|name| {
                let take = Update::new(team(name)).take("n", 1);
                [charge(name).id(name), take, incr(team(name), 1).returning()]
            });
            for result in coalescer.write_batch(questions.concat()).await {
                assert_eq!(told(&result), (Some(false), true), "{settings}");
            }
            coalescer.flush().await.unwrap();
            assert!(coalescer.stats().missing_rows >= 6, "{settings}");
            assert_eq!((rows(&db), coalescer.stats().dead_letters), (0, 0), "{settings}");

            drop(coalescer);
            let coalescer = open(home.path(), &settings).await.unwrap();
            let again = coalescer.write(charge("unknown").id("unknown")).await;
            assert_eq!(told(&again), (Some(false), true), "{settings}");
            assert!(again.is_ok_and(|it| it.duplicate && it.values().count() == 0));
        }
    }
}

#[test]
async fn local_answers_stop_once_a_flush_finds_the_row_gone() {
    let home = tempfile::tempdir().unwrap();
    let db = database(home.path(), TEAMS);
    let mut config = config(home.path(), "on_missing = 'skip'\nanswers = 'local'");
    config.reads.refresh = HOUR;
    let coalescer = Builder::from(config).open().await.unwrap();
    let stored = coalescer.with_ack(Ack::Stored);
    assert_eq!(told(&stored.write(charge("search")).await), (Some(true), false));
    db.execute_batch("DELETE FROM teams").unwrap();
    assert_eq!(told(&stored.write(charge("search")).await), (Some(false), true));
    assert_eq!(told(&coalescer.write(charge("search")).await), (Some(false), true));
}

#[test]
async fn unknown_keys_fill_no_cap_and_leave_the_fence_small() {
    let home = tempfile::tempdir().unwrap();
    let db = database(home.path(), TEAMS);
    let coalescer = open(home.path(), "on_missing = 'dead_letter'").await.unwrap();
    let results = coalescer.write_batch((0..31_000).map(|n| charge(&format!("sk-{n}")))).await;
    assert!(results.iter().all(|result| told(result) == (Some(false), true)));
    assert_eq!(told(&coalescer.write(charge("search")).await), (Some(true), false));
    let stats = coalescer.stats();
    assert_eq!((stats.missing_rows, stats.dead_letters, rows(&db)), (31_000, 0, 1));
    let longest = "SELECT max(length(applied)) FROM coalescer_fences";
    assert!(db.query_one(longest, [], |row| row.get::<_, i64>(0)).unwrap() < 100);
}

#[test]
async fn a_caller_who_waits_for_the_store_learns_of_a_skip_even_if_the_reply_was_lost() {
    let home = tempfile::tempdir().unwrap();
    database(home.path(), TEAMS);
    let config = config(home.path(), "on_missing = 'skip'");
    let sink = Faulty::new(Arc::new(SqliteSink::new(home.path().join("app.db"), &config).unwrap()));
    let mut faults = 2;
    sink.inject(move |_| {
        faults -= 1;
        (faults >= 0).then_some(Fault::LoseReply)
    });
    let coalescer = Builder::from(config).shared_sink(sink).open().await.unwrap();
    let updates = ["gone", "search", "gone"].map(|name| incr(team(name), 1));
    let results = coalescer.with_ack(Ack::Stored).write_batch(updates).await;
    assert_eq!(
        Vec::from_iter(results.iter().map(told)),
        [(None, true), (None, false), (None, true)]
    );
    let stats = coalescer.stats();
    assert_eq!((stats.missing_rows, stats.in_doubt), (2, 2));
    let delete = coalescer.with_ack(Ack::Stored).write(Update::new(team("gone")).delete()).await;
    assert_eq!(told(&delete), (None, false));
}

#[test]
fn load_counts_what_it_skipped() {
    let home = tempfile::tempdir().unwrap();
    database(home.path(), TEAMS);
    let settings = "sink = 'sqlite://app.db'\ntables.teams = { key = ['id'], on_missing = 'skip' }";
    std::fs::write(home.path().join("app.toml"), settings).unwrap();
    let line = |key| format!(r#"{{"table":"teams","key":"{key}","incr":{{"n":1}}}}"#);
    let load = &mut command::binary(&["load", "-", "--config", "app.toml"]);
    let output =
        command::finish(load.current_dir(&home), ["a", "search", "a"].map(line).join("\n"));
    assert!(output.out.ends_with("0 dead letters, 2 for missing rows\n"), "{output:?}");
}

#[test]
async fn a_letter_holds_only_the_updates_that_were_not_told_no() {
    let home = tempfile::tempdir().unwrap();
    let db = database(home.path(), TEAMS);
    let coalescer = open(home.path(), "on_missing = 'dead_letter'").await.unwrap();
    let delete = Update::new(team("search")).delete();
    let updates = [delete, incr(team("search"), 1), charge("search"), incr(team("search"), 2)];
    let results = coalescer.with_ack(Ack::Stored).write_batch(updates).await;
    assert_eq!([&results[0], &results[2]].map(told), [(None, false), (Some(false), true)]);
    for result in [&results[1], &results[3]] {
        assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::Rejected);
    }
    assert_eq!(rows(&db), 0);
    db.execute_batch("INSERT INTO teams VALUES ('search', 100, 50)").unwrap();
    let [letter] = &coalescer.dead_letters(0, 10)[..] else { panic!("one letter") };
    coalescer.retry_dead_letters(&[letter.id]).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(fields(&coalescer, team("search")).await, json(r#"{"budget":100,"n":53}"#));
}
