//! A flush that stops at each of its steps: for good, or while another instance goes on.

use std::{future::poll_fn, pin::Pin, task::Poll};

use coalescer::{RecordId, Update, Value, sink::Outcome};

use super::store::{PART, Store, TOML, Witness, record, text};
use crate::{
    common::{
        HOUR,
        replicated::*,
        servers::{Redis, RedisCluster},
        until,
    },
    sender::{Sender, is_unavailable},
};

fn version(number: u32) -> Value {
    text(number, 2 * PART + 1000)
}

/// Lets a call go on until it has waited for the store this many times. Says whether it has ended.
async fn advance<F: Future + ?Sized>(call: &mut Pin<Box<F>>, mut steps: u32) -> bool {
    poll_fn(|context| match call.as_mut().poll(context) {
        Poll::Ready(_) => Poll::Ready(true),
        Poll::Pending if steps == 0 => Poll::Ready(false),
        Poll::Pending => {
            steps -= 1;
            Poll::Pending
        }
    })
    .await
}

type Change = fn(Update) -> Update;

/// What a record starts with, a change to it, and the version that it then holds.
fn cases() -> [(Change, Change, Option<u32>); 8] {
    let lasting: Change = |it| it.set("body", version(1));
    let fleeting: Change = |it| it.set("body", version(1)).ttl(5 * HOUR);
    [
        (|it| it.incr("n", 1), |it| it.set("body", version(2)), Some(2)),
        (lasting, |it| it.set("body", version(2)).ttl(5 * HOUR), Some(2)),
        (lasting, |it| it.set_if_absent("body", version(2)), Some(1)),
        (lasting, |it| it.unset("body"), None),
        (fleeting, |it| it.delete(), None),
        (fleeting, |it| it.ttl(9 * HOUR), Some(1)),
        (fleeting, |it| it.never_expire(), Some(1)),
        (lasting, |it| it.ttl_if_none(5 * HOUR), Some(1)),
    ]
}

/// A sink that has its connections, so that every step is one of the flush.
async fn connected(store: &Store, id: &RecordId) -> Sender {
    let mut sender = Sender::new(&store.url(), TOML);
    assert_eq!(sender.send(Update::new(id).unset("none")).await, Outcome::Applied);
    sender
}

pub async fn a_resend_finishes_what_a_crash_left(store: Store) {
    let (mut witness, id) = (Witness::new(&store), record());
    let (mut crashing, restarted) = (connected(&store, &id).await, connected(&store, &id).await);
    let mut crashes = 0;
    for (start, change, expected) in cases() {
        for steps in 0.. {
            witness.send(start(Update::new(&id))).await;
            let before = witness.body(&id).await;
            let flush = [crashing.seal(change(Update::new(&id)).incr("flushes", 1))];
            let has_ended = advance(&mut crashing.sink.write(&flush), steps).await;
            let (between, after) = (witness.body(&id).await, expected.map(version));
            assert!(between == before || between == after, "step {steps}");

            assert_eq!(restarted.sink.write(&flush).await, [Outcome::Applied]);
            assert!(witness.body(&id).await == after, "step {steps}");
            let stored = restarted.sink.read(&id, &[]).await.unwrap().record;
            assert_eq!(stored.int("flushes"), Some(1));
            witness.assert_tidy(&id).await;
            witness.delete(&id).await;
            crashes += u32::from(!has_ended);
            // Replies that are there before it looks let a flush end in fewer steps.
            if has_ended && steps >= 4 {
                break;
            }
        }
    }
    assert!(crashes >= 24, "only {crashes} flushes were broken off");
}

/// As when a shard's old owner wakes up after the new one has sent the same flush, and the next.
pub async fn a_late_copy_changes_nothing(store: Store) {
    let (mut witness, id) = (Witness::new(&store), record());
    let (mut late, other) = (connected(&store, &id).await, connected(&store, &id).await);
    // How far the copy gets after it wakes up.
    for more in [3, 4, u32::MAX] {
        for steps in 0.. {
            let flush = [late.seal(Update::new(&id).set("body", version(1)))];
            let mut copy = late.sink.write(&flush);
            if advance(&mut copy, steps).await {
                witness.delete(&id).await;
                break;
            }
            assert_eq!(other.sink.write(&flush).await, [Outcome::Applied]);
            witness.send(Update::new(&id).set("body", version(2))).await;
            let has_ended = advance(&mut copy, more).await;
            drop(copy);
            assert!(witness.body(&id).await == Some(version(2)), "step {steps}");
            if !has_ended {
                // What it has left is listed, or about to expire.
                witness.send(Update::new(&id).delete()).await;
                let soon = coalescer::Timestamp::now().as_second() + 3700;
                assert!(store.cells().await.iter().all(|&at| at < soon), "step {steps}");
                assert_eq!(other.sink.write(&flush).await, [Outcome::Applied]);
            }
            witness.assert_tidy(&id).await;
            witness.delete(&id).await;
        }
    }
}

pub async fn two_instances_may_meet_at_any_step(store: Store) {
    let (mut witness, id) = (Witness::new(&store), record());
    let mut slow = connected(&store, &id).await;
    let write: Change = |it| it.set("body", version(2));
    let pairs: [(Change, Change, &[Option<u32>]); 6] = [
        (write, |it| it.set("body", version(3)), &[Some(2), Some(3)]),
        (write, |it| it.delete(), &[Some(2), None]),
        (write, |it| it.never_expire(), &[Some(2)]),
        (|it| it.ttl(3 * HOUR), |it| it.never_expire(), &[Some(1)]),
        (|it| it.ttl(9 * HOUR), |it| it.set("body", version(3)), &[Some(3)]),
        (|it| it.unset("body").ttl(3 * HOUR), |it| it.set("body", version(3)), &[None, Some(3)]),
    ];
    for (first, second, results) in pairs {
        let mut seen = Vec::new();
        for steps in 0.. {
            witness.send(Update::new(&id).set("body", version(1)).ttl(5 * HOUR)).await;
            let flush = [slow.seal(first(Update::new(&id)))];
            let mut call = Box::pin(async {
                // On Aerospike, a write after a read is busy if another came between.
                while slow.sink.write(&flush).await != [Outcome::Applied] {}
            });
            let has_ended = advance(&mut call, steps).await;
            witness.send(second(Update::new(&id))).await;
            witness.body(&id).await;
            if !has_ended {
                call.await;
            }
            let body = witness.body(&id).await;
            let result = results.iter().find(|result| result.map(version) == body);
            seen.push(*result.expect("one of the two comes last"));
            witness.assert_tidy(&id).await;
            witness.delete(&id).await;
            if has_ended {
                break;
            }
        }
        assert!(results.iter().all(|result| seen.contains(result)), "{seen:?}");
    }
}

#[test]
#[ignore = "needs Redis"]
async fn a_slot_may_move_at_any_step() {
    let store = Store::redis_cluster().await;
    let Store::Cluster(RedisCluster(nodes)) = &store else { panic!() };
    let (mut witness, id) = (Witness::new(&store), RecordId::new("docs", "k"));
    let (mut sender, slot) =
        (connected(&store, &id).await, nodes[0].run::<u16>("CLUSTER KEYSLOT docs:k"));
    for steps in 0.. {
        witness.send(Update::new(&id).set("body", version(1))).await;
        let flush = [sender.seal(Update::new(&id).set("body", version(2)).ttl(5 * HOUR))];
        let mut call = sender.sink.write(&flush);
        let has_ended = advance(&mut call, steps).await;

        let keys =
            |node: &Redis| node.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 999"));
        let place = nodes.iter().position(|node| !keys(node).is_empty()).unwrap();
        let [source, target, third] = [0, 1, 2].map(|next| &nodes[(place + next) % 3]);
        let [from, to] = [source, target].map(|node| node.run::<String>("CLUSTER MYID"));
        target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from}"));
        source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to}"));
        let migrate = |key: &String| {
            source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port))
        };
        keys(source).iter().step_by(2).for_each(migrate);
        if !has_ended {
            call.await;
        }
        keys(source).iter().for_each(migrate);
        for node in [target, source, third] {
            node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to}"));
        }

        let between = witness.body(&id).await;
        assert!([1, 2].map(|n| Some(version(n))).contains(&between), "step {steps}");
        assert_eq!(sender.sink.write(&flush).await, [Outcome::Applied]);
        assert!(witness.body(&id).await == Some(version(2)), "step {steps}");
        witness.assert_tidy(&id).await;
        witness.delete(&id).await;
        if has_ended {
            break;
        }
    }
}

#[test]
#[ignore = "needs Redis"]
async fn no_manifest_is_written_before_the_replicas_have_its_parts() {
    let mut old = master(&[]);
    let new = replica(old.port, &[]);
    let sentinel = Sentinel::start(old.port, "");
    sentinel.await_replicas(1);
    let toml = format!("redis.wait_replicas = 1\n{TOML}");
    let (mut sender, id) = (Sender::new(&sentinel.url(), &toml), RecordId::new("docs", "k"));
    assert_eq!(sender.send(Update::new(&id).set("body", version(1))).await, Outcome::Applied);
    let manifest: String = old.run("HGET docs:k body");

    let flush = [sender.seal(Update::new(&id).set("body", text(2, 20 * PART)))];
    let mut call = sender.sink.write(&flush);
    while new.run::<Vec<String>>("KEYS *~parts:*").len() < 5 {
        assert!(!advance(&mut call, 1).await);
    }
    cut_off(&new);
    let outcome = call.await.remove(0);
    assert!(is_unavailable(&outcome, "0 of the 1 replicas"), "{outcome:?}");
    assert_eq!(old.run::<String>("HGET docs:k body"), manifest);

    old.kill();
    link_again(&new);
    until("the replica is master", async || info(&new, "role:") == "master").await;
    let _next = replica(new.port, &[]);
    let store = Store::Redis(new);
    let witness = Witness::new(&store);
    assert!(witness.body(&id).await == Some(version(1)));
    until("it is stored", async || sender.sink.write(&flush).await == [Outcome::Applied]).await;
    assert!(witness.body(&id).await == Some(text(2, 20 * PART)));
    witness.assert_tidy(&id).await;
}
