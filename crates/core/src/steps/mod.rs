//! The steps of an update's life. Each is a struct of the parts that it borrows, and can touch no
//! other.
//!
//! | Step | Does |
//! |---|---|
//! | [`admit`], `ease`, [`atomic`] | accepts an update, skips it, refuses it, or has it wait |
//! | [`lend`] | has a large call merge outside the lock, and stages that |
//! | [`caps`], [`resend`], [`local`], [`merge`] | the pieces of that |
//! | [`seal`] | turns the records that are due into a batch of flushes |
//! | [`settle`], [`reject`], [`advance`], [`letter`] | acts on the store's answer to each |
//! | [`withdraw`] | takes back a question that the store has left unanswered |
//! | [`witness`] | finds out that the store has gone back |
//! | [`checkpoint`], [`replay`] | writes all that is pending to the journal, and reads it back |
//! | [`read`], [`view`] | shows a record, and the whole |
//!
//! A step stages its journal entry in the same call as its change, so journal order is merge order.
//! The [partitions](crate::partitions) keep that rule in another way.

pub mod admit;
pub mod advance;
pub mod atomic;
pub mod caps;
pub mod checkpoint;
pub mod common;
mod ease;
pub mod lend;
pub mod letter;
pub mod local;
mod mapping;
pub mod merge;
pub mod pass;
pub mod read;
pub mod reject;
pub mod replay;
pub mod reread;
pub mod resend;
pub mod seal;
pub mod settle;
pub mod view;
pub mod withdraw;
pub mod witness;
