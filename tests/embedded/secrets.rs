//! No error of the settings, the variables or the command line shows a secret.

use std::path::Path;

use crate::common::command::{Output, binary, finish};

const URL: &str = "postgres://app:hunter2@127.0.0.1:1/shop";

fn run(home: &Path, args: &[&str], variables: &[(&str, &str)]) -> Output {
    let output = finish(binary(args).current_dir(home).envs(variables.iter().copied()), "");
    let text = format!("{}{}", output.out, output.err);
    assert!(!text.contains("hunter2") && !text.contains("271828"), "{args:?}: {text}");
    output
}

#[test]
fn a_secret_in_a_wrong_setting_is_not_quoted() {
    let home = tempfile::tempdir().unwrap();
    let cases = [
        ("[service]\nadmin_tokens = 'hunter2'", "line 2: invalid type, expected a sequence"),
        ("service.admin_tokens = 'a, expected hunter2'", "expected a sequence"),
        ("service.write_tokens = 271828", "expected a sequence"),
        ("service.monitor_tokens = [271828]", "expected a quoted string"),
        ("service.admin_tokens = [hunter2]", "line 1"),
        ("client = 'hunter2'", "invalid type"),
        ("kafka.properties = 'sasl.password=hunter2'", "expected a map"),
        ("kafka.properties = { 'sasl.password' = 271828 }", "expected a quoted string"),
        ("kafka.password = ['hunter2']", "expected a quoted string"),
        ("window = 'hunter2'", "invalid value"),
        ("max_memory = 'hunter2'", "line 1"),
        ("answers = 'hunter2'", "expected `store` or `local`"),
        ("'postgres://app:hunter2@db' = true", "line 1"),
        ("data = 'postgres://app:hunter2@db'", "data seems to hold a password"),
        ("client.servers = ['https://app:hunter2@127.0.0.1:1']", "client.servers seems"),
        ("service.advertise = 'app:hunter2@127.0.0.1:1'", "service.advertise seems"),
        ("service.tls.key = '-----BEGIN PRIVATE KEY-----hunter2'", "service.tls seems"),
    ];
    for (text, message) in cases {
        std::fs::write(home.path().join("c.toml"), text).unwrap();
        let output = run(home.path(), &["flush", "--config", "c.toml"], &[]);
        assert!(output.status == 2 && output.err.contains(message), "{text}: {output:?}");
        let output = run(home.path(), &["check", "--config", "c.toml"], &[]);
        assert!(output.status == 1 && output.out.contains(message), "{text}: {output:?}");
    }
}

#[test]
fn a_secret_in_a_wrong_argument_or_variable_is_not_quoted() {
    let home = tempfile::tempdir().unwrap();
    let calls: [&[&str]; 17] = [
        &[URL],
        &["serve", URL],
        &["load", URL],
        &["load", "-", URL],
        &["analyze", "redis://:hunter2@127.0.0.1:1"],
        &["load", "app:hunter2@tcp(127.0.0.1:1)/shop"],
        &["serve", "postgres://127.0.0.1:1/shop?user=app&password=hunter2"],
        &["serve", "host=127.0.0.1 password = hunter2"],
        &["serve", "COALESCER_ADMIN_TOKEN=hunter2"],
        &["serve", "--admin-token", "first", "hunter2"],
        &["serve", "--sink", "postgres://app:two", "hunter2@127.0.0.1:1"],
        &["--token", "first", "hunter2", "top"],
        &["flush", "--data", URL],
        &["dead-letters", "list", "--config", URL],
        &["top", "--server", "http://app:a,hunter2@127.0.0.1:1"],
        &["serve", "--listen", URL],
        &["flush", "--max-memory", URL],
    ];
    for args in calls {
        let output = run(home.path(), args, &[]);
        assert!(output.status == 2 && output.err.contains("--sink"), "{args:?}: {output:?}");
    }
    for name in ["DATA", "CONFIG", "SERVER", "JOURNAL", "SOURCE", "ADVERTISE", "HTTP", "WINDOW"] {
        let name = format!("COALESCER_{name}");
        assert_eq!(run(home.path(), &["serve"], &[(&name, URL)]).status, 2, "{name}");
        assert!(run(home.path(), &["serve", "--help"], &[(&name, URL)]).out.contains(&name));
    }
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn other_mistakes_are_still_quoted_and_odd_names_still_work() {
    let home = tempfile::tempdir().unwrap();
    let calls: [(&[&str], &str); 4] = [
        (&["serv"], "'serv'"),
        (&["flush", "--window", "soon"], "'soon'"),
        (&["flush", "--sink", URL, "--windw"], "'--windw'"),
        (&["load", "ann@example.jsonl"], "ann@example.jsonl"),
    ];
    for (args, message) in calls {
        assert!(run(home.path(), args, &[]).err.contains(message), "{args:?}");
    }
    let (file, key) = ("token=7.jsonl", "https://ann:x@example.org");
    std::fs::write(home.path().join(file), format!(r#"{{"key":"{key}","incr":{{"n":1}}}}"#))
        .unwrap();
    assert_eq!(run(home.path(), &["load", file], &[]).status, 0);
    assert!(run(home.path(), &["get", key], &[]).out.contains(r#""n":1"#));
}
