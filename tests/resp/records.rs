//! Commands on the keys of tables' records.

use crate::{
    LOCAL, assert_starts, before_redis,
    common::{
        resp::{Front, Talk},
        servers::{Redis, RedisCluster},
    },
};

/// Writes a record with a list, a set, a map, and these plain fields.
fn fill(talk: &mut Talk, key: &str, plain: &str) {
    let containers =
        r#""append":{"log":["x"]},"add":{"fans":["ann"]},"set_if_absent":{"by":{"nz":1}}"#;
    let written = talk.run(&format!(r#"COALESCER.WRITE {{"key":"{key}",{containers}{plain}}}"#));
    assert_starts(written, "['granted' 1");
}

/// The deadline of each key that is left of the record, once all is stored.
fn deadlines(talk: &mut Talk, key: &str) -> Vec<String> {
    let names = talk.run(&format!("KEYS *{key}*"));
    let names = Vec::from_iter(names.split('\'').skip(1).step_by(2));
    names.iter().map(|name| talk.run(&format!("PEXPIRETIME {name}"))).collect()
}

fn use_whole_records(toml: &str) {
    let front = Front::start(toml);
    let talk = &mut front.talk();
    for (key, plain, count) in
        [("post", r#","set":{"code":"7"}"#, 6), ("lists", "", 4), ("a{b}c", r#","max":{"n":1}"#, 5)]
    {
        let run = |talk: &mut Talk, commands: &str| talk.run(&commands.replace("KEY", key));
        fill(talk, key, plain);
        assert_eq!(run(talk, "PEXPIREAT KEY 9000000000000"), "1");
        assert_eq!(deadlines(talk, key), vec!["9000000000000"; count], "{key}");
        assert_eq!(run(talk, "EXPIRE KEY 5 NX; EXPIREAT KEY 8000000000 LT"), "0; 1");
        assert_starts(run(talk, "EXPIRE KEY soon"), "-ERR value is not an integer");
        assert_starts(run(talk, "RENAME KEY KEY"), "-ERR coalescer: this record lies in several");
        assert_eq!(deadlines(talk, key), vec!["8000000000000"; count]);
        assert_eq!(run(talk, "PERSIST KEY"), "1");
        assert_eq!(deadlines(talk, key), vec!["-1"; count]);
        for (commands, replies) in [
            ("DEL KEY KEY", "1"),
            ("MULTI; UNLINK KEY; EXISTS KEY; EXEC", "OK; QUEUED; QUEUED; [1 0]"),
            ("PEXPIRE KEY -1", "1"),
        ] {
            fill(talk, key, plain);
            assert_eq!(run(talk, commands), replies);
            assert_eq!(deadlines(talk, key), [""; 0], "{commands}");
        }
    }
    assert_eq!(front.metric("dead_letters_made_total"), 0.0);
}

#[test]
#[ignore = "needs Redis"]
fn redis_deletes_and_expires_all_of_a_records_keys() {
    for toml in ["", LOCAL] {
        let redis = Redis::start(&[]);
        use_whole_records(&format!("sink = '{}'\n{toml}", redis.url()));
    }
    let cluster = RedisCluster::start();
    use_whole_records(&format!("sink = '{}'", cluster.url()));
}

#[test]
#[ignore = "needs Redis"]
fn redis_leaves_a_record_with_chunks_to_updates() {
    let (_redis, _front, mut talk, _) = before_redis("[tables.files]\nchunk_above = '1KiB'");
    let write = |update: &str| format!(r#"COALESCER.WRITE {{"table":"files","key":"a",{update}}}"#);
    talk.run(&write(&format!(r#""set":{{"body":"{}"}}"#, "x".repeat(5000))));
    for command in ["DEL files:a", "EXPIRE files:a 900"] {
        assert_starts(talk.run(command), "-ERR coalescer: this record lies in several keys");
    }
    talk.run(&write(r#""delete":true"#));
    assert_eq!(talk.run("KEYS *files*"), "[]");
}

fn refuse_unknown_prefixes(front: &Front) {
    let mut talk = front.talk();
    assert_eq!(talk.run("HINCRBY api_keys:k spend 1; INCR plain"), "1; 1");
    for command in ["HINCRBY apikeys:k spend 1", "HSET apikeys:k spend 0", "DEL plain apikeys:k"] {
        let reply = talk.run(command);
        assert!(reply.starts_with("-ERR coalescer") && reply.contains("strict_tables"), "{reply}");
        assert!(talk.run(&format!("MULTI; INCR plain; {command}; EXEC")).contains("EXECABORT"));
    }
    let raw = r#"COALESCER.WRITE {"table":"(redis)","key":"k","incr":{"string":1}}"#;
    assert_starts(talk.run(raw), "-ERR coalescer: table: (redis) is reserved");
    assert_eq!(talk.run("GET plain"), "'1'");
}

const STRICT: &str = "strict_tables = true\n[tables.api_keys]\n[tables.records]";

#[test]
fn a_mistyped_prefix_falls_into_no_other_table() {
    refuse_unknown_prefixes(&Front::start(STRICT));
}

#[test]
#[ignore = "needs Redis"]
fn redis_gets_no_key_with_a_mistyped_prefix() {
    let (_redis, front, _, mut direct) = before_redis(STRICT);
    refuse_unknown_prefixes(&front);
    assert_eq!(direct.run("EXISTS apikeys:k"), "0");
}
