//! What was accepted before: updates by their id, and by their producer's sequence number.

mod bundle;
mod ids;
mod producers;
mod queue;
mod racks;

use std::time::Duration;

use coalescer_model::Text;

use crate::{
    Now, Settings,
    account::{Holder, Reserved},
    journal::IdHash,
};
pub use bundle::{Bundle, Draft};
pub use ids::{Ids, Places, hash_id};
pub use producers::{MAX_RANGES, Producers};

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
    held: Reserved,
    /// The room that the account has given. It is kept while the ids come and go, or a stuck
    /// table would take it.
    granted: u64,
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
            held: settings.account.open(Holder::Ids),
            granted: 0,
        }
    }

    #[inline]
    fn weight(&self) -> u64 {
        self.ids.weight() + self.producers.weight()
    }

    /// `besides` is what else is known of records without being pending.
    #[inline]
    pub fn publish(&mut self, besides: u64) {
        self.held.resize(self.weight().max(self.granted) + besides);
    }

    /// Whether the account has room for so many more ids.
    #[inline]
    pub fn find_memory(&mut self, count: usize) -> bool {
        while let Some(lack @ 1..) = (self.weight() + Ids::growth(count)).checked_sub(self.granted)
        {
            let unpublished = (self.granted + lack).saturating_sub(self.held.bytes());
            if self.held.account().has_room(Holder::Ids, unpublished) {
                self.granted += lack;
                self.held.resize(self.held.bytes() + unpublished);
            } else if !self.ids.forget_spare() {
                self.ids.is_pressed = true;
                return false;
            }
        }
        true
    }

    /// Gives back the room of a burst that is over.
    pub fn shrink(&mut self) {
        if self.weight() < self.granted / 4 {
            self.ids.shrink();
            self.granted = 2 * self.weight();
        }
    }

    pub fn forget_ids(&mut self, settings: &Settings) {
        self.ids = Ids::new(settings);
        self.publish(0);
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
