//! A record's list of the values that may have parts, and of the flushes that may yet change that.
//!
//! A value is listed before its first part is written, and until its last is removed. So whoever
//! comes after a crash finds all that is left. This file only decides: it does no I/O.

use coalescer_model::{
    Expiry, Flush, FlushId, Millis, Text,
    sink::{
        FENCE_KEPT_SECONDS, Snapshot,
        cells::{GRACE, NEVER, Stamp},
    },
};
use serde::{Deserialize, Serialize};

use super::manifest::{Large, Manifest};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    version: u32,
    pub stamp: Stamp,
    pub values: Vec<Listed>,
    holds: Vec<Hold>,
    /// Its own expiry. No part outlasts it.
    pub expires: Millis,
    /// Every part has that same expiry, and no change to one is under way.
    pub is_tidy: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    field: Text,
    #[serde(flatten)]
    pub manifest: Manifest,
}

/// A flush that may still apply. It keeps its own parts, and all parts until the latest deadline
/// that it could give the record.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    #[serde(flatten)]
    flush: FlushId,
    since: Millis,
    until: Millis,
}

impl Hold {
    /// `None` if the flush neither brings parts nor can make any live longer.
    pub fn of(flush: &Flush, large: &[Large], now: Millis) -> Option<Self> {
        let patch = flush.patch();
        let moves_expiry = !patch.delete && patch.pieces().any(|piece| !piece.is_timeless());
        let is_plain = !patch.asks() && patch.lapsed.is_none();
        let until = match patch.expiry {
            Expiry::At(at) | Expiry::IfNone(at) if is_plain => at.max(now).saturating_add(GRACE),
            _ => NEVER,
        };
        (moves_expiry || !large.is_empty()).then_some(Self { flush: flush.id(), since: now, until })
    }
}

/// Stamps follow the clock, so those of a new ledger are unlike any of the one before it.
pub fn next_stamp(last: Stamp, now: Millis) -> Stamp {
    last.saturating_add(1).max((now << 20) + fastrand::i64(0..1 << 20))
}

impl Ledger {
    pub fn new(now: Millis) -> Self {
        let (values, holds) = Default::default();
        let stamp = next_stamp(0, now);
        Self { version: VERSION, stamp, values, holds, expires: now + GRACE, is_tidy: true }
    }

    /// `None` if it is damaged, or of another version.
    pub fn parse(data: &[u8]) -> Option<Self> {
        serde_json::from_slice::<Self>(data).ok().filter(|ledger| ledger.version == VERSION)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.holds.is_empty()
    }

    pub fn list(&mut self, large: &[Large]) {
        for Large { field, manifest, .. } in large {
            if !self.lists(manifest) {
                self.values.push(Listed { field: field.clone(), manifest: *manifest });
            }
        }
    }

    pub fn lists(&self, manifest: &Manifest) -> bool {
        self.values.iter().any(|listed| listed.manifest == *manifest)
    }

    pub fn hold(&mut self, hold: Hold) {
        self.release(hold.flush);
        self.holds.push(hold);
    }

    pub fn release(&mut self, flush: FlushId) {
        self.holds.retain(|hold| hold.flush != flush);
    }

    /// The fields and the writers that [`judge`](Self::judge) must see.
    pub fn wanted(&self) -> (Vec<Text>, Vec<u64>) {
        let mut fields = Vec::from_iter(self.values.iter().map(|listed| listed.field.clone()));
        fields.sort_unstable();
        fields.dedup();
        (fields, self.holds.iter().map(|hold| hold.flush.writer).collect())
    }

    /// What it should be, given the record as it was after the ledger was read. A value is dropped
    /// once its flush can no longer apply and its field holds something else, which is for good.
    pub fn judge(&self, head: &Snapshot, now: Millis) -> Self {
        let mut next = self.clone();
        let oldest = now - FENCE_KEPT_SECONDS * 1000;
        next.holds.retain(|hold| !head.fence.covers(hold.flush) && hold.since > oldest);
        let is_stored = |listed: &Listed| {
            head.record.get(&*listed.field).and_then(Manifest::of) == Some(listed.manifest)
        };
        let is_held = |it: &Listed| next.holds.iter().any(|hold| hold.flush == it.manifest.flush);
        next.values.retain(|listed| is_stored(listed) || is_held(listed));
        let deadline = head.record.deadline.or(next.values.iter().any(is_stored).then_some(NEVER));
        let deadlines = next.holds.iter().map(|hold| hold.until).chain(deadline);
        next.expires = deadlines.max().unwrap_or(self.expires);
        next.is_tidy = true;
        next
    }
}
