//! `coalescer history` on a data directory, and how much history the journal keeps.

use std::path::Path;

use coalescer::{Timestamp, Update};
use serde_json::{Value, json};

use crate::common::{command::*, faulty::*, *};

fn history(data: &Path, flags: &[&str]) -> Vec<Value> {
    let listed = run(data, &[&["history"], flags].concat());
    assert_eq!((listed.status, &*listed.err), (0, ""));
    listed.out.lines().map(json).collect()
}

fn lines(updates: &[Value]) -> String {
    updates.iter().map(|update| format!("{update}\n")).collect()
}

fn journal_bytes(data: &Path) -> u64 {
    let files = std::fs::read_dir(data.join("journal")).unwrap().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}

#[test]
fn each_update_is_listed_as_it_was_sent_with_its_caller_and_its_fate() {
    let data = tempfile::tempdir().unwrap();
    let (file, before) = (data.path().join("a.jsonl"), Timestamp::now());
    let sent = [
        json!({"table": "t", "key": 7, "set": {"title": "x"}, "unset": ["old"], "ttl_if_none": 600.0}),
        json!({"table": "t", "key": 7, "incr": {"n": 2}}),
        json!({"table": "t", "key": 7, "incr": {"n": 3}}),
        json!({"table": "u", "key": ["a", 1], "add": {"s": [1]}, "ops": [{"path": ["m", "a"], "max": 2}]}),
    ];
    std::fs::write(&file, lines(&sent)).unwrap();
    assert_eq!(run(data.path(), &["load", file.to_str().unwrap()]).status, 0);
    let later = [
        json!({"table": "t", "key": 7, "incr": {"title": 1}}),
        json!({"table": "t", "key": 7, "incr": {"n": 1}, "limit": {"n": {"at_most": 6}}}),
        json!({"table": "t", "key": 7, "incr": {"n": 1}, "limit": {"n": {"at_most": 6}}}),
    ];
    assert_eq!(load(data.path(), lines(&later)).status, 1);

    let all = history(data.path(), &[]);
    let column = |name: &str| Vec::from_iter(all.iter().map(|line| line[name].clone()));
    assert_eq!(column("update"), [&sent[..], &later].concat());
    assert_eq!(column("state")[3..], ["stored", "rejected", "stored", "denied"]);
    let time = |place: usize| all[place]["time"].as_str().unwrap();
    assert!(time(0).parse::<Timestamp>().unwrap().as_millisecond() >= before.as_millisecond());

    assert_eq!(history(data.path(), &["--caller", file.to_str().unwrap()]), all[..4]);
    assert_eq!(history(data.path(), &["--since", time(4)]), all[4..]);
    assert_eq!(history(data.path(), &["--since", "1h", "--until", time(3)]), all[..4]);
    assert_eq!(history(data.path(), &["--table", "u"]), all[3..4]);
    assert_eq!(history(data.path(), &["--key", r#"["a",1]"#]), all[3..4]);
    assert_eq!(
        ["7", r#""7""#, "8"].map(|key| history(data.path(), &["--key", key]).len()),
        [6, 6, 0]
    );
    let wrong = run(data.path(), &["history", "--since", "yesterday"]);
    assert!(wrong.status == 2 && wrong.err.contains("an age such as 10m"), "{wrong:?}");
    let swapped = run(data.path(), &["history", "--since", "1m", "--until", "10m"]);
    assert!(swapped.status != 0 && swapped.err.contains("later than until"), "{swapped:?}");
}

#[test]
fn undo_reverses_the_stored_increments_once_and_names_the_rest() {
    let data = tempfile::tempdir().unwrap();
    load(data.path(), r#"{"key":"k","set":{"title":"x","n":100}}"#);
    let file = data.path().join("bad.jsonl");
    let bad = [
        json!({"key": "k", "incr": {"n": 5, "money": {"$decimal": "0.10"}}}),
        json!({"key": "k", "incr": {"n": 1, "title": 1}}),
        json!({"key": "k", "map_incr": {"m": {"a": 2}}, "set": {"seen": true}}),
    ];
    std::fs::write(&file, lines(&bad)).unwrap();
    run(data.path(), &["load", file.to_str().unwrap()]);
    let undo = run(data.path(), &["history", "--undo", "--caller", file.to_str().unwrap()]);
    assert_eq!((undo.status, undo.out.lines().count(), undo.err.lines().count()), (1, 2, 1));
    assert!(undo.err.contains(r#""set":{"seen":true}"#), "{}", undo.err);
    let counts = [0, 1].map(|_| json(&load(data.path(), &undo.out).out)["accepted"].take());
    assert_eq!(counts, [2, 0]);
    let expected =
        json!({"title": "x", "n": 100, "money": {"$decimal": "0.00"}, "m": {"a": 0}, "seen": true});
    assert_eq!(json(&run(data.path(), &["get", "k"]).out)["fields"], expected);
}

#[test]
async fn it_reads_beside_a_running_coalescer_and_stores_nothing() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(incr("k", 1)).await.unwrap();
    let listed = history(rig.data.path(), &[]).remove(0);
    assert_eq!([&listed["caller"], &listed["state"]], ["embedded", "pending"]);
    assert_eq!(rig.sink.stored("k").await, None);
}

#[test]
async fn history_gives_way_to_the_cap_on_the_journal() {
    let rig = Rig::new();
    let coalescer = rig.builder(ms(1)).max_journal(1 << 20).open().await.unwrap();
    for number in 0..3000 {
        let update = Update::new(number).set("text", "x".repeat(1000));
        coalescer.with_max_wait(ms(0)).write(update).await.unwrap();
        if number % 50 == 0 {
            coalescer.flush().await.unwrap();
            assert!(journal_bytes(rig.data.path()) <= 1 << 20);
        }
    }
    let kept = history(rig.data.path(), &[]);
    let keys = Vec::from_iter(kept.iter().map(|line| line["update"]["key"].as_i64().unwrap()));
    assert!(
        keys.len() > 500 && keys.iter().copied().eq(3000 - keys.len() as i64..3000),
        "{keys:?}"
    );
}

#[test]
async fn history_goes_once_its_time_is_over_and_no_rejection_can_need_it() {
    let rig = Rig::new();
    let open = async || rig.builder(HOUR).with(|it| it.history = ms(0)).open().await.unwrap();
    rig.sink.inject(|_| down());
    open().await.write(incr("k", 1)).await.unwrap();
    let coalescer = open().await;
    assert_eq!(history(rig.data.path(), &[]).len(), 1);
    rig.sink.heal();
    coalescer.shutdown(HOUR).await.unwrap();
    assert_eq!(history(rig.data.path(), &[]).len(), 0);
    assert_eq!(std::fs::read_dir(rig.data.path().join("journal")).unwrap().count(), 3);
}
