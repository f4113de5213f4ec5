//! Rejections and dead letters.

use coalescer::{
    Ack, ErrorKind, RecordId, Update,
    config::OnReject,
    sink::{Outcome, Rejection},
};
use serde_json::json;

use crate::common::{faulty::*, *};

#[test]
async fn the_table_decides_how_much_a_rejection_takes() {
    let rig = Rig::new();
    let builder =
        || rig.builder(ms(1)).table("whole", |table| table.on_reject = Some(OnReject::Record));
    let coalescer = builder().open().await.unwrap().with_ack(Ack::Stored);
    for (table, good_lands) in [("parts", true), ("whole", false)] {
        let record = RecordId::new(table, "k");
        coalescer.write(Update::new(&record).set("n", "text")).await.unwrap();
        let results =
            coalescer.write_batch([incr(&record, 2), Update::new(&record).incr("good", 1)]).await;
        assert_eq!(results[0].as_ref().unwrap_err().kind(), ErrorKind::Rejected);
        assert_eq!(results[1].is_ok(), good_lands);
        assert_eq!(fields(&coalescer, &record).await.get("good").is_some(), good_lands);
    }
    drop(coalescer);

    let coalescer = builder().open().await.unwrap();
    let mut letter = json(&coalescer.dead_letters(0, 1)[0].to_json());
    letter["time"].take().as_str().unwrap().parse::<coalescer::Timestamp>().unwrap();
    let expected = json!({"id": 1, "time": null, "table": "parts", "key": "k", "field": "n",
        "patch": {"ops": [{"path": ["n"], "incr": 2}]}, "reason": "field \"n\": expected a number, found text"});
    assert_eq!(letter, expected);
    let whole = RecordId::new("whole", "k");
    coalescer.write(Update::new(&whole).set("n", 40)).await.unwrap();
    coalescer.retry_dead_letters(&[2]).await.unwrap();
    assert_eq!(
        coalescer.drop_dead_letters(&[2, 1]).await.unwrap_err().to_string(),
        "there is no dead letter 2"
    );
    drop(coalescer);

    let coalescer = builder().open().await.unwrap();
    assert_eq!(coalescer.dead_letters(0, 10), []);
    assert_eq!(fields(&coalescer, &whole).await, json!({"n": 42, "good": 1}));
}

#[test]
async fn a_rejection_that_names_no_field_is_narrowed_down_removals_first() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    rig.sink.inject(|flush| {
        flush
            .patch()
            .to_string()
            .contains("f13")
            .then(|| Fault::Answer(Outcome::Rejected(Rejection::new("too big"))))
    });
    let update =
        (0..40).fold(Update::new("k").unset("old"), |update, n| update.incr(format!("f{n}"), 1));
    coalescer.write(update).await.unwrap();
    coalescer.flush().await.unwrap();
    let sent = rig.sink.batches().concat();
    assert_eq!(sent[1].cancels(), Some(sent[0].id()));
    assert_eq!(sent[2].patch().to_string(), r#"{"ops":[{"path":["old"],"unset":true}]}"#);
    assert!(sent.len() < 25 && sent.is_sorted_by_key(|flush| flush.id()));
    assert_eq!(
        rig.sink.inner.write(&sent[..1]).await,
        [Outcome::Applied],
        "a late copy is fenced off"
    );
    let stored = fields(&coalescer, "k").await;
    assert_eq!(
        (stored.as_object().unwrap().len(), &stored["f12"], &stored["f13"]),
        (39, &json!(1), &json!(null))
    );
    let letters = coalescer.dead_letters(0, 10);
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| letter.field.as_deref())), [Some("f13")]);
}

#[test]
async fn at_their_cap_only_records_that_hold_a_letter_refuse_writes() {
    let rig = Rig::new();
    let coalescer =
        rig.builder(ms(1)).with(|config| config.max_dead_letters = 1).open().await.unwrap();
    let stored = coalescer.with_ack(Ack::Stored);
    stored.write(Update::new("k").set("n", "text")).await.unwrap();
    stored.write(incr("k", 1)).await.unwrap_err();
    assert_eq!(coalescer.write(incr("k", 1)).await.unwrap_err().kind(), ErrorKind::Unavailable);
    coalescer.write(incr("other", 1)).await.unwrap();
    coalescer.drop_dead_letters(&[1]).await.unwrap();
    coalescer.write(Update::new("k").unset("n")).await.unwrap();
}
