//! PostgreSQL: a JSONB table of the sink's own, or typed columns of the user's tables.

mod catalogue;
mod cells;
#[cfg(feature = "cli")]
pub(super) mod direct;
mod table;
mod transaction;

use std::{
    error::Error as _,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use deadpool_postgres::{Manager, Object, Pool};
use tokio::sync::OnceCell;
use tokio_postgres::{
    Client,
    config::{Host, SslMode},
    types::Type,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::{table::Table, transaction::Failure};
use super::{
    Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait,
    sql::{Mapped, Mappings, NO_ROW_CHANGED},
    support::{FENCE_KEPT_SECONDS, failed},
};
use crate::{Config, Error, Key, RecordId, Result, clock::wall_clock, config::Tls};

/// How long a batch may spend finding which of its rows make it wait. The rest are then busy.
const SEARCH_TIME: Duration = Duration::from_secs(1);

pub struct PostgresSink {
    name: String,
    pool: Pool,
    mappings: Mappings,
    has_tables: OnceCell<()>,
    begin: String,
    /// The second of the last sweep, and the rows written since.
    swept: AtomicI64,
    unswept: AtomicI64,
}

fn unavailable(error: tokio_postgres::Error) -> Error {
    // The server's details can quote a whole row.
    let cause = error.as_db_error().map(|cause| cause.message().into());
    let cause = cause.or_else(|| error.source().map(|source| format!("{error}: {source}")));
    Error::unavailable(format_args!("PostgreSQL: {}", cause.unwrap_or_else(|| error.to_string())))
}

/// Closes its connection unless it is released: a dropped call may leave a transaction open.
struct Lease(Option<Object>);

impl Drop for Lease {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

impl PostgresSink {
    pub fn new(url: &str, config: &Config) -> Result<Self> {
        // TLS always checks the certificate and the host's name here.
        let url =
            ["verify-full", "verify-ca"].iter().fold(format!("postgres://{url}"), |url, mode| {
                url.replace(&format!("sslmode={mode}"), "sslmode=require")
            });
        // The parser's message may quote a piece of the password.
        let mut settings: tokio_postgres::Config = url.parse().map_err(|_| {
            Error::config(
                "sink: expected postgres://USER:PASSWORD@HOST:PORT/DATABASE, with known options",
            )
        })?;
        if settings.get_ssl_mode() == SslMode::Prefer {
            settings.ssl_mode(if config.sink_tls == Tls::default() {
                SslMode::Disable
            } else {
                SslMode::Require
            });
        }
        settings.connect_timeout(
            settings.get_connect_timeout().copied().unwrap_or(Duration::from_secs(3)),
        );
        settings
            .application_name(settings.get_application_name().unwrap_or("coalescer").to_owned());
        let hosts = settings.get_hosts().iter().enumerate().map(|(index, host)| {
            let port = settings.get_ports().get(index).unwrap_or(&5432);
            match host {
                Host::Tcp(name) => format!("{name}:{port}"),
                #[cfg(unix)]
                Host::Unix(path) => format!("{}:{port}", path.display()),
            }
        });
        let database = settings.get_dbname().or(settings.get_user()).unwrap_or_default();
        let name = format!("postgres://{}/{database}", Vec::from_iter(hosts).join(","));
        // The parser splits at the first @, which would put the rest of a password in the name.
        if name.contains('@') {
            return Err(Error::config("sink: write an @ in a password as %40"));
        }
        let manager =
            Manager::new(settings, MakeRustlsConnect::new(crate::tls::client(&config.sink_tls)?));
        let pool = Pool::builder(manager)
            .max_size(config.pool_size as usize)
            .build()
            .map_err(Error::config)?;
        // The server must let go of our locks should this host vanish in the middle.
        let patience = config.store_timeout.as_millis().max(1);
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1s'; SET LOCAL jit = off;
             SET LOCAL statement_timeout = {patience}; SET LOCAL idle_in_transaction_session_timeout = {patience};
             SET CONSTRAINTS ALL IMMEDIATE;
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
        );
        let (swept, unswept) = Default::default();
        Ok(Self {
            name,
            pool,
            mappings: Mappings::new(config),
            has_tables: OnceCell::new(),
            begin,
            swept,
            unswept,
        })
    }

    async fn connection(&self) -> Result<Object> {
        self.pool.get().await.map_err(|error| match error {
            deadpool_postgres::PoolError::Backend(error) => unavailable(error),
            other => Error::unavailable(format_args!("PostgreSQL: {other}")),
        })
    }

    async fn with<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let mut lease = Lease(None);
        let client: &Client = lease.0.insert(self.connection().await?);
        self.has_tables.get_or_try_init(|| catalogue::create_tables(client)).await?;
        let output = work(client)
            .await
            .inspect_err(|_| self.mappings.iter().for_each(Mapped::forget_schema))?;
        drop(lease.0.take());
        Ok(output)
    }

    async fn table(&self, client: &Client, name: &str, flushes: &[Flush]) -> Result<Table<'_>> {
        let Some(mapped) = self.mappings.get(name) else { return Ok(Table::default()) };
        let schema = match mapped
            .schema()
            .filter(|schema| flushes.iter().all(|flush| schema.knows(flush.patch())))
        {
            Some(schema) => schema,
            None => catalogue::learn(client, mapped).await?,
        };
        Ok(Table { name: mapped.sql_name(), schema, mapped: Some(mapped) })
    }

    /// A failed statement names no row, so the batch is halved until the row stands alone.
    async fn write_table(
        &self,
        client: &Client,
        flushes: &[Flush],
        outcomes: &mut Vec<Outcome>,
    ) -> Result<()> {
        let Some(first) = flushes.first() else { return Ok(()) };
        let table = self.table(client, &first.record().table, flushes).await?;
        let (mut parts, started) = (vec![(flushes, 0)], Instant::now());
        while let Some((part, retries)) = parts.pop() {
            let failure = match transaction::write(client, &table, part, &self.begin).await {
                Ok(answers) => {
                    outcomes.extend(answers);
                    continue;
                }
                Err(Failure::Store(error)) => return Err(error),
                Err(failure) => failure,
            };
            client.batch_execute("ROLLBACK").await.map_err(unavailable)?;
            match (failure, part.split_at(part.len() / 2)) {
                (Failure::Raced | Failure::Short, _) if retries == 0 => parts.push((part, 1)),
                // Once a rival's row is there, the next try updates it. A race does not go on and on.
                (Failure::Short, ([], _)) if retries < 5 => parts.push((part, retries + 1)),
                (Failure::Short, ([], _)) => {
                    outcomes.push(Outcome::Rejected(Rejection::new(NO_ROW_CHANGED)))
                }
                (Failure::Rejected(why), ([], _)) => outcomes.push(Outcome::Rejected(why)),
                (_, (front, back)) if !front.is_empty() && started.elapsed() < SEARCH_TIME => {
                    parts.extend([(back, 0), (front, 0)])
                }
                _ => outcomes.extend(part.iter().map(|_| Outcome::Busy)),
            }
        }
        Ok(())
    }

    /// Once a second, removes silent writers, and more expired rows than were written since.
    async fn sweep(&self, client: &Client, written: usize) {
        let second = wall_clock() / 1000;
        self.unswept.fetch_add(written as i64, Relaxed);
        if self.swept.swap(second, Relaxed) != second {
            let sql = format!(
                "SET LOCAL lock_timeout = '50ms';
                 DELETE FROM coalescer_fences WHERE seen < now() - interval '{FENCE_KEPT_SECONDS} seconds';
                 DELETE FROM coalescer_records WHERE ctid = ANY (array(SELECT ctid FROM coalescer_records
                     WHERE expires_at <= to_timestamp({second}) ORDER BY expires_at LIMIT {} FOR UPDATE SKIP LOCKED))",
                1000 + self.unswept.swap(0, Relaxed)
            );
            // What is left is swept the next time.
            let _ = client.batch_execute(&sql).await;
        }
    }

    async fn read_with(&self, client: &Client, id: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let table = self.table(client, &id.table, &[]).await?;
        let inputs = Vec::from_iter(&table.schema.fields);
        let cells: String =
            inputs.iter().map(|(_, column)| format!(", {}", cells::select(column))).collect();
        let sql = format!(
            "SELECT fence.*, t.ctid IS NOT NULL {cells} FROM {} LEFT JOIN {} AS t ON {},
             (SELECT array_agg(writer), array_agg(applied) FROM coalescer_fences WHERE writer = ANY ($2)) AS fence",
            table.values(&[]), table.name, table.matches()
        );
        let (key, writers) = (
            format!("[{}}}]", table.key_json(id)?),
            Vec::from_iter(writers.iter().map(|&it| it as i64)),
        );
        let row = match client
            .query_typed_one(&sql, &[(&key, Type::TEXT), (&writers, Type::INT8_ARRAY)])
            .await
            .map_err(Failure::from)
        {
            Ok(row) => row,
            Err(Failure::Store(error)) => return Err(error),
            Err(Failure::Rejected(why)) => return Err(Error::from(why).context("key")),
            Err(_) => return Err(Error::unavailable("PostgreSQL: the table is locked")),
        };
        let parts = || {
            let marks = row
                .try_get::<_, Option<Vec<i64>>>(0)?
                .zip(row.try_get::<_, Option<Vec<String>>>(1)?);
            let cells =
                (3..row.len()).map(|index| row.try_get(index)).collect::<Result<Vec<_>, _>>()?;
            Ok((marks.unwrap_or_default(), row.try_get::<_, bool>(2)?.then_some(cells)))
        };
        let ((writers, marks), cells) = parts().map_err(unavailable)?;
        let record = cells.map(|cells| table.record(&inputs, &cells, |_| true)).transpose();
        let record =
            record.map_err(|why| Error::from(why).context("the stored record cannot be read"))?;
        Ok(Snapshot::new(
            record.unwrap_or_default(),
            transaction::parse_fence(writers.into_iter().zip(marks))?,
        ))
    }
}

#[async_trait]
impl Sink for PostgresSink {
    fn name(&self) -> String {
        self.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let mut outcomes = Vec::with_capacity(flushes.len());
        let write = async |client: &Client| {
            for table in flushes.chunk_by(|a, b| self.node(a.record()) == self.node(b.record())) {
                self.write_table(client, table, &mut outcomes).await?;
            }
            self.sweep(client, flushes.len()).await;
            Ok(())
        };
        if let Err(error) = self.with(write).await {
            outcomes.extend(failed(&error, &flushes[outcomes.len()..]));
        }
        outcomes
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        self.with(async |client| self.read_with(client, record, writers).await).await
    }

    async fn check(&self) -> Result<()> {
        let check = async |client: &Client| {
            for mapped in self.mappings.iter() {
                catalogue::learn(client, mapped).await?;
            }
            Ok(())
        };
        self.with(check).await
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        let has_nul = |part: &Key| matches!(part, Key::Text(text) if text.contains('\0'));
        if record.table.contains('\0') || record.key.parts().iter().any(has_nul) {
            return Err(Rejection::new("key: PostgreSQL's text cannot hold a NUL"));
        }
        let is_short = matches!(record.key, Key::Int(_))
            || matches!(&record.key, Key::Text(text) if text.len() <= table::KEY_BYTES);
        if !is_short
            && self.mappings.get(&record.table).is_none()
            && table::spell_key(&record.key).0.len() > table::KEY_BYTES
        {
            return Err(Rejection::new(format_args!(
                "key: PostgreSQL's index holds {} bytes of it",
                table::KEY_BYTES
            )));
        }
        self.mappings.prepare(record, patch)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.mappings.node(&record.table)
    }
}
