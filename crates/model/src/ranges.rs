//! A set of sequence numbers that takes room for its gaps, not for its members.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Sorted, inclusive ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    pub fn of(first: u64, last: u64) -> Self {
        Self(vec![(first, last)])
    }

    pub fn contains(&self, number: u64) -> bool {
        self.overlaps(number, number)
    }

    pub fn overlaps(&self, first: u64, last: u64) -> bool {
        let index = self.0.partition_point(|&(_, end)| end < first);
        self.0.get(index).is_some_and(|&(start, _)| start <= last)
    }

    #[inline]
    pub fn insert(&mut self, first: u64, last: u64) {
        match self.0.last_mut() {
            Some((_, end)) if end.checked_add(1) == Some(first) => return *end = last,
            Some((_, end)) if *end < first => return self.0.push((first, last)),
            _ => {}
        }
        let from = self.0.partition_point(|&(_, end)| end.saturating_add(1) < first);
        let to = self.0.partition_point(|&(start, _)| start <= last.saturating_add(1));
        if from >= to {
            return self.0.insert(from, (first, last));
        }
        self.0[from] = (first.min(self.0[from].0), last.max(self.0[to - 1].1));
        self.0.drain(from + 1..to);
    }

    /// Drops the ranges that end below `floor`.
    pub fn remove_below(&mut self, floor: u64) {
        self.0.drain(..self.0.partition_point(|&(_, last)| last < floor));
    }

    pub fn add(&mut self, more: &Self) {
        more.0.iter().for_each(|&(first, last)| self.insert(first, last));
    }

    pub fn without(&self, others: &Self) -> Self {
        let mut left = Vec::new();
        for &(first, last) in &self.0 {
            let mut next = Some(first);
            let cuts = &others.0[others.0.partition_point(|&(_, end)| end < first)..];
            for &(start, end) in cuts.iter().take_while(|&&(start, _)| start <= last) {
                left.extend(next.filter(|&next| next < start).map(|next| (next, start - 1)));
                next = end.checked_add(1);
            }
            left.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Self(left)
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_slice(&self) -> &[(u64, u64)] {
        &self.0
    }

    /// Reads the form that `Display` gives.
    pub fn parse(text: &str) -> Option<Self> {
        let mut ranges = Self::default();
        for range in text.split_terminator(',') {
            let (first, last) = range.split_once('-')?;
            let (first, last) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| ranges.insert(first, last))?;
        }
        Some(ranges)
    }
}

/// As `1-40,42-42`.
impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(index, (first, last))| {
            write!(f, "{}{first}-{last}", if index == 0 { "" } else { "," })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn equals_a_plain_set_and_closes_its_gaps() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ranges, mut plain) = (Ranges::default(), BTreeSet::new());
        for _ in 0..300 {
            let first = rng.u64(..100);
            let last = first + rng.u64(..3);
            ranges.insert(first, last);
            plain.extend(first..=last);
            assert!((0..110).all(|n| ranges.contains(n) == plain.contains(&n)));
            let cut = Ranges(vec![(10, 20), (50, first.max(50))]);
            let left = ranges.without(&cut);
            assert!((0..110).all(|n| left.contains(n) == (plain.contains(&n) && !cut.contains(n))));
            assert_eq!(ranges.count(), plain.len() as u64);
            assert_eq!(Ranges::parse(&ranges.to_string()).as_ref(), Some(&ranges));
        }
        ranges.insert(0, u64::MAX);
        assert_eq!(ranges.as_slice(), [(0, u64::MAX)]);
    }
}
