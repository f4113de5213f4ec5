//! What callers can make the service hold, and compressed calls.

use coalescer::{Api, Read, Update};
use futures::future::join_all;
use tonic::{Code, codec::CompressionEncoding::Gzip};

use crate::{
    common::{service::Service, *},
    pb::{self, op::Kind::Set, value::Kind},
    rig::*,
};

#[cfg(target_os = "linux")]
#[test]
async fn large_gets_and_writes_side_by_side_stay_within_the_cap_and_small_ones_pass() {
    let service = Service::start("max_memory = '64MiB'");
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
