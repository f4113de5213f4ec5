//! Raw keys: what the Redis protocol's local answers merge into. Redis's own commands write them, so they
//! end up as if they had been written directly. Where a table's record lies at the same key, its
//! sibling keys get the same expiry.
//!
//! Such a record has these fields:
//!
//! | Field | Holds |
//! |---|---|
//! | `string`, `hash:FIELD`, `zset:MEMBER` | the contents |
//! | `type` | the key's type, counted from 1 in [`TYPES`] |
//! | `expiry` | its deadline in milliseconds, so that an update can expect things of it |
//! | `unfit` | 1 where the rest is not to be relied on; every update expects it absent |

use coalescer_model::{
    Answer, Change, Decimal, Expiry, Name, Number, Patch, Record, Rejection, Value,
    sink::names::integer,
};
use redis::Value as Wire;

use crate::{
    keys::{Place, RAW_TABLE},
    reply,
    seen::Knowledge,
};

pub const TYPE: &str = "type";
pub const EXPIRY: &str = "expiry";
pub const UNFIT: &str = "unfit";
pub const TYPES: [&str; 5] = ["string", "hash", "zset", "list", "set"];
/// Redis keeps this many places of a fraction.
pub const PLACES: u32 = 17;

/// The type of key that a field belongs to, and its name there.
fn place(field: &Name) -> Option<(&str, &str)> {
    let Name::Text(field) = field else { return None };
    match field.split_once(':') {
        Some(place @ ("hash" | "zset", _)) => Some(place),
        _ => (&**field == "string").then_some(("string", "")),
    }
}

/// What a change adds. After a delete, a value is as good as its sum with nothing.
fn amount(change: &Change, follows_delete: bool) -> Option<Number> {
    match change {
        Change::Put(value) if follows_delete => Number::of(value).ok(),
        _ => change.arithmetic().filter(|it| it.low.is_none() && it.high.is_none())?.add,
    }
    .filter(|amount| amount.zero().is_some())
}

fn is_note(field: &Name) -> bool {
    matches!(field, Name::Text(field) if [TYPE, EXPIRY].contains(&&**field))
}

pub fn foreign() -> Rejection {
    Rejection::new(format_args!("table: {RAW_TABLE} is reserved for the Redis protocol"))
}

pub(super) fn check(patch: &Patch) -> Result<(), Rejection> {
    let fits = |(field, change)| {
        is_note(field) || place(field).is_some() && amount(change, patch.delete).is_some()
    };
    let only_expects =
        patch.questions().iter().all(|it| it.limits.is_empty() && it.shows.is_empty());
    (only_expects && patch.fields.iter().all(fits)).then_some(()).ok_or_else(foreign)
}

/// Whether the patch may change how long its key lives, and so how long any sibling keys must.
pub(super) fn reaches_siblings(patch: &Patch, known: &Knowledge) -> bool {
    !known.lacks_siblings && patch.pieces().any(|piece| piece.delete || !piece.is_timeless())
}

/// Every key that the script may touch for the patch.
pub(super) fn keys(patch: &Patch, place: &Place, known: &Knowledge) -> Vec<Vec<u8>> {
    if !reaches_siblings(patch, known) {
        return vec![place.key.clone()];
    }
    place.keys(&known.containers)
}

/// The arguments of `plan_raw`, and the answer to any questions.
///
/// Only a journal of release 0.1 has those. Their callers are gone and were never answered, so each
/// gets a no.
pub(super) fn program(
    patch: &Patch,
    at: &Place,
    known: &Knowledge,
) -> Result<(Vec<Vec<u8>>, Answer), Rejection> {
    let unfit = |field: &Name| Ok(if *field == UNFIT.into() { Value::Int(1) } else { Value::Null });
    let (plain, answer) = match patch.asks() {
        true => patch.decide_from(unfit)?,
        false => (patch.clone(), Answer::default()),
    };
    if plain.is_empty() {
        return Ok((Vec::new(), answer));
    }
    let (guess, plain) = match plain.lapsed.as_deref() {
        None => ("", &plain),
        Some(lapsed) if known.has_no_expiry => ("none", lapsed),
        Some(_) => ("some", &plain),
    };
    let (expiry, deadline) = match plain.expiry {
        Expiry::Keep => ("keep", String::new()),
        Expiry::Never => ("set", String::new()),
        Expiry::At(deadline) => ("set", deadline.to_string()),
        Expiry::IfNone(deadline) => ("keep", deadline.to_string()),
    };
    let base = if reaches_siblings(patch, known) { at.base.clone() } else { Vec::new() };
    let mut args = vec![b"raw".into(), at.key.clone(), base];
    let mut add = |words: &[&str]| args.extend(words.iter().map(|&word| Vec::from(word)));
    add(&[if plain.delete { "1" } else { "0" }, guess, expiry, &deadline]);
    for (field, change) in plain.fields.iter().filter(|(field, _)| !is_note(field)) {
        place(field).ok_or_else(foreign)?;
        let amount = match amount(change, plain.delete).ok_or_else(foreign)? {
            Number::Int(amount) => amount.to_string(),
            Number::Decimal(amount) => amount.normalize().to_string(),
            Number::Float(amount) => format!("{amount:e}"),
            Number::Time(_) => return Err(foreign()),
        };
        add(&[&field.to_text(), &amount]);
    }
    Ok((args, answer))
}

/// A number only where it prints as these very bytes.
fn value(bytes: &[u8]) -> Value {
    let text = std::str::from_utf8(bytes).unwrap_or_default();
    let is_usual = |it: &Decimal| it.scale() <= PLACES && it.normalize().to_string() == text;
    let decimal = || Decimal::from_str_exact(text).ok().filter(is_usual).map(Value::Decimal);
    integer(text).map(Value::Int).or_else(decimal).unwrap_or_else(|| bytes.into())
}

/// The record for what `read_raw` gives.
pub(super) fn record(kind: &[u8], deadline: Option<i64>, cells: &[Wire]) -> Record {
    let mut record = Record { deadline, ..Record::default() };
    let mut is_fit = kind == b"none";
    if let Some(place) = TYPES.iter().position(|name| name.as_bytes() == kind) {
        record.insert(TYPE, Value::Int(place as i64 + 1));
        record.insert(EXPIRY, deadline.map_or(Value::Null, Value::Int));
        is_fit = true;
    }
    for [name, cell] in cells.as_chunks().0 {
        let score = || reply::text(cell).parse().ok().filter(|it: &f64| it.is_finite());
        match (kind, std::str::from_utf8(reply::bytes(name))) {
            (b"string", _) => record.insert("string", value(reply::bytes(cell))),
            (b"hash", Ok(name)) => record.insert(format!("hash:{name}"), value(reply::bytes(cell))),
            (b"zset", Ok(name)) if let Some(score) = score() => {
                record.insert(format!("zset:{name}"), Value::Float(score))
            }
            _ => is_fit = false,
        }
    }
    if !is_fit {
        record = Record::default();
        record.insert(UNFIT, Value::Int(1));
    }
    record
}
