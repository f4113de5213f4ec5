//! The SQL stores. Their own folders spell statements and judge errors, and the rest is shared.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

#[cfg(any(feature = "server", feature = "sqlite"))]
mod holds;
#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(any(feature = "server", feature = "sqlite"))]
mod outbox;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "server")]
pub mod server;
pub mod shared;
#[cfg(feature = "sqlite")]
pub mod sqlite;
