//! PostgreSQL, as a dialect of the sink for SQL servers.

mod catalogue;
mod cells;
mod connect;
mod failure;
mod lookup;
mod own;
mod pages;
mod pool;
mod read;
mod rows;
mod tls;
mod trust;
mod url;
mod write;

use std::sync::Arc;

use coalescer_model::{
    Config, Fence, Key, Patch, RecordId, Rejection, Result, Value,
    sink::{Finding, Server, Sink, async_trait},
};

use self::pool::{Lease, Pool};
pub use self::url::Address;
pub use self::{connect::Connection, failure::unavailable};
use crate::{
    outbox::{Flavor, Mode, Reply},
    server::{
        Attempt, Cells, Dialect, Failure, Found, ServerSink, Session, Statement, Table, Turn,
    },
    shared::{Definition, Inputs, Mapped},
};

pub fn sink(url: &str, config: &Config) -> Result<Arc<dyn Sink>> {
    let address = Address::parse(url, &config.sink_tls)?;
    if !address.hosts.iter().all(connect::is_unix_socket) {
        address.policy.warn("sslmode=verify-full");
    }
    let pool = Pool::new(address, config)?;
    Ok(Arc::new(ServerSink::new(pool, config)))
}

#[async_trait]
impl Dialect for Pool {
    const NAME: &str = "PostgreSQL";
    type Session = Lease;

    fn address(&self) -> String {
        self.name.clone()
    }

    async fn session(&self, turn: Turn) -> Result<Lease> {
        self.lease(turn).await
    }

    #[inline]
    fn admit(record: &RecordId, patch: &Patch) -> Result<(), Rejection> {
        let has_nul = |part: &Key| matches!(part, Key::Text(text) if text.contains('\0'));
        if record.table.contains('\0') || record.key.parts().iter().any(has_nul) {
            return Err(Rejection::new(format_args!("key: {}", cells::NO_NUL)));
        }
        cells::refuse_nul(&patch.fields)
    }
}

#[async_trait]
impl Session for Lease {
    const FLAVOR: Flavor = Flavor::Postgres;

    fn turn(&self) -> &Turn {
        &self.slot().turn
    }

    fn release(self) {
        self.give_back();
    }

    async fn create_tables(&mut self) -> Result<()> {
        own::create_tables(self).await
    }

    async fn inspect(&mut self, has_mapped_tables: bool) -> Result<Vec<Finding>> {
        own::inspect(self, has_mapped_tables).await
    }

    async fn define(&mut self, mapped: &Mapped) -> Result<Definition> {
        catalogue::learn(self, mapped).await
    }

    async fn read(
        &mut self,
        table: &Table,
        id: &RecordId,
        writers: &[i64],
    ) -> Result<(Option<Cells>, Fence)> {
        read::read(self, table, id, writers).await
    }

    fn server(&self) -> Option<Server> {
        *self.server.lock()
    }

    async fn open(&mut self) -> Result<()> {
        own::open(self).await
    }

    async fn fence(&mut self, writers: &[i64]) -> Result<Fence> {
        own::read_fence(self, own::READ_FENCE, writers).await
    }

    async fn begin(
        &mut self,
        attempt: &Attempt<'_>,
        inputs: &Inputs<'_>,
        keys: &[&[Value]],
    ) -> Result<(Fence, Vec<Found>), Failure> {
        write::begin(self, attempt, inputs, keys).await
    }

    async fn change(
        &mut self,
        attempt: &Attempt<'_>,
        statements: &[Statement<'_>],
    ) -> Result<Fence, Failure> {
        write::change(self, attempt, statements).await
    }

    async fn execute(&mut self, mode: Option<Mode>, statements: Vec<String>) -> Result<Reply> {
        own::execute(self, mode, &statements.join(";\n")).await
    }

    async fn commit(&mut self, fence: &Fence) -> Result<()> {
        own::commit(self, fence).await
    }

    async fn undo(&mut self, failure: &Failure) -> Result<()> {
        write::undo(self, failure).await
    }

    async fn sweep(&mut self, second: i64, rows: i64) -> Result<()> {
        own::sweep(self, second, rows).await
    }
}
