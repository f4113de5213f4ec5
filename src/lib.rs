//! Write-buffering middleware for hot records.
//!
//! When many writers hit one record, a database queues them or turns them away. A [`Coalescer`]
//! journals their updates on local disk, merges them per record over a window, and writes each
//! record once, exactly once.
//!
//! ```
//! use std::time::Duration;
//!
//! use coalescer::{Coalescer, Update};
//!
//! # #[tokio::main]
//! # async fn main() -> coalescer::Result<()> {
//! # let directory = tempfile::tempdir().unwrap();
//! # let data = directory.path();
//! let coalescer = Coalescer::open(data).await?;
//! coalescer.write(Update::new("post:42").incr("likes", 1)).await?;
//!
//! let post = coalescer.get("post:42").await?;
//! assert_eq!(post.and_then(|post| post.int("likes")), Some(1));
//! coalescer.shutdown(Duration::from_secs(5)).await
//! # }
//! ```
//!
//! # What is consistent when
//!
//! | After | The update |
//! |---|---|
//! | [`Ack::Buffered`] | shows in this instance's [`get`](Coalescer::get) |
//! | [`Ack::Durable`], the default | also survives `kill -9` and power loss |
//! | [`Ack::Stored`], or [`flush`](Coalescer::flush) | is in the store, for every reader |
//!
//! One record's updates take effect in the order accepted. Different records have no order.
//!
//! # When something fills
//!
//! | Full | [`write`](Coalescer::write) waits; [`try_write`](Coalescer::try_write) gives | Who is held back |
//! |---|---|---|
//! | one record's patch | [`ErrorKind::RecordFull`] | that record's writers |
//! | memory | [`ErrorKind::BufferFull`] | the writers of the tables that hold it |
//! | the journal or the ids | [`ErrorKind::BufferFull`] | everyone |
//!
//! What the store refuses for good becomes a [`DeadLetter`]. Everything else is sent again until
//! it is stored. Every future here is safe to cancel.

/// Implements `From` for each of several source types with one body.
macro_rules! conversions {
    ($target:ty: $($source:ty),+ => |$name:ident| $body:expr) => {$(
        impl From<$source> for $target {
            #[inline]
            #[allow(clippy::useless_conversion)]
            fn from($name: $source) -> Self {
                $body
            }
        }
    )+};
}

#[cfg(feature = "server")]
mod backend;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod check;
#[cfg(feature = "client")]
mod client;
mod clock;
#[cfg(feature = "kafka")]
mod cluster;
pub mod config;
mod engine;
mod error;
#[cfg(any(feature = "client", feature = "server"))]
mod grpc;
mod handle;
pub mod hotkeys;
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod ingest;
mod journal;
#[cfg(feature = "kafka")]
mod kafka;
mod lab;
mod layout;
mod model;
mod private;
#[cfg(any(feature = "sled", feature = "sqlite"))]
mod scratch;
#[cfg(feature = "server")]
mod service;
pub mod sink;
#[cfg(feature = "kafka")]
mod source;
#[cfg(feature = "client")]
#[doc(hidden)]
pub mod target;
#[cfg(feature = "_tls")]
mod tls;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/limits.md")]
struct Limits;

#[cfg(feature = "client")]
pub use client::Client;
pub use config::Config;
pub use engine::{Receipt, Stats};
pub use error::{Error, ErrorKind, Result};
pub use handle::{Accepted, Ack, Api, Builder, Coalescer, Read, repair};
pub use jiff::Timestamp;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use lab::bench;
#[cfg(feature = "conformance")]
pub use lab::conformance;
pub use model::{Bound, DeadLetter, Key, Name, Path, Record, RecordId, Side, Text, Update, Value};
pub use rust_decimal::Decimal;
#[cfg(feature = "server")]
pub use service::Server;
#[cfg(feature = "server")]
#[doc(hidden)]
pub use service::Serving;
#[cfg(feature = "resp")]
#[doc(hidden)]
pub use service::resp::fuzz_resp;
