//! Each line counts once: of a named input, and of a file whose load is interrupted.

mod interrupted;

use std::{io::Write, path::Path};

use tempfile::TempDir;

use crate::{
    common::{command::*, json, ms},
    rules::gzip,
};

const RULE: [&str; 4] = ["--key", "url", "--incr", "n"];

struct Log(TempDir);

impl Log {
    fn new(text: &str) -> Self {
        let log = Self(tempfile::tempdir().unwrap());
        log.append(text);
        log
    }

    fn path(&self) -> String {
        self.0.path().join("log").to_str().unwrap().into()
    }

    fn append(&self, text: &str) {
        let file = std::fs::File::options().create(true).append(true).open(self.path());
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn load(&self, flags: &[&str]) -> Output {
        run(self.0.path(), &[&["load", &self.path(), "--resume", "web"], &RULE[..], flags].concat())
    }

    fn total(&self) -> i64 {
        total(self.0.path())
    }
}

fn total(data: &Path) -> i64 {
    run(data, &["dump"]).out.lines().map(|it| json(it)["fields"]["n"].as_i64().unwrap()).sum()
}

#[test]
fn a_log_that_is_cut_anywhere_and_then_grows_counts_each_line_once() {
    let files = [
        "\u{feff}url,n\r\n\"a\nb\",1\r\n\r\nc,20\r\nd,300\r\n",
        "{\"url\":\"a\",\"n\":1}\n{\"url\":1,\"n\":20}\n\n{\"url\":\"d\",\"n\":300}\n",
        "url,n\na,1\nn,url\n20,c\nx\tn\turl\n\"\t100\td\n\t200\te\"\n",
    ];
    for (file, first) in files.into_iter().zip([8, 17, 5]) {
        let log = Log::new(&file[..first]);
        for piece in file.as_bytes()[first..].chunks(2) {
            assert_eq!(log.load(&[]).status, 0);
            log.append(str::from_utf8(piece).unwrap());
        }
        assert_eq!((&*log.load(&[]).err, log.total()), ("", 321), "{file}");
    }
}

#[test]
fn lines_keep_their_numbers_and_each_mistake_is_reported_once() {
    let log = Log::new("url,n\na,x\na,1\na,2");
    let first = log.load(&[]);
    assert!(
        first.err.contains("log:2: column")
            && first.err.contains("log:4: the line has no line break")
    );
    log.append("0\na,y\n");
    assert_eq!(log.load(&["--dry-run"]).out.lines().count(), 1);
    let second = log.load(&[]);
    assert!(second.err.contains("log:5: column") && second.err.lines().count() == 1, "{second:?}");
    assert_eq!((log.load(&[]).status, log.total()), (0, 21));
}

#[test]
fn what_was_left_can_be_mended_and_what_was_learned_is_kept() {
    let log = Log::new("url|n\na|1,0\n\"b|20\nc|300\n");
    assert!(log.load(&[]).err.contains("log:3: a quote is not closed"));
    std::fs::write(log.path(), "url|n\na|1,0\nb|20\nc|300\n").unwrap();
    assert_eq!((log.load(&[]).status, log.total()), (0, 321));
    log.append("d|4.000\n");
    assert!(log.load(&[]).err.contains("decimal_mark"));

    let log = Log::new("{\"url\":1,\"n\":1}\n");
    log.load(&[]);
    assert_eq!(log.load(&["--max", "typo"]).status, 0);
    log.append("{\"url\":1,\"n\":20}\n");
    assert!(log.load(&["--max", "typo"]).err.contains("no column \"typo\""));
    assert_eq!((log.load(&[]).status, log.total()), (0, 21));
}

#[test]
fn a_log_goes_on_after_it_was_packed_and_as_members_are_added() {
    let log = Log::new("url,n\na,1\n");
    log.load(&[]);
    let mut packed = gzip("url,n\na,1\nb,20\n");
    for total in [21, 321] {
        std::fs::write(log.path(), &packed).unwrap();
        assert_eq!((log.load(&[]).status, log.total()), (0, total));
        packed.extend(gzip("c,300\n"));
    }
}

#[test]
fn another_data_directory_is_refused_an_input_that_the_store_has_had() {
    let (log, cron) = (Log::new("url,n\na,1\n"), Log::new("url,n\nb,20\n"));
    let sink = format!("sqlite://{}", log.0.path().join("shared.db").display());
    let from = |data: &Log, file: &Log, flags: &[&str]| {
        let load = ["load", &file.path(), "--resume", "web", "--sink", &sink];
        run(data.0.path(), &[&load[..], &RULE, flags].concat())
    };
    let total = || {
        let dump = run(log.0.path(), &["dump", "--sink", &sink]).out;
        dump.lines().map(|it| json(it)["fields"]["n"].as_i64().unwrap()).sum::<i64>()
    };
    assert_eq!(from(&log, &log, &[]).status, 0);
    log.append("c,300\n");
    for flags in [&[][..], &[], &["--rotated"]] {
        let refused = from(&cron, &log, flags);
        let owner = log.0.path().canonicalize().unwrap();
        assert!(refused.err.contains(&format!(":{}, and", owner.display())), "{refused:?}");
        assert_eq!((refused.status, total()), (2, 1));
    }
    #[cfg(all(unix, feature = "postgres", feature = "redis"))]
    {
        let service = crate::common::service::Service::start(&format!("sink = {sink:?}"));
        let load =
            |text| service.run(&[&["load", "-", "--resume", "web"][..], &RULE].concat(), text);
        assert_eq!(load("url,n\na,1\n").status, 2);
        assert_eq!(load("url,n\nz,0\n").status, 0);
        assert!(from(&cron, &Log::new("url,n\nz,0\n"), &[]).err.contains(&service.address()));
    }
    assert_eq!((from(&log, &log, &[]).status, total()), (0, 301));
    // Another machine's log may have the same name.
    assert_eq!((from(&cron, &cron, &[]).status, total()), (0, 321));
    assert_eq!((from(&cron, &log, &["--restart"]).status, total()), (0, 622));
    assert_eq!((from(&cron, &log, &[]).status, total()), (0, 622));
}

#[test]
fn only_the_first_load_of_a_named_file_needs_the_store() {
    let log = Log::new("url,n\na,1\n");
    let path = log.0.path().join("shared.db");
    let sink = format!("sqlite://{}", path.display());
    let load = || log.load(&["--sink", &sink, "--timeout", "300ms"]);
    assert_eq!(run(log.0.path(), &["flush", "--sink", &sink]).status, 0);
    let store = rusqlite::Connection::open(path).unwrap();
    store.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let waited = load();
    assert!(
        waited.out.starts_with("0 accepted") && waited.err.contains("cannot note"),
        "{waited:?}"
    );
    store.execute_batch("COMMIT").unwrap();
    assert_eq!(log.load(&["--sink", &sink]).status, 0);
    log.append("a,1\n");
    store.execute_batch("BEGIN EXCLUSIVE").unwrap();
    assert!(load().out.starts_with("1 accepted"));
}

#[test]
fn a_position_outlives_the_horizon_of_ids() {
    let log = Log::new("url,n\na,1\n");
    let config = log.0.path().join("config.toml");
    std::fs::write(&config, "id_horizon = '1s'").unwrap();
    for pause in [2100, 0, 0] {
        assert_eq!(log.load(&["--config", config.to_str().unwrap()]).status, 0);
        std::thread::sleep(ms(pause));
    }
    assert_eq!(log.total(), 1);
}

#[test]
fn another_file_under_the_name_is_noticed_and_read_only_if_it_is_said_to_be_rotated() {
    let rows = "a,1\n".repeat(10_000);
    let log = Log::new(&format!("url,n\n{rows}a,1\n{rows}"));
    log.load(&[]);
    for other in
        [format!("url,n\n{rows}b,1\n{rows}{rows}"), "url,n\n".into(), format!("url,n\n{rows}")]
    {
        std::fs::write(log.path(), other).unwrap();
        let refused = log.load(&[]);
        assert!(refused.status == 2 && refused.err.contains("--rotated"), "{refused:?}");
    }
    assert_eq!(log.total(), 20_001);
    for _ in 0..2 {
        assert_eq!((log.load(&["--rotated"]).status, log.total()), (0, 30_001));
    }
}

#[test]
fn a_load_that_a_full_buffer_stopped_in_mid_batch_goes_on_where_it_was() {
    let rows = String::from_iter((0..3000).map(|n| format!("{n},1\n")));
    let log = Log::new(&format!("url,n\n{rows}"));
    assert_eq!(load(log.0.path(), "").status, 0);
    let store = rusqlite::Connection::open(log.0.path().join("store.db")).unwrap();
    store.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let stopped = log.load(&["--max-memory", "128KiB", "--timeout", "300ms", "--json"]);
    let accepted = json(&stopped.out)["accepted"].as_u64().unwrap();
    assert!(stopped.status == 1 && (1..3000).contains(&accepted), "{stopped:?}");
    drop(store);

    let config = log.0.path().join("two.toml");
    std::fs::write(&config, "[[rules]]\nkey = ['url']\ncount = 'n'\n".repeat(2)).unwrap();
    let two = ["load", &log.path(), "--resume", "web", "--config", config.to_str().unwrap()];
    assert!(run(log.0.path(), &two).err.contains("was stopped with 1 rule(s)"));

    let rest = json(&log.load(&["--json"]).out);
    assert_eq!([&rest["duplicates"], &rest["accepted"]], [accepted, 3000 - accepted]);
    assert_eq!(log.total(), 3000);
}

#[test]
fn kills_at_any_moment_leave_the_totals_exact() {
    let item = |n| format!("{{\"url\":{},\"n\":1}}", n % 500);
    let rows = String::from_iter((0..60_000).map(|n| format!("{},1\n", n % 500)));
    let array = Vec::from_iter((0..60_000).map(item)).join(",\n");
    for file in [format!("url,n\n{rows}"), format!("[{array}]")] {
        let (log, mut rng) = (Log::new(&file), fastrand::Rng::with_seed(1));
        for round in 1..=8 {
            let mut load = command(log.0.path(), &["load", &log.path(), "--resume", "web"]);
            let _killed = Guard(load.args(RULE).spawn().unwrap());
            std::thread::sleep(ms(rng.u64(..round * 30)));
        }
        assert_eq!((log.load(&[]).status, log.total()), (0, 60_000));
    }
}

#[test]
fn a_position_of_format_version_2_is_understood() {
    let log = Log::new("url,n\na,1\nb,20\nc,300\n");
    let (from, to) =
        (Path::new("tests/fixtures/v2/position/journal"), log.0.path().join("journal"));
    std::fs::create_dir(&to).unwrap();
    for file in from.read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
    assert_eq!((log.load(&[]).status, log.total()), (0, 300));
}
