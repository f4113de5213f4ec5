//! Where in a file something stands, and why reading stops there.

use std::io;

use coalescer_model::Error;

/// What a line or a row has turned out to be.
pub enum Line {
    Event,
    Mistake(Error),
    /// A blank line, or a header.
    Blank,
    /// It may still grow, for this reason.
    Unfinished(&'static str),
}

impl Line {
    pub const WITHOUT_BREAK: Self = Self::Unfinished("the line has no line break yet");
}

/// Why a batch ends early.
pub enum Stop {
    /// What was read before it is good.
    Unreadable(io::Error),
    /// The file or the rules are at fault, so the batch is dropped.
    Wrong(Option<u64>, Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error)
    }
}
