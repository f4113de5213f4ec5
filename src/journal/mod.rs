//! An append-only log of checksummed groups in segment files.
//!
//! Entries are staged in the [`Tail`], and one thread writes and syncs them as a group through
//! the [`Log`]. Each segment opens with a checkpoint of all that is pending, written a little at
//! a time among new entries. Once that is complete, the older segments go.

mod disk;
mod entry;
mod format;
mod log;
mod reader;
mod tail;

#[cfg(test)]
pub(crate) use disk::Source;
pub(crate) use disk::{Directory, Disk};
pub(crate) use entry::{Carried, CarriedFlush, Entry, IdHash, Store};
pub(crate) use log::Log;
pub use reader::Gap;
pub(crate) use reader::{Scan, scan};
pub(crate) use tail::{Group, Opens, Position, Tail};
