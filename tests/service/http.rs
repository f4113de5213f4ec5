//! The HTTP API. `python/tests/test_openapi.py` holds it to its description.

use coalescer::{Update, config::Answers};
use serde_json::json;

use crate::{
    common::{faulty::down, http::*, service::Service, *},
    rig::Served,
};

const WRITE: &str = "POST /v1/updates";
const ONE: &str = r#"{"key":"k","incr":{"n":1}}"#;

fn distinct(prefix: usize, count: usize) -> String {
    String::from_iter(
        (0..count).map(|n| format!("{{\"key\":\"{prefix}.{n}\",\"incr\":{{\"n\":1}}}}\n")),
    )
}

#[test]
async fn one_update_an_array_and_lines_are_written_and_read_back() {
    let Served { port, http, rig, .. } = &Served::start(|_| ()).await;
    let bodies = [
        (JSON, "{\"key\":\"k\",\n \"incr\":{\"n\":1}}".into(), 1),
        ("Content-Type: Application/JSON; charset=utf-8\r\n", format!("\u{feff}[{ONE}, {ONE}]"), 2),
        (LINES, format!("{ONE}\r\n\r\n{ONE}\r\n{ONE}"), 3),
        (JSON, "[]".into(), 0),
    ];
    for (kind, body, count) in bodies {
        let reply = call(*port, "POST /v1/updates?ack=stored", kind, &body).await;
        assert_eq!(reply.json(), json!({"results": vec![json!({"duplicate": false}); count]}));
        assert_eq!(reply.status, 200);
    }
    assert_eq!(rig.sink.stored("k").await, Some(6));
    assert_eq!(call(*http, WRITE, JSON, ONE).await.status, 404);

    let keys = [("42", "42"), (r#""/a b/é""#, "/a%20b/%C3%A9"), (r#"["a",7]"#, "%5B%22a%22,7%5D")];
    for (key, path) in keys {
        let update =
            format!(r#"{{"table":"t","key":{key},"set":{{"a":{{"$decimal":"0.30"}},"b":1}}}}"#);
        call(*port, WRITE, JSON, &update).await;
        let reply =
            call(*port, &format!("GET /v1/records/t/{path}?fields=a&fresh=true"), "", "").await;
        let expected =
            json!({"table": "t", "key": json(key), "fields": {"a": {"$decimal": "0.30"}}});
        assert_eq!(reply.json(), expected);
    }
    assert_eq!(call(*port, "GET /v1/records/t/43", "", "").await.status, 404);
}

#[test]
async fn limits_and_atomic_batches_answer_for_each_update() {
    let served = Served::start(|config| config.answers = Answers::Local).await;
    let limited = r#"{"key":"k","incr":{"n":2},"limit":{"n":{"at_most":3}},"returning":true}"#;
    let reply = call(served.port, WRITE, LINES, &format!("{limited}\n{limited}")).await;
    let no = json!({"duplicate": false, "granted": false, "values": {"n": 2},
        "failed_limit": {"field": "n", "side": "at_most"}});
    let yes = json!({"duplicate": false, "granted": true, "values": {"n": 2}});
    assert_eq!((reply.status, reply.json()), (200, json!({"results": [yes, no]})));

    let atomic = "POST /v1/updates?atomic=true";
    let reply = call(served.port, atomic, LINES, &format!("{ONE}\n{limited}")).await;
    assert_eq!(reply.json()["results"][0]["granted"], false);
    for wrong in ["{", r#"{"key":"k","append":{"n":[1]}}"#] {
        let reply = call(served.port, atomic, LINES, &format!("{ONE}\n\n{wrong}")).await;
        assert_eq!((reply.status, reply.json()["error"]["line"].as_u64()), (400, Some(3)));
    }
    assert_eq!(count(&served.coalescer, "k").await, Some(2));
}

#[test]
async fn no_failure_looks_like_success_and_400_means_that_nothing_was_done() {
    let served = Served::start(|config| config.service.max_message = 2 << 20).await;
    let cases = [
        (WRITE, JSON, format!("[{ONE},\n{ONE}"), 400, "ends in the middle"),
        (WRITE, JSON, " ".into(), 400, "empty"),
        (WRITE, JSON, r#"{"key":1,"icnr":{}}"#.into(), 400, "icnr"),
        ("POST /v1/updates?ack=soon", JSON, ONE.into(), 400, "durable"),
        ("POST /v1/updates?atomc=true", JSON, ONE.into(), 400, "atomc"),
        ("POST /v1/updates?max_wait=-1", JSON, ONE.into(), 400, "max_wait"),
        (WRITE, "", ONE.into(), 415, "Content-Type"),
        (WRITE, LINES, format!("{ONE}\n").repeat(10_001), 413, "10000 updates"),
        (WRITE, JSON, format!("[{}]", "{},".repeat(200_000)), 413, "values"),
        ("GET /v1/updates", "", String::new(), 405, "method"),
        (
            "POST /coalescer.v1.Coalescer/Flush",
            "content-type: application/grpc\r\n",
            "\0".repeat(5),
            404,
            "openapi",
        ),
    ];
    for (path, kind, body, status, cause) in cases {
        let reply = call(served.port, path, kind, &body).await;
        let message = reply.json()["error"]["message"].to_string();
        assert!(reply.status == status && message.contains(cause), "{reply:?}");
    }
    let large = request(WRITE, JSON, "").replace("length: 0", "length: 2097153");
    assert_eq!(Http::connect(served.port).await.send(&large).await.status, 413);
    assert_eq!(served.coalescer.stats().accepted, 0);

    let reply = call(served.port, WRITE, LINES, &format!("{ONE}\n{{\"key\":1.5}}\n{ONE}")).await;
    let (error, results) = (&reply.json()["error"], &reply.json()["results"]);
    assert_eq!((reply.status, &error["line"], &error["kind"]), (422, &json!(2), &json!("invalid")));
    assert_eq!(*results, json!([{"duplicate": false}, {"error": error}, {"duplicate": false}]));
    assert_eq!(count(&served.coalescer, "k").await, Some(2));
}

#[test]
async fn a_body_that_stalls_is_not_taken_for_a_whole_one() {
    let served = Served::start(|config| config.service.idle_timeout = ms(200)).await;
    let head = format!("{WRITE} HTTP/1.1\r\nhost: localhost\r\n{LINES}transfer-encoding: chunked");
    let start = format!("{head}\r\n\r\n{:x}\r\n{ONE}\n\r\n", ONE.len() + 1);
    assert_eq!(Http::connect(served.port).await.send(&start).await.status, 408);
    assert_eq!(served.coalescer.stats().accepted, 0);
}

#[test]
async fn a_full_buffer_is_429_and_takes_no_part_of_the_request() {
    let served = Served::start(|config| config.max_memory = 1 << 20).await;
    served.rig.sink.inject(|_| down());
    let send = async |n, wait| {
        call(served.port, &format!("{WRITE}?max_wait={wait}"), LINES, &distinct(n, 700)).await
    };
    let mut sent = 0;
    let refusal = loop {
        match send(sent, 0.05).await {
            reply if reply.status == 200 => sent += 1,
            reply => break reply,
        }
    };
    assert!(refusal.status == 429 && refusal.head.contains("retry-after: 1"), "{refusal:?}");
    assert_eq!(served.coalescer.stats().accepted, 700 * sent as u64);

    let waiting = futures::future::join_all((sent..sent + 4).map(|n| send(n, 10.0)));
    let (replies, ()) = tokio::join!(waiting, async { served.rig.sink.heal() });
    assert!(replies.iter().all(|reply| reply.status == 200));
    assert_eq!(served.coalescer.stats().accepted, 700 * (sent as u64 + 4));
}

#[test]
async fn an_idempotency_key_makes_a_request_safe_to_resend_across_a_kill() {
    let mut service = Service::start("");
    service.client().write(Update::new("stock").set("n", 1)).await.unwrap();
    let take = r#"{"key":"stock","take":{"n":1}}"#;
    let (body, port) = (format!("[{ONE},{ONE},{take},{take}]"), service.port);
    let send = async |key, body| {
        call(port, WRITE, &format!("{JSON}idempotency-key: {key}\r\n"), body).await
    };
    let told = |duplicate| {
        let (plain, limit) =
            (json!({"duplicate": duplicate}), json!({"field": "n", "side": "at_least"}));
        json!({"results": [plain, plain, {"duplicate": duplicate, "granted": true},
            {"duplicate": duplicate, "granted": false, "failed_limit": limit}]})
    };
    assert_eq!(send("a", &*body).await.json(), told(false));
    service.restart();
    assert_eq!(send("a", &body).await.json(), told(true));
    let other = send("a", ONE).await;
    assert!(other.status == 400 && other.body.contains("another request"), "{other:?}");
    let partly = format!("[{},{{}}]", ONE.replace("\"k\"", "1"));
    assert_eq!([send("c", &partly).await.status, send("c", &partly).await.status], [422, 422]);
    // A request of which nothing was accepted does not use its key up.
    assert_eq!([send("b", "{}").await.status, send("b", ONE).await.status], [400, 200]);
    assert_eq!(service.client().get("k").await.unwrap().unwrap().int("n"), Some(3));
}

#[test]
async fn an_idempotency_key_takes_the_same_room_however_large_its_request() {
    let served = Served::start(|config| (config.max_ids, config.window) = (6, HOUR)).await;
    let send = async |key: &str, body: &str| {
        let headers = format!("{LINES}idempotency-key: {key}\r\n");
        call(served.port, "POST /v1/updates?max_wait=0", &headers, body).await
    };
    let body = format!("{ONE}\n").repeat(3000);
    for key in ["a", "a", "b"] {
        assert_eq!(send(key, &body).await.status, 200);
    }
    // The append does not fit the pending increment at first, and only it is accepted later.
    let (append, unset) = (r#"{"key":"k","append":{"n":[1]}}"#, Update::new("k").unset("n"));
    let partly = format!("{}\n{append}\n", ONE.replace("\"k\"", "1"));
    assert_eq!(send("c", &partly).await.status, 422);
    assert_eq!(count(&served.coalescer, "k").await, Some(6000));
    served.coalescer.write(unset).await.unwrap();
    for told in [[true, false], [true, true]] {
        let results = told.map(|duplicate| json!({ "duplicate": duplicate }));
        assert_eq!(send("c", &partly).await.json(), json!({ "results": results }));
    }
    assert_eq!(send("d", ONE).await.status, 429);
}

#[test]
async fn a_charge_that_the_store_leaves_unanswered_is_refused_on_every_way_in() {
    let served = Served::start(|_| ()).await;
    served.rig.sink.inject(|_| down());
    let charge = r#"{"key":"k","incr":{"n":1},"limit":{"n":{"at_most":5}}}"#;
    let headers = format!("{JSON}idempotency-key: a\r\n");
    let refusal = call(served.port, "POST /v1/updates?max_wait=0.3", &headers, charge).await;
    assert!(refusal.status == 503 && refusal.body.contains("withdrawn"), "{refusal:?}");
    let client = served.client.with_max_wait(ms(300));
    let error = client.write(Update::from_json(charge).unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), coalescer::ErrorKind::Unavailable, "{error}");
    served.rig.sink.heal();
    let resent = call(served.port, WRITE, &headers, charge).await;
    assert_eq!(resent.json(), json!({"results": [{"duplicate": false, "granted": true}]}));
    assert_eq!(served.rig.sink.stored("k").await, Some(1));
}

#[test]
async fn a_web_page_can_neither_write_nor_read() {
    let served = Served::start(|_| ()).await;
    let pages =
        ["origin: https://example.com\r\n", "origin: null\r\n", "host: example.com:7420\r\n"];
    for page in pages {
        for path in [WRITE, "POST /v1/flush", "GET /v1/records/records/k", "GET /v1/dead-letters"] {
            let headers = format!("{page}{JSON}authorization: Bearer any\r\n");
            assert_eq!(call(served.port, path, &headers, ONE).await.status, 403, "{page} {path}");
        }
    }
    assert_eq!(call(served.port, WRITE, "content-type: text/plain\r\n", ONE).await.status, 415);
    let asked = call(served.port, "OPTIONS /v1/updates", pages[0], "").await;
    assert!(asked.status >= 400 && !asked.head.contains("access-control"));
    assert_eq!(served.coalescer.stats().accepted, 0);
}

#[test]
async fn each_token_opens_its_own_calls() {
    let served = Served::start(|config| {
        let service = &mut config.service;
        [service.write_tokens, service.monitor_tokens, service.admin_tokens] =
            ["w", "m", "a"].map(|token| vec![token.into()]);
    });
    let Served { port, .. } = &served.await;
    let cases = [
        ("Bearer x", [401, 401]),
        ("Bearer m", [403, 403]),
        ("Bearer w\r\norigin: https://example.com", [200, 403]),
        ("Bearer a", [200, 200]),
        ("Basic OmE=\r\norigin: https://example.com", [403, 403]),
    ];
    for (token, [writes, letters]) in cases {
        let headers = format!("{JSON}authorization: {token}\r\n");
        let calls = [
            (WRITE, ONE, writes),
            ("GET /v1/records/records/k", "", writes),
            ("POST /v1/flush", "", writes),
            ("GET /v1/dead-letters", "", letters),
            ("POST /v1/dead-letters/retry", r#"{"ids":[]}"#, letters),
            ("POST /v1/dead-letters/drop", r#"{"ids":[]}"#, letters),
        ];
        for (path, body, status) in calls {
            assert_eq!(call(*port, path, &headers, body).await.status, status, "{token} {path}");
        }
    }
}
