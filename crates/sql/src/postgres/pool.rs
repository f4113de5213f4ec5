//! Connections: what each transaction sets, and how one is given back.

use std::{ops::Deref, sync::Arc};

use coalescer_model::{Config, Error, Result, sink::Server};
use coalescer_support::fetch;
use deadpool::managed::{self, Object, PoolError};
use futures::future::{join_all, maybe_done};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{failure::is_lock_timeout, url::Address};
use crate::server::{GIVE_UP, GRACE, Purpose, Turn};

pub struct Pool {
    /// Without secrets.
    pub name: String,
    connections: managed::Pool<Address>,
    shared: Arc<Shared>,
}

struct Shared {
    tls: MakeRustlsConnect,
    settings: String,
}

pub struct Lease {
    shared: Arc<Shared>,
    /// `None` only while the lease ends.
    slot: Option<Slot>,
    /// Behind a pooler, each transaction can reach another.
    pub server: Mutex<Option<Server>>,
}

pub struct Slot {
    connection: Object<Address>,
    pub turn: Turn,
}

/// A connection in an unknown state. It is closed if this is dropped, as at a runtime's end.
struct Unclean(Option<Slot>);

impl Pool {
    pub fn new(address: Address, config: &Config) -> Result<Self> {
        let size = config.pool_size as usize;
        let (name, tls) = (address.name.clone(), address.tls.clone());
        let connections = managed::Pool::builder(address).max_size(size).build();
        // The server must let go of our locks should this host vanish in the middle.
        let patience = config.store_timeout.as_millis().max(1);
        // Settings last for the transaction alone, so that a pooler may share the session.
        let settings = format!(
            "SET LOCAL statement_timeout = {patience};
             SET LOCAL idle_in_transaction_session_timeout = {patience}; SET LOCAL jit = off;
             SET LOCAL extra_float_digits = 3; SET LOCAL DateStyle = ISO;
             SET LOCAL IntervalStyle = postgres; SET LOCAL bytea_output = hex;
             SET LOCAL array_nulls = on; SET LOCAL row_security = on;
             SET LOCAL coalescer.writing = 1"
        );
        Ok(Self {
            name,
            connections: connections.map_err(Error::config)?,
            shared: Arc::new(Shared { tls, settings }),
        })
    }

    pub async fn lease(&self, turn: Turn) -> Result<Lease> {
        let connection = self.connections.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            other => Error::unavailable(format_args!("PostgreSQL: {other}")),
        })?;
        let slot = Some(Slot { connection, turn });
        Ok(Lease { shared: self.shared.clone(), slot, server: Mutex::default() })
    }
}

impl Lease {
    /// The statements that start a transaction.
    pub fn opening(&self, purpose: Purpose) -> String {
        let wait = if self.slot().turn.is_stalled() { 1 } else { 500 };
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
            self.shared.settings
        )
    }

    /// Notes whether a statement that needed the whole table got its locks.
    pub fn note_wait<T>(&self, result: &Result<T, tokio_postgres::Error>) {
        self.slot().turn.note_stalled(result.as_ref().is_err_and(is_lock_timeout));
    }

    pub fn slot(&self) -> &Slot {
        match &self.slot {
            Some(slot) => slot,
            None => unreachable!("the slot goes only with the lease"),
        }
    }

    /// A connection's buffers never shrink, so one that has carried much is closed.
    pub fn give_back(mut self) {
        let slot = self.slot.take();
        drop(Unclean(slot.filter(|_| fetch::is_large())));
    }
}

impl Deref for Lease {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.slot().connection
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let unclean = Unclean(self.slot.take());
        if let (Some(_), Ok(runtime)) = (&unclean.0, tokio::runtime::Handle::try_current()) {
            runtime.spawn(unclean.clean(self.shared.tls.clone(), fetch::is_large()));
        }
    }
}

impl Unclean {
    /// Merely closing it would leave its statement running, while a new one took its place.
    async fn clean(mut self, tls: MakeRustlsConnect, is_large: bool) {
        let Some(Slot { connection, turn }) = &self.0 else { return };
        let rollback = async {
            let sql = "ROLLBACK; SHOW transaction_read_only";
            let mut rollback = std::pin::pin!(connection.simple_query(sql));
            loop {
                if let Ok(messages) = timeout(GRACE, &mut rollback).await {
                    return messages;
                }
                // Callers with short deadlines never see the wait for a lock end.
                turn.note_stalled(true);
                let _ = connection.cancel_token().cancel_query(tls.clone()).await;
            }
        };
        // After a failover, only a new connection can find the primary.
        let is_writable = |message: &SimpleQueryMessage| match message {
            SimpleQueryMessage::Row(row) => matches!(row.try_get(0), Ok(Some("off"))),
            _ => false,
        };
        let ended = timeout(GIVE_UP, rollback).await;
        if !is_large && matches!(ended, Ok(Ok(it)) if it.iter().any(is_writable)) {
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
