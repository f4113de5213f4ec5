//! What a SQL store offers for updates that applications insert in their own transactions.
//!
//! A row's update is written by a flush that [claims](crate::Flush::claiming) the row.

use std::time::Duration;

use async_trait::async_trait;

use crate::{Decimal, Millis, Ranges, Rejection, Result, Text};

/// How long an instance that has gone silent keeps the others from draining.
pub const LEASE: Duration = Duration::from_secs(3);
/// No row has a higher id.
pub const LAST_ID: u64 = i64::MAX as u64;

pub struct Row {
    pub id: u64,
    pub time: Millis,
    /// `None` if it is over the limit of an update, or not text.
    pub body: Option<String>,
}

pub struct Page {
    /// In the order of their ids.
    pub rows: Vec<Row>,
    /// No further row was there.
    pub is_whole: bool,
    /// Changes with a restart or a failover, after which ids may be given out again.
    pub server: u64,
}

#[derive(Default)]
pub struct Survey {
    pub rows: u64,
    pub first: u64,
    pub last: u64,
    pub age: Duration,
    pub letters: u64,
}

pub struct Letter {
    pub row: Row,
    pub field: Option<Text>,
    pub reason: String,
}

pub enum Fate<'a> {
    Drop,
    Retry,
    /// It goes back with this body.
    Mend(&'a str),
}

/// A range of one counter's keys, as of one moment.
pub struct Piece {
    pub tallies: Vec<Tally>,
    /// The bodies that the outbox holds for the counter's table, in their order.
    pub pending: Vec<String>,
    /// For [`Outbox::correct`].
    pub version: i64,
    /// Where the next piece begins, if there is one.
    pub next: Option<String>,
}

pub struct Tally {
    /// As JSON.
    pub key: String,
    /// One for each of the counter's fields.
    pub stored: Vec<Decimal>,
    pub counted: Vec<Decimal>,
}

pub struct Script {
    pub statements: Vec<String>,
    /// All of them, as the store's own command-line client takes them.
    pub text: String,
}

#[async_trait]
pub trait Outbox: Send + Sync {
    /// The first rows with these ids: at most so many, and about so many bytes.
    async fn read(&self, ids: &Ranges, rows: usize, bytes: usize) -> Result<Page>;

    /// Names the open transactions that may still commit a row into these gaps between ids. `None`
    /// if some cannot be named.
    async fn writers(&self, gaps: &Ranges) -> Result<Option<Vec<String>>>;

    /// How long after an id is given out [`writers`](Self::writers) may miss its transaction.
    fn blind_time(&self) -> Duration;

    /// Takes or renews the [lease](LEASE), unless another has it.
    async fn lead(&self, own: i64) -> Result<bool>;

    async fn survey(&self) -> Result<Survey>;

    /// Makes dead letters of these rows.
    async fn set_aside(&self, rows: &[(u64, Rejection)]) -> Result<()>;

    /// A page, which may end early.
    async fn letters(&self, after: u64, limit: usize) -> Result<Vec<Letter>>;

    /// Does nothing if the letter is gone.
    async fn end_letter(&self, id: u64, fate: Fate<'_>) -> Result<()>;

    /// Fails if a table or a trigger is not as the settings need it.
    async fn check(&self) -> Result<()>;

    /// With `is_direct`, the triggers change the counts themselves.
    async fn script(&self, is_direct: bool) -> Result<Script>;

    /// `counter` is its place in the settings.
    async fn piece(&self, counter: usize, after: Option<&str>) -> Result<Piece>;

    /// Inserts these bodies and gives a new version, unless another recount has done so since.
    async fn correct(&self, version: i64, bodies: &[String]) -> Result<Option<i64>>;
}
