//! Plain keys that have been emptied, and a login that is refused for a while.

use coalescer::{Ack, Update};
use serde_json::json;

use crate::{
    common::{servers::*, service::Service, *},
    shared::open,
};

#[test]
#[ignore = "needs Redis"]
async fn a_plain_key_that_was_emptied_stays_plain() {
    let redis = Redis::start(&[]);
    for command in ["SADD fans ann", "RPUSH jobs a", "RPUSH queue a", "SET hits 5", "SET gone 5"] {
        redis.run::<()>(command);
    }
    let [(first, _a), (second, _b)] = [open(&redis.url(), "").await, open(&redis.url(), "").await];
    let of = Update::new;
    for update in [
        of("fans").remove("value", ["ann"]),
        of("jobs").unset("value"),
        of("hits").unset("value"),
        of("gone").delete(),
    ] {
        first.write(update).await.unwrap();
    }
    redis.run::<()>("LPOP queue");
    assert_eq!(redis.run::<u8>("EXISTS fans jobs queue hits gone"), 0);
    for update in [
        of("fans").add("value", ["bob"]),
        of("jobs").append("value", ["b"]),
        of("queue").append("value", ["b"]),
        of("hits").incr("value", 1),
        of("gone").incr("value", 2).at_most("value", 2),
    ] {
        second.write(update).await.unwrap();
    }
    assert_eq!(redis.run::<Vec<String>>("SMEMBERS fans"), ["bob"]);
    assert_eq!(["jobs", "queue"].map(|key| redis.run::<String>(&format!("LPOP {key}"))), ["b"; 2]);
    assert_eq!(redis.run::<Vec<i64>>("MGET hits gone"), [1, 2]);
    assert_eq!(redis.run::<Vec<String>>("KEYS {*"), [""; 0]);

    // A hash can still have a field of that name.
    for update in [of("new").incr("value", 1), of("h").incr("n", 1), of("h").add("value", [1])] {
        second.write(update).await.unwrap();
    }
    assert_eq!(redis.run::<i64>("HGET new value"), 1);
    assert_eq!(fields(&second, "h").await, json!({"n": 1, "value": [1]}));
}

#[test(flavor = "multi_thread")]
#[ignore = "needs Redis"]
async fn a_refused_login_or_a_revoked_right_is_an_outage() {
    let redis = Redis::start(&[]);
    let grant = || redis.run::<()>("ACL SETUSER app reset on >pw ~* +@all");
    grant();
    let url = redis.url().replace("//", "//app:pw@");
    let service = Service::start(&format!("sink = '{url}'\nwindow = '5ms'"));
    let client = service.client().with_ack(Ack::Durable);
    let faults = [
        "resetpass >other",
        "off",
        "resetkeys ~coalescer* ~{coalescer*",
        "-@scripting",
        "-hincrby -sadd -hgetall",
    ];
    for (done, fault) in (1..).zip(faults) {
        redis.run::<()>(&format!("ACL SETUSER app {fault}"));
        redis.run::<()>("CLIENT KILL USER app");
        client.write(incr("k", 1).add("seen", [done])).await.unwrap();
        client.write(incr("counter", 1)).await.unwrap();
        let http::Reply { status, body, .. } =
            http::call(service.port, "GET /v1/records/records/k", "", "").await;
        assert_eq!(status, 503, "{fault}: {body}");
        until("a flush fails", async || client.stats().await.unwrap().store_error.is_some()).await;
        grant();
        client.flush().await.unwrap();
        assert_eq!(redis.run::<i64>("HGET k n"), done, "{fault}");
        assert_eq!(redis.run::<i64>("HGET counter n"), done, "{fault}");
    }
    assert_eq!(client.stats().await.unwrap().dead_letters, 0);
}
