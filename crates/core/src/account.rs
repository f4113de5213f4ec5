//! The one account of a process's memory.
//!
//! Each holder can always have its *floor*. Beyond that it draws on the *common* part of
//! `max_memory`, up to its cap. The floors lie outside of `max_memory`, in the quarter that the bound
//! allows on top. So no holder can leave another with nothing.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use coalescer_model::{Config, Text};
use event_listener::{Event, EventListener};
use parking_lot::Mutex;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Pending,
    Letters,
    /// With their answers, and producers' numbers.
    Ids,
    /// The copies that a sink makes of the flushes that it is writing.
    Batches,
    Copies,
    Cache,
    Connections,
    /// Small requests, which never wait behind large ones.
    Calls,
    Requests,
    /// Calls that wait for room or for the store, so that they keep no others out.
    Waiting,
    Replies,
    /// The Redis port's commands beyond the few that a connection can always take.
    Pipelines,
    /// Events of a topic, between their parsing and the journal.
    Source,
    /// Its clients, with their queues.
    Kafka,
    /// What the service's own code and threads take beyond the room that a small bound leaves them.
    Program,
}

impl Holder {
    /// With the names that users see, in the order above.
    pub const ALL: [(Self, &str); 15] = [
        (Self::Pending, "pending"),
        (Self::Letters, "dead_letters"),
        (Self::Ids, "ids"),
        (Self::Batches, "batches"),
        (Self::Copies, "copies"),
        (Self::Cache, "cache"),
        (Self::Connections, "connections"),
        (Self::Calls, "small_requests"),
        (Self::Requests, "large_requests"),
        (Self::Waiting, "waiting_calls"),
        (Self::Replies, "replies"),
        (Self::Pipelines, "pipelines"),
        (Self::Source, "source"),
        (Self::Kafka, "kafka"),
        (Self::Program, "program"),
    ];

    pub fn of_request(bytes: u64) -> Self {
        if bytes <= 256 * KIB { Self::Calls } else { Self::Requests }
    }
}

type Each<T> = [T; Holder::ALL.len()];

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

    /// The most that one may hold of the reserve, when `used` is taken in all.
    #[inline]
    pub fn entitlement(self, used: u64) -> u64 {
        self.0.saturating_sub(used).min(self.reserve()) / 2
    }

    /// Whether one who holds `own` of `used` may take `bytes`, and leave `ahead` for others.
    #[inline]
    pub fn admits(self, used: u64, own: u64, bytes: u64, ahead: u64) -> bool {
        used + ahead + bytes <= self.common()
            || used + ahead == 0
            || own + bytes <= self.entitlement(used)
    }
}

pub struct Account {
    memory: Divided,
    floors: Each<u64>,
    caps: Each<u64>,
    held: Each<AtomicU64>,
    /// What those who wait for room need. Newcomers leave it to them.
    claimed: AtomicU64,
    /// How many wait in each [line](Self::line).
    claims: Each<[AtomicU64; 2]>,
    freed: Event,
    /// What sealing has added to the pending records.
    pub(crate) seals: Sum,
    /// How many engines have left records in their log.
    pub(crate) unread: Sum,
    /// The pending bytes of each table on each node of the store.
    shares: Mutex<BTreeMap<(Text, u64), Weak<AtomicU64>>>,
}

impl Account {
    pub(crate) fn new(max: u64, max_letters: u64, config: &Config) -> Self {
        let limits = Holder::ALL.map(|(holder, _)| {
            let half = |floor| (floor, floor + max / 2);
            let own = |floor: u64, cap: u64| (floor.min(cap), cap.min(floor + max / 2));
            match holder {
                Holder::Pending => (0, u64::MAX),
                Holder::Letters => (0, max_letters),
                Holder::Ids => half(max / 32 + 256 * KIB),
                Holder::Batches => half(max / 64 + MIB),
                Holder::Copies => own(max / 64 + 256 * KIB, config.max_copies),
                Holder::Cache => own(256 * KIB, config.reads.cache),
                Holder::Connections => half(max / 32 + 2 * MIB),
                Holder::Calls => half(max / 64 + MIB),
                Holder::Requests => half(max / 32 + 4 * MIB),
                Holder::Waiting => ((max / 32).max(4 * MIB), max / 8 + 4 * MIB),
                Holder::Replies => half(max / 64 + 2 * MIB),
                Holder::Pipelines => half(max / 128 + MIB),
                Holder::Source => (max / 64 + 2 * MIB, max / 8 + 2 * MIB),
                Holder::Kafka => (0, max / 2),
                Holder::Program if max < 16 * MIB => (0, 0),
                Holder::Program => (0, (16 * MIB).saturating_sub(max / 8).min(max / 4)),
            }
        });
        Self {
            memory: Divided(max),
            floors: limits.map(|(floor, _)| floor),
            caps: limits.map(|(_, cap)| cap),
            held: Default::default(),
            claimed: Default::default(),
            claims: Default::default(),
            freed: Event::new(),
            seals: Sum::default(),
            unread: Sum::default(),
            shares: Mutex::default(),
        }
    }

    pub fn max(&self) -> u64 {
        self.memory.0
    }

    /// Whether somebody has taken more than there was for this holder.
    pub fn is_overdrawn(&self, holder: Holder) -> bool {
        self.held(holder) > self.cap(holder) || self.drawn() > self.max()
    }

    pub fn floor(&self, holder: Holder) -> u64 {
        self.floors[holder as usize]
    }

    pub fn cap(&self, holder: Holder) -> u64 {
        self.caps[holder as usize]
    }

    #[inline]
    pub fn held(&self, holder: Holder) -> u64 {
        self.held[holder as usize].load(SeqCst)
    }

    pub fn report(&self) -> BTreeMap<String, u64> {
        Holder::ALL.map(|(holder, name)| (name.into(), self.held(holder))).into()
    }

    /// What is over a cap that was lowered must not lock everyone out.
    #[inline]
    pub(crate) fn drawn_by(&self, holder: Holder) -> u64 {
        self.held(holder).min(self.cap(holder)).saturating_sub(self.floor(holder))
    }

    /// What all holders have beyond their floors.
    #[inline]
    pub(crate) fn drawn(&self) -> u64 {
        Holder::ALL.iter().map(|&(holder, _)| self.drawn_by(holder)).sum()
    }

    #[inline]
    pub(crate) fn claimed(&self) -> u64 {
        self.claimed.load(SeqCst)
    }

    /// The most that the holder may have now.
    pub fn room(&self, holder: Holder) -> u64 {
        let others = self.drawn().saturating_sub(self.drawn_by(holder));
        (self.floor(holder) + self.memory.common().saturating_sub(others)).min(self.cap(holder))
    }

    #[inline]
    pub fn has_room(&self, holder: Holder, bytes: u64) -> bool {
        let after = self.held(holder).saturating_add(bytes);
        after <= self.floor(holder) || after <= self.room(holder)
    }

    /// Those who need more than the floor wait apart, since a stuck table may keep them for good.
    #[inline]
    pub fn line(&self, holder: Holder, bytes: u64) -> usize {
        usize::from(bytes > self.floor(holder))
    }

    #[inline]
    fn is_claimed(&self, holder: Holder, line: usize) -> bool {
        self.claims[holder as usize][line].load(SeqCst) > 0
    }

    /// Whether anybody waits for this holder's room.
    pub fn is_awaited(&self, holder: Holder) -> bool {
        self.is_claimed(holder, 0) || self.is_claimed(holder, 1)
    }

    /// A reservation of no bytes yet.
    #[inline]
    pub fn open(self: &Arc<Self>, holder: Holder) -> Reserved {
        Reserved { account: self.clone(), holder, bytes: 0 }
    }

    /// It passes nobody who waits.
    #[inline]
    pub fn try_take(self: &Arc<Self>, holder: Holder, bytes: u64) -> Option<Reserved> {
        let mut reserved = self.open(holder);
        (!self.is_claimed(holder, self.line(holder, bytes)) && reserved.try_resize(bytes))
            .then_some(reserved)
    }

    /// Keeps writers from taking the room that comes free, until the claim is dropped.
    pub fn claim(&self, holder: Holder, bytes: u64) -> RoomClaim<'_> {
        let line = &self.claims[holder as usize][self.line(holder, bytes)];
        line.fetch_add(1, SeqCst);
        self.claimed.fetch_add(bytes, SeqCst);
        RoomClaim { account: self, line, bytes }
    }

    /// Ends when memory that somebody may wait for has come free.
    pub fn freed(&self) -> EventListener {
        self.freed.listen()
    }

    pub(crate) fn share(&self, name: &(Text, u64)) -> Tally {
        let mut shares = self.shares.lock();
        if let Some(sum) = shares.get(name).and_then(Weak::upgrade) {
            return Sum(sum).tally();
        }
        if shares.len().is_multiple_of(256) {
            shares.retain(|_, sum| sum.strong_count() > 0);
        }
        let sum = Sum::default();
        shares.insert(name.clone(), Arc::downgrade(&sum.0));
        sum.tally()
    }

    /// What the running engines have pending for a table.
    pub(crate) fn of_table(&self, table: &Text) -> u64 {
        let shares = self.shares.lock();
        let sums = shares.range((table.clone(), 0)..=(table.clone(), u64::MAX));
        sums.filter_map(|(_, sum)| Some(sum.upgrade()?.load(SeqCst))).sum()
    }
}

/// Gives its bytes back when it is dropped.
pub struct Reserved {
    account: Arc<Account>,
    holder: Holder,
    bytes: u64,
}

impl Reserved {
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub fn holder(&self) -> Holder {
        self.holder
    }

    #[inline]
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// For memory that is in use whether or not there is room.
    #[inline]
    pub fn resize(&mut self, bytes: u64) {
        if bytes == self.bytes {
            return;
        }
        let Self { account, holder, .. } = self;
        let growth = bytes.wrapping_sub(self.bytes);
        let before = account.held[*holder as usize].fetch_add(growth, SeqCst);
        if bytes < self.bytes && (before > account.floor(*holder) || account.claimed() > 0) {
            account.freed.notify(usize::MAX);
        }
        self.bytes = bytes;
    }

    #[inline]
    pub fn try_resize(&mut self, bytes: u64) -> bool {
        let before = self.bytes;
        if bytes > before && !self.account.has_room(self.holder, bytes - before) {
            return false;
        }
        self.resize(bytes);
        // Another thread may have seen the same room.
        let has_room = bytes <= before || self.account.has_room(self.holder, 0);
        if !has_room {
            self.resize(before);
        }
        has_room
    }

    /// Becomes this many bytes of a holder's, or stays as it is.
    pub fn try_move(&mut self, holder: Holder, bytes: u64) -> bool {
        if holder == self.holder {
            return self.try_resize(bytes);
        }
        let (account, mut moved) = (&self.account, self.account.open(holder));
        // What it has drawn already needs no room a second time.
        let drawn = account.drawn_by(self.holder).min(self.bytes);
        let is_paid = bytes <= drawn && account.held(holder) + bytes <= account.cap(holder);
        if is_paid {
            moved.resize(bytes);
        } else if !moved.try_resize(bytes) {
            return false;
        }
        *self = moved;
        true
    }
}

impl Drop for Reserved {
    #[inline]
    fn drop(&mut self) {
        self.resize(0);
    }
}

pub struct RoomClaim<'a> {
    account: &'a Account,
    line: &'a AtomicU64,
    bytes: u64,
}

impl Drop for RoomClaim<'_> {
    fn drop(&mut self) {
        self.line.fetch_sub(1, SeqCst);
        self.account.claimed.fetch_sub(self.bytes, SeqCst);
        self.account.freed.notify(usize::MAX);
    }
}

/// A number that several engines add to.
#[derive(Default)]
pub(crate) struct Sum(Arc<AtomicU64>);

impl Sum {
    pub fn tally(&self) -> Tally {
        Tally { sum: self.0.clone(), own: 0 }
    }
}

/// One engine's part of a [`Sum`], until it is dropped.
pub(crate) struct Tally {
    sum: Arc<AtomicU64>,
    own: u64,
}

impl Tally {
    #[inline]
    pub fn set(&mut self, own: u64) {
        if own != self.own {
            self.sum.fetch_add(own.wrapping_sub(std::mem::replace(&mut self.own, own)), SeqCst);
        }
    }

    #[inline]
    pub fn all(&self) -> u64 {
        self.sum.load(SeqCst)
    }

    #[inline]
    pub fn others(&self) -> u64 {
        self.all() - self.own
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn account() -> Arc<Account> {
        Account::new(256 * MIB, 32 * MIB, &Config::default()).into()
    }

    #[test]
    fn all_holders_together_stay_within_the_bound_in_any_order() {
        for seed in 0..50 {
            let (account, mut holders) = (account(), Holder::ALL.map(|(holder, _)| holder));
            fastrand::Rng::with_seed(seed).shuffle(&mut holders);
            let fill = |holder| {
                let mut reserved = account.open(holder);
                while reserved.try_resize(reserved.bytes() + 64 * KIB) {}
                assert!(reserved.bytes() + 64 * KIB > account.floor(holder));
                reserved
            };
            let all = holders.map(fill);
            let reserve = 16 * MIB;
            assert!(all.iter().map(Reserved::bytes).sum::<u64>() + reserve <= (256 + 72) * MIB);
            drop(all);
            assert_eq!(account.drawn(), 0);
        }
    }

    #[test]
    fn a_claim_keeps_newcomers_out_and_hears_of_a_release_under_the_floor() {
        let account = account();
        let small = account.try_take(Holder::Calls, KIB).unwrap();
        let claim = account.claim(Holder::Calls, KIB);
        assert!(account.try_take(Holder::Calls, 1).is_none());
        assert!(account.try_take(Holder::Replies, 1).is_some());
        let mut freed = account.freed();
        assert!((&mut freed).now_or_never().is_none());
        drop(small);
        assert!(freed.now_or_never().is_some());
        drop(claim);
        assert!(account.try_take(Holder::Calls, 1).is_some());
    }

    #[test]
    fn a_large_request_can_begin_to_wait_when_the_common_part_is_full() {
        let account = account();
        let mut request = account.try_take(Holder::Requests, 40 * MIB).unwrap();
        let mut pending = account.open(Holder::Pending);
        pending.resize(account.room(Holder::Pending));
        assert!(request.try_move(Holder::Waiting, 20 * MIB));
        assert_eq!([Holder::Requests, Holder::Waiting].map(|it| account.held(it)), [0, 20 * MIB]);
    }
}
