//! When a connection uses TLS, and what it checks. libpq and MySQL's client have the same modes.

use std::path::PathBuf;

use coalescer_model::{Error, Result, config::Tls};

/// From the weakest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    /// TLS only if the server refuses a login without it.
    Allow,
    /// TLS if the server offers it.
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Nothing,
    Authority,
    AuthorityAndName,
}

/// What one source of settings asks for.
#[derive(Default)]
pub struct Wish {
    pub mode: Option<Mode>,
    pub files: Tls,
    /// The system's authorities, in place of a file's.
    pub trusts_system: bool,
}

pub struct Policy {
    pub mode: Mode,
    pub check: Check,
    /// A check without `ca` goes by the system's authorities.
    pub files: Tls,
    /// The URL asks for TLS, and may be taken to check more than it does.
    pub deserves_warning: bool,
}

impl Policy {
    /// The URL beats `[sink_tls]`, and both beat the environment.
    pub fn new(url: Wish, sink_tls: &Tls, environment: Wish) -> Result<Self> {
        let has_section = *sink_tls != Tls::default();
        let names_files = has_section || url.trusts_system || url.files != Tls::default();
        let mode = match url.mode.or(environment.mode).unwrap_or(Mode::Prefer) {
            Mode::Disable if url.mode.is_some() && has_section => {
                return Err(Error::config(
                    "sink: the URL turns TLS off, which contradicts [sink_tls]",
                ));
            }
            Mode::Disable if url.mode.is_some() => Mode::Disable,
            // Whoever gives this sink a certificate does not mean it to be optional.
            Mode::Disable | Mode::Allow | Mode::Prefer if names_files => Mode::VerifyFull,
            Mode::Require if has_section => Mode::VerifyFull,
            mode => mode,
        };
        let sources = [&url.files, sink_tls, &environment.files];
        let first =
            |file: fn(&Tls) -> &Option<PathBuf>| sources.iter().find_map(|it| file(it).clone());
        let ca = first(|it| &it.ca).filter(|_| !url.trusts_system);
        let cert = first(|it| &it.cert);
        // A key that merely lies in its usual place needs no certificate.
        let key = first(|it| &it.key)
            .filter(|_| cert.is_some() || url.files.key.is_some() || sink_tls.key.is_some());
        let trusts_system = url.trusts_system || environment.trusts_system;
        let (mode, check) = match (mode, &ca) {
            (Mode::Disable, _) => (mode, Check::Nothing),
            (Mode::VerifyFull, _) => (mode, Check::AuthorityAndName),
            (_, Some(_)) => (mode, Check::Authority),
            // Anyone can get a public authority's certificate for a name of their own.
            _ if trusts_system || mode == Mode::VerifyCa => {
                (Mode::VerifyFull, Check::AuthorityAndName)
            }
            _ => (mode, Check::Nothing),
        };
        let asks = url.mode >= Some(Mode::Require) || names_files && mode != Mode::Disable;
        let files = if mode == Mode::Disable { Tls::default() } else { Tls::new(ca, cert, key) };
        Ok(Self { mode, check, files, deserves_warning: asks && check != Check::AuthorityAndName })
    }

    /// Takes the option that checks everything, as the store's client spells it.
    pub fn warn(&self, strictest: &str) {
        if self.deserves_warning {
            let what = if self.check == Check::Nothing { "" } else { "the host's name in " };
            tracing::warn!(
                "sink: TLS is on, but {what}the server's certificate is not checked; {strictest} checks it"
            );
        }
    }
}
