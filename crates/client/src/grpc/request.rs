//! Write requests, from bytes and to bytes.
//!
//! Most updates are plain, and go straight between the wire and the engine's types. All else goes
//! through the generated messages.

use std::hash::{BuildHasher, Hash, Hasher};

use coalescer_engine::Feed;
use coalescer_model::{Error, Result, Update};
use prost::Message;

use super::{
    limits::{self, MAX_UPDATES},
    pb, plain,
    update::{from_update, to_update},
    wire::{self, Field},
};

/// A request without its updates.
#[derive(Message)]
pub struct Header {
    #[prost(int32, tag = "2")]
    pub ack: i32,
    #[prost(bool, tag = "3")]
    pub atomic: bool,
    #[prost(message, optional, tag = "4")]
    pub producer: Option<pb::Producer>,
    #[prost(message, optional, tag = "5")]
    pub max_wait: Option<prost_types::Duration>,
    #[prost(uint64, tag = "6")]
    pub request_id: u64,
    #[prost(message, optional, tag = "7")]
    pub answer_wait: Option<prost_types::Duration>,
    #[prost(bool, tag = "8")]
    pub spans_instances: bool,
}

pub struct Request<'a> {
    pub header: Header,
    pub sequences: Vec<u64>,
    pub updates: Updates<'a>,
}

/// Decodes each as it is asked for, which keeps it in the processor's cache until it is checked.
pub struct Updates<'a> {
    /// Each with whether it differs from the one before in its sequence number alone.
    encoded: std::vec::IntoIter<(&'a [u8], bool)>,
    names: plain::Names<'a>,
    /// Set once one has turned out to be no message. That spoils the whole request.
    pub malformed: Option<Error>,
}

impl Updates<'_> {
    #[inline(never)]
    fn decode(&mut self, bytes: &[u8]) -> Result<Update> {
        let message = pb::Update::decode(bytes);
        to_update(message.map_err(|why| self.malformed.get_or_insert(Error::invalid(why)).clone())?)
    }
}

impl Feed for &mut Updates<'_> {
    fn least(&self) -> usize {
        self.encoded.len()
    }

    #[inline(always)]
    fn next_into(&mut self, place: &mut Option<Result<Update>>) {
        let Some((bytes, _)) = self.encoded.next() else { return };
        if let Ok(update) = place.get_or_insert_with(|| Ok(Update::new(0)))
            && plain::read(bytes, &mut self.names, update).is_none()
        {
            *place = Some(self.decode(bytes));
        }
    }

    #[inline(always)]
    fn skip_repeat(&mut self) -> bool {
        matches!(self.encoded.as_slice(), [(_, true), ..]) && self.encoded.next().is_some()
    }

    fn rest(self) -> impl Iterator<Item = Result<Update>> {
        std::mem::take(&mut self.encoded).map(|(bytes, _)| {
            let mut update = Update::new(0);
            match plain::read(bytes, &mut self.names, &mut update) {
                Some(()) => Ok(update),
                None => self.decode(bytes),
            }
        })
    }
}

/// An update's bytes before its sequence number, and those after it if it has one.
#[derive(Clone, Copy)]
struct Unnumbered<'a>(&'a [u8], Option<&'a [u8]>);

impl<'a> Unnumbered<'a> {
    #[inline]
    fn split(update: &'a [u8]) -> (u64, Self) {
        let (mut rest, mut found) = (update, (0, Self(update, None)));
        loop {
            let before = &update[..update.len() - rest.len()];
            match wire::take(&mut rest) {
                Some((4, Field::Number(sequence))) => found = (sequence, Self(before, Some(rest))),
                Some(_) => {}
                None => return found,
            }
        }
    }

    /// The sequence number of another update, if that is all in which it differs.
    #[inline]
    fn repeated_as(self, update: &[u8]) -> Option<u64> {
        let mut rest = update.strip_prefix(self.0)?;
        let Some(end) = self.1 else { return rest.is_empty().then_some(0) };
        let (4, Field::Number(sequence)) = wire::take(&mut rest)? else { return None };
        (rest.is_empty() && end.is_empty() || rest == end).then_some(sequence)
    }
}

/// Its values must have been [counted](limits::count).
pub fn read_request(bytes: &[u8]) -> Result<Request<'_>> {
    let expected = (bytes.len() / 16).min(MAX_UPDATES);
    let (mut sequences, mut encoded) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
    let (mut rest, mut header, mut last) = (bytes, Header::default(), None);
    while !rest.is_empty() {
        let before = rest;
        let (1, Field::Bytes(update)) = wire::take(&mut rest).ok_or_else(limits::too_much)? else {
            header.merge(&before[..before.len() - rest.len()]).map_err(Error::invalid)?;
            continue;
        };
        if encoded.len() == MAX_UPDATES {
            return Err(limits::too_much());
        }
        let repeated = last.and_then(|last: Unnumbered| last.repeated_as(update));
        let sequence = repeated.unwrap_or_else(|| {
            let (sequence, rest) = Unnumbered::split(update);
            last = Some(rest);
            sequence
        });
        encoded.push((update, repeated.is_some()));
        sequences.push(sequence);
    }
    let (encoded, names) = (encoded.into_iter(), plain::Names::new());
    Ok(Request { header, sequences, updates: Updates { encoded, names, malformed: None } })
}

/// Names the record of an encoded update, by a hash.
pub fn record_of(mut update: &[u8]) -> u64 {
    let mut hasher = foldhash::fast::FixedState::default().build_hasher();
    while let Some((tag @ (1 | 2), Field::Bytes(bytes))) = wire::take(&mut update) {
        (tag, bytes).hash(&mut hasher);
    }
    hasher.finish()
}

/// Encodes a valid update, without a sequence number.
#[inline]
pub fn write_update(update: &Update, out: &mut Vec<u8>) {
    let start = out.len();
    if plain::write(update, out).is_none() {
        out.truncate(start);
        // A vector never runs out of room.
        let _ = from_update(update).encode(out);
    }
}

/// Adds an encoded update to a request. Requests that are joined end to end are one request.
#[inline]
pub fn add_update(update: &[u8], sequence: u64, out: &mut Vec<u8>) {
    wire::put_nested(1, out, |out| {
        out.extend_from_slice(update);
        wire::put_number(4, sequence, out);
    });
}

#[cfg(test)]
mod tests {
    use coalescer_model::Decimal;

    use super::*;

    #[test]
    fn the_short_way_and_the_generated_code_read_and_write_the_same() {
        let (long, mut rng) = ("é".repeat(200), fastrand::Rng::with_seed(1));
        let updates = [
            Update::new(1).incr("d", Decimal::new(-30, 2)).max("m", 0).id("i"),
            Update::new(1).min("m", 2).set("s", "t").append_capped("l", ["a", "b"], 1),
            Update::new(1).append("l", [1]).set("t", true),
            Update::new("k").incr("n", 1),
            Update::new(i64::MIN).table("t").incr("n", i64::MAX),
            Update::new(&long).incr(&long, 0),
            Update::new("").incr("", -1),
            Update::new(("a", 1)).incr("n", 1).id("i"),
            Update::new(0).incr("a", 1).incr("b", 1.5),
        ];
        let mut bytes = Vec::new();
        for (sequence, update) in (1..).zip(&updates) {
            let mut encoded = Vec::new();
            write_update(update, &mut encoded);
            add_update(&encoded, sequence, &mut bytes);
        }
        let own = |bytes: &[u8], in_place: usize| {
            let Request { sequences, mut updates, .. } = read_request(bytes).ok()?;
            let mut first = vec![None; in_place];
            first.iter_mut().for_each(|place| (&mut updates).next_into(place));
            let all = first.into_iter().flatten().chain((&mut updates).rest());
            let all = Vec::from_iter(sequences.into_iter().zip(all));
            updates.malformed.is_none().then_some(all)
        };
        let generated = |bytes: &[u8]| {
            let updates = pb::WriteRequest::decode(bytes).ok()?.updates.into_iter();
            Some(Vec::from_iter(updates.map(|it| (it.sequence, to_update(it)))))
        };
        assert_eq!(own(&bytes, 0), Some((1..).zip(updates.map(Ok)).collect()));
        assert_eq!(own(&bytes, 9), generated(&bytes));
        for _ in 0..100_000 {
            let mut mangled = bytes[..150].to_vec();
            mangled[rng.usize(..150)] = rng.u8(..);
            mangled.truncate(rng.usize(..=150));
            if let Some((own, generated)) = own(&mangled, rng.usize(..=9)).zip(generated(&mangled))
            {
                assert_eq!(own, generated, "{mangled:?}");
            }
        }
    }

    #[test]
    fn only_an_update_that_equals_the_one_before_is_a_repeat_wherever_its_number_stands() {
        let incr = |key, by| Update::new(key).incr("n", by);
        let updates =
            [incr(1, 1), incr(1, 1), incr(1, 2), incr(2, 2), incr(2, 2), incr(2, 2).id("i")];
        let (mut own, mut generated) = (Vec::new(), pb::WriteRequest::default());
        for (sequence, update) in (127..).zip(&updates) {
            let mut encoded = Vec::new();
            write_update(update, &mut encoded);
            add_update(&encoded, sequence, &mut own);
            generated.updates.push(pb::Update { sequence, ..from_update(update) });
        }
        let unnumbered = updates.iter().map(from_update).collect();
        let unnumbered = pb::WriteRequest { updates: unnumbered, ..Default::default() };
        for bytes in [own, generated.encode_to_vec(), unnumbered.encode_to_vec()] {
            let all = pb::WriteRequest::decode(&*bytes).unwrap().updates.into_iter();
            assert!(all.map(|it| it.sequence).eq(read_request(&bytes).unwrap().sequences));
            let mut feed = &mut read_request(&bytes).unwrap().updates;
            let repeats = [(); 6].map(|()| {
                let is_repeat = feed.skip_repeat();
                if !is_repeat {
                    feed.next_into(&mut None);
                }
                is_repeat
            });
            assert_eq!(repeats, [false, true, false, false, true, false]);
        }
    }
}
