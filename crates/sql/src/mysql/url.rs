//! The sink's URL, with the TLS options of MySQL's own client.

use std::sync::Arc;

use coalescer_model::{Error, Name, Result, config::Tls};
use coalescer_support::address::Address;
use mysql_async::{ClientIdentity, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;

use super::host::Host;
use crate::server::tls::{Check, Mode, Policy, Wish};

/// The most that the protocol allows. The server's own limit is kept apart.
const PACKET_BYTES: usize = 1 << 30;

pub struct Servers {
    /// Without secrets.
    pub name: String,
    pub database: String,
    pub hosts: Vec<Arc<Host>>,
    pub policy: Policy,
}

impl Servers {
    /// Reads what follows the scheme. No error quotes a value, which may be part of a password.
    pub fn parse(url: &str, sink_tls: &Tls) -> Result<Self> {
        let login_end = url.rfind('@').unwrap_or(0);
        let (place, query) =
            url.split_at(url[login_end..].find('?').map_or(url.len(), |at| login_end + at));
        let address = Address::parse(place, 3306)?;
        let database = percent_decode_str(&address.path).decode_utf8_lossy().into_owned();
        if database.is_empty() || address.user.is_none() {
            return Err(Error::config("sink: expected mysql://USER:PASSWORD@HOST:PORT/DATABASE"));
        }
        let password = address.password.as_ref().map(|password| password.expose().to_owned());
        let policy = Policy::new(wish(query)?, sink_tls, Wish::default())?;
        let common = OptsBuilder::default()
            .user(address.user.clone())
            .pass(password.or_else(|| std::env::var("MYSQL_PWD").ok()))
            .db_name(Some(&database))
            .ssl_opts((policy.mode != Mode::Disable).then(|| ssl(&policy)).transpose()?)
            .prefer_socket(false)
            .client_found_rows(true)
            .max_allowed_packet(Some(PACKET_BYTES));
        let host = |(host, port): &(String, u16)| {
            let settings = common.clone().ip_or_hostname(host).tcp_port(*port);
            Arc::new(Host::new(settings, policy.mode == Mode::Prefer))
        };
        Ok(Self {
            name: format!("mysql://{}/{database}", address.spelled_hosts()),
            hosts: address.hosts.iter().map(host).collect(),
            database,
            policy,
        })
    }
}

fn wish(query: &str) -> Result<Wish> {
    let mut wish = Wish::default();
    for option in query.split(['?', '&']).filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let path = || Some(percent_decode_str(value).decode_utf8_lossy().into_owned().into());
        match (&*name.replace('_', "-"), &*value.to_ascii_lowercase()) {
            ("ssl-mode", "disabled") => wish.mode = Some(Mode::Disable),
            ("ssl-mode", "preferred") => wish.mode = Some(Mode::Prefer),
            ("ssl-mode", "required") => wish.mode = Some(Mode::Require),
            ("ssl-mode", "verify_ca") => wish.mode = Some(Mode::VerifyCa),
            ("ssl-mode", "verify_identity") => wish.mode = Some(Mode::VerifyFull),
            ("ssl-ca", _) => wish.files.ca = path(),
            ("ssl-cert", _) => wish.files.cert = path(),
            ("ssl-key", _) => wish.files.key = path(),
            ("charset", "utf8mb4") => {}
            _ => {
                return Err(Error::config(format_args!(
                    "sink: the URL's option {} is not supported, or not with that value",
                    Name::from(name)
                )));
            }
        }
    }
    if wish.mode == Some(Mode::Disable) && wish.files != Tls::default() {
        return Err(Error::config("sink: ssl-mode=DISABLED contradicts the certificates"));
    }
    Ok(wish)
}

fn ssl(policy: &Policy) -> Result<SslOpts> {
    // The driver takes the process's provider, and panics if two are built in and none is chosen.
    let _ = (*coalescer_support::tls::provider()).clone().install_default();
    let files = &policy.files;
    // It would find a wrong file only when it connects.
    if *files != Tls::default() {
        coalescer_support::tls::client(files)?;
    }
    let identity = files.identity()?;
    let identity = identity
        .map(|(cert, key)| ClientIdentity::new(cert.to_owned().into(), key.to_owned().into()));
    let ssl = SslOpts::default().with_client_identity(identity);
    let ssl = match policy.check {
        // It needs some roots even so, and has its own.
        Check::Nothing => return Ok(ssl.with_danger_accept_invalid_certs(true)),
        // It forgives a wrong name only if the error's text has this word. rustls no longer prints
        // the word, but it does print the name that was expected.
        Check::Authority => ssl
            .with_danger_skip_domain_validation(true)
            .with_danger_tls_hostname_override(Some("NotValidForName")),
        Check::AuthorityAndName => ssl,
    };
    let roots = match &files.ca {
        Some(path) => coalescer_support::tls::certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let is_usable = |it: &&rustls::pki_types::CertificateDer<'_>| {
        rustls::RootCertStore::empty().add((*it).clone()).is_ok()
    };
    let roots = roots.iter().filter(is_usable).map(|it| it.to_vec().into()).collect();
    Ok(ssl.with_disable_built_in_roots(true).with_root_certs(roots))
}
