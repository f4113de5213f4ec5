//! What holds and settles do to a record. The stores and local answers both go by it.

use super::RecordCopy;
use crate::{
    Change, HoldStep, Millis, Name, Number, Patch, Period, Question, Record, Refusal, Rejection,
    Reply, Value,
    book::{Book, Charge, Hold},
    limits,
};

/// What a decision goes by.
#[derive(Clone, Copy)]
pub struct Terms {
    /// For the record's expiry, which is judged as of acceptance.
    pub accepted: Millis,
    pub now: Millis,
    /// How long a settled hold is remembered.
    pub horizon: Millis,
    /// How many holds a record may have open.
    pub most_holds: u64,
}

impl Terms {
    /// For a local copy, whose engine remembers settles as ids.
    #[inline]
    pub fn at(now: Millis) -> Self {
        Self { accepted: now, now, horizon: 0, most_holds: limits::HOLDS }
    }
}

/// What one update would do.
#[derive(Default)]
pub struct Step {
    pub reply: Reply,
    /// Without questions or a period.
    pub plain: Patch,
    pub hold: Option<Hold>,
}

fn millis(value: &Value) -> Option<Millis> {
    if let Value::Time(time) = value { Some(time.as_millisecond()) } else { None }
}

impl RecordCopy {
    /// Undoes the holds that are due, and gives the patch that does so in the store.
    #[inline]
    pub fn catch_up(&mut self, terms: Terms) -> Option<Patch> {
        if !self.exists || self.has_expired(terms.accepted) {
            self.book.clear();
        }
        let mut all = None::<Patch>;
        while let Some(charge) = self.book.take_due(terms.now) {
            let undo = self.undo(&charge, terms);
            if all.get_or_insert_default().follow_with(undo.clone()).is_ok() {
                self.apply_plain(&undo, terms.accepted);
            }
        }
        all
    }

    /// Takes off what is left of a charge. A reset, an expiry or a removed field may have taken the rest.
    fn undo(&self, charge: &Charge, terms: Terms) -> Patch {
        let is_current =
            |(since, then): &(Name, Millis)| millis(self.value(since, false)) <= Some(*then);
        let periodic = charge.periodic.iter().filter(|_| charge.since.iter().all(is_current));
        let undo = |(name, amount): &(Name, Number)| {
            let (value, change) = (self.value(name, false), Change::adding(amount.negated()));
            (!value.is_absent() && change.fits(value).is_ok()).then(|| (name.clone(), change))
        };
        let has_ended = charge.ends.is_some_and(|ends| ends <= terms.accepted);
        let fields = charge.amounts.iter().chain(periodic).filter(|_| !has_ended).filter_map(undo);
        Patch { fields: fields.collect(), ..Patch::default() }
    }

    fn charge(&self, change: &Patch, plain: &Patch, is_new: bool) -> Charge {
        let mut charge = Charge { ends: self.deadline.filter(|_| !is_new), ..Charge::default() };
        let period = change.period.as_deref();
        // A late one has lost its changes to the period's fields.
        for (name, change) in change.fields.iter().filter(|it| plain.fields.get(it.0).is_some()) {
            let is_periodic = period.is_some_and(|it| it.fields.contains(name));
            let amounts = if is_periodic { &mut charge.periodic } else { &mut charge.amounts };
            amounts.extend(change.arithmetic().and_then(|it| Some((name.clone(), it.add?))));
        }
        charge.since = period.map(|period| {
            let since = millis(self.value(&period.since, is_new)).unwrap_or(Millis::MIN);
            (period.since.clone(), since.max(period.start))
        });
        charge
    }

    /// What an update would do to a copy that has [caught up](Self::catch_up).
    pub fn plan(
        &self,
        question: &Question,
        change: &Patch,
        terms: Terms,
    ) -> Result<Step, Rejection> {
        if self.blank.is_none() && !self.exists {
            return Ok(Step { reply: Reply::missing(), ..Step::default() });
        }
        let is_new = change.delete || self.has_expired(terms.accepted);
        let before = |field: &Name| self.value(field, is_new);
        let step = question.hold.as_deref();
        let id = step.and_then(HoldStep::id);
        let known = id.and_then(|id| self.book.get(id, terms.now));
        let until = match step {
            Some(HoldStep::Take { ttl, .. }) => Some(terms.now.saturating_add(*ttl)),
            Some(HoldStep::Granted { until, .. }) => Some(*until),
            _ => None,
        };
        if let Some(known) = known.filter(|it| it.charge.is_none() || until.is_some()) {
            let renewal = |until: Millis| Hold { until: until.max(known.until), ..known.clone() };
            let hold = until.filter(|_| known.charge.is_some()).map(renewal);
            return Ok(Step {
                reply: self.repeat(question, change, terms)?,
                hold,
                ..Step::default()
            });
        } else if until.is_some_and(|until| until <= terms.now) {
            return Ok(Step::default());
        } else if matches!(step, Some(HoldStep::Take { .. }))
            && self.book.head.open >= terms.most_holds
        {
            return Ok(Step { reply: Reply::refused(Refusal::TooManyHolds), ..Step::default() });
        }
        let mut plain = change.in_period_of(before, question.is_conditional())?;
        let mut reply = match known.and_then(|it| it.charge.as_ref()).filter(|_| !is_new) {
            Some(charge) => {
                let own = std::mem::replace(&mut plain, self.undo(charge, terms));
                plain.follow_with(own)?;
                question.judge(&plain, before)?
            }
            None => question.judge(change, before)?,
        };
        if reply.is_denial() {
            return Ok(Step { reply, ..Step::default() });
        } else if self.blank.is_none() && is_new && !plain.fields.is_empty() {
            return Err(Rejection::new(crate::Answer::NO_ROW));
        }
        reply.granted = question.is_conditional().then_some(true);
        let hold = id.map(|id| Hold {
            id: id.clone(),
            until: until.unwrap_or(terms.now.saturating_add(terms.horizon)),
            charge: until.map(|_| self.charge(change, &plain, is_new)),
        });
        Ok(Step { reply, plain, hold })
    }

    /// The change as one of the record's period, if that is a later one than its own.
    pub fn in_own_period(&self, change: &Patch) -> Option<Patch> {
        let period = change.period.as_deref()?;
        let start = millis(self.value(&period.since, false)).filter(|&it| it >= period.end)?;
        let period = Period { start, end: start + 1, ..period.clone() };
        Some(Patch { period: Some(period.into()), ..change.clone() })
    }

    /// The reply to a hold or a settle that has been here before.
    pub fn repeat(
        &self,
        question: &Question,
        change: &Patch,
        terms: Terms,
    ) -> Result<Reply, Rejection> {
        let shows = Question { shows: question.shows.clone(), ..Question::default() };
        let nothing = Patch { period: change.period.clone(), ..Patch::default() };
        let reply = shows.judge(&nothing, |it| self.value(it, self.has_expired(terms.accepted)))?;
        Ok(Reply { granted: question.is_conditional().then_some(true), is_repeat: true, ..reply })
    }

    pub fn take(&mut self, step: &Step, terms: Terms) {
        self.apply_plain(&step.plain, terms.accepted);
        match &step.hold {
            Some(hold) if hold.charge.is_none() && hold.until <= terms.now => {
                _ = self.book.remove(&hold.id)
            }
            Some(hold) => self.book.put(hold.clone()),
            None => {}
        }
    }

    /// Itself with only these of its holds, which is quick however many it has.
    pub fn excerpt<'a>(&self, ids: impl Iterator<Item = &'a crate::Text>, now: Millis) -> Self {
        let mut book = Book::of(self.book.head);
        ids.filter_map(|id| self.book.get(id, now)).for_each(|hold| book.load(hold.clone()));
        Self { values: self.values.clone(), blank: self.blank.clone(), book, ..*self }
    }

    /// How much of each number is held.
    pub fn held(mut self, now: Millis) -> Record {
        let (terms, mut held) = (Terms::at(now), Record::default());
        self.catch_up(terms);
        for (name, value) in &self.values {
            let zero = Number::of(value).ok().and_then(|it| it.zero()?.to_value().ok());
            held.fields.extend(zero.map(|zero| (name.clone(), zero)));
        }
        for charge in self.book.holds().filter_map(|hold| hold.charge.as_ref()) {
            for (name, undo) in self.undo(charge, terms).fields.iter() {
                let amount = undo.arithmetic().and_then(|it| it.add);
                if let Some((amount, sum)) = amount.zip(held.fields.get_mut(name)) {
                    Change::adding(amount.negated()).apply(sum);
                }
            }
        }
        held
    }
}
