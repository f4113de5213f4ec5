//! Input as people have it: JSON in any layout, files of events, and the rules that turn an event
//! into updates.
//!
//! It is public for the binary's sake, and not part of the library's API.
#![allow(missing_docs)]

pub(crate) mod claim;
#[cfg(feature = "cli")]
mod file;
pub(crate) mod frames;
#[cfg(feature = "cli")]
mod rules;

#[cfg(feature = "cli")]
pub use self::{
    file::{Batch, Claim, Input, Position, Resume},
    rules::{MOST_RULES, Rules},
};
