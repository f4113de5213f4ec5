//! Any run of `incr`, `min` and `max` is one *add, then clamp*.

use serde::{Deserialize, Serialize};

use crate::{Rejection, Value, layouts, number::Number};

/// What an absent field counts as: zero for `incr`, above all for `min`, below all for `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    Zero,
    High,
    Low,
}

/// Adds `add`, raises the sum to `low`, then lowers it to `high`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arithmetic {
    /// Has the widest kind of the whole run. `None` for times, which do not add.
    pub add: Option<Number>,
    pub low: Option<Number>,
    pub high: Option<Number>,
    pub start: Start,
}

impl Arithmetic {
    pub fn incr(by: Number) -> Self {
        Self { add: Some(by), low: None, high: None, start: Start::Zero }
    }

    pub fn min(bound: Number) -> Self {
        Self { add: bound.zero(), low: None, high: Some(bound), start: Start::High }
    }

    pub fn max(bound: Number) -> Self {
        Self { add: bound.zero(), low: Some(bound), high: None, start: Start::Low }
    }

    /// The one operation that `start` tells.
    #[inline]
    pub fn lone(start: Start, operand: Number) -> Self {
        match start {
            Start::Zero => Self::incr(operand),
            Start::High => Self::min(operand),
            Start::Low => Self::max(operand),
        }
    }

    #[inline]
    fn eval(&self, mut number: Number) -> Result<Number, Rejection> {
        if let Some(add) = self.add {
            number = number.add(add)?;
        }
        if let Some(low) = self.low {
            number = number.max(low)?;
        }
        self.high.map_or(Ok(number), |high| number.min(high))
    }

    /// The result where the field is absent.
    pub fn initial(&self) -> Result<Number, Rejection> {
        match (self.start, self.low, self.high) {
            (Start::Low, Some(bound), _) | (Start::High, _, Some(bound)) => Ok(bound),
            _ => self.eval(Number::Int(0)),
        }
    }

    /// The result for a field's number, or for none.
    #[inline]
    pub fn result(&self, number: Option<Number>) -> Result<Number, Rejection> {
        number.map_or_else(|| self.initial(), |number| self.eval(number))
    }

    pub fn apply(&self, value: &Value) -> Result<Value, Rejection> {
        if let Value::Opaque(json) = value
            && let Some(clamped) = self.clamp_infinite(json)
        {
            return clamped?.map_or_else(|| Ok(value.clone()), Number::to_value);
        }
        if value.is_absent() { self.initial() } else { self.eval(Number::of(value)?) }?.to_value()
    }

    /// The bound, if any, that takes the place of a stored value beyond every operand. As in
    /// PostgreSQL, NaN is above all numbers. The last day of 9999 is a common "never", and
    /// MySQL's zero date a "not yet".
    fn clamp_infinite(&self, json: &str) -> Option<Result<Option<Number>, Rejection>> {
        let is_above = match (json.strip_prefix('"')?.strip_suffix('"')?, self.add) {
            ("Infinity" | "NaN", Some(_)) | ("infinity", None) => true,
            ("-Infinity", Some(_)) | ("-infinity", None) => false,
            (time, None) if time.starts_with("9999-12-31") => true,
            (time, None) if time.starts_with("0000-00-00") => false,
            _ => return None,
        };
        Some(match (self.low, self.high) {
            (_, high) if is_above => Ok(high),
            (Some(low), Some(high)) => low.min(high).map(Some),
            (low, _) => Ok(low),
        })
    }

    /// Its `incr`, `max` and `min`, in the order in which they apply.
    pub(crate) fn operands(&self) -> [Option<Number>; 3] {
        [self.add.filter(|by| self.start == Start::Zero || !by.is_zero()), self.low, self.high]
    }

    /// The one step that equals this one and then `next`.
    pub fn then(&self, next: &Self) -> Result<Self, Rejection> {
        let add = match (self.add, next.add) {
            (Some(a), Some(b)) => Some(a.add(b)?),
            (None, None) => None,
            _ => return Err(Rejection::new("times and numbers do not mix")),
        };
        // Each step is monotonic, so the bounds of the run are the images of the earlier bounds.
        let carry = |earlier: Option<Number>, later: Option<Number>| {
            let Some(bound) = earlier.map(|bound| next.eval(bound)).transpose()?.or(later) else {
                return Ok(None);
            };
            bound.widen(add.unwrap_or(bound)).map(Some)
        };
        let (low, high) = (carry(self.low, next.low)?, carry(self.high, next.high)?);
        Ok(Self { add, low, high, start: self.start })
    }
}

layouts! {
    struct Arithmetic { add, low, high, start }
    enum Start { 0 => Zero, 1 => High, 2 => Low, }
}
