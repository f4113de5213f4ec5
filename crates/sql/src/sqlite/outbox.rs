//! Runs the outbox's statements on the file.

use std::sync::Arc;

use coalescer_model::{Error, Result, sink::async_trait};
use coalescer_support::blocking;
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::{
    database::{Database, learn},
    failure::unavailable,
    file,
    statements::run,
};
use crate::{
    outbox::{self, Flavor, Mode, Reply},
    shared::{Mappings, Schema},
};

/// The sink's own connections would create its tables.
async fn look<T: Send + 'static>(
    store: &Arc<Database>,
    work: impl FnOnce(&Database, &Connection) -> Result<T> + Send + 'static,
) -> Result<T> {
    let store = store.clone();
    blocking(move || {
        let db = match store.path.exists() {
            true => file::connect(&store.path, OpenFlags::SQLITE_OPEN_READ_WRITE),
            false => Connection::open_in_memory(),
        };
        work(&store, &db.map_err(unavailable)?)
    })
    .await
}

#[async_trait]
impl outbox::Database for Arc<Database> {
    fn flavor(&self) -> Flavor {
        Flavor::Sqlite
    }

    fn mappings(&self) -> &Mappings {
        &self.mappings
    }

    async fn schema(&self, table: &str) -> Result<Arc<Schema>> {
        let (table, unmapped) = (table.to_owned(), || Error::config("the table is not mapped"));
        look(self, move |store, db| learn(db, store.mappings.get(&table).ok_or_else(unmapped)?))
            .await
    }

    async fn run(&self, mode: Mode, statements: Vec<String>) -> Result<Reply> {
        let (link, behavior) = match mode {
            Mode::Look => {
                return look(self, move |_, db| run(db, &statements).map_err(unavailable)).await;
            }
            Mode::Read | Mode::Peek => (&self.reader, TransactionBehavior::Deferred),
            Mode::Write => (&self.writer, TransactionBehavior::Immediate),
        };
        let transact = move |db: &mut Connection| {
            let db = db.transaction_with_behavior(behavior)?;
            let reply = run(&db, &statements)?;
            db.commit().map(|()| reply)
        };
        link.run(move |db| transact(db).map_err(unavailable)).await
    }
}
