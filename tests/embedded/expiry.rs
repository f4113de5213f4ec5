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
