//! Lets the lone increments of one counter, from many connections, merge as one pipeline would.
//!
//! While some are on their way to the journal, the next ones gather. A counter never waits for another.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::BuildHasher,
    sync::Arc,
};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Front, Step,
    merge::{self, Leave},
    op::{self, Amount, Op},
    reply::Reply,
    wire::{Flow, Gone},
};
use crate::handle::Unsynced;

const LEAVE: Leave = Leave { transactions: false, least_to_ask: 0 };

/// Gets its step back, and whether that was tried among others.
type Waiter = (Step, oneshot::Sender<(Step, bool)>);

#[derive(Default)]
pub struct Pool {
    /// A counter is here for as long as a task serves it.
    waiting: Mutex<HashMap<u64, Vec<Waiter>, RandomState>>,
    hasher: RandomState,
}

impl Pool {
    fn counter(&self, step: &Step) -> Option<u64> {
        let Step::One(command) = step else { return None };
        let Op::Add(kind, field, amount) = op::read(command, 0)?.ok()? else { return None };
        let is_whole = matches!(amount, Amount::Whole(_));
        Some(self.hasher.hash_one((command.word(1), kind as u8, field, is_whole)))
    }

    fn take(&self, counter: u64) -> Option<Vec<Waiter>> {
        let mut waiting = self.waiting.lock();
        let Entry::Occupied(mut entry) = waiting.entry(counter) else { return None };
        if entry.get().is_empty() {
            entry.remove();
            return None;
        }
        Some(std::mem::take(entry.get_mut()))
    }
}

/// Puts a durable reply in place of the step if it merges. Says whether a try of its own is of use.
pub async fn merge(front: &Arc<Front>, step: &mut Step) -> Flow<bool> {
    let Some(counter) = front.pool.counter(step) else { return Ok(true) };
    let (sender, receiver) = oneshot::channel();
    let waiter = (std::mem::replace(step, Step::Ready(Reply::OK)), sender);
    let is_first = match front.pool.waiting.lock().entry(counter) {
        Entry::Occupied(mut entry) => {
            entry.get_mut().push(waiter);
            false
        }
        Entry::Vacant(entry) => {
            entry.insert(vec![waiter]);
            true
        }
    };
    if is_first {
        tokio::spawn(serve(front.clone(), counter));
    }
    let had_company;
    (*step, had_company) = receiver.await.map_err(|_| Gone)?;
    // Another's amount may be why it has not merged.
    Ok(had_company && matches!(step, Step::One(_)))
}

async fn serve(front: Arc<Front>, counter: u64) {
    while let Some(waiters) = front.pool.take(counter) {
        let (mut steps, senders): (Vec<_>, Vec<_>) = waiters.into_iter().unzip();
        let (mut unsynced, had_company) = (Unsynced::default(), steps.len() > 1);
        merge::merge(&front, &mut unsynced, &mut steps, LEAVE).await;
        if front.coalescer.sync(&mut unsynced).await.is_ok() {
            let replies = senders.into_iter().zip(steps);
            replies.for_each(|(sender, step)| _ = sender.send((step, had_company)));
        }
    }
}
