//! A share is one table's records on one node of the store: what can get stuck as a whole.
//!
//! Memory is counted, batches are formed and errors are kept by share.

use std::{
    collections::HashMap,
    ops::{Index, IndexMut},
    sync::Arc,
};

use coalescer_model::Text;

use crate::account::{Account, Tally};

pub type Share = u32;

/// While this many have something pending, all further ones count as one.
const MOST: usize = 1024;
pub const OVERFLOW: Share = 0;

pub struct Shares {
    account: Arc<Account>,
    /// The share `n` is at `n - 1`.
    names: Vec<(Text, u64)>,
    /// What each has pending in all engines, in the same places.
    tallies: Vec<Tally>,
    index: HashMap<(Text, u64), Share, foldhash::fast::RandomState>,
    last_found: usize,
    last_reused: usize,
}

impl Shares {
    pub fn new(account: Arc<Account>) -> Self {
        let (names, tallies, index) = Default::default();
        Self { account, names, tallies, index, last_found: 0, last_reused: 0 }
    }

    #[inline]
    pub fn find(&mut self, table: &Text, node: u64, is_unused: impl Fn(Share) -> bool) -> Share {
        if self.names.get(self.last_found).is_some_and(|name| name.1 == node && name.0 == *table) {
            return self.last_found as Share + 1;
        }
        let name = (table.clone(), node);
        let share = self.index.get(&name).copied().or_else(|| self.add(name, is_unused));
        self.last_found = share.map_or(0, |share| share as usize - 1);
        share.unwrap_or(OVERFLOW)
    }

    fn add(&mut self, name: (Text, u64), is_unused: impl Fn(Share) -> bool) -> Option<Share> {
        let mut place = self.names.len();
        if place < MOST {
            self.names.push(name.clone());
            self.tallies.push(self.account.share(&name));
        } else {
            let mut tried = (1..=8).map(|step| (self.last_reused + step) % MOST);
            let found = tried.clone().find(|&place| is_unused(place as Share + 1));
            self.last_reused = found.or(tried.next_back())?;
            place = found?;
            self.index.remove(&std::mem::replace(&mut self.names[place], name.clone()));
            self.tallies[place] = self.account.share(&name);
        }
        self.index.insert(name, place as Share + 1);
        Some(place as Share + 1)
    }

    #[inline]
    pub fn table(&self, share: Share) -> Option<&Text> {
        self.names.get((share as usize).checked_sub(1)?).map(|(table, _)| table)
    }

    #[inline]
    pub fn publish(&mut self, share: Share, bytes: u64) {
        if let Some(place) = (share as usize).checked_sub(1) {
            self.tallies[place].set(bytes);
        }
    }

    /// What other engines have pending of a share.
    #[inline]
    pub fn elsewhere(&self, share: Share) -> u64 {
        (share as usize).checked_sub(1).map_or(0, |place| self.tallies[place].others())
    }

    /// The shares that may hold records of these tables.
    pub fn of_tables(&self, has: impl Fn(&Text) -> bool) -> impl Iterator<Item = Share> {
        let named = (1..).zip(&self.names).filter(move |(_, (table, _))| has(table));
        named.map(|(share, _)| share).chain([OVERFLOW])
    }
}

/// A value for each share, which starts as the default.
#[derive(Default)]
pub struct PerShare<T> {
    values: Vec<T>,
    default: T,
}

impl<T> PerShare<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.values.iter()
    }
}

impl<T> Index<Share> for PerShare<T> {
    type Output = T;
    #[inline]
    fn index(&self, share: Share) -> &T {
        self.values.get(share as usize).unwrap_or(&self.default)
    }
}

impl<T: Default> IndexMut<Share> for PerShare<T> {
    #[inline]
    fn index_mut(&mut self, share: Share) -> &mut T {
        if self.values.len() <= share as usize {
            self.values.resize_with(share as usize + 1, T::default);
        }
        &mut self.values[share as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_unused_shares_are_reused_and_the_rest_overflow() {
        let mut shares =
            Shares::new(crate::Settings::new(&Default::default(), String::new()).account);
        let table = |number: usize| Text::from(number.to_string());
        (0..MOST).for_each(|n| assert_eq!(shares.find(&table(n), 0, |_| false), n as Share + 1));
        assert_eq!(shares.find(&table(0), 1, |_| false), OVERFLOW);
        let mut found =
            std::iter::repeat_with(|| shares.find(&table(MOST), 0, |share| share == 700));
        assert_eq!(found.by_ref().take(MOST).find(|&share| share != OVERFLOW), Some(700));
        assert_eq!(shares.find(&table(699), 0, |_| false), OVERFLOW);
        assert_eq!(shares.find(&table(5), 0, |_| false), 6);
    }
}
