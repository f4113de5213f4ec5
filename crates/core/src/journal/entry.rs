//! What the journal says. The entries of a group take effect together or not at all.
//!
//! `layout.rs` gives their bytes.

use std::{borrow::Cow, collections::BTreeMap};

use coalescer_model::{
    DeadLetter, FlushId, Millis, Patch, Ranges, RecordId, Rejection, Reply, Text, layouts,
};

/// 128 bits of a hash of a record and an update's id.
pub type IdHash = [u8; 16];

#[derive(Debug)]
pub enum Entry<'a> {
    /// The time of the entries that follow. `seals` counts the flush ids given out so far, so
    /// that salvage can tell whether a gap swallowed one.
    Clock {
        now: Millis,
        seals: u64,
    },
    /// Merges into the record's open patch.
    Update(Cow<'a, RecordId>, Cow<'a, Patch>),
    /// An update's id, and the second in which it was accepted.
    Id(IdHash, u32),
    /// The record's open patch becomes a flush.
    Seal(Cow<'a, RecordId>, FlushId),
    /// The flush is over.
    Settled(Cow<'a, RecordId>, FlushId),
    /// All that is pending for a record. It supersedes every earlier entry about it.
    Carry(Box<Carried<'a>>),
    Letter(Cow<'a, DeadLetter>),
    LetterGone(u64),
    /// Adds to a producer's accepted sequence numbers. Those below `floor` are forgotten.
    Sequences {
        producer: Text,
        floor: u64,
        accepted: Cow<'a, Ranges>,
        seen: Millis,
    },
    CheckpointBegin {
        store: Cow<'a, Store>,
        last_letter: u64,
    },
    /// Nothing before the matching `CheckpointBegin` is needed any more.
    CheckpointEnd,
    /// Adds to what the update with this id is told, should it come again.
    Reply(IdHash, Cow<'a, Reply>),
    /// The latest starts. A fence that is past one of them shows that the journal is an old copy.
    Runs(Vec<Run>),
    /// What a producer's updates were told from a local copy, by sequence number.
    Replies(Text, Vec<(u64, Reply)>),
    /// How far a producer has read its input.
    Position(Text, Text),
}

/// The flush ids that one start has given out.
#[derive(Clone, Debug)]
pub struct Run {
    /// The writer of shard 0. Another's is this, XOR the shard.
    pub writer: u64,
    /// The last of each shard.
    pub sequences: BTreeMap<u16, u64>,
}

#[derive(Debug)]
pub struct Carried<'a> {
    pub record: Cow<'a, RecordId>,
    pub open: Cow<'a, Patch>,
    pub flush: Option<CarriedFlush<'a>>,
}

#[derive(Debug)]
pub struct CarriedFlush<'a> {
    pub id: FlushId,
    pub patch: Cow<'a, Patch>,
    /// The earliest time at which it may have been applied.
    pub doubt_since: Millis,
    /// Why it was rejected, and the id of the flush that cancels it.
    pub rejected: Option<(Rejection, FlushId)>,
    /// The parts of a divided patch that follow it, last first.
    pub parts: Cow<'a, [Patch]>,
}

/// Where pending updates are meant to go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    pub name: String,
    pub mappings: BTreeMap<String, String>,
}

layouts! {
    enum Entry<'_> {
        0 => Clock { now, seals },
        1 => Update(record, patch),
        2 => Id(hash, second),
        3 => Seal(record, id),
        4 => Settled(record, id),
        5 => Carry(carried),
        6 => Letter(letter),
        7 => LetterGone(id),
        8 => Sequences { producer, floor, accepted, seen },
        9 => CheckpointBegin { store, last_letter },
        10 => CheckpointEnd,
        11 => Reply(hash, reply),
        12 => Runs(runs),
        13 => Replies(producer, replies),
        14 => Position(producer, position),
    }
    struct Carried<'_> { record, open, flush }
    struct CarriedFlush<'_> { id, patch, doubt_since, rejected, parts }
    struct Run { writer, sequences }
    struct Store { name, mappings }
}
