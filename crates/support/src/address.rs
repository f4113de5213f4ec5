//! A store's URL with several hosts: `scheme://user:password@host:port,host:port/path`.

use coalescer_model::{Error, Result, config::Secret};
use percent_encoding::percent_decode_str;
use url::Url;

pub struct Address {
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub hosts: Vec<(String, u16)>,
    pub path: String,
}

impl Address {
    /// Reads what follows the scheme. No error quotes the URL, which may hold a password.
    pub fn parse(url: &str, default_port: u16) -> Result<Self> {
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::config(format_args!("sink: the URL is not valid: {cause}"))
        };
        let (authority, path) = url.split_once('/').unwrap_or((url, ""));
        if path.contains(['@', '?', '#', '/']) {
            return Err(wrong(&"it takes no options, and a password needs percent-encoding"));
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decoded = |text: &str| {
            (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
        };
        let host = |host: &str| {
            let url = Url::parse(&format!("store://{host}")).map_err(|error| wrong(&error))?;
            let name = url.host_str().ok_or_else(|| wrong(&"it has no host"))?;
            Ok((name.trim_matches(['[', ']']).into(), url.port().unwrap_or(default_port)))
        };
        let hosts = hosts.split(',').map(host).collect::<Result<_>>()?;
        Ok(Self {
            user: decoded(user),
            password: decoded(password).map(Secret::from),
            hosts,
            path: path.into(),
        })
    }

    /// In order, so that listing the same seeds differently names the same store.
    pub fn spelled_hosts(&self) -> String {
        let mut hosts =
            Vec::from_iter(self.hosts.iter().map(|(name, port)| format!("{name}:{port}")));
        hosts.sort();
        hosts.join(",")
    }
}
