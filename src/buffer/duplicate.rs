//! What the caller of an update that was accepted before is told.

use super::{Buffer, Claim, Now, Receipt, Submission, ticket};
use crate::{
    Error, ErrorKind, Result,
    journal::IdHash,
    model::{Millis, Patch, Update},
};

impl Buffer {
    /// A refusal says "not accepted", so no update that was accepted before may be given one.
    #[inline]
    pub(super) fn skip_known(&mut self, submission: &mut Submission, now: Now) {
        if submission.waiting.is_empty() {
            return;
        }
        let mut waiting = std::mem::take(&mut submission.waiting);
        waiting.retain(|&(index, ref update)| {
            let id = submission.id_of(update, index);
            submission.results[index] = match self.is_duplicate(id, index, submission) {
                Ok(false) => return true,
                Ok(true) => self.skip(update, id, index, submission, now),
                Err(doubt) => Err(doubt),
            };
            false
        });
        submission.waiting = waiting;
    }

    pub(super) fn skip(
        &mut self,
        update: &Update,
        id: Option<IdHash>,
        index: usize,
        submission: &mut Submission,
        now: Now,
    ) -> Result<Receipt> {
        self.stats.duplicates += 1;
        let mut receipt = Receipt { duplicate: true, reply: None };
        if let Some(asker) = id.filter(|_| update.patch.asks()) {
            receipt.reply = self.ids.reply(&asker).cloned().map(Box::new);
            let claim = self.follow_question(update, asker, index);
            if claim.is_none() {
                return receipt.answered();
            }
            submission.claims.extend(claim);
        } else if submission.wants_stored {
            let born =
                id.and_then(|id| self.ids.born(&id)).map(|second| Millis::from(second) * 1000);
            let age = submission
                .origin
                .as_ref()
                .map(|origin| origin.age.as_millis() as Millis)
                .filter(|&age| age > 0);
            // A second is left for the resend's time on the way.
            let since = born.or(age.map(|age| now.wall - age - 1000)).unwrap_or(Millis::MIN);
            update.pieces().try_for_each(|piece| self.follow(piece, index, submission, since))?;
        }
        Ok(receipt)
    }

    /// A duplicate is `stored` only once all that may hold its original is, which came after `since`.
    fn follow(
        &mut self,
        update: &Update,
        index: usize,
        submission: &mut Submission,
        since: Millis,
    ) -> Result<()> {
        let fields = ticket::fields(&update.patch);
        let may_hold_it =
            |patch: &Patch| fields.iter().any(|name| patch.fields.get(name).is_some());
        if let Some(letter) = self
            .letters
            .of(&update.record)
            .find(|it| it.time.as_millisecond() >= since && may_hold_it(&it.patch))
        {
            return Err(ticket::rejected(letter));
        }
        if let Some(slot) = self.records.find(&update.record) {
            let pending = &mut self.records[slot];
            let tickets = [pending.underway_ticket(), pending.open_ticket()].into_iter().flatten();
            let claim = |ticket| Claim { index, ticket, fields: fields.clone(), asker: None };
            submission.claims.extend(tickets.map(claim));
        }
        Ok(())
    }

    /// A claim on the patch in which the original still waits for its answer, if it does.
    fn follow_question(&mut self, update: &Update, asker: IdHash, index: usize) -> Option<Claim> {
        let slot = self.records.find(&update.record)?;
        let pending = &mut self.records[slot];
        let holds_it = |patch: &Patch| patch.askers().any(|other| other == asker);
        let ticket = if holds_it(&pending.open) {
            pending.open_ticket()
        } else {
            let underway = pending.underway()?;
            let is_underway =
                holds_it(underway.original().patch()) || underway.parts.iter().any(holds_it);
            pending.underway_ticket().filter(|_| is_underway)
        };
        Some(Claim {
            index,
            ticket: ticket?,
            fields: ticket::fields(&update.patch),
            asker: Some(asker),
        })
    }
}

impl Receipt {
    /// The result for an update that asked, once nothing more is to come.
    pub(crate) fn answered(self) -> Result<Self> {
        match self.reply.as_ref().map(|reply| &reply.rejection) {
            Some(None) => Ok(self),
            Some(Some(why)) => Err(Error::new(ErrorKind::Rejected, why)),
            None => Err(Error::new(
                ErrorKind::InDoubt,
                "it was accepted, but its answer is no longer known",
            )),
        }
    }
}
