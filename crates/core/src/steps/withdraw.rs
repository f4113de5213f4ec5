//! Takes back a question whose caller waits no longer, where the store has certainly not applied it.

use std::{borrow::Cow, sync::Arc};

use coalescer_model::Asker;

use super::advance::Settling;
use crate::{
    journal::{Entry, Note},
    records::{Claim, Slot, Ticket, Underway},
    time::Now,
};

/// Whether no copy of the flush has been applied, or is at large.
fn is_with_us(underway: &Underway) -> bool {
    !underway.is_in_flight
        && underway.doubt_since.is_none()
        && underway.rejected.is_none()
        && underway.division.is_none()
}

impl Settling<'_> {
    pub fn withdraw(&mut self, claim: &Claim, is_due: bool, now: Now) {
        let Some(asker) = claim.asker.filter(|_| claim.withdrawn_at().is_none()) else { return };
        let Some(pending) = self.records.get(claim.slot) else { return };
        let is_failing = pending.underway().is_some_and(|it| it.failures > 0)
            || self.schedule.is_stalled(pending.share, now.steady);
        if !is_due && !is_failing {
            return;
        }
        // An id that has outlasted its horizon can be here twice.
        let (open, sealed) =
            (pending.open.patch(), pending.underway().map(|it| it.original().patch()));
        if open
            .askers()
            .chain(sealed.iter().flat_map(|it| it.askers()))
            .filter(|it| *it == asker)
            .count()
            != 1
        {
            return;
        }
        let may_change_flush = !self.settings.rules(&pending.id.table).has_chunks;
        let is_own =
            |it: &&Underway| it.ticket.as_ref().is_some_and(|it| Arc::ptr_eq(it, &claim.ticket));
        if pending.has_open_ticket(&claim.ticket)
            || may_change_flush && pending.underway().filter(is_own).is_some_and(is_with_us)
        {
            self.take_back(claim.slot, &claim.ticket, &[asker], now);
        } else if may_change_flush {
            claim.ticket.want_withdrawn(asker);
        }
    }

    /// The store has answered that it changed nothing.
    pub fn withdraw_wanted(&mut self, slot: Slot, now: Now) {
        let underway = self.records[slot].underway().filter(|it| is_with_us(it));
        let Some(ticket) = underway.and_then(|it| it.ticket.clone()) else { return };
        self.take_back(slot, &ticket, &ticket.take_wanted(), now);
    }

    fn take_back(&mut self, slot: Slot, ticket: &Ticket, askers: &[Asker], now: Now) {
        let (pending, tail) = (&mut self.records[slot], &mut self.staging.tail);
        let taken = Vec::from_iter(askers.iter().copied().filter(|&asker| pending.withdraw(asker)));
        if taken.is_empty() {
            return;
        }
        for &asker in &taken {
            tail.push(now.wall, &Entry::Withdrawn(Cow::Borrowed(&pending.id), asker));
            self.duplicates.ids.note(asker, Note::Withdrawn, tail, now);
        }
        self.totals.refused += taken.len() as u64;
        self.copies.cache.discard(&pending.id);
        ticket.withdraw(&taken, tail.position());
    }
}
