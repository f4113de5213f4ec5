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

#[cfg(feature = "client")]
pub use coalescer_client::Client;
pub use coalescer_engine::{Accepted, Ack, Api, Builder, Coalescer, Hold, Read, Receipt, Stats};
pub use coalescer_model::{
    Bound, DeadLetter, Decimal, Error, ErrorKind, Key, Name, Path, Record, RecordId, Result, Side,
    Sketch, Text, Timestamp, Update, Value, config,
};
#[cfg(feature = "server")]
pub use coalescer_server::Server;

#[doc(no_inline)]
pub use self::config::Config;

/// Checks that a sink keeps its side of the promises. Run it against the real store:
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> coalescer::Result<()> {
/// # let directory = tempfile::tempdir().unwrap();
/// # let path = directory.path().join("store.db");
/// let sink = coalescer::sink::SqliteSink::new(path, &Default::default())?;
/// coalescer::conformance::check(&sink).await;
/// # Ok(())
/// # }
/// ```
#[cfg(feature = "conformance")]
pub mod conformance {
    pub use coalescer_conformance::check;
}

/// Finds hot and large records.
pub mod hotkeys {
    pub use coalescer_engine::hotkeys::{Analysis, Findings, HotRecord, LargeRecord, Top};
}

/// Checks and salvages the journal of a coalescer that is not running. Neither needs the store.
pub mod repair {
    pub use coalescer_engine::repair::{Gap, Report, salvage, verify};
}

/// Adapters that write flushes to one kind of store.
///
/// To write your own, implement [`Sink`](sink::Sink). `examples/own_sink.rs` is a whole one.
pub mod sink {
    pub use coalescer_engine::{connect, register};
    pub use coalescer_model::{
        Amount, Answer, Conflict, ExpiryChange, Fence, Flush, FlushId, Operation, Outcome, Patch,
        Rejection,
        sink::{FENCE_HORIZON, Finding, Severity, Sink, Snapshot, async_trait},
    };
    #[cfg(feature = "sled")]
    pub use coalescer_sled::SledSink;
    #[cfg(feature = "sqlite")]
    pub use coalescer_sql::sqlite::SqliteSink;
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/limits.md")]
struct Limits;

#[cfg(doctest)]
#[doc = include_str!("../docs/holds.md")]
struct Holds;
