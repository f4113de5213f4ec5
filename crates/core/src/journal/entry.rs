//! What the journal says. The entries of a group take effect together or not at all.
//!
//! The `layouts!` block gives their bytes.

use std::{borrow::Cow, collections::BTreeMap};

use coalescer_model::{
    Asker, DeadLetter, Ending, Fingerprint, FlushId, Millis, Name, Patch, Ranges, RecordId,
    Rejection, Reply, Text, Timing,
    bytes::{Input, Stored},
    layouts,
};

use crate::{
    division::{Division, Makeup, Progress, Stretch, Tag},
    pauses::Pauses,
};

/// A place between two groups of a log. A later place is a larger number.
pub type Offset = u64;

/// 128 bits of a hash of a record and an update's id.
pub type IdHash = [u8; 16];

/// A flush up to version 2, and the parts that follow it, last first.
pub type OldFlush<'a> = (CarriedFlush<'a>, Vec<Patch>);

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
    /// An update's id, the second in which it was accepted, and the update's fingerprint.
    Id(IdHash, u32, Fingerprint),
    /// The same up to version 2.
    OldId(IdHash, u32),
    /// The record's open patch becomes a flush.
    Seal(Cow<'a, RecordId>, FlushId),
    /// The flush is over.
    Settled(Cow<'a, RecordId>, FlushId),
    /// All that is pending for a record. It supersedes every earlier entry about it. The timings are
    /// those of its open patch and its flush.
    Carry(Box<(Carried<'a>, (Timing, Option<Timing>))>),
    /// The same up to version 2: the record, its open patch, and its flush.
    OldCarry(RecordId, Box<(Patch, Option<OldFlush<'a>>)>),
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
    /// Like `Update`, where the history needs more than the patch.
    Updates(Cow<'a, RecordId>, Updates<'a>),
    /// Who has sent the updates that follow in this group.
    Caller(Text),
    /// The record's flush is now this one, and its division has come this far.
    Step(Cow<'a, RecordId>, Box<(CarriedFlush<'a>, Timing)>, Option<Progress>),
    /// These updates of the record's flush are not known to be stored.
    Unstored(Cow<'a, RecordId>, Stretch, Fate),
    /// These questions of the record's flush were told no.
    Denied(Cow<'a, RecordId>, Vec<Asker>),
    /// The dead letter is one update.
    Sender(u64, Option<Tag>),
    /// The history before the checkpoint that ends in this group.
    Spans(Vec<Span>),
    /// The store has confirmed these flushes.
    Fenced(Vec<Confirmed>),
    /// All that the store is known to have, in place of what earlier entries say, and the servers
    /// that had it.
    Expected(Vec<Confirmed>, Vec<u64>),
    /// These flushes are lost for good, so the fence is to lack them.
    Unfenced(BTreeMap<u64, Ranges>),
    /// This server had all that was expected.
    Vetted(u64),
    /// The record's open patch has this ending from here on.
    Ending(Cow<'a, RecordId>, Option<Box<Ending>>),
    /// The question is taken out of what the record has pending.
    Withdrawn(Cow<'a, RecordId>, Asker),
    /// Like `Id`, for one that is made of a producer's number so that an answer can be kept.
    NumberedId(IdHash, u32),
    /// In place of what was noted with this id.
    Note(IdHash, Cow<'a, Note>),
    /// Dead letters, as a checkpoint carries the older ones.
    Letters(Cow<'a, Pack>),
    /// All that only earlier parts of the log hold, in place of what earlier entries say.
    Unread(Vec<Part>),
    /// Where the updates go from here on.
    Store(Cow<'a, Store>),
    /// All that are paused, in place of what earlier entries say.
    Paused(Pauses),
}

#[derive(Clone, Debug)]
pub struct Pack {
    /// Deflated, each letter and then what `Sender` would say of it.
    pub bytes: Box<[u8]>,
    /// A bit for each that is not gone.
    pub present: u128,
}

/// Something that a replay had no room for.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// What that replay read.
    pub log: (Offset, Offset),
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Records(Slice),
    /// All ids. None is younger than this time, and they take about so many bytes.
    Ids(Millis, u64),
}

/// The records of one table or of all, from one hash of their keys up to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub table: Option<Text>,
    pub from: u64,
    pub to: u64,
}

/// What is remembered with an id.
#[derive(Clone, Debug)]
pub enum Note {
    Reply(Reply),
    /// Its update was taken back, so a resend is new.
    Withdrawn,
    /// It names a call, of which the updates in these places are not accepted.
    Lacks(Ranges),
}

#[derive(Debug)]
pub enum Updates<'a> {
    One(Cow<'a, Patch>, Option<Tag>),
    /// Increments of one counter, whose sum was merged.
    Counts(Cow<'a, Name>, Cow<'a, [i64]>),
    /// Those of an atomic batch, which merged with each other first.
    Atomic(Vec<(Cow<'a, Patch>, Option<Tag>)>),
}

impl Updates<'_> {
    pub fn count(&self) -> u32 {
        match self {
            Self::One(..) => 1,
            Self::Counts(_, amounts) => amounts.len() as u32,
            Self::Atomic(all) => all.len() as u32,
        }
    }

    /// Each by itself, in order.
    pub fn each(&self, mut visit: impl FnMut(&Patch, Option<Tag>)) {
        match self {
            Self::One(patch, tag) => visit(patch, tag.or(patch.askers().next())),
            Self::Counts(field, amounts) => {
                amounts.iter().for_each(|&by| visit(&Patch::counting(Name::clone(field), by), None))
            }
            Self::Atomic(all) => all.iter().for_each(|(patch, tag)| visit(patch, *tag)),
        }
    }

    /// What went into the record's open patch at this time.
    #[inline(always)]
    pub fn merged(self, now: Millis) -> (Patch, Makeup) {
        let count = self.count();
        let patch = match self {
            Self::One(patch, _) => patch.into_owned(),
            Self::Counts(field, amounts) => {
                let sum = amounts.iter().copied().fold(0, i64::wrapping_add);
                Patch::counting(field.into_owned(), sum)
            }
            Self::Atomic(all) => {
                let (mut merged, mut makeup) = (Patch::default(), Makeup::default());
                for (patch, _) in all {
                    makeup = makeup.and(Makeup::of(&patch, 1));
                    merged.merge(patch.into_owned(), now);
                }
                return (merged, makeup);
            }
        };
        let makeup = Makeup::of(&patch, count);
        (patch, makeup)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Rejected,
    /// Their row does not exist.
    Missing,
    /// A dead letter holds some of them, or they were in doubt for too long.
    Unknown,
}

/// Flushes of one writer that are in the store.
#[derive(Clone, Debug)]
pub struct Confirmed {
    pub writer: u64,
    pub shard: u16,
    pub sequences: Ranges,
    /// When the last of them was.
    pub last: Millis,
}

/// What the log holds between two checkpoints.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub end: Offset,
    pub until: Millis,
    pub bytes: u64,
}

impl Entry<'_> {
    /// Those of a group, up to the first that cannot be read.
    #[inline]
    pub fn all_in(group: &[u8]) -> impl Iterator<Item = Entry<'static>> {
        let mut input = Input::new(group);
        std::iter::from_fn(move || Entry::take(&mut input).ok())
    }

    /// The record whose pending updates it changes.
    #[inline]
    pub fn record(&self) -> Option<&RecordId> {
        match self {
            Self::Update(record, _) | Self::Updates(record, _) | Self::Ending(record, _) => {
                Some(record)
            }
            Self::Seal(record, _) | Self::Settled(record, _) | Self::Step(record, ..) => {
                Some(record)
            }
            Self::Withdrawn(record, _) => Some(record),
            Self::Carry(carried) => Some(&carried.0.record),
            Self::OldCarry(record, _) => Some(record),
            _ => None,
        }
    }

    /// The id under which the record's flush is to be sent from here on, if it says.
    #[inline]
    pub fn flush_id(&self) -> Option<FlushId> {
        let flush = match self {
            Self::Seal(_, id) => return Some(*id),
            Self::Step(_, flush, _) => &flush.0,
            Self::Carry(carried) => &carried.0.flush.as_ref()?.0,
            Self::OldCarry(_, rest) => &rest.1.as_ref()?.0,
            _ => return None,
        };
        Some(flush.rejected.as_ref().map_or(flush.id, |(_, id)| *id))
    }

    /// Whether it tells of an update, so that the history needs it.
    #[inline]
    pub fn is_event(&self) -> bool {
        matches!(self, Self::Update(..) | Self::Updates(..) | Self::Seal(..) | Self::Settled(..))
            || matches!(self, Self::Unstored(..) | Self::Denied(..) | Self::Fenced(_))
            || matches!(self, Self::Withdrawn(..))
    }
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
    pub open_makeup: Makeup,
    pub flush: Option<(CarriedFlush<'a>, Makeup)>,
    pub division: Option<Division>,
}

#[derive(Debug)]
pub struct CarriedFlush<'a> {
    pub id: FlushId,
    pub patch: Cow<'a, Patch>,
    /// The earliest time at which it may have been applied.
    pub doubt_since: Millis,
    /// Why it was rejected, and the id of the flush that cancels it.
    pub rejected: Option<(Rejection, FlushId)>,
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
        2 => OldId(hash, second),
        3 => Seal(record, id),
        4 => Settled(record, id),
        5 => OldCarry(record, rest),
        6 => Letter(letter),
        7 => LetterGone(id),
        8 => Sequences { producer, floor, accepted, seen },
        9 => CheckpointBegin { store, last_letter },
        10 => CheckpointEnd,
        11 => Reply(hash, reply),
        12 => Runs(runs),
        13 => Replies(producer, replies),
        14 => Position(producer, position),
        15 => Carry(carried),
        16 => Updates(record, updates),
        17 => Caller(caller),
        18 => Step(record, flush, progress),
        19 => Unstored(record, stretch, fate),
        20 => Denied(record, askers),
        21 => Sender(letter, tag),
        22 => Spans(spans),
        23 => Fenced(confirmed),
        24 => Expected(confirmed, servers),
        25 => Unfenced(lost),
        26 => Vetted(server),
        27 => Id(hash, second, fingerprint),
        28 => Ending(record, ending),
        29 => Withdrawn(record, asker),
        30 => NumberedId(hash, second),
        31 => Note(hash, note),
        32 => Letters(pack),
        33 => Unread(parts),
        34 => Store(store),
        35 => Paused(pauses),
    }
    struct Pack { bytes, present }
    struct Part { log, content }
    enum Content { 0 => Records(slice), 1 => Ids(until, bytes), }
    struct Slice { table, from, to }
    enum Note { 0 => Reply(reply), 1 => Withdrawn, 2 => Lacks(places), }
    enum Updates<'_> { 0 => One(patch, tag), 1 => Counts(field, amounts), 2 => Atomic(all), }
    enum Fate { 0 => Rejected, 1 => Missing, 2 => Unknown, }
    struct Confirmed { writer, shard, sequences, last }
    struct Span { end, until, bytes }
    struct Carried<'_> { record, open, open_makeup, flush, division }
    struct CarriedFlush<'_> { id, patch, doubt_since, rejected }
    struct Run { writer, sequences }
    struct Store { name, mappings }
}
