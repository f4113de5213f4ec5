//! The steps that make an update ready to be accepted.

use jiff::Timestamp;

use crate::{Asker, Error, Expiry, Millis, Patch, Result, Update, limits, update::Lifetime};

impl Update {
    /// Checks what can be checked without knowing the store or what is pending.
    #[inline]
    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone().into());
        }
        if self.id.as_ref().is_some_and(|id| !(1..=limits::ID_BYTES).contains(&id.len())) {
            return Err(Error::invalid(format_args!(
                "id: expected 1 to {} bytes",
                limits::ID_BYTES
            )));
        }
        self.hold_step().map_or(Ok(()), |step| self.check_hold(step))?;
        self.record.validate()
    }

    #[inline]
    #[doc(hidden)]
    pub fn check_size(&self) -> Result<()> {
        // Weight is never below encoded size, so only a heavy update needs measuring.
        if self.patch.weight() > limits::UPDATE_BYTES
            && self.patch.encoded_bytes() > limits::UPDATE_BYTES
        {
            return Err(Error::invalid("the update is over the limit of 16 MiB"));
        }
        Ok(())
    }

    /// The amount of `next`, if both only increment the same counter.
    #[inline]
    #[doc(hidden)]
    pub fn joins_count(&self, next: &Self) -> Option<i64> {
        let is_plain = |it: &Self| it.id.is_none() && it.parts.is_none() && it.lifetime.is_none();
        let (field, by) = next.patch.as_count().filter(|_| is_plain(next) && is_plain(self))?;
        self.patch.as_count().filter(|(own, _)| *own == field).map(|_| by)
    }

    /// Whether its record, its id and its fields' changes are all that there is to it.
    #[inline]
    #[doc(hidden)]
    pub fn only_changes_fields(&self) -> bool {
        let Self { patch, lifetime, mistake, is_returning, .. } = self;
        patch.only_changes_fields() && lifetime.is_none() && mistake.is_none() && !is_returning
    }

    /// Itself, and its parts.
    #[inline]
    #[doc(hidden)]
    pub fn pieces(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.parts.iter().flat_map(|parts| parts.iter()))
    }

    /// Adds a wish for new values to its question. It follows [`validate`](Self::validate).
    #[inline]
    #[doc(hidden)]
    pub fn add_shows(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_returning) {
            return Ok(());
        }
        let numbers = self.patch.fields.iter().filter(|(_, change)| change.arithmetic().is_some());
        let shows = Vec::from_iter(numbers.map(|(name, _)| name.clone()));
        if !(1..=limits::RETURNED_FIELDS).contains(&shows.len()) {
            return Err(Error::invalid(format_args!(
                "returning: expected incr, min, max or take on 1 to {} fields",
                limits::RETURNED_FIELDS
            )));
        }
        self.patch.question_mut().shows = shows;
        Ok(())
    }

    /// Moves its changes into its question, if it has one, for the store to decide.
    #[doc(hidden)]
    pub fn pose(&mut self, asker: Asker) {
        if let Some(mut question) = self.patch.take_questions().pop() {
            (question.asker, question.change) = (asker, std::mem::take(&mut self.patch));
            self.patch.push_question(question);
            self.is_posed = true;
        }
    }

    /// Gives the patch its deadline, as of acceptance at `now`, and its normal form.
    #[inline]
    #[doc(hidden)]
    pub fn resolve(&mut self, now: Millis) {
        let after = |ttl| now.saturating_add(ttl).min(Timestamp::MAX.as_millisecond());
        let mut question = self.patch.take_questions().pop();
        let posed = question.as_mut().filter(|_| self.is_posed);
        let patch = posed.map_or(&mut self.patch, |question| &mut question.change);
        match self.lifetime {
            None => {}
            Some(Lifetime::Never) => patch.expiry = Expiry::Never,
            Some(Lifetime::For(ttl)) => patch.expiry = Expiry::At(after(ttl)),
            Some(Lifetime::ForIfNone(ttl)) => patch.expiry = Expiry::IfNone(after(ttl)),
            Some(Lifetime::Until(deadline)) => patch.expiry = Expiry::At(deadline),
        }
        if patch.delete {
            let given = std::mem::take(patch);
            patch.merge(given, now);
        }
        question.into_iter().for_each(|question| self.patch.push_question(question));
        if let Some(parts) = &mut self.parts {
            parts.iter_mut().for_each(|part| part.resolve(now));
        }
    }

    /// The patch of this update alone, had it been accepted at `now`. For testing a sink.
    pub fn into_patch(mut self, now: Timestamp) -> Result<Patch> {
        self.validate()?;
        self.add_shows()?;
        self.pose(Asker::default());
        self.resolve(now.as_millisecond());
        Ok(self.patch)
    }
}
