//! Files of events, and the rules that turn them into updates.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::common::{command::*, json};

const RULE: &str = "--key url --count hits --incr bytes=size --max worst=ms";

pub fn gzip(text: &str) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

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
        "url,size,ms\n/,10,7.5\nms,note,URL,size\n3,,\"/é,\"\"a\"\"\"\n\u{feff}size;url;ms\r\n1200;/;2\r\n".into(),
        "\n".to_owned()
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
        ("url,size,ms\n/,1,1\nms,url,bytes\n1,/,1\n", r#"-:3: there is no column "size""#),
        ("url,size,ms\n/,1,1ms,url,size\n1,/,1\n", "-:2: another header begins in the middle"),
        ("size,ms,url\n1,1,\"big sale\n1,1,x\n1,1,pizza 12\"\n", "-:2: the quotes here are either"),
        ("url\tsize\tms\n\"a\t1\nb\"\t1\t1\n", "-:2: the quotes here are either"),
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
-:9: a quote opens a cell here, and none closes it; if quotes are plain text in this file, set quotes (--quotes) to false
"#;
    assert_eq!((output.status, &*output.err), (1, expected));
    assert_eq!(records, json!([["/", {"hits": 2, "bytes": 2, "worst": 1}]]));
}

#[test]
fn an_event_whose_values_are_columns_names_is_no_header() {
    let words = "word,next,n\nthe,word,5\nnext,word,3\ncat,sat,2\n";
    let (output, records) = loaded("--key word --incr n", "", words);
    let expected = json!([["cat", {"n": 2}], ["next", {"n": 3}], ["the", {"n": 5}]]);
    assert_eq!((output.status, records), (0, expected));

    let (output, _) = loaded("--key word --count rows", "", words.replace('3', "often"));
    assert!(output.status == 2 && output.err.contains("-:3: this row is either"), "{output:?}");
}

#[test]
fn stray_quotes_in_tsv_are_text_and_fuse_no_rows_or_cells() {
    let files: [&[[&str; 2]]; 6] = [
        &[["\"big sale", "a"], ["hat", "b"], ["pizza 12\"", "c"]],
        &[["a", "\"big sale"], ["b", "hat"], ["c", "pizza 12\""]],
        &[["\"Harbour", "\"Harbour"], ["b", "c"]],
        &[["\"", "\""], ["\"Harbour\" inn", "5\" disk"]],
        &[["a", "\"foo"], ["b", "bar"], ["c", "\"baz"]],
        &[["a", "b"], ["\"last", "c"]],
    ];
    for (rows, end) in files.into_iter().flat_map(|rows| [(rows, "\n"), (rows, "\r\n\r\n")]) {
        let lines = rows.iter().zip(0..).map(|([x, y], id)| format!("{id}\t{x}\t{y}{end}"));
        let file = format!("id\tx\ty{end}{}", String::from_iter(lines));
        let (output, records) = loaded("--key id --set x --set y", "", &file);
        let record = |([x, y], id): (&[&str; 2], u8)| json!([id, {"x": x, "y": y}]);
        let expected = Value::from_iter(rows.iter().zip(0..).map(record));
        assert_eq!((output.status, &*output.err, records), (0, "", expected), "{file}");
    }
    let (_, records) = loaded("--key id --set x", "", "id\tx\n1\t\"a\"\"\nb\"\n2\t\"c\td\"\n");
    assert_eq!(records, json!([[1, {"x": "a\"\nb"}], [2, {"x": "c\td"}]]));
    let (_, records) = loaded("--key id --set x", "", "id\tx\n\"a\tb\"\t\"c\nd\"\n");
    assert_eq!(records, json!([["a\tb", {"x": "c\nd"}]]));
}

#[test]
fn stray_quotes_in_csv_are_reported_or_settled_by_the_setting() {
    let rule = "--key id --set x";
    let (output, records) = loaded(rule, "", "id,x\n1,\"foo\n2,bar\n3,\"a, b\nc, d\"\n");
    assert!(output.status == 1 && output.err.starts_with("-:2: a quote opens"), "{output:?}");
    assert_eq!(records, json!([[2, {"x": "bar"}], [3, {"x": "a, b\nc, d"}]]));

    let file = "id,x\n1,\"a\n2,b\"\n";
    let with = |quotes| loaded(&format!("{rule} --quotes {quotes}"), "", file).1;
    assert_eq!(with(true), json!([[1, {"x": "a\n2,b"}]]));
    assert_eq!(with(false), json!([[1, {"x": "\"a"}], [2, {"x": "b\""}]]));
}

#[test]
fn only_a_tables_title_is_passed_over() {
    let rest = "{\"url\":\"/\"}\n{\"url\":\"/\"}\n";
    for torn in ["rl\":\"/\"}", "\"/\"}", "}", "{", "{\"url\":\"/", "\"a\":[1,\"url\",2]}", "A log"]
    {
        let (output, records) = loaded("--key url --count n", "", format!("{torn}\n{rest}"));
        assert!(output.err.starts_with("-:1: ") && output.err.lines().count() == 1, "{output:?}");
        assert_eq!((output.status, records), (1, json!([["/", {"n": 2}]])), "{torn}");
    }
    let (output, records) = loaded("--key url --count n", "", "Hits, today\n/a,5\nurl,ms\n/,1\n");
    assert_eq!(output.err, "-:2: this row stands above the header, so it is not loaded\n");
    assert_eq!((output.status, records), (1, json!([["/", {"n": 1}]])));
}

#[test]
fn a_value_that_is_a_columns_name_is_no_header() {
    let (output, records) = loaded("--key name --count n", "", "name,field\nann,name\nname,x\n");
    assert_eq!((output.status, records), (0, json!([["ann", {"n": 1}], ["name", {"n": 1}]])));
}

#[test]
fn digits_that_can_be_a_date_or_an_epoch_need_the_setting() {
    let hour = |flags: &str, digits: &str| {
        let rule = format!("--key t:hour --count n {flags}");
        let (output, records) = loaded(&rule, "", format!("{{\"t\":{digits}}}"));
        (output.status, records[0][0].as_str().unwrap_or(&output.err).to_owned())
    };
    for digits in ["2026013109", "2026013124", "2601310915", "260131091502", "310120260915"] {
        let (status, said) = hour("", digits);
        assert!(status == 2 && said.contains("set epoch (--epoch)"), "{digits}: {said}");
    }
    let cases = [
        ("--epoch false", "2026013109", "2026-01-31T09"),
        ("--epoch true", "2026013109", "2034-03-15T05"),
        ("--epoch false --date-order dmy", "310120260915", "2026-01-31T09"),
        ("", "1701011200", "2023-11-26T15"),
        ("", "20260131091502123", "2026-01-31T09"),
        ("", "20260131", "2026-01-31T00"),
    ];
    for (flags, digits, start) in cases {
        assert_eq!(hour(flags, digits), (0, format!("{start}:00:00Z")), "{digits}");
    }
    assert_eq!(hour("--epoch false", "1775225100").0, 1);
    // The year 9999 in seconds, and 2026 in the ticks of .NET.
    assert_eq!(["253402300799", "639054477020000000"].map(|it| hour("", it).0), [1, 1]);
}

#[test]
fn a_web_servers_own_format_has_the_documented_columns() {
    let log = r#"10.0.0.1 - ann lee [31/Jan/2026:23:30:00 -0100] "GET /caf\xC3\xA9?a=1 HTTP/1.1" 200 612 "https://a.example/" "Bot \"x\" \x22y\x22" "10.9.9.9"
shop.example:443 ::1 - - [01/Feb/2026:10:00:00 +0000] "HEAD / HTTP/2.0" 304 - "-" "curl" 0.004
10.0.0.2 - - [01/Feb/2026:10:00:01 +0000] "\x16\x03\x01" 400 150
"#;
    let columns = "host,remote_addr,remote_user,time_local:day,request,request_method,request_uri,\
                   uri,args,server_protocol,status,http_referer,http_user_agent,http_x_forwarded_for";
    let (output, records) = loaded(&format!("--key {columns} --incr b=body_bytes_sent"), "", log);
    let part = |part: &str| part.parse::<i64>().map_or(json!(part), Value::from);
    let record = |key: &str, bytes| json!([Vec::from_iter(key.split('|').map(part)), {"b": bytes}]);
    let expected = [
        record(
            r#"-|10.0.0.1|ann lee|2026-02-01|GET /café?a=1 HTTP/1.1|GET|/café?a=1|/café|a=1|HTTP/1.1|200|https://a.example/|Bot "x" "y"|10.9.9.9"#,
            612,
        ),
        record(r"-|10.0.0.2|-|2026-02-01|\x16\x03\x01|-|-|-|-|-|400|-|-|-", 150),
        record(
            "shop.example:443|::1|-|2026-02-01|HEAD / HTTP/2.0|HEAD|/|/|-|HTTP/2.0|304|-|curl|-",
            0,
        ),
    ];
    assert_eq!((output.status, &*output.err, records), (0, "", json!(expected)));
    assert!(
        loaded("--key url --count n", "", log).0.err.contains(r#"found are "host", "remote_addr""#)
    );
    assert!(loaded("", "", log).0.err.contains("looks like a web server's log"));
}

#[test]
fn a_request_that_was_torn_and_ran_into_the_next_is_reported() {
    let line = r#"10.0.0.1 - - [31/Jan/2026:09:15:02 +0000] "GET / HTTP/1.1" 200 612 "-" "curl""#;
    // A cut within the address leaves a line that is whole, with another address.
    let cuts = "10.0.0.1 - -".len()..=line.len();
    let fused = String::from_iter(cuts.clone().map(|cut| format!("{}{line}\n", &line[..cut])));
    let (output, records) =
        loaded("--key uri --count n", "", format!("{}\n{line}\n{fused}", &line[20..]));
    assert_eq!(output.err.lines().count(), 1 + cuts.count(), "{output:?}");
    assert_eq!(records, json!([["/", {"n": 1}]]));
}

#[test]
fn gzip_is_read_by_its_content_and_a_cut_is_reported() {
    let members = [gzip("url,size,ms\n/,1,1\n/,"), gzip(""), gzip("20,1\n")].concat();
    let (output, records) = loaded(RULE, "", &members);
    assert_eq!((output.status, records), (0, json!([["/", {"hits": 2, "bytes": 21, "worst": 1}]])));

    let file = gzip(&String::from_iter(
        (0..5000).map(|n| format!("{{\"url\":0,\"size\":1000,\"ms\":{n}}}\n")),
    ));
    let (output, records) = loaded(RULE, "", &file[..file.len() / 2]);
    let hits = records[0][1]["hits"].as_u64().unwrap();
    assert_eq!(output.err, format!("coalescer: -:{}: the gzip data is cut off here\n", hits + 1));
    assert_eq!((output.status, records[0][1]["bytes"].as_u64()), (1, Some(1000 * hits)));
    for cut in [2, 11, file.len() - 1] {
        assert!(loaded(RULE, "", &file[..cut]).0.err.contains("cut off"), "{cut}");
    }
    let mut damaged = file.clone();
    damaged[file.len() - 6] ^= 1;
    assert!(loaded(RULE, "", damaged).0.err.contains("is damaged"));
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
