//! Logins, TLS, and clients that misbehave.

use std::{io::Write, net::Shutdown, process::Command};

use crate::{
    assert_starts, before_redis,
    common::{
        certificates, command,
        resp::Front,
        servers::{Redis, free_port, scratch},
    },
};

const TOKENS: &str =
    "service.write_tokens = ['w']\nservice.admin_tokens = ['a']\nservice.monitor_tokens = ['m']";

#[test]
fn a_token_is_the_password() {
    let front = Front::start(TOKENS);
    let mut talk = front.talk();
    for command in ["INCR n", "PING", "HELLO 3", "MULTI", "COALESCER.WRITE {}"] {
        assert_starts(talk.run(command), "-NOAUTH");
    }
    for command in ["AUTH wrong", "AUTH m", "HELLO 3 AUTH default wrong"] {
        assert_starts(talk.run(command), "-WRONGPASS");
    }
    assert_eq!(
        talk.run("AUTH anyone w; INCR n; RESET; INCR n"),
        "OK; 1; RESET; -NOAUTH Authentication required."
    );
    assert!(talk.run("HELLO 3 AUTH default a; HGETALL n").ends_with("%['value' '1']"));
    assert!(front.talk().last_words(b"*2\r\n$4\r\nAUTH\r\n$20000\r\n").contains("Protocol error"));

    let data = scratch();
    let exposed = command::run(data.path(), &["serve", "--resp", "0.0.0.0:0"]);
    assert!(exposed.status != 0 && exposed.err.contains("beyond loopback"), "{exposed:?}");
}

#[test]
#[ignore = "needs Redis"]
fn redis_is_administered_only_with_an_admin_token() {
    let (_redis, _front, mut talk, _) = before_redis(TOKENS);
    assert_starts(
        talk.run("AUTH w; CONFIG GET save"),
        "OK; -NOPERM coalescer: the 'config|get' command",
    );
    assert!(talk.run("MULTI; SHUTDOWN; EXEC").ends_with("previous errors."));
    assert!(talk.run("MULTI; AUTH a; EXEC").ends_with("previous errors."));
    assert_eq!(talk.run("AUTH a; CONFIG GET save"), "OK; ['save' '']");
}

#[test]
fn a_bad_frame_gets_an_error_after_the_replies_before_it() {
    let front = Front::start("");
    let error = |why| format!("-ERR Protocol error: {why}\r\n");
    assert_eq!(
        front.talk().last_words(b"incr n\r\n*1\r\n$99999999\r\n"),
        format!(":1\r\n{}", error("invalid bulk length"))
    );
    assert_eq!(front.talk().last_words(&b"*1\r\n".repeat(100)), error("expected '$'"));
    assert_eq!(front.talk().last_words(b"POST / HTTP/1.1\r\nHost: x\r\n\r\nINCR n\r\n"), "");
    assert_eq!(
        front.talk().last_words(b"set k 'a b'\nget k\nquit\nincr n\n"),
        "+OK\r\n$3\r\na b\r\n+OK\r\n"
    );
    let mut talk = front.talk();
    talk.socket
        .write_all(b"INCR n\r\n")
        .and_then(|()| talk.socket.shutdown(Shutdown::Write))
        .unwrap();
    assert_eq!(talk.last_words(b""), ":2\r\n");

    let (mut talk, value) = (front.talk(), "v".repeat(8 << 20));
    let replies = talk
        .run(&format!("MULTI; SET a {value}; SET b {value}; SET c {value}; EXEC; SET a {value}"));
    assert!(
        replies.contains("over max_message; -EXECABORT") && replies.ends_with("; OK"),
        "{replies}"
    );
    assert_eq!(
        talk.run(&format!("MGET{}", " a".repeat(9))),
        "-ERR coalescer: the reply is over the limit of 64 MiB"
    );
}

#[test]
fn a_full_buffer_says_to_try_again_and_a_stop_stores_what_was_acknowledged() {
    let directory = scratch();
    let store = directory.path().join("store.db");
    let toml = format!(
        "sink = 'sqlite://{}'\nanswers = 'local'\nmax_memory = '64KiB'\nservice.max_wait = '50ms'",
        store.display()
    );
    let mut front = Front::start(&toml);
    let (mut talk, value) = (front.talk(), "v".repeat(4000));
    assert_eq!(talk.run("INCR n"), "1");
    let lock = rusqlite::Connection::open(&store).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    let refusal =
        (0..100).map(|n| (n, talk.run(&format!("SET k{n} {value}")))).find(|it| it.1 != "OK");
    let (count, refusal) = refusal.unwrap();
    assert_starts(refusal, "-TRYAGAIN coalescer: the buffer is full");
    drop(lock);
    front.service.terminate();
    assert!(talk.reply() == "closed" && front.service.wait().success());
    let rows = rusqlite::Connection::open(&store).unwrap();
    assert_eq!(
        rows.query_row("SELECT count(*) FROM coalescer_records", [], |row| row.get(0)),
        Ok(count + 1)
    );
}

#[test]
#[ignore = "needs Redis"]
fn redis_is_reached_over_tls_on_both_sides() {
    let (files, port) = (scratch(), free_port().to_string());
    let tls = certificates::issue(files.path());
    let [ca, cert, key] =
        [&tls.ca, &tls.cert, &tls.key].map(|path| path.as_ref().unwrap().to_str().unwrap());
    let _redis = Redis::start(&[
        "--tls-port",
        &port,
        "--tls-ca-cert-file",
        ca,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
    ]);
    let files = format!("{{ ca = '{ca}', cert = '{cert}', key = '{key}' }}");
    let front = Front::start(&format!(
        "sink = 'rediss://localhost:{port}'\nsink_tls = {files}\nservice.tls = {files}"
    ));
    let cli = |more: &[&str]| {
        let mut cli = Command::new("redis-cli");
        cli.args(["-p", &front.port.to_string(), "--tls", "--cacert", ca]).args(more);
        String::from_utf8(cli.output().unwrap().stdout).unwrap()
    };
    assert_eq!(cli(&["INCR", "n"]), "");
    assert_eq!(cli(&["--cert", cert, "--key", key, "INCR", "n"]), "1\n");
    assert_eq!(cli(&["--cert", cert, "--key", key, "GETSET", "n", "0"]), "1\n");
}
