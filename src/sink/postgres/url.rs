//! The sink's URL, with the options that libpq takes.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result, config::Tls, model::Name};

pub struct Address {
    /// Without secrets.
    pub name: String,
    pub settings: tokio_postgres::Config,
    pub tls: MakeRustlsConnect,
}

const STRAY_AT: &str = "sink: write an @ in a password as %40";

impl Address {
    /// Reads what follows the scheme. No error quotes a value, which may be part of a password.
    pub fn parse(url: &str, sink_tls: &Tls) -> Result<Self> {
        // The driver ends the login at the first @, and a password may hold a ?.
        let (login, rest) = url.split_at(url.find('@').map_or(0, |at| at + 1));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut tls = sink_tls.clone();
        let mut trusts_system = false;
        let mut options = Vec::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let path = || Some(percent_decode_str(value).decode_utf8_lossy().into_owned().into());
            match name {
                "sslrootcert" if value == "system" => (tls.ca, trusts_system) = (None, true),
                "sslrootcert" => tls.ca = path(),
                "sslcert" => tls.cert = path(),
                "sslkey" => tls.key = path(),
                _ => options.extend(for_driver(name, value).map_err(|error| {
                    if rest.contains('@') { Error::config(STRAY_AT) } else { error }
                })?),
            }
        }
        let url = format!("postgres://{login}{place}?{}", options.join("&"));
        let mut settings: tokio_postgres::Config = url.parse().map_err(|_| {
            Error::config("sink: expected postgres://USER:PASSWORD@HOST:PORT/DATABASE")
        })?;
        match settings.get_ssl_mode() {
            SslMode::Disable if *sink_tls != Tls::default() => {
                return Err(Error::config("sink: sslmode=disable contradicts [sink_tls]"));
            }
            SslMode::Prefer if trusts_system || tls != Tls::default() => {
                settings.ssl_mode(SslMode::Require);
            }
            SslMode::Prefer | SslMode::Disable => {
                settings.ssl_mode(SslMode::Disable);
                tls = Tls::default();
            }
            _ => {}
        }
        fill_in(&mut settings);
        let name = name(&settings);
        if name.contains('@') {
            return Err(Error::config(STRAY_AT));
        }
        Ok(Self { name, settings, tls: MakeRustlsConnect::new(crate::tls::client(&tls)?) })
    }
}

/// One of libpq's options as the driver spells it, or `None` if it asks for what holds anyway.
fn for_driver(name: &str, value: &str) -> Result<Option<String>> {
    let option = match (name, value) {
        // TLS always checks the certificate and the host's name here.
        ("sslmode", "verify-full" | "verify-ca") => "sslmode=require".into(),
        ("target_session_attrs", "primary") => "target_session_attrs=read-write".into(),
        ("target_session_attrs", "standby" | "prefer-standby") => {
            return Err(Error::config("sink: target_session_attrs must lead to the primary"));
        }
        ("keepalives_count", _) => format!("keepalives_retries={value}"),
        ("sslmode", "allow")
        | ("gssencmode", "disable" | "prefer")
        | ("sslcompression", "0")
        | ("sslsni", "1")
        | ("client_encoding" | "fallback_application_name", _) => return Ok(None),
        _ => format!("{name}={value}"),
    };
    match format!("postgres://user@host?{option}").parse::<tokio_postgres::Config>() {
        Ok(_) => Ok(Some(option)),
        Err(_) => Err(Error::config(format_args!(
            "sink: the URL's option {} is not supported, or not with that value",
            Name::from(name)
        ))),
    }
}

fn fill_in(settings: &mut tokio_postgres::Config) {
    if settings.get_connect_timeout().is_none() {
        settings.connect_timeout(Duration::from_secs(3));
    }
    if settings.get_application_name().is_none() {
        settings.application_name("coalescer");
    }
    if let (None, Ok(password)) = (settings.get_password(), std::env::var("PGPASSWORD")) {
        settings.password(password);
    }
    if settings.get_hosts().len().max(settings.get_hostaddrs().len()) > 1 {
        settings.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
}

/// Journals hold this name, so it must stay as it is for every URL.
fn name(settings: &tokio_postgres::Config) -> String {
    let hosts = settings.get_hosts().iter().enumerate().map(|(index, host)| {
        let port = settings.get_ports().get(index).unwrap_or(&5432);
        match host {
            Host::Tcp(name) => format!("{name}:{port}"),
            #[cfg(unix)]
            Host::Unix(path) => format!("{}:{port}", path.display()),
        }
    });
    let database = settings.get_dbname().or(settings.get_user()).unwrap_or_default();
    format!("postgres://{}/{database}", Vec::from_iter(hosts).join(","))
}
