//! libpq's options for TLS, from the URL, the environment and `~/.postgresql`.

use std::{collections::BTreeMap, path::PathBuf};

use coalescer_model::{Error, Result, config::Tls};
use rustls::{
    ClientConfig,
    version::{TLS12, TLS13},
};

use super::trust;
use crate::server::tls::{Mode, Policy, Wish};

/// Each option, with the variable that stands in for it.
const OPTIONS: [(&str, &str); 16] = [
    ("sslmode", "PGSSLMODE"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
];

const MODES: [(&str, Mode); 6] = [
    ("disable", Mode::Disable),
    ("allow", Mode::Allow),
    ("prefer", Mode::Prefer),
    ("require", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];

/// The values that were given, by option.
#[derive(Default)]
pub struct Options {
    url: BTreeMap<&'static str, String>,
    environment: BTreeMap<&'static str, String>,
}

/// The file where libpq looks if none is named.
fn usual(name: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".postgresql").join(name))
}

impl Options {
    pub fn from_environment() -> Self {
        let given = |(name, variable)| Some((name, std::env::var(variable).ok()?));
        let environment = OPTIONS.into_iter().filter_map(given).filter(|it| !it.1.is_empty());
        Self { url: BTreeMap::new(), environment: environment.collect() }
    }

    /// Takes an option of the URL, if it is one of these.
    pub fn take(&mut self, name: &str, value: &str) -> bool {
        let option = OPTIONS.iter().find(|(option, _)| *option == name);
        option.map(|(option, _)| self.url.insert(option, value.into())).is_some()
    }

    /// What the option's value means, among the values that can be honoured.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.url.get(name).or(self.environment.get(name)) else {
            return Ok(None);
        };
        let choice = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(value));
        choice.map(|&(_, meaning)| Some(meaning)).ok_or_else(|| {
            let variable = OPTIONS.iter().find(|it| it.0 == name && !self.url.contains_key(name));
            let what = variable.map_or(format!("the URL's option {name:?}"), |it| it.1.into());
            Error::config(format_args!("sink: {what} is not supported, or not with that value"))
        })
    }

    pub fn policy(&self, sink_tls: &Tls) -> Result<Policy> {
        self.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
        for name in ["sslcrldir", "require_auth", "requirepeer"] {
            self.choice::<()>(name, &[])?;
        }
        let is_required = self.choice("requiressl", &[("0", false), ("1", true)])? == Some(true);
        let mode = self.choice("sslmode", &MODES)?.or(is_required.then_some(Mode::Require));
        if mode.is_none() && std::env::var_os("PGSERVICE").is_some_and(|it| !it.is_empty()) {
            return Err(Error::config(
                "sink: PGSERVICE may ask for TLS, but no service file is read; give the URL an sslmode",
            ));
        }
        let wish = |given: &BTreeMap<_, String>| {
            let path = |name| given.get(name).filter(|it| !it.is_empty()).map(PathBuf::from);
            let trusts_system = given.get("sslrootcert").is_some_and(|it| it == "system");
            let ca = path("sslrootcert").filter(|_| !trusts_system);
            Wish { mode, files: Tls::new(ca, path("sslcert"), path("sslkey")), trusts_system }
        };
        let (mut url, mut around) = (wish(&self.url), wish(&self.environment));
        url.mode = mode.filter(|_| self.url.contains_key("sslmode"));
        // Like libpq, go on without a file that is missing, unless the mode needs it.
        let Tls { ca, cert, key, .. } = around.files;
        let is_needed = ca.is_some() && mode >= Some(Mode::VerifyCa);
        let ca = ca.or(usual("root.crt").filter(|_| !around.trusts_system));
        around.files = Tls::new(
            ca.filter(|path| is_needed || path.exists()),
            cert.or(usual("postgresql.crt")).filter(|path| path.exists()),
            key.or(usual("postgresql.key")),
        );
        let mut policy = Policy::new(url, sink_tls, around)?;
        if self.choice("sslcertmode", &[("allow", true), ("disable", false)])? == Some(false) {
            (policy.files.cert, policy.files.key) = (None, None);
        }
        Ok(policy)
    }

    pub fn client(&self, policy: &Policy) -> Result<ClientConfig> {
        let numbers = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
        let oldest = self.choice("ssl_min_protocol_version", &numbers)?.unwrap_or(2);
        let newest = self.choice("ssl_max_protocol_version", &numbers[2..])?.unwrap_or(3);
        let versions = [(2, &TLS12), (3, &TLS13)].into_iter();
        let versions = versions.filter(|(number, _)| (oldest..=newest).contains(number));
        let named = self.url.get("sslcrl").or(self.environment.get("sslcrl")).map(PathBuf::from);
        let revocations =
            named.or(usual("root.crl").filter(|it| it.exists() && policy.files.ca.is_some()));
        let versions = Vec::from_iter(versions.map(|(_, version)| version));
        let mut config = trust::client(policy, revocations.as_deref(), &versions)?;
        config.enable_sni = self.choice("sslsni", &[("0", false), ("1", true)])?.unwrap_or(true);
        Ok(config)
    }
}
