//! Logs in to one host, with TLS if it offers that.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use mysql_async::{Conn, DriverError, Error, Opts, OptsBuilder};

const ACCESS_DENIED: u16 = 1045;

/// The driver cuts a last byte of 0 off the server's challenge. That of ed25519 and parsec is random
/// bytes, so one right password in 256 is denied. Three denials in a row are believed.
async fn connect(settings: &Opts) -> Result<Conn, Error> {
    for _ in 0..2 {
        match Conn::new(settings.clone()).await {
            Err(Error::Server(error)) if error.code == ACCESS_DENIED => {}
            result => return result,
        }
    }
    Conn::new(settings.clone()).await
}

pub struct Host {
    settings: Opts,
    /// For a server without TLS, where TLS is only preferred.
    plain: Option<Opts>,
    /// The plain logins that it has refused in a row.
    refusals: AtomicU32,
}

impl Host {
    pub fn new(settings: OptsBuilder, may_be_plain: bool) -> Self {
        let plain = may_be_plain.then(|| settings.clone().ssl_opts(None).into());
        Self { settings: settings.into(), plain, refusals: AtomicU32::new(0) }
    }

    /// The driver hangs up on a server without TLS. After `max_connect_errors` of that with no
    /// login between, the server would block this whole machine. So while it refuses the login,
    /// it is asked for TLS ever more rarely.
    pub async fn log_in(&self) -> Result<Conn, Error> {
        let Some(plain) = &self.plain else { return connect(&self.settings).await };
        if self.refusals.load(Relaxed).count_ones() > 1 {
            // Once a plain login works again, the server is asked anew before any is used.
            drop(self.count(connect(plain).await)?);
        }
        match connect(&self.settings).await {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) => {
                self.count(connect(plain).await)
            }
            result => result.inspect(|_| self.refusals.store(0, Relaxed)),
        }
    }

    fn count(&self, plain_login: Result<Conn, Error>) -> Result<Conn, Error> {
        match plain_login {
            Err(Error::Server(_)) => _ = self.refusals.fetch_add(1, Relaxed),
            _ => self.refusals.store(0, Relaxed),
        }
        plain_login
    }
}
