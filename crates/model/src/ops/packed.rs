//! An [`Arithmetic`] as a change keeps it. That of a single operation takes no allocation.

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::{Arithmetic, Number, Rejection, Start, forms, value::Growth};

/// The start tells the operation.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Arithmetic", into = "Arithmetic")]
pub enum Packed {
    Int(Start, i64),
    Float(Start, f64),
    Decimal(Start, Decimal),
    Time(Start, Timestamp),
    Any(Box<Arithmetic>),
}

/// Whether `add` is the very zero that a lone `min` or `max` has. Another changes a decimal's digits.
#[inline]
fn is_own_zero(add: Option<Number>, bound: Number) -> bool {
    add == bound.zero()
        && match add {
            Some(Number::Decimal(zero)) => zero.scale() == 0 && zero.is_sign_positive(),
            Some(Number::Float(zero)) => zero.is_sign_positive(),
            _ => true,
        }
}

impl Packed {
    /// The one operation that `start` tells.
    #[inline]
    pub fn lone(start: Start, operand: Number) -> Self {
        match operand {
            Number::Int(wide) => match wide.try_into() {
                Ok(number) => Self::Int(start, number),
                Err(_) => Self::Any(Box::new(Arithmetic::lone(start, operand))),
            },
            Number::Float(number) => Self::Float(start, number),
            Number::Decimal(number) => Self::Decimal(start, number),
            Number::Time(time) => Self::Time(start, time),
        }
    }

    #[inline]
    pub fn get(&self) -> Arithmetic {
        match *self {
            Self::Int(start, number) => Arithmetic::lone(start, Number::Int(number.into())),
            Self::Float(start, number) => Arithmetic::lone(start, Number::Float(number)),
            Self::Decimal(start, number) => Arithmetic::lone(start, Number::Decimal(number)),
            Self::Time(start, time) => Arithmetic::lone(start, Number::Time(time)),
            Self::Any(ref any) => **any,
        }
    }

    /// Becomes the step that equals this one and then `next`, or else stays as it is.
    #[inline]
    pub(crate) fn merge(&mut self, next: &Self) -> Result<Growth, Rejection> {
        match (&mut *self, next) {
            (Self::Int(Start::Low, own), Self::Int(Start::Low, next)) => *own = *next.max(own),
            (Self::Int(Start::High, own), Self::Int(Start::High, next)) => *own = *next.min(own),
            (Self::Decimal(Start::Zero, own), Self::Decimal(Start::Zero, next)) => {
                *own = crate::number::exact_sum(*own, *next)?
            }
            _ => return self.get().then(&next.get()).map(|both| self.set(both)),
        }
        Ok(0)
    }

    pub(crate) fn set(&mut self, step: Arithmetic) -> Growth {
        let before = self.weight();
        match (Self::of_lone(&step), &mut *self) {
            (None, Self::Any(own)) => **own = step,
            _ => *self = step.into(),
        }
        self.weight() as Growth - before as Growth
    }

    #[inline]
    fn of_lone(step: &Arithmetic) -> Option<Self> {
        let operand = match (step.start, step.add, step.low, step.high) {
            (Start::Zero, Some(by), None, None) => by,
            (Start::Low, add, Some(bound), None) | (Start::High, add, None, Some(bound))
                if is_own_zero(add, bound) =>
            {
                bound
            }
            _ => return None,
        };
        Some(Self::lone(step.start, operand))
    }

    /// A weight is never below the size in the journal, so even one without an allocation has some.
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        16 + if let Self::Any(_) = self { size_of::<Arithmetic>() } else { 0 }
    }
}

impl From<Arithmetic> for Packed {
    fn from(step: Arithmetic) -> Self {
        Self::of_lone(&step).unwrap_or_else(|| Self::Any(Box::new(step)))
    }
}

impl From<Packed> for Arithmetic {
    fn from(packed: Packed) -> Self {
        packed.get()
    }
}

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

forms! {
    [] Packed: |packed, out| packed.get().put(out), |input| Arithmetic::take(input).map(Into::into);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytes::Stored;

    fn bytes(it: &impl Stored) -> Vec<u8> {
        let mut bytes = Vec::new();
        it.put(&mut bytes);
        bytes
    }

    #[test]
    fn any_run_packed_has_the_bytes_and_the_errors_of_the_run_unpacked() {
        assert!(size_of::<Packed>() <= size_of::<crate::Value>(), "it must not widen a change");
        let decimals =
            [(0, 0), (0, 2), (-150, 2), (15, 1)].map(|(n, scale)| Decimal::new(n, scale));
        let mut numbers = Vec::from([0, -3, 7, i64::MAX.into(), i128::MAX].map(Number::Int));
        numbers.extend([0.0, -0.0, 2.5].map(Number::Float));
        numbers.extend(decimals.into_iter().chain([Decimal::MAX]).map(Number::Decimal));
        numbers.extend([Timestamp::UNIX_EPOCH, Timestamp::MAX].map(Number::Time));
        let mut rng = fastrand::Rng::with_seed(1);
        let mut step = || {
            let start = [Start::Zero, Start::Low, Start::High][rng.usize(..3)];
            Arithmetic::lone(start, numbers[rng.usize(..numbers.len())])
        };
        for _ in 0..20_000 {
            let mut plain = step();
            let mut packed = Packed::from(plain);
            for next in [step(), step()] {
                let (weight, both) = (packed.weight() as Growth, plain.then(&next));
                let growth = packed.merge(&next.into());
                assert_eq!(growth, both.clone().map(|_| packed.weight() as Growth - weight));
                plain = both.unwrap_or(plain);
                assert_eq!(bytes(&packed), bytes(&plain), "{packed:?}");
            }
        }
    }
}
