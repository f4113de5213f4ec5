//! What an update takes for granted about a field, so that its reply can be worked out.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{Name, Number, Value};

/// Unlike a limit, it is judged before the update, and a value of the wrong type is a plain no.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expectation {
    pub field: Name,
    pub may_be_absent: bool,
    /// The least and the most that it may hold, if anything. Between integers it must be whole.
    /// Otherwise it must be a number that the bounds can be added to.
    pub range: Option<(Number, Number)>,
}

impl Expectation {
    pub fn is_whole(&self) -> bool {
        matches!(self.range, Some((Number::Int(_), _)))
    }

    #[inline]
    pub fn holds(&self, value: &Value) -> bool {
        if value.is_absent() {
            return self.may_be_absent;
        }
        let (Ok(number), Some((low, high))) = (Number::of(value), self.range) else { return false };
        let is_of_its_kind = match (low, number) {
            (_, Number::Int(_))
            | (Number::Float(_), Number::Float(_))
            | (Number::Decimal(_), Number::Decimal(_)) => true,
            (Number::Int(_), Number::Decimal(number)) => number.is_integer(),
            (Number::Int(_), Number::Float(number)) => number.fract() == 0.0,
            _ => false,
        };
        is_of_its_kind
            && number.compare(low).is_ok_and(Ordering::is_ge)
            && number.compare(high).is_ok_and(Ordering::is_le)
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.field.weight()
    }
}
