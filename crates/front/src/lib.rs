//! What the front ends share: connections, tokens, and the way to a record's owner.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

pub mod access;
pub mod backend;
pub mod cluster;
pub mod connections;
mod prepaid;
pub mod reply_room;
mod stopping;
mod traffic;

pub use self::{prepaid::Prepaid, stopping::Stopping};
pub use traffic::{Traffic, lack_of_room};
