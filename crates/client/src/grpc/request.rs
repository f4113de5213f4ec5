//! Write requests and their responses, from bytes and to bytes.
//!
//! Most updates increment one field, and most results are empty. Those go straight between the
//! wire and the engine's types. All else goes through the generated messages.

use coalescer_engine::Receipt;
use coalescer_model::{Error, Key, Patch, RecordId, Result, Update};
use prost::Message;

use super::{
    limits::{self, MAX_UPDATES},
    pb,
    update::{from_result, from_update, to_result, to_update},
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
    pub updates: Vec<Sent<'a>>,
}

pub enum Sent<'a> {
    Count { table: &'a str, key: PlainKey<'a>, field: &'a str, by: i64 },
    Other(Box<Result<Update>>),
}

pub enum PlainKey<'a> {
    Text(&'a str),
    Int(i64),
}

impl Sent<'_> {
    #[inline(always)]
    pub fn into_update(self) -> Result<Update> {
        let (table, key, field, by) = match self {
            Self::Count { table, key, field, by } => (table, key, field, by),
            Self::Other(update) => return *update,
        };
        let key = match key {
            PlainKey::Text(text) => Key::from(text),
            PlainKey::Int(number) => Key::Int(number),
        };
        let record = if table.is_empty() { key.into() } else { RecordId::new(table, key) };
        Ok(Update::of(record, Patch::counting(field.into(), by)))
    }
}

/// An update that is a plain increment and nothing else, with its sequence number.
#[inline]
fn read_count<'a>(mut bytes: &'a [u8], last: Option<&Sent<'a>>) -> Option<(Sent<'a>, u64)> {
    // Neighbours mostly share their names, and comparing is quicker than checking for UTF-8.
    let (last_table, last_field) = match last {
        Some(&Sent::Count { table, field, .. }) => (table, field),
        _ => ("", ""),
    };
    let text = |bytes, last: &'a str| {
        if last.as_bytes() == bytes { Some(last) } else { str::from_utf8(bytes).ok() }
    };
    let (mut table, mut key, mut op, mut sequence) = ("", None, None, 0);
    while !bytes.is_empty() {
        match wire::take(&mut bytes)? {
            (1, Field::Bytes(name)) => table = text(name, last_table)?,
            (2, Field::Bytes(message)) if key.is_none() => key = Some(message),
            (4, Field::Number(number)) => sequence = number,
            (15, Field::Bytes(message)) if op.is_none() => op = Some(message),
            _ => return None,
        }
    }
    let key = match wire::only(key?)? {
        (1, Field::Bytes(key)) => PlainKey::Text(str::from_utf8(key).ok()?),
        (2, Field::Number(key)) => PlainKey::Int(wire::unzigzag(key)),
        _ => return None,
    };
    let mut op = op?;
    let ((1, Field::Bytes(field)), (3, Field::Bytes(by))) = (wire::take(&mut op)?, wire::only(op)?)
    else {
        return None;
    };
    let (1, Field::Number(by)) = wire::only(by)? else { return None };
    Some((
        Sent::Count { table, key, field: text(field, last_field)?, by: wire::unzigzag(by) },
        sequence,
    ))
}

/// Its values must have been [counted](limits::count).
pub fn read_request(bytes: &[u8]) -> Result<Request<'_>> {
    let expected = (bytes.len() / 24).min(MAX_UPDATES);
    let mut request = Request {
        header: Header::default(),
        sequences: Vec::with_capacity(expected),
        updates: Vec::with_capacity(expected),
    };
    let mut rest = bytes;
    while !rest.is_empty() {
        let before = rest;
        let (1, Field::Bytes(update)) = wire::take(&mut rest).ok_or_else(limits::too_much)? else {
            request.header.merge(&before[..before.len() - rest.len()]).map_err(Error::invalid)?;
            continue;
        };
        if request.updates.len() == MAX_UPDATES {
            return Err(limits::too_much());
        }
        let (sent, sequence) = match read_count(update, request.updates.last()) {
            Some(count) => count,
            None => {
                let message = pb::Update::decode(update).map_err(Error::invalid)?;
                let sequence = message.sequence;
                (Sent::Other(Box::new(to_update(message))), sequence)
            }
        };
        request.updates.push(sent);
        request.sequences.push(sequence);
    }
    Ok(request)
}

/// Encodes a valid update, without a sequence number.
#[inline]
pub fn write_update(update: &Update, out: &mut Vec<u8>) {
    let RecordId { table, key, .. } = &update.record;
    let is_plain = update.id.is_none()
        && update.lifetime.is_none()
        && !update.is_returning
        && matches!(key, Key::Text(_) | Key::Int(_));
    let Some((coalescer_model::Name::Text(field), by)) =
        update.patch.as_count().filter(|_| is_plain)
    else {
        // A vector never runs out of room.
        let _ = from_update(update).encode(out);
        return;
    };
    if &**table != RecordId::DEFAULT_TABLE {
        wire::put_bytes(1, table.as_bytes(), out);
    }
    wire::put_nested(2, out, |out| match key {
        Key::Int(number) => wire::put_number(2, wire::zigzag(*number), out),
        Key::Text(text) => wire::put_bytes(1, text.as_bytes(), out),
        _ => {}
    });
    wire::put_nested(15, out, |out| {
        wire::put_bytes(1, field.as_bytes(), out);
        wire::put_nested(3, out, |out| wire::put_number(1, wire::zigzag(by), out));
    });
}

/// Adds an encoded update to a request. Requests that are joined end to end are one request.
#[inline]
pub fn add_update(update: &[u8], sequence: u64, out: &mut Vec<u8>) {
    wire::put_nested(1, out, |out| {
        out.extend_from_slice(update);
        wire::put_number(4, sequence, out);
    });
}

pub fn write_response(request_id: u64, results: &[Result<Receipt>]) -> Vec<u8> {
    let mut out = Vec::with_capacity(2 * results.len() + 12);
    for result in results {
        wire::put_nested(1, &mut out, |out| {
            if !matches!(result, Ok(Receipt { duplicate: false, reply: None, .. })) {
                let _ = from_result(result).encode(out);
            }
        });
    }
    wire::put_number(2, request_id, &mut out);
    out
}

/// The request's id and the results, or `None` if the response is malformed.
pub fn read_response(mut bytes: &[u8]) -> Option<(u64, Vec<Result<Receipt>>)> {
    let mut request_id = 0;
    let mut results = Vec::with_capacity((bytes.len() / 2).min(MAX_UPDATES));
    while !bytes.is_empty() {
        match wire::take(&mut bytes)? {
            (1, Field::Bytes([])) => results.push(Ok(Receipt::default())),
            (1, Field::Bytes(result)) => results.push(to_result(pb::Result::decode(result).ok()?)),
            (2, Field::Number(id)) => request_id = id,
            _ => {}
        }
    }
    Some((request_id, results))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_way_and_the_generated_code_read_and_write_the_same() {
        let (long, mut rng) = ("é".repeat(200), fastrand::Rng::with_seed(1));
        let updates = [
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
        let own = |bytes: &[u8]| {
            let Request { sequences, updates, .. } = read_request(bytes).ok()?;
            Some(Vec::from_iter(
                sequences.into_iter().zip(updates.into_iter().map(Sent::into_update)),
            ))
        };
        let generated = |bytes: &[u8]| {
            let updates = pb::WriteRequest::decode(bytes).ok()?.updates.into_iter();
            Some(Vec::from_iter(updates.map(|it| (it.sequence, to_update(it)))))
        };
        assert_eq!(own(&bytes), Some((1..).zip(updates.map(Ok)).collect()));
        assert_eq!(own(&bytes), generated(&bytes));
        for _ in 0..20_000 {
            let mut mangled = bytes[..50].to_vec();
            mangled[rng.usize(..50)] = rng.u8(..);
            mangled.truncate(rng.usize(..=50));
            if let Some((own, generated)) = own(&mangled).zip(generated(&mangled)) {
                assert_eq!(own, generated, "{mangled:?}");
            }
        }
    }
}
