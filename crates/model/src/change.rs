//! The few changes that a field, or any place in its maps, can undergo.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Append, Arithmetic, Name, Number, Packed, Sketch, Value, layouts, ops::set, value::ITEM_BYTES,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Replaces the value. `Null` removes it.
    Put(Value),
    /// Sets the value where there is none.
    Default(Value),
    /// A plain counter: the common case of `Number`.
    Add(i64),
    Number(Packed),
    Append(Box<Append>),
    Members(set::Members),
    Map(Box<Entries>),
    /// Changes in order, around a `Default` whose effect only the store can know.
    Steps(Vec<Change>),
    Distinct(Sketch),
}

impl Change {
    pub const UNSET: Self = Self::Put(Value::Null);

    pub fn adding(amount: Number) -> Self {
        match amount.to_value() {
            Ok(Value::Int(by)) => Self::Add(by),
            _ => Self::Number(Arithmetic::incr(amount).into()),
        }
    }

    pub fn is_unset(&self) -> bool {
        matches!(self, Self::Put(Value::Null))
    }

    /// Whether the result is the same whatever was there.
    pub fn is_constant(&self) -> bool {
        matches!(self, Self::Put(_))
    }

    #[inline]
    pub fn arithmetic(&self) -> Option<Arithmetic> {
        match self {
            Self::Add(by) => Some(Arithmetic::incr(Number::Int((*by).into()))),
            Self::Number(arithmetic) => Some(arithmetic.get()),
            _ => None,
        }
    }

    /// The changes to make in order: the steps, or else this change alone.
    pub fn steps(&self) -> &[Self] {
        if let Self::Steps(steps) = self { steps } else { std::slice::from_ref(self) }
    }

    /// Whether there is a value afterwards, whatever there was before.
    pub fn leaves_value(&self) -> bool {
        match self {
            Self::Put(value) | Self::Default(value) => !value.is_absent(),
            Self::Add(_) | Self::Number(_) | Self::Distinct(_) => true,
            Self::Append(append) => !append.items.is_empty(),
            Self::Members(members) => members.values().any(|&added| added),
            Self::Map(entries) => entries.iter().any(|(_, change)| change.leaves_value()),
            Self::Steps(steps) => steps.last().is_some_and(Self::leaves_value),
        }
    }

    /// What the change takes the value for.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Put(value) | Self::Default(value) => value.kind(),
            Self::Add(_) | Self::Number(_) => "a number",
            Self::Append(_) => "a list",
            Self::Members(_) => "a set",
            Self::Map(_) => "a map",
            Self::Distinct(_) => "a distinct count",
            Self::Steps(steps) => steps.last().map_or("null", Self::kind),
        }
    }

    /// The heap that this change takes, estimated.
    #[inline(always)]
    pub fn weight(&self) -> usize {
        match self {
            Self::Add(_) => 0,
            Self::Number(number) => number.weight(),
            Self::Put(value) | Self::Default(value) => value.weight(),
            Self::Append(append) => append.weight(),
            Self::Members(members) => set::weight(members),
            Self::Map(entries) => 80 + entries.weigh_each(),
            Self::Distinct(sketch) => sketch.weight(),
            Self::Steps(steps) => weigh_steps(steps),
        }
    }
}

#[inline(never)]
fn weigh_steps(steps: &[Change]) -> usize {
    steps.iter().map(|step| ITEM_BYTES + step.weight()).sum()
}

/// A sorted map, whose variant follows from its length. A counter's one change takes no allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Serialized", into = "Serialized")]
pub enum Entries {
    #[default]
    None,
    One(Name, Change),
    Few(Vec<(Name, Change)>),
    Many(BTreeMap<Name, Change>),
}

/// Users may have stored patches in this form.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Entries")]
enum Serialized {
    None,
    One(Name, Change),
    Many(BTreeMap<Name, Change>),
}

impl From<Serialized> for Entries {
    fn from(form: Serialized) -> Self {
        match form {
            Serialized::None => Self::None,
            Serialized::One(name, change) => Self::One(name, change),
            Serialized::Many(map) => map.into_iter().collect(),
        }
    }
}

impl From<Entries> for Serialized {
    fn from(entries: Entries) -> Self {
        match entries {
            Entries::None => Self::None,
            Entries::One(name, change) => Self::One(name, change),
            Entries::Few(all) => Self::Many(all.into_iter().collect()),
            Entries::Many(map) => Self::Many(map),
        }
    }
}

layouts! {
    enum Change {
        0 => Put(it),
        1 => Default(it),
        2 => Add(it),
        3 => Number(it),
        4 => Append(it),
        5 => Members(it),
        6 => Map(it),
        7 => Steps(it),
        // Version 1 has spent 8 on its takes.
        9 => Distinct(it),
    }
}
