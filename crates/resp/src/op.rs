//! The commands that can merge, read as Redis reads them.

use coalescer_model::{Decimal, Millis};
use coalescer_redis::raw;

use crate::{
    reply::Reply,
    request::{Command, integer, lower},
};

/// A type of key that can be added to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    String,
    Hash,
    Zset,
}

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Whole(i64),
    /// Rounded to the places that Redis keeps, and as a float.
    Fraction(Decimal, f64),
}

/// The options of `EXPIRE`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct When {
    pub has_none: bool,
    pub has_one: bool,
    pub is_later: bool,
    pub is_sooner: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    Add(Kind, &'a str, Amount),
    Expire(Millis, When),
}

impl When {
    /// No expiry counts as the latest of all.
    pub fn holds(self, old: Option<Millis>, new: Millis) -> bool {
        match old {
            None => !self.has_one && !self.is_later,
            Some(old) => {
                !self.has_none && (!self.is_later || new > old) && (!self.is_sooner || new < old)
            }
        }
    }
}

pub fn fraction(word: &[u8]) -> Option<Amount> {
    let text = std::str::from_utf8(word).ok()?;
    let float = text.parse().ok().filter(|float: &f64| float.is_finite())?;
    let decimal = text.parse().or_else(|_| Decimal::from_scientific(text)).ok()?;
    Some(Amount::Fraction(decimal.round_dp(raw::PLACES), float))
}

pub fn name(word: &[u8]) -> Result<&str, Reply> {
    std::str::from_utf8(word).map_err(|_| Reply::error("a field or a member must be UTF-8"))
}

/// The deadline that a count of seconds or milliseconds gives, from `start` on.
pub fn deadline(
    command: &Command,
    count: &[u8],
    unit: i64,
    start: Millis,
) -> Result<Millis, Reply> {
    let deadline = integer(count).ok_or_else(Reply::no_integer)?.checked_mul(unit);
    deadline.and_then(|span| span.checked_add(start)).ok_or_else(|| bad_time(command))
}

pub fn bad_time(command: &Command) -> Reply {
    Reply::error(format_args!("invalid expire time in '{}' command", command.name))
}

fn expire(command: &Command, unit: i64, start: Millis) -> Result<Op<'static>, Reply> {
    let mut when = When::default();
    for option in command.words(3) {
        match &*lower(option) {
            "nx" => when.has_none = true,
            "xx" => when.has_one = true,
            "gt" => when.is_later = true,
            "lt" => when.is_sooner = true,
            other => return Err(Reply::error(format_args!("Unsupported option {other}"))),
        }
    }
    if when.has_none && (when.has_one || when.is_later || when.is_sooner) {
        return Err(Reply::error(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if when.is_later && when.is_sooner {
        return Err(Reply::error("GT and LT options at the same time are not compatible"));
    }
    Ok(Op::Expire(deadline(command, command.word(2), unit, start)?, when))
}

/// `None` for any other command, or a wrong number of words.
#[inline]
pub fn read(command: &Command, now: Millis) -> Option<Result<Op<'_>, Reply>> {
    let whole = |place, sign| {
        let amount = integer(command.word(place)).ok_or_else(Reply::no_integer)?.checked_mul(sign);
        amount.map(Amount::Whole).ok_or_else(|| Reply::error("decrement would overflow"))
    };
    let float = |place| {
        fraction(command.word(place)).ok_or_else(|| Reply::error("value is not a valid float"))
    };
    // A literal "" points nowhere, which makes `memcmp` with AVX-512 take 200 ns.
    let none = &command.name[..0];
    let (kind, field, amount) = match (&*command.name, command.len()) {
        ("incr", 2) => return Some(Ok(Op::Add(Kind::String, none, Amount::Whole(1)))),
        ("decr", 2) => return Some(Ok(Op::Add(Kind::String, none, Amount::Whole(-1)))),
        ("incrby", 3) => (Kind::String, none.as_bytes(), whole(2, 1)),
        ("decrby", 3) => (Kind::String, none.as_bytes(), whole(2, -1)),
        ("incrbyfloat", 3) => (Kind::String, none.as_bytes(), float(2)),
        ("hincrby", 4) => (Kind::Hash, command.word(2), whole(3, 1)),
        ("hincrbyfloat", 4) => (Kind::Hash, command.word(2), float(3)),
        ("zincrby", 4) => (Kind::Zset, command.word(3), float(2)),
        ("expire", 3..) => return Some(expire(command, 1000, now)),
        ("pexpire", 3..) => return Some(expire(command, 1, now)),
        ("expireat", 3..) => return Some(expire(command, 1000, 0)),
        ("pexpireat", 3..) => return Some(expire(command, 1, 0)),
        _ => return None,
    };
    Some(amount.and_then(|amount| Ok(Op::Add(kind, name(field)?, amount))))
}
