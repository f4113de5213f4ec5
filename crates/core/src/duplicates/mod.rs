//! What was accepted before: updates by their id, and by their producer's sequence number.

mod bundle;
mod ids;
mod producers;
mod queue;
mod racks;

use std::time::Duration;

use coalescer_model::Text;

use crate::{Now, Settings, journal::IdHash};
pub use bundle::{Bundle, Draft};
pub use ids::{Ids, Places, hash_id};
pub use producers::Producers;

/// Numbers a submission's updates, so that resending it is safe without ids.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub producer: Text,
    /// One for each update, rising.
    pub sequences: Vec<u64>,
    /// How long ago the updates were first sent, if this is a resend.
    pub age: Duration,
    /// The producer will never resend a number below this.
    pub floor: u64,
    /// How far it has read its input, in its own words. A producer with one is never forgotten.
    pub position: Option<Text>,
}

/// A caller's name for a whole call. It is remembered as two ids, alone and with the content, however
/// many updates the call has.
#[derive(Clone, Copy, Debug)]
pub struct CallKey {
    pub name: IdHash,
    pub content: IdHash,
}

impl CallKey {
    /// An id for the update in this place of the call.
    pub fn name_of(&self, place: usize) -> Text {
        format!("\0{:x}.{place}", u128::from_le_bytes(self.content)).into()
    }
}

pub struct Duplicates {
    pub ids: Ids,
    pub producers: Producers,
}

impl Duplicates {
    pub fn new(settings: &Settings) -> Self {
        Self {
            ids: Ids::new(settings),
            producers: Producers::new(
                settings.max_producer_bytes,
                settings.id_horizon_seconds,
                settings.log.shard.is_some(),
            ),
        }
    }

    /// No less than a checkpoint would take for them.
    #[inline]
    pub fn journal_bytes(&self) -> u64 {
        self.ids.journal_bytes() + self.producers.weight()
    }

    /// Forgets what is past the horizon, in about this many steps. Says whether more may be due.
    #[inline]
    pub fn expire(&mut self, steps: usize, now: Now) -> bool {
        self.ids.expire(steps, now) | self.producers.expire(steps, now)
    }
}
