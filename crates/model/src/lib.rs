//! Values, updates, patches and their merge, the settings, and the trait for stores.
//!
//! Nothing here does I/O or reads a clock. A store needs no other crate of coalescer.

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
pub mod bytes;
mod change;
pub mod config;
mod divide;
mod error;
mod expectation;
mod fence;
mod flush;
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
mod premise;
mod question;
mod ranges;
mod record;
mod rejection;
pub mod route;
mod sequence;
pub mod sink;
mod spell;
pub mod text;
mod update;
mod value;
mod walk;

pub use answer::Answer;
pub use change::{Change, Entries};
pub use config::Config;
pub use divide::Division;
pub use error::{Error, ErrorKind, Result};
pub use expectation::Expectation;
pub use fence::Fence;
pub use fence::Mark;
pub use flush::{Conflict, Flush, FlushId, Outcome};
pub use jiff::Timestamp;
pub use key::{Key, RecordId};
pub use letter::DeadLetter;
pub use letter::UNREADABLE;
pub use limit::{Bound, Side};
pub use limit::{Edge, Limit, infinity};
pub use name::{Name, Path, Text};
pub use number::Number;
pub use ops::{
    arithmetic::{Arithmetic, Start},
    list::Append,
};
pub use patch::{Asker, Expiry, Patch, Question};
pub use premise::Premise;
pub use question::Reply;
pub use ranges::Ranges;
pub use record::Record;
pub use rejection::Rejection;
pub use rust_decimal::Decimal;
pub use spell::Op;
pub use update::Lifetime;
pub use update::Update;
pub use value::Value;
pub use walk::{Amount, ExpiryChange, Operation};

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
