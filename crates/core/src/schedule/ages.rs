//! How old the pending records are.
//!
//! A patch's stamp is its time of birth, coarse enough for many to share it. Each record with
//! something unstored is counted once, under the stamp of its oldest patch.

use std::collections::{BTreeMap, btree_map::Entry};

use crate::{
    Micros,
    shares::{PerShare, Share},
};

const GRAIN: Micros = 1000;

/// Why a flush is not being sent.
#[derive(Clone, Copy)]
pub enum Aside {
    /// It waits for other records.
    Conflict,
    /// It is rejected, and the dead letters have no room.
    Letters,
}

#[derive(Default)]
struct Counts(BTreeMap<Micros, u32>);

impl Counts {
    #[inline]
    fn add(&mut self, stamp: Micros) {
        match self.0.last_entry().filter(|last| *last.key() == stamp) {
            Some(mut last) => *last.get_mut() += 1,
            None => *self.0.entry(stamp).or_default() += 1,
        }
    }

    #[inline]
    fn remove(&mut self, stamp: Micros) {
        if let Entry::Occupied(mut count) = self.0.entry(stamp) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn oldest(&self) -> Option<Micros> {
        self.0.keys().next().copied()
    }
}

#[derive(Default)]
pub struct Ages {
    moving: PerShare<Counts>,
    aside: [Counts; 2],
    aside_by_share: PerShare<u32>,
    /// No stamp so far is this high.
    next: Micros,
    /// Patches stamped before this were hurried, and later ones get no earlier stamp.
    barrier: Micros,
    /// Patches stamped before this came from the journal.
    pub recovered_before: Micros,
}

impl Ages {
    #[inline]
    pub fn stamp(&mut self, now: Micros) -> Micros {
        let stamp = self.barrier.max(now - now % GRAIN);
        self.next = self.next.max(stamp + 1);
        stamp
    }

    pub fn next(&self) -> Micros {
        self.next
    }

    #[inline]
    pub fn add(&mut self, share: Share, stamp: Micros) {
        self.moving[share].add(stamp);
    }

    #[inline]
    pub fn remove(&mut self, share: Share, stamp: Micros) {
        self.moving[share].remove(stamp);
    }

    pub fn set_aside(&mut self, share: Share, stamp: Micros, why: Aside) {
        self.remove(share, stamp);
        self.aside[why as usize].add(stamp);
        self.aside_by_share[share] += 1;
    }

    pub fn bring_back(&mut self, share: Share, stamp: Micros, why: Aside) {
        self.aside[why as usize].remove(stamp);
        self.aside_by_share[share] -= 1;
        self.add(share, stamp);
    }

    pub fn hurry(&mut self) -> Micros {
        self.barrier = self.next;
        self.barrier
    }

    #[inline]
    pub fn is_hurried(&self, stamp: Micros) -> bool {
        stamp < self.barrier
    }

    /// The oldest of the share's records that are not set aside.
    pub fn oldest_of(&self, share: Share) -> Option<Micros> {
        self.moving[share].oldest()
    }

    /// The same for each share that has any.
    pub fn oldest_by_share(&self) -> impl Iterator<Item = (Share, Micros)> {
        (0..).zip(self.moving.iter()).filter_map(|(share, counts)| Some((share, counts.oldest()?)))
    }

    pub fn aside_of(&self, share: Share) -> u32 {
        self.aside_by_share[share]
    }

    pub fn oldest_aside(&self, why: Aside) -> Option<Micros> {
        self.aside[why as usize].oldest()
    }

    pub fn oldest_of_all(&self) -> Option<Micros> {
        self.oldest().into_iter().chain(self.oldest_aside(Aside::Letters)).min()
    }

    /// The oldest of all that will be settled without an operator's dropping dead letters.
    pub fn oldest(&self) -> Option<Micros> {
        self.moving
            .iter()
            .map(Counts::oldest)
            .chain([self.oldest_aside(Aside::Conflict)])
            .flatten()
            .min()
    }
}
