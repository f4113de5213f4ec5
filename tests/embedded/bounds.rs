//! The binary's resident memory, as Linux counts it.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Write};

use crate::common::command::*;

/// Loads the input, and gives the peak once the standard error has had a line that holds `sign`.
fn peak_of_load(args: &[&str], input: Vec<u8>, sign: &str) -> u64 {
    let data = tempfile::tempdir().unwrap();
    let mut child = Guard(command(data.path(), &[&["load", "-"], args].concat()).spawn().unwrap());
    let mut stdin = child.0.stdin.take().unwrap();
    let writer = std::thread::spawn(move || stdin.write_all(&input).map(|()| stdin));
    let mut lines = BufReader::new(child.0.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(sign)));
    let peak = peak_mib(&child.0);
    drop(child);
    drop(writer.join());
    peak
}

#[test]
fn a_line_of_too_many_values_is_refused_before_they_are_built() {
    let line = format!("{{\"key\":1,\"set\":{{\"l\":[{}1]}}}}\n", r#"{"":1},"#.repeat(2_100_000));
    let peak = peak_of_load(&[], line.into(), "over the limit of 2000000 values");
    assert!(peak < 100, "{peak} MiB");
}

#[test]
fn a_load_with_the_store_down_stays_within_the_cap() {
    let data = tempfile::tempdir().unwrap();
    let store = rusqlite::Connection::open(data.path().join("store.db")).unwrap();
    store.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let url = format!("sqlite://{}", data.path().join("store.db").display());
    let args = ["load", "-", "--sink", &url, "--max-memory", "16MiB", "--timeout", "4s"];
    let mut child = Guard(command(data.path(), &args).spawn().unwrap());
    let mut stdin = std::io::BufWriter::new(child.0.stdin.take().unwrap());
    let writer = std::thread::spawn(move || {
        (0..).find(|key| writeln!(stdin, r#"{{"key":{key},"incr":{{"n":1}}}}"#).is_err())
    });
    let status = format!("/proc/{}/status", child.0.id());
    let mut peak = 0;
    // Only what is not the program's own file, which is far larger in a debug build.
    while let Some(line) =
        std::fs::read_to_string(&status).unwrap().lines().find(|line| line.starts_with("RssAnon:"))
    {
        peak = line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap().max(peak);
        std::thread::sleep(crate::common::ms(20));
    }
    assert!(writer.join().unwrap() > Some(80_000));
    assert!(peak >> 10 <= 16 * 5 / 4 + 32 - 8, "{} MiB", peak >> 10);
}
