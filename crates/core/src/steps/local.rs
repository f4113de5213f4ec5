//! Local answers: an update is judged against a copy of its record, and then journaled as a plain one.

use coalescer_model::{Expiry, Patch, Question, Reply, Result};

use crate::{copies::LocalCopy, time::Now};

pub struct Judged {
    pub reply: Reply,
    /// To be accepted ahead of it, so that it counts in the lifetime that it was judged in.
    pub first: Option<Patch>,
}

impl Judged {
    #[inline]
    pub fn new(copy: &LocalCopy, question: &Question, patch: &Patch, now: Now) -> Result<Self> {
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
        Ok(Self { reply: copy.judge(question, patch, now.wall)?, first })
    }
}
