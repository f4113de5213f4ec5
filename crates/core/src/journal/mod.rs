//! The journal's entries, and the log that keeps them.
//!
//! Entries are staged in the [`Tail`], and one thread writes and syncs them as a group through a
//! [`Log`].

mod entry;
mod log;
mod tail;

pub use self::{
    entry::{
        Carried, CarriedFlush, Confirmed, Content, Entry, Fate, IdHash, Note, Offset, OldFlush,
        Pack, Part, Run, Slice, Span, Store, Updates,
    },
    log::{Gap, Groups, History, Log, Properties, Scan, Sending, Shelf, Shelved, Usage, Visitor},
    tail::{Group, GroupNumber, Opens, Tail},
};
