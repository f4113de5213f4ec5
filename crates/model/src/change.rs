//! The few changes that a field, or any place in its maps, can undergo.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{
    Arithmetic, Entries, Name, Number, Value,
    value::{ITEM_BYTES, SET_BYTES, member_weight},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Replaces the value. `Null` removes it.
    Put(Value),
    /// Sets the value where there is none.
    Default(Value),
    /// A plain counter: the common case of `Number`, without its allocation.
    Add(i64),
    Number(Box<Arithmetic>),
    Append(Box<Append>),
    /// Set members, each to be added (`true`) or removed.
    Members(BTreeMap<Name, bool>),
    Map(Box<Entries>),
    /// Changes in order, around a `Default` whose effect only the store can know.
    Steps(Vec<Change>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Append {
    pub items: VecDeque<Value>,
    pub keep_last: Option<u64>,
}

impl Append {
    /// How many of `len` items the cap cuts from the front.
    pub fn excess(&self, len: usize) -> usize {
        self.keep_last.map_or(0, |keep| (len as u64).saturating_sub(keep) as usize)
    }
}

impl Change {
    pub const UNSET: Self = Self::Put(Value::Null);

    pub fn is_unset(&self) -> bool {
        matches!(self, Self::Put(Value::Null))
    }

    /// Whether the result is the same whatever was there.
    pub fn is_constant(&self) -> bool {
        matches!(self, Self::Put(_))
    }

    pub fn arithmetic(&self) -> Option<Arithmetic> {
        match self {
            Self::Add(by) => Some(Arithmetic::incr(Number::Int((*by).into()))),
            Self::Number(arithmetic) => Some(**arithmetic),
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
            Self::Add(_) | Self::Number(_) => true,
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
            Self::Steps(steps) => steps.last().map_or("null", Self::kind),
        }
    }

    /// The heap that this change takes, estimated.
    #[inline]
    pub fn weight(&self) -> usize {
        if let Self::Add(_) = self { 0 } else { self.weigh() }
    }

    fn weigh(&self) -> usize {
        match self {
            Self::Add(_) => 0,
            Self::Put(value) | Self::Default(value) => value.weight(),
            Self::Number(_) => size_of::<Arithmetic>() + 16,
            Self::Append(append) => 64 + append.items.iter().map(Value::item_weight).sum::<usize>(),
            Self::Members(members) => SET_BYTES + members.keys().map(member_weight).sum::<usize>(),
            Self::Map(entries) => 80 + entries.weight(),
            Self::Steps(steps) => steps.iter().map(|step| ITEM_BYTES + step.weight()).sum(),
        }
    }
}
