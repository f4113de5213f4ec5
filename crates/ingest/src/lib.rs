//! Input as people have it: JSON in any layout, files of events, and the rules that turn an event
//! into updates.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

pub mod claim;
mod file;
pub mod frames;
mod rules;

pub use self::{
    file::{Batch, Claim, Input, Parsed, Position, Resume},
    rules::{MOST_RULES, Rules},
};
