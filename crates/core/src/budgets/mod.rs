//! What one engine holds of the [`Account`], and which of its writers may take more.
//!
//! All but a sixteenth goes to whoever comes first. Of that reserve, a share may hold only half of
//! what is still free. So a share that does not drain never takes the last, however many there are.
//!
//! Seals and dead letters take memory that no writer has waited for. They count against the common
//! part, but never against the reserve, and each has a bound of its own.

mod line;

use crate::{
    Settings,
    account::{Divided, Holder, Reserved, Tally},
    shares::{PerShare, Share},
};
pub use line::{Cap, Line, Waiter};

/// Whatever memory holds, a share may have one record sealed for each this many bytes of the cap.
const BYTES_PER_SEAL: u64 = 128 << 10;
const FEWEST_SEALS: u64 = 256;
const FEWEST_SEALS_OF_A_SHARD: u64 = 16;

#[derive(Default)]
struct Usage {
    bytes: u64,
    sealed: u32,
    is_unpublished: bool,
}

pub struct Budgets {
    pub line: Line,
    ledger: Ledger,
    /// Its parts of the account, as of the last [`publish`](Self::publish).
    pending: Reserved,
    letters: Reserved,
    seals: Tally,
    unread: Tally,
    unpublished: Vec<Share>,
    /// The most that calls in the partitions can add to the records.
    promised: u64,
    sure_seals: u64,
    /// In a cluster, the letters of every shard must find room after a takeover.
    kept_for_letters: u64,
}

/// The counts, apart from the line so that one can be read while the other moves.
pub struct Ledger {
    memory: Divided,
    records: u64,
    /// What sealing has added to `records`.
    seals: u64,
    outside: Outside,
    shares: PerShare<Usage>,
    /// Growth since the windows were last cut short.
    unhurried: u64,
}

/// What the account held besides this engine's records, at the last look.
#[derive(Clone, Copy, Default)]
struct Outside {
    /// The records of other engines, and the seals among them.
    records: u64,
    seals: u64,
    letters: u64,
    /// What no flush frees, such as ids and connections.
    rest: u64,
    /// What is left for those who wait elsewhere.
    claimed: u64,
    /// Likewise, for records that are still in a log.
    for_unread: u64,
}

impl Ledger {
    #[inline]
    fn used(&self) -> u64 {
        let Outside { records, letters, rest, claimed, for_unread, .. } = self.outside;
        self.records + records + letters + rest + claimed + for_unread
    }

    /// What counts against the reserve.
    #[inline]
    fn admitted(&self) -> u64 {
        let Outside { records, seals, rest, .. } = self.outside;
        self.records - self.seals + records.saturating_sub(seals) + rest
    }

    /// What would be left if all were stored and the letters gone.
    #[inline]
    fn lasting(&self) -> u64 {
        self.outside.rest + self.outside.claimed
    }

    /// What writers can still take.
    fn free(&self) -> u64 {
        let reserve = self.memory.0.saturating_sub(self.admitted()).min(self.memory.reserve());
        self.memory.0.saturating_sub(self.used()).max(reserve)
    }

    /// `besides` is what the share has in other engines, and its table in dead letters.
    #[inline]
    pub fn fits(&self, share: Share, besides: u64, bytes: u64, ahead: u64) -> bool {
        let admitted = self.admitted();
        let own = self.shares[share].bytes + besides;
        self.memory.admits(admitted, own, bytes, ahead + self.used() - admitted)
            || self.used() + ahead == self.lasting()
    }

    pub fn is_half_full(&self) -> bool {
        self.used() > self.memory.0 / 2
    }

    /// What records from a log may take of the common part, and what a table may hold of the reserve.
    pub fn room_for_log(&self) -> (u64, u64) {
        let used = self.used() - self.outside.for_unread;
        (self.memory.common().saturating_sub(used), self.memory.entitlement(self.admitted()))
    }

    pub fn is_alone(&self) -> bool {
        self.outside.records == 0
    }
}

impl Budgets {
    pub fn new(settings: &Settings) -> Self {
        let (account, memory) = (&settings.account, Divided(settings.max_memory));
        let (outside, shares) = Default::default();
        let seals = (memory.0 / BYTES_PER_SEAL).max(FEWEST_SEALS) / u64::from(settings.log.shards);
        let mut budgets = Self {
            line: Line::default(),
            ledger: Ledger { memory, records: 0, seals: 0, outside, shares, unhurried: 0 },
            pending: account.open(Holder::Pending),
            letters: account.open(Holder::Letters),
            seals: account.seals.tally(),
            unread: account.unread.tally(),
            unpublished: Vec::new(),
            promised: 0,
            sure_seals: seals.max(FEWEST_SEALS_OF_A_SHARD),
            kept_for_letters: settings.log.shard.map_or(0, |_| account.cap(Holder::Letters)),
        };
        budgets.look();
        budgets
    }

    #[inline]
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Takes what the others hold now.
    #[inline]
    pub fn look(&mut self) {
        let account = self.pending.account();
        let (records, letters) = (account.held(Holder::Pending), account.drawn_by(Holder::Letters));
        let before = (self.ledger.used(), self.ledger.admitted());
        self.ledger.outside = Outside {
            records: records - self.pending.bytes(),
            seals: self.seals.others(),
            letters,
            rest: account.drawn().saturating_sub(records + letters),
            claimed: account.claimed() + self.kept_for_letters.saturating_sub(letters),
            for_unread: if self.unread.all() > 0 { self.ledger.memory.0 / 8 } else { 0 },
        };
        if self.ledger.used() < before.0 || self.ledger.admitted() < before.1 {
            self.line.ease();
        }
    }

    /// Tells the account what the records take now, and `tell` what each changed share does.
    #[inline]
    pub fn publish(&mut self, mut tell: impl FnMut(Share, u64)) {
        for share in self.unpublished.drain(..) {
            let usage = &mut self.ledger.shares[share];
            usage.is_unpublished = false;
            tell(share, usage.bytes);
        }
        self.seals.set(self.ledger.seals);
        self.pending.resize(self.ledger.records + self.promised);
    }

    #[inline]
    pub fn promised(&self) -> u64 {
        self.promised
    }

    #[inline]
    pub fn set_promised(&mut self, bytes: u64) {
        self.promised = bytes;
    }

    /// For records that are being read from the log, and are in no share yet.
    pub fn set_replayed(&mut self, bytes: u64) {
        self.pending.resize(self.ledger.records + bytes);
        self.look();
    }

    pub fn set_has_unread(&mut self, has_unread: bool) {
        self.unread.set(has_unread.into());
        self.look();
    }

    pub fn call(&mut self, mut fits: impl FnMut(&Ledger, Cap, u64, u64) -> bool) {
        self.line.call(|cap, bytes, ahead| fits(&self.ledger, cap, bytes, ahead));
    }

    /// What this engine's records and dead letters take.
    #[inline]
    pub fn memory(&self) -> u64 {
        self.ledger.records + self.letters.bytes()
    }

    #[inline]
    pub fn records(&self) -> u64 {
        self.ledger.records
    }

    pub fn is_unused(&self, share: Share) -> bool {
        let is_awaited = |is_large| self.line.has_queue(Cap::Memory { share, is_large });
        self.ledger.shares[share].bytes == 0 && !is_awaited(false) && !is_awaited(true)
    }

    /// Whether nobody waits, and memory would be half empty with so many more bytes.
    pub fn is_far_from_cap(&self, bytes: u64) -> bool {
        self.line.waiting() == 0 && self.ledger.used() + bytes <= self.ledger.memory.0 / 2
    }

    /// What a writer of this many bytes waits for.
    #[inline]
    pub fn cap_for(&self, share: Share, bytes: u64) -> Cap {
        Cap::Memory { share, is_large: bytes > self.ledger.memory.reserve() / 8 }
    }

    #[inline]
    fn grow(&mut self, share: Share, growth: i64) {
        let usage = &mut self.ledger.shares[share];
        usage.bytes = usage.bytes.saturating_add_signed(growth);
        self.ledger.records = self.ledger.records.saturating_add_signed(growth);
        if !std::mem::replace(&mut usage.is_unpublished, true) {
            self.unpublished.push(share);
        }
    }

    #[inline]
    pub fn charge(&mut self, share: Share, growth: i64) {
        self.grow(share, growth);
        self.ledger.unhurried += growth.max(0) as u64;
        if growth < 0 {
            self.line.ease();
        }
    }

    /// Counts a seal. That empties the record's open patch, so its waiting writers may fit.
    #[inline]
    pub fn seal(&mut self, share: Share, growth: u64) {
        self.grow(share, growth as i64);
        self.ledger.shares[share].sealed += 1;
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
        u64::from(shares[share].sealed) < self.sure_seals
            || self.ledger.used() <= memory.0 - memory.reserve() / 2
    }

    pub fn set_letters(&mut self, bytes: u64) {
        self.letters.resize(bytes);
        self.look();
        self.line.ease();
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
            && (left <= self.ledger.lasting() || left + bytes <= self.ledger.memory.common())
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
        let _ids = budgets.pending.account().try_take(Holder::Ids, 6 << 20).unwrap();
        budgets.look();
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
