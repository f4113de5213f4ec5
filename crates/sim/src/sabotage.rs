//! Planted bugs, and what a run says of itself.

pub type Verdict = Result<(), String>;

/// A safeguard taken away, to show that the simulation notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    Sync,
    FenceCheck,
    DurableSeal,
    Wakes,
    /// The cache is not told of the flushes that land.
    CacheNews,
    /// A conflict does not name the parent's table.
    LinkedTables,
    /// A local copy is read without the fence.
    CopyFence,
    /// An owner does not look for a later claim before its record.
    ClaimCheck,
    /// An owner answers from memory where it has nothing to journal.
    OwnerCheck,
}
