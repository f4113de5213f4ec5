//! One caller's atomic change to one record.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    Append, Bound, Change, Entries, Limit, Millis, Name, Number, Packed, Patch, Path, RecordId,
    Rejection, Result, Side, Sketch, Start, Text, Value, limits, ops::distinct,
};

/// Of an update with an id. Zeros stand for one that is not known.
pub type Fingerprint = [u8; 2];

/// An expiry as callers give it, before acceptance turns it into a deadline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    Never,
    For(Millis),
    ForIfNone(Millis),
    Until(Millis),
}

/// One atomic change to one record.
///
/// ```
/// # use coalescer_model as coalescer;
/// use coalescer::Update;
///
/// let update = Update::new("post:42")
///     .incr("likes", 1)
///     .incr(("likes_by_country", "NZ"), 1)
///     .add("fans", ["u7"]);
/// ```
///
/// Its paths must not overlap. A mistake in building it is reported when it is written.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "an update does nothing until it is written"]
pub struct Update {
    #[doc(hidden)]
    pub record: RecordId,
    #[doc(hidden)]
    pub id: Option<Text>,
    #[doc(hidden)]
    pub fingerprint: Fingerprint,
    /// Until it is [posed](Self::pose), its changes stand beside its question, and not in it.
    #[doc(hidden)]
    pub patch: Patch,
    #[doc(hidden)]
    pub lifetime: Option<Lifetime>,
    #[doc(hidden)]
    pub mistake: Option<Rejection>,
    #[doc(hidden)]
    pub is_returning: bool,
    #[doc(hidden)]
    pub is_posed: bool,
    /// Whether this instance answers it, where its table is not to decide that.
    #[doc(hidden)]
    pub is_local: Option<bool>,
    /// What it does to the records over which its table splits fields.
    /// It is boxed because it is rare, and updates are moved a lot.
    #[doc(hidden)]
    pub parts: Option<Box<Vec<Update>>>,
}

impl Update {
    /// The longest update, in bytes.
    pub const MAX_BYTES: usize = limits::UPDATE_BYTES;

    /// An empty update of a record: a key in the default table, or a [`RecordId`].
    #[inline]
    pub fn new(record: impl Into<RecordId>) -> Self {
        Self::of(record.into(), Patch::default())
    }

    #[inline(always)]
    #[doc(hidden)]
    pub fn of(record: RecordId, patch: Patch) -> Self {
        Self {
            record,
            id: None,
            fingerprint: [0; 2],
            patch,
            lifetime: None,
            mistake: None,
            is_returning: false,
            is_posed: false,
            is_local: None,
            parts: None,
        }
    }

    /// The record that it changes.
    pub fn record(&self) -> &RecordId {
        &self.record
    }

    /// Names the table.
    pub fn table(mut self, table: impl Into<Text>) -> Self {
        self.record.table = table.into();
        self
    }

    /// Makes resending safe: an id that this record has accepted before is acknowledged and skipped.
    /// Another update under that id is refused; only its times may differ.
    pub fn id(mut self, id: impl Into<Text>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Removes the record and its expiry, before the rest of this update.
    pub fn delete(mut self) -> Self {
        self.patch.delete = true;
        self
    }

    /// Replaces a value. Null, or an empty list or map, removes it.
    pub fn set(self, path: impl Into<Path>, value: impl Into<Value>) -> Self {
        let (path, value) = (path.into(), value.into());
        let checked = value.validate(path.rest.len() + 1);
        let change = if value.is_absent() { Change::UNSET } else { Change::Put(value) };
        self.change(path, checked.map(|()| change))
    }

    /// Sets a value only where there is none.
    pub fn set_if_absent(self, path: impl Into<Path>, value: impl Into<Value>) -> Self {
        let (path, value) = (path.into(), value.into());
        if value.is_absent() {
            return self;
        }
        let checked = value.validate(path.rest.len() + 1);
        self.change(path, checked.map(|()| Change::Default(value)))
    }

    /// Removes a value.
    pub fn unset(self, path: impl Into<Path>) -> Self {
        self.change(path.into(), Ok(Change::UNSET))
    }

    /// Adds an integer, a float or a decimal. An absent value counts as 0.
    #[inline(always)]
    pub fn incr(mut self, path: impl Into<Path>, by: impl Into<Value>) -> Self {
        let change = match by.into() {
            Value::Int(by) => Ok(Change::Add(by)),
            Value::Time(_) => Err(Rejection::new("a time cannot be added; use min or max")),
            by => arithmetic(&by, Start::Zero),
        };
        self.change_in_place(path.into(), change);
        self
    }

    /// Keeps the smaller of the value and this number or time.
    #[inline(always)]
    pub fn min(self, path: impl Into<Path>, bound: impl Into<Value>) -> Self {
        self.change(path.into(), arithmetic(&bound.into(), Start::High))
    }

    /// Keeps the larger of the value and this number or time.
    #[inline(always)]
    pub fn max(self, path: impl Into<Path>, bound: impl Into<Value>) -> Self {
        self.change(path.into(), arithmetic(&bound.into(), Start::Low))
    }

    /// Applies the whole update only if the field is at most this afterwards. A field without a
    /// value counts as 0. `Receipt::granted` tells whether it applied.
    ///
    /// The write waits for the store, unless the table has [local answers](crate::config::Answers).
    pub fn at_most(self, field: impl Into<Text>, bound: impl Into<Bound>) -> Self {
        self.limit(Limit::new(field.into(), Side::AtMost, bound.into()))
    }

    /// Like [`at_most`](Self::at_most), from below.
    pub fn at_least(self, field: impl Into<Text>, bound: impl Into<Bound>) -> Self {
        self.limit(Limit::new(field.into(), Side::AtLeast, bound.into()))
    }

    #[doc(hidden)]
    pub fn limit(mut self, limit: Result<Limit, Rejection>) -> Self {
        let limits = &mut self.patch.question_mut().limits;
        match limit {
            Ok(_) if limits.len() == limits::LIMITS => {
                self.mistaken(Rejection::new(format_args!("more than {} limits", limits::LIMITS)))
            }
            Ok(limit) => {
                limits.reserve_exact(1);
                limits.push(limit);
                self
            }
            Err(mistake) => self.mistaken(mistake),
        }
    }

    /// Subtracts `amount` from a field if at least that much is left: an [`incr`](Self::incr) by
    /// its negative, with [`at_least`](Self::at_least) 0.
    pub fn take(self, field: impl Into<Path>, amount: impl Into<Value>) -> Self {
        let (path, amount) = (field.into(), amount.into());
        let by = amount.validate(0).and(Number::of(&amount)).and_then(|amount| {
            if !path.rest.is_empty() {
                return Err(Rejection::new("take works on a field, not inside its maps"));
            }
            if !amount.is_positive() {
                return Err(Rejection::new("expected a number above 0 to take"));
            }
            amount.negated().to_value()
        });
        match by {
            Ok(by) => self.limit(Ok(Limit::not_negative(path.field.clone()))).incr(path, by),
            Err(mistake) => self.change(path, Err(mistake)),
        }
    }

    /// Asks for the new value of each field that it changes with `incr`, `min`, `max` or `take`,
    /// as it was right after this very update. It waits as [`at_most`](Self::at_most) does.
    pub fn returning(mut self) -> Self {
        self.is_returning = true;
        self
    }

    /// Appends items to a list.
    pub fn append<V: Into<Value>>(
        self,
        path: impl Into<Path>,
        items: impl IntoIterator<Item = V>,
    ) -> Self {
        let items = items.into_iter().map(Into::into).collect();
        self.extend_list(path.into(), Append { items, keep_last: None })
    }

    /// Appends items to a list, then keeps only its last `keep_last`.
    pub fn append_capped<V: Into<Value>>(
        self,
        path: impl Into<Path>,
        items: impl IntoIterator<Item = V>,
        keep_last: u64,
    ) -> Self {
        let items = items.into_iter().map(Into::into).collect();
        self.extend_list(path.into(), Append { items, keep_last: Some(keep_last) })
    }

    /// Adds strings or integers to a set.
    pub fn add<N: Into<Name>>(
        self,
        path: impl Into<Path>,
        members: impl IntoIterator<Item = N>,
    ) -> Self {
        self.members(path.into(), members.into_iter().map(|name| (name.into(), true)).collect())
    }

    /// Removes strings or integers from a set.
    pub fn remove<N: Into<Name>>(
        self,
        path: impl Into<Path>,
        members: impl IntoIterator<Item = N>,
    ) -> Self {
        self.members(path.into(), members.into_iter().map(|name| (name.into(), false)).collect())
    }

    /// Counts strings or integers, each once however often it comes, without keeping them. The value
    /// reads as an integer, which is an estimate within 1% as a rule. An integer counts as its digits.
    pub fn distinct<N: Into<Name>>(
        self,
        path: impl Into<Path>,
        members: impl IntoIterator<Item = N>,
    ) -> Self {
        match distinct::of(members.into_iter().map(Into::into)) {
            sketch if sketch == Sketch::default() => self,
            sketch => self.unite(path, sketch),
        }
    }

    /// Like [`distinct`](Self::distinct), with all the members that a sketch has counted.
    pub fn unite(self, path: impl Into<Path>, sketch: Sketch) -> Self {
        self.change(path.into(), Ok(Change::Distinct(sketch)))
    }

    /// Makes the record expire this long after the update is accepted.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.live(Lifetime::For(millis(ttl)))
    }

    /// Like [`ttl`](Self::ttl), but only where the record has no expiry: a rate window.
    pub fn ttl_if_none(self, ttl: Duration) -> Self {
        match millis(ttl) {
            0 => self.mistaken(Rejection::new("ttl_if_none: expected more than 0 seconds")),
            ttl => self.live(Lifetime::ForIfNone(ttl)),
        }
    }

    /// Makes the record expire at this time.
    pub fn expire_at(self, time: Timestamp) -> Self {
        self.live(Lifetime::Until(time.as_millisecond()))
    }

    /// Removes the record's expiry.
    pub fn never_expire(self) -> Self {
        self.live(Lifetime::Never)
    }

    #[doc(hidden)]
    pub fn live(mut self, lifetime: Lifetime) -> Self {
        match self.lifetime.replace(lifetime) {
            Some(_) => {
                self.mistaken(Rejection::new("use only one of ttl, ttl_if_none and expire_at"))
            }
            None => self,
        }
    }

    pub(crate) fn extend_list(self, path: Path, mut append: Append) -> Self {
        let checked = append.items.iter().try_for_each(|item| item.validate(path.rest.len() + 2));
        append.trim();
        match append.keep_last {
            None if append.items.is_empty() => self,
            Some(0) => self.change(path, checked.map(|()| Change::UNSET)),
            _ => self.change(path, checked.map(|()| Change::Append(Box::new(append)))),
        }
    }

    fn members(self, path: Path, members: BTreeMap<Name, bool>) -> Self {
        if members.is_empty() { self } else { self.change(path, Ok(Change::Members(members))) }
    }

    #[inline(always)]
    fn change(mut self, path: Path, change: Result<Change, Rejection>) -> Self {
        self.change_in_place(path, change);
        self
    }

    #[inline(always)]
    fn change_in_place(&mut self, path: Path, change: Result<Change, Rejection>) {
        match change {
            // The usual update has one field.
            Ok(change) if path.rest.is_empty() && matches!(self.patch.fields, Entries::None) => {
                self.patch.fields.insert(path.field, change);
            }
            change => self.add_change(path, change),
        }
    }

    fn add_change(&mut self, Path { field, rest }: Path, change: Result<Change, Rejection>) {
        let placed = match rest.len() {
            limits::DEPTH.. => Err(Rejection::too_deep().at(field)),
            _ => place(&mut self.patch.fields, field, &rest, change),
        };
        self.mistake = self.mistake.take().or(placed.err());
    }

    #[doc(hidden)]
    pub fn mistaken(mut self, mistake: Rejection) -> Self {
        self.mistake.get_or_insert(mistake);
        self
    }
}

pub(crate) fn millis(duration: Duration) -> Millis {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(Millis::MAX)
}

#[inline]
fn arithmetic(operand: &Value, start: Start) -> Result<Change, Rejection> {
    let number = Number::of(operand)?;
    operand.validate(0)?;
    Ok(Change::Number(Packed::lone(start, number)))
}

/// Puts a change at the end of a path, which no other change of the update may lie on or under.
fn place(
    entries: &mut Entries,
    name: Name,
    rest: &[Name],
    change: Result<Change, Rejection>,
) -> Result<(), Rejection> {
    let change = match (entries.get_mut(&name), rest.split_first()) {
        (None, None) => change,
        (None, Some((next, rest))) => {
            let mut inner = Entries::None;
            place(&mut inner, next.clone(), rest, change).map(|()| Change::Map(Box::new(inner)))
        }
        (Some(Change::Map(inner)), Some((next, rest))) => {
            return place(inner, next.clone(), rest, change).map_err(|e| e.at(name));
        }
        (Some(_), _) => Err(Rejection::new("two operations of this update overlap here")),
    };
    match change {
        Ok(change) => entries.insert(name, change),
        Err(mistake) => return Err(mistake.at(name)),
    }
    Ok(())
}
