//! What every store must show.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use coalescer::{Ack, Builder, Coalescer, Config, ErrorKind, Name, Read, RecordId, Update, Value};
use tempfile::TempDir;

use crate::common::{command, faulty::Faulty, *};

pub fn config(url: &str, toml: &str) -> (Config, TempDir) {
    let (mut config, data) = (Config::from_toml(toml).unwrap(), tempfile::tempdir().unwrap());
    (config.data, config.sink, config.window) = (data.path().into(), Some(url.into()), ms(5));
    (config, data)
}

/// An instance whose writes wait for the store.
pub async fn open(url: &str, toml: &str) -> (Coalescer, TempDir) {
    let (config, data) = config(url, toml);
    (Builder::from(config).open().await.unwrap().with_ack(Ack::Stored), data)
}

/// With a wrapper that notes each batch.
pub async fn open_watched(url: &str, toml: &str) -> (Coalescer, Arc<Faulty>, TempDir) {
    let (config, data) = config(url, toml);
    let sink = Faulty::new(coalescer::sink::connect(&config).unwrap());
    let coalescer = Builder::from(config).shared_sink(sink.clone()).open().await.unwrap();
    (coalescer.with_ack(Ack::Stored), sink, data)
}

/// Unlike any that an earlier run has left in a store.
pub fn fresh(name: &str) -> String {
    format!("{name}{:x}", fastrand::u64(..))
}

pub async fn conforms(url: &str) {
    conforms_but_for_expiry(url).await;
    judges_expiry(url).await;
}

pub async fn conforms_but_for_expiry(url: &str) {
    coalescer::conformance::check(&*coalescer::sink::connect(&config(url, "").0).unwrap()).await;
    rejects_only_the_guilty(url).await;
}

pub async fn judges_expiry(url: &str) {
    let (config, _data) = config(url, "");
    expiry::is_judged_at_acceptance(
        config,
        ms(if url.starts_with("aerospike") { 2000 } else { 0 }),
    )
    .await;
}

/// Loads the access log with the real command, under keys of its own, and reads every record back.
pub async fn gives_the_access_logs_records(url: &str) {
    let directory =
        std::env::var("COALESCER_TEST_DATA").expect("COALESCER_TEST_DATA holds the access log");
    let (prefix, data) = (fresh(""), tempfile::tempdir().unwrap());
    let read = |name| {
        std::fs::read_to_string(format!("{directory}/{name}"))
            .unwrap()
            .replace("\"key\":\"", &format!("\"key\":\"{prefix}"))
    };
    let load = ["load", "-", "--json", "--window", "1s", "--sink", url];
    let output =
        command::finish(&mut command::command(data.path(), &load), read("access-log.jsonl"));
    assert!(output.status == 0 && json(&output.out)["accepted"] == 20_000, "{output:?}");
    let (coalescer, _data) = open(url, "").await;
    for expected in read("access-log.expected.jsonl").lines().map(json) {
        assert_eq!(
            fields(&coalescer, expected["key"].as_str().unwrap()).await,
            expected["fields"],
            "{}",
            expected["key"]
        );
    }
}

/// Writers that go on until they are stopped, over counters and over records with several keys.
pub struct Traffic {
    coalescer: Coalescer,
    prefix: String,
    is_over: Arc<AtomicBool>,
    rounds: tokio::task::JoinHandle<i64>,
}

impl Traffic {
    pub const RECORDS: usize = 60;

    pub fn start(coalescer: &Coalescer) -> Self {
        let (coalescer, prefix, is_over) =
            (coalescer.with_ack(Ack::Durable), fresh("t"), Arc::<AtomicBool>::default());
        let (writer, keys, stop) = (coalescer.clone(), prefix.clone(), is_over.clone());
        let rounds = tokio::spawn(async move {
            let mut rounds = 0;
            while !stop.load(Ordering::Relaxed) {
                let update = |n: usize| match incr(format!("{keys}:{n}"), 1) {
                    update if n.is_multiple_of(2) => update,
                    update => update
                        .incr(("map", "n"), 1)
                        .append_capped("last", [rounds], 1)
                        .incr("sum", coalescer::Decimal::ONE),
                };
                writer.write_atomic((0..Self::RECORDS).map(update)).await.unwrap();
                rounds += 1;
                tokio::time::sleep(ms(2)).await;
            }
            rounds
        });
        Self { coalescer, prefix, is_over, rounds }
    }

    pub fn key(&self, n: usize) -> String {
        format!("{}:{n}", self.prefix)
    }

    pub async fn await_progress(&self) {
        let before = self.coalescer.stats().store_writes;
        until("writes land", async || {
            self.coalescer.stats().store_writes > before + 2 * Self::RECORDS as u64
        })
        .await;
    }

    pub async fn await_error(&self, word: &str) {
        until(word, async || {
            self.coalescer.stats().store_error.is_some_and(|error| error.contains(word))
        })
        .await;
    }

    pub async fn check_totals(mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        let rounds = (&mut self.rounds).await.unwrap();
        tokio::time::timeout(ms(120_000), self.coalescer.flush()).await.unwrap().unwrap();
        assert_eq!(self.coalescer.dead_letters(0, 1), []);
        for n in 0..Self::RECORDS {
            let whole = serde_json::json!({"n": rounds, "map": {"n": rounds}, "last": [rounds - 1], "sum": {"$decimal": rounds.to_string()}});
            let expected =
                if n.is_multiple_of(2) { serde_json::json!({"n": rounds}) } else { whole };
            assert_eq!(fields(&self.coalescer, self.key(n)).await, expected);
        }
    }
}

/// JSON text as an application's log of events might be.
pub fn events(bytes: usize) -> String {
    let (mut rng, mut text) = (fastrand::Rng::with_seed(1), String::from("["));
    while text.len() < bytes {
        let (user, price, page) = (rng.u32(..100_000), rng.u32(..10_000), rng.u32(..500));
        let (kind, country) = (
            ["view", "click", "cart", "purchase"][rng.usize(..4)],
            ["NZ", "DE", "US", "BR", "IN"][rng.usize(..5)],
        );
        let time =
            coalescer::Timestamp::from_second(1_700_000_000 + text.len() as i64 / 100).unwrap();
        text += &format!(
            r#"{{"event":"{kind}","user":"u{user}","time":"{time}","page":"/products/{page}","country":"{country}","price_cents":{price},"mobile":{}}},"#,
            rng.bool()
        );
    }
    text + "{}]"
}

/// A split set and a compressed value, written and read back whole.
pub async fn holds_large_records(url: &str, members: u32) {
    // A store remembers each field's split for good, so the table's name is the same in every run.
    let toml = |parts| {
        format!("[tables.large]\nsplit = {{ fans = {parts}, views = 4 }}\ncompress_above = '4KiB'")
    };
    let (coalescer, _data) = open(url, &toml(64)).await;
    let (id, text) = (RecordId::new("large", fresh("k")), events(5_000_000));
    let member = |n| Name::from(format!("user-{n}"));
    let adds = (0..members).step_by(10_000).map(|first| {
        Update::new(&id).add("fans", (first..members.min(first + 10_000)).map(member))
    });
    let others = [
        Update::new(&id).set("log", &text).incr(("views", "NZ"), 2).incr(("views", "DE"), 1),
        Update::new(&id).remove("fans", [member(7)]),
    ];
    for update in adds.chain(others) {
        coalescer.with_ack(Ack::Durable).write(update).await.unwrap();
    }
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.dead_letters(0, 1).first().map(|letter| &letter.reason), None);
    let record = coalescer.get(&id).await.unwrap().unwrap();
    let expected = BTreeSet::from_iter((0..members).filter(|&n| n != 7).map(member));
    assert!(
        record.get("fans") == Some(&Value::Set(expected))
            && record.get("log") == Some(&Value::Text(text))
    );
    let views = coalescer.get_with(&id, &Read::default().fields(["views"])).await.unwrap().unwrap();
    assert_eq!(
        json(&views.to_json(&id))["fields"],
        serde_json::json!({"views": {"NZ": 2, "DE": 1}})
    );
    coalescer.write(Update::new(&id).delete()).await.unwrap();
    assert_eq!(coalescer.get(&id).await.unwrap(), None);
    drop(coalescer);

    let (config, _data) = config(url, &toml(32));
    let error = Builder::from(config).open().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("64 records, not 32"),
        "{error}"
    );
}

/// The real `bench` command, which checks its totals by itself.
pub fn benches(url: &str) {
    let data = tempfile::tempdir().unwrap();
    for load in [
        &["--duration", "200ms", "--writers", "4", "--records", "50", "--skew", "1"][..],
        &["--drain", "--records", "2500"],
    ] {
        let output =
            command::run(data.path(), &[&["bench", "--json", "--sink", url], load].concat());
        assert_eq!(output.status, 0, "{output:?}");
        let report = json(&output.out);
        assert!(
            ["direct", "coalescer"].iter().all(|side| report[side]["applied"].as_u64() > Some(0)
                && report[side]["stored"] == report[side]["applied"]),
            "{report}"
        );
    }
    assert_eq!(std::fs::read_dir(data.path()).unwrap().count(), 0);
}

/// Twenty good updates share a window with one that the store rejects.
async fn rejects_only_the_guilty(url: &str) {
    let ((coalescer, _data), key) = (open(url, "").await, fresh("guilty"));
    coalescer.write(Update::new(&*key).set("title", "text")).await.unwrap();
    let mut updates = vec![incr(&*key, 1); 20];
    updates.insert(7, incr(&*key, 100).incr("title", 1));
    let results = coalescer.write_batch(updates).await;
    let refused = (0..results.len()).filter(|&place| results[place].is_err());
    assert_eq!((Vec::from_iter(refused), coalescer.stats().dead_letters), (vec![7], 1));
    assert_eq!(fields(&coalescer, &*key).await, serde_json::json!({"title": "text", "n": 20}));
}
