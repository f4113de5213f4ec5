//! The few changes that a field, or any place in its maps, can undergo.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Append, Arithmetic, Name, Number, Value, layouts,
    ops::set,
    value::{ENTRY_BYTES, ITEM_BYTES, MAP_BYTES},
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
    Members(set::Members),
    Map(Box<Entries>),
    /// Changes in order, around a `Default` whose effect only the store can know.
    Steps(Vec<Change>),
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
            Self::Append(append) => append.weight(),
            Self::Members(members) => set::weight(members),
            Self::Map(entries) => 80 + entries.weight(),
            Self::Steps(steps) => steps.iter().map(|step| ITEM_BYTES + step.weight()).sum(),
        }
    }
}

/// A sorted map that holds a single change without allocating, as a counter needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Entries {
    #[default]
    None,
    One(Name, Change),
    Many(BTreeMap<Name, Change>),
}

impl Entries {
    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(..) => 1,
            Self::Many(map) => map.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, name: &Name) -> Option<&Change> {
        match self {
            Self::One(own, change) if own == name => Some(change),
            Self::Many(map) => map.get(name),
            _ => None,
        }
    }

    #[inline]
    pub fn get_mut(&mut self, name: &Name) -> Option<&mut Change> {
        match self {
            Self::One(own, change) if own == name => Some(change),
            Self::Many(map) => map.get_mut(name),
            _ => None,
        }
    }

    /// Adds a name that is not here yet.
    #[inline]
    pub fn insert(&mut self, name: Name, change: Change) {
        *self = match std::mem::take(self) {
            Self::None => Self::One(name, change),
            Self::One(first, its) => Self::Many([(first, its), (name, change)].into()),
            Self::Many(mut map) => {
                map.insert(name, change);
                Self::Many(map)
            }
        };
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Change)> + Clone {
        let (one, many) = match self {
            Self::None => (None, None),
            Self::One(name, change) => (Some((name, change)), None),
            Self::Many(map) => (None, Some(map)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    #[inline]
    pub fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(&Name, &Change) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::None => Ok(()),
            Self::One(name, change) => visit(name, change),
            Self::Many(map) => map.iter().try_for_each(|(name, change)| visit(name, change)),
        }
    }

    #[inline]
    pub fn drain(self, mut take: impl FnMut(Name, Change)) {
        match self {
            Self::None => {}
            Self::One(name, change) => take(name, change),
            Self::Many(map) => map.into_iter().for_each(|(name, change)| take(name, change)),
        }
    }

    pub fn each_mut(&mut self, mut visit: impl FnMut(&Name, &mut Change)) {
        match self {
            Self::None => {}
            Self::One(name, change) => visit(name, change),
            Self::Many(map) => map.iter_mut().for_each(|(name, change)| visit(name, change)),
        }
    }

    /// The heap of the map itself, without what its names and changes own.
    pub(super) fn overhead(&self) -> usize {
        if let Self::Many(map) = self { MAP_BYTES + map.len() * ENTRY_BYTES } else { 0 }
    }

    #[inline]
    pub fn weight(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(name, change) => name.weight() + change.weight(),
            Self::Many(map) => self.overhead() + Self::weigh(map),
        }
    }

    #[inline(never)]
    fn weigh(map: &BTreeMap<Name, Change>) -> usize {
        map.iter().map(|(name, change)| name.weight() + change.weight()).sum()
    }
}

impl FromIterator<(Name, Change)> for Entries {
    fn from_iter<I: IntoIterator<Item = (Name, Change)>>(changes: I) -> Self {
        let mut entries = Self::None;
        changes.into_iter().for_each(|(name, change)| entries.insert(name, change));
        entries
    }
}

layouts! {
    enum Entries { 0 => None, 1 => One(name, change), 2 => Many(it), }
    enum Change {
        0 => Put(it),
        1 => Default(it),
        2 => Add(it),
        3 => Number(it),
        4 => Append(it),
        5 => Members(it),
        6 => Map(it),
        7 => Steps(it),
    }
}
