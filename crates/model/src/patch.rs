//! Any number of updates to one record, merged.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Answer, Change, Entries, Millis, Name, Question, Record, Rejection, Text, Value, apply::Growth,
    bytes::Stored, json, sequence::Questions,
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
    pub fn then(self, next: Self) -> Self {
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
    pub delete: bool,
    pub fields: Entries,
    /// The updates that need an answer, and all that followed them. They come after `fields`.
    pub asked: Option<Box<Questions>>,
    pub expiry: Expiry,
    /// What to apply instead if the stored record has no expiry. It exists once a pending
    /// `IfNone` deadline has passed: only the store knows whether that deadline ever held.
    pub lapsed: Option<Box<Patch>>,
    /// The store gives a new record values of its own, so changes after a delete do not fold.
    #[serde(skip)]
    pub has_defaults: bool,
}

impl Patch {
    pub fn deletion() -> Self {
        Self { delete: true, expiry: Expiry::Never, ..Self::default() }
    }

    /// A plain increment of one field.
    #[inline]
    pub fn counting(field: Name, by: i64) -> Self {
        Self { fields: Entries::One(field, Change::Add(by)), ..Self::default() }
    }

    /// The field and the amount, if it is a plain increment and nothing else.
    #[inline]
    pub fn as_count(&self) -> Option<(&Name, i64)> {
        match &self.fields {
            Entries::One(field, Change::Add(by))
                if !self.delete && self.is_timeless() && !self.asks() =>
            {
                Some((field, *by))
            }
            _ => None,
        }
    }

    /// Whether it leaves the expiry alone.
    #[inline]
    pub fn is_timeless(&self) -> bool {
        self.expiry == Expiry::Keep && self.lapsed.is_none()
    }

    /// Whether applying it changes nothing.
    pub fn is_empty(&self) -> bool {
        !self.delete && self.fields.is_empty() && self.expiry == Expiry::Keep && !self.asks()
    }

    /// Without its questions, and what follows them.
    pub fn own_changes(&self) -> Self {
        Self { fields: self.fields.clone(), asked: None, lapsed: self.lapsed.clone(), ..*self }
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
        } else if self.asks() {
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

    /// Whether the deadline that this patch sets has passed, which makes it a delete.
    #[inline]
    pub fn is_expired(&self, now: Millis) -> bool {
        matches!(self.expiry, Expiry::At(deadline) if deadline <= now)
    }

    /// Whether what the patch does depends on the record having an expiry in the store.
    #[inline]
    pub fn has_lapsed(&self, now: Millis) -> bool {
        self.lapsed.is_some() || matches!(self.expiry, Expiry::IfNone(deadline) if deadline <= now)
    }

    /// Whether `next`, accepted at `now`, can merge. `next` has no `lapsed` branch.
    #[inline]
    pub fn accepts(&self, next: &Self, now: Millis) -> Result<(), Rejection> {
        if self.asks() || next.asks() {
            return self.accepts_in_sequence(next, now);
        }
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
    pub fn merge(&mut self, next: Self, now: Millis) -> Growth {
        if self.asks() || next.asks() {
            return self.merge_in_sequence(next, now);
        }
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
        self.has_defaults |= next.has_defaults;
        growth + self.fields.merge(next.fields, self.delete && !self.has_defaults)
    }

    /// The heap that this patch takes, estimated.
    #[inline]
    pub fn weight(&self) -> usize {
        let is_plain = self.lapsed.is_none() && !self.asks();
        self.fields.weight() + if is_plain { 0 } else { self.weigh_rest() }
    }

    fn weigh_rest(&self) -> usize {
        let lapsed = self.lapsed.as_ref().map_or(0, |patch| size_of::<Self>() + patch.weight());
        lapsed + self.questions().iter().map(Question::weight).sum::<usize>()
    }

    /// Its size in the journal.
    pub fn encoded_bytes(&self) -> usize {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes.len()
    }

    /// The patch's only field, if it does nothing else.
    pub fn sole_field(&self) -> Option<Text> {
        let mut names = self.pieces().flat_map(|piece| piece.fields.iter()).map(|(name, _)| name);
        let first = names.next()?;
        (names.all(|name| name == first) && !self.starts_anew()).then(|| first.to_text())
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&json::to_string(self))
    }
}
