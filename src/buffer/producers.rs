//! Which sequence numbers of each producer were accepted.
//!
//! A refused update leaves a gap, so its resend is judged afresh and never taken for a duplicate.

use std::{borrow::Cow, collections::BTreeMap, ops::Bound};

use super::{Now, Origin, Settings};
use crate::{
    Error, ErrorKind, Result,
    journal::Entry,
    model::{Millis, Ranges, Text},
};

/// Past this many gaps, the oldest are forgotten, and resends from there are refused.
const MAX_RANGES: usize = 4096;

#[derive(Default)]
pub struct Producer {
    floor: u64,
    accepted: Ranges,
    seen: Millis,
}

impl Producer {
    fn weight(&self, name: &Text) -> u64 {
        (96 + name.weight() + 20 * self.accepted.as_slice().len()) as u64
    }
}

#[derive(Default)]
pub struct Producers {
    by_name: BTreeMap<Text, Producer>,
    weight: u64,
    swept: Millis,
}

impl Producers {
    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn get(&self, name: &Text) -> Option<&Producer> {
        self.by_name.get(name)
    }

    /// Whether the update at `index` was accepted before.
    #[inline]
    pub fn has(&self, origin: &Origin, index: usize, settings: &Settings) -> Result<bool> {
        let (sequence, producer) = (origin.sequences[index], self.get(&origin.producer));
        if producer.is_some_and(|producer| producer.accepted.contains(sequence)) {
            return Ok(true);
        }
        // A tenth is kept as a margin, for clocks and for the time on the way.
        let may_have_expired =
            origin.age.as_millis() > 900 * u128::from(settings.id_horizon_seconds);
        if may_have_expired || producer.is_some_and(|producer| sequence < producer.floor) {
            let message =
                format_args!("sequence {sequence} is too old to tell whether it was accepted");
            return Err(Error::new(ErrorKind::InDoubt, message));
        }
        Ok(false)
    }

    pub fn add(&mut self, name: &Text, floor: u64, accepted: &Ranges, seen: Millis) {
        self.weight -= self.get(name).map_or(0, |producer| producer.weight(name));
        let producer = self.by_name.entry(name.clone()).or_default();
        accepted.as_slice().iter().for_each(|&(first, last)| producer.accepted.insert(first, last));
        let ranges = producer.accepted.as_slice();
        let oldest_kept = ranges.len().checked_sub(MAX_RANGES).map_or(0, |index| ranges[index].0);
        producer.floor = producer.floor.max(floor).max(oldest_kept);
        producer.accepted.remove_below(producer.floor);
        producer.seen = producer.seen.max(seen);
        self.weight += producer.weight(name);
    }

    pub fn expire(&mut self, settings: &Settings, now: Now) {
        if now.wall.abs_diff(self.swept) >= 1000 {
            self.swept = now.wall;
            let cutoff = now.wall - 1000 * Millis::from(settings.id_horizon_seconds);
            let idle = self.by_name.extract_if(.., |_, producer| producer.seen < cutoff);
            self.weight -= idle.map(|(name, producer)| producer.weight(&name)).sum::<u64>();
        }
    }

    /// The first producer after this name, as a checkpoint carries it.
    pub fn after(&self, name: Option<&Text>) -> Option<(Text, Entry<'_>)> {
        let from = name.map_or(Bound::Unbounded, Bound::Excluded);
        let (name, producer) = self.by_name.range::<Text, _>((from, Bound::Unbounded)).next()?;
        let Producer { floor, ref accepted, seen } = *producer;
        let accepted = Cow::Borrowed(accepted);
        Some((name.clone(), Entry::Sequences { producer: name.clone(), floor, accepted, seen }))
    }
}
