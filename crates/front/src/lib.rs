//! What the front ends share: connections, tokens, and the way to a record's owner.

pub mod access;
pub mod backend;
pub mod cluster;
pub mod connections;
mod stopping;

pub use self::stopping::Stopping;
