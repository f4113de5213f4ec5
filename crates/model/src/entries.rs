//! Finds, adds and weighs the changes to a record's fields, or to the entries of one of its maps.

use std::{hint::black_box, mem::discriminant};

use crate::{
    Change, Entries, Name,
    bytes::{Stored, Unreadable},
    forms,
    value::{ENTRY_BYTES, MAP_BYTES},
};

/// Up to this many changes lie side by side, and are searched one by one.
const FEW: usize = 16;

/// The room that so few changes have.
#[inline]
fn capacity(len: usize) -> usize {
    len.next_power_of_two().max(4)
}

impl Entries {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(..) => 1,
            Self::Few(all) => all.len(),
            Self::Many(map) => map.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::None)
    }

    #[inline]
    pub fn get(&self, name: &Name) -> Option<&Change> {
        match self {
            Self::One(own, change) if own == name => Some(change),
            Self::Few(all) => all.iter().find(|(own, _)| own == name).map(|(_, change)| change),
            Self::Many(map) => map.get(name),
            _ => None,
        }
    }

    #[inline]
    pub fn get_mut(&mut self, name: &Name) -> Option<&mut Change> {
        match self {
            Self::One(own, change) if own == name => Some(change),
            Self::Few(all) => all.iter_mut().find(|(own, _)| own == name).map(|(_, change)| change),
            Self::Many(map) => map.get_mut(name),
            _ => None,
        }
    }

    /// Adds a name that is not here yet.
    #[inline(always)]
    pub fn insert(&mut self, name: Name, change: Change) {
        match self {
            // An assignment would call the destructor, and so keep the whole out of registers.
            Self::None => std::mem::forget(std::mem::replace(self, Self::One(name, change))),
            _ => self.insert_another(name, change),
        }
    }

    fn insert_another(&mut self, name: Name, change: Change) {
        let mut all = match std::mem::take(self) {
            Self::None => Vec::new(),
            Self::One(first, its) => {
                let mut all = Vec::with_capacity(capacity(2));
                all.push((first, its));
                all
            }
            Self::Few(all) => all,
            Self::Many(mut map) => {
                map.insert(name, change);
                return *self = Self::Many(map);
            }
        };
        if all.len() == FEW {
            return *self = Self::Many(all.into_iter().chain([(name, change)]).collect());
        }
        all.reserve_exact(capacity(all.len() + 1) - all.len());
        all.insert(all.partition_point(|(own, _)| *own < name), (name, change));
        *self = Self::Few(all);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Change)> + Clone {
        let (one, few, many) = match self {
            Self::None => (None, &[][..], None),
            Self::One(name, change) => (Some((name, change)), &[][..], None),
            Self::Few(all) => (None, &all[..], None),
            Self::Many(map) => (None, &[][..], Some(map)),
        };
        let few = few.iter().map(|(name, change)| (name, change));
        one.into_iter().chain(few).chain(many.into_iter().flatten())
    }

    #[inline]
    pub fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(&Name, &Change) -> Result<(), E>,
    ) -> Result<(), E> {
        match self {
            Self::None => Ok(()),
            Self::One(name, change) => visit(name, change),
            Self::Few(all) => all.iter().try_for_each(|(name, change)| visit(name, change)),
            Self::Many(map) => map.iter().try_for_each(|(name, change)| visit(name, change)),
        }
    }

    #[inline]
    pub fn drain(self, mut take: impl FnMut(Name, Change)) {
        match self {
            Self::None => {}
            Self::One(name, change) => take(name, change),
            Self::Few(all) => all.into_iter().for_each(|(name, change)| take(name, change)),
            Self::Many(map) => map.into_iter().for_each(|(name, change)| take(name, change)),
        }
    }

    pub fn each_mut(&mut self, mut visit: impl FnMut(&Name, &mut Change)) {
        match self {
            Self::None => {}
            Self::One(name, change) => visit(name, change),
            Self::Few(all) => all.iter_mut().for_each(|(name, change)| visit(name, change)),
            Self::Many(map) => map.iter_mut().for_each(|(name, change)| visit(name, change)),
        }
    }

    /// Has the processor begin to load the changes. No branch depends on them, so nothing waits.
    #[inline]
    pub fn warm(&self) {
        if let Self::Few(all) = self {
            all.iter().take(4).for_each(|(_, change)| _ = black_box(discriminant(change)));
        }
    }

    /// The heap of the map itself, without what its names and changes own.
    #[inline]
    pub(super) fn overhead(&self) -> usize {
        match self {
            Self::None | Self::One(..) => 0,
            Self::Few(all) => 32 + capacity(all.len()) * size_of::<(Name, Change)>(),
            Self::Many(map) => MAP_BYTES + map.len() * ENTRY_BYTES,
        }
    }

    #[inline(always)]
    pub fn weight(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(name, change) => name.weight() + change.weight(),
            _ => self.weigh_each(),
        }
    }

    #[inline(never)]
    pub(super) fn weigh_each(&self) -> usize {
        self.iter()
            .fold(self.overhead(), |sum, (name, change)| sum + name.weight() + change.weight())
    }
}

impl FromIterator<(Name, Change)> for Entries {
    /// Of two changes to one name, the later stays.
    fn from_iter<I: IntoIterator<Item = (Name, Change)>>(changes: I) -> Self {
        let mut entries = Self::None;
        for (name, change) in changes {
            match entries.get_mut(&name) {
                Some(earlier) => *earlier = change,
                None => entries.insert(name, change),
            }
        }
        entries
    }
}

forms! {
    [] Entries: |entries, out| match entries {
        Entries::None => out.push(0),
        Entries::One(name, change) => {
            out.push(1);
            name.put(out);
            change.put(out)
        }
        _ => {
            out.push(2);
            (entries.len() as u64).put(out);
            entries.iter().for_each(|(name, change)| {
                name.put(out);
                change.put(out)
            })
        }
    }, |input| match u8::take(input)? {
        0 => Ok(Entries::None),
        1 => Ok(Entries::One(Stored::take(input)?, Stored::take(input)?)),
        2 => input.items::<(Name, Change), _>(),
        _ => Err(Unreadable::UnknownTag),
    };
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::bytes::Input;

    #[test]
    fn any_number_of_changes_in_any_order_are_a_sorted_map_in_each_form() {
        for len in 0..40 {
            let mut changes = Vec::from_iter((0..len).map(|n| (Name::Int(n), Change::Add(n))));
            let map = BTreeMap::from_iter(changes.clone());
            fastrand::Rng::with_seed(1).shuffle(&mut changes);
            let entries = Entries::from_iter(changes);
            assert!(entries.iter().eq(&map) && map.keys().all(|it| entries.get(it) == map.get(it)));

            let (mut bytes, mut of_map) = (Vec::new(), vec![2]);
            entries.put(&mut bytes);
            map.put(&mut of_map);
            assert!(len < 2 || bytes == of_map);
            assert_eq!(Entries::take(&mut Input::new(&of_map)).as_ref(), Ok(&entries));
        }
    }
}
