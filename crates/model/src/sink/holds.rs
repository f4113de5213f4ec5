//! What a store offers that keeps holds, and judges batches.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use async_trait::async_trait;

use crate::{
    Config, Flush, HoldStep, Key, Millis, Patch, RecordId, Result, book::Book, copy::Terms, limits,
    sink::case::Case,
};

/// Its [`write`](super::Sink::write) decides each flush that [needs a case](Patch::needs_case).
#[async_trait]
pub trait Holds: Send + Sync {
    /// Batches with one key share their writes. The error says why these records cannot be judged together.
    fn batch_key(&self, records: &[&RecordId]) -> Result<Key>;

    /// The record's head and, if that is wanted, its open holds, as of one moment.
    /// Only for the head may it go by an earlier look at the store's [`Usage`].
    async fn book(&self, record: &RecordId, wants_holds: bool) -> Result<Book>;

    /// Undoes holds that are due, forgets old settles, and says whether there is more to do.
    async fn sweep(&self) -> Result<bool>;
}

/// Whether any instance has ever taken a hold in the store. Until then, holds cost nothing.
pub struct Usage {
    /// When it was last seen that none has.
    unused_at: AtomicI64,
    horizon: Millis,
}

const USED: Millis = Millis::MAX;
/// Sweeps come more often than this, so a flush seldom has to look.
const TRUSTED: Millis = 1000;

impl Usage {
    pub fn new(config: &Config) -> Self {
        let horizon = config.id_horizon.as_millis().min(1 << 40) as Millis;
        Self { unused_at: 0.into(), horizon }
    }

    /// `None` if it is time to look.
    pub fn is_used(&self, now: Millis) -> Option<bool> {
        match self.unused_at.load(Relaxed) {
            USED => Some(true),
            at => (now.abs_diff(at) < TRUSTED as u64).then_some(false),
        }
    }

    /// Takes what a look that began at this time has found, and gives it back.
    pub fn note(&self, is_used: bool, began: Millis) -> bool {
        self.unused_at.fetch_max(if is_used { USED } else { began }, Relaxed);
        is_used
    }

    pub fn forget(&self) {
        self.unused_at.store(0, Relaxed);
    }

    pub fn terms(&self, now: Millis) -> Terms {
        Terms { accepted: now, now, horizon: self.horizon, most_holds: limits::HOLDS }
    }
}

/// Whether a flush is decided as a case, in a store where holds are used or not.
#[inline]
pub fn is_case(flush: &Flush, is_used: bool) -> bool {
    flush.patch().needs_case() || is_used && Case::may_concern(flush)
}

/// The flush that ends a record's holds that are due.
pub fn expiry(record: RecordId, undoes: bool) -> Flush {
    Flush::unfenced(record, Patch::unawaited(HoldStep::Expire { undoes }, Patch::default()))
}
