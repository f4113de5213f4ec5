//! What is pending for one record.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::{Asker, Ending, Flush, Millis, Patch, RecordId, Rejection, Timing};

use super::{Open, RecordHash, Ticket};
use crate::{
    Micros,
    division::{Division, Makeup, Stretch, can_follow},
    journal::{Carried, CarriedFlush, Entry},
    shares::Share,
};

/// A record's entry in the index, its timer, and its place in a lane.
const BOOKKEEPING_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Waits for `due`. With nothing open, it is kept only to remember its pace.
    Gathering,
    /// Its window is over: it is queued, being sent, backing off or set aside.
    Flushing,
}

pub struct Pending {
    pub id: RecordId,
    pub hash: RecordHash,
    pub share: Share,
    pub open: Open,
    pub open_weight: u32,
    pub open_makeup: Makeup,
    /// When the first of the open updates was accepted.
    pub since: Micros,
    /// As in [`Timing`].
    pub accepted: Millis,
    /// When their window ends.
    pub due: Micros,
    pub phase: Phase,
    /// How often the window has doubled.
    pub widened: u8,
    /// Boxed, because most pending records have none of its members.
    extra: Option<Box<Extra>>,
}

#[derive(Default)]
struct Extra {
    open_ticket: Option<Arc<Ticket>>,
    /// Of the open patch, in whose weight it counts.
    ending: Option<Box<Ending>>,
    underway: Option<Underway>,
}

/// A sealed patch, until every part of it is stored or a dead letter.
pub struct Underway {
    pub flush: Flush,
    /// Set while `flush` is the empty one that cancels this rejected one.
    pub rejected: Option<(Flush, Rejection)>,
    /// Once the sealed patch is rejected. `flush` then holds some of its pieces.
    pub division: Option<Box<Division>>,
    pub since: Micros,
    /// Of the sealed patch.
    pub makeup: Makeup,
    pub weight: u64,
    /// Since when `flush` may have been applied unbeknown to us.
    pub doubt_since: Option<Millis>,
    /// The store has yet to answer the call that holds it.
    pub is_in_flight: bool,
    pub failures: u8,
    pub conflict: Conflicted,
    pub ticket: Option<Arc<Ticket>>,
}

/// Whether the store has refused a flush for what other records hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflicted {
    No,
    /// It waits for the patches that are stamped before this.
    Since(Micros),
    /// Those did not help, so the next conflict is a rejection.
    ForGood,
}

impl Underway {
    pub fn new(flush: Flush, since: Micros) -> Self {
        Self {
            flush,
            rejected: None,
            division: None,
            since,
            makeup: Makeup::default(),
            weight: 0,
            doubt_since: None,
            is_in_flight: false,
            failures: 0,
            conflict: Conflicted::No,
            ticket: None,
        }
    }

    /// The flush that carries the patch, which is not the one being sent while it is cancelled.
    pub fn original(&self) -> &Flush {
        self.rejected.as_ref().map_or(&self.flush, |(rejected, _)| rejected)
    }

    /// What sealing adds to a record's weight.
    #[inline]
    pub fn overhead(record: &RecordId) -> u64 {
        (size_of::<Extra>() + Flush::BYTES + record.weight()) as u64
    }

    /// The flush that cancels it, and the reason with its allocations.
    fn rejection_bytes(flush: &Flush, why: &Rejection) -> u64 {
        (Flush::BYTES + flush.record().weight() + 192 + why.cause().len()) as u64
    }

    pub fn weigh(&self) -> u64 {
        Self::overhead(self.flush.record())
            + Open::weight_of(self.original().patch())
            + self.original().timing().ending.as_ref().map_or(0, |it| it.weight())
            + self.division.as_ref().map_or(0, |it| it.weight())
            + self.rejected.as_ref().map_or(0, |(it, why)| Self::rejection_bytes(it, why))
    }

    /// The updates that the flush holds.
    #[inline]
    pub fn stretch(&self) -> Stretch {
        match &self.division {
            Some(division) => division.stretch(division.sent().len()),
            None => Stretch { later: 0, updates: self.makeup.updates() },
        }
    }

    pub fn carried(&self, now: Millis) -> CarriedFlush<'_> {
        CarriedFlush {
            id: self.original().id(),
            patch: Cow::Borrowed(self.original().patch()),
            doubt_since: self.doubt_since.unwrap_or(now),
            rejected: self.rejected.as_ref().map(|(_, why)| (why.clone(), self.flush.id())),
        }
    }
}

impl Pending {
    #[inline]
    pub fn new(id: RecordId, hash: RecordHash, share: Share) -> Self {
        Self {
            id,
            hash,
            share,
            open: Open::Empty,
            open_weight: 0,
            open_makeup: Makeup::default(),
            since: 0,
            accepted: Millis::MAX,
            due: 0,
            phase: Phase::Gathering,
            widened: 0,
            extra: None,
        }
    }

    /// A record's weight without its patches.
    #[inline]
    pub fn overhead(id: &RecordId) -> u64 {
        (size_of::<Self>() + BOOKKEEPING_BYTES + id.weight()) as u64
    }

    #[inline]
    pub fn weight(&self) -> u64 {
        let underway = self.underway().map_or(0, |it| it.weight);
        Self::overhead(&self.id) + u64::from(self.open_weight) + underway
    }

    /// Weighs its open patch anew.
    pub fn weigh_open(&mut self) {
        let weight = self.open.weight() + self.ending().map_or(0, |it| it.weight());
        self.open_weight = weight.try_into().unwrap_or(u32::MAX);
    }

    #[inline]
    pub fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Merges updates, and returns the record's growth in weight.
    #[inline]
    pub fn merge(&mut self, patch: Patch, makeup: Makeup, now: Millis) -> i64 {
        if !self.open.replaces_expiry() {
            self.accepted = now;
        }
        let late = if self.ending().is_some() { self.follow_ending(&patch, now) } else { 0 };
        self.open_makeup = if self.has_open() { self.open_makeup.and(makeup) } else { makeup };
        let growth = self.open.merge(patch, now);
        self.grow(late + growth)
    }

    /// Like [`merge`](Self::merge), for where the open patch can [take the fields](Open::take_fields).
    #[inline]
    pub fn take_fields(&mut self, patch: &mut Patch, updates: u32, now: Millis) -> Option<i64> {
        let makeup = Makeup::of(patch, updates);
        self.ending().is_none().then_some(())?;
        let growth = self.open.take_fields(patch)?;
        (self.accepted, self.open_makeup) = (now, self.open_makeup.and(makeup));
        Some(self.grow(growth))
    }

    #[inline]
    fn grow(&mut self, growth: i64) -> i64 {
        let before = i64::from(self.open_weight);
        self.open_weight = (before + growth).clamp(0, u32::MAX.into()) as u32;
        i64::from(self.open_weight) - before
    }

    fn follow_ending(&mut self, next: &Patch, now: Millis) -> i64 {
        let Some(Extra { ending, .. }) = self.extra.as_deref_mut() else { return 0 };
        let is_in_time = |it: &Ending| now < it.deadline && it.after.is_empty();
        match ending {
            Some(it) if is_in_time(it) && !next.replaces_expiry() && !next.asks() => 0,
            Some(it)
                if !is_in_time(it)
                    && !next.delete
                    && !next.asks()
                    && can_follow(&it.after, next, now) =>
            {
                it.after.merge(next.clone(), now) as i64
            }
            _ => ending.take().map_or(0, |it| -(it.weight() as i64)),
        }
    }

    #[inline]
    pub fn ending(&self) -> Option<&Ending> {
        self.extra.as_ref()?.ending.as_deref()
    }

    /// Returns the record's growth in weight.
    pub fn set_ending(&mut self, ending: Option<Box<Ending>>) -> i64 {
        let weight = |ending: Option<&Ending>| ending.map_or(0, |it| it.weight() as i64);
        let growth = weight(ending.as_deref()) - weight(self.ending());
        if ending.is_some() || self.extra.is_some() {
            self.extra.get_or_insert_default().ending = ending;
        }
        self.grow(growth)
    }

    /// Takes a question out of the open patch or the flush, which stays as heavy as it was.
    pub fn withdraw(&mut self, asker: Asker) -> bool {
        self.underway_mut().is_some_and(|it| it.flush.withdraw(asker)) || self.open.withdraw(asker)
    }

    /// Whether the record in the store stays as it is.
    pub fn changes_nothing(&self) -> bool {
        let is_void = |it: &Underway| it.division.is_none() && it.flush.patch().is_withdrawn();
        self.underway().is_none_or(is_void)
            && (!self.has_open() || self.open.patch().is_withdrawn())
    }

    pub fn has_open_ticket(&self, ticket: &Arc<Ticket>) -> bool {
        self.extra.iter().flat_map(|it| &it.open_ticket).any(|own| Arc::ptr_eq(own, ticket))
    }

    #[inline]
    pub fn take_open(&mut self) -> (Patch, Timing) {
        let ending = self.extra.as_mut().and_then(|extra| extra.ending.take());
        (
            std::mem::take(&mut self.open).into_patch(),
            Timing { ending, ..Timing::at(self.accepted) },
        )
    }

    /// Turns the open patch into a flush, and returns the record's growth in weight.
    #[inline]
    pub fn seal(&mut self, flush: impl FnOnce(RecordId, Patch, Timing) -> Flush) -> u64 {
        let (patch, timing) = self.take_open();
        let flush = flush(self.id.clone(), patch, timing);
        let extra = self.extra.get_or_insert_default();
        let ticket = extra.open_ticket.take();
        if let Some(ticket) = &ticket {
            let _ = ticket.sealed_as.set(flush.id());
        }
        let overhead = Underway::overhead(&self.id);
        extra.underway = Some(Underway {
            makeup: std::mem::take(&mut self.open_makeup),
            weight: overhead + u64::from(std::mem::take(&mut self.open_weight)),
            ticket,
            ..Underway::new(flush, self.since)
        });
        overhead
    }

    #[inline]
    pub fn underway(&self) -> Option<&Underway> {
        self.extra.as_ref()?.underway.as_ref()
    }

    #[inline]
    pub fn underway_mut(&mut self) -> Option<&mut Underway> {
        self.extra.as_mut()?.underway.as_mut()
    }

    pub fn set_underway(&mut self, underway: Underway) {
        self.extra.get_or_insert_default().underway = Some(underway);
    }

    #[inline]
    pub fn take_underway(&mut self) -> Option<Underway> {
        let underway = self.extra.as_mut()?.underway.take();
        self.extra.take_if(|extra| extra.open_ticket.is_none() && extra.ending.is_none());
        underway
    }

    pub fn open_ticket(&mut self) -> Option<Arc<Ticket>> {
        self.has_open()
            .then(|| self.extra.get_or_insert_default().open_ticket.get_or_insert_default().clone())
    }

    pub fn underway_ticket(&mut self) -> Option<Arc<Ticket>> {
        Some(self.underway_mut()?.ticket.get_or_insert_default().clone())
    }

    /// When the oldest of its pending updates was accepted.
    #[inline]
    pub fn unstored_since(&self) -> Micros {
        self.underway().map_or(self.since, |underway| underway.since)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.has_open() && self.underway().is_none()
    }

    /// All that is pending for the record, as one entry.
    #[inline]
    pub fn carried(&self, now: Millis) -> Entry<'_> {
        let open =
            Timing { ending: self.ending().cloned().map(Box::new), ..Timing::at(self.accepted) };
        let sealed = self.underway().map(|it| it.original().timing().clone());
        let carried = Carried {
            record: Cow::Borrowed(&self.id),
            open: self.open.patch(),
            open_makeup: self.open_makeup,
            flush: self.underway().map(|it| (it.carried(now), it.makeup)),
            division: self.underway().and_then(|it| it.division.as_deref().cloned()),
        };
        Entry::Carry(Box::new((carried, (open, sealed))))
    }
}
