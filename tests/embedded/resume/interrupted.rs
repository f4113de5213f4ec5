//! `load` without a name.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command},
};

use super::{Log, RULE, gzip};
use crate::common::command::*;

/// The sum of a file's `n`.
const SUM: i64 = 18_000;

/// The reports of its bad rows fill a pipe, so its load cannot end while nobody reads them.
fn rows() -> String {
    let row = |n| if n % 10 == 9 { "a,none\n" } else { "a,1\n" };
    format!("url,n\n{}", String::from_iter((0..20_000).map(row)))
}

/// Ends when it has reported a line of the file with this name.
fn begin(load: &mut Command, name: &str) -> Child {
    let mut child = load.spawn().unwrap();
    let mut said = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(said.any(|line| line.contains(&format!("{name}:"))));
    child
}

fn interrupt(load: &mut Command, name: &str, signal_name: &str) -> Output {
    let child = begin(load, name);
    signal(&child, signal_name);
    wait(child)
}

fn plain(log: &Log, flags: &[&str]) -> Command {
    command(log.0.path(), &[&["load", &log.path()], &RULE[..], flags].concat())
}

#[test]
fn the_same_command_goes_on_after_a_signal_and_is_a_new_load_once_it_has_finished() {
    for (name, file) in [("INT", rows().into_bytes()), ("KILL", gzip(&rows()))] {
        // SIGINT is noticed on another thread, and the rest of the file may be loaded by then.
        let (log, stopped) = loop {
            let log = Log::new("");
            std::fs::write(log.path(), &file).unwrap();
            let stopped = interrupt(&mut plain(&log, &[]), "log", name);
            if log.total() != SUM {
                break (log, stopped);
            }
        };
        let load = &mut plain(&log, &[]);
        assert!(name == "KILL" || stopped.err.contains("the same command goes on"));
        assert!((1..SUM).contains(&log.total()));
        assert!(finish(load, "").err.starts_with("coalescer: going on with the interrupted load"));
        assert_eq!(log.total(), SUM);
        finish(load, "");
        assert_eq!(log.total(), 2 * SUM);
    }
}

#[test]
fn a_load_that_an_outage_ended_adds_nothing_twice_and_holds_up_no_other_file() {
    let log = Log::new("url,n\na,1\nb,20");
    assert_eq!(load(log.0.path(), "").status, 0);
    for (next, total) in [("url,n\na,1\nb,20", 21), ("url,n\nc,300\n", 342)] {
        let store = rusqlite::Connection::open(log.0.path().join("store.db")).unwrap();
        store.execute_batch("BEGIN EXCLUSIVE").unwrap();
        assert_eq!(finish(&mut plain(&log, &["--timeout", "300ms"]), "").status, 1);
        drop(store);
        std::fs::write(log.path(), next).unwrap();
        assert_eq!((finish(&mut plain(&log, &[]), "").status, log.total()), (0, total));
    }
}

#[test]
fn a_file_may_grow_meanwhile_but_a_change_of_what_was_counted_is_refused() {
    let log = Log::new(&rows());
    interrupt(&mut plain(&log, &[]), "log", "KILL");
    let counted = log.total();
    std::fs::write(log.path(), rows().replacen("a,1", "a,2", 1)).unwrap();
    let refused = finish(&mut plain(&log, &[]), "");
    assert!(refused.status == 2 && refused.err.contains("--restart"), "{refused:?}");
    assert_eq!(log.total(), counted);

    std::fs::write(log.path(), rows() + "a,5\n").unwrap();
    finish(&mut plain(&log, &[]), "");
    assert_eq!(log.total(), SUM + 5);

    interrupt(&mut plain(&log, &[]), "log", "KILL");
    let counted = log.total();
    finish(&mut plain(&log, &["--restart"]), "");
    assert_eq!(log.total(), counted + SUM + 5);
}

#[test]
fn a_load_goes_on_under_its_second_header_once_a_setting_or_a_mended_file_lets_it() {
    let file = format!("url,n\na,1\nn,url\n{}\"1,000\",a\n", "1,a\n".repeat(9000));
    let log = Log::new(&file);
    assert_eq!(finish(&mut plain(&log, &[]), "").status, 2);
    assert_eq!(finish(&mut plain(&log, &["--decimal-mark", "."]), "").status, 0);
    assert_eq!(log.total(), 10_001);

    let (log, packed) = (Log::new(""), gzip(&rows()));
    for len in [packed.len() / 2, packed.len() / 2, packed.len()] {
        std::fs::write(log.path(), &packed[..len]).unwrap();
        assert_eq!(finish(&mut plain(&log, &[]), "").err.contains("cut off"), len < packed.len());
    }
    assert_eq!(log.total(), SUM);
}

#[test]
#[cfg(all(unix, feature = "postgres", feature = "redis"))]
fn several_files_go_on_over_two_services_and_their_restart() {
    use crate::common::{json, service::Service};

    let (directory, mut services) = (Log::new(""), [Service::start(""), Service::start("")]);
    let names = ["first", "second", "third"];
    names.iter().for_each(|name| std::fs::write(directory.0.path().join(name), rows()).unwrap());
    let servers = format!("{},{}", services[0].address(), services[1].address());
    let call = |args: &[&str]| {
        let mut call = binary(&[args, &["--server", &servers]].concat());
        call.current_dir(directory.0.path());
        call
    };
    let total = || json(&finish(&mut call(&["get", "a"]), "").out)["fields"]["n"].as_i64().unwrap();
    let load = &mut call(&[&["load"], &names[..], &RULE].concat());
    interrupt(load, "second", "KILL");
    services.iter_mut().for_each(Service::restart);
    assert!((SUM + 1..2 * SUM).contains(&total()));
    finish(load, "");
    assert_eq!(total(), 3 * SUM);

    // One that is still running has not been interrupted.
    if cfg!(target_os = "linux") {
        let running = begin(load, "first");
        assert!(finish(load, "").err.contains("is loading first too, and both loads count"));
        wait(running);
        assert_eq!(total(), 9 * SUM);
    }
    let twice = finish(&mut call(&["load", "first", "./first"]), "");
    assert!(twice.status == 2 && twice.err.contains("given twice"), "{twice:?}");
}

#[test]
fn finished_loads_use_up_no_room_for_positions() {
    let log = Log::new("");
    for number in 0..12 {
        let file = log.0.path().join(number.to_string());
        std::fs::write(&file, "url,n\na,1\n").unwrap();
        let load = ["load", file.to_str().unwrap(), "--max-journal", "64KiB"];
        let loaded = run(log.0.path(), &[&load[..], &RULE].concat());
        assert_eq!(loaded.status, 0, "{loaded:?}");
    }
    assert_eq!(log.total(), 12);
}
