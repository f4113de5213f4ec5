//! An append-only log of checksummed groups of entries.
//!
//! Entries are staged in the [`Tail`], and one thread writes and syncs them as a group through a
//! [`Log`]. [`Segments`] is the log in local files. Each segment opens with a checkpoint of all
//! that is pending, written a little at a time among new entries. Then the older segments go.

pub(crate) mod codec;
mod disk;
mod entry;
mod format;
mod layout;
mod log;
mod reader;
mod segments;
#[cfg(any(test, feature = "kafka"))]
pub(crate) mod shared;
mod tail;
mod takes;

#[cfg(any(test, feature = "_grpc"))]
pub(crate) use codec::Input;
pub(crate) use codec::Stored;
pub(crate) use disk::Directory;
#[cfg(test)]
pub(crate) use disk::{Disk, Source};
pub(crate) use entry::{Carried, CarriedFlush, Entry, IdHash, Run, Store};
pub(crate) use log::{Log, Scan};
pub use reader::Gap;
pub(crate) use segments::Segments;
pub(crate) use tail::{Group, Opens, Position, Tail};
