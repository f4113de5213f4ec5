//! Files of events, and the rules that turn them into updates.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::common::{command::*, json};

const RULE: &str = "--key url --count hits --incr bytes=size --max worst=ms";

/// What the load said, and each record's key and fields.
fn loaded(flags: &str, config: &str, input: impl AsRef<[u8]>) -> (Output, Value) {
    let data = tempfile::tempdir().unwrap();
    let file = data.path().join("rules.toml");
    std::fs::write(&file, config).unwrap();
    let mut load = command(data.path(), &["load", "-", "--config", file.to_str().unwrap()]);
    let output = finish(load.args(flags.split_whitespace()), input);
    let dump = run(data.path(), &["dump"]).out;
    let records = dump.lines().map(json).map(|it| json!([it["key"], it["fields"]]));
    (output, records.collect())
}

#[test]
fn a_file_as_people_save_it_gives_what_a_clean_one_does() {
    let expected = json!([
        ["/", {"hits": 2, "bytes": 1210, "worst": {"$decimal": "7.5"}}],
        ["/é,\"a\"", {"hits": 1, "worst": 3}],
    ]);
    let clean = "url,size,ms\n/,10,7.5\n\"/é,\"\"a\"\"\",,3\n/,1200,2\n";
    let files = [
        clean.into(),
        clean.trim_end().into(),
        clean.replace('\n', "\r"),
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")),
        format!("Hits by url, 5\" disks\n\n,,\n{clean},,\n  \n"),
        format!("{}\u{feff}url,size,ms\n/,1200,2\n", clean.replace("/,1200,2\n", "")),
        "sep=;\n URL ;Size;\"ms\"\n/;10,0;7,5\n\"/é,\"\"a\"\"\";-;3\n/;1 200;2\n".into(),
        "ms\t\"the\nnote\"\turl\tsize\n7.5\t\"x\ny\"\t/\t10.0\n3\t\t/é,\"a\"\n2\t\t/\t1.2e3\t\n"
            .into(),
        "url | size | ms\n/ | 10 | 7.5\n/é,\"a\" | NULL | 3\n/ | \"\" | 2\n"
            .replace("\"\"", "1,200.0"),
        "size, url, ms\n10, \"/\", 7.5\n,\"/é,\"\"a\"\"\", 3\n1200, /, 2\n".into(),
        "A log\n".to_owned()
            + r#"{"url":"/","size":"10","ms":7.5}
                 {"URL":"/\u00e9,\"a\"","size":null,"ms":3}
                 {"url":"/","size":1200.0,"ms":"2"}"#,
        format!(
            "{:#}",
            json!([{"url": "/", "size": 10, "ms": 7.5}, {"url": "/é,\"a\"", "ms": 3}, {"url": "/", "size": 1200}])
        ),
    ];
    for file in files {
        let (output, records) = loaded(RULE, "", &file);
        assert_eq!((output.status, &*output.err, &records), (0, "", &expected), "{file}");
    }
}

#[test]
fn rules_turn_a_web_servers_log_into_counters_by_url_and_day() {
    let config = r#"
        [[rules]]
        table = "days"
        key = ["request.uri", "time_local:day"]
        count = "hits"
        incr = { bytes = "body_bytes_sent", seconds = "upstream" }
        min = { first = "time_local" }
        set = { status = "status", agent = "agent" }
        add = { users = "user" }
        append = { statuses = "status" }
        types = { status = "integer", upstream = "float", time_local = "time" }
        optional = ["agent"]
        [[rules]]
        key = ["user", "time_local:hour"]
        count = "n"
        optional = ["user"]"#;
    let log = r#"{"time_local":"31/Jan/2026:23:30:00 -0100","request":{"uri":"/"},"status":"200","body_bytes_sent":"5","upstream":"0.5","user":7}
{"time_local":"01/Feb/2026:10:00:00 +0000","request":{"uri":"/"},"status":"404","body_bytes_sent":"6","upstream":"-","user":""}
{"time_local":"01/Feb/2026:10:00:00 +0000","request":{"uri":"/"},"status":"200","user":{}}
"#;
    let (output, records) = loaded("", config, log);
    let expected = json!([
        [["/", "2026-02-01"], {"hits": 2, "bytes": 11, "seconds": 0.5, "status": 404, "users": [7],
            "statuses": [200, 404], "first": {"$time": "2026-02-01T00:30:00Z"}}],
        [[7, "2026-02-01T00:00:00Z"], {"n": 1}],
    ]);
    assert_eq!(records, expected);
    assert_eq!(output.err, "-:3: column \"user\": expected text or an integer, found an object\n");
    let (_, records) = loaded("--no-rules", config, r#"{"key":1,"incr":{"n":1}}"#);
    assert_eq!(records, json!([[1, {"n": 1}]]));
}

#[test]
fn what_is_ambiguous_or_missing_is_one_error_and_nothing_is_loaded() {
    let json_lines = "{\"uri\":\"/\",\"size\":1,\"ms\":1,\"geo\":{\"city\":\"x\"}}\n".repeat(3000);
    let cases = [
        (
            "url,size,ms\n/,1,1\n\n/,\"1,234\",1\n",
            r#"-:4: column "size": "1,234" is 1234 or 1.234; set decimal_mark"#,
        ),
        ("url;size;ms\n/;1;1.234\n", r#"-:2: column "ms": "1.234" is 1.234 or 1234"#),
        (
            "url,size,ms\n\"a\nb\",1,1\n/,1,03/04/2026\n",
            r#"-:4: column "ms": dates such as "03/04/2026" can start with the day or the month; set date_order"#,
        ),
        (
            "Title\nurl;bytes;ms\n/;1;1\n",
            r#"no column "size"; the columns found are "url", "bytes", "ms""#,
        ),
        (&json_lines, r#"no column "url"; the columns found are "geo.city", "ms", "size", "uri""#),
        ("url,size,ms,Size \n".replace("size", "SIZE").leak(), r#"names the column "size" twice"#),
        ("\u{1f}\u{8}\0\0\0", "looks compressed or binary"),
    ];
    for (file, message) in cases {
        let (output, records) = loaded(RULE, "", file);
        assert_eq!((output.status, output.err.lines().count(), records), (2, 1, json!([])));
        assert!(output.err.contains(message), "{output:?}");
    }
    let flags = format!("{RULE} --decimal-mark . --date-order dmy");
    let (_, records) = loaded(&flags, "", "url,size,ms\n/,\"1,234\",03/04/2026\n");
    let fields = json!({"hits": 1, "bytes": 1234, "worst": {"$time": "2026-04-03T00:00:00Z"}});
    assert_eq!(records, json!([["/", fields]]));
}

#[test]
fn a_bad_row_is_named_by_its_line_and_stops_no_other() {
    let file = b"url,size,ms\r\n\"a\r\nb\",x,1\r\n,1,1\r\nnote\r\n/,1,1,1\r\n\xe9,1,1\r\n/,1,1\r\n\"/,1,1\r\n/,1,1\r\n";
    let (output, records) = loaded(RULE, "", file);
    let expected = r#"-:2: column "size": expected a number, found "x"
-:4: column "url": it is part of the key, and has no value
-:5: the row has 1 cell(s), and the header has 3
-:6: the row has 4 cell(s), and the header has 3
-:7: column "url": not UTF-8; save it as that
coalescer: -:9: a quote is never closed
"#;
    assert_eq!((output.status, &*output.err), (1, expected));
    assert_eq!(records, json!([["/", {"hits": 1, "bytes": 1, "worst": 1}]]));
}

#[test]
fn two_stray_quotes_do_not_swallow_rows_in_silence() {
    let file = "id\tq\n1\t\"foo\n2\tbar\n3\t\"baz\n4\t\"a\"\"\nb\"\n5\t5\" disk\n";
    let (output, records) = loaded("--key id --count n", "", file);
    assert!(output.err.starts_with("-:2: a quote opens here") && output.status == 1, "{output:?}");
    assert_eq!(records, json!([["4", {"n": 1}], ["5", {"n": 1}]]));
}

#[test]
fn a_row_of_a_slow_pipe_does_not_wait_for_the_next() {
    let data = tempfile::tempdir().unwrap();
    let mut load = command(data.path(), &["load", "-", "--key", "url", "--count", "n"]);
    let mut load = Guard(load.spawn().unwrap());
    load.0.stdin.as_mut().unwrap().write_all(b"url\r\n/\r\n,,x\r\n").unwrap();
    let mut said = String::new();
    BufReader::new(load.0.stderr.take().unwrap()).read_line(&mut said).unwrap();
    assert!(said.starts_with("-:3: "), "{said}");
}

#[test]
fn a_wrong_rule_stops_the_start() {
    let cases = [
        ("--count n", "must name a column"),
        ("--key a", "it needs count"),
        ("--key a --count n --incr n=b", "overlap"),
        ("--key a --incr n=a --incr n=b", "given twice"),
        ("--key a --count n --types b=time", r#"does not use the column "b""#),
        ("--key a --count n --time-zone Nowhere", "Nowhere"),
    ];
    for (flags, message) in cases {
        let (output, _) = loaded(flags, "", "a,b\n1,2\n");
        assert!(output.status == 2 && output.err.contains(message), "{output:?}");
    }
}

#[test]
fn a_dry_run_shows_the_first_updates_in_a_form_that_loads_and_writes_nothing() {
    let file = format!("url,size,ms\n{}/,x,1\n", "/,2,0.5\n".repeat(5000));
    let (output, records) = loaded(&format!("{RULE} --dry-run"), "", file);
    assert_eq!((output.status, records), (1, json!([])));
    assert!(output.err.starts_with("-:5002: ") && output.err.contains("5000 updates, 1 refused"));
    let fields = json!({"hits": 10, "bytes": 20, "worst": {"$decimal": "0.5"}});
    assert_eq!(loaded("", "", output.out).1, json!([["/", fields]]));
}
