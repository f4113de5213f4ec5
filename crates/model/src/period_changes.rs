//! What a period does to the changes of a patch.

use std::sync::Arc;

use crate::{
    Change, Entries, Name, Patch, Period, Rejection, Value, period::Standing, value::Growth,
};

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
