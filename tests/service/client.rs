//! The Rust client.

use coalescer::{
    Ack, Client, Decimal, ErrorKind, Read, RecordId, Update, Value, config, sink::Outcome,
};
use futures::{StreamExt, future::join_all, stream};

use crate::{
    common::{
        faulty::{Fault, down},
        proxy::Proxy,
        service::Service,
        *,
    },
    rig::Served,
};

#[test]
async fn it_has_the_handles_methods() {
    let Served { client, coalescer, rig, .. } = Served::start(|config| config.window = HOUR).await;
    let id = RecordId::new("t", ("ann", 7));
    let update = || {
        Update::new(&id)
            .incr("sum", Decimal::new(10, 2))
            .add("tags", ["a"])
            .incr(("by", 5), 1)
            .ttl(HOUR)
            .id("i")
    };
    let results =
        client.write_batch([update(), update(), incr("k", 1).incr("n", 1), incr("k", 5)]).await;
    let results = Vec::from_iter(
        results.into_iter().map(|result| result.map(|it| it.duplicate).map_err(|it| it.kind())),
    );
    assert_eq!(results, [Ok(false), Ok(true), Err(ErrorKind::Invalid), Ok(false)]);
    let found =
        client.get_many([id.clone(), "absent".into()], &Read::default().fresh()).await.unwrap();
    assert_eq!(found, [coalescer.get(&id).await.unwrap(), None]);
    assert_eq!(
        client
            .get_with(&id, &Read::default().fields(["sum"]))
            .await
            .unwrap()
            .unwrap()
            .fields()
            .count(),
        1
    );

    assert_eq!(
        (client.take("k", "n", 3).await, client.take("k", "n", 3).await),
        (Ok(true), Ok(false))
    );
    assert_eq!(
        client.write(incr("k", 1).returning()).await.unwrap().value("n"),
        Some(&Value::Int(3))
    );
    let misfit = [incr("k", 1), Update::new(&id).incr("tags", 1)];
    assert_eq!(client.write_atomic(misfit).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(client.write_atomic([incr("k", 1), incr("l", 1)]).await.unwrap().len(), 2);
    client.flush().await.unwrap();
    assert_eq!(rig.sink.stored("k").await, Some(4));

    for _ in 0..2 {
        client.write(Update::new("k").append("n", [1])).await.unwrap();
        client.flush().await.unwrap();
    }
    assert_eq!(client.dead_letters(0, 9).await.unwrap(), coalescer.dead_letters(0, 2));
    client.retry_dead_letters(&[1]).await.unwrap();
    client.drop_dead_letters(&[2]).await.unwrap();
    assert_eq!(client.drop_dead_letters(&[2]).await.unwrap_err().kind(), ErrorKind::Invalid);
    client.shutdown(HOUR).await.unwrap();
    assert_eq!(client.write(incr("k", 1)).await.unwrap_err().kind(), ErrorKind::Closed);
    let (mut told, own) = (client.stats().await.unwrap(), coalescer.stats());
    // The call itself holds some.
    assert!(told.memory_by_holder.keys().eq(own.memory_by_holder.keys()));
    told.memory_by_holder = own.memory_by_holder.clone();
    assert_eq!(told, own);
    assert_eq!(client.top().await.unwrap().writes[0].record, "k".into());
}

#[test]
async fn long_batches_and_large_updates_keep_their_order() {
    let Served { client, rig: _rig, .. } = Served::start(|_| ()).await;
    let big = |len| Update::new("k").set("big", "x".repeat(len)).append("order", [-1]);
    let updates = (0..25_000)
        .map(|n| if n == 9000 { big(9 << 20) } else { Update::new("k").append("order", [n]) });
    assert!(client.write_batch(updates).await.iter().all(Result::is_ok));
    let expected = (0..25_000).map(|n| Value::Int(if n == 9000 { -1 } else { n }));
    assert!(
        client.get("k").await.unwrap().unwrap().get("order")
            == Some(&Value::List(expected.collect()))
    );
    assert!(client.write(big(17 << 20)).await.unwrap_err().to_string().contains("16 MiB"));
}

#[test(flavor = "multi_thread")]
async fn cut_connections_and_kills_count_each_update_once() {
    let mut service = Service::start("window = '5ms'");
    let proxy = Proxy::start(0, service.port).await;
    let client = Client::to([format!("127.0.0.1:{}", proxy.port)]).unwrap();
    client.write(Update::new("k").set("stock", 500)).await.unwrap();
    proxy.cut_one_in(15);
    let writer = async |(client, ack): (Client, Ack)| {
        let mut granted = 0;
        for _ in 0..50 {
            assert!(!client.with_ack(ack).write(incr("k", 1)).await.unwrap().duplicate);
            granted += i64::from(client.take("k", "stock", 1).await.unwrap());
        }
        granted
    };
    let writers = join_all(
        (0..16).map(|n| tokio::spawn(writer((client.clone(), [Ack::Durable, Ack::Stored][n % 2])))),
    );
    let direct = service.client();
    for round in 1..=5 {
        let written = async || direct.get("k").await.unwrap().unwrap().int("n");
        until("more are written", async || written().await >= Some(round * 100)).await;
        service.restart();
    }
    assert_eq!(writers.await.into_iter().map(Result::unwrap).sum::<i64>(), 500);
    let record = client.get("k").await.unwrap().unwrap();
    assert_eq!(
        (record.int("n"), record.int("stock"), proxy.cuts() > 0),
        (Some(800), Some(0), true)
    );
}

#[test]
async fn callers_held_back_on_one_record_stall_no_other_on_the_same_client() {
    let Served { client, rig, coalescer, .. } =
        Served::start(|config| config.max_record_memory = 10_000).await;
    rig.sink
        .inject(|flush| (*flush.record() == "hot".into()).then_some(Fault::Answer(Outcome::Busy)));
    let append = |n: i64| Update::new("hot").append("order", [n]).set("pad", "x".repeat(6000));
    let (held, stored) = (client.clone(), client.with_ack(Ack::Stored));
    let held = tokio::spawn(async move { held.write_batch((0..6).map(append)).await });
    let waiting = tokio::spawn(async move { stored.write(incr("hot", 1)).await });
    until("the record is full", async || {
        coalescer.stats().busy > 0 && coalescer.stats().refused > 9
    })
    .await;
    assert_eq!(client.try_write(append(9)).await.unwrap_err().kind(), ErrorKind::RecordFull);
    let long =
        [append(9)].into_iter().chain((0..5000).map(|_| incr("other", 1))).chain([append(9)]);
    let results = client.with_max_wait(ms(0)).write_batch(long).await;
    assert_eq!(Vec::from_iter((0..5002).filter(|&n| results[n].is_err())), [0, 5001]);
    // More abandoned calls than the stream's window holds.
    for _ in 0..17_000 {
        let stored = client.with_ack(Ack::Stored);
        tokio::select! { biased; _ = stored.write(incr("hot", 1)) => {}, () = tokio::task::yield_now() => {} }
    }
    client.with_ack(Ack::Stored).write(incr("other", 1)).await.unwrap();
    assert!(!held.is_finished() && !waiting.is_finished());
    let others = async {
        loop {
            client.write(incr("other", 1)).await.unwrap();
        }
    };
    let target = coalescer_client::target::Target::from(client.clone());
    tokio::select! {
        () = others => {}
        drained = target.drain(ms(300), |_| ()) => assert_eq!(drained.unwrap_err().kind(), ErrorKind::TimedOut),
    }
    rig.sink.heal();
    assert!(held.await.unwrap().iter().all(Result::is_ok) && waiting.await.unwrap().is_ok());
    assert_eq!(fields(&coalescer, "hot").await["order"], json("[0,1,2,3,4,5]"));
}

/// With little room, a few of a large call's updates are left to be resent.
#[test(flavor = "multi_thread")]
async fn large_and_small_calls_of_many_tasks_count_once_through_cuts_and_a_full_buffer() {
    let served = Served::start(|config| config.max_memory = 40_000).await;
    let proxy = Proxy::start(0, served.port).await;
    let client = Client::to([format!("127.0.0.1:{}", proxy.port)]).unwrap();
    proxy.cut_one_in(6);
    let writer = async |client: Client, task: i64| {
        for round in 0..48 {
            let keys = (0..if round % 2 == 0 { 40 } else { 20 }).map(|key| 100 * task + key);
            let results = client.write_batch(keys.map(|key| incr(key, 1))).await;
            assert_eq!(results.into_iter().find_map(Result::err), None);
        }
    };
    let writers = join_all((0..8).map(|task| tokio::spawn(writer(client.clone(), task)))).await;
    writers.into_iter().for_each(Result::unwrap);
    for key in (0..8).flat_map(|task| (0..40).map(move |key| 100 * task + key)) {
        assert_eq!(count(&served.coalescer, key).await, Some(if key % 100 < 20 { 48 } else { 24 }));
    }
    assert!(proxy.cuts() > 0 && served.coalescer.stats().refused > 0);
}

#[test]
async fn it_gives_up_with_an_error_that_says_whether_the_update_may_have_been_accepted() {
    let served = Served::start(|_| ()).await;
    served.rig.sink.inject(|_| down());
    let (proxy, mut settings) = (Proxy::start(0, served.port).await, config::Client::default());
    (settings.servers, settings.retry_for) = (vec![format!("127.0.0.1:{}", proxy.port)], ms(200));
    let client = Client::new(&settings).unwrap();
    client.write(incr("k", 1)).await.unwrap();
    proxy.cut_one_in(1);
    assert_eq!(client.write(incr("k", 1)).await.unwrap_err().kind(), ErrorKind::InDoubt);
    assert_eq!(client.write(incr("k", 1)).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(count(&served.coalescer, "k").await, Some(2));
}

#[test]
async fn each_record_goes_to_one_instance_whatever_the_order_of_the_addresses() {
    let all = [Served::start(|_| ()).await, Served::start(|_| ()).await];
    let [a, b] = all.each_ref().map(|served| format!("127.0.0.1:{}", served.port));
    let clients = [Client::to([&a, &b]).unwrap(), Client::to([&b, &a]).unwrap()];
    for client in &clients {
        assert!(client.write_batch((0..100).map(|n| incr(n, 1))).await.iter().all(Result::is_ok));
    }
    let records = clients[0].get_many(0..100, &Read::default()).await.unwrap();
    assert!(records.into_iter().all(|record| record.unwrap().int("n") == Some(2)));
    assert!(all.iter().all(|served| served.coalescer.stats().accepted > 40));
    assert_eq!(
        (
            clients[0].stats().await.unwrap().accepted,
            clients[0].top().await.unwrap().writes[0].share > 0.009
        ),
        (200, true)
    );
    assert_eq!(
        clients[0].write_atomic((0..100).map(|n| incr(n, 1))).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[test]
async fn a_call_that_is_polled_no_more_holds_up_no_other() {
    let all = [Served::start(|_| ()).await, Served::start(|_| ()).await];
    let client = Client::to(all.each_ref().map(|it| format!("127.0.0.1:{}", it.port))).unwrap();
    // The first call asks whether these are a cluster.
    let mut left = std::pin::pin!(client.write_atomic([incr("k", 1)]));
    assert!(futures::poll!(&mut left).is_pending());
    client.write_atomic([incr("k", 2)]).await.unwrap();
    assert_eq!(client.get("k").await.unwrap().unwrap().int("n"), Some(2));
}

#[test]
async fn a_run_of_equal_updates_fares_as_it_does_embedded() {
    let Served { client, coalescer, rig: _rig, .. } = Served::start(|it| it.window = HOUR).await;
    let runs = |table: &str| {
        let new = |key: &str| Update::new(key).table(table);
        let runs = [
            (new("hot").incr("n", 3), 2500),
            (new("hot").incr("n", -1), 7),
            (new("wide").incr("n", i64::MAX / 2), 3),
            (new("wide").incr("n", i64::MIN / 2), 3),
            (new("once").incr("n", 1).id("i"), 3),
            (new("list").append("n", [1]), 3),
            (new("list").incr("n", 1), 3),
            (new("hot").table("(batches)").incr("n", 1), 3),
        ];
        Vec::from_iter(runs.into_iter().flat_map(|(it, times)| std::iter::repeat_n(it, times)))
    };
    let told = |results: Vec<coalescer::Result<coalescer::Receipt>>| {
        Vec::from_iter(results.into_iter().map(|it| it.map_err(|why| why.kind())))
    };
    let served = told(client.write_batch(runs("served")).await);
    assert_eq!(served, told(coalescer.write_batch(runs("embedded")).await));
    assert_eq!(served.iter().filter(|it| it.is_err()).count(), 6);
    coalescer.flush().await.unwrap();
    let get = async |table, key| coalescer.get(RecordId::new(table, key)).await.unwrap().unwrap();
    for key in ["hot", "wide", "once", "list"] {
        assert_eq!(get("served", key).await, get("embedded", key).await);
    }
    assert_eq!(get("served", "hot").await.int("n"), Some(7493));
}

/// The replies that wait in the buffer are more than HTTP/2 lets a connection have by default.
#[test]
async fn a_loop_over_buffered_reads_of_large_records_can_call() {
    let served = Served::start(|_| {}).await;
    let client = &served.client;
    client.write(incr("large", 1).set("text", "x".repeat(1 << 20))).await.unwrap();
    let read = async || client.get("large").await.unwrap().unwrap().int("n");
    let mut reads = stream::iter(0..16).map(|_| read()).buffered(12);
    while let Some(buffered) = reads.next().await {
        assert_eq!((buffered, read().await), (Some(1), Some(1)));
        client.write(incr("small", 1)).await.unwrap();
    }
}
