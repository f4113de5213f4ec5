//! Everything that is pending, and every decision about it.
//!
//! The core does no I/O, needs no runtime, and takes the time as an argument. Its state lies in
//! parts, one to a module, and each part knows no step. The [`Core`] owns the parts, and lends each
//! of the `steps` only those that it names.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

/// A step that borrows these fields of a [`Core`], or of a wider step.
macro_rules! lend {
    ($from:ident => $step:ident: $($read:ident),*; mut $($changed:ident),*) => {
        $step { $($read: &$from.$read,)* $($changed: &mut $from.$changed,)* }
    };
}

pub mod account;
mod batch;
mod budgets;
pub mod cache;
mod copies;
mod division;
mod duplicates;
pub mod facts;
pub mod fences;
mod groups;
pub mod history;
pub mod journal;
mod latch;
mod letters;
pub mod overlay;
mod partitions;
mod pauses;
mod rebuilt;
mod receipt;
mod records;
mod refusals;
mod schedule;
mod settings;
mod shares;
mod sleepers;
mod staging;
mod stats;
mod steps;
mod submission;
mod time;
mod unread;
mod whole;
mod writers;

pub use self::{
    batch::{Batch, COPIES},
    budgets::Waiter,
    duplicates::{Bundle, CallKey, Draft, Ids, Origin},
    groups::LetterGroup,
    partitions::{Partitions, Passage, Route},
    pauses::Pauses,
    receipt::Receipt,
    records::{Claim, RecordHash},
    settings::Settings,
    stats::Stats,
    steps::{
        read::{Capture, Unsure},
        replay::Replayed,
        reread::{Found, Reread},
        view::View,
    },
    submission::{Submission, Terms},
    time::{Micros, Now, micros},
    whole::{Core, Wakes},
    writers::Earlier,
};
