//! MySQL and MariaDB, as a dialect of the sink for SQL servers.

mod catalogue;
mod cells;
mod columns;
mod failure;
mod host;
mod own;
mod pages;
mod pool;
mod rows;
mod url;
mod zone;

use std::sync::Arc;

use coalescer_model::{
    Config, Fence, RecordId, Result, Value,
    sink::{Finding, Server, Sink, async_trait},
};

use self::pool::{Lease, Pool};
pub use self::{failure::unavailable, url::Servers};
use crate::{
    outbox::{Flavor, Mode, Reply},
    server::{
        Attempt, Cells, Dialect, Failure, Found, ServerSink, Session, Statement, Table, Turn,
    },
    shared::{Definition, Inputs, Mapped, Rights},
};

pub fn sink(url: &str, config: &Config) -> Result<Arc<dyn Sink>> {
    let servers = url::Servers::parse(url, &config.sink_tls)?;
    servers.policy.warn("ssl-mode=VERIFY_IDENTITY");
    let pool = Pool::new(servers, config);
    Ok(Arc::new(ServerSink::new(pool, config)))
}

#[async_trait]
impl Dialect for Pool {
    const NAME: &str = "MySQL";
    type Session = Lease;

    fn address(&self) -> String {
        self.servers.name.clone()
    }

    async fn session(&self, turn: Turn) -> Result<Lease> {
        self.lease(turn).await
    }
}

#[async_trait]
impl Session for Lease {
    const FLAVOR: Flavor = Flavor::Mysql;

    fn turn(&self) -> &Turn {
        &self.turn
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
        let definition = catalogue::define(self, mapped).await;
        let has_all = |it: &Definition| it.columns.iter().all(|it| it.rights == Rights::default());
        if !definition.as_ref().is_ok_and(has_all) {
            self.note_missing_right();
        }
        definition
    }

    async fn read(
        &mut self,
        table: &Table,
        id: &RecordId,
        writers: &[i64],
    ) -> Result<(Option<Cells>, Fence)> {
        rows::read(self, table, id, writers).await
    }

    fn server(&self) -> Option<Server> {
        Some(self.server.identity)
    }

    async fn open(&mut self) -> Result<()> {
        self.run("BEGIN".into()).await.map(drop).map_err(failure::unavailable)
    }

    async fn fence(&mut self, writers: &[i64]) -> Result<Fence> {
        let replies = self.run(own::read_fence(writers)).await.map_err(failure::unavailable)?;
        replies.last().map_or(Ok(Fence::default()), own::fence)
    }

    async fn begin(
        &mut self,
        attempt: &Attempt<'_>,
        inputs: &Inputs<'_>,
        keys: &[&[Value]],
    ) -> Result<(Fence, Vec<Found>), Failure> {
        rows::begin(self, attempt, inputs, keys).await
    }

    async fn change(
        &mut self,
        attempt: &Attempt<'_>,
        statements: &[Statement<'_>],
    ) -> Result<Fence, Failure> {
        rows::change(self, attempt, statements).await
    }

    async fn execute(&mut self, mode: Option<Mode>, statements: Vec<String>) -> Result<Reply> {
        own::execute(self, mode, &statements.join(";\n")).await
    }

    async fn commit(&mut self, fence: &Fence) -> Result<()> {
        own::commit(self, fence).await
    }

    /// A lock timeout or a constraint has undone one statement alone.
    async fn undo(&mut self, _: &Failure) -> Result<()> {
        self.run(pool::ROLLBACK.into()).await.map(drop).map_err(failure::unavailable)
    }

    async fn sweep(&mut self, second: i64, rows: i64) -> Result<()> {
        own::sweep(self, second, rows).await
    }
}
