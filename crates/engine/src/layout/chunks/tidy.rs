//! Brings a record's parts and its ledger in line with the record, before a flush and after it.
//!
//! Any number of instances may do so at once. Each changes the ledger only if it is as it was read,
//! and puts the ledger's new stamp on every part that it changes, so the latest has its way.

use std::time::Duration;

use coalescer_model::{
    Flush, Millis, Outcome,
    sink::{
        Snapshot,
        cells::{Action, Cells, Edit, PART_BYTES, Stamp},
    },
};
use coalescer_support::clock::wall_clock;

use super::{
    ledger::{Hold, Ledger, next_stamp},
    manifest::Large,
};

pub const LEDGER: &str = "parts";
const TRIES: u64 = 8;
/// Parts whose data go in one call. Small keys wait for no more than that.
pub const PARTS_AT_ONCE: usize = 2;
/// Parts that one call gives an expiry, or removes.
const EDITS_AT_ONCE: usize = 16;

pub struct Tidying<'a> {
    pub store: &'a dyn Cells,
    pub flush: &'a Flush,
    pub large: &'a [Large],
}

/// Why one try did not get through.
enum Stop {
    /// Another instance has changed the ledger.
    Overtaken,
    Failed(Outcome),
}

impl From<Outcome> for Stop {
    fn from(outcome: Outcome) -> Self {
        Self::Failed(outcome)
    }
}

fn unless_overtaken(made: &[bool]) -> Result<(), Stop> {
    made.iter().all(|&is_made| is_made).then_some(()).ok_or(Stop::Overtaken)
}

impl Tidying<'_> {
    /// With a hold, the flush is about to be sent, and may be once this succeeds. Without one, the
    /// store has answered for it.
    pub async fn run(&self, hold: Option<Hold>) -> Result<(), Outcome> {
        for tries in 1..=TRIES {
            match self.try_once(hold).await {
                Ok(()) => return Ok(()),
                Err(Stop::Failed(outcome)) => return Err(outcome),
                Err(Stop::Overtaken) => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..1 << tries))).await
                }
            }
        }
        Err(Outcome::Busy)
    }

    async fn try_once(&self, hold: Option<Hold>) -> Result<(), Stop> {
        let needs_ledger = hold.is_some() || !self.large.is_empty();
        let Some(stored) = self.open(needs_ledger).await? else { return Ok(()) };
        let mut all = stored.clone();
        all.list(self.large);
        match hold {
            Some(hold) => all.hold(hold),
            None => {
                let settled = [Some(self.flush.id()), self.flush.cancels()];
                settled.into_iter().flatten().for_each(|flush| all.release(flush))
            }
        }
        let head = self.head(&all).await?;
        let mut next = all.judge(&head, wall_clock());
        if hold.is_none() && next == stored && all == stored && !next.is_empty() {
            return Ok(());
        }

        let (kept, dropped): (Vec<_>, Vec<_>) =
            all.values.iter().map(|it| it.manifest).partition(|manifest| next.lists(manifest));
        let is_coming = hold.is_some() && !head.fence.covers(self.flush.id());
        let coming = if is_coming { self.large } else { &[] };
        let has_expiry = stored.is_tidy && stored.expires == next.expires;
        let is_due = |manifest: &_| {
            !(has_expiry && stored.lists(manifest)
                || coming.iter().any(|it| it.manifest == *manifest))
        };
        let due = Vec::from_iter(kept.into_iter().filter(is_due).flat_map(|it| it.parts()));
        let dropped = Vec::from_iter(dropped.iter().flat_map(|manifest| manifest.parts()));

        let (mut stamp, expires) = (stored.stamp, next.expires);
        if !(coming.is_empty() && due.is_empty() && dropped.is_empty()) {
            (all.expires, all.is_tidy) = (stored.expires.max(expires), false);
            stamp = self.save(&mut all, stamp).await?;
            self.edit_all(&dropped, || Action::Remove { expected: 0..=stamp }).await?;
            self.edit_all(&due, || keep(stamp, expires)).await?;
            for large in coming {
                self.write(large, stamp, expires).await?;
            }
        }
        self.save(&mut next, stamp).await.map(drop)
    }

    async fn open(&self, is_needed: bool) -> Result<Option<Ledger>, Stop> {
        let found = self.store.cells(self.flush.record(), &[LEDGER.into()]).await?.pop().flatten();
        let unknown = || {
            let why = "the list of this record's parts is damaged, or from a later release";
            Outcome::Unavailable(why.into())
        };
        match found {
            Some(data) => Ok(Some(Ledger::parse(&data).ok_or_else(unknown)?)),
            None if is_needed => {
                let ledger = Ledger::new(wall_clock());
                let data = &ledger.to_bytes();
                self.edit_ledger(Action::Create { stamp: ledger.stamp, data }).await?;
                Ok(Some(ledger))
            }
            None => Ok(None),
        }
    }

    async fn head(&self, ledger: &Ledger) -> Result<Snapshot, Outcome> {
        let (fields, writers) = ledger.wanted();
        if fields.is_empty() {
            return Ok(Snapshot::default());
        }
        self.store.head(self.flush.record(), &fields, &writers).await
    }

    /// Replaces the ledger that has the stamp `last`, and gives the new one.
    async fn save(&self, ledger: &mut Ledger, last: Stamp) -> Result<Stamp, Stop> {
        ledger.stamp = next_stamp(last, wall_clock());
        let (stamp, expires, data) = (ledger.stamp, ledger.expires, ledger.to_bytes());
        let expected = last..=last;
        let action = match ledger.is_empty() {
            true => Action::Remove { expected },
            false => Action::Update { expected, stamp, data: Some(&data), expires },
        };
        self.edit_ledger(action).await.map(|()| stamp)
    }

    async fn edit_ledger(&self, action: Action<'_>) -> Result<(), Stop> {
        let edit = Edit { name: LEDGER, action };
        unless_overtaken(&self.store.edit(self.flush.record(), &[edit]).await?)
    }

    async fn edit_all(
        &self,
        names: &[String],
        action: impl Fn() -> Action<'static>,
    ) -> Result<Vec<bool>, Outcome> {
        let mut made = Vec::new();
        for names in names.chunks(EDITS_AT_ONCE) {
            let edits = Vec::from_iter(names.iter().map(|name| Edit { name, action: action() }));
            made.extend(self.store.edit(self.flush.record(), &edits).await?);
        }
        Ok(made)
    }

    /// Writes the parts that an earlier try has not.
    async fn write(&self, large: &Large, stamp: Stamp, expires: Millis) -> Result<(), Stop> {
        let names = large.manifest.parts();
        let found = self.edit_all(&names, || keep(stamp, expires)).await?;
        let parts = names.into_iter().zip(large.data.chunks(PART_BYTES)).zip(found);
        let (names, data): (Vec<_>, Vec<_>) =
            parts.filter_map(|(part, is_found)| (!is_found).then_some(part)).unzip();
        let creations = Vec::from_iter(
            (names.iter().zip(data))
                .map(|(name, data)| Edit { name, action: Action::Create { stamp: 0, data } }),
        );
        for edits in creations.chunks(PARTS_AT_ONCE) {
            self.store.edit(self.flush.record(), edits).await?;
        }
        // Had another instance finished this flush and dropped the value, these would be unlisted.
        if self.open(false).await?.is_none_or(|ledger| ledger.stamp != stamp) {
            return Err(Stop::Overtaken);
        }
        unless_overtaken(&self.edit_all(&names, || keep(stamp, expires)).await?)
    }
}

/// Gives a part its expiry, unless a later try has.
fn keep(stamp: Stamp, expires: Millis) -> Action<'static> {
    Action::Update { expected: 0..=stamp, stamp, data: None, expires }
}
