//! The open file, with what is known of its tables.

use std::{path::PathBuf, sync::Arc};

use coalescer_model::{
    RecordId, Result,
    sink::{Finding, Snapshot},
};
use rusqlite::Connection;

use super::{
    catalogue,
    failure::{Failure, unavailable},
    fence,
    file::Link,
    mapped,
    queue::Queue,
    records,
};
use crate::shared::{self, Mapped, Mappings, Schema};

pub struct Database {
    pub(super) path: PathBuf,
    pub(super) name: String,
    pub(super) is_embedded: bool,
    pub(super) mappings: Arc<Mappings>,
    pub(super) queue: Queue,
    pub(super) writer: Link,
    /// Reads have their own, so that they do not wait for a flush.
    pub(super) reader: Link,
}

pub fn learn(db: &Connection, table: &Mapped) -> Result<Arc<Schema>> {
    catalogue::schema(db, table, catalogue::version(db).map_err(unavailable)?)
}

pub fn namesakes(db: &Connection, mappings: &Mappings) -> impl Iterator<Item = Finding> {
    let exists = |table: &&Mapped| db.table_exists(None, &*table.name).unwrap_or(false);
    mappings.keyless.iter().filter(exists).map(shared::namesake)
}

impl Database {
    pub fn read(
        &self,
        db: &mut Connection,
        id: &RecordId,
        writers: &[u64],
    ) -> Result<Snapshot, Failure> {
        let db = db.transaction()?;
        let fence = fence::read(&db, writers)?;
        if let Some(table) = self.mappings.get(&id.table) {
            let schema = learn(&db, table)?;
            return Ok(schema.snapshot(mapped::read(&db, &schema, &id.key)?, fence));
        }
        let record = records::Table::new(&db)?.read(id)?.map(|stored| stored.to_record());
        Ok(Snapshot::new(record.transpose()?.unwrap_or_default(), fence))
    }
}
