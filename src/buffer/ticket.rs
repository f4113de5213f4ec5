//! How readers and `stored` writers follow a patch once they have let go of the buffer.
//!
//! All who follow one patch share its ticket, so a caller that gives up leaves nothing behind.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, Ordering},
};

use tokio::sync::watch;

use crate::{
    Error, ErrorKind, Result,
    journal::Position,
    model::{DeadLetter, FlushId, Name, Patch},
};

#[derive(Default)]
pub struct Ticket {
    /// The id under which the patch was sealed.
    pub sealed_as: OnceLock<FlushId>,
    /// Rises whenever a rejection changes which ids carry the patch.
    version: AtomicU32,
    fate: watch::Sender<Fate>,
}

#[derive(Default)]
struct Fate {
    ended_at: Option<Position>,
    /// The fields of each dead letter, or `None` for one that took everything.
    losses: Vec<(Option<Vec<Name>>, Error)>,
}

impl Ticket {
    pub fn version(&self) -> u32 {
        self.version.load(Ordering::SeqCst)
    }

    pub fn revise(&self) {
        self.version.fetch_add(1, Ordering::SeqCst);
    }

    pub fn lose(&self, letter: &DeadLetter, everything: bool) {
        let lost = (!everything).then(|| fields(&letter.patch));
        self.fate.send_modify(|fate| fate.losses.push((lost, rejected(letter))));
    }

    pub fn end(&self, position: Position) {
        self.fate.send_modify(|fate| fate.ended_at = Some(position));
    }
}

pub fn fields(patch: &Patch) -> Vec<Name> {
    patch.fields.iter().map(|(name, _)| name.clone()).collect()
}

pub fn rejected(letter: &DeadLetter) -> Error {
    let DeadLetter { id, reason, .. } = letter;
    Error::new(ErrorKind::Rejected, format_args!("{reason}; kept as dead letter {id}"))
}

/// One update's interest in a patch.
pub struct Claim {
    /// The update's place in its batch.
    pub index: usize,
    pub(super) ticket: Arc<Ticket>,
    pub(super) fields: Vec<Name>,
}

impl Claim {
    /// Waits until the patch is stored. A rejection holds once the journal reaches its position.
    pub async fn stored(&self) -> Result<(), (Error, Position)> {
        let mut fate = self.ticket.fate.subscribe();
        let fate = fate
            .wait_for(|fate| fate.ended_at.is_some())
            .await
            .map_err(|_| (Error::closed(), 0))?;
        let concerns = |lost: &Vec<Name>| match &lost[..] {
            [] => self.fields.is_empty(),
            _ => lost.iter().any(|name| self.fields.contains(name)),
        };
        match fate.losses.iter().find(|(lost, _)| lost.as_ref().is_none_or(concerns)) {
            Some((_, error)) => Err((error.clone(), fate.ended_at.unwrap_or(0))),
            None => Ok(()),
        }
    }
}
