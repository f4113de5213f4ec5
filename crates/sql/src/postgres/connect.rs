//! New connections: to which host, and with TLS or without.

use std::ops::Deref;

use coalescer_model::{Error, ErrorKind, Result};
use deadpool::managed::{Manager, Metrics, RecycleError, RecycleResult};
use tokio::{task::JoinHandle, time::timeout};
use tokio_postgres::{
    Client, Config,
    config::{Host, LoadBalanceHosts, SslMode},
    error::SqlState,
};

use super::{
    failure::{is_of_tls, not_connected},
    url::Address,
};
use crate::server::tls::Mode;

pub struct Connection {
    client: Client,
    task: JoinHandle<()>,
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Connection {
    /// The task would wait for ever for the answers of a server that hangs.
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// libpq never uses TLS there.
pub fn is_unix_socket(host: &Config) -> bool {
    host.get_hostaddrs().is_empty() && !matches!(host.get_hosts(), [Host::Tcp(_)])
}

impl Address {
    /// To the first host that takes the login, and of several, writes too.
    pub async fn connect(&self) -> Result<Connection> {
        let mut hosts = Vec::from_iter(&self.hosts);
        if hosts.iter().any(|host| host.get_load_balance_hosts() == LoadBalanceHosts::Random) {
            fastrand::shuffle(&mut hosts);
        }
        let mut errors = Vec::new();
        for host in hosts {
            let attempt = self.connect_to(host);
            // The driver's limit ends with TCP's handshake, which a server that hangs still gives.
            let attempt = match host.get_connect_timeout().filter(|_| self.hosts.len() > 1) {
                Some(&limit) => timeout(limit, attempt).await,
                None => Ok(attempt.await),
            };
            match attempt {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(error)) => errors.push(error),
                Err(_) => {
                    errors.push(Error::unavailable("PostgreSQL: no answer within connect_timeout"))
                }
            }
        }
        let error = errors.into_iter().min_by_key(|error| error.kind() != ErrorKind::Config);
        Err(error.unwrap_or_else(|| Error::config("sink: the URL has no host")))
    }

    async fn connect_to(&self, host: &Config) -> Result<Connection> {
        let (first, second) = match self.policy.mode {
            _ if is_unix_socket(host) => (SslMode::Disable, None),
            Mode::Disable => (SslMode::Disable, None),
            Mode::Allow => (SslMode::Disable, Some(SslMode::Prefer)),
            Mode::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        };
        let error = match self.attempt(host, first).await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        // Not after a wrong password, which would then travel in plain text.
        let is_unwelcome = error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
        let second = second.filter(|&mode| match mode {
            SslMode::Disable => is_unwelcome || is_of_tls(&error),
            _ => error.code().is_some(),
        });
        let error = not_connected(error);
        let Some(mode) = second else { return Err(error) };
        self.attempt(host, mode).await.map_err(|other| match not_connected(other) {
            other if other == error || other.kind() != ErrorKind::Config => other,
            other => other.context(format_args!("{error}. The second try")),
        })
    }

    async fn attempt(
        &self,
        host: &Config,
        mode: SslMode,
    ) -> Result<Connection, tokio_postgres::Error> {
        let (client, connection) = host.clone().ssl_mode(mode).connect(self.tls.clone()).await?;
        // Its error reaches whoever uses the client next.
        let task = tokio::spawn(async { drop(connection.await) });
        Ok(Connection { client, task })
    }
}

impl Manager for Address {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection> {
        self.connect().await
    }

    async fn recycle(&self, connection: &mut Connection, _: &Metrics) -> RecycleResult<Error> {
        if connection.is_closed() { Err(RecycleError::message("it is closed")) } else { Ok(()) }
    }
}
