//! A real process, killed at random moments or left without disk.
#![cfg(unix)]

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use coalescer::{Coalescer, Update};

use crate::common::{command::*, *};

const DATA: &str = "CRASH_TEST_DATA";
const FROM: &str = "CRASH_TEST_FROM";

fn update(n: u64) -> Update {
    incr((n % 7) as i64, 1).append_capped("last", [n as i64], 2).id(n.to_string())
}

/// The child: writes from a number on, and prints how far it is acknowledged.
async fn write_until_killed(data: &str, from: u64) {
    let coalescer = Coalescer::builder(data)
        .window(ms(2))
        .with(|config| config.max_journal = 64 << 20)
        .open()
        .await
        .unwrap();
    for first in (from..).step_by(10) {
        coalescer.write_atomic((first..first + 10).map(update)).await.unwrap();
        println!("\nacknowledged {}", first + 10);
    }
}

#[test(flavor = "multi_thread")]
async fn acknowledged_updates_survive_sigkill_exactly_once() {
    if let (Ok(data), Ok(from)) = (std::env::var(DATA), std::env::var(FROM)) {
        return write_until_killed(&data, from.parse().unwrap()).await;
    }
    let (data, mut rng, mut acknowledged) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1), 0);
    for round in 0..30 {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["acknowledged_updates_survive_sigkill", "--nocapture"]).stdout(Stdio::piped());
        let mut child = Guard(
            child.env(DATA, data.path()).env(FROM, acknowledged.to_string()).spawn().unwrap(),
        );
        let lines = BufReader::new(child.0.stdout.take().unwrap()).lines();
        let mut counts = lines
            .filter_map(|line| line.unwrap().strip_prefix("acknowledged ")?.parse::<u64>().ok());
        // Every third kill is aimed at recovery.
        if round % 3 > 0 {
            acknowledged = counts.next().unwrap();
        }
        std::thread::sleep(std::time::Duration::from_micros(rng.u64(..40_000)));
        drop(child);
        acknowledged = counts.last().unwrap_or(acknowledged);
    }
    // Only the batch after the last acknowledged one is in doubt, so only that is sent again.
    let coalescer = Coalescer::open(data.path()).await.unwrap();
    coalescer.write_atomic((acknowledged..acknowledged + 10).map(update)).await.unwrap();
    coalescer.flush().await.unwrap();
    for key in 0..7 {
        let sent = Vec::from_iter((0..acknowledged + 10).filter(|n| n % 7 == key));
        let expected = serde_json::json!({"n": sent.len(), "last": sent[sent.len() - 2..]});
        assert_eq!(fields(&coalescer, key as i64).await, expected);
    }
}

#[test]
fn a_full_disk_gets_a_clear_error_and_loses_nothing_acknowledged() {
    let data = tempfile::tempdir().unwrap();
    let input: String =
        (0..20_000).map(|key| format!("{{\"key\":{key},\"incr\":{{\"n\":1}}}}\n")).collect();
    // A limit on file size fails writes as a full disk does, and needs no privilege.
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 256; exec \"$0\" load - --json --window 1h --data \"$1\"",
    ]);
    limited.arg(env!("CARGO_BIN_EXE_coalescer")).arg(data.path());
    let output =
        finish(limited.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()), input);
    assert!(output.status == 1 && output.err.contains("cannot write the journal"), "{output:?}");
    let accepted = json(&output.out)["accepted"].as_u64().unwrap();
    assert!(
        accepted > 0 && output.err.contains(&format!("before line {}", accepted + 1)),
        "{output:?}"
    );
    let dump = run(data.path(), &["dump"]).out;
    assert!(dump.lines().count() as u64 >= accepted);
    for (key, line) in dump.lines().enumerate() {
        assert_eq!(line, format!(r#"{{"table":"records","key":{key},"fields":{{"n":1}}}}"#));
    }
}

#[test]
async fn a_terminated_load_stores_what_it_accepted() {
    use std::io::Write;
    let data = tempfile::tempdir().unwrap();
    let mut child = command(data.path(), &["load", "-", "--window", "1h"]).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"{\"key\":\"k\",\"incr\":{\"n\":1}}\nbad\n").unwrap();
    let (mut stderr, mut report) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    stderr.read_line(&mut report).unwrap();
    assert!(report.starts_with("-:2: "), "{report}");
    let second = run(data.path(), &["flush"]);
    assert!(second.status == 2 && second.err.contains("another process"), "{second:?}");
    signal(&child, "TERM");
    let output = wait(child);
    assert_eq!(
        (output.status, &*output.out),
        (1, "1 accepted, 0 duplicates, 1 refused, 1 store writes, 0 dead letters\n")
    );
}
