//! What the core judges at a time.

use std::ops::Range;

use coalescer_model::{Asker, Millis, Question, Update};

use crate::{
    division::Tag,
    journal::IdHash,
    records::{Pending, RecordHash},
};

/// An update that waits to be judged, or several increments of one counter folded into one.
#[derive(Clone)]
pub struct Item {
    /// The place of its first update in the call.
    pub index: usize,
    pub updates: u32,
    pub update: Update,
    pub hash: RecordHash,
    pub weight: u64,
    pub identity: Option<Box<Identity>>,
    /// Its journal entries, in the submission's bytes.
    pub(super) entries: Range<usize>,
    /// The last increment that was folded into it.
    pub(super) last_folded: u32,
}

/// What an update is remembered and answered by.
#[derive(Clone)]
pub struct Identity {
    /// Its id's hash, under each spelling of its key.
    pub ids: [Option<IdHash>; 2],
    /// They stand for its producer's number, and only its answer needs them.
    pub is_numbered: bool,
    /// By which its sender learns that it is a dead letter.
    pub tag: Tag,
    /// For a question that the store is to answer.
    pub asker: Option<Asker>,
    /// One that is answered from a local copy, whereupon the update is a plain one.
    pub question: Option<Question>,
    /// For a hold that is answered locally, the id that its settle has.
    pub settle: Option<IdHash>,
}

impl Item {
    #[inline]
    pub fn local_question(&self) -> Option<&Question> {
        self.identity.as_ref()?.question.as_ref()
    }

    #[inline]
    pub fn tag(&self) -> Option<Tag> {
        Some(self.identity.as_ref()?.tag)
    }

    /// Whether it changes some field, and leaves a patch of this weight lighter than `large`.
    #[inline]
    pub fn is_slight(&self, weight: u32, large: u64) -> bool {
        u64::from(weight) + self.weight < large && !self.update.patch.fields.is_empty()
    }

    /// Moves the fields of a slight item into an open patch that they fit, and gives its growth.
    #[inline]
    pub fn merge_into(&mut self, pending: &mut Pending, large: u64, now: Millis) -> Option<i64> {
        self.is_slight(pending.open_weight, large).then_some(())?;
        pending.take_fields(&mut self.update.patch, self.updates, now)
    }

    #[inline]
    pub fn ids(&self) -> impl Iterator<Item = IdHash> {
        self.identity.iter().flat_map(|identity| identity.ids).flatten()
    }
}
