//! Updates that are accepted before their record expires, and reach the store after.

use coalescer::{Coalescer, Config, Timestamp, Update};
use serde_json::json;

use crate::common::*;

#[test]
async fn expiry_is_judged_at_acceptance() {
    let (mut config, data) = (Config::default(), tempfile::tempdir().unwrap());
    config.data = data.path().into();
    expiry::is_judged_at_acceptance(config, ms(0)).await;
}

#[test]
async fn a_renewal_behind_a_limit_keeps_the_record_through_an_outage() {
    let rig = faulty::Rig::new();
    let coalescer = rig.open(ms(1)).await;
    let deadline = Timestamp::now() + ms(3000);
    coalescer.write(incr("k", 5).expire_at(deadline)).await.unwrap();
    coalescer.flush().await.unwrap();
    rig.sink.inject(|_| faulty::down());
    coalescer.write(incr("k", 1)).await.unwrap();
    until("its flush is stuck", async || coalescer.stats().unavailable > 0).await;
    let take = coalescer.try_write(Update::new("k").take("n", 2)).unwrap();
    coalescer.write(incr("k", 10).ttl(HOUR)).await.unwrap();
    assert!(Timestamp::now() < deadline);
    outlast(ms(3000)).await;
    coalescer.write(incr("k", 100)).await.unwrap();
    rig.sink.heal();
    assert_eq!(take.await.unwrap().granted(), Some(true));
    assert_eq!(count(&coalescer, "k").await, Some(114));
}

#[test]
async fn the_store_judges_an_expiry_that_another_instance_has_set() {
    let data = tempfile::tempdir().unwrap();
    let open = async |name| {
        let builder = Coalescer::builder(data.path().join(name)).window(HOUR);
        let url = format!("sqlite://{}", data.path().join("shared.db").display());
        builder.with(|config| config.sink = Some(url.into())).open().await.unwrap()
    };
    let (first, second) = (open("first").await, open("second").await);
    let deadline = Timestamp::now() + ms(3000);
    let records =
        ["renewed", "late"].map(|key| Update::new(key).set("name", "ann").expire_at(deadline));
    first.write_atomic(records).await.unwrap();
    first.flush().await.unwrap();
    second.write_atomic([incr("renewed", 1).ttl(HOUR), incr("late", 1)]).await.unwrap();
    assert!(Timestamp::now() < deadline);
    drop(second);

    outlast(ms(3000)).await;
    first.write(incr("a flush that sweeps", 1)).await.unwrap();
    first.flush().await.unwrap();
    open("second").await.flush().await.unwrap();
    let found = [fields(&first, "renewed").await, fields(&first, "late").await];
    assert_eq!(found, [json!({"name": "ann", "n": 1}), json!(null)]);
}
