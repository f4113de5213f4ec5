//! Updates with limits, under both kinds of answers.

use coalescer::{
    Ack, Bound, Coalescer, Decimal, ErrorKind, RecordId, Side, Update, Value, config::Answers,
};
use serde_json::json;

use crate::common::{command, faulty::Rig, *};

const BOTH: [Answers; 2] = [Answers::Store, Answers::Local];

async fn open(rig: &Rig, answers: Answers) -> Coalescer {
    rig.builder(ms(20)).with(|config| config.answers = answers).open().await.unwrap()
}

fn charge(record: impl Into<RecordId>) -> Update {
    let update = Update::new(record).incr("spend", Decimal::new(30, 2)).incr("tokens", 900);
    update.at_most("spend", Bound::field("budget"))
}

#[test]
async fn an_update_applies_whole_or_not_at_all_and_the_answer_names_the_limit() {
    for answers in BOTH {
        let rig = Rig::new();
        let coalescer = open(&rig, answers).await;
        let full = || charge("k").append("log", ["x"]).at_most("tokens", 4000).returning();
        let budget = |amount: f64| Update::new("k").set("budget", amount);
        let unlimited = Update::new("k").unset("budget");
        let updates = [budget(0.6), full(), full(), full(), unlimited, full(), full(), full()];
        let receipts = coalescer.write_batch(updates).await.into_iter().map(Result::unwrap);
        let receipts = Vec::from_iter(receipts.filter(|it| it.granted().is_some()));
        let [spend, tokens] = ["spend", "tokens"].map(|field| Some((field, Side::AtMost)));
        let failed = Vec::from_iter(receipts.iter().map(|it| it.failed_limit()));
        assert_eq!(failed, [None, None, spend, None, None, tokens], "{answers:?}");
        let shown = receipts.iter().map(|it| it.value("tokens").and_then(Value::as_i64).unwrap());
        assert_eq!(Vec::from_iter(shown), [900, 1800, 1800, 2700, 3600, 3600]);
        coalescer.flush().await.unwrap();
        let expected =
            json!({"spend": {"$decimal": "1.20"}, "tokens": 3600, "log": ["x", "x", "x", "x"]});
        assert_eq!(fields(&coalescer, "k").await, expected);
        assert_eq!((coalescer.stats().takes_granted, coalescer.stats().takes_denied), (4, 2));
    }
}

#[test]
async fn a_rate_window_admits_its_limit_and_then_opens_again() {
    for answers in BOTH {
        let rig = Rig::new();
        let coalescer = open(&rig, answers).await;
        for _ in 0..2 {
            let hit = |_| incr("window", 1).ttl_if_none(ms(1500)).at_most("n", 3);
            let results = coalescer.write_batch((0..10).map(hit)).await;
            assert_eq!(results.iter().flatten().filter(|it| it.granted() == Some(true)).count(), 3);
            until("the window ends", async || count(&coalescer, "window").await.is_none()).await;
        }
    }
}

#[test]
async fn a_resend_gets_the_same_answer_after_a_restart() {
    for answers in BOTH {
        let rig = Rig::new();
        for round in 0..3 {
            let coalescer = open(&rig, answers).await;
            let order = |id: &str| incr("k", 1).at_most("n", 1).returning().id(id);
            let receipts = coalescer.write_batch(["a", "b"].map(order)).await;
            let [a, b] = [0, 1].map(|place| receipts[place].clone().unwrap());
            assert_eq!(
                (a.granted(), a.value("n"), a.duplicate),
                (Some(true), Some(&1.into()), round > 0)
            );
            assert_eq!((b.granted(), b.failed_limit()), (Some(false), Some(("n", Side::AtMost))));
            coalescer.write(Update::new("k").delete()).await.unwrap();
        }
    }
}

#[test]
async fn a_take_can_have_company_and_a_sum_past_every_integer_is_a_no() {
    for answers in BOTH {
        let rig = Rig::new();
        let coalescer = open(&rig, answers).await;
        let buy = || Update::new("k").take("n", 2).incr("sold", 2);
        let huge = incr("k", i64::MAX).at_most("n", 100);
        let results = coalescer.write_batch([incr("k", 3), buy(), buy(), huge]).await;
        let granted = Vec::from_iter(results.into_iter().map(|it| it.unwrap().granted()));
        assert_eq!(granted, [None, Some(true), Some(false), Some(false)]);
        assert_eq!(fields(&coalescer, "k").await, json!({"n": 1, "sold": 2}));
    }
}

#[test]
async fn a_bound_that_is_no_number_fails_only_the_updates_that_read_it() {
    for (answers, kind) in BOTH.into_iter().zip([ErrorKind::Rejected, ErrorKind::Invalid]) {
        let rig = Rig::new();
        let coalescer = open(&rig, answers).await.with_ack(Ack::Stored);
        coalescer.write(Update::new("k").set("budget", "lots")).await.unwrap();
        let others = [Update::new("k").incr("tokens", 1), incr("k", 1).at_most("n", 5)];
        let results = coalescer.write_batch([charge("k")].into_iter().chain(others)).await;
        let error = results[0].clone().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains("budget"), "{error}");
        assert_eq!([1, 2].map(|it| results[it].clone().unwrap().granted()), [None, Some(true)]);
        let letters =
            Vec::from_iter(coalescer.dead_letters(0, 9).iter().map(|it| json(&it.to_json())));
        let limits = Vec::from_iter(letters.iter().map(|it| &it["patch"]["ops"][0]["limit"]));
        let limit = json!({"spend": {"at_most": {"field": "budget"}}});
        assert_eq!(limits, Vec::from_iter((answers == Answers::Store).then_some(&limit)));
        // Its caller was told that it failed, so a retry must not charge it.
        coalescer.retry_dead_letters(&Vec::from_iter(1..=letters.len() as u64)).await.unwrap();
        assert_eq!(fields(&coalescer, "k").await, json!({"budget": "lots", "n": 1, "tokens": 1}));
    }
}

#[test]
async fn a_mapped_table_gives_its_defaults_and_refuses_a_mistyped_bound() {
    for answers in BOTH {
        let data = tempfile::tempdir().unwrap();
        let path = data.path().join("app.db");
        let create = "CREATE TABLE keys (id TEXT PRIMARY KEY, spend DECIMAL NOT NULL DEFAULT 0,
            tokens INT, budget DECIMAL DEFAULT 0.5); INSERT INTO keys VALUES ('free', 0, 0, NULL)";
        rusqlite::Connection::open(&path).unwrap().execute_batch(create).unwrap();
        let builder =
            Coalescer::builder(data.path()).sink_url(format!("sqlite://{}", path.display()));
        let builder = builder.table("keys", |it| {
            (it.key, it.answers) = (vec!["id".into()], Some(answers));
            it.on_missing = coalescer::config::OnMissing::Create;
        });
        let (coalescer, key) = (builder.open().await.unwrap(), |key| RecordId::new("keys", key));
        let results =
            coalescer.write_batch(["new", "new", "free", "free"].map(key).map(charge)).await;
        let granted = Vec::from_iter(results.into_iter().map(|it| it.unwrap().granted().unwrap()));
        assert_eq!(granted, [true, false, true, true]);
        let typo = charge(key("free")).at_most("tokens", Bound::field("bugdet"));
        let error = coalescer.write(typo).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains("bugdet"),
            "{error}"
        );
    }
}

#[test]
async fn an_infinite_bound_does_not_limit_and_a_no_on_a_skipped_row_is_no_fault() {
    for answers in BOTH {
        let data = tempfile::tempdir().unwrap();
        let path = data.path().join("app.db");
        let create = "CREATE TABLE keys (id TEXT PRIMARY KEY, n INT, budget REAL DEFAULT 0);
            INSERT INTO keys VALUES ('free', 0, 9e999)";
        rusqlite::Connection::open(&path).unwrap().execute_batch(create).unwrap();
        let builder =
            Coalescer::builder(data.path()).sink_url(format!("sqlite://{}", path.display()));
        let builder = builder.table("keys", |it| {
            (it.key, it.answers) = (vec!["id".into()], Some(answers));
            it.on_missing = coalescer::config::OnMissing::Skip;
        });
        let coalescer = builder.open().await.unwrap();
        let [free, gone] = ["free", "gone"].map(|key| incr(RecordId::new("keys", key), 1));
        let both = [free.at_most("n", Bound::field("budget")), gone.clone(), gone.at_most("n", 0)];
        let results = coalescer.write_batch(both).await;
        let granted = Vec::from_iter(results.into_iter().map(|it| it.unwrap().granted()));
        assert_eq!(granted, [Some(true), None, Some(false)], "{answers:?}");
        coalescer.flush().await.unwrap();
        assert_eq!(coalescer.stats().dead_letters, 0);
    }
}

#[test]
fn load_counts_each_yes_and_names_each_mistake() {
    let line = r#"{"table":"keys","key":"k1","incr":{"spend":{"$decimal":"0.30"},"tokens":900},"limit":{"spend":{"at_most":{"field":"budget"}}}}"#;
    let input = format!(
        "{{\"table\":\"keys\",\"key\":\"k1\",\"set\":{{\"budget\":900}}}}\n{}",
        format!("{line}\n").repeat(10_000)
    );
    for answers in ["store", "local"] {
        let data = tempfile::tempdir().unwrap();
        let load =
            &mut command::command(data.path(), &["load", "-", "--json", "--answers", answers]);
        let output = command::finish(load, &input);
        assert_eq!((output.status, &json(&output.out)["granted"]), (0, &json!(3000)), "{output:?}");
        let record = command::run(data.path(), &["get", "k1", "--table", "keys"]);
        assert_eq!(json(&record.out)["fields"]["tokens"], 2_700_000);
    }
    for (limit, cause) in [
        (r#"{"n":{"atmost":1}}"#, "expected at_most, at_least or both"),
        (r#"{"n":{"at_most":1,"at_most":2}}"#, "each once"),
        (r#"{"n":{}}"#, "expected at_most"),
        (r#"{"n":5}"#, "expected an object"),
        (r#"{"n":{"at_most":"5"}}"#, "expected a number, found text"),
        (r#"{"n":{"at_most":null}}"#, "expected a number, found null"),
        (r#"{"n":{"at_most":{"column":"b"}}}"#, r#"{"field": NAME}"#),
        (r#"{"n":{"at_most":{"field":"n"}}}"#, "cannot bound itself"),
    ] {
        let error =
            Update::from_json(&format!(r#"{{"key":1,"limit":{limit}}}"#)).unwrap_err().to_string();
        assert!(error.starts_with(r#"limit: field "n": "#) && error.contains(cause), "{error}");
    }
}
