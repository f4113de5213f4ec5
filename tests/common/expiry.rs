//! Expiry is judged when an update is accepted, on every store.

use coalescer::{Builder, Config, Timestamp, Update};
use serde_json::json;

use super::*;

/// Far beyond what a busy machine needs for a flush and the updates after it.
const LIFE: Duration = Duration::from_secs(4);

/// Updates that come in time wait in a window of an hour. `lateness` is how long the store may keep
/// a record past its deadline.
pub async fn is_judged_at_acceptance(mut config: Config, lateness: Duration) {
    config.window = HOUR;
    let sink = coalescer::sink::connect(&config).unwrap();
    let open = || Builder::from(config.clone()).shared_sink(sink.clone()).open();
    let coalescer = open().await.unwrap();
    let prefix = format!("{:x}", fastrand::u64(..));
    let keys @ [renewed, late, across, window] =
        &["renewed", "late", "across", "window"].map(|name| format!("{prefix}{name}"));
    let deadline = Timestamp::now() + LIFE;
    coalescer
        .write_atomic(
            keys.iter().map(|key| Update::new(key).set("name", "ann").expire_at(deadline)),
        )
        .await
        .unwrap();
    coalescer.flush().await.unwrap();
    let in_time = [
        incr(renewed, 1).ttl(HOUR),
        incr(late, 1),
        incr(across, 1),
        incr(window, 1).ttl_if_none(HOUR),
    ];
    coalescer.write_atomic(in_time).await.unwrap();
    assert!(Timestamp::now() < deadline);

    outlast(deadline.duration_since(Timestamp::now()).unsigned_abs() + lateness + ms(10)).await;
    coalescer.write_atomic([incr(across, 10), incr(window, 10).ttl_if_none(HOUR)]).await.unwrap();
    let expected =
        [json!({"name": "ann", "n": 1}), json!(null), json!({"n": 10}), json!({"n": 10})];
    let found = futures::future::join_all(keys.iter().map(|key| fields(&coalescer, key))).await;
    assert_eq!(found, expected, "while they are pending");
    drop(coalescer);
    let coalescer = open().await.unwrap();
    coalescer.flush().await.unwrap();
    let found = futures::future::join_all(keys.iter().map(|key| fields(&coalescer, key))).await;
    assert_eq!(found, expected, "in the store");
    assert!(coalescer.get(window).await.unwrap().unwrap().expires_at().is_some());
}
