//! The changes to a record's fields or a map's entries, by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Change, Name,
    value::{ENTRY_BYTES, MAP_BYTES},
};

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
        let entry = |(name, change): (&Name, &Change)| name.weight() + change.weight();
        match self {
            Self::None => 0,
            Self::One(name, change) => entry((name, change)),
            Self::Many(map) => self.overhead() + map.iter().map(entry).sum::<usize>(),
        }
    }
}

impl FromIterator<(Name, Change)> for Entries {
    fn from_iter<I: IntoIterator<Item = (Name, Change)>>(changes: I) -> Self {
        let mut entries = Self::None;
        changes.into_iter().for_each(|(name, change)| entries.insert(name, change));
        entries
    }
}
