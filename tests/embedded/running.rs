//! The engine's own thread and tasks, and several engines in one process.

use std::{
    error::Error as _,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use coalescer::{
    Ack, Api, Coalescer, ErrorKind, RecordId, Result, Update,
    sink::{Flush, Outcome, Sink, Snapshot, async_trait},
};

use crate::common::{faulty::*, *};

#[test]
async fn a_loop_of_buffered_writes_lets_other_tasks_run() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await.with_ack(Ack::Buffered);
    tokio::spawn(async { HAS_RUN.store(true, SeqCst) });
    for _ in 0..1000 {
        coalescer.write(incr("k", 1)).await.unwrap();
    }
    assert!(HAS_RUN.load(SeqCst));
}

/// Panics where only the flushing task calls it.
pub struct Panicking;

#[async_trait]
impl Sink for Panicking {
    fn name(&self) -> String {
        "panicking".into()
    }

    async fn write(&self, _: &[Flush]) -> Vec<Outcome> {
        Vec::new()
    }

    async fn read(&self, _: &RecordId, _: &[u64]) -> Result<Snapshot> {
        Ok(Snapshot::default())
    }

    fn shard(&self, _: &RecordId) -> u16 {
        panic!("injected")
    }
}

#[test]
async fn a_panic_in_the_flushing_task_fails_the_handle_and_the_probes() {
    let (data, any) = (tempfile::tempdir().unwrap(), "127.0.0.1:0".parse().unwrap());
    let builder = Coalescer::builder(data.path())
        .sink(Panicking)
        .with(|it| (it.service.listen, it.service.http) = (any, any));
    let server = coalescer::Server::open(builder).await.unwrap();
    let (coalescer, http) = (server.coalescer().clone(), server.http_address());
    tokio::spawn(server.run(std::future::pending()));
    coalescer.write(incr("k", 1)).await.unwrap();
    let errors =
        [coalescer.flush().await.unwrap_err(), coalescer.write(incr("k", 1)).await.unwrap_err()];
    assert!(
        errors.iter().all(|error| error.to_string().contains("a panic broke off")),
        "{errors:?}"
    );
    for path in ["/readyz", "/healthz"] {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let (mut socket, mut reply) =
            (tokio::net::TcpStream::connect(http).await.unwrap(), String::new());
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        socket.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with("HTTP/1.0 503"), "{reply}");
    }
    assert_eq!(coalescer.shutdown(HOUR).await.unwrap_err(), errors[0]);
    assert_eq!(coalescer::repair::verify(data.path()).unwrap().pending_records, 1);
}

#[test]
fn a_handle_that_outlives_its_runtime_refuses_writes() {
    let rig = Rig::new();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let coalescer = runtime().block_on(rig.open(HOUR));
    let refusal = runtime().block_on(coalescer.write(incr("k", 1))).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Closed);
}

#[test]
async fn engines_side_by_side_share_the_sink_and_the_cap_on_memory() {
    let (rig, data) = (Rig::new(), tempfile::tempdir().unwrap());
    let first = rig.builder(ms(1)).max_memory(1 << 20).open().await.unwrap();
    let second = first.open_beside(data.path()).await.unwrap();
    let big = |key: u32| incr(key, 1).set("text", "x".repeat(50_000));
    let (pause, keys) = (rig.sink.writes.write().await, AtomicU32::new(0));
    while first.with_max_wait(ms(200)).write(big(keys.load(SeqCst))).await.is_ok() {
        keys.fetch_add(1, SeqCst);
    }
    assert_eq!(second.try_write(big(100)).unwrap_err().kind(), ErrorKind::BufferFull);
    let mut waiting = Box::pin(second.write(big(100)));
    assert!(futures::poll!(&mut waiting).is_pending());
    drop(pause);
    waiting.await.unwrap();
    for engine in [&first as &dyn Api, &second] {
        engine.shutdown(HOUR).await.unwrap();
    }
    assert_eq!([rig.sink.stored(0).await, rig.sink.stored(100).await], [Some(1); 2]);
    assert_eq!(
        (first.stats().store_writes, second.stats().store_writes),
        (keys.into_inner().into(), 1)
    );
}

#[test]
async fn increments_that_are_folded_in_a_batch_fare_as_they_would_alone() {
    let rig = Rig::new();
    let coalescer = rig.open(HOUR).await;
    coalescer.write(Update::new("top").set("n", i64::MAX - 2)).await.unwrap();
    let batch = [
        incr("top", 1),
        incr("k", 1),
        incr("top", 1),
        incr("k", 2),
        incr("top", 1),
        Update::new("k").min("n", 0),
        incr("k", 4),
    ];
    let results = coalescer.write_batch(batch).await;
    assert_eq!(
        Vec::from_iter(results.iter().map(Result::is_ok)),
        [true, true, true, true, false, true, true]
    );
    drop(coalescer);
    let coalescer = rig.open(HOUR).await;
    assert_eq!(
        [count(&coalescer, "top").await, count(&coalescer, "k").await],
        [Some(i64::MAX), Some(4)]
    );
}

#[test]
async fn an_error_keeps_its_source() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Coalescer::open(file.path()).await.unwrap_err();
    let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::NotADirectory);
}
