//! Fields that start anew in each period, as a month's spend does.
//!
//! An update carries the period in which it was accepted, and its record the time of its last
//! reset. So every instance and every resend comes to the same result, whatever its clock says.

use std::sync::Arc;

use crate::{
    Change, Entries, Millis, Name, Patch, Record, Rejection, Value, layouts, timestamp,
    value::Growth,
};

pub(crate) const ZERO: &Value = &Value::Int(0);

#[derive(Clone, Debug, PartialEq)]
pub struct Period {
    pub start: Millis,
    pub end: Millis,
    /// The field that holds the time of the last reset.
    pub since: Name,
    pub fields: Vec<Name>,
    /// Updates of an earlier period have merged into the patch, so a record without `since` is reset too.
    pub follows_another: bool,
}

/// Where a record stands, as seen from a period.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// It was never reset, so what it holds is taken for this period's.
    Unknown,
    Earlier,
    Same,
    Later,
}

impl Period {
    pub(crate) const BYTES: usize = 160;

    pub(crate) fn standing(&self, since: &Value) -> Result<Standing, Rejection> {
        Ok(match since {
            Value::Time(time) if time.as_millisecond() < self.start => Standing::Earlier,
            Value::Time(time) if time.as_millisecond() < self.end => Standing::Same,
            Value::Time(_) => Standing::Later,
            _ if since.is_absent() && self.follows_another => Standing::Earlier,
            _ if since.is_absent() => Standing::Unknown,
            other => {
                let why =
                    format_args!("expected the time of the last reset, found {}", other.kind());
                return Err(Rejection::new(why).at(self.since.clone()));
            }
        })
    }

    fn opening(&self, resets: bool) -> impl Iterator<Item = (Name, Value)> {
        let zeros = self.fields.iter().filter(move |_| resets).map(|it| (it.clone(), ZERO.clone()));
        zeros.chain([(self.since.clone(), Value::Time(timestamp(self.start)))])
    }

    /// Makes a record read as it does in this period.
    pub fn show(&self, record: &mut Record) {
        let since = record.fields.get(&self.since);
        if since.is_some_and(|since| self.standing(since) == Ok(Standing::Earlier)) {
            record.fields.extend(self.opening(true));
        }
    }

    fn drop_changes(&self, changes: &mut Entries) {
        std::mem::take(changes).drain(|name, change| {
            if !self.fields.contains(&name) {
                changes.insert(name, change);
            }
        });
    }
}

#[doc(hidden)]
impl Patch {
    /// Its own changes without their period, for a record whose field of the last reset holds `since`.
    ///
    /// Late changes to the period's fields are dropped, unless they `follow` the record into its period.
    pub fn in_period(&self, since: &Value, follows: bool) -> Result<Self, Rejection> {
        let mut plain = Self { period: None, ..self.own_changes() };
        if let Some(lapsed) = &mut plain.lapsed {
            **lapsed = lapsed.in_period(&Value::Null, follows)?;
        }
        // A record that is only asked about, or removed, is not made for its reset.
        let Some(period) = self.period.as_ref().filter(|_| !self.fields.is_empty()) else {
            return Ok(plain);
        };
        match period.standing(since)? {
            Standing::Same => {}
            Standing::Later if follows || self.fields.get(&period.since).is_some() => {}
            Standing::Later => period.drop_changes(&mut plain.fields),
            standing => {
                let opening = period.opening(standing == Standing::Earlier);
                let mut fields =
                    Entries::from_iter(opening.map(|(name, it)| (name, Change::Put(it))));
                fields.accept(&plain.fields)?;
                fields.merge(std::mem::take(&mut plain.fields), false);
                plain.fields = fields;
            }
        }
        Ok(plain)
    }

    /// Like [`in_period`](Self::in_period). `before` gives a field's value.
    pub fn in_period_of<'a>(
        &self,
        before: impl Fn(&Name) -> &'a Value,
        follows: bool,
    ) -> Result<Self, Rejection> {
        self.in_period(self.period.as_ref().map_or(&Value::Null, |it| before(&it.since)), follows)
    }

    /// Gives this patch the later of the two periods. What the earlier does to the period's fields
    /// would be reset, or be late.
    pub(crate) fn share_period(&mut self, next: &mut Self) -> Growth {
        let Some(period) = next.period.clone() else { return 0 };
        if let Some(Change::Put(since)) = self.fields.get(&period.since) {
            next.in_period(since, false).into_iter().for_each(|plain| *next = plain);
            return 0;
        }
        let Some(own) = &self.period else {
            self.period = Some(period);
            return Period::BYTES as Growth;
        };
        if period.start < own.start {
            own.drop_changes(&mut next.fields);
        } else if period.start > own.start || period.follows_another {
            let before = self.fields.weight() as Growth;
            if period.start > own.start {
                period.drop_changes(&mut self.fields);
            }
            self.period =
                Some(Arc::new(Period { follows_another: true, ..Period::clone(&period) }));
            return self.fields.weight() as Growth - before;
        }
        0
    }
}

layouts! {
    struct Period { start, end, since, fields, follows_another }
}
