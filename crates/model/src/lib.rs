//! Values, updates, patches and their merge, the settings, and the trait for stores.
//!
//! Nothing here does I/O or reads a clock.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

/// Implements `From` for each of several source types with one body.
macro_rules! conversions {
    ($target:ty: $($source:ty),+ => |$name:ident| $body:expr) => {$(
        impl From<$source> for $target {
            #[inline]
            #[allow(clippy::useless_conversion)]
            fn from($name: $source) -> Self {
                $body
            }
        }
    )+};
}

mod admission;
mod answer;
mod apply;
pub mod book;
pub mod bytes;
mod change;
pub mod config;
pub mod copy;
mod divide;
mod entries;
mod error;
mod expectation;
mod fence;
mod fingerprint;
mod flush;
mod hold;
mod hold_step;
pub mod json;
mod key;
mod letter;
mod limit;
pub mod limits;
mod mask;
mod merge;
mod name;
mod number;
mod ops;
mod patch;
mod period;
mod period_changes;
mod plain;
mod premise;
mod push_with;
mod question;
mod ranges;
mod record;
mod rejection;
pub mod route;
mod sequence;
pub mod sink;
mod sketch;
mod spell;
pub mod text;
mod timing;
mod update;
mod value;
mod walk;

pub use jiff::Timestamp;
pub use rust_decimal::Decimal;

pub use self::{
    answer::Answer,
    change::{Change, Entries},
    config::Config,
    error::{Error, ErrorKind, Result},
    expectation::Expectation,
    fence::{Fence, Mark},
    flush::{Conflict, Flush, FlushId, Outcome},
    hold_step::HoldStep,
    key::{BATCH_TABLE, Key, RAW_TABLE, RecordId},
    letter::{DeadLetter, UNREADABLE},
    limit::{Bound, Edge, Limit, Side, infinity},
    name::{Name, Path, Text},
    number::Number,
    ops::{
        arithmetic::{Arithmetic, Start},
        list::Append,
        packed::Packed,
    },
    patch::{Asker, Expiry, Member, Patch, Question},
    period::Period,
    plain::Plain,
    premise::Premise,
    push_with::PushWith,
    question::{Refusal, Reply},
    ranges::Ranges,
    record::Record,
    rejection::Rejection,
    sketch::Sketch,
    spell::Op,
    timing::{Ending, Timing},
    update::{Fingerprint, Lifetime, Update},
    value::Value,
    walk::{Amount, ExpiryChange, Operation},
};

/// Milliseconds since the Unix epoch.
pub type Millis = i64;

/// The time that `millis` names, or the nearest that a timestamp can hold.
pub fn timestamp(millis: Millis) -> jiff::Timestamp {
    let limit = if millis < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
    jiff::Timestamp::from_millisecond(millis).unwrap_or(limit)
}

/// The last arm of a `match` that names every variant of a `#[non_exhaustive]` enum.
///
/// All crates have one version, so it is never reached. Put
/// `#[deny(clippy::wildcard_enum_match_arm)]` on the function, and a new variant fails the lint.
#[track_caller]
pub fn no_other() -> ! {
    unreachable!("coalescer's crates are of different versions")
}
