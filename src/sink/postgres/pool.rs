//! Connections: how many a caller may take, what each transaction sets, and how one is given back.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use deadpool_postgres::{Manager, Object, PoolError};
use futures::future::{join_all, maybe_done};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    failure::{is_lock_timeout, not_connected},
    url::Address,
};
use crate::{Config, Error, Result};

/// How long an abandoned statement may go on before it is cancelled.
const GRACE: Duration = Duration::from_millis(100);
/// A server that heeds no cancel for this long is taken for gone.
const GIVE_UP: Duration = Duration::from_secs(5);

pub struct Pool {
    connections: deadpool_postgres::Pool,
    tls: MakeRustlsConnect,
    reads: Arc<Semaphore>,
    /// One for each node.
    shares: Vec<Share>,
    settings: String,
}

/// One table's part of the pool.
struct Share {
    slots: Arc<Semaphore>,
    /// Its last wait for a lock timed out, so the next is not worth a connection's time.
    is_stalled: Arc<AtomicBool>,
    /// How many large batches in a row have found none of their rows.
    all_new: AtomicU32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
}

/// A connection. Unless it is [released](Self::release), it is cleaned before its next use.
pub struct Lease<'a> {
    pool: &'a Pool,
    share: &'a Share,
    /// `None` only while the lease ends.
    slot: Option<Slot>,
}

struct Slot {
    connection: Object,
    _permits: Vec<OwnedSemaphorePermit>,
}

/// A connection in an unknown state. It is closed if this is dropped, as at a runtime's end.
struct Unclean(Option<Slot>);

impl Pool {
    pub fn new(address: Address, config: &Config, nodes: usize) -> Result<Self> {
        let size = config.pool_size as usize;
        let manager = Manager::new(address.settings, address.tls.clone());
        let connections = deadpool_postgres::Pool::builder(manager).max_size(size).build();
        let share = |_| Share {
            slots: Arc::new(Semaphore::new(size - size / 4)),
            is_stalled: Arc::default(),
            all_new: AtomicU32::default(),
        };
        // The server must let go of our locks should this host vanish in the middle.
        let patience = config.store_timeout.as_millis().max(1);
        // Settings last for the transaction alone, so that a pooler may share the session.
        let settings = format!(
            "SET LOCAL statement_timeout = {patience};
             SET LOCAL idle_in_transaction_session_timeout = {patience}; SET LOCAL jit = off;
             SET LOCAL extra_float_digits = 3; SET LOCAL DateStyle = ISO;
             SET LOCAL IntervalStyle = postgres; SET LOCAL bytea_output = hex;
             SET LOCAL array_nulls = on; SET LOCAL row_security = on"
        );
        Ok(Self {
            connections: connections.map_err(Error::config)?,
            tls: address.tls,
            reads: Arc::new(Semaphore::new((size / 2).max(1))),
            shares: (0..nodes).map(share).collect(),
            settings,
        })
    }

    pub async fn lease(&self, node: u64, purpose: Purpose) -> Result<Lease<'_>> {
        let share = &self.shares[node as usize % self.shares.len()];
        let mut permits = Vec::with_capacity(2);
        let reads = (purpose == Purpose::Read).then_some(&self.reads);
        for slots in reads.into_iter().chain([&share.slots]) {
            permits.push(slots.clone().acquire_owned().await.map_err(Error::unavailable)?);
        }
        let connection = self.connections.get().await.map_err(|error| match error {
            PoolError::Backend(error) => not_connected(error),
            other => Error::unavailable(format_args!("PostgreSQL: {other}")),
        })?;
        Ok(Lease { pool: self, share, slot: Some(Slot { connection, _permits: permits }) })
    }
}

impl Lease<'_> {
    /// The statements that start a transaction.
    pub fn begin(&self, purpose: Purpose) -> String {
        let wait = if self.is_stalled() { 1 } else { 500 };
        let (mode, rest) = match purpose {
            Purpose::Read => ("READ ONLY", ""),
            Purpose::Write => (
                "",
                "SET CONSTRAINTS ALL IMMEDIATE; SELECT set_config('synchronous_commit', 'on', true)
                 WHERE current_setting('synchronous_commit') = 'off'",
            ),
        };
        format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED {mode}; SET LOCAL lock_timeout = {wait}; {}; {rest}",
            self.pool.settings
        )
    }

    /// Notes whether a statement that needed the whole table got its locks.
    pub fn note_wait<T>(&self, result: &Result<T, tokio_postgres::Error>) {
        self.share.is_stalled.store(result.as_ref().is_err_and(is_lock_timeout), Relaxed);
    }

    /// Notes whether a batch found none of its rows.
    pub fn note_rows(&self, are_new: bool) {
        let count = self.share.all_new.load(Relaxed);
        self.share.all_new.store(if are_new { count.saturating_add(1) } else { 0 }, Relaxed);
    }

    /// Whether so many have found none that the next is likely to.
    pub fn expects_new_rows(&self) -> bool {
        self.share.all_new.load(Relaxed) >= 8
    }

    pub fn is_stalled(&self) -> bool {
        self.share.is_stalled.load(Relaxed)
    }

    /// Gives back a connection that has no transaction open.
    pub fn release(mut self) {
        self.slot = None;
    }
}

impl Deref for Lease<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        match &self.slot {
            Some(slot) => &slot.connection,
            None => unreachable!("the slot goes only with the lease"),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let unclean = Unclean(self.slot.take());
        if let (Some(_), Ok(runtime)) = (&unclean.0, tokio::runtime::Handle::try_current()) {
            runtime.spawn(unclean.clean(self.pool.tls.clone(), self.share.is_stalled.clone()));
        }
    }
}

impl Unclean {
    /// Merely closing it would leave its statement running, while a new one took its place.
    async fn clean(mut self, tls: MakeRustlsConnect, is_stalled: Arc<AtomicBool>) {
        let Some(Slot { connection, .. }) = &self.0 else { return };
        let rollback = async {
            let sql = "ROLLBACK; SHOW transaction_read_only";
            let mut rollback = std::pin::pin!(connection.simple_query(sql));
            loop {
                if let Ok(messages) = timeout(GRACE, &mut rollback).await {
                    return messages;
                }
                // Callers with short deadlines never see the wait for a lock end.
                is_stalled.store(true, Relaxed);
                let _ = connection.cancel_token().cancel_query(tls.clone()).await;
            }
        };
        // After a failover, only a new connection can find the primary.
        let is_writable = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => matches!(row.try_get(0), Ok(Some("off"))),
            _ => false,
        };
        if matches!(timeout(GIVE_UP, rollback).await, Ok(Ok(it)) if it.iter().any(is_writable)) {
            self.0 = None;
        }
    }
}

impl Drop for Unclean {
    fn drop(&mut self) {
        drop(self.0.take().map(|slot| Object::take(slot.connection)));
    }
}

/// Sends statements in order and in one round trip, and gives their results.
///
/// A statement is sent when it is first polled. After that, all must be polled together: the
/// driver reads no further answer while an earlier one lies untaken.
pub async fn pipeline<F: Future>(statements: Vec<F>) -> Vec<F::Output> {
    let mut sent = Vec::from_iter(statements.into_iter().map(|it| Box::pin(maybe_done(it))));
    for statement in &mut sent {
        let _ = futures::poll!(statement);
    }
    join_all(&mut sent).await;
    sent.iter_mut().filter_map(|statement| statement.as_mut().take_output()).collect()
}
