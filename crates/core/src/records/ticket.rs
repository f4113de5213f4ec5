//! How readers and `stored` writers follow a patch once they have let go of the lock.
//!
//! All who follow one patch share its ticket, so a caller that gives up leaves nothing behind.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
};

use coalescer_model::{Asker, DeadLetter, Error, ErrorKind, FlushId, Name, Patch, Reply, Result};
use event_listener::{Event, listener};
use parking_lot::Mutex;

use super::Slot;
use crate::{division::Tag, journal::GroupNumber, latch::Latch};

#[derive(Default)]
pub struct Ticket {
    /// The id under which the patch was sealed.
    pub sealed_as: OnceLock<FlushId>,
    /// Rises whenever a rejection or a withdrawal changes what carries the patch.
    version: AtomicU32,
    fate: Mutex<Fate>,
    end: Latch,
    withdrawal: Event,
}

#[derive(Default)]
struct Fate {
    ended_at: GroupNumber,
    /// The updates that are dead letters by themselves.
    rejected: BTreeMap<Tag, Error>,
    /// The fields of those that have no tag.
    untagged: BTreeSet<Vec<Name>>,
    /// The fields of each other dead letter, or `None` for one that took everything.
    losses: Vec<(Option<Vec<Name>>, Error)>,
    replies: BTreeMap<Asker, Reply>,
    /// Questions to take back once the store has said that it changed nothing.
    wanted: BTreeSet<Asker>,
    /// Each with the version that it led to, since its update may join the patch again.
    withdrawn: BTreeMap<Asker, (u32, GroupNumber)>,
    /// The record was missing, so no field has changed.
    is_missing: bool,
}

/// Whose changes a dead letter holds.
#[derive(Clone, Copy)]
pub enum Loss {
    Update(Option<Tag>),
    /// All updates' changes to its fields.
    Fields,
    Everything,
}

impl Ticket {
    pub fn version(&self) -> u32 {
        self.version.load(Ordering::SeqCst)
    }

    pub fn revise(&self) {
        self.version.fetch_add(1, Ordering::SeqCst);
    }

    pub fn lose(&self, letter: &DeadLetter, loss: Loss) {
        let (mut fate, error) = (self.fate.lock(), rejected(letter));
        match loss {
            Loss::Update(Some(tag)) => _ = fate.rejected.insert(tag, error),
            Loss::Update(None) => _ = fate.untagged.insert(fields(&letter.patch)),
            // Those who asked learn of it from their replies.
            Loss::Fields if letter.patch.asks() => {}
            Loss::Fields if !letter.patch.delete => {
                fate.losses.push((Some(fields(&letter.patch)), error))
            }
            Loss::Fields | Loss::Everything => fate.losses.push((None, error)),
        }
    }

    /// A reply is given once the patch has ended.
    pub fn reply(&self, replies: BTreeMap<Asker, Reply>) {
        let mut fate = self.fate.lock();
        for (asker, reply) in replies {
            fate.replies.entry(asker).or_default().absorb(reply);
        }
    }

    pub fn want_withdrawn(&self, asker: Asker) {
        self.fate.lock().wanted.insert(asker);
    }

    pub fn take_wanted(&self) -> Vec<Asker> {
        std::mem::take(&mut self.fate.lock().wanted).into_iter().collect()
    }

    pub fn withdraw(&self, askers: &[Asker], position: GroupNumber) {
        self.revise();
        let when = (self.version(), position);
        self.fate.lock().withdrawn.extend(askers.iter().map(|&asker| (asker, when)));
        self.withdrawal.notify(usize::MAX);
    }

    pub fn miss(&self) {
        self.fate.lock().is_missing = true;
    }

    pub fn end(&self, position: GroupNumber) {
        self.fate.lock().ended_at = position;
        self.end.open();
    }

    pub async fn ended(&self) {
        self.end.opened().await;
    }
}

pub fn fields(patch: &Patch) -> Vec<Name> {
    patch.fields.iter().map(|(name, _)| name.clone()).collect()
}

pub fn rejected(letter: &DeadLetter) -> Error {
    let DeadLetter { id, reason, .. } = letter;
    Error::new(ErrorKind::Rejected, format_args!("{reason}; kept as dead letter {id}"))
}

pub fn unsure() -> Error {
    let why = "it was accepted, and an update like it is a dead letter; see the history for which";
    Error::new(ErrorKind::InDoubt, why)
}

fn withdrawn() -> Error {
    Error::unavailable(
        "the store has not answered in time, so the update is withdrawn and changes nothing; retry later",
    )
}

/// One update's interest in a patch.
pub struct Claim {
    /// The update's place in its batch.
    pub index: usize,
    /// Its record's, until the ticket ends.
    pub slot: Slot,
    pub ticket: Arc<Ticket>,
    /// The ticket's, when the claim was made.
    pub version: u32,
    /// The fields that it changes, sorted.
    pub fields: Vec<Name>,
    pub tag: Option<Tag>,
    /// It is a resend, and its original has had no tag unless it waited for the store too.
    pub may_lack_tag: bool,
    pub asker: Option<Asker>,
}

impl Claim {
    /// Where the journal says that its question was taken back, if it was.
    pub fn withdrawn_at(&self) -> Option<GroupNumber> {
        self.withdrawn_in(&self.ticket.fate.lock())
    }

    fn withdrawn_in(&self, fate: &Fate) -> Option<GroupNumber> {
        let &(version, position) = fate.withdrawn.get(&self.asker?)?;
        (version > self.version).then_some(position)
    }

    /// Ends if its question is taken back, with what [`stored`](Self::stored) would give.
    pub async fn withdrawn(&self) -> (Result<Option<Reply>>, GroupNumber) {
        loop {
            listener!(self.ticket.withdrawal => withdrawal);
            match self.withdrawn_at() {
                Some(position) => return (Err(withdrawn()), position),
                None => withdrawal.await,
            }
        }
    }

    /// Waits until the patch is stored, and gives the reply if there is one. A reply or a
    /// rejection holds once the journal reaches the position.
    pub async fn stored(&self) -> (Result<Option<Reply>>, GroupNumber) {
        self.ticket.ended().await;
        let fate = self.ticket.fate.lock();
        if let Some(position) = self.withdrawn_in(&fate) {
            return (Err(withdrawn()), position);
        }
        let concerns = |lost: &Vec<Name>| match &lost[..] {
            [] => self.fields.is_empty(),
            _ => lost.iter().any(|name| self.fields.binary_search(name).is_ok()),
        };
        let loss = fate.losses.iter().find(|(lost, _)| lost.as_ref().is_none_or(concerns));
        let own = self.tag.and_then(|tag| fate.rejected.get(&tag));
        let outcome = match (self.asker, own.or(loss.map(|(_, error)| error))) {
            (Some(asker), _) => Ok(fate.replies.get(&asker).cloned()),
            (None, Some(error)) => Err(error.clone()),
            (None, None) if self.may_lack_tag && fate.untagged.contains(&self.fields) => {
                Err(unsure())
            }
            (None, None) if fate.is_missing && !self.fields.is_empty() => {
                Ok(Some(Reply { is_missing: true, ..Reply::default() }))
            }
            (None, None) => Ok(None),
        };
        let needs_journal = outcome != Ok(None);
        (outcome, if needs_journal { fate.ended_at } else { 0 })
    }
}
