//! The contract, as a client in any language meets it.

use std::io::{Read, Write};

use coalescer::Update;
use futures::{StreamExt, channel::mpsc, stream};
use tonic::{Code, Request, transport::Channel};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_types::StatusExt;

use crate::{
    common::{faulty::down, servers::free_port, service::Service, *},
    pb::{self, Reason, coalescer_client::CoalescerClient},
    rig::*,
};

fn text(key: &str, len: usize) -> pb::Update {
    let items = vec![pb::Value { kind: Some(pb::value::Kind::Text("x".repeat(len))) }];
    op(key, "log", pb::op::Kind::Append(pb::Append { items, keep_last: None }))
}

fn produced(updates: impl IntoIterator<Item = pb::Update>) -> pb::WriteRequest {
    pb::WriteRequest {
        producer: Some(pb::Producer { name: "p".into(), ..Default::default() }),
        ..request(updates)
    }
}

/// `A`ccepted, `D`uplicate, or the first letter of the reason in lower case.
fn letters(response: &pb::WriteResponse) -> String {
    let letter = |result: &pb::Result| match result.error.as_ref().map(|error| error.reason()) {
        None => {
            if result.duplicate {
                'D'
            } else {
                'A'
            }
        }
        Some(Reason::InDoubt) => '?',
        Some(reason) => {
            reason.as_str_name().as_bytes()["REASON_".len()].to_ascii_lowercase().into()
        }
    };
    response.results.iter().map(letter).collect()
}

async fn streamed(port: u16, request: pb::WriteRequest) -> String {
    let mut responses =
        stub(port).await.write_stream(stream::iter([request])).await.unwrap().into_inner();
    letters(&responses.message().await.unwrap().unwrap())
}

#[test]
async fn ids_and_sequence_numbers_hold_across_a_crash_and_a_refusal_is_no_duplicate() {
    let mut service = Service::start("window = '1h'");
    let with_id = || request([pb::Update { id: "i".into(), ..one("k", 0) }]);
    let keyless = pb::Update { key: None, ..one("k", 2) };
    assert_eq!(streamed(service.port, produced([one("k", 1), keyless, one("k", 3)])).await, "AiA");
    assert_eq!(streamed(service.port, with_id()).await, "A");
    service.restart();
    assert_eq!(streamed(service.port, produced((1..=4).map(|n| one("k", n)))).await, "DADA");
    assert_eq!(streamed(service.port, with_id()).await, "D");
    assert_eq!(streamed(service.port, produced([one("k", 6), one("k", 6)])).await, "ii");
    assert_eq!(streamed(service.port, request([one("k", 9)])).await, "i");
    assert_eq!(service.client().get("k").await.unwrap().unwrap().int("n"), Some(5));
}

#[test]
async fn an_idle_producer_expires_and_a_late_resend_is_in_doubt() {
    let served = Served::start(|config| config.id_horizon = ms(1000)).await;
    assert_eq!(streamed(served.port, produced([one("k", 1)])).await, "A");
    outlast(ms(2100)).await;
    let mut late = produced([one("k", 1)]);
    late.producer.as_mut().unwrap().resent_after = ms(2100).try_into().ok();
    assert_eq!(streamed(served.port, late).await, "?");
    assert_eq!(streamed(served.port, produced([one("k", 1)])).await, "A");
}

#[test]
async fn a_call_waits_within_its_deadline_and_then_says_what_is_full() {
    let served =
        Served::start(|config| (config.max_memory, config.max_record_memory) = (100_000, 10_000))
            .await;
    served.rig.sink.inject(|_| down());
    let stub = stub(served.port).await;
    let write = async |updates: Vec<pb::Update>| {
        let mut request = Request::new(request(updates));
        request.set_timeout(ms(1500));
        stub.clone().write(request).await
    };
    for (keys, reason) in [(vec![0; 9], "RECORD_FULL"), (Vec::from_iter(1..99), "BUFFER_FULL")] {
        let mut keys = keys.into_iter();
        let status = loop {
            if let Err(status) = write(vec![text(&keys.next().unwrap().to_string(), 6000)]).await {
                break status;
            }
        };
        assert_eq!(
            (status.code(), &*status.get_details_error_info().unwrap().reason),
            (Code::ResourceExhausted, reason)
        );
        assert_eq!(status.get_details_retry_info().unwrap().retry_delay, Some(ms(100)));
        if reason == "RECORD_FULL" {
            assert_eq!(
                letters(write(vec![text("0", 6000), one("other", 0)]).await.unwrap().get_ref()),
                "rA"
            );
        }
    }
    let stats = served.coalescer.stats();
    assert!(stats.record_wait > ms(1000) && stats.buffer_wait > ms(1000), "{stats:?}");
}

#[test]
async fn a_stream_answers_out_of_order_and_stops_reading_at_its_window() {
    let served = Served::start(|_| ()).await;
    served.rig.sink.inject(|_| down());
    let stored = |request_id| pb::WriteRequest {
        ack: pb::Ack::Stored.into(),
        request_id,
        ..request([one("k", 0)])
    };
    let durable = pb::WriteRequest { request_id: 50_000, ..request([one("k", 0)]) };
    let requests = [stored(0), durable].into_iter().chain((1..17_000).map(stored));
    let mut responses =
        stub(served.port).await.write_stream(stream::iter(requests)).await.unwrap().into_inner();
    assert_eq!(responses.message().await.unwrap().unwrap().request_id, 50_000);
    until("the window fills", async || served.coalescer.stats().accepted >= 16_385).await;
    assert_eq!(streamed(served.port, request([one("later", 0)])).await, "A");
    assert_eq!(
        served.coalescer.stats().accepted,
        16_386,
        "another stream's, and no more of this one's"
    );
    served.rig.sink.heal();
    assert_eq!(
        responses.map(|response| letters(&response.unwrap())).collect::<String>().await,
        "A".repeat(17_000)
    );
    assert_eq!(served.rig.sink.stored("k").await, Some(17_001));
}

/// Its last request waits for room, or as an atomic batch for its record's earlier updates.
#[test]
async fn a_stream_whose_client_reads_nothing_goes_on_with_what_it_has_taken() {
    for (is_listed, is_batch) in [(false, false), (false, true), (true, false)] {
        let address = format!("127.0.0.1:{}", free_port());
        let served = Served::start(|config| {
            (config.max_record_memory, config.service.max_wait) = (30_000, ms(600_000));
            if is_listed {
                config.service.listen = address.parse().unwrap();
                config.service.instances = vec![address.clone()];
                config.service.advertise = Some(address.clone());
            }
        })
        .await;
        let (sink, accepted) = (&served.rig.sink, || served.coalescer.stats().accepted);
        sink.inject(|_| down());
        let deaf = Channel::from_shared(format!("http://127.0.0.1:{}", served.port)).unwrap();
        let deaf = deaf.initial_stream_window_size(8).connect().await.unwrap();
        let (sender, requests) = mpsc::unbounded();
        let responses = CoalescerClient::new(deaf).write_stream(requests).await.unwrap();

        let first = request(vec![pb::Update { table: "first".into(), ..one("k", 0) }; 200]);
        let held = |holder| served.coalescer.stats().memory_by_holder[holder];
        // The connection stops polling once one response fills the window, and it holds another.
        sender.unbounded_send(first.clone()).unwrap();
        until("the window is full", async || held("replies") > 400).await;
        sender.unbounded_send(pb::WriteRequest { ack: pb::Ack::Stored.into(), ..first }).unwrap();
        until("the second is accepted", async || accepted() == 400).await;
        let (impatient, long) = (served.coalescer.with_max_wait(ms(0)), "x".repeat(20_000));
        impatient.write(incr("b", 1)).await.unwrap();
        // One that is sealed makes room for a second.
        until("the record is full", async || {
            let tried = sink.batches().concat().iter().any(|it| it.record().key == "a".into());
            impatient.write(Update::new("a").append("log", [&long])).await.is_err() && tried
        })
        .await;
        let last = [text("a", 20_000), pb::Update { returning: is_batch, ..one("b", 0) }];
        let before = held("waiting_calls");
        sender.unbounded_send(pb::WriteRequest { atomic: is_batch, ..request(last) }).unwrap();
        until("the last waits", async || held("waiting_calls") > before + 20_000).await;

        sink.inject(|flush| down().filter(|_| &*flush.record().table != "first"));
        until("the second is answered", async || held("replies") > 800).await;
        let stopped = accepted();
        sink.heal();
        until("the last is accepted", async || accepted() > stopped).await;
        drop(sender);
        let responses = responses.into_inner().map(|response| letters(&response.unwrap()));
        assert_eq!(responses.collect::<String>().await, "A".repeat(402));
        assert_eq!(count(&served.coalescer, "b").await, Some(2));
    }
}

#[test]
async fn oversized_and_malformed_requests_are_refused_alone() {
    let served = Served::start(|config| config.service.max_message = 4 << 20).await;
    let mut stub = stub(served.port).await;
    let many_ops = pb::Update { ops: vec![pb::Op::default(); 1_000_001], ..one("k", 0) };
    let nested = (0..60).fold(pb::Value::default(), |inner, _| pb::Value {
        kind: Some(pb::value::Kind::List(pb::List { items: vec![inner] })),
    });
    let refused = [
        (request([text("k", 5 << 20)]), Code::OutOfRange),
        (request(vec![pb::Update::default(); 10_001]), Code::InvalidArgument),
        (request([many_ops]), Code::InvalidArgument),
        (request([op("k", "deep", pb::op::Kind::Set(nested))]), Code::InvalidArgument),
        (pb::WriteRequest { ack: 9, ..request([one("k", 0)]) }, Code::InvalidArgument),
    ];
    for (request, code) in refused {
        assert_eq!(stub.write(request).await.unwrap_err().code(), code);
    }
    let nan = op(
        "k",
        "f",
        pb::op::Kind::Incr(pb::Value { kind: Some(pb::value::Kind::Float(f64::NAN)) }),
    );
    let updates = [nan, op("k", "f", pb::op::Kind::Unset(false)), one("k", 0)];
    assert_eq!(letters(stub.write(request(updates.clone())).await.unwrap().get_ref()), "iiA");
    assert_eq!(
        letters(
            stub.write(pb::WriteRequest { atomic: true, ..request(updates) })
                .await
                .unwrap()
                .get_ref()
        ),
        "iii"
    );
    let requests = [request([one("k", 0)]), request(vec![pb::Update::default(); 10_001])];
    let mut responses = stub.write_stream(stream::iter(requests)).await.unwrap().into_inner();
    assert_eq!(letters(&responses.message().await.unwrap().unwrap()), "A");
    assert_eq!(responses.message().await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(count(&served.coalescer, "k").await, Some(2));
}

#[test]
async fn the_resend_of_an_accepted_update_is_never_told_that_it_was_not() {
    let served = Served::start(|config| config.max_memory = 20_000).await;
    served.rig.sink.inject(|_| down());
    assert_eq!(streamed(served.port, produced([one("k", 2)])).await, "A");
    let fill =
        served.coalescer.with_max_wait(ms(0)).write_batch((0..200).map(|n| incr(n, 1))).await;
    assert!(fill.iter().any(Result::is_err));
    let resend = pb::WriteRequest {
        max_wait: Some(Default::default()),
        ..produced([one("new", 1), one("k", 2)])
    };
    assert_eq!(streamed(served.port, resend).await, "bD");
}

#[test(flavor = "multi_thread")]
async fn silent_connections_make_room_and_idle_ones_are_closed() {
    let service = Service::start("[service]\nmax_connections = 4\nidle_timeout = '3s'");
    let connect = |_| std::net::TcpStream::connect(service.address()).unwrap();
    let mut silent = Vec::from_iter((0..4).map(connect));
    silent[0].write_all(b"PRI * HTTP/2.0\r\n").unwrap();
    service.client().write(incr("k", 1)).await.unwrap();
    let (_sender, requests) = mpsc::unbounded();
    let mut idle = stub(service.port).await.write_stream(requests).await.unwrap().into_inner();
    silent.push(connect(0));
    assert!(idle.message().await.unwrap_err().message().contains("idle"));
    for mut socket in silent {
        socket.set_read_timeout(Some(ms(30_000))).unwrap();
        assert!(
            socket
                .read_to_end(&mut Vec::new())
                .err()
                .is_none_or(|it| it.kind() == std::io::ErrorKind::ConnectionReset)
        );
    }
}

#[test(flavor = "multi_thread")]
async fn it_takes_writes_with_the_store_down_and_on_sigterm_turns_unready_and_keeps_the_rest() {
    // A port that this test holds, and on which nothing answers.
    let store = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let toml = format!(
        "sink = 'redis://{}'\nstore_timeout = '200ms'\n[service]\ndrain_timeout = '3s'",
        store.local_addr().unwrap()
    );
    let mut service = Service::start(&toml);
    let health = HealthClient::new(channel(service.port).await);
    let status = async || {
        health.clone().check(HealthCheckRequest::default()).await.unwrap().into_inner().status()
    };
    service.client().write(incr("k", 1)).await.unwrap();
    assert_eq!((service.fetch("/readyz").0, status().await), (200, ServingStatus::Serving));
    service.terminate();
    until("it is unready", async || service.fetch("/readyz").0 == 503).await;
    assert_eq!((service.fetch("/healthz").0, status().await), (200, ServingStatus::NotServing));
    assert_eq!(
        stub(service.port).await.write(request([one("k", 0)])).await.unwrap_err().code(),
        Code::Unavailable
    );
    assert!(
        service.wait().success() && service.log().contains("1 record(s) are not stored yet"),
        "{}",
        service.log()
    );
    service.restart();
    assert_eq!(service.client().stats().await.unwrap().pending_records, 1);
}
