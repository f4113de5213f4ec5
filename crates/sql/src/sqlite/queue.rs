//! A table's batches that wait for the one connection go in one transaction, and so share its sync.
//!
//! Other tables' batches stay apart, so that a table which hangs or fails takes none with it.

use std::sync::Arc;

use coalescer_model::{Flush, Outcome, sink::failed};
use coalescer_support::fetch::Rooms;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Link, batch};
use crate::shared::Mappings;

/// Other programs' writes wait for a whole transaction, so past this many flushes none joins.
const FLUSHES: usize = 4000;
/// No other program writes the embedded store, and the more flushes, the fewer pages each.
const EMBEDDED_FLUSHES: usize = 64_000;

struct Waiting {
    /// The sink's node of its first record.
    node: u64,
    flushes: Vec<Flush>,
    rooms: Rooms,
    caller: oneshot::Sender<Vec<Outcome>>,
}

#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Vec<Waiting>>,
    /// Held until all callers of a transaction have their answers.
    turn: tokio::sync::Mutex<()>,
}

impl Queue {
    pub async fn write(
        &self,
        flushes: &[Flush],
        link: &Link,
        mappings: &Arc<Mappings>,
    ) -> Vec<Outcome> {
        let node = flushes.first().map_or(0, |flush| mappings.node(&flush.record().table));
        let (caller, mut answer) = oneshot::channel();
        self.join(Waiting { node, flushes: flushes.to_vec(), rooms: Rooms::current(), caller });
        let answer = loop {
            let _turn = tokio::select! {
                biased;
                answer = &mut answer => break answer.ok(),
                turn = self.turn.lock() => turn,
            };
            match answer.try_recv() {
                Err(oneshot::error::TryRecvError::Empty) => {}
                answer => break answer.ok(),
            }
            let most = if link.is_private { EMBEDDED_FLUSHES } else { FLUSHES };
            let mut batches = self.take(node, most);
            let counts = Vec::from_iter(batches.iter().map(|it| it.flushes.len()));
            let all = batches.iter_mut().flat_map(|it| std::mem::take(&mut it.flushes));
            let all = Arc::new(Vec::from_iter(all));
            let (sent, mappings) = (all.clone(), mappings.clone());
            let rooms = Rooms::from_iter(batches.iter().map(|it| &it.rooms));
            let written =
                link.run(move |db| rooms.enter(|| batch::write(db, &mappings, &sent))).await;
            let mut outcomes = written.unwrap_or_else(|error| failed(&error, &all)).into_iter();
            for (Waiting { caller, .. }, count) in batches.into_iter().zip(counts) {
                let _ = caller.send(outcomes.by_ref().take(count).collect());
            }
        };
        // The turn has to reach the next transaction before these callers settle, or SQLite idles.
        tokio::task::yield_now().await;
        let lost = || Outcome::InDoubt("SQLite: the transaction was abandoned".into());
        answer.unwrap_or_else(|| vec![lost(); flushes.len()])
    }

    fn join(&self, batch: Waiting) {
        let mut waiting = self.waiting.lock();
        waiting.retain(|it| !it.caller.is_closed());
        waiting.push(batch);
    }

    fn take(&self, node: u64, most: usize) -> Vec<Waiting> {
        let mut count = 0;
        let joins = |it: &mut Waiting| {
            let joins = it.node == node && count < most && !it.caller.is_closed();
            count += if joins { it.flushes.len() } else { 0 };
            joins
        };
        self.waiting.lock().extract_if(.., joins).collect()
    }
}
