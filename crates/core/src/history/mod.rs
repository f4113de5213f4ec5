//! The updates that the journal still holds: how long they stay, and the ways to read them.

mod kept;
mod listing;
mod lost;
mod recall;

pub(crate) use self::kept::Kept;
pub(crate) use self::recall::Wanted;
pub use self::{
    listing::{Event, Filter, Listing, Position, State},
    lost::{Remedy, Trace},
    recall::{Recall, Recalled},
};
