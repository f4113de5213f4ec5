//! Who holds how much memory, and who may take more.
//!
//! All but a sixteenth goes to whoever comes first. Of that reserve, a share may hold only half of
//! what is still free. So a share that does not drain never takes the last, however many there are.
//!
//! Seals and dead letters take memory that no writer has waited for. They count against the common
//! part, but never against the reserve, and each has a bound of its own.

mod line;

use crate::{
    Settings,
    shares::{PerShare, Share},
};
pub use line::{Cap, Line, Waiter};

/// Whatever memory holds, a share may have one record sealed for each this many bytes of the cap.
const BYTES_PER_SEAL: u64 = 128 << 10;
const FEWEST_SEALS: u64 = 256;

/// A cap whose last sixteenth is kept for those who hold little.
#[derive(Clone, Copy)]
pub struct Divided(pub u64);

impl Divided {
    pub fn reserve(self) -> u64 {
        self.0 / 16
    }

    pub fn common(self) -> u64 {
        self.0 - self.reserve()
    }

    /// Whether one who holds `own` of `used` may take `bytes`, and leave `ahead` for others.
    #[inline]
    pub fn admits(self, used: u64, own: u64, bytes: u64, ahead: u64) -> bool {
        used + ahead + bytes <= self.common()
            || used + ahead == 0
            || own + bytes <= self.0.saturating_sub(used).min(self.reserve()) / 2
    }
}

#[derive(Default)]
struct Usage {
    bytes: u64,
    sealed: u32,
}

pub struct Budgets {
    pub line: Line,
    ledger: Ledger,
}

/// The counts, apart from the line so that one can be read while the other moves.
pub struct Ledger {
    memory: Divided,
    max_letters: u64,
    records: u64,
    /// What sealing has added to `records`.
    seals: u64,
    letters: u64,
    /// What other engines under the same cap hold.
    elsewhere: u64,
    /// What it takes to find the ids that are on disk.
    ids: u64,
    shares: PerShare<Usage>,
    /// Growth since the windows were last cut short.
    unhurried: u64,
}

impl Ledger {
    /// Letters from before a cap was lowered must not lock everyone out.
    #[inline]
    fn used(&self) -> u64 {
        self.records + self.letters.min(self.max_letters) + self.elsewhere + self.ids
    }

    /// What counts against the reserve.
    #[inline]
    fn admitted(&self) -> u64 {
        self.records - self.seals + self.elsewhere + self.ids
    }

    /// What writers can still take.
    fn free(&self) -> u64 {
        let reserve = self.memory.0.saturating_sub(self.admitted()).min(self.memory.reserve());
        self.memory.0.saturating_sub(self.used()).max(reserve)
    }

    /// `letters` are those of the share's table.
    #[inline]
    pub fn fits(&self, share: Share, letters: u64, bytes: u64, ahead: u64) -> bool {
        let admitted = self.admitted();
        let own = self.shares[share].bytes + letters;
        // No flush frees what the ids take, so nobody waits for that alone.
        self.memory.admits(admitted, own, bytes, ahead + self.used() - admitted)
            || self.used() + ahead == self.ids
    }

    pub fn is_half_full(&self) -> bool {
        self.used() > self.memory.0 / 2
    }
}

impl Budgets {
    pub fn new(settings: &Settings) -> Self {
        let ledger = Ledger {
            memory: Divided(settings.max_memory),
            max_letters: settings.max_letters,
            records: 0,
            seals: 0,
            letters: 0,
            elsewhere: 0,
            ids: 0,
            shares: PerShare::default(),
            unhurried: 0,
        };
        Self { line: Line::default(), ledger }
    }

    #[inline]
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn call(&mut self, mut fits: impl FnMut(&Ledger, Cap, u64, u64) -> bool) {
        self.line.call(|cap, bytes, ahead| fits(&self.ledger, cap, bytes, ahead));
    }

    /// What this engine's records and dead letters take.
    #[inline]
    pub fn memory(&self) -> u64 {
        self.ledger.records + self.ledger.letters
    }

    pub fn is_unused(&self, share: Share) -> bool {
        let is_awaited = |is_large| self.line.has_queue(Cap::Memory { share, is_large });
        self.ledger.shares[share].bytes == 0 && !is_awaited(false) && !is_awaited(true)
    }

    /// What a writer of this many bytes waits for.
    #[inline]
    pub fn cap_for(&self, share: Share, bytes: u64) -> Cap {
        Cap::Memory { share, is_large: bytes > self.ledger.memory.reserve() / 8 }
    }

    #[inline]
    pub fn charge(&mut self, share: Share, growth: i64) {
        let Ledger { records, shares, unhurried, .. } = &mut self.ledger;
        let own = &mut shares[share].bytes;
        *own = own.saturating_add_signed(growth);
        *records = records.saturating_add_signed(growth);
        *unhurried += growth.max(0) as u64;
        if growth < 0 {
            self.line.ease();
        }
    }

    /// Counts a seal. That empties the record's open patch, so its waiting writers may fit.
    #[inline]
    pub fn seal(&mut self, share: Share, growth: u64) {
        let usage = &mut self.ledger.shares[share];
        usage.bytes += growth;
        usage.sealed += 1;
        self.ledger.records += growth;
        self.ledger.seals += growth;
        self.line.ease();
    }

    #[inline]
    pub fn unseal(&mut self, share: Share, growth: u64, weight: u64) {
        self.ledger.shares[share].sealed -= 1;
        self.ledger.seals -= growth;
        self.charge(share, -(weight as i64));
    }

    pub fn sealed(&self, share: Share) -> u32 {
        self.ledger.shares[share].sealed
    }

    /// Seals that the store does not answer may take half of the reserve.
    pub fn may_seal(&self, share: Share) -> bool {
        let Ledger { memory, shares, .. } = &self.ledger;
        u64::from(shares[share].sealed) < (memory.0 / BYTES_PER_SEAL).max(FEWEST_SEALS)
            || self.ledger.used() <= memory.0 - memory.reserve() / 2
    }

    pub fn set_letters(&mut self, bytes: u64) {
        self.ledger.letters = bytes;
        self.line.ease();
    }

    /// Ids from before a cap was lowered must not lock everyone out.
    pub fn set_ids(&mut self, bytes: u64) {
        self.ledger.ids = bytes.min(self.ledger.memory.0 / 2);
        self.line.ease();
    }

    #[inline]
    pub fn set_elsewhere(&mut self, bytes: u64) {
        if bytes < std::mem::replace(&mut self.ledger.elsewhere, bytes) {
            self.line.ease();
        }
    }

    /// Whether memory is short, and enough of it is gathering for shorter windows to matter. What
    /// a stuck table holds is no reason to stop merging for the others.
    #[inline]
    pub fn wants_hurry(&self) -> bool {
        let ledger = &self.ledger;
        ledger.used() > ledger.memory.0 / 4 * 3 && ledger.unhurried > ledger.free() / 4
    }

    /// Whether these bytes might fit once what is gathering has been stored.
    pub fn would_hurry_help(&self, bytes: u64) -> bool {
        let left = self.ledger.used().saturating_sub(self.ledger.unhurried);
        self.ledger.unhurried > 0
            && (left <= self.ledger.ids || left + bytes <= self.ledger.memory.common())
    }

    pub fn hurried(&mut self) {
        self.ledger.unhurried = 0;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn budgets() -> Budgets {
        let mut config = coalescer_model::Config::default();
        config.max_memory = 16 << 20;
        Budgets::new(&Settings::new(&config, String::new()))
    }

    #[test]
    fn ten_shares_that_fill_up_in_turn_leave_room_for_another() {
        let mut budgets = budgets();
        for share in 0..10 {
            while budgets.ledger().fits(share, 0, 1000, 0) {
                budgets.charge(share, 1000);
            }
        }
        assert!((15 << 20..16 << 20).contains(&budgets.memory()));
        assert!(budgets.ledger().fits(10, 0, 8000, 0));
    }

    #[test]
    fn the_seals_of_a_stuck_table_do_not_end_the_windows_of_others() {
        let mut budgets = budgets();
        budgets.charge(0, 15 << 20);
        budgets.seal(0, 1 << 20);
        budgets.hurried();
        budgets.charge(1, 1000);
        assert!(!budgets.wants_hurry());
        budgets.charge(1, 300_000);
        assert!(budgets.wants_hurry());
    }

    #[test]
    fn a_large_update_does_not_wait_for_the_memory_that_ids_hold() {
        let mut budgets = budgets();
        budgets.set_ids(6 << 20);
        assert!(budgets.ledger().fits(0, 0, 12 << 20, 0));
        budgets.charge(1, 1000);
        assert!(!budgets.ledger().fits(0, 0, 12 << 20, 0) && budgets.would_hurry_help(12 << 20));
    }

    #[test]
    fn waiters_are_called_in_order_and_only_when_they_fit() {
        let mut budgets = budgets();
        budgets.charge(1, 15 << 20);
        let [large, small] = [1 << 20, 1000]
            .map(|bytes| budgets.line.join(Cap::Memory { share: 1, is_large: false }, bytes, None));
        let mut free = |bytes: i64| {
            budgets.charge(1, -bytes);
            budgets.call(|ledger, _, bytes, ahead| ledger.fits(1, 0, bytes, ahead));
            [&large, &small].map(|waiter| waiter.called().now_or_never().is_some())
        };
        assert_eq!(free(500_000), [false, false]);
        assert_eq!(free((1 << 20) - 500_000), [true, false]);
        assert_eq!(free(1000), [true, true]);
        assert_eq!(budgets.line.memory_ahead(), (1 << 20) + 1000);
        assert!(budgets.line.leave(&large) && budgets.line.leave(&small));
        assert_eq!(budgets.line.memory_ahead(), 0);
    }
}
