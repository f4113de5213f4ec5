//! The commands, as a script sees them.

use serde_json::json;

use crate::common::{command::*, json};

const SAMPLE: &str = include_str!("../../examples/likes.jsonl");

#[test]
fn the_sample_loads_and_prints() {
    let data = tempfile::tempdir().unwrap();
    let loaded = load(data.path(), SAMPLE);
    let counts =
        json!({"accepted": 6, "duplicates": 1, "refused": 0, "store_writes": 3, "dead_letters": 0});
    assert_eq!((loaded.status, json(&loaded.out), &*loaded.err), (0, counts, ""));
    let post = r#"{"table":"records","key":"post:42","fields":{"fans":["u3","u7"],"last_seen":1431857160,"likes":3}}"#;
    let other =
        r#"{"table":"records","key":"post:7","fields":{"title":"Hot keys","views":{"NZ":1}}}"#;
    let wallet = r#"{"table":"wallets","key":"ann","fields":{"balance":{"$decimal":"0.30"}}}"#;
    assert_eq!(run(data.path(), &["dump"]).out, format!("{post}\n{other}\n{wallet}\n"));
    assert_eq!(run(data.path(), &["get", "ann", "--table", "wallets"]).out.trim(), wallet);
    let absent = run(data.path(), &["get", "ann"]);
    assert_eq!((absent.status, &*absent.out, &*absent.err), (1, "", ""));
    assert_eq!(run(data.path(), &["journal", "verify"]).status, 0);
}

#[test]
fn the_command_gives_its_own_name_with_its_version() {
    let version = finish(&mut binary(&["--version"]), "").out;
    assert_eq!(version, format!("coalescer {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn keys_of_every_kind_are_kept_apart_and_ordered() {
    let data = tempfile::tempdir().unwrap();
    let keys = [
        "-5",
        "9",
        "10",
        r#""010""#,
        r#""a\u009b""#,
        r#"{"$bytes":"AP8="}"#,
        r#"["a",9]"#,
        r#"["a",10]"#,
    ];
    let input: String =
        keys.iter().rev().map(|key| format!("{{\"key\":{key},\"incr\":{{\"n\":1}}}}\n")).collect();
    assert_eq!(load(data.path(), input).status, 0);
    let line = |key| format!("{{\"table\":\"records\",\"key\":{key},\"fields\":{{\"n\":1}}}}\n");
    assert_eq!(run(data.path(), &["dump"]).out, String::from_iter(keys.map(line)));
    for key in ["-5", "9", r#""010""#, r#"["a",9]"#] {
        assert_eq!(run(data.path(), &["get", key]).out, line(key));
    }
}

#[test]
fn dead_letters_are_listed_retried_and_dropped() {
    let data = tempfile::tempdir().unwrap();
    load(data.path(), r#"{"key":"k","set":{"a":"text","b":"text"}}"#);
    let line = |(field, by): (&str, i64)| format!("{}\n", json!({"key": "k", "incr": {field: by}}));
    let loaded = load(data.path(), [("a", 1), ("b", 2), ("c", 3)].map(line).concat());
    assert_eq!((loaded.status, &json(&loaded.out)["dead_letters"]), (1, &json!(2)));
    assert!(loaded.err.starts_with(
        r#"dead letter 1: record "k" of table "records": field "a": expected a number"#
    ));
    load(data.path(), r#"{"key":"k","set":{"a":10}}"#);
    assert_eq!(run(data.path(), &["dead-letters", "retry", "--all"]).status, 1);
    let left = json(&run(data.path(), &["dead-letters", "list"]).out);
    assert_eq!((&left["id"], &left["field"]), (&json!(3), &json!("b")));
    let statuses = [&["drop"][..], &["drop", "9"], &["drop", "3"]]
        .map(|args| run(data.path(), &[&["dead-letters"], args].concat()).status);
    assert_eq!((statuses, &*run(data.path(), &["dead-letters", "list"]).out), ([2, 2, 0], ""));
    assert_eq!(
        json(&run(data.path(), &["get", "k"]).out)["fields"],
        json!({"a": 11, "b": "text", "c": 3})
    );
}

#[test]
fn load_gives_up_without_progress_and_flush_finishes_later() {
    let data = tempfile::tempdir().unwrap();
    let sink = format!("sqlite://{}/later/store.db", data.path().display());
    let loaded = finish(
        &mut command(data.path(), &["load", "-", "--sink", &sink, "--timeout", "200ms"]),
        SAMPLE,
    );
    assert!(
        loaded.status == 1 && loaded.err.contains("3 record(s) stay in the journal"),
        "{loaded:?}"
    );
    assert_eq!(run(data.path(), &["flush"]).status, 2, "a forgotten --sink is refused");
    std::fs::create_dir(data.path().join("later")).unwrap();
    assert_eq!(run(data.path(), &["flush", "--sink", &sink]).status, 0);
    assert_eq!(run(data.path(), &["dump", "--sink", &sink]).out.lines().count(), 3);
}

#[test]
fn flags_outrank_variables_which_outrank_the_file() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(
        home.path().join("c.toml"),
        "\u{feff}data = 'file'\r\n\r\nmax_memory = '8MiB'\r\n",
    )
    .unwrap();
    for (expected, variable, flag) in [
        ("file", None, &[][..]),
        ("variable", Some("variable"), &[]),
        ("flag", Some("variable"), &["--data", "flag"]),
    ] {
        let mut command = binary(&[&["load", "-", "--config", "c.toml"], flag].concat());
        command.current_dir(home.path()).envs(variable.map(|value| ("COALESCER_DATA", value)));
        assert!(!home.path().join(expected).exists());
        assert_eq!(finish(&mut command, "").status, 0);
        assert!(home.path().join(expected).join("journal").exists());
    }
}

#[test]
fn a_wrong_call_or_configuration_gives_status_2_and_no_secret() {
    let data = tempfile::tempdir().unwrap();
    let config = data.path().join("c.toml");
    let cases = [
        ("windwo = '1s'", "line 1: unknown field `windwo`"),
        ("\nsink = 'postgres://u:hunter2@h' oops", "line 2"),
        ("sink = 'oracle://u:hunter2@h'", "expected a URL"),
        ("max_batch = 0", "max_batch is at least 1"),
        ("[tables.t]\nkind = 'zset'", "tables.t: kind does not apply"),
    ];
    for (text, message) in cases {
        std::fs::write(&config, text).unwrap();
        let output = run(data.path(), &["flush", "--config", config.to_str().unwrap()]);
        assert!(
            output.status == 2 && output.err.contains(message) && !output.err.contains("hunter2"),
            "{output:?}"
        );
    }
    assert_eq!(run(data.path(), &["load", "missing.jsonl"]).status, 2);
    assert_eq!(run(&data.path().join("typo"), &["dump"]).status, 2);
}
