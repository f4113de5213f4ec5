//! Dead letters.

use coalescer::{Ack, ErrorKind, Update};
use serde_json::json;

use crate::common::{faulty::*, *};

#[test]
async fn a_letter_outlives_restarts_until_it_is_retried_or_dropped() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(1)).await.with_ack(Ack::Stored);
    for key in ["dropped", "retried"] {
        coalescer.write(Update::new(key).set("n", "text")).await.unwrap();
        assert_eq!(coalescer.write(incr(key, 2)).await.unwrap_err().kind(), ErrorKind::Rejected);
    }
    drop(coalescer);

    let coalescer = rig.open(ms(1)).await;
    let mut letter = json(&coalescer.dead_letters(0, 1)[0].to_json());
    letter["time"].take().as_str().unwrap().parse::<coalescer::Timestamp>().unwrap();
    let expected = json!({"id": 1, "time": null, "table": "records", "key": "dropped", "field": "n",
        "patch": {"ops": [{"path": ["n"], "incr": 2}]}, "reason": "field \"n\": expected a number, found text"});
    assert_eq!(letter, expected);
    coalescer.write(Update::new("retried").set("n", 40)).await.unwrap();
    coalescer.retry_dead_letters(&[2]).await.unwrap();
    assert_eq!(
        coalescer.drop_dead_letters(&[2, 1]).await.unwrap_err().to_string(),
        "there is no dead letter 2"
    );
    drop(coalescer);

    let coalescer = rig.open(ms(1)).await;
    assert_eq!(coalescer.dead_letters(0, 10), []);
    assert_eq!(fields(&coalescer, "retried").await, json!({"n": 42}));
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
