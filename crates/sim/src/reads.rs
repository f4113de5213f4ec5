//! Reads, alone, shared and cached. Each takes several steps, and must show the record as it was
//! at some moment among them.

use std::sync::Arc;

use coalescer_core::{Capture, Core, Now};
use coalescer_engine::{Ended, Lookup, SharedReads};
use coalescer_model::{Config, Flush, Outcome, Record, RecordId, sink::Snapshot};
use fastrand::Rng;
use tokio::sync::watch::{Receiver, Sender};

use crate::{
    model::{BY_FIELD, MIXED, Model},
    sabotage::Verdict,
    store::Store,
};

enum Stage {
    /// It has its capture, and has not looked for a snapshot yet.
    Captured,
    Waiting(Receiver<Ended>),
    Read(Snapshot),
}

struct Read {
    record: RecordId,
    capture: Capture,
    accepted_before: usize,
    stage: Stage,
}

/// A store read that others wait for.
struct SharedRead {
    record: RecordId,
    result: Sender<Ended>,
    snapshot: Option<Snapshot>,
}

pub struct Reads {
    cache: SharedReads,
    own: Vec<Read>,
    shared: Vec<SharedRead>,
}

impl Reads {
    pub fn new(config: &Config) -> Self {
        Self {
            cache: SharedReads::new(
                &config.reads,
                &coalescer_core::Settings::new(config, String::new()),
            ),
            own: Vec::new(),
            shared: Vec::new(),
        }
    }

    pub fn answered(&mut self, flushes: &[Flush], outcomes: &[Outcome], core: &Core, now: Now) {
        flushes.iter().zip(outcomes).for_each(|(flush, outcome)| {
            self.cache.answered(flush, outcome, core.view().settings(), now)
        });
    }

    pub fn step(
        &mut self,
        core: &mut Core,
        store: &Store,
        model: &Model,
        rng: &mut Rng,
        now: Now,
    ) -> Verdict {
        self.step_shared(core, store, rng, now);
        let chosen = rng.usize(..=self.own.len());
        let Some(Read { record, stage, .. }) = self.own.get_mut(chosen) else {
            let record = RecordId::new(if rng.bool() { MIXED } else { BY_FIELD }, rng.i64(0..2));
            let Ok(capture) = core.reading().capture(&record) else { return Ok(()) };
            self.own.push(Read {
                record,
                capture,
                accepted_before: model.accepted.len(),
                stage: Stage::Captured,
            });
            return Ok(());
        };
        let snapshot = match stage {
            Stage::Captured if rng.u8(..4) == 0 => {
                *stage = Stage::Read(store.snapshot(record));
                return Ok(());
            }
            Stage::Captured => {
                *stage = match self.cache.look_up(record, 0.0, now) {
                    Lookup::Held(held) => Stage::Read(Arc::unwrap_or_clone(held)),
                    Lookup::Wait(ended, result) => {
                        self.shared.extend(result.map(|result| SharedRead {
                            record: record.clone(),
                            result,
                            snapshot: None,
                        }));
                        Stage::Waiting(ended)
                    }
                };
                return Ok(());
            }
            Stage::Waiting(ended) => match ended.borrow().clone() {
                None => return Ok(()),
                Some(snapshot) => snapshot.unwrap().map(Arc::unwrap_or_clone),
            },
            Stage::Read(snapshot) => Some(std::mem::take(snapshot)),
        };
        let Read { record, capture, accepted_before, .. } = self.own.swap_remove(chosen);
        let Some(found) = snapshot.and_then(|snapshot| capture.overlay(snapshot, 0).ok()) else {
            return Ok(());
        };
        let is_it = |state: &Record| {
            if &*record.table == MIXED { *state == found } else { state.get("a") == found.get("a") }
        };
        let is_right = model.untraced.contains(&record)
            || model.states(&record, accepted_before).iter().any(is_it);
        is_right.then_some(()).ok_or_else(|| format!("a read of {record} gave {found:?}"))
    }

    fn step_shared(&mut self, core: &Core, store: &Store, rng: &mut Rng, now: Now) {
        let chosen = rng.usize(..=self.shared.len());
        match self.shared.get_mut(chosen) {
            None => {
                let mut due = self.cache.refreshes(now);
                due.sort_by(|a, b| a.0.cmp(&b.0));
                self.shared.extend(due.into_iter().map(|(record, result)| SharedRead {
                    record,
                    result,
                    snapshot: None,
                }));
            }
            Some(SharedRead { record, snapshot: snapshot @ None, .. }) => {
                *snapshot = Some(store.snapshot(record))
            }
            Some(_) => {
                let SharedRead { record, result, snapshot } = self.shared.swap_remove(chosen);
                result.send_replace(Some(Ok(self.cache.finish(
                    &record,
                    snapshot.zip(Some(100)),
                    core.view().settings(),
                    now,
                ))));
            }
        }
    }
}
