//! SQLite: the store that needs no set-up. A batch and its fence are one transaction.

#[cfg(feature = "cli")]
pub(super) mod direct;
mod fence;
mod mapped;
mod records;

use std::{
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use super::{
    Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait, sql,
    support::{blocking, failed, writers},
};
use crate::{Config, Error, Record, RecordId, Result, clock::wall_clock, model::Millis};

/// Writes to a SQLite file, which it creates if need be.
#[derive(Clone)]
pub struct SqliteSink(Arc<Database>);

struct Database {
    path: PathBuf,
    name: String,
    mappings: sql::Mappings,
    /// Opened on first use, and again after an error. Reads have their own, so they do not wait.
    writer: Mutex<Option<Connection>>,
    reader: Mutex<Option<Connection>>,
}

/// Why one record's write failed.
enum Failure {
    Rejected(Rejection),
    /// Its statements may have left something behind, so the batch must start over with more care.
    NeedsSavepoints,
    Store(Error),
}

conversions!(Failure: Rejection => |why| Failure::Rejected(why));
conversions!(Failure: Error => |error| Failure::Store(error));
conversions!(Failure: rusqlite::Error => |error| match error.sqlite_error_code() {
    Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::TypeMismatch) => {
        Failure::Rejected(Rejection::new(error))
    }
    _ => Failure::Store(unavailable(error)),
});

fn unavailable(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format_args!("SQLite: {error}"))
}

impl Failure {
    fn into_error(self) -> Error {
        match self {
            Self::Rejected(why) => {
                Error::invalid(format_args!("the stored record cannot be read: {why}"))
            }
            Self::NeedsSavepoints => unavailable("a statement failed"),
            Self::Store(error) => error,
        }
    }
}

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS coalescer_format (version INTEGER NOT NULL);
    INSERT INTO coalescer_format SELECT 1 WHERE NOT EXISTS (SELECT * FROM coalescer_format);
    CREATE TABLE IF NOT EXISTS coalescer_fences (
        writer INTEGER PRIMARY KEY, applied TEXT NOT NULL, seen INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS coalescer_records (
        tbl TEXT NOT NULL, composite INTEGER NOT NULL, key NOT NULL, fields TEXT NOT NULL,
        expires_at INTEGER, PRIMARY KEY (tbl, key, composite)) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS coalescer_expiry ON coalescer_records (expires_at)
        WHERE expires_at IS NOT NULL;";

impl SqliteSink {
    /// A sink for the file at `path`, with the table mappings of `config`.
    pub fn new(path: impl AsRef<Path>, config: &Config) -> Result<Self> {
        let path = std::path::absolute(path)
            .map_err(|e| Error::config(format_args!("sqlite path: {e}")))?;
        Ok(Self::named(format!("sqlite://{}", path.display()), path, config))
    }

    /// The default store, in the data directory. The directory can move and keep it.
    pub fn embedded(config: &Config) -> Self {
        Self::named("the embedded SQLite store".into(), config.data.join("store.db"), config)
    }

    fn named(name: String, path: PathBuf, config: &Config) -> Self {
        let mappings = sql::Mappings::new(config);
        Self(Arc::new(Database {
            path,
            name,
            mappings,
            writer: Mutex::default(),
            reader: Mutex::default(),
        }))
    }

    /// Visits every record outside mapped tables, ordered by table and key. This blocks.
    pub fn dump(&self, mut visit: impl FnMut(RecordId, Record) -> ControlFlow<()>) -> Result<()> {
        if !self.0.path.exists() {
            return Err(Error::config(format_args!(
                "there is no store at {}",
                self.0.path.display()
            )));
        }
        self.0.with(&self.0.reader, |db| {
            records::dump(db, wall_clock(), &mut visit).map_err(Failure::into_error)
        })
    }
}

impl Database {
    fn open(&self) -> Result<Connection> {
        let run = || {
            // Without URI handling, a file name means just that.
            let db = Connection::open_with_flags(
                &self.path,
                OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI,
            )?;
            db.busy_timeout(Duration::from_secs(1))?;
            db.set_prepared_statement_cache_capacity(64);
            // A database that others made keeps its journal mode. EXTRA is durable in every mode.
            if db.pragma_query_value(None, "page_count", |row| row.get::<_, i64>(0))? == 0 {
                db.pragma_update(None, "journal_mode", "WAL")?;
            }
            db.execute_batch(
                "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA cache_size = -16384",
            )?;
            if !db.table_exists(None, "coalescer_format")? {
                db.execute_batch(&format!("BEGIN IMMEDIATE; {SCHEMA} COMMIT"))?;
            }
            let version =
                db.query_one("SELECT max(version) FROM coalescer_format", [], |row| row.get(0))?;
            Ok((db, version))
        };
        let (db, version) =
            run().map_err(|error: rusqlite::Error| match error.sqlite_error_code() {
                Some(ErrorCode::NotADatabase) => {
                    Error::config(format_args!("{}: {error}", self.path.display()))
                }
                _ => unavailable(error),
            })?;
        sql::check_format(version).map(|()| db)
    }

    fn with<T>(
        &self,
        slot: &Mutex<Option<Connection>>,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let mut slot = slot.lock();
        let mut db = slot.take().map_or_else(|| self.open(), Ok)?;
        let output = work(&mut db)
            .inspect_err(|_| self.mappings.iter().for_each(sql::Mapped::forget_schema))?;
        *slot = Some(db);
        Ok(output)
    }

    fn write(&self, db: &mut Connection, flushes: &[Flush]) -> Result<Vec<Outcome>> {
        let written = match self.transact(db, flushes, wall_clock(), false) {
            Err(Failure::NeedsSavepoints) => self.transact(db, flushes, wall_clock(), true),
            other => other,
        };
        match (written, flushes) {
            (Ok(outcomes), _) => Ok(outcomes),

            (Err(Failure::Rejected(why)), [_]) => Ok(vec![Outcome::Rejected(why)]),
            // A deferred constraint or a trigger undid the whole transaction, and named no row.
            (Err(Failure::Rejected(_)), _) => {
                let (first, second) = flushes.split_at(flushes.len() / 2);
                let first = self.write(db, first)?;
                let rest = self.write(db, second).unwrap_or_else(|error| failed(&error, second));
                Ok([first, rest].concat())
            }
            (Err(failure), _) => Err(failure.into_error()),
        }
    }

    fn transact(
        &self,
        db: &mut Connection,
        flushes: &[Flush],
        now: Millis,
        uses_savepoints: bool,
    ) -> Result<Vec<Outcome>, Failure> {
        let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut fence = fence::read(&db, &writers(flushes))?;
        let mut outcomes = Vec::with_capacity(flushes.len());
        let mut table = records::Table::new(&db)?;
        for flush in flushes {
            if let Some(outcome) = fence.check(flush) {
                outcomes.push(outcome);
                continue;
            }
            let written = match self.mappings.get(&flush.record().table) {
                _ if flush.patch().is_empty() => Ok(Default::default()),
                Some(mapped) => mapped::write(&db, mapped, flush, now, uses_savepoints),
                None => table.write(flush, now),
            };
            outcomes.push(match written {
                Ok(answer) => fence.insert(flush, answer),
                Err(Failure::Rejected(why)) if !db.is_autocommit() => Outcome::Rejected(why),
                Err(failure) => return Err(failure),
            });
        }
        drop(table);
        records::sweep(&db, now, flushes.len())?;
        fence::write(&db, &fence, now)?;
        db.commit().map_err(|error| match error.into() {
            Failure::Store(error) => Failure::Store(Error::new(crate::ErrorKind::InDoubt, error)),
            rejected => rejected,
        })?;
        Ok(outcomes)
    }

    fn read(
        &self,
        db: &mut Connection,
        id: &RecordId,
        writers: &[u64],
    ) -> Result<Snapshot, Failure> {
        let db = db.transaction()?;
        let record = match self.mappings.get(&id.table) {
            Some(mapped) => mapped::read(&db, mapped, &id.key)?,
            None => {
                records::Table::new(&db)?.read(id)?.map(|stored| stored.to_record()).transpose()?
            }
        };
        Ok(Snapshot::new(record.unwrap_or_default(), fence::read(&db, writers)?))
    }
}

#[async_trait]
impl Sink for SqliteSink {
    fn name(&self) -> String {
        self.0.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let (this, batch) = (self.0.clone(), flushes.to_vec());
        let outcomes = blocking(move || this.with(&this.writer, |db| this.write(db, &batch))).await;
        outcomes.unwrap_or_else(|error| failed(&error, flushes))
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let (this, id, writers) = (self.0.clone(), record.clone(), writers.to_vec());
        blocking(move || {
            this.with(&this.reader, |db| this.read(db, &id, &writers).map_err(Failure::into_error))
        })
        .await
    }

    async fn check(&self) -> Result<()> {
        let this = self.0.clone();
        let check = move || {
            this.with(&this.writer, |db| {
                this.mappings.iter().try_for_each(|mapped| mapped::learn(db, mapped).map(drop))
            })
        };
        blocking(check).await
    }

    #[inline]
    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.0.mappings.prepare(record, patch)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.0.mappings.node(&record.table)
    }
}
