//! What callers can make the service hold, and compressed calls.

use std::{future::poll_fn, pin::Pin};

use coalescer::{Api, Read, Update};
use futures::future::join_all;
use tonic::{
    Code,
    body::Body,
    codec::CompressionEncoding::Gzip,
    codegen::{Body as _, Service as _, http},
    transport::Channel,
};

use crate::{
    common::{memory::Watch, service::Service, *},
    pb::{self, op::Kind::Set, value::Kind},
    rig::*,
};

#[cfg(target_os = "linux")]
#[test]
async fn large_gets_and_writes_side_by_side_stay_within_the_cap_and_small_ones_pass() {
    // The gets take turns, and on a slow machine the last one's comes after the default wait.
    let service = Service::start("max_memory = '64MiB'\nservice.max_wait = '10m'");
    let peak = || command::peak_mib(&service.process.as_ref().unwrap().0);
    let (client, text) = (service.client(), "x".repeat(1 << 20));
    client.write_batch([Update::new("big").set("text", &text), incr("small", 1)]).await;
    client.flush().await.unwrap();
    let before = peak();
    let gets = join_all((0..16).map(async |_| {
        let records = client.get_many(["big"; 20], &Read::default()).await.unwrap();
        assert_eq!(records.iter().flatten().count(), 20);
    }));
    let small = async { assert_eq!(client.get("small").await.unwrap().unwrap().int("n"), Some(1)) };
    tokio::join!(gets, small);
    assert!(peak() - before <= 64 * 5 / 4 + 16, "gets: from {before} to {} MiB", peak());
    let four = text.repeat(4);
    join_all(
        (0..32).map(async |_| client.write(Update::new("big").set("text", &four)).await.unwrap()),
    )
    .await;
    assert!(peak() - before <= 64 * 5 / 4 + 16, "from {before} to {} MiB", peak());
}

#[cfg(target_os = "linux")]
#[test]
async fn a_request_of_too_many_values_is_refused_before_they_are_built() {
    let service = Service::start("");
    let value = |kind| pb::Value { kind: Some(kind) };
    let maps = vec![value(Kind::Map(pb::Map::default())); 200_000];
    for kind in [
        Kind::Json(format!("[{}1]", r#"{"":1},"#.repeat(2_100_000))),
        Kind::List(pb::List { items: maps }),
    ] {
        let refusal = stub(service.port)
            .await
            .write(request([op("k", "f", Set(value(kind)))]))
            .await
            .unwrap_err();
        assert_eq!(refusal.code(), Code::InvalidArgument);
        assert!(refusal.message().contains("2000000 values"), "{refusal}");
    }
    assert!(command::peak_mib(&service.process.as_ref().unwrap().0) < 100);
}

#[test]
async fn calls_may_be_compressed() {
    let served = Served::start(|_| ()).await;
    let mut stub = stub(served.port).await.send_compressed(Gzip);
    stub.write(request([one("k", 0)])).await.unwrap();
    let mut responses = stub
        .write_stream(futures::stream::iter([request([one("k", 0)])]))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(responses.message().await.unwrap().unwrap().results, [pb::Result::default()]);
    let handles: [&dyn Api; 2] = [&served.client, &served.coalescer];
    for handle in handles {
        assert_eq!(handle.get("k".into()).await.unwrap().unwrap().int("n"), Some(2));
        assert_eq!(handle.stats().await.unwrap().accepted, 2);
    }
}

#[cfg(target_os = "linux")]
#[test(flavor = "multi_thread")]
async fn answers_to_updates_with_ids_stay_within_the_bound_and_after_a_restart() {
    let mut service = Service::start("max_memory = '32MiB'\nanswers = 'local'");
    let (watch, client) = (Watch::start(&service), service.client().with_max_wait(ms(100)));
    let update = |n: u64| {
        let line = r#""incr":{"n":1},"limit":{"n":{"at_most":1e12}},"returning":true"#;
        Update::from_json(&format!(r#"{{"key":{},"id":"{n}",{line}}}"#, n % 10)).unwrap()
    };
    for first in (0..memory::sized(120_000, 1_500_000)).step_by(1000) {
        let mut left = Vec::from_iter(first..first + 1000);
        while !left.is_empty() {
            let mut results =
                client.write_batch(left.iter().copied().map(update)).await.into_iter();
            left.retain(|_| {
                results.next().unwrap().inspect_err(|it| assert!(it.is_full())).is_err()
            });
        }
    }
    watch.assert_within(32);
    service.restart();
    let (watch, again) = (Watch::start(&service), service.client().write(update(7)).await.unwrap());
    assert_eq!((again.duplicate, again.values().count()), (true, 1));
    until("it is measured", async || watch.peak_mib() > 0).await;
    watch.assert_within(32);
}

#[cfg(target_os = "linux")]
#[test(flavor = "multi_thread")]
async fn many_large_calls_at_once_are_stored_or_told_to_retry() {
    let service = Service::start("max_memory = '64MiB'");
    let (watch, text) = (Watch::start(&service), "x".repeat(400_000));
    let stubs = join_all((0..memory::sized(2, 10)).map(|_| stub(service.port))).await;
    let write = async |mut stub: pb::coalescer_client::CoalescerClient<_>| {
        let set = op("k", "f", Set(pb::Value { kind: Some(Kind::Text(text.clone())) }));
        loop {
            // A call whose wait runs out between its two updates succeeds, with an error for the second.
            match stub.write(request([set.clone(), one("k", 0)])).await {
                Ok(response) => match &response.get_ref().results[1].error {
                    Some(error) => assert!(
                        matches!(error.reason(), pb::Reason::RecordFull | pb::Reason::BufferFull),
                        "{error:?}"
                    ),
                    None => break,
                },
                Err(status) => assert_eq!(status.code(), Code::ResourceExhausted, "{status}"),
            }
        }
    };
    join_all(stubs.iter().flat_map(|stub| vec![stub.clone(); 200]).map(write)).await;
    let record = service.client().get("k").await.unwrap().unwrap();
    assert_eq!(record.int("n"), Some(200 * stubs.len() as i64));
    watch.assert_within(64);
}

/// Over HTTP/2, the bodies of calls that wait for room arrive all the same.
#[test(flavor = "multi_thread")]
async fn a_post_whose_body_had_no_room_is_told_to_retry() {
    let service = Service::start("max_memory = '64MiB'");
    let url = format!("http://127.0.0.1:{}", service.port);
    let channel = Channel::from_shared(url.clone()).unwrap().connect().await.unwrap();
    let body =
        format!(r#"{{"key":"k","incr":{{"n":1}},"set":{{"text":"{}"}}}}"#, "x".repeat(400_000));
    let post = async |_| {
        let request = http::Request::post(format!("{url}/v1/updates"));
        let request = request.header("content-type", "application/json");
        let (mut channel, body) = (channel.clone(), Body::new(body.clone()));
        poll_fn(|cx| channel.poll_ready(cx)).await.unwrap();
        let (head, mut body) =
            channel.call(request.body(body).unwrap()).await.unwrap().into_parts();
        let frame = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await.unwrap().unwrap();
        (head.status.as_u16(), String::from_utf8(frame.into_data().unwrap().into()).unwrap())
    };
    let (mut accepted, mut has_lost) = (0, false);
    while !has_lost {
        for (status, reply) in join_all((0..200).map(post)).await {
            assert!([200, 429].contains(&status), "{status} {reply}");
            accepted += i64::from(status == 200);
            has_lost |= reply.contains("the calls that wait");
        }
    }
    assert_eq!(service.client().get("k").await.unwrap().unwrap().int("n"), Some(accepted));
}

#[cfg(target_os = "linux")]
#[test(flavor = "multi_thread")]
async fn the_largest_update_fits_by_default_and_is_refused_at_once_where_it_never_could() {
    let largest = || Update::new("k").set("text", "x".repeat((16 << 20) - 100));
    let service = Service::start("");
    let (watch, client) = (Watch::start(&service), service.client());
    join_all((0..6).map(async |_| client.write(largest()).await.unwrap())).await;
    client.flush().await.unwrap();
    assert!(client.get("k").await.unwrap().is_some());
    watch.assert_within(256);

    let small = Service::start("max_memory = '32MiB'");
    let refusal = small.client().write(largest()).await.unwrap_err();
    assert_eq!(refusal.kind(), coalescer::ErrorKind::Invalid);
    assert!(refusal.to_string().contains("raise max_memory"), "{refusal}");
    let held = small.client().stats().await.unwrap().memory_by_holder;
    assert!(held["connections"] > 0 && held["large_requests"] == 0, "{held:?}");
}

/// The memory of the records that a start has read must serve the updates that take their place.
#[cfg(target_os = "linux")]
#[test(flavor = "multi_thread")]
async fn a_full_journal_drains_within_the_bound_while_writers_go_on() {
    let mib = memory::sized(64, 256);
    let settings = |more| format!("max_memory = '{mib}MiB'\n{more}");
    let mut service = Service::start(&settings("max_writes_per_second = 1"));
    let (text, mut keys) = ("x".repeat(3000), 0..);
    let mut write = async |client: &coalescer::Client| {
        let updates =
            Vec::from_iter(keys.by_ref().take(100).map(|key| incr(key, 1).set("t", &text)));
        client.write_batch(updates).await.iter().all(Result::is_ok)
    };
    let (impatient, mut batches) = (service.client().with_max_wait(ms(300)), 0);
    while write(&impatient).await {
        batches += 1;
    }
    service.configure(&settings("max_writes_per_second = 5000"));
    service.restart();
    let (watch, client) = (Watch::start(&service), service.client());
    for _ in 0..2 * batches {
        assert!(write(&client).await);
    }
    watch.assert_within(mib);
}
