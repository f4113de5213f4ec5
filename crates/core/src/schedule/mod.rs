//! When each record is sent, and with which others.

mod ages;
mod conflicts;
mod gate;
mod lanes;
mod order;
mod rate;
mod timers;

use crate::{
    Micros, Settings,
    pauses::Pauses,
    records::{Pending, Phase, Slot},
    shares::Share,
};
pub use ages::{Ages, Aside};
pub use conflicts::{Conflicts, Parked, Ruling};
pub use lanes::{Call, LaneId, Lanes, Load, Tally, Track};
pub use order::sort_by_key;
pub use rate::Rate;
pub use timers::Timers;

pub struct Schedule {
    pub timers: Timers,
    pub ages: Ages,
    pub lanes: Lanes,
    pub conflicts: Conflicts,
    pub pauses: Pauses,
    rng: fastrand::Rng,
}

impl Schedule {
    pub fn new(settings: &Settings, seed: u64) -> Self {
        Self {
            timers: Timers::default(),
            ages: Ages::default(),
            lanes: Lanes::new(settings, seed),
            conflicts: Conflicts::default(),
            pauses: Pauses::default(),
            rng: fastrand::Rng::with_seed(!seed),
        }
    }

    /// Has the record wait for the end of its window.
    #[inline]
    pub fn gather(&mut self, pending: &mut Pending, slot: Slot) {
        pending.phase = Phase::Gathering;
        if pending.has_open() && self.ages.is_hurried(pending.since) {
            pending.due = 0;
        }
        self.timers.set_window(pending.due, slot);
    }

    /// Sends the record's flush again without delay.
    pub fn resend(&mut self, pending: &mut Pending, slot: Slot) {
        pending.phase = Phase::Flushing;
        self.timers.set_backoff(0, slot);
    }

    /// Sends a flush again that was set aside.
    pub fn bring_back(&mut self, pending: &mut Pending, slot: Slot, why: Aside) {
        self.ages.bring_back(pending.share, pending.unstored_since(), why);
        self.resend(pending, slot);
    }

    pub fn set_aside(&mut self, pending: &Pending, why: Aside) {
        self.ages.set_aside(pending.share, pending.unstored_since(), why);
    }

    /// Whether the store keeps failing to take what this share has pending.
    pub fn is_stalled(&self, share: Share, now: Micros) -> bool {
        self.lanes.is_stalled(share, self.ages.oldest_of(share), now)
    }

    /// Sends the record's flush again after half of `wait` to all of it.
    pub fn back_off(&mut self, slot: Slot, wait: Micros, now: Micros) {
        let until = now + self.rng.u64(wait / 2..=wait);
        self.timers.set_backoff(until.next_multiple_of((wait / 32).max(1)), slot);
    }

    /// Ends every window now. Everything accepted so far has a stamp below the one returned.
    pub fn hurry(&mut self) -> Micros {
        self.timers.hurry();
        self.ages.hurry()
    }
}
