//! What is particular to answers from a local copy.

use coalescer::{
    Ack, Bound, Builder, Coalescer, ErrorKind, Receipt, Side, Update, config::Answers,
};

use crate::common::{
    faulty::{Rig, down},
    *,
};

fn local(rig: &Rig) -> Builder {
    rig.builder(ms(20)).with(|config| {
        (config.answers, config.reads.refresh, config.store_timeout) =
            (Answers::Local, ms(100), ms(2000))
    })
}

fn spend(key: impl Into<coalescer::RecordId>) -> Update {
    incr(key, 1).at_most("n", Bound::field("budget"))
}

async fn is_granted(coalescer: &Coalescer, update: Update) -> bool {
    coalescer.write(update).await.unwrap().granted().unwrap()
}

/// Another program on the same store.
async fn outsider(rig: &Rig) -> (Coalescer, tempfile::TempDir) {
    let data = tempfile::tempdir().unwrap();
    let builder = Coalescer::builder(data.path()).shared_sink(rig.sink.inner.clone());
    (builder.window(ms(1)).open().await.unwrap().with_ack(Ack::Stored), data)
}

#[test]
async fn granted_updates_merge_as_plain_ones_do() {
    let rig = Rig::new();
    let coalescer = local(&rig).window(HOUR).open().await.unwrap();
    let results =
        coalescer.write_batch((0..20_000).map(|_| incr("k", 1).at_most("n", 15_000))).await;
    assert_eq!(results.iter().flatten().filter(|it| it.granted() == Some(true)).count(), 15_000);
    assert!(coalescer.stats().memory_bytes < 1000 && rig.sink.batches().is_empty());
    coalescer.flush().await.unwrap();
    assert_eq!((rig.sink.stored("k").await, coalescer.stats().store_writes), (Some(15_000), 1));
}

#[test]
async fn while_the_store_is_down_loaded_records_are_answered_and_others_fail() {
    let rig = Rig::new();
    let coalescer = local(&rig).open().await.unwrap();
    coalescer.write(Update::new("k").set("budget", 5)).await.unwrap();
    assert!(is_granted(&coalescer, spend("k")).await);
    rig.sink.inject(|_| down());
    let hanging = rig.sink.before_reads.write().await;
    let error = coalescer.write(spend("cold")).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("no local copy"),
        "{error}"
    );
    assert!(std::error::Error::source(&error).is_some());
    for expected in [true, true, true, true, false] {
        assert_eq!(is_granted(&coalescer, spend("k")).await, expected);
    }
    drop(hanging);
    rig.sink.heal();
    until("it is read", async || coalescer.write(spend("cold")).await.is_ok()).await;
    coalescer.flush().await.unwrap();
    assert_eq!((rig.sink.stored("k").await, rig.sink.stored("cold").await), (Some(5), Some(1)));
}

#[test]
async fn a_raised_budget_shows_within_refresh_and_only_a_changed_spend_is_reported() {
    let rig = Rig::new();
    let (coalescer, (other, _data)) = (local(&rig).open().await.unwrap(), outsider(&rig).await);
    other.write(Update::new("k").set("budget", 0)).await.unwrap();
    assert!(!is_granted(&coalescer, spend("k")).await);
    for (change, is_room, reports) in
        [(Update::new("k").set("budget", 9), true, 0), (incr("k", 50), false, 1)]
    {
        other.write(change).await.unwrap();
        outlast(ms(100)).await;
        assert_eq!(is_granted(&coalescer, spend("k")).await, is_room);
        assert_eq!(coalescer.stats().outside_changes, reports);
    }
}

#[test]
async fn copies_stay_under_their_cap_and_answers_stay_exact() {
    let rig = Rig::new();
    let coalescer = local(&rig).with(|config| config.max_copies = 64 << 10).open().await.unwrap();
    for expected in [true, true, false] {
        let results = coalescer.write_batch((0..600).map(|key| incr(key, 1).at_most("n", 2))).await;
        assert!(results.into_iter().all(|it| it.unwrap().granted() == Some(expected)));
        assert!((32 << 10..=64 << 10).contains(&coalescer.stats().copy_bytes));
    }
    let error = coalescer.write_atomic((0..600).map(spend)).await.unwrap_err();
    assert!(error.to_string().contains("max_copies"), "{error}");
}

#[test]
async fn an_atomic_batch_judges_up_to_2048_records() {
    let rig = Rig::new();
    let coalescer = local(&rig).with(|config| config.reads.refresh = HOUR).open().await.unwrap();
    assert_eq!(coalescer.write_atomic((0..2048).map(spend)).await.unwrap().len(), 2048);
    let error = coalescer.write_atomic((0..2049).map(spend)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("2,048"), "{error}");
}

#[test]
async fn a_read_that_is_slower_than_refresh_still_answers_those_who_waited() {
    let rig = Rig::new();
    let coalescer = local(&rig).with(|config| config.reads.refresh = ms(20)).open().await.unwrap();
    let slow = rig.sink.after_reads.write().await;
    let end = async {
        until("the read begins", async || coalescer.stats().store_reads == 1).await;
        outlast(ms(100)).await;
        drop(slow);
        // Every later read hangs.
        rig.sink.before_reads.write().await
    };
    let (is_granted, _hanging) = tokio::join!(is_granted(&coalescer, spend("k")), end);
    assert!(is_granted);
    assert!(coalescer.stats().store_reads <= 2, "the slow read, and the refresh that hangs");
}

#[test]
async fn a_denied_atomic_batch_returns_no_values_and_stays_denied_when_it_comes_again() {
    let rig = Rig::new();
    let coalescer = local(&rig).open().await.unwrap();
    let batch = || [incr("team", 1).returning(), spend("team").returning().id("once")];
    for budget in [1, 100] {
        coalescer.write(Update::new("team").set("budget", budget)).await.unwrap();
        let receipts = coalescer.write_atomic(batch()).await.unwrap();
        assert!(receipts.iter().all(|it| it.granted() == Some(false) && it.values().count() == 0));
        assert_eq!(count(&coalescer, "team").await, None);
    }
}

#[test]
async fn a_key_and_its_team_are_charged_together_or_not_at_all() {
    let rig = Rig::new();
    let both = |id: &str| [spend("key"), incr("calls", 1), spend("team")].map(|it| it.id(id));
    let granted = |receipts: &[Receipt]| Vec::from_iter(receipts.iter().map(Receipt::granted));
    for budget in [1, 100] {
        let coalescer = local(&rig).open().await.unwrap();
        coalescer.write(Update::new("team").set("budget", budget)).await.unwrap();
        let first = coalescer.write_atomic(both("first")).await.unwrap();
        assert_eq!(granted(&first), [Some(true), None, Some(true)]);
        let second = coalescer.write_atomic(both("second")).await.unwrap();
        assert_eq!(granted(&second), [Some(false); 3]);
        let failed = Vec::from_iter(second.iter().map(Receipt::failed_limit));
        assert_eq!(failed, [None, None, Some(("n", Side::AtMost))]);
        for key in ["key", "calls", "team"] {
            assert_eq!(count(&coalescer, key).await, Some(1));
        }
    }
    let by_the_store = rig.open(HOUR).await.write_atomic(both("third")).await.unwrap();
    assert_eq!(granted(&by_the_store), [Some(true), None, Some(true)]);
}

#[test]
async fn what_is_still_pending_of_one_rate_window_does_not_count_in_the_next() {
    let rig = Rig::new();
    let coalescer = local(&rig).with(|config| config.reads.refresh = HOUR).open().await.unwrap();
    let hit = || incr("k", 1).ttl_if_none(ms(1500)).at_most("n", 3);
    coalescer.with_ack(Ack::Stored).write(hit()).await.unwrap();
    rig.sink.inject(|_| down());
    outlast(ms(900)).await;
    assert!(is_granted(&coalescer, hit()).await && is_granted(&coalescer, hit()).await);
    until("the next window opens", async || is_granted(&coalescer, hit()).await).await;
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(1));
}
