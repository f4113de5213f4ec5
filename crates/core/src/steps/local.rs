//! Local answers: an update is judged against a copy of its record, and then journaled without its limits.

use coalescer_model::{
    Expiry, HoldStep, Patch, Question, Reply, Result,
    copy::{RecordCopy, Terms},
};

use crate::{duplicates::Ids, journal::Note, submission::Item, time::Now};

pub struct Judged {
    pub reply: Reply,
    /// To be accepted ahead of it, so that it counts in the lifetime that it was judged in.
    pub first: Option<Patch>,
    /// To be accepted in its place.
    pub patch: Option<Patch>,
}

/// Whether it is a hold that its settle has overtaken.
#[inline]
pub fn is_settled(item: &Item, ids: &Ids) -> Result<bool> {
    let Some(id) = item.identity.as_ref().and_then(|it| it.settle) else { return Ok(false) };
    Ok(ids.get(&id)?.is_some_and(|(_, note)| !matches!(note, Some(Note::Withdrawn))))
}

impl Judged {
    #[inline]
    pub fn new(
        copy: &RecordCopy,
        (question, patch): (&Question, &Patch),
        is_settled: bool,
        now: Now,
    ) -> Result<Self> {
        if is_settled {
            let reply = copy.repeat(question, patch, Terms::at(now.wall))?;
            return Ok(Self { reply, first: None, patch: Some(Patch::default()) });
        }
        let first = match (copy.deadline(), patch.expiry) {
            // What is still pending of the last rate window must not count in the next.
            // Nor must the old value, where the store's clock is behind.
            (Some(deadline), expiry)
                if deadline <= now.wall
                    && (matches!(expiry, Expiry::IfNone(_)) || !question.expects.is_empty()) =>
            {
                Some(Patch::deletion())
            }
            // A flush that comes after the expiry must not make a record that never expires.
            (Some(deadline), Expiry::Keep | Expiry::IfNone(_)) if !question.expects.is_empty() => {
                Some(Patch { expiry: Expiry::IfNone(deadline), ..Patch::default() })
            }
            _ => None,
        };
        let reply = copy.judge(question, patch, now.wall)?;
        let step = question.hold.as_deref().map(|step| match step.clone() {
            HoldStep::Take { id, ttl } => {
                HoldStep::Granted { id, until: now.wall + ttl, is_new: !reply.is_repeat }
            }
            other => other,
        });
        // Its yes counts in the period that it was judged in.
        let moved = question.is_conditional().then(|| copy.in_own_period(patch)).flatten();
        let patch = match step {
            Some(step) => Some(Patch::unawaited(step, moved.unwrap_or_else(|| patch.clone()))),
            None => moved,
        };
        Ok(Self { reply, first, patch })
    }
}
