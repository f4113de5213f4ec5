//! How the questions of a flush are decided.
//!
//! The store gives back only what each asked field held before the flush. Going through the
//! sequence from there gives every caller's reply, and does so again after a crash.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Asker, Millis, Name, Number, Patch, Premise, Question, Record, Rejection, Reply, Value,
    bytes::{Input, Stored},
    json,
    patch::Expiry,
};

/// What the store must tell, and remember, for a flush's limits, takes and `returning` to be answered.
///
/// [`Patch::apply`] or [`Patch::decide`] gives it, and [`Fence::insert`](super::Fence::insert)
/// keeps it. It is empty for most flushes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer(#[doc(hidden)] pub Record);

#[doc(hidden)]
impl Answer {
    pub const NO_ROW: &str = "the row does not exist";
    /// Stored answers and replies are lists of values, so this field, set to true, says that the
    /// record was missing. No field that is asked for holds a boolean.
    pub(crate) const MISSING: &str = "(missing)";
    const STALE: &str = "(stale)";
    const REPLIES: &str = "(replies)";

    /// For a flush whose replies depend on more than its record's numbers.
    pub(crate) fn of_replies(replies: &[Reply]) -> Self {
        let (mut record, mut bytes) = (Record::default(), Vec::new());
        Cow::Borrowed(replies).put(&mut bytes);
        record.insert(Self::REPLIES, Value::Bytes(bytes));
        Self(record)
    }

    fn replies(&self) -> Option<Vec<Reply>> {
        let Value::Bytes(bytes) = self.0.fields.get(&Self::REPLIES.into())? else { return None };
        Stored::take(&mut Input::new(bytes)).ok()
    }

    /// The record does not exist and may not be made, so no field has changed.
    pub fn missing() -> Self {
        Self::flag(Self::MISSING)
    }

    #[inline]
    pub fn is_missing(&self) -> bool {
        !self.0.fields.is_empty() && self.value(&Self::MISSING.into()) == Value::Bool(true)
    }

    /// A premise did not hold, so nothing has changed.
    pub fn stale() -> Self {
        Self::flag(Self::STALE)
    }

    fn flag(field: &str) -> Self {
        let mut record = Record::default();
        record.insert(field, Value::Bool(true));
        Self(record)
    }

    /// Reads the form that `Display` gives.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |(name, json)| Some((Name::Text(name), json::read::value(json, 1).ok()?));
        let fields = json::read::document(text).ok()?.into_iter().map(field);
        Some(Self(Record { fields: fields.collect::<Option<_>>()?, deadline: None }))
    }

    fn value(&self, field: &Name) -> Value {
        self.0.fields.get(field).cloned().unwrap_or_default()
    }
}

/// As a JSON object.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&json::to_string(&self.0))
    }
}

type Values<'a> = BTreeMap<&'a Name, Value>;

/// Makes those of a plain patch's changes that are to these fields.
fn follow(patch: &Patch, values: &mut Values<'_>) -> Result<(), Rejection> {
    patch.fields.try_for_each(|name, change| {
        let Some(value) = values.get_mut(name) else { return Ok(()) };
        change.fits(value).map(|()| _ = change.apply(value)).map_err(|why| why.at(name.clone()))
    })
}

/// Like [`follow`], for changes that may have a period. It adds them to `all` without that.
fn follow_in_period(
    (piece, is_conditional): (&Patch, bool),
    values: &mut Values<'_>,
    all: &mut Option<&mut Patch>,
) -> Result<(), Rejection> {
    if piece.period.is_none() && all.is_none() {
        return follow(piece, values);
    }
    let plain = piece.in_period_of(|it| values.get(it).unwrap_or(&Value::Null), is_conditional)?;
    follow(&plain, values)?;
    match all {
        Some(all) if all.is_empty() => **all = plain,
        Some(all) => all.follow_with(plain)?,
        None => {}
    }
    Ok(())
}

impl Patch {
    /// Judges the patch's limits against the stored record, of which only the
    /// [asked fields](Self::asked_fields) need be there, and none if it has expired.
    ///
    /// It gives the patch without questions to make in this one's place, in the same atomic step as
    /// the read, and the answer for [`Fence::insert`](super::Fence::insert).
    pub fn decide(&self, stored: &Record) -> Result<(Self, Answer), Rejection> {
        let read = self.as_read(stored);
        // A sink need not give the expiry.
        let holds = |premise: &Premise| {
            premise.holds(&read)
                || matches!((premise, stored.deadline), (Premise::Expires(_), None))
        };
        if !self.premises().iter().all(holds) {
            return Ok((Self::default(), Answer::stale()));
        }
        let stored = |field: &Name| stored.fields.get(field).filter(|_| !self.starts_anew());
        self.decide_from(|field| Ok(stored(field).cloned().unwrap_or_default()))
    }

    /// `start` gives what a field holds in the store, or in a new record if the patch
    /// [starts anew](Self::starts_anew). The caller has checked any premises.
    #[doc(hidden)]
    pub fn decide_from(
        &self,
        mut start: impl FnMut(&Name) -> Result<Value, Rejection>,
    ) -> Result<(Self, Answer), Rejection> {
        if self.needs_case() {
            return Err(Rejection::new("this store keeps no holds, and judges no batches"));
        }
        let values = self.judged_fields().into_iter().map(|field| Ok((field, start(field)?)));
        let values = values.collect::<Result<Values<'_>, Rejection>>()?;
        let (mut answer, mut odd) = (Answer::default(), None);
        for (&field, value) in values.iter().filter(|(_, value)| !value.is_absent()) {
            match Number::of(value) {
                Ok(_) => _ = answer.0.fields.insert(field.clone(), value.clone()),
                Err(why) => {
                    odd = Some(why.at(field.clone()));
                    // An expectation must tell it from no value, and any text will do for that.
                    let mut expected = self.questions().iter().flat_map(|it| &it.expects);
                    if expected.any(|it| it.field == *field) {
                        answer.0.fields.insert(field.clone(), "".into());
                    }
                }
            }
        }
        let mut plain = Self::default();
        let replies = self.reply_to_each(values, Some(&mut plain))?;
        // The answer keeps numbers alone, so anything else must make no difference.
        if let Some(why) = odd.filter(|_| self.replay(&answer).as_ref() != Ok(&replies)) {
            return Err(why);
        }
        Ok((plain, answer))
    }

    /// It merges all that applies into `plain`.
    fn reply_to_each(
        &self,
        mut values: Values<'_>,
        mut plain: Option<&mut Self>,
    ) -> Result<Vec<Reply>, Rejection> {
        if self.questions().first().is_none_or(|first| !first.change.delete) {
            follow_in_period((self, false), &mut values, &mut plain)?;
        } else {
            follow_in_period((self, false), &mut Values::new(), &mut plain)?;
        }
        let mut replies = Vec::with_capacity(self.questions().len());
        for question in self.questions() {
            let before = |name: &Name| values.get(name).unwrap_or(&Value::Null);
            let reply = question.judge(&question.change, before)?;
            if !reply.is_denial() {
                let change = (&question.change, question.is_conditional());
                follow_in_period(change, &mut values, &mut plain)?;
            }
            follow_in_period((&question.after, false), &mut values, &mut plain)?;
            replies.push(reply);
        }
        Ok(replies)
    }

    fn replay(&self, answer: &Answer) -> Result<Vec<Reply>, Rejection> {
        if let Some(replies) = answer.replies() {
            return Ok(replies);
        } else if answer.is_missing() {
            return Ok(vec![Reply::missing(); self.questions().len()]);
        } else if self.has_premises() && *answer == Answer::stale() {
            return Ok(vec![Reply::verdict(false)]);
        }
        let values = self.judged_fields().into_iter().map(|field| (field, answer.value(field)));
        self.reply_to_each(values.collect(), None)
    }

    /// Its updates without a question, which nobody waits to hear a no for, after any delete.
    #[doc(hidden)]
    pub fn unanswered(&self) -> Vec<Self> {
        let mut plain = vec![Self { delete: false, ..self.own_changes() }];
        for question @ Question { after, asker, change, .. } in self.questions() {
            if *asker == crate::sequence::NOBODY && question.only_settles() {
                plain.push(change.clone());
            }
            if plain.last_mut().is_none_or(|last| last.follow_with(after.clone()).is_err()) {
                plain.push(after.clone());
            }
        }
        plain.retain(Self::leaves_value);
        plain
    }

    /// Whether its own changes give some field a value, which takes a record.
    #[doc(hidden)]
    pub fn leaves_value(&self) -> bool {
        self.fields.iter().any(|(_, change)| change.leaves_value())
    }

    /// Whether the store may have judged it otherwise than a copy of the record would.
    #[doc(hidden)]
    pub fn was_unexpected(&self, answer: &Answer) -> bool {
        let mut replies = self.questions().iter().zip(self.replay(answer).unwrap_or_default());
        self.has_premises()
            || answer.replies().is_some()
            || replies.any(|(question, reply)| !question.expects.is_empty() && reply.is_denial())
    }

    /// There are none for an answer that does not belong to this patch.
    #[doc(hidden)]
    pub fn replies(&self, answer: &Answer) -> BTreeMap<Asker, Reply> {
        let mut replies = BTreeMap::<_, Reply>::new();
        for (asker, reply) in self.askers().zip(self.replay(answer).unwrap_or_default()) {
            replies.entry(asker).or_default().absorb(reply);
        }
        replies.remove(&crate::sequence::NOBODY);
        replies
    }

    /// Applies the patch to the stored record at the time `now`, whole or not at all.
    ///
    /// A record that is not stored is `Record::default()`. Afterwards, remove it from the store
    /// if it [is empty](Record::is_empty) and has no expiry.
    pub fn apply(&self, record: &mut Record, now: Timestamp) -> Result<Answer, Rejection> {
        let now = now.as_millisecond();
        record.expire(now);
        if self.is_stale(record) {
            return Ok(Answer::stale());
        } else if self.is_judged() {
            let (plain, answer) = self.decide(record)?;
            return plain.apply_at(record, now).map(|()| answer);
        }
        let patch = self.lapsed.as_deref().filter(|_| record.deadline.is_none()).unwrap_or(self);
        patch.apply_at(record, now).map(|()| Answer::default())
    }

    fn apply_at(&self, record: &mut Record, now: Millis) -> Result<(), Rejection> {
        let stored = record.deadline.map_or(Expiry::Never, Expiry::At);
        let deadline = if let Expiry::At(at) = stored.then(self.expiry) { Some(at) } else { None };
        if deadline.is_some_and(|deadline| deadline <= now) {
            *record = Record::default();
            return Ok(());
        }
        if self.delete {
            record.fields.clear();
        }
        self.fields.fit(&record.fields)?;
        self.fields.apply(&mut record.fields);
        record.deadline = deadline;
        Ok(())
    }
}

#[doc(hidden)]
impl Patch {
    #[inline]
    pub fn premises(&self) -> &[Premise] {
        self.questions().first().map_or(&[], |question| &question.premises)
    }

    #[inline]
    pub fn has_premises(&self) -> bool {
        !self.premises().is_empty()
    }

    /// `stored` is the whole record, as a read would give it.
    pub fn is_stale(&self, stored: &Record) -> bool {
        let stored = self.as_read(stored);
        !self.premises().iter().all(|premise| premise.holds(&stored))
    }

    /// The record as the caller who gave the premises has read it.
    fn as_read<'a>(&self, stored: &'a Record) -> Cow<'a, Record> {
        let mut stored = Cow::Borrowed(stored);
        let first = self.questions().first().filter(|_| self.has_premises());
        if let Some(period) = first.and_then(|it| it.change.period.as_ref()) {
            period.show(stored.to_mut());
        }
        stored
    }
}
