//! The JSON Lines form: what it accepts, and what it says of the rest.

use coalescer::Update;
use serde_json::json;

use crate::common::{command::*, json};

#[test]
fn every_member_has_its_documented_effect() {
    let data = tempfile::tempdir().unwrap();
    let input = r#"
        {"key":"k","set":{"old":1}}
        {"key":"k","delete":true,"set":{"a":{"$map":{"$bytes":1}},"b":[null,{}],"gone":1,"x":1,"bytes":{"$bytes":"AAE="}}}
        {"key":"k","set":{"gone":null},"unset":["x"],"set_if_absent":{"b":1,"c":"new"},"ttl":3600}
        {"key":"k","incr":{"big":9007199254740993,"mixed":1},"min":{"low":5},"max":{"at":{"$time":"2026-01-01T01:00:00+01:00"}}}
        {"key":"k","incr":{"big":1,"mixed":1.0},"min":{"low":7},"max":{"at":{"$time":"2025-01-01T00:00:00Z"}},"ttl":null}
        {"key":"k","append":{"list":[1,2,3]},"add":{"set":["b",2,"a"],"emptied":[1]},"map_set":{"m":{"p":1,"q":2}}}
        {"key":"k","append":{"list":{"items":[4],"keep_last":2}},"remove":{"set":["b"],"emptied":[1]},"map_incr":{"m":{"p":1}},"map_unset":{"m":["q"]}}
        {"key":"k","ops":[{"path":["deep",8457,"views"],"incr":1},{"path":["deep",8457,"tags"],"add":["t"]},{"path":["deep",1],"set":1}]}
        {"key":"k","ops":[{"path":["deep","8457","views"],"incr":1},{"path":["deep",1],"unset":true}],"ttl_if_none":60}
        {"key":"k","expire_at":{"$time":"2100-01-01T00:00:00Z"}}"#;
    let expected = json!({"table": "records", "key": "k", "expires_at": "2100-01-01T00:00:00Z", "fields": {
        "a": {"$map": [["$bytes", 1]]}, "b": [null, {}], "bytes": {"$bytes": "AAE="}, "c": "new",
        "big": 9007199254740994i64, "mixed": 2.0, "low": 5, "at": {"$time": "2026-01-01T00:00:00Z"},
        "list": [3, 4], "set": [2, "a"], "m": {"p": 2}, "deep": {"8457": {"views": 2, "tags": ["t"]}}}});
    assert_eq!(load(data.path(), input).err, "");
    assert_eq!(json(&run(data.path(), &["dump"]).out), expected);
    input.lines().for_each(|line| assert_eq!(load(data.path(), line).status, 0));
    assert_eq!(
        json(&run(data.path(), &["dump"]).out),
        expected,
        "unmerged, the result is the same"
    );
}

#[test]
fn a_bad_update_names_its_field_and_cause() {
    let deep =
        format!(r#"{{"key":1,"set":{{"f":{}{}}}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let long_path =
        format!(r#"{{"key":1,"ops":[{{"path":["f"{}],"incr":1}}]}}"#, ",1".repeat(100_000));
    let long_key = format!(r#"{{"key":"{}"}}"#, "k".repeat(4097));
    let cases = [
        (r#"{"key":1,"#, "not valid JSON: EOF while parsing a value at column 9"),
        ("[1]", "expected an object, found an array"),
        (r#"{"incr":{"n":1}}"#, "key: the member is required"),
        (r#"{"key":1.5}"#, "key: expected a string, an integer or bytes, found 1.5"),
        (r#"{"key":[]}"#, "key: a composite key holds 1 to 32 strings, integers or bytes"),
        (r#"{"key":1,"icnr":{"n":1}}"#, r#"unknown member "icnr""#),
        (r#"{"key":1,"incr":{"a":1},"incr":{"b":1}}"#, "incr: the member is given twice"),
        (
            r#"{"key":1,"incr":{"n":1,"n":1}}"#,
            r#"incr: field "n": two operations of this update overlap here"#,
        ),
        (r#"{"key":1,"incr":{"n":"1"}}"#, r#"incr: field "n": expected a number, found text"#),
        (
            r#"{"key":1,"incr":{"n":99999999999999999999}}"#,
            r#"incr: field "n": overflow: the number does not fit a 64-bit integer"#,
        ),
        (
            r#"{"key":1,"map_set":{"m":{"x":1e999}}}"#,
            r#"map_set: field "m"."x": overflow: the number is too large for a float"#,
        ),
        (
            r#"{"key":1,"add":{"s":[1.5]}}"#,
            r#"add: field "s": expected a string or a 64-bit integer, found 1.5"#,
        ),
        (
            r#"{"key":1,"append":{"l":{"items":[],"keep":1}}}"#,
            r#"append: field "l": unknown or repeated member "keep""#,
        ),
        (
            r#"{"key":1,"set":{"d":{"$decimal":"1,5"}}}"#,
            r#"set: field "d": expected a decimal of at most 28 digits, found "1,5""#,
        ),
        (
            r#"{"key":1,"ttl":-1}"#,
            "ttl: expected a number of seconds that is not negative, found -1",
        ),
        (
            r#"{"key":1,"ttl":1,"expire_at":5}"#,
            "expire_at: use only one of ttl, ttl_if_none and expire_at",
        ),
        (
            r#"{"key":1,"ops":[{"path":["f"],"incr":1,"max":1}]}"#,
            "ops: expected an object with a path and one operation",
        ),
        (&deep, r#"set: field "f": nested deeper than the limit of 64 levels"#),
        (
            &long_path,
            r#"ops: field "f".1.1.1.1.1.1.1.1: nested deeper than the limit of 64 levels"#,
        ),
        (&long_key, "key: 4097 bytes is over the limit of 4096"),
    ];
    for (line, message) in cases {
        assert_eq!(Update::from_json(line).unwrap_err().to_string(), message);
    }
}

#[test]
fn input_up_to_the_limits_lands_and_bad_lines_stop_no_other() {
    let data = tempfile::tempdir().unwrap();
    let text = |size| format!(r#"{{"key":"big","set":{{"text":"{}"}}}}"#, "x".repeat(size));
    let nested = format!(
        r#"{{"key":"{}","set":{{"f":{}1{}}}}}"#,
        "k".repeat(4096),
        "[".repeat(63),
        "]".repeat(63)
    );
    let mut input = format!(
        "\u{feff}{}\r\n\r\n{}\r\n{{\"key\":\"\u{1b}[2J\r\n",
        text(15 << 20),
        text(17 << 20)
    )
    .into_bytes();
    input
        .extend(b"\xff\n{\"key\":\"big\",\"incr\":{\"text\":1}}\n".iter().chain(nested.as_bytes()));
    let loaded =
        finish(&mut command(data.path(), &["load", "-", "--json", "--window", "1h"]), input);
    let places = Vec::from_iter(loaded.err.lines().map(|line| line.split(": ").next().unwrap()));
    assert!(
        places == ["-:3", "-:4", "-:5", "-:6"] || places == ["-:3", "-:4", "-:5", "dead letter 1"],
        "{loaded:?}"
    );
    assert!(loaded.status == 1 && !loaded.err.contains('\u{1b}'));
    let dump = run(data.path(), &["dump"]).out;
    assert_eq!(
        json(dump.lines().next().unwrap())["fields"]["text"].as_str().unwrap().len(),
        15 << 20
    );
    assert_eq!(json(dump.lines().nth(1).unwrap())["fields"], json(&nested)["set"]);
    assert!(load(data.path(), b"\xff\xfe{\0").err.contains("UTF-16"));
}

/// A seeded stand-in for the fuzzer in `fuzz/`, so that every test run has some of it.
#[test]
fn mangled_lines_never_panic() {
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    let lines = Vec::from_iter(include_str!("../../examples/likes.jsonl").lines());
    for _ in 0..20_000 {
        let mut line = rng.choice(&lines).unwrap().to_string();
        let (from, donor) = (rng.usize(..line.len()), rng.choice(&lines).unwrap());
        line.replace_range(
            from..line.len().min(from + rng.usize(..4)),
            &donor[rng.usize(..donor.len() - 3)..][..rng.usize(..4)],
        );
        accepted += usize::from(Update::from_json(&line).is_ok());
    }
    assert!((1000..19_000).contains(&accepted), "{accepted}");
}

#[test]
fn an_array_or_indented_objects_load_as_lines_do() {
    let updates =
        json!([{"key": "a,]\"}", "incr": {"n": 1}}, {"key": 2, "append": {"l": [[1], {}]}}]);
    let each = |spell: fn(&serde_json::Value) -> String| {
        Vec::from_iter(updates.as_array().unwrap().iter().map(spell)).join("\n")
    };
    let files = [
        each(|update| update.to_string()),
        updates.to_string(),
        format!("\u{feff}\r\n{updates:#}\n").replace('\n', "\r\n"),
        each(|update| format!("{update:#}")),
    ];
    let dumps = files.map(|file| {
        let data = tempfile::tempdir().unwrap();
        let loaded = load(data.path(), file);
        assert_eq!((loaded.status, &json(&loaded.out)["accepted"]), (0, &json!(2)), "{loaded:?}");
        run(data.path(), &["dump"]).out
    });
    assert!(dumps.iter().all(|dump| *dump == dumps[0] && dump.lines().count() == 2), "{dumps:?}");

    let data = tempfile::tempdir().unwrap();
    let loaded = load(data.path(), "[{\"key\":1,\"incr\":{\"n\":1}},\n 7, {\"key\":2},\n{\"key\":");
    let expected = "-:2: item 2: expected an object, found 7\n\
                    coalescer: -:3: the file ends in the middle of its JSON\n";
    assert_eq!(
        (loaded.status, &*loaded.err, &json(&loaded.out)["accepted"]),
        (1, expected, &json!(2))
    );
    assert_eq!(load(data.path(), "[]").status, 0);
}

#[test]
fn a_file_of_another_format_gets_one_message_and_a_title_stops_nothing() {
    let data = tempfile::tempdir().unwrap();
    for rows in [2, 5000] {
        let loaded = load(data.path(), format!("key,n\n{}", "a,1\n".repeat(rows)));
        assert_eq!((loaded.status, loaded.err.lines().count()), (2, 1), "{loaded:?}");
        assert!(loaded.err.contains("looks like CSV; expected JSON objects"), "{loaded:?}");
    }
    let loaded = load(data.path(), "Likes\nof today\n\n{\"key\":1,\"incr\":{\"n\":1}}\n");
    assert_eq!((loaded.status, &json(&loaded.out)["accepted"]), (1, &json!(1)));
}
