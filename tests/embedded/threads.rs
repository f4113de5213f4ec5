//! Large calls from many threads, which merge side by side.

use std::time::Duration;

use coalescer::{Coalescer, ErrorKind, Update, Value};

use crate::common::*;

const RECORDS: i64 = 64;
const CALLERS: i64 = 6;
const CALLS: i64 = 40;

/// Each call appends its own number to every record. A misfit is an increment of that list.
async fn write_from_threads(coalescer: &Coalescer, has_misfits: bool) {
    let caller = |caller: i64| {
        let (coalescer, runtime) = (coalescer.clone(), tokio::runtime::Handle::current());
        let write = async move {
            for call in 0..CALLS {
                let append = |key: i64| Update::new(key).append("calls", [call * CALLERS + caller]);
                let has_misfit = has_misfits && call % 4 == 0;
                let misfit = has_misfit.then(|| Update::new(call).incr("calls", 1));
                let all = (0..RECORDS).map(append).chain(misfit);
                let mut results = coalescer.write_batch(all).await;
                if has_misfit {
                    assert_eq!(results.pop().unwrap().unwrap_err().kind(), ErrorKind::Invalid);
                }
                assert!(results.iter().all(Result::is_ok), "{results:?}");
            }
        };
        tokio::task::spawn_blocking(move || runtime.block_on(write))
    };
    futures::future::try_join_all(Vec::from_iter((0..CALLERS).map(caller))).await.unwrap();
}

/// The one order in which every record has seen the calls.
async fn order(coalescer: &Coalescer) -> Vec<i64> {
    let mut lists = Vec::new();
    for key in 0..RECORDS {
        let record = coalescer.get(key).await.unwrap().unwrap();
        let Some(Value::List(calls)) = record.get("calls") else { panic!("{record:?}") };
        lists.push(Vec::from_iter(calls.iter().map(|call| call.as_i64().unwrap())));
    }
    lists.dedup();
    assert_eq!(lists.len(), 1, "{lists:?}");
    for caller in 0..CALLERS {
        let own = lists[0].iter().copied().filter(|call| call % CALLERS == caller);
        assert!(own.eq((0..CALLS).map(|call| call * CALLERS + caller)));
    }
    lists.remove(0)
}

#[test]
async fn the_journal_has_the_calls_in_the_order_of_their_merges() {
    let data = tempfile::tempdir().unwrap();
    let open = || Coalescer::builder(data.path()).window(HOUR).open();
    let coalescer = open().await.unwrap();
    write_from_threads(&coalescer, true).await;
    let merged = order(&coalescer).await;
    let stats = coalescer.stats();
    assert_eq!((stats.accepted as i64, stats.store_writes), (RECORDS * CALLERS * CALLS, 0));
    let copy = tempfile::tempdir().unwrap();
    std::fs::create_dir(copy.path().join("journal")).unwrap();
    for file in std::fs::read_dir(data.path().join("journal")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join("journal").join(file.file_name())).unwrap();
    }
    assert_eq!(order(&Coalescer::open(copy.path()).await.unwrap()).await, merged);
}

#[test]
async fn flushes_between_the_calls_lose_none_and_repeat_none() {
    let data = tempfile::tempdir().unwrap();
    let coalescer = Coalescer::builder(data.path()).window(Duration::from_millis(1));
    let coalescer = coalescer.open().await.unwrap();
    write_from_threads(&coalescer, false).await;
    coalescer.flush().await.unwrap();
    order(&coalescer).await;
    assert_eq!(coalescer.stats().pending_records, 0);
}
