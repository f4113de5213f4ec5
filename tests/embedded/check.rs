//! `coalescer check` and `completions`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use coalescer::Coalescer;
use rusqlite::Connection;

use crate::common::{HOUR, command::*, incr, json};

/// Every file and directory under `path`, with its bytes.
fn contents(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::from([(path.into(), std::fs::read(path).unwrap_or_default())]);
    for entry in std::fs::read_dir(path).into_iter().flatten() {
        all.extend(contents(&entry.unwrap().path()));
    }
    all
}

/// The findings as `severity subject: message`, once it is seen that no file has changed.
fn check(home: &Path, toml: &str, flags: &[&str]) -> Vec<String> {
    std::fs::write(home.join("c.toml"), toml).unwrap();
    let before = contents(home);
    let found = findings(home, flags);
    assert!(before == contents(home), "{found:#?}");
    found
}

fn findings(home: &Path, flags: &[&str]) -> Vec<String> {
    let mut command = command(&home.join("data"), &["check", "--json", "--config", "c.toml"]);
    let output = finish(command.args(flags).current_dir(home), "");
    let report = json(&output.out);
    let line = |it: &serde_json::Value| {
        let [severity, subject, message] =
            ["severity", "subject", "message"].map(|name| it[name].as_str().unwrap());
        format!("{severity} {subject}: {message}")
    };
    let lines = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(line));
    assert_eq!(report["failures"], failures(&lines));
    assert_eq!((output.status, &*output.err), (i32::from(failures(&lines) > 0), ""), "{lines:#?}");
    lines
}

fn failures(found: &[String]) -> usize {
    found.iter().filter(|line| line.starts_with("failure")).count()
}

#[track_caller]
fn has(found: &[String], start: &str, words: &str) {
    let fits = |line: &String| line.starts_with(start) && line.contains(words);
    assert!(found.iter().any(fits), "no {start} with {words:?} in {found:#?}");
}

fn database(home: &Path, sql: &str) {
    Connection::open(home.join("app.db")).unwrap().execute_batch(sql).unwrap();
}

#[test]
fn the_defaults_pass_and_nothing_is_created() {
    let home = tempfile::tempdir().unwrap();
    let found = check(home.path(), "", &[]);
    assert_eq!(failures(&found), 0);
    has(&found, "fine store", "is created at the first start");
    has(&found, "", "disk: a sync takes ");
    assert_eq!(failures(&check(home.path(), "tables.posts.split.fans = 4", &[])), 0);
    let text = run(&home.path().join("data"), &["check"]).out;
    assert!(text.starts_with("ok    settings: valid\n") && text.contains("\n0 failure(s), "));
}

#[test]
fn one_run_shows_every_wrong_setting() {
    let home = tempfile::tempdir().unwrap();
    let toml = "max_batch = 0
        max_memory = '1GiB'
        sink_tls.ca = 'absent.pem'
        service = { listen = '0.0.0.0:7420', tls = { cert = 'c.toml', key = 'c.toml' } }
        tables.posts.split.fans = 1
        rules = [{ key = ['url'], count = 'n', types = { size = 'integer' } }]";
    let found = check(home.path(), toml, &[]);
    has(&found, "failure settings", "max_batch is at least 1");
    has(&found, "failure settings", "2 to 4096");
    has(&found, "failure sink_tls", "absent.pem");
    has(&found, "failure service.tls", "holds no PEM certificate");
    has(&found, "failure service", "set tokens or mutual TLS");
    has(&found, "failure rules", "does not use the column \"size\"");
    has(&found, "risk settings", "raise max_journal to 4.0 GiB");

    let found = check(home.path(), "service.listen = '0.0.0.0:7420'", &["--admin-token", "t"]);
    assert_eq!(failures(&found), 0);
    has(&found, "risk settings", "without TLS");
    let strict = "strict_tables = true\nrules = [{ table = 'urls', key = ['url'], count = 'n' }]";
    has(&check(home.path(), strict, &[]), "failure rules", "add [tables.urls]");
    has(&check(home.path(), "windw = '1s'", &[]), "failure settings", "line 1: unknown field");
    let found = check(home.path(), "sink = 'oracle://ann:hunter2@db'", &[]);
    has(&found, "failure settings", "expected a URL");
    assert!(!found.concat().contains("hunter2"));
}

#[test]
fn each_mapping_is_judged_alone() {
    let home = tempfile::tempdir().unwrap();
    database(
        home.path(),
        "CREATE TABLE posts (id INTEGER PRIMARY KEY, likes INT NOT NULL DEFAULT 0);
         CREATE TABLE titled (id INTEGER PRIMARY KEY, title TEXT NOT NULL, likes INT);
         CREATE TABLE loose (id INT, likes INT);
         CREATE TABLE watched (id INTEGER PRIMARY KEY, likes INT);
         CREATE TRIGGER log AFTER UPDATE ON watched BEGIN INSERT INTO audit VALUES (1); END",
    );
    let tables = ["posts", "titled", "loose", "watched", "absent"];
    let tables = tables
        .map(|name| format!("tables.{name} = {{ key = ['id'], on_missing = 'create' }}\n"))
        .concat();
    let found = check(home.path(), &tables, &["--sink", "sqlite://app.db"]);
    has(&found, "fine tables.posts", "the fields likes");
    has(&found, "risk tables.titled", "unless it sets title");
    has(&found, "failure tables.loose", "no unique index");
    has(&found, "failure tables.watched", "audit");
    has(&found, "failure tables.absent", "does not exist");
    has(&found, "risk journal_mode", "PRAGMA journal_mode = WAL");
    let found = check(home.path(), &tables, &["--sink", "sqlite://ap.db"]);
    has(&found, "failure tables.posts", "its file does not exist");
}

#[test]
fn a_file_or_a_directory_that_cannot_be_used_fails() {
    let home = tempfile::tempdir().unwrap();
    let check = |sink| check(home.path(), "# no database\n", &["--sink", sink]);
    has(&check("sqlite://c.toml"), "failure store", "name a SQLite file");
    has(&check("sqlite://absent/app.db"), "failure store", "its directory must exist");
    database(
        home.path(),
        "PRAGMA journal_mode = WAL; CREATE TABLE coalescer_format AS SELECT 9 AS version",
    );
    has(&check("sqlite://app.db"), "failure format", "version 9");
    std::fs::write(home.path().join("data"), "a file").unwrap();
    has(&check("sqlite://new.db"), "failure disk", "give --data a directory");
}

#[cfg(unix)]
#[test]
fn a_read_only_file_fails_and_gets_no_log_beside_it() {
    use std::os::unix::{fs::MetadataExt, process::CommandExt};

    let home = tempfile::tempdir().unwrap();
    database(home.path(), "PRAGMA journal_mode = WAL; CREATE TABLE posts (id INT)");
    // root may write any file, so another user runs a copy that it can reach.
    let mut shell = std::process::Command::new("sh");
    let script = "cp \"$0\" . && chmod 777 . && chmod 444 app.db";
    shell.args(["-c", script, env!("CARGO_BIN_EXE_coalescer")]).current_dir(&home);
    assert!(shell.status().unwrap().success());
    let mut check = std::process::Command::new(home.path().join("coalescer"));
    if home.path().metadata().unwrap().uid() == 0 {
        check.uid(65534);
    }
    check.args(["check", "--sink", "sqlite://app.db"]).env_clear().current_dir(&home);
    let report = String::from_utf8(check.output().unwrap().stdout).unwrap();
    assert!(report.contains("app.db is read-only; let this user write it"), "{report}");
    assert_eq!(std::fs::read_dir(&home).unwrap().count(), 2);
}

#[test]
async fn it_works_beside_a_running_instance_and_then_reads_its_journal() {
    let home = tempfile::tempdir().unwrap();
    let data = home.path().join("data");
    std::fs::write(home.path().join("c.toml"), "").unwrap();
    let running = Coalescer::builder(&data).window(HOUR).open().await.unwrap();
    running.write(incr("k", 1)).await.unwrap();
    let found = findings(home.path(), &[]);
    assert_eq!(failures(&found), 0);
    has(&found, "fine journal", "in use");
    running.write(incr("k", 1)).await.unwrap();
    drop(running);

    let found = findings(home.path(), &[]);
    has(&found, "fine journal", "1 record(s) pending");
    let journal = contents(&data.join("journal"));
    let elsewhere = ["--sink", "sqlite://other.db", "--change-store"];
    has(&findings(home.path(), &elsewhere[..2]), "failure journal", "--change-store");
    assert_eq!(failures(&findings(home.path(), &elsewhere)), 0);
    assert!(journal == contents(&data.join("journal")));
    assert_eq!(json(&run(&data, &["get", "k"]).out)["fields"]["n"], 2);
}

#[cfg(feature = "sled")]
#[test]
fn sled_is_not_opened() {
    let home = tempfile::tempdir().unwrap();
    let sink = "sink = 'sled://store'\n";
    let found = check(home.path(), sink, &[]);
    has(&found, "fine store", "is created at the first start");
    has(&found, "risk durability", "power cut");
    let mapped = format!("{sink}tables.posts.key = ['id']");
    has(&check(home.path(), &mapped, &[]), "failure settings", "key does not apply");

    let store = home.path().join("store");
    let _open = coalescer::sink::SledSink::open(&store).unwrap();
    std::fs::write(home.path().join("c.toml"), sink).unwrap();
    has(&findings(home.path(), &[]), "fine store", "sled 0.34");
    std::fs::write(store.join("conf"), "version: 0.31\n").unwrap();
    has(&findings(home.path(), &[]), "failure store", "name another directory");
}

#[cfg(all(unix, feature = "sled"))]
#[test]
fn a_store_that_hangs_times_out() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("c.toml"), "sink = 'sled://.'").unwrap();
    // To read a pipe that nobody writes never ends.
    let pipe = std::process::Command::new("mkfifo").arg(home.path().join("conf")).status();
    assert!(pipe.unwrap().success());
    has(&findings(home.path(), &["--timeout", "300ms"]), "failure store", "no answer within 300ms");
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_and_flags() {
    let script = finish(&mut binary(&["completions", "bash"]), "").out;
    let complete = |before: &str, word: &str| {
        let words =
            format!("COMP_WORDS=({before} {word}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))");
        let last = before.rsplit(' ').next().unwrap();
        let call = format!("_coalescer coalescer {word} {last}; echo \"${{COMPREPLY[*]}}\"");
        let mut bash = std::process::Command::new("bash");
        bash.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped());
        finish(&mut bash, format!("{script}\n{words}\n{call}\n")).out
    };
    assert_eq!(complete("coalescer", "che"), "check\n");
    assert_eq!(complete("coalescer load", "--dry"), "--dry-run\n");
    for shell in ["zsh", "fish"] {
        assert!(finish(&mut binary(&["completions", shell]), "").out.contains("dead-letters"));
    }
}
