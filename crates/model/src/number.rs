//! Integers, floats, decimals and times, as operands.

use std::{cmp::Ordering, mem::discriminant};

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::{
    Rejection, Value,
    value::{stored_decimal, stored_time},
};

/// An operand. Integers are wide, because overflow is judged on the result.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Number {
    Int(i128),
    Float(f64),
    Decimal(#[serde(with = "stored_decimal")] Decimal),
    Time(#[serde(with = "stored_time")] Timestamp),
}

impl Number {
    #[inline]
    pub fn of(value: &Value) -> Result<Self, Rejection> {
        match *value {
            Value::Int(number) => Ok(Self::Int(number.into())),
            Value::Float(number) => Ok(Self::Float(number)),
            Value::Decimal(number) => Ok(Self::Decimal(number)),
            Value::Time(time) => Ok(Self::Time(time)),
            _ => Err(Rejection::new(format_args!("expected a number, found {}", value.kind()))),
        }
    }

    pub fn to_value(self) -> Result<Value, Rejection> {
        Ok(match self {
            Self::Int(wide) => Value::Int(wide.try_into().map_err(|_| {
                Rejection::new(format_args!("overflow: {wide} does not fit a 64-bit integer"))
            })?),
            Self::Float(number) => Value::Float(number),
            Self::Decimal(number) => Value::Decimal(number),
            Self::Time(time) => Value::Time(time),
        })
    }

    /// This number in the kind that it and `other` give together.
    #[inline]
    pub(crate) fn widen(self, other: Self) -> Result<Self, Rejection> {
        if discriminant(&self) == discriminant(&other) { Ok(self) } else { self.widen_to(other) }
    }

    fn widen_to(self, other: Self) -> Result<Self, Rejection> {
        use Number::{Decimal as Exact, Float, Int, Time};
        match (self, other) {
            (Int(number), Float(_)) => Ok(Float(number as f64)),
            (Int(number), Exact(_)) => {
                Decimal::try_from_i128_with_scale(number, 0).map(Exact).map_err(|_| inexact())
            }
            (Float(_), Exact(_)) | (Exact(_), Float(_)) => {
                Err(Rejection::new("decimals and floats do not mix"))
            }
            (Time(_), _) | (_, Time(_)) => Err(Rejection::new("times and numbers do not mix")),
            _ => Ok(self),
        }
    }

    #[inline]
    pub(crate) fn add(self, other: Self) -> Result<Self, Rejection> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) if let Some(sum) = a.checked_add(b) => Ok(Self::Int(sum)),
            (Self::Decimal(a), Self::Decimal(b)) => exact_sum(a, b).map(Self::Decimal),
            _ => self.add_any(other),
        }
    }

    fn add_any(self, other: Self) -> Result<Self, Rejection> {
        let overflow = || Rejection::new("overflow: the sum is too large");
        match (self.widen(other)?, other.widen(self)?) {
            (Self::Int(a), Self::Int(b)) => a.checked_add(b).map(Self::Int).ok_or_else(overflow),
            (Self::Float(a), Self::Float(b)) if (a + b).is_finite() => Ok(Self::Float(a + b)),
            (Self::Decimal(a), Self::Decimal(b)) => exact_sum(a, b).map(Self::Decimal),
            _ => Err(overflow()),
        }
    }

    #[inline]
    pub(crate) fn min(self, other: Self) -> Result<Self, Rejection> {
        let (a, b) = (self.widen(other)?, other.widen(self)?);
        Ok(if b < a { b } else { a })
    }

    #[inline]
    pub(crate) fn max(self, other: Self) -> Result<Self, Rejection> {
        let (a, b) = (self.widen(other)?, other.widen(self)?);
        Ok(if b > a { b } else { a })
    }

    /// A float compares with a decimal as the digits that it prints.
    #[inline]
    pub fn compare(self, other: Self) -> Result<Ordering, Rejection> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => Ok(a.cmp(&b)),
            (Self::Float(_), Self::Decimal(_)) => other.compare(self).map(Ordering::reverse),
            (Self::Decimal(a), Self::Float(b)) => match b.to_string().parse::<Decimal>() {
                Ok(b) => Ok(a.cmp(&b)),
                Err(_) => Ok(f64::try_from(a).unwrap_or(0.0).total_cmp(&b)),
            },
            _ => Ok(self.widen(other)?.partial_cmp(&other.widen(self)?).unwrap_or(Ordering::Equal)),
        }
    }

    pub fn negated(self) -> Self {
        match self {
            Self::Int(amount) => Self::Int(amount.saturating_neg()),
            Self::Float(amount) => Self::Float(-amount),
            Self::Decimal(amount) => Self::Decimal(-amount),
            time @ Self::Time(_) => time,
        }
    }

    pub fn is_positive(self) -> bool {
        self.zero().is_some_and(|zero| self > zero)
    }

    pub fn is_zero(self) -> bool {
        self.zero() == Some(self)
    }

    #[inline]
    pub fn zero(self) -> Option<Self> {
        match self {
            Self::Int(_) => Some(Self::Int(0)),
            Self::Float(_) => Some(Self::Float(0.0)),
            Self::Decimal(_) => Some(Self::Decimal(Decimal::ZERO)),
            Self::Time(_) => None,
        }
    }
}

fn inexact() -> Rejection {
    Rejection::new("overflow: the result needs more than a decimal's 28 digits")
}

/// `Decimal`'s own addition rounds where digits run out. Trailing zeros go only if they must.
#[inline]
pub(crate) fn exact_sum(a: Decimal, b: Decimal) -> Result<Decimal, Rejection> {
    if a.scale() == b.scale()
        && let Ok(sum) = Decimal::try_from_i128_with_scale(a.mantissa() + b.mantissa(), a.scale())
    {
        return Ok(sum);
    }
    let sum = |a: Decimal, b: Decimal| {
        let mut scale = a.scale().max(b.scale());
        let units = |it: Decimal| it.mantissa().checked_mul(10i128.pow(scale - it.scale()));
        let mut sum = units(a)?.checked_add(units(b)?)?;
        while sum.unsigned_abs() >> 96 > 0 && scale > 0 && sum % 10 == 0 {
            (sum, scale) = (sum / 10, scale - 1);
        }
        Decimal::try_from_i128_with_scale(sum, scale).ok()
    };
    sum(a, b).or_else(|| sum(a.normalize(), b.normalize())).ok_or_else(inexact)
}
