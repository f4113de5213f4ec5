//! Any number of updates to one record, merged.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Change, Entries, Expectation, HoldStep, Limit, Millis, Name, Period, Premise, RecordId,
    Rejection, Text, Value, bytes::Stored, value::Growth,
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
    #[doc(hidden)]
    pub delete: bool,
    #[doc(hidden)]
    pub fields: Entries,
    /// The updates that need an answer, and all that followed them. They come after `fields`.
    #[doc(hidden)]
    pub asked: Option<Box<Questions>>,
    #[doc(hidden)]
    pub expiry: Expiry,
    /// What to apply instead if the stored record has no expiry. It exists once a pending
    /// `IfNone` deadline has passed: only the store knows whether that deadline ever held.
    #[doc(hidden)]
    pub lapsed: Option<Box<Patch>>,
    /// The store gives a new record values of its own, so changes after a delete do not fold.
    #[serde(skip)]
    #[doc(hidden)]
    pub has_defaults: bool,
    /// That of its own changes, on a table with `reset`.
    #[serde(skip)]
    #[doc(hidden)]
    pub period: Option<Arc<Period>>,
}

impl Patch {
    #[doc(hidden)]
    pub fn deletion() -> Self {
        Self { delete: true, expiry: Expiry::Never, ..Self::default() }
    }

    /// A plain increment of one field.
    #[inline]
    #[doc(hidden)]
    pub fn counting(field: Name, by: i64) -> Self {
        Self::changing(Entries::One(field, Change::Add(by)))
    }

    #[inline]
    #[doc(hidden)]
    pub fn changing(fields: Entries) -> Self {
        Self { fields, ..Self::default() }
    }

    /// The field and the amount, if it is a plain increment and nothing else.
    #[inline]
    #[doc(hidden)]
    pub fn as_count(&self) -> Option<(&Name, i64)> {
        match &self.fields {
            Entries::One(field, Change::Add(by)) if self.only_changes_fields() => {
                Some((field, *by))
            }
            _ => None,
        }
    }

    #[inline]
    #[doc(hidden)]
    pub fn only_changes_fields(&self) -> bool {
        !self.delete && self.is_timeless() && !self.is_judged()
    }

    /// Whether it leaves the expiry alone.
    #[inline]
    #[doc(hidden)]
    pub fn is_timeless(&self) -> bool {
        self.expiry == Expiry::Keep && self.lapsed.is_none()
    }

    /// Whether applying it changes nothing.
    pub fn is_empty(&self) -> bool {
        !self.delete && self.fields.is_empty() && self.expiry == Expiry::Keep && !self.asks()
    }

    /// Without its questions, and what follows them.
    #[doc(hidden)]
    pub fn own_changes(&self) -> Self {
        let (fields, lapsed, period) =
            (self.fields.clone(), self.lapsed.clone(), self.period.clone());
        Self { fields, asked: None, lapsed, period, ..*self }
    }

    /// Whether the deadline that this patch sets has passed, which makes it a delete.
    #[inline]
    #[doc(hidden)]
    pub fn is_expired(&self, now: Millis) -> bool {
        matches!(self.expiry, Expiry::At(deadline) if deadline <= now)
    }

    /// Whether what the patch does depends on the record having an expiry in the store.
    #[inline]
    #[doc(hidden)]
    pub fn has_lapsed(&self, now: Millis) -> bool {
        self.lapsed.is_some() || matches!(self.expiry, Expiry::IfNone(deadline) if deadline <= now)
    }

    /// Whether `next`, accepted at `now`, can merge. `next` has no `lapsed` branch.
    #[inline]
    #[doc(hidden)]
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
    #[doc(hidden)]
    pub fn merge(&mut self, mut next: Self, now: Millis) -> Growth {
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
        if next.period.is_some() {
            growth += self.share_period(&mut next);
        }
        self.expiry = self.expiry.then(next.expiry);
        self.has_defaults |= next.has_defaults;
        growth + self.fields.merge(next.fields, self.delete && !self.has_defaults)
    }

    /// The heap that this patch takes, estimated.
    #[inline(always)]
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        let is_plain = self.lapsed.is_none() && !self.is_judged();
        self.fields.weight() + if is_plain { 0 } else { self.weigh_rest() }
    }

    fn weigh_rest(&self) -> usize {
        let lapsed = self.lapsed.as_ref().map_or(0, |patch| size_of::<Self>() + patch.weight());
        let period = if self.period.is_some() { Period::BYTES } else { 0 };
        lapsed + period + self.questions().iter().map(Question::weight).sum::<usize>()
    }

    /// Its size in the journal.
    #[doc(hidden)]
    pub fn encoded_bytes(&self) -> usize {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes.len()
    }

    /// The patch's only field, if it does nothing else.
    #[doc(hidden)]
    pub fn sole_field(&self) -> Option<Text> {
        let mut names = self.pieces().flat_map(|piece| piece.fields.iter()).map(|(name, _)| name);
        let first = names.next()?;
        (names.all(|name| name == first) && !self.starts_anew()).then(|| first.to_text())
    }
}

/// Names the update that asked: the hash of its id, or a random stand-in.
pub type Asker = [u8; 16];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub asker: Asker,
    pub limits: Vec<Limit>,
    /// One that has these has no limits, and a yes gives their fields' values before it.
    pub expects: Vec<Expectation>,
    /// One that has these is alone in its patch, and the store checks them before all else.
    pub premises: Vec<Premise>,
    /// The fields whose values the reply includes.
    pub shows: Vec<Name>,
    /// What the update does if all of its limits hold.
    pub change: Patch,
    /// The plain updates that were accepted between it and the next question, merged.
    pub after: Patch,
    #[serde(skip)]
    pub hold: Option<Box<HoldStep>>,
    /// One that has these is an atomic batch, and has nothing else.
    #[serde(skip)]
    pub members: Vec<Member>,
}

/// One update of an atomic batch that the store judges.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub record: RecordId,
    pub question: Question,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Questions {
    /// There is at least one.
    pub(crate) all: Vec<Question>,
    pub(crate) first_deadline: Millis,
    /// Something here that cannot be denied replaces the expiry.
    pub(crate) renews: bool,
    /// Some caller waits for the store's answer.
    #[serde(skip)]
    pub(crate) is_awaited: bool,
}
