//! Fields that start anew in each period, as a month's spend does.
//!
//! An update carries the period in which it was accepted, and its record the time of its last
//! reset. So every instance and every resend comes to the same result, whatever its clock says.

use crate::{Entries, Millis, Name, Record, Rejection, Value, layouts, timestamp};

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

    pub(crate) fn opening(&self, resets: bool) -> impl Iterator<Item = (Name, Value)> {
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

    pub(crate) fn drop_changes(&self, changes: &mut Entries) {
        std::mem::take(changes).drain(|name, change| {
            if !self.fields.contains(&name) {
                changes.insert(name, change);
            }
        });
    }
}

layouts! {
    struct Period { start, end, since, fields, follows_another }
}
