//! Updates that need an answer.

use coalescer::{Decimal, ErrorKind, Update, Value};

use crate::common::{
    faulty::{Fault, Rig},
    *,
};

fn take(amount: i64) -> Update {
    Update::new("item").take("n", amount)
}

#[test]
async fn takes_are_one_write_and_keep_their_order_with_a_restock() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let results = coalescer
        .write_batch([
            take(1),
            incr("item", 3),
            take(2),
            take(2),
            take(1),
            incr("item", 5),
            take(5),
            take(1),
        ])
        .await;
    let answers =
        Vec::from_iter(results.into_iter().filter_map(|result| result.unwrap().granted()));
    assert_eq!(answers, [false, true, false, true, true, false]);
    assert_eq!((rig.sink.stored("item").await, coalescer.stats().store_writes), (Some(0), 1));

    coalescer.write(Update::new("ann").set("balance", Decimal::new(30, 2))).await.unwrap();
    assert!(coalescer.take("ann", "balance", Decimal::new(3, 1)).await.unwrap());
    assert!(!coalescer.take("ann", "balance", Decimal::new(1, 2)).await.unwrap());
}

#[test]
async fn a_retry_gets_the_same_answer_after_a_lost_reply_and_a_restart() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    rig.sink.inject(|_| Some(Fault::LoseReply));
    let orders = || [incr("item", 1).id("stock"), take(1).id("first"), take(1).id("second")];
    tokio::select! {
        _ = coalescer.write_batch(orders()) => panic!("answered without the store"),
        () = until("the reply is lost", async || coalescer.stats().in_doubt > 0) => {}
    }
    drop(coalescer);
    rig.sink.heal();
    for stock in [10, 20] {
        let coalescer = rig.open(HOUR).await;
        coalescer.write(incr("item", 10)).await.unwrap();
        let receipts = coalescer.write_batch(orders()).await.into_iter().map(Result::unwrap);
        assert_eq!(
            Vec::from_iter(receipts.map(|it| (it.duplicate, it.granted()))),
            [(true, None), (true, Some(true)), (true, Some(false))]
        );
        assert_eq!(count(&coalescer, "item").await, Some(stock));
    }
}

#[test]
async fn returning_gives_each_caller_the_value_after_its_own_update() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    let hit = |_| incr("window", 1).ttl_if_none(HOUR).returning();
    // More than one patch may hold, so the rest waits its turn.
    let counts = coalescer
        .write_batch((0..5000).map(hit))
        .await
        .into_iter()
        .map(|it| it.unwrap().value("n").cloned());
    assert!(counts.eq((1..=5000).map(|n| Some(Value::Int(n)))));
    assert_eq!(coalescer.stats().store_writes, 2);
}

#[test]
async fn a_take_from_text_is_rejected_and_one_of_nothing_refused() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("item").set("n", "many")).await.unwrap();
    coalescer.flush().await.unwrap();
    assert_eq!(coalescer.write(take(1)).await.unwrap_err().kind(), ErrorKind::Rejected);
    for update in [take(0), take(-1), take(1).incr("n", 1)] {
        assert_eq!(coalescer.write(update).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
