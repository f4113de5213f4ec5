//! What a SQL server's adapter must do: spell the statements, and say whose fault an error is.

use std::time::Duration;

use coalescer_model::{
    Error, Fence, Mark, Outcome, Patch, RecordId, Rejection, Result, Value,
    sink::{Finding, Server, async_trait},
};

use super::{Attempt, Cells, Statement, Table, Turn};
use crate::{
    outbox::{Flavor, Mode, Reply},
    shared::{Definition, Inputs, Mapped},
};

/// How long an abandoned statement may go on before it is cancelled.
pub const GRACE: Duration = Duration::from_millis(100);
/// A server that heeds no cancel for this long is taken for gone.
pub const GIVE_UP: Duration = Duration::from_secs(5);

#[async_trait]
pub trait Dialect: Send + Sync + 'static {
    /// What its errors start with.
    const NAME: &str;
    type Session: Session;

    /// Names the store, without secrets.
    fn address(&self) -> String;

    async fn session(&self, turn: Turn) -> Result<Self::Session>;

    /// Refuses what no table of this server can hold.
    fn admit(_record: &RecordId, _patch: &Patch) -> Result<(), Rejection> {
        Ok(())
    }
}

/// A connection. Unless it is [released](Self::release), it is cleaned before its next use.
#[async_trait]
pub trait Session: Pages + Send {
    const FLAVOR: Flavor;

    fn turn(&self) -> &Turn;

    /// Gives back a connection that has no transaction open.
    fn release(self);

    /// Creates the sink's own tables if they are missing, and checks their format.
    async fn create_tables(&mut self) -> Result<()>;

    /// Looks at the server and the sink's own tables, and changes nothing.
    async fn inspect(&mut self, has_mapped_tables: bool) -> Result<Vec<Finding>>;

    async fn define(&mut self, mapped: &Mapped) -> Result<Definition>;

    /// A row's readable cells and the fence, as of one moment.
    async fn read(
        &mut self,
        table: &Table,
        id: &RecordId,
        writers: &[i64],
    ) -> Result<(Option<Cells>, Fence)>;

    /// The one that the last `read`, `begin` or `open` has reached, unless that is a replica.
    fn server(&self) -> Option<Server>;

    /// Starts a transaction that a proxy would take to the primary.
    async fn open(&mut self) -> Result<()>;

    async fn fence(&mut self, writers: &[i64]) -> Result<Fence>;

    /// Starts a transaction, reads the fence, and locks the row of each key without waiting.
    async fn begin(
        &mut self,
        attempt: &Attempt<'_>,
        inputs: &Inputs<'_>,
        keys: &[&[Value]],
    ) -> Result<(Fence, Vec<Found>), Failure>;

    /// Runs the statements, each of which must meet all its rows. Then locks and reads the fence.
    async fn change(
        &mut self,
        attempt: &Attempt<'_>,
        statements: &[Statement<'_>],
    ) -> Result<Fence, Failure>;

    /// Runs statements in one round trip: with a mode as a transaction, and else in the open one.
    async fn execute(&mut self, mode: Option<Mode>, statements: Vec<String>) -> Result<Reply>;

    /// Writes the fence and commits.
    async fn commit(&mut self, fence: &Fence) -> Result<()>;

    async fn undo(&mut self, failure: &Failure) -> Result<()>;

    /// Removes silent writers, and up to so many documents that had expired by this second.
    async fn sweep(&mut self, second: i64, rows: i64) -> Result<()>;
}

#[derive(Clone, Default)]
pub enum Found {
    #[default]
    Nothing,
    /// A row that could not be locked.
    Withheld,
    /// The name tells it from other rows where two keys can lead to one, and is otherwise empty.
    Row { name: String, cells: Cells },
}

/// Why a transaction was undone.
pub enum Failure {
    /// Someone else got in between, and another try will see what they did.
    Raced,
    /// A statement changed too few rows: someone else inserted one, or a trigger passed it by.
    Short,
    /// One of its rows is at fault, and gets this answer once it stands alone.
    Row(Outcome),
    /// Nothing of the table can be written.
    Store(Error),
}

/// From the rows of `coalescer_fences`.
pub fn parse_fence(marks: impl IntoIterator<Item = (i64, String)>) -> Result<Fence> {
    let mark = |(writer, text): (i64, String)| Some((writer as u64, Mark::parse(&text)?));
    let writers = marks.into_iter().map(mark).collect::<Option<_>>();
    let damaged = || Error::unavailable("a row of coalescer_fences is damaged");
    Ok(Fence { writers: writers.ok_or_else(damaged)? })
}

/// A row's `key`, `tbl` and `key_type`.
pub type RowKey = [String; 3];

#[async_trait]
pub trait Pages {
    /// Up to a page of those that follow this one, in the order of the primary key.
    async fn page(&mut self, after: &RowKey) -> Result<Vec<RowKey>>;
}
