//! Where groups of entries are kept.

use std::{fmt, ops::ControlFlow, path::PathBuf, pin::Pin, sync::Arc, time::Duration};

use coalescer_model::Result;

use super::{Entry, Group, Offset};

/// Takes the next entry, or `None` at a gap.
pub type Visitor<'a> = &'a mut dyn FnMut(Option<Entry<'static>>);

/// What a replay found.
#[derive(Debug, Default)]
pub struct Scan {
    pub bytes: u64,
    /// An unfinished last write, which nobody was told of.
    pub torn_bytes: u64,
    pub gaps: Vec<Gap>,
    /// By this, the [`History`] can replay the same again.
    pub read: (Offset, Offset),
}

pub type Sending<'a> = Pin<Box<dyn Future<Output = Result<bool>> + Send + 'a>>;

/// How one kind of log differs from another. The default is a file's on the local disk.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    /// Another instance may become its writer at any time, which only a write finds out.
    pub can_be_taken_over: bool,
    /// Which share of all records it holds, where other logs hold the rest.
    pub shard: Option<u16>,
    /// How many such logs share `max_journal` for their history.
    pub shards: u16,
    /// A group of this many bytes gains little from more callers, so it is written at once.
    pub large_group: usize,
    /// How long a group waits for each caller of the last, where a write is dear whatever its size.
    pub linger_per_caller: Duration,
}

impl Default for Properties {
    fn default() -> Self {
        Self {
            can_be_taken_over: false,
            shard: None,
            shards: 1,
            large_group: 16 << 10,
            linger_per_caller: Duration::ZERO,
        }
    }
}

/// A durable sequence of groups, of which the engine is the only writer.
///
/// One on the local disk has a thread to itself, so any call may block.
pub trait Log: Send + 'static {
    fn properties(&self) -> Properties {
        Properties::default()
    }

    /// Visits the entries from a complete checkpoint on, in order. It changes nothing.
    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan>;

    /// Writes a group, and says whether it and all before it are now durable.
    ///
    /// The first group [opens a base](super::Opens::Base), and so does the first after an error.
    fn write(&mut self, group: &mut Group) -> Result<bool>;

    /// The same. One that can be taken over waits here without a thread, since an instance has many.
    fn send<'a>(&'a mut self, group: &'a mut Group) -> Sending<'a> {
        Box::pin(std::future::ready(self.write(group)))
    }

    /// Makes all that the replay has read durable, for when it is to be read again.
    fn keep_replayed(&mut self) -> Result<()> {
        Ok(())
    }

    /// Sets this much of its disk aside as far as there is room, for when the disk is full.
    fn reserve(&mut self, _bytes: u64) {}

    /// Looks how much room its disk has now.
    fn look(&mut self) {}

    /// Makes history of what came before the checkpoint that has just become durable. Unless that
    /// `has_events`, it may go at once.
    fn reclaim(&mut self, has_events: bool) -> Result<()>;

    fn usage(&self) -> Usage;

    fn history(&self) -> Arc<dyn History>;

    /// There is none where a takeover would not find it.
    fn shelf(&self) -> Option<Arc<dyn Shelf>> {
        None
    }
}

/// Files beside a log, for the ids that do not fit in memory. Every call blocks.
pub trait Shelf: Send + Sync {
    /// Oldest first.
    fn all(&self) -> Result<Vec<Box<dyn Shelved>>>;

    /// Afterwards it is durable, and before that it is not among `all`.
    fn add(&self, bytes: &[u8]) -> Result<Box<dyn Shelved>>;
}

/// One file, which never changes. `Display` says where it is. One thread reads it at a time.
pub trait Shelved: fmt::Display + Send + Sync {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> std::io::Result<()>;

    fn remove(&self);
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Without the history.
    pub bytes: u64,
    /// What is left on its disk.
    pub free: u64,
    /// What it has set aside besides.
    pub reserved: u64,
    /// After the last group that is durable.
    pub end: Offset,
}

/// Takes the offset before a group, and its entries.
pub type Groups<'a> = &'a mut dyn FnMut(Offset, &[u8]) -> ControlFlow<()>;

/// Reads a log's groups, old and new, while it is being written.
pub trait History: Send + Sync {
    /// Visits those after an offset in order, and passes over what is gone. It blocks.
    fn read(&self, from: Offset, visit: Groups<'_>) -> Result<()>;

    /// Visits what a [`Scan`] has read once more, or fails. It blocks.
    fn replay(&self, read: (Offset, Offset), visit: Visitor<'_>) -> Result<()>;
}

/// A stretch of the journal that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// The segment.
    pub file: PathBuf,
    /// Where the stretch starts.
    pub offset: u64,
    /// Its length, or 0 if that is unknown.
    pub bytes: u64,
    /// What is wrong.
    pub cause: &'static str,
}

impl Gap {
    #[doc(hidden)]
    pub fn new(file: PathBuf, offset: u64, bytes: u64, cause: &'static str) -> Self {
        Self { file, offset, bytes, cause }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at offset {}: {}", self.file.display(), self.offset, self.cause)?;
        if self.bytes > 0 { write!(f, " ({} bytes)", self.bytes) } else { Ok(()) }
    }
}
