//! Any number of updates to one record, merged.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Answer, Change, Entries, Millis, Name, Record, Rejection, Text, Value, apply::Growth, json,
    limits,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    #[default]
    Keep,
    Never,
    At(Millis),
    IfNone(Millis),
}

impl Expiry {
    fn then(self, next: Self) -> Self {
        match (self, next) {
            (_, Self::Keep) | (Self::At(_) | Self::IfNone(_), Self::IfNone(_)) => self,
            (Self::Never, Self::IfNone(deadline)) => Self::At(deadline),
            _ => next,
        }
    }
}

/// Any number of updates to one record, merged. `Display` gives it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Patch {
    /// The record is removed first. Every change then starts with a constant, unless
    /// `has_defaults`.
    pub(crate) delete: bool,
    pub(crate) fields: Entries,
    /// How many questions the fields hold.
    pub(crate) questions: u16,
    pub(crate) expiry: Expiry,
    /// What to apply instead if the stored record has no expiry. It exists once a pending
    /// `IfNone` deadline has passed: only the store knows whether that deadline ever held.
    pub(crate) lapsed: Option<Box<Patch>>,
    /// The store gives a new record values of its own, so changes after a delete do not fold.
    #[serde(skip)]
    pub(crate) has_defaults: bool,
}

impl Patch {
    pub(crate) fn deletion() -> Self {
        Self { delete: true, expiry: Expiry::Never, ..Self::default() }
    }

    /// A plain increment of one field.
    #[inline]
    pub(crate) fn counting(field: Name, by: i64) -> Self {
        Self { fields: Entries::One(field, Change::Add(by)), ..Self::default() }
    }

    /// The field and the amount, if it is a plain increment and nothing else.
    #[inline]
    pub(crate) fn as_count(&self) -> Option<(&Name, i64)> {
        match &self.fields {
            Entries::One(field, Change::Add(by)) if !self.delete && self.is_timeless() => {
                Some((field, *by))
            }
            _ => None,
        }
    }

    /// Whether it leaves the expiry alone.
    #[inline]
    pub(crate) fn is_timeless(&self) -> bool {
        self.expiry == Expiry::Keep && self.lapsed.is_none()
    }

    /// Whether applying it changes nothing.
    pub fn is_empty(&self) -> bool {
        !self.delete && self.fields.is_empty() && self.expiry == Expiry::Keep
    }

    /// Applies the patch to the stored record at the time `now`, whole or not at all.
    ///
    /// A record that is not stored is `Record::default()`. Afterwards, remove it from the store
    /// if it [is empty](Record::is_empty) and has no expiry.
    pub fn apply(&self, record: &mut Record, now: Timestamp) -> Result<Answer, Rejection> {
        let now = now.as_millisecond();
        record.expire(now);
        let patch = self.lapsed.as_deref().filter(|_| record.deadline.is_none()).unwrap_or(self);
        let answer = patch.answer(record);
        patch.apply_at(record, now).map(|()| answer)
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

    /// Whether the deadline that this patch sets has passed, which makes it a delete.
    #[inline]
    pub(crate) fn is_expired(&self, now: Millis) -> bool {
        matches!(self.expiry, Expiry::At(deadline) if deadline <= now)
    }

    /// Whether what the patch does depends on the record having an expiry in the store.
    #[inline]
    pub(crate) fn has_lapsed(&self, now: Millis) -> bool {
        self.lapsed.is_some() || matches!(self.expiry, Expiry::IfNone(deadline) if deadline <= now)
    }

    /// Whether `next` has to wait for this patch to be sealed: merging would discard a question,
    /// or make too many.
    #[inline]
    pub(crate) fn holds_back(&self, next: &Self, now: Millis) -> bool {
        if !self.asks() {
            return next.asks() && !next.delete && self.has_lapsed(now);
        }
        next.delete
            || self.is_expired(now)
            || self.has_lapsed(now)
            || self.questions.saturating_add(next.questions) > limits::QUESTIONS
    }

    /// Whether `next`, accepted at `now`, can merge. `next` has no `lapsed` branch.
    #[inline]
    pub(crate) fn accepts(&self, next: &Self, now: Millis) -> Result<(), Rejection> {
        if next.delete {
            return Ok(());
        }
        if let Some(lapsed) = &self.lapsed {
            lapsed.accepts(next, now)?;
        }
        let expired = self.is_expired(now);
        if expired || self.delete || self.has_lapsed(now) {
            next.fields.try_for_each(|name, change| match self.fields.get(name) {
                Some(_) if self.delete && !expired => Ok(()),
                _ => change.fits(&Value::Null).map_err(|e| e.at(name.clone())),
            })?;
        }
        if expired { Ok(()) } else { self.fields.accept(&next.fields) }
    }

    /// Merges a patch that this one [accepts](Self::accepts), and returns its growth in weight.
    #[inline]
    pub(crate) fn merge(&mut self, next: Self, now: Millis) -> Growth {
        let mut growth = 0;
        if next.delete || self.is_expired(now) {
            growth -= self.weight() as Growth;
            *self = Self::deletion();
        } else if self.has_lapsed(now) {
            let lapsed = self.lapsed.get_or_insert_with(|| {
                growth += size_of::<Self>() as Growth;
                Box::new(Self::deletion())
            });
            growth += lapsed.merge(next.clone(), now);
        }
        self.expiry = self.expiry.then(next.expiry);
        self.questions = self.questions.saturating_add(next.questions);
        self.has_defaults |= next.has_defaults;
        growth + self.fields.merge(next.fields, self.delete && !self.has_defaults)
    }

    /// The heap that this patch takes, estimated.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        self.fields.weight() + self.lapsed.as_ref().map_or(0, |p| size_of::<Self>() + p.weight())
    }

    /// Its size in the journal.
    pub(crate) fn encoded_bytes(&self) -> usize {
        postcard::serialize_with_flavor(self, postcard::ser_flavors::Size::default())
            .unwrap_or(usize::MAX)
    }

    /// The patch's only field, if it does nothing else.
    pub(crate) fn sole_field(&self) -> Option<Text> {
        let (name, _) = self.fields.iter().next()?;
        (self.fields.len() == 1 && !self.delete).then(|| name.to_text())
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&json::to_string(self))
    }
}
