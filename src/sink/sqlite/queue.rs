//! Batches that wait for the one connection go in one transaction, and so share its sync.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Link, batch};
use crate::{
    model::{Flush, Outcome},
    sink::{sql::Mappings, support::failed},
};

/// Other programs' writes wait for a whole transaction, so past this many flushes none joins.
const FLUSHES: usize = 4000;

type Caller = oneshot::Sender<Vec<Outcome>>;

#[derive(Default)]
pub struct Queue(Mutex<VecDeque<(Vec<Flush>, Caller)>>);

impl Queue {
    pub async fn write(
        &self,
        flushes: &[Flush],
        link: &Link,
        mappings: &Arc<Mappings>,
    ) -> Vec<Outcome> {
        let (caller, mut answer) = oneshot::channel();
        self.join(flushes.to_vec(), caller);
        let answer = loop {
            let turn = tokio::select! {
                biased;
                answer = &mut answer => break answer,
                turn = link.turn() => turn,
            };
            let (all, callers) = self.take();
            if callers.is_empty() {
                drop(turn);
                break answer.await;
            }
            let (sent, mappings) = (all.clone(), mappings.clone());
            let written = turn.run(move |db| batch::write(db, &mappings, &sent)).await;
            let mut outcomes = written.unwrap_or_else(|error| failed(&error, &all)).into_iter();
            for (count, caller) in callers {
                let _ = caller.send(outcomes.by_ref().take(count).collect());
            }
        };
        let lost = || Outcome::InDoubt("SQLite: the transaction was abandoned".into());
        answer.unwrap_or_else(|_| vec![lost(); flushes.len()])
    }

    fn join(&self, flushes: Vec<Flush>, caller: Caller) {
        let mut waiting = self.0.lock();
        waiting.retain(|(_, caller)| !caller.is_closed());
        waiting.push_back((flushes, caller));
    }

    /// The first batches as one, and their callers, each with its number of flushes.
    fn take(&self) -> (Arc<[Flush]>, Vec<(usize, Caller)>) {
        let (mut all, mut callers, mut waiting) = (Vec::new(), Vec::new(), self.0.lock());
        waiting.retain(|(_, caller)| !caller.is_closed());
        while let Some((flushes, caller)) = waiting.pop_front_if(|_| all.len() < FLUSHES) {
            callers.push((flushes.len(), caller));
            all.extend(flushes);
        }
        (all.into(), callers)
    }
}
