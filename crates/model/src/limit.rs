//! A bound on a field's value after an update.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{Name, Number, Rejection, Text, Value};

/// What a limit compares with: a number, a time, or another field of the record.
///
/// ```
/// # use coalescer_model as coalescer;
/// use coalescer::{Bound, Update};
///
/// let charge = Update::new("k1").incr("spend", 30).at_most("spend", Bound::field("budget"));
/// let call = Update::new("k1").incr("calls", 1).at_most("calls", 100);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Bound {
    /// A constant.
    Value(Value),
    /// This field's value after the update. Where it has none, there is no limit.
    Field(Text),
}

impl Bound {
    /// The value of this field.
    pub fn field(name: impl Into<Text>) -> Self {
        Self::Field(name.into())
    }
}

impl<V: Into<Value>> From<V> for Bound {
    fn from(value: V) -> Self {
        Self::Value(value.into())
    }
}

/// Which way a limit bounds its field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// From below.
    AtLeast,
    /// From above.
    AtMost,
}

impl Side {
    /// `at_least` or `at_most`.
    pub fn name(self) -> &'static str {
        if self == Self::AtLeast { "at_least" } else { "at_most" }
    }
}

/// A [`Bound`] that has been checked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edge {
    Number(Number),
    Field(Name),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub field: Name,
    pub side: Side,
    pub edge: Edge,
}

/// The side on which a stored infinity lies.
pub fn infinity(value: &Value) -> Option<Side> {
    let Value::Opaque(json) = value else { return None };
    match &**json {
        "\"Infinity\"" | "\"infinity\"" => Some(Side::AtMost),
        "\"-Infinity\"" | "\"-infinity\"" => Some(Side::AtLeast),
        _ => None,
    }
}

impl Limit {
    pub fn new(field: Text, side: Side, bound: Bound) -> Result<Self, Rejection> {
        let edge = match bound {
            Bound::Field(other) if other == field => Err(Rejection::new("it cannot bound itself")),
            Bound::Field(other) => Ok(Edge::Field(other.into())),
            Bound::Value(value) => value.validate(0).and(Number::of(&value)).map(Edge::Number),
        };
        let edge = edge.map_err(|why| why.at(field.clone()))?;
        Ok(Self { field: field.into(), side, edge })
    }

    /// What a take asks of its field.
    pub fn not_negative(field: Name) -> Self {
        Self { field, side: Side::AtLeast, edge: Edge::Number(Number::Int(0)) }
    }

    /// The fields that it reads.
    pub fn fields(&self) -> impl Iterator<Item = &Name> {
        let other = if let Edge::Field(other) = &self.edge { Some(other) } else { None };
        [&self.field].into_iter().chain(other)
    }

    /// Whether its bound is a stored infinity on the far side, which is a common way to say "none".
    pub fn is_lifted<'a>(&self, unchanged: impl Fn(&Name) -> Option<&'a Value>) -> bool {
        let Edge::Field(other) = &self.edge else { return false };
        unchanged(other).and_then(infinity) == Some(self.side)
    }

    /// `after` gives a field's number after the update. A field without one counts as 0.
    #[inline]
    pub fn holds(
        &self,
        after: impl Fn(&Name) -> Result<Option<Number>, Rejection>,
    ) -> Result<bool, Rejection> {
        let bound = match &self.edge {
            Edge::Number(number) => Some(*number),
            Edge::Field(other) => after(other)?,
        };
        let value = after(&self.field)?.or_else(|| bound?.zero());
        let Some((value, bound)) = value.zip(bound) else { return Ok(true) };
        let beyond = if self.side == Side::AtMost { Ordering::Greater } else { Ordering::Less };
        Ok(value.compare(bound).map_err(|why| why.at(self.field.clone()))? != beyond)
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.fields().map(Name::weight).sum::<usize>()
    }
}
