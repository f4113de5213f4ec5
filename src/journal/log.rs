//! Where groups of entries are kept.

use super::{Entry, Gap, Group};
use crate::Result;

/// Takes the next entry, or `None` at a gap.
pub type Visitor<'a> = &'a mut dyn FnMut(Option<Entry<'static>>);

/// What a replay found.
#[derive(Debug, Default)]
pub struct Scan {
    pub bytes: u64,
    /// An unfinished last write, which nobody was told of.
    pub torn_bytes: u64,
    pub gaps: Vec<Gap>,
}

/// A durable sequence of groups, of which the engine is the only writer.
///
/// It has a thread to itself, so any call may block.
pub trait Log: Send + 'static {
    /// Visits every entry that can be read, in order. It changes nothing.
    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan>;

    /// Writes a group, and says whether it and all before it are now durable.
    ///
    /// The first group [opens a base](super::Opens::Base), and so does the first after an error.
    fn write(&mut self, group: &mut Group) -> Result<bool>;

    /// Discards what came before the checkpoint that has just become durable.
    fn reclaim(&mut self) -> Result<()>;

    /// What counts against `max_journal`.
    fn size(&self) -> u64;
}
