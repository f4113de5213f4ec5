//! Takes updates in, keeps them until they are stored, and says how that goes.
//!
//! The core makes every decision. The runtime holds it behind a lock, and runs the thread and the
//! tasks that carry those decisions out. Front ends reach both through the [`Coalescer`] alone.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod connect;
pub mod diagnosis;
mod handle;
pub mod history;
pub mod hotkeys;
pub mod journal;
pub mod layout;
mod periods;
mod runtime;

pub use coalescer_core::account::{Account, Holder, Reserved};
pub use coalescer_core::{CallKey, LetterGroup, Origin, Receipt, Settings, Stats, Terms, micros};

pub use self::{
    connect::{check_tables, connect, register},
    handle::*,
    runtime::{Ended, Host, Lookup, Memory, SharedReads, Twins, fetch::read as fetching},
};
