//! A patch with questions is a sequence: its own changes, then each question and what came after it.
//!
//! Nothing merges across a question, since only the store knows whether that will apply.

use std::collections::BTreeSet;

use crate::{
    Asker, Change, Expiry, Member, Millis, Name, Patch, Premise, Question, Rejection, limits,
    patch::Questions, value::Growth,
};

/// No deadline passes within a sequence, so its pieces merge as if before all of them.
pub(super) const BEFORE_ALL: Millis = Millis::MIN;

/// In place of the asker of a question that was taken back, or that a local answer has decided.
pub(super) const NOBODY: Asker = [0xff; 16];

fn deadline(patch: &Patch) -> Millis {
    if let Expiry::At(at) | Expiry::IfNone(at) = patch.expiry { at } else { Millis::MAX }
}

impl Member {
    /// The update by itself.
    pub fn patch(&self) -> Patch {
        let mut patch = Patch::default();
        patch.push_question(self.question.clone());
        patch
    }
}

impl Questions {
    fn none() -> Box<Self> {
        let all = Vec::with_capacity(1);
        Box::new(Self { all, first_deadline: Millis::MAX, renews: false, is_awaited: false })
    }
}

impl Patch {
    /// Whether a sink has to [decide](Self::decide) it.
    #[inline]
    #[doc(hidden)]
    pub fn is_judged(&self) -> bool {
        self.asks() || self.period.is_some()
    }

    /// Whether some caller waits for the store to answer it.
    #[inline]
    #[doc(hidden)]
    pub fn is_awaited(&self) -> bool {
        self.asked.as_ref().is_some_and(|asked| asked.is_awaited)
    }

    /// Those of its atomic batches.
    #[doc(hidden)]
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.questions().iter().flat_map(|question| &question.members)
    }

    #[inline]
    #[doc(hidden)]
    pub fn asks(&self) -> bool {
        self.asked.is_some()
    }

    #[inline]
    #[doc(hidden)]
    pub fn questions(&self) -> &[Question] {
        self.asked.as_ref().map_or(&[], |asked| &asked.all)
    }

    /// Leaves only its own changes.
    #[doc(hidden)]
    pub fn take_questions(&mut self) -> Vec<Question> {
        self.asked.take().map_or(Vec::new(), |asked| asked.all)
    }

    #[doc(hidden)]
    pub fn push_question(&mut self, question: Question) {
        let asked = self.asked.get_or_insert_with(Questions::none);
        asked.is_awaited |= question.asker != NOBODY;
        let own = deadline(&question.change).min(deadline(&question.after));
        asked.first_deadline = asked.first_deadline.min(own);
        asked.renews |= question.after.replaces_expiry()
            || !question.is_conditional() && question.change.replaces_expiry();
        asked.all.push(question);
    }

    /// The question of a patch that is one update, which is added if there is none.
    #[doc(hidden)]
    pub fn question_mut(&mut self) -> &mut Question {
        let asked = self.asked.get_or_insert_with(Questions::none);
        if asked.all.is_empty() {
            asked.all.push(Question::default());
            asked.is_awaited = true;
        }
        &mut asked.all[0]
    }

    /// Itself, for its own changes, and then each plain patch in it.
    #[doc(hidden)]
    pub fn pieces(&self) -> impl DoubleEndedIterator<Item = &Self> + Clone {
        [self].into_iter().chain(self.questions().iter().flat_map(|it| [&it.change, &it.after]))
    }

    #[doc(hidden)]
    pub fn askers(&self) -> impl Iterator<Item = Asker> {
        self.questions().iter().map(|question| question.asker)
    }

    /// Empties a question, and says whether it was here. It keeps its place, by which the history counts.
    #[doc(hidden)]
    pub fn withdraw(&mut self, asker: Asker) -> bool {
        let mut all = self.asked.iter_mut().flat_map(|asked| &mut asked.all);
        let Some(question) = all.find(|it| it.asker == asker) else { return false };
        let after = std::mem::take(&mut question.after);
        *question = Question { asker: NOBODY, after, ..Question::default() };
        true
    }

    /// Whether it holds nothing but questions that were taken back.
    #[doc(hidden)]
    pub fn is_withdrawn(&self) -> bool {
        let is_void = |it: &Question| it.asker == NOBODY && it.after.is_empty() && !it.needs_case();
        self.asks() && self.questions().iter().rev().all(is_void) && self.own_changes().is_empty()
    }

    /// The fields whose stored values [`decide`](Self::decide) needs. There are none unless the
    /// patch holds a limit, a take, a `returning` or a Redis command, or its table has `reset`.
    pub fn asked_fields(&self) -> impl Iterator<Item = &Name> {
        let mut names = self.judged_fields();
        names.extend(self.premises().iter().filter_map(Premise::field));
        names.into_iter()
    }

    /// Those of them whose numbers the replies are worked out from.
    #[doc(hidden)]
    pub fn judged_fields(&self) -> BTreeSet<&Name> {
        let mut names = BTreeSet::new();
        names.extend(self.questions().iter().flat_map(Question::reads));
        names.extend(self.pieces().filter_map(|piece| Some(&piece.period.as_ref()?.since)));
        names
    }

    /// The changes that depend on a field's stored value. A question counts as one to a number.
    #[doc(hidden)]
    pub fn reading(&self, field: &Name) -> Vec<&Change> {
        let changes = self.pieces().filter_map(|piece| piece.fields.get(field));
        let is_since = |piece: &Self| piece.period.as_ref().is_some_and(|it| it.since == *field);
        let is_asked = self.questions().iter().any(|it| it.reads().any(|name| name == field))
            || self.pieces().any(is_since);
        let asked = is_asked.then_some(&Change::Add(0));
        changes.filter(|change| !change.is_constant()).chain(asked).collect()
    }

    /// Whether its questions are judged after a delete, so that no stored value matters to them.
    #[doc(hidden)]
    pub fn starts_anew(&self) -> bool {
        let deletes = |first: &Question| first.change.delete && first.premises.is_empty();
        self.delete || self.questions().first().is_some_and(deletes)
    }

    /// Whether `next` has to wait for this patch to be sealed, since the stored values alone would
    /// no longer tell every reply, or there would be too many.
    #[inline]
    #[doc(hidden)]
    pub fn holds_back(&self, next: &Self, now: Millis) -> bool {
        let Some(asked) = &self.asked else {
            return next.asks()
                && (self.has_lapsed(now) || next.has_premises() && !self.is_empty());
        };
        let first = &asked.all[0];
        next.starts_anew()
            || self.has_premises()
            || next.has_premises()
            || first.change.delete && !first.limits.is_empty()
            || deadline(self).min(asked.first_deadline) <= now
            || asked.all.len() + next.questions().len() > limits::QUESTIONS
    }

    /// What a field is used as shows in its latest change.
    pub(super) fn accepts_in_sequence(&self, next: &Self, now: Millis) -> Result<(), Rejection> {
        if next.starts_anew() || self.is_expired(now) {
            return Ok(());
        }
        next.pieces().try_for_each(|piece| {
            piece.fields.try_for_each(|name, change| {
                let latest = self.pieces().rev().find_map(|piece| piece.fields.get(name));
                latest.map_or(Ok(()), |it| it.accepts(change)).map_err(|why| why.at(name.clone()))
            })
        })
    }

    pub(super) fn merge_in_sequence(&mut self, mut next: Self, now: Millis) -> Growth {
        if let Some(growth) = self.cancel_hold(&mut next) {
            return growth + self.merge(next, now);
        }
        let questions = next.take_questions();
        let mut growth = match self.asked.as_deref_mut() {
            Some(Questions { all, first_deadline, renews, .. }) => {
                *renews |= next.replaces_expiry();
                *first_deadline = deadline(&next).min(*first_deadline);
                all.last_mut().map_or(0, |last| last.after.merge(next, BEFORE_ALL))
            }
            None => self.merge(next, now),
        };
        for question in questions {
            growth += question.weight() as Growth;
            self.push_question(question);
        }
        growth
    }

    /// Adds a piece of a sequence that held together when it was accepted.
    #[doc(hidden)]
    pub fn follow_with(&mut self, next: Self) -> Result<(), Rejection> {
        self.accepts(&next, BEFORE_ALL).map(|()| _ = self.merge(next, BEFORE_ALL))
    }

    /// The patch without the updates that have limits, whose callers were told of a rejection.
    #[doc(hidden)]
    pub fn unasked(self) -> Result<Self, Rejection> {
        self.granting(|question| !question.is_conditional())
    }

    /// The patch that it is, if just these of its questions apply. Only holds and batches stay questions.
    #[doc(hidden)]
    pub fn granting(mut self, applies: impl Fn(&Question) -> bool) -> Result<Self, Rejection> {
        for mut question in self.take_questions() {
            let after = std::mem::take(&mut question.after);
            match (applies(&question), question.needs_case()) {
                (true, true) => self.push_question(question.granted()),
                (true, false) => self.follow_with(question.change)?,
                (false, _) => {}
            }
            self.follow_with(after)?;
        }
        Ok(self)
    }
}
