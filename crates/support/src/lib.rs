//! What the stores and the engine need of the machine: its clock, files, threads and TLS.

#[cfg(feature = "net")]
pub mod address;
pub mod agenda;
pub mod clock;
pub mod compress;
pub mod expiry;
pub mod fetch;
mod live;
pub mod notes;
pub mod private;
pub mod scratch;
mod tasks;
#[cfg(feature = "net")]
pub mod tls;
pub mod witness;

pub use self::{
    live::Live,
    tasks::{Relearning, blocking, blocking_apart, in_task},
};
