//! Kafka, for the cluster's journal and for topics as input. Every call here may block.

mod group;
mod partition;
mod reader;
mod topic;

use std::{ops::Deref, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext,
    config::FromClientConfigAndContext,
    error::{KafkaError, RDKafkaErrorCode},
};

pub use self::{
    group::{Group, Release},
    partition::{JournalPartition, Stall},
    reader::Reader,
    topic::JournalTopic,
};
use crate::{Error, Result, config};

/// For one request.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A topic, and how to reach its brokers.
#[derive(Clone)]
pub struct Topic {
    pub name: String,
    config: ClientConfig,
    /// What librdkafka has last complained of. Its calls themselves only time out.
    trouble: Trouble,
}

#[derive(Clone, Default)]
struct Trouble(Arc<Mutex<Option<(bool, String)>>>);

impl ClientContext for Trouble {
    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, Authentication, SSL};
        let code = error.rdkafka_error_code();
        if code != Some(AllBrokersDown) {
            *self.0.lock() = Some((matches!(code, Some(Authentication | SSL)), reason.into()));
        }
    }
}

impl Topic {
    pub fn new(url: &str, settings: &config::Kafka) -> Result<Self> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
        };
        let parts = url.strip_prefix("kafka://").and_then(|rest| rest.split_once('/'));
        let parts = parts
            .filter(|(hosts, name)| !hosts.is_empty() && !hosts.contains('@') && is_name(name));
        // What was given may hold a password.
        let wrong = || Error::config("expected kafka://HOST:PORT,…/TOPIC; a login goes in [kafka]");
        let (brokers, name) = parts.ok_or_else(wrong)?;

        let mut config = ClientConfig::new();
        let protocol = match (&settings.username, &settings.tls) {
            (None, None) => "plaintext",
            (None, Some(_)) => "ssl",
            (Some(_), None) => "sasl_plaintext",
            (Some(_), Some(_)) => "sasl_ssl",
        };
        let defaults = [
            ("bootstrap.servers", brokers),
            ("client.id", "coalescer"),
            ("security.protocol", protocol),
            ("socket.nagle.disable", "true"),
            ("socket.keepalive.enable", "true"),
            ("socket.connection.setup.timeout.ms", "3000"),
            ("reconnect.backoff.max.ms", "500"),
            ("retry.backoff.ms", "20"),
            ("retry.backoff.max.ms", "250"),
            ("enable.metrics.push", "false"),
            // The least that brokers allow by default.
            ("session.timeout.ms", "6000"),
            ("heartbeat.interval.ms", "200"),
        ];
        defaults.into_iter().for_each(|(key, value)| _ = config.set(key, value));
        if let Some(username) = &settings.username {
            config.set("sasl.mechanism", settings.mechanism.as_deref().unwrap_or("PLAIN"));
            config.set("sasl.username", username);
            config.set("sasl.password", settings.password.as_ref().map_or("", |it| it.expose()));
        }
        if let Some(tls) = &settings.tls {
            tls.identity()?;
            for (part, path) in [("ca", &tls.ca), ("certificate", &tls.cert), ("key", &tls.key)] {
                let key = format!("ssl.{part}.location");
                path.iter().for_each(|path| _ = config.set(&key, path.to_string_lossy()));
            }
        }
        settings.properties.iter().for_each(|(key, value)| _ = config.set(key, value.expose()));
        config.set("allow.auto.create.topics", "false");
        Ok(Self { name: name.into(), config, trouble: Trouble::default() })
    }

    /// A client with these settings, which outrank the user's.
    fn client<C: ClientContext, T: FromClientConfigAndContext<C> + Send + 'static>(
        &self,
        context: C,
        settings: &[(&str, &str)],
    ) -> Result<Detached<T>> {
        let mut config = self.config.clone();
        settings.iter().for_each(|&(key, value)| _ = config.set(key, value));
        match config.create_with_context(context) {
            Ok(client) => Ok(Detached(vec![client])),
            // Its message quotes the value, which may be a password.
            Err(KafkaError::ClientConfig(_, _, key, _)) => {
                Err(Error::config(format_args!("kafka: {key} is unknown, or has a wrong value")))
            }
            Err(error) => Err(Error::config(format_args!("kafka: {error}"))),
        }
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        let (is_login, more) = self.trouble.0.lock().clone().unwrap_or_default();
        let more = if more.is_empty() { more } else { format!(" (last error: {more})") };
        let message = format!("Kafka topic {}: {cause}{more}", self.name);
        if is_login {
            Error::unavailable(message + "; check [kafka]")
        } else {
            Error::unavailable(message)
        }
    }
}

/// Closing a client can wait for brokers that are gone, so it has a thread of its own for that.
struct Detached<T: Send + 'static>(Vec<T>);

impl<T: Send + 'static> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0[0]
    }
}

impl<T: Send + 'static> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = std::mem::take(&mut self.0);
        let _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}
