//! Reads, alone, shared and cached. Each takes several steps, and must show the record as it was
//! at some moment among them.

use std::sync::Arc;

use fastrand::Rng;

use super::{
    model::{BY_FIELD, MIXED, Model},
    store::Store,
};
use crate::{
    Record, RecordId,
    buffer::{Buffer, Capture, Lookup, Now},
    sink::Snapshot,
};

struct Read {
    record: RecordId,
    /// A shared read captures when it ends.
    capture: Option<Capture>,
    accepted_before: usize,
    snapshot: Option<Snapshot>,
}

#[derive(Default)]
pub struct Reads(Vec<Read>);

impl Reads {
    pub fn step(
        &mut self,
        buffer: &mut Buffer,
        store: &Store,
        model: &Model,
        rng: &mut Rng,
        now: Now,
    ) -> Result<(), String> {
        let new = |record, capture| Read {
            record,
            capture,
            accepted_before: model.0.len(),
            snapshot: None,
        };
        let chosen = rng.usize(..=self.0.len());
        let mut read = match self.0.get_mut(chosen) {
            None => {
                let mut due =
                    Vec::from_iter(buffer.refreshes(now).into_iter().map(|lead| lead.record));
                due.sort();
                self.0.extend(due.into_iter().map(|record| new(record, None)));
                let record =
                    RecordId::new(if rng.bool() { MIXED } else { BY_FIELD }, rng.i64(0..3));
                match buffer.look_up(&record, rng.u8(..4) == 0, now) {
                    Lookup::Held(held, capture) => Read {
                        snapshot: Some(Arc::unwrap_or_clone(held)),
                        ..new(record, Some(capture))
                    },
                    Lookup::Alone(capture) => {
                        self.0.push(new(record, Some(capture)));
                        return Ok(());
                    }
                    Lookup::Wait(_, lead) => {
                        self.0.extend(lead.map(|_| new(record, None)));
                        return Ok(());
                    }
                }
            }
            Some(Read { record, snapshot: snapshot @ None, .. }) => {
                *snapshot = Some(store.snapshot(record));
                return Ok(());
            }
            Some(_) => self.0.swap_remove(chosen),
        };
        let snapshot = read.snapshot.unwrap();
        let view = match read.capture {
            Some(capture) => Some((Arc::new(snapshot), capture)),
            None => {
                // Readers may have joined up to now.
                read.accepted_before = model.0.len();
                buffer.finish_read(&read.record, Some((snapshot, 100)), now)
            }
        };
        let Some(found) =
            view.and_then(|(held, capture)| capture.overlay(Arc::unwrap_or_clone(held), 0))
        else {
            return Ok(());
        };
        let is_it = |state: &Record| {
            if &*read.record.table == MIXED {
                *state == found
            } else {
                state.get("a") == found.get("a")
            }
        };
        if !model.states(&read.record, read.accepted_before).iter().any(is_it) {
            return Err(format!("a read of {} gave {found:?}", read.record));
        }
        Ok(())
    }
}
