//! Which sequence numbers of each producer were accepted.
//!
//! A refused update leaves a gap, so its resend is judged afresh and never taken for a duplicate.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    ops::Bound,
};

use coalescer_model::{Error, ErrorKind, Millis, Ranges, Reply, Result, Text};

use super::{Origin, queue::Noted};
use crate::{
    Now,
    journal::{Entry, Note},
};

/// Past this many gaps, the oldest are forgotten, and resends from there are refused.
pub const MAX_RANGES: usize = 4096;
const RANGE_BYTES: usize = 20;
/// There is room for one position in this much of the cap, so that they take at most half of it.
const BYTES_PER_POSITION: u64 = 2048;
/// Even the smallest journal has room for the load of a file.
const LEAST_CAP: u64 = 2048;
const LEAST_POSITIONS: u64 = 4;

impl Origin {
    /// The position of an input that is over. Its producer is forgotten like any idle one.
    pub const ENDED: &str = "(ended)";

    pub(crate) fn without_numbers(&self) -> Self {
        let (producer, position) = (self.producer.clone(), self.position.clone());
        Self { producer, position, sequences: Vec::new(), ..*self }
    }
}

#[derive(Default)]
struct Producer {
    floor: u64,
    accepted: Ranges,
    /// On the clock of ages.
    seen: Millis,
    position: Option<Text>,
    /// What local copies told its updates, by rising number. `None` is a bare yes.
    replies: VecDeque<(u64, Option<Noted>)>,
    reply_weight: usize,
}

fn weigh(reply: &Option<Noted>) -> usize {
    24 * (1 + reply.as_ref().map_or(0, Noted::load))
}

fn unpacked(reply: &Option<Noted>) -> Reply {
    match reply.as_ref().and_then(Noted::read) {
        Some(Note::Reply(reply)) => reply,
        _ => Reply::verdict(true),
    }
}

impl Producer {
    /// Whether it must never be forgotten.
    fn is_reading(&self) -> bool {
        self.position.as_ref().is_some_and(|it| &**it != Origin::ENDED)
    }

    fn weight(&self, name: &Text) -> u64 {
        let position = self.position.as_ref().map_or(0, |it| it.len());
        let ranges = RANGE_BYTES * self.accepted.as_slice().len();
        (96 + name.weight() + position + ranges + self.reply_weight) as u64
    }

    fn raise_floor(&mut self, floor: u64) {
        self.floor = self.floor.max(floor);
        self.accepted.remove_below(self.floor);
        while let Some((_, reply)) = self.replies.pop_front_if(|(number, _)| *number < self.floor) {
            self.reply_weight -= weigh(&reply);
        }
    }
}

#[derive(Default)]
pub struct Producers {
    cap: u64,
    most_ranges: usize,
    horizon_seconds: u32,
    by_name: BTreeMap<Text, Producer>,
    weight: u64,
    positions: u64,
    /// When the last sweep for idle ones ended, and how far the next has come.
    swept: Millis,
    swept_to: Option<Text>,
}

impl Producers {
    /// A shard sees a gap wherever a number went to another, so it keeps up to a quarter of the cap.
    pub fn new(cap: u64, horizon_seconds: u32, sees_some_numbers: bool) -> Self {
        let most_ranges =
            MAX_RANGES.max(if sees_some_numbers { cap as usize / 4 / RANGE_BYTES } else { 0 });
        Self { cap: cap.max(LEAST_CAP), most_ranges, horizon_seconds, ..Self::default() }
    }

    #[inline]
    pub fn weight(&self) -> u64 {
        self.weight
    }

    pub fn knows(&self, name: &Text) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn has_room_for(&self, name: &Text) -> bool {
        self.weight <= self.cap || self.knows(name)
    }

    /// A producer's floor and position, if it has one.
    pub fn position(&self, name: &Text) -> Option<(u64, &Text)> {
        let producer = self.by_name.get(name)?;
        Some((producer.floor, producer.position.as_ref()?))
    }

    pub fn positions(&self) -> Result<Vec<Origin>> {
        let origin = |(name, it): (&Text, &Producer)| match it.accepted.as_slice() {
            [] => {
                let (producer, position) = (name.clone(), it.position.clone());
                Ok(Origin { producer, floor: it.floor, position, ..Origin::default() })
            }
            _ => Err(Error::config(format_args!("the input {name} was stopped in mid-batch"))),
        };
        self.by_name.iter().filter(|(_, it)| it.is_reading()).map(origin).collect()
    }

    /// Nothing of a producer with a position may be forgotten, so it is refused past the limits.
    pub fn check_position(&self, origin: &Origin) -> Result<()> {
        let most = (self.cap / BYTES_PER_POSITION).max(LEAST_POSITIONS);
        let is_new = origin.position.as_deref() != Some(Origin::ENDED)
            && !self.by_name.get(&origin.producer).is_some_and(Producer::is_reading);
        if self.positions >= most && is_new {
            return Err(Error::config(format_args!(
                "the positions of {most} inputs are kept already; raise max_journal for more"
            )));
        }
        let ranges =
            self.by_name.get(&origin.producer).map_or(&[][..], |it| it.accepted.as_slice());
        if ranges.len() - ranges.partition_point(|range| range.1 < origin.floor) > MAX_RANGES {
            return Err(Error::invalid(
                "producer: its numbers have too many gaps; raise its floor",
            ));
        }
        Ok(())
    }

    /// Whether the origin's position is news. One from a reader that is behind is not.
    pub fn is_further(&self, origin: &Origin) -> bool {
        let is_further = |it: &Producer| origin.floor >= it.floor && origin.position != it.position;
        origin.position.is_some() && self.by_name.get(&origin.producer).is_none_or(is_further)
    }

    pub fn keep_position(&mut self, name: &Text, position: Text) {
        self.weight -= self.by_name.get(name).map_or(0, |producer| producer.weight(name));
        let producer = self.by_name.entry(name.clone()).or_default();
        self.positions -= u64::from(producer.is_reading());
        producer.position = Some(position);
        self.positions += u64::from(producer.is_reading());
        self.weight += producer.weight(name);
    }

    /// A tenth of the horizon is kept as a margin, for clocks and for the time on the way.
    fn may_have_expired(&self, origin: &Origin) -> bool {
        origin.age.as_millis() > 900 * u128::from(self.horizon_seconds)
    }

    /// Whether none of the numbers can have been accepted before.
    pub fn are_new(&self, origin: &Origin) -> bool {
        let (Some(&first), Some(&last)) = (origin.sequences.first(), origin.sequences.last())
        else {
            return true;
        };
        let are_new = |it: &Producer| first >= it.floor && !it.accepted.overlaps(first, last);
        !self.may_have_expired(origin) && self.by_name.get(&origin.producer).is_none_or(are_new)
    }

    /// Whether the update at `index` was accepted before.
    pub fn has(&self, origin: &Origin, index: usize) -> Result<bool> {
        let sequence = origin.sequences[index];
        let producer = self.by_name.get(&origin.producer);
        // All that lies before an input's floor has been dealt with.
        let is_read = |it: &Producer| origin.position.is_some() && sequence < it.floor;
        if producer.is_some_and(|it| it.accepted.contains(sequence) || is_read(it)) {
            return Ok(true);
        }
        if self.may_have_expired(origin)
            || producer.is_some_and(|producer| sequence < producer.floor)
        {
            let message =
                format_args!("sequence {sequence} is too old to tell whether it was accepted");
            return Err(Error::new(ErrorKind::InDoubt, message));
        }
        Ok(false)
    }

    pub fn add(&mut self, name: &Text, floor: u64, accepted: &Ranges, seen: Millis) {
        self.weight -= self.by_name.get(name).map_or(0, |producer| producer.weight(name));
        let producer = self.by_name.entry(name.clone()).or_default();
        accepted.as_slice().iter().for_each(|&(first, last)| producer.accepted.insert(first, last));
        let ranges = producer.accepted.as_slice();
        let excess =
            ranges.len().checked_sub(self.most_ranges).filter(|_| producer.position.is_none());
        let oldest_kept = excess.map_or(0, |index| ranges[index].0);
        producer.raise_floor(floor.max(oldest_kept));
        producer.seen = producer.seen.max(seen);
        self.weight += producer.weight(name);
    }

    /// Keeps replies until the producer's floor passes them. Where they take over half of the cap,
    /// its oldest are forgotten, and their resends are in doubt.
    pub fn keep_replies(&mut self, name: &Text, replies: &[(u64, Reply)]) {
        let Some(producer) = self.by_name.get_mut(name) else { return };
        self.weight -= producer.weight(name);
        for (number, reply) in replies.iter().filter(|(number, _)| *number >= producer.floor) {
            if let Err(place) = producer.replies.binary_search_by_key(number, |(it, _)| *it) {
                let reply = (*reply != Reply::verdict(true))
                    .then(|| Noted::new(&Note::Reply(reply.clone())));
                producer.reply_weight += weigh(&reply);
                producer.replies.insert(place, (*number, reply));
            }
        }
        let room = (self.cap / 2).saturating_sub(self.weight).max(self.cap / 256);
        while let Some((_, oldest)) =
            producer.replies.pop_front_if(|_| producer.reply_weight as u64 > room)
        {
            producer.reply_weight -= weigh(&oldest);
        }
        self.weight += producer.weight(name);
    }

    /// What the update at `index` was told from a local copy.
    pub fn reply(&self, origin: &Origin, index: usize) -> Option<Reply> {
        let replies = &self.by_name.get(&origin.producer)?.replies;
        let place = replies.binary_search_by_key(&origin.sequences[index], |(it, _)| *it).ok()?;
        Some(unpacked(&replies[place].1))
    }

    /// Goes on with a sweep, of which one begins each second. Says whether it ran out of steps.
    #[inline]
    pub fn expire(&mut self, steps: usize, now: Now) -> bool {
        if self.by_name.is_empty() || now.age_clock() < self.swept + 1000 {
            return false;
        }
        let cutoff = now.age_clock() - 1000 * Millis::from(self.horizon_seconds);
        let from = self.swept_to.take().map_or(Bound::Unbounded, Bound::Included);
        let next = self.by_name.range((from.clone(), Bound::Unbounded)).nth(steps);
        self.swept_to = next.map(|(name, _)| name.clone());
        let to = self.swept_to.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let is_crowded = self.weight > self.cap / 2;
        let is_idle = |_: &Text, it: &mut Producer| {
            !it.is_reading() && (it.seen < cutoff || is_crowded && it.position.is_some())
        };
        let idle = self.by_name.extract_if((from, to), is_idle);
        self.weight -= idle.map(|(name, producer)| producer.weight(&name)).sum::<u64>();
        if self.swept_to.is_none() {
            self.swept = now.age_clock();
        }
        self.swept_to.is_some()
    }

    /// The first producer after this name, as a checkpoint carries it.
    pub fn after(&self, name: Option<&Text>, now: Now) -> Option<(Text, Vec<Entry<'_>>)> {
        let from = name.map_or(Bound::Unbounded, Bound::Excluded);
        let (name, producer) = self.by_name.range::<Text, _>((from, Bound::Unbounded)).next()?;
        let Producer { floor, ref accepted, seen, ref replies, ref position, .. } = *producer;
        let (accepted, seen) = (Cow::Borrowed(accepted), now.to_wall(seen));
        let mut entries =
            Vec::from_iter(position.clone().map(|it| Entry::Position(name.clone(), it)));
        entries.push(Entry::Sequences { producer: name.clone(), floor, accepted, seen });
        let replies = Vec::from_iter(replies.iter().map(|(number, it)| (*number, unpacked(it))));
        entries.extend((!replies.is_empty()).then(|| Entry::Replies(name.clone(), replies)));
        Some((name.clone(), entries))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_that_has_ended_frees_its_place_and_is_forgotten() {
        let mut producers = Producers::new(LEAST_POSITIONS * BYTES_PER_POSITION, 600, false);
        let name = |number: u64| Text::from(number.to_string());
        (0..LEAST_POSITIONS).for_each(|number| producers.keep_position(&name(number), "7".into()));
        let new =
            Origin { producer: "new".into(), position: Some("7".into()), ..Origin::default() };
        assert!(producers.check_position(&new).is_err());
        producers.keep_position(&name(0), Origin::ENDED.into());
        assert_eq!(producers.check_position(&new), Ok(()));
        producers.expire(100, Now { wall: 0, steady: 601_000_000 });
        assert_eq!([0, 1].map(|number| producers.knows(&name(number))), [false, true]);
    }

    #[test]
    fn a_shard_tells_an_old_resend_behind_a_million_numbers_that_it_shares_with_eleven_others() {
        let mut producers = Producers::new(12 << 20, 600, true);
        let origin = Origin { producer: "p".into(), sequences: vec![12, 13], ..Origin::default() };
        for number in (12..1_000_000).step_by(12) {
            let mut accepted = Ranges::default();
            accepted.insert(number, number);
            producers.add(&origin.producer, 0, &accepted, 0);
        }
        assert_eq!([0, 1].map(|place| producers.has(&origin, place)), [Ok(true), Ok(false)]);
    }
}
