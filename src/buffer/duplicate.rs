//! What the caller of an update that was accepted before is told.

use super::{Buffer, Claim, Receipt, Submission, ticket};
use crate::{
    Error, ErrorKind, Result,
    journal::IdHash,
    model::{Patch, Update},
};

impl Buffer {
    pub(super) fn skip(
        &mut self,
        update: &Update,
        id: Option<IdHash>,
        index: usize,
        submission: &mut Submission,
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
            update.pieces().try_for_each(|piece| self.follow(piece, index, submission))?;
        }
        Ok(receipt)
    }

    /// A duplicate is `stored` only once all that may hold its original is.
    fn follow(&mut self, update: &Update, index: usize, submission: &mut Submission) -> Result<()> {
        let fields = ticket::fields(&update.patch);
        let may_hold_it =
            |patch: &Patch| fields.iter().any(|name| patch.fields.get(name).is_some());
        if let Some(letter) = self.letters.of(&update.record).find(|it| may_hold_it(&it.patch)) {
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
