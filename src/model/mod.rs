//! Values, updates, patches and their merge. Nothing here does I/O or reads a clock.

mod admission;
mod answer;
mod apply;
mod change;
mod divide;
mod entries;
mod expectation;
mod fence;
mod flush;
pub(crate) mod json;
mod key;
mod letter;
mod limit;
pub(crate) mod limits;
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
pub(crate) mod route;
mod sequence;
mod update;
mod value;
mod walk;

pub use answer::Answer;
pub(crate) use change::{Append, Change};
pub(crate) use divide::Division;
pub(crate) use entries::Entries;
pub(crate) use expectation::Expectation;
pub use fence::Fence;
#[allow(unused_imports, reason = "a build may have no sink")]
pub(crate) use fence::Mark;
pub use flush::{Conflict, Flush, FlushId, Outcome};
pub use key::{Key, RecordId};
pub use letter::DeadLetter;
pub(crate) use letter::UNREADABLE;
pub use limit::{Bound, Side};
pub(crate) use limit::{Edge, Limit, infinity};
pub use name::{Name, Path, Text};
pub(crate) use number::{Arithmetic, Number, Start};
pub(crate) use ops::Op;
pub(crate) use patch::Expiry;
pub use patch::Patch;
pub(crate) use premise::Premise;
pub(crate) use question::{Asker, Question, Reply};
pub(crate) use ranges::Ranges;
pub use record::Record;
pub use rejection::Rejection;
#[cfg(feature = "_grpc")]
pub(crate) use update::Lifetime;
pub use update::Update;
pub use value::Value;
pub use walk::{Amount, ExpiryChange, Operation};

/// Milliseconds since the Unix epoch.
pub(crate) type Millis = i64;

/// The time that `millis` names, or the nearest that a timestamp can hold.
pub(crate) fn timestamp(millis: Millis) -> jiff::Timestamp {
    let limit = if millis < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
    jiff::Timestamp::from_millisecond(millis).unwrap_or(limit)
}
