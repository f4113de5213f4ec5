//! The sink's URL, with the options that libpq takes.

use std::time::Duration;

use coalescer_model::{Error, Name, Result, config::Tls};
use percent_encoding::percent_decode_str;
use tokio_postgres::config::{ChannelBinding, Host, SslNegotiation, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::Options;
use crate::server::tls::{Mode, Policy};

pub struct Address {
    /// Without secrets.
    pub name: String,
    /// The settings for each host apart, so that each gets its own choice of TLS.
    pub hosts: Vec<tokio_postgres::Config>,
    pub policy: Policy,
    pub tls: MakeRustlsConnect,
}

const STRAY_AT: &str = "sink: write an @ in a password as %40";
const BINDINGS: [(&str, ChannelBinding); 3] = [
    ("disable", ChannelBinding::Disable),
    ("prefer", ChannelBinding::Prefer),
    ("require", ChannelBinding::Require),
];

impl Address {
    /// Reads what follows the scheme. No error quotes a value, which may be part of a password.
    pub fn parse(url: &str, sink_tls: &Tls) -> Result<Self> {
        // The driver ends the login at the first @, and a password may hold a ?.
        let (login, rest) = url.split_at(url.find('@').map_or(0, |at| at + 1));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut tls, mut options) = (Options::from_environment(), Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            if !tls.take(name, &percent_decode_str(value).decode_utf8_lossy()) {
                options.extend(for_driver(name, value).map_err(|error| {
                    if rest.contains('@') { Error::config(STRAY_AT) } else { error }
                })?);
            }
        }
        let settings = |place: &str, options: &[String]| {
            let url = format!("postgres://{login}{place}?{}", options.join("&"));
            url.parse::<tokio_postgres::Config>().map_err(|_| {
                Error::config("sink: expected postgres://USER:PASSWORD@HOST:PORT/DATABASE")
            })
        };
        let whole = settings(place, &options)?;
        let name = name(&whole);
        if name.contains('@') {
            return Err(Error::config(STRAY_AT));
        }
        options
            .retain(|it| !["host=", "hostaddr=", "port="].iter().any(|name| it.starts_with(name)));
        let mut common = settings(place.find('/').map_or("", |at| &place[at..]), &options)?;
        fill_in(&mut common);
        let policy = tls.policy(sink_tls)?;
        common.channel_binding(
            tls.choice("channel_binding", &BINDINGS)?.unwrap_or(ChannelBinding::Prefer),
        );
        // A direct handshake leaves no way back to plain text.
        let ways = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
        let ways = &ways[..if policy.mode >= Mode::Require { 2 } else { 1 }];
        common.ssl_negotiation(tls.choice("sslnegotiation", ways)?.unwrap_or_default());
        let tls = MakeRustlsConnect::new(tls.client(&policy)?);
        Ok(Self { name, hosts: each_host(&whole, &common)?, policy, tls })
    }
}

fn each_host(
    whole: &tokio_postgres::Config,
    common: &tokio_postgres::Config,
) -> Result<Vec<tokio_postgres::Config>> {
    let (names, addresses, ports) = (whole.get_hosts(), whole.get_hostaddrs(), whole.get_ports());
    let count = names.len().max(addresses.len());
    let fits = |length: usize| length == 0 || length == count;
    if !fits(names.len()) || !fits(addresses.len()) || !fits(ports.len()) && ports.len() > 1 {
        return Err(Error::config("sink: the URL's hosts, addresses and ports differ in number"));
    }
    let host = |index: usize| {
        let mut host = common.clone();
        match names.get(index) {
            Some(Host::Tcp(name)) => host.host(name),
            #[cfg(unix)]
            Some(Host::Unix(path)) => host.host_path(path),
            // The driver makes no handshake without a name.
            None => host.host(addresses[index].to_string()),
        };
        addresses.get(index).into_iter().for_each(|&address| _ = host.hostaddr(address));
        host.port(ports.get(index).or(ports.first()).copied().unwrap_or(5432));
        if count > 1 {
            host.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        host
    };
    Ok((0..count).map(host).collect())
}

/// One of libpq's options as the driver spells it, or `None` if it asks for what holds anyway.
fn for_driver(name: &str, value: &str) -> Result<Option<String>> {
    let option = match (name, value) {
        ("target_session_attrs", "primary") => "target_session_attrs=read-write".into(),
        ("target_session_attrs", "standby" | "prefer-standby") => {
            return Err(Error::config("sink: target_session_attrs must lead to the primary"));
        }
        ("keepalives_count", _) => format!("keepalives_retries={value}"),
        ("sslcompression", "0") | ("client_encoding" | "fallback_application_name", _) => {
            return Ok(None);
        }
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
