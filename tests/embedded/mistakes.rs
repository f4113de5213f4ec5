//! A caller's or a sink's mistake changes nothing.

use std::sync::Arc;

use coalescer::{
    ErrorKind, RecordId, Result, Timestamp,
    sink::{Flush, Outcome, Sink, Snapshot, async_trait},
};

use crate::common::{faulty::*, *};

#[test]
async fn another_update_under_a_known_id_is_refused_also_after_a_restart() {
    let rig = Rig::new();
    let pay = |amount, seconds: u32| {
        let seen = Timestamp::from_second(seconds.into()).unwrap();
        incr("k", amount).set("seen", seen).ttl(HOUR * seconds).id("payment")
    };
    rig.open(HOUR).await.write(pay(100, 1)).await.unwrap();
    let coalescer = rig.open(HOUR).await;
    assert!(coalescer.write(pay(100, 2)).await.unwrap().duplicate);
    assert_eq!(coalescer.write(pay(-70, 1)).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(count(&coalescer, "k").await, Some(100));
}

struct Panics(Arc<Faulty>);

#[async_trait]
impl Sink for Panics {
    fn name(&self) -> String {
        self.0.name()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        self.0.write(flushes).await
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.0.read(record, writers).await
    }

    fn node(&self, record: &RecordId) -> u64 {
        assert_ne!(*record, "bad".into());
        0
    }
}

#[test]
async fn a_sink_that_panics_under_the_lock_leaves_no_half_of_a_call() {
    let rig = Rig::new();
    let coalescer = rig.builder(HOUR).sink(Panics(rig.sink.clone())).open().await.unwrap();
    coalescer.write(incr("k", 1)).await.unwrap();
    let caller = coalescer.clone();
    let call =
        tokio::spawn(async move { caller.write_batch([incr("k", 10), incr("bad", 1)]).await });
    assert!(call.await.unwrap_err().is_panic());
    assert_eq!(coalescer.write(incr("k", 100)).await.unwrap_err().kind(), ErrorKind::Closed);
    drop(coalescer);
    assert_eq!(count(&rig.open(HOUR).await, "k").await, Some(1));
}
