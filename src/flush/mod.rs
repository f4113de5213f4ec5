//! Decides what is sent to the store and when, and runs the threads and tasks that do it.
//!
//! The scheduler and its gates do no I/O and take the time as an argument.

mod driver;
mod gate;
mod meters;
mod rate;
mod scheduler;
mod shared;
mod watch;
mod writer;

pub(crate) use driver::drive;
#[cfg(test)]
pub(crate) use scheduler::Batch;
pub(crate) use scheduler::Scheduler;
pub(crate) use shared::{Clock, Shared};
pub(crate) use watch::watch;
pub(crate) use writer::{run_writer, write_base};
