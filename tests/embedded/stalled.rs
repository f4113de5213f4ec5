//! Calls that are polled no more, as in a buffered stream or a stopped event loop, hold up no others.

use std::pin::pin;

use coalescer::{Builder, Coalescer, Config, Read, Record, RecordId, Result, Update};
use futures::{FutureExt, StreamExt, future::join_all, poll, stream};
use tokio::task::JoinSet;

use crate::common::{
    faulty::{Rig, down},
    *,
};

#[test]
async fn a_loop_over_buffered_reads_can_read() {
    let data = tempfile::tempdir().unwrap();
    let coalescer = Coalescer::open(data.path()).await.unwrap();
    coalescer.write_batch((0..8).map(|key| incr(key, 1))).await;
    coalescer.flush().await.unwrap();
    let mut reads = stream::iter(0..8).map(|key| count(&coalescer, key)).buffered(4);
    while let Some(buffered) = reads.next().await {
        assert_eq!((buffered, count(&coalescer, 0).await), (Some(1), Some(1)));
    }
}

/// Each call is polled once more in each round, so it stalls at every point where it waits.
#[test]
async fn no_call_that_goes_to_the_store_holds_up_a_read() {
    let data = tempfile::tempdir().unwrap();
    let path = data.path().join("app.db");
    let table = "CREATE TABLE posts (id INTEGER PRIMARY KEY, n INTEGER NOT NULL DEFAULT 0)";
    rusqlite::Connection::open(&path).unwrap().execute_batch(table).unwrap();
    let posts = "tables.posts = { key = ['id'], on_missing = 'create' }";
    let toml = format!("sink = 'sqlite://{}'\n{posts}", path.display());
    let mut config = Config::from_toml(&toml).unwrap();
    config.data = data.path().into();
    let coalescer = Builder::from(config).open().await.unwrap();
    let (post, held) = (RecordId::new("posts", 1), Read::default().held());
    coalescer.write(incr(&post, 1)).await.unwrap();
    let n = |read: Result<Option<Record>>| read.unwrap()?.int("n");
    let calls = (0..4).flat_map(|_| {
        let unknown_column = Update::new(&post).incr("m", 1);
        [
            coalescer.get(&post).map(|it| assert_eq!(n(it), Some(1))).boxed(),
            coalescer.get_with(&post, &held).map(|it| assert_eq!(n(it), Some(0))).boxed(),
            coalescer.write(unknown_column).map(|it| assert!(it.is_err())).boxed(),
        ]
    });
    // These keep the connection taken, so that each call has to stand in line for it.
    let mut readers = JoinSet::new();
    for (coalescer, post) in vec![(coalescer.clone(), post.clone()); 4] {
        readers.spawn(async move { while coalescer.get(&post).await.is_ok() {} });
    }
    count(&coalescer, &post).await;
    let mut calls = pin!(join_all(calls));
    while poll!(&mut calls).is_pending() {
        assert_eq!(count(&coalescer, &post).await, Some(1));
    }
}

#[test]
async fn writers_whose_turn_has_come_do_not_keep_the_room() {
    let rig = Rig::new();
    let mut config = Config::default();
    (config.data, config.max_memory) = (rig.data.path().into(), 4 << 20);
    let coalescer = Builder::from(config).shared_sink(rig.sink.clone()).open().await.unwrap();
    let large = |key: i64| incr(key, 1).set("text", "x".repeat(100_000));
    rig.sink.inject(|_| down());
    let (impatient, mut keys) = (coalescer.with_max_wait(ms(0)), 0..);
    while impatient.write(large(keys.next().unwrap())).await.is_ok() {}
    // Together they need more than there is.
    let mut stalled = Vec::from_iter((-60..0).map(|key| coalescer.write(large(key)).boxed()));
    assert!(stalled.iter_mut().all(|write| write.now_or_never().is_none()));

    rig.sink.heal();
    coalescer.with_max_wait(ms(60_000)).write(large(1000)).await.unwrap();
    assert!(join_all(stalled).await.iter().all(Result::is_ok));
    coalescer.flush().await.unwrap();
    for key in -60..0 {
        assert_eq!(rig.sink.stored(key).await, Some(1));
    }
}
