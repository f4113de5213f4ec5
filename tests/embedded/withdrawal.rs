//! A no is final: a limit that is not answered in time is withdrawn, where that is certain.

use coalescer::{
    Coalescer, ErrorKind, Update,
    sink::{Outcome, Rejection},
};
use futures::future::join_all;

use crate::common::{faulty::*, *};

fn charge(by: i64) -> Update {
    incr("spend", by).at_most("n", 100)
}

fn busy() -> Option<Fault> {
    Some(Fault::Answer(Outcome::Busy))
}

async fn refused(coalescer: &Coalescer, update: Update) {
    let error = coalescer.with_max_wait(ms(1)).write(update).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("withdrawn"),
        "{error}"
    );
}

#[test]
async fn a_charge_that_meets_a_locked_row_is_refused_and_never_lands() {
    for (fault, restarts) in [(busy as fn() -> _, false), (down, false), (busy, true)] {
        let rig = Rig::new();
        let mut coalescer = rig.open(ms(5)).await;
        rig.sink.inject(move |_| fault());
        coalescer.write(incr("spend", 1)).await.unwrap();
        // The first is in the flush, and the others are behind it.
        refused(&coalescer, charge(10).id("again")).await;
        coalescer.write(incr("spend", 2)).await.unwrap();
        join_all((0..50).map(|_| refused(&coalescer, charge(1)))).await;
        assert_eq!(count(&coalescer, "spend").await, Some(3));
        if restarts {
            drop(coalescer);
            coalescer = rig.open(ms(5)).await;
        }
        let again = coalescer.try_write(charge(20).id("again")).unwrap();
        rig.sink.heal();
        let again = again.await.unwrap();
        assert_eq!((again.duplicate, again.granted()), (false, Some(true)));
        coalescer.flush().await.unwrap();
        assert_eq!(rig.sink.stored("spend").await, Some(23));
    }
}

#[test]
async fn a_charge_that_may_have_landed_waits_for_its_answer() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(5)).await.with_max_wait(ms(1));
    rig.sink.inject(|_| Some(Fault::LoseReply));
    let heal = async {
        until("it is in doubt", async || coalescer.stats().in_doubt > 0).await;
        rig.sink.inject(|_| down());
        refused(&coalescer, charge(1)).await;
        rig.sink.heal();
    };
    let (first, ()) = tokio::join!(coalescer.write(charge(10)), heal);
    assert_eq!(first.unwrap().granted(), Some(true));
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored("spend").await, Some(10));
}

#[test]
async fn a_charge_on_its_way_is_withdrawn_once_the_store_says_busy() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(5)).await;
    let held = rig.sink.writes.write().await;
    rig.sink.inject(|_| busy());
    let release = async {
        until("it is sent", async || !rig.sink.batches().is_empty()).await;
        refused(&coalescer, charge(1)).await;
        drop(held);
    };
    tokio::join!(refused(&coalescer, charge(10)), release);
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert_eq!(rig.sink.stored("spend").await, None);
}

#[test]
async fn neither_an_update_with_split_parts_nor_its_resend_is_withdrawn() {
    let rig = Rig::new();
    let builder = rig.builder(ms(5)).table("records", |it| it.split = [("fans".into(), 2)].into());
    let coalescer = builder.open().await.unwrap().with_max_wait(ms(1));
    let update = || incr("k", 1).incr(("fans", "ann"), 1).returning().id("a");
    coalescer.write(update().id("first")).await.unwrap();
    rig.sink.inject(|_| busy());
    let heal = async {
        refused(&coalescer, charge(1)).await;
        refused(&coalescer, charge(1)).await;
        rig.sink.heal();
    };
    let (first, resent, ()) =
        tokio::join!(coalescer.write(update()), coalescer.write(update()), heal);
    assert_eq!([first, resent].map(|it| it.unwrap().duplicate), [false, true]);
    assert_eq!(fields(&coalescer, "k").await, serde_json::json!({"n": 2, "fans": {"ann": 2}}));
}

#[test]
async fn a_rejection_beside_a_withdrawn_charge_still_finds_the_guilty() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    rig.sink.inject(|_| busy());
    coalescer.write_atomic([incr("spend", 1), incr("spend", 2).set("bad", 1)]).await.unwrap();
    refused(&coalescer, charge(10)).await;
    rig.sink.inject(|flush| {
        let is_bad = flush.patch().to_string().contains("bad");
        is_bad.then(|| Fault::Answer(Outcome::Rejected(Rejection::new("a check fails"))))
    });
    coalescer.flush().await.unwrap();
    assert_eq!((rig.sink.stored("spend").await, coalescer.stats().dead_letters), (Some(1), 1));
    drop(coalescer);
    let history = command::run(rig.data.path(), &["history"]);
    let states = Vec::from_iter(history.out.lines().map(|line| json(line)["state"].take()));
    assert_eq!(states, ["stored", "rejected", "denied"], "{history:?}");
}

#[test(flavor = "multi_thread")]
async fn the_spend_is_the_sum_of_the_yeses_under_a_store_that_comes_and_goes() {
    let rig = Rig::new();
    let coalescer = rig.open(ms(5)).await.with_max_wait(ms(1));
    let (started, mut rng) = (std::time::Instant::now(), fastrand::Rng::with_seed(1));
    rig.sink.inject(move |_| match rng.u8(..8) {
        _ if started.elapsed().as_millis() % 700 < 450 => busy(),
        0 => Some(Fault::LoseReply),
        1 => down(),
        _ => None,
    });
    let caller = async |by| {
        let (mut granted, mut refusals) = (0, 0);
        while started.elapsed() < ms(2000) {
            match coalescer.write(incr("spend", by).at_most("n", 1_i64 << 40)).await {
                Ok(_) => granted += by,
                Err(error) => refusals += i64::from(error.kind() == ErrorKind::Unavailable),
            }
        }
        (granted, refusals)
    };
    let told = join_all((1..=20).map(caller)).await;
    rig.sink.heal();
    coalescer.flush().await.unwrap();
    assert!(told.iter().any(|it| it.1 > 0));
    assert_eq!(
        rig.sink.stored("spend").await.unwrap_or(0),
        told.iter().map(|it| it.0).sum::<i64>()
    );
}
