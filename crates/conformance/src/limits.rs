//! Updates of every kind with limits, against the naive interpreter.

use coalescer_model::{Outcome, Record};

use crate::{
    generate,
    writer::{Writer, comparable_fields},
};

pub async fn match_the_naive_interpreter(mut writer: Writer<'_>) {
    let rng = &mut fastrand::Rng::with_seed(2);
    let mut records = Vec::from_iter((0..20).map(|n| (writer.record(n), Record::default())));
    for _ in 0..15 {
        let (mut flushes, mut failures) = (Vec::new(), Vec::new());
        for (id, expected) in &mut records {
            let (mut updates, mut failed) = (Vec::new(), Vec::new());
            for place in 0..rng.usize(1..6) {
                let mut script = generate::script(rng, false);
                // A delete never follows a question in one patch, and one with limits ends it.
                script.delete &= place == 0;
                let is_limited = place == 0 || rng.bool();
                if is_limited {
                    script = generate::limit(script, rng);
                    failed
                        .push(script.failed_limit(expected, 0).map(|(it, side)| (it.into(), side)));
                }
                *expected = script.run(expected, 0).unwrap();
                updates.push(script.to_update(id));
                if script.delete {
                    break;
                }
            }
            flushes.push(writer.seal_all(updates));
            failures.push(failed);
        }
        let outcomes = writer.send_all(&flushes).await;
        assert_eq!(writer.send_all(&flushes).await, outcomes, "a resend gets the same answers");
        for (place, (flush, outcome)) in flushes.iter().zip(outcomes).enumerate() {
            let Outcome::Answered(answer) = outcome else {
                panic!("{outcome:?}: {}", flush.patch())
            };
            let told =
                Vec::from_iter(flush.patch().replies(&answer).into_values().map(|it| it.failed));
            assert_eq!(told, failures[place], "{}", flush.patch());
            let (id, expected) = &records[place];
            let found = writer.snapshot(id).await.record;
            assert_eq!(comparable_fields(&found), comparable_fields(expected), "{}", flush.patch());
        }
    }
}
