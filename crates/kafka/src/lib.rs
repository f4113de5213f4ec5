//! Kafka, for the cluster's journal and for topics as input. Every call here may block.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod group;
pub mod member;
mod partition;
mod reader;
mod readers;
mod reclaim;
mod settings;
pub mod source;
mod stoppage;
mod topic;

use std::{
    error::Error as _,
    fmt,
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_engine::{Holder, Host, Reserved};
use coalescer_model::{Config, Error, Result};
use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    error::{KafkaError, RDKafkaErrorCode},
};

use self::settings::Settings;
pub use self::{
    group::{Group, Release},
    partition::JournalPartition,
    reader::{Reader, Shape},
    topic::JournalTopic,
};

/// How long one request to a broker may take.
const TIMEOUT: Duration = Duration::from_secs(5);
/// librdkafka repeats a complaint that still holds every 30 s.
const COMPLAINT_HOLDS: Duration = Duration::from_secs(40);

/// A topic, its consumer group, and how to reach its brokers.
#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub group: String,
    settings: Settings,
    trouble: Trouble,
}

/// What librdkafka has last complained of. Its calls themselves only time out.
#[derive(Clone, Default)]
struct Trouble(Arc<Mutex<Option<(Instant, String)>>>);

impl ClientContext for Trouble {
    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::*;
        let advice = match code(&error) {
            // The first says nothing new, and the calls that meet the others get their codes.
            Some(AllBrokersDown | GroupAuthorizationFailed | TopicAuthorizationFailed) => return,
            Some(Authentication | SSL) => "; check [kafka]",
            _ => "",
        };
        *self.0.lock() = Some((Instant::now(), format!(" (last error: {reason}){advice}")));
    }
}

/// What the clients of a cluster's member or of a source take, with their queues.
fn reserve_for_clients(host: &Host) -> Reserved {
    let mut reserved = host.memory.account.open(Holder::Kafka);
    reserved.resize((host.settings.max_memory / 8 * 3).min(28 << 20));
    reserved
}

fn code(error: &KafkaError) -> Option<RDKafkaErrorCode> {
    match error {
        KafkaError::AdminOp(code) => Some(*code),
        error => error.rdkafka_error_code(),
    }
}

fn is_denial(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        code(error),
        Some(TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed)
    )
}

/// Whether waiting will not mend it. To callers, a right that Kafka denies is just an outage.
pub fn needs_person(error: &Error) -> bool {
    error.retry_after().is_none()
        || error.source().and_then(|cause| cause.downcast_ref()).is_some_and(is_denial)
}

impl Topic {
    pub fn journal(url: &str, config: &Config) -> Result<Self> {
        Self::new(url, config, |name| format!("coalescer-{name}"))
    }

    /// `store` is the name of the store that its events go to.
    pub fn source(url: &str, config: &Config, store: &str) -> Result<Self> {
        let store = xxhash_rust::xxh3::xxh3_64(store.as_bytes()) as u32;
        let given = config.kafka.source_group.clone();
        let group = |name: &str| given.unwrap_or(format!("coalescer-source-{name}-{store:08x}"));
        Self::new(url, config, group)
    }

    fn new(url: &str, config: &Config, group: impl FnOnce(&str) -> String) -> Result<Self> {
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
        let settings = Settings::new(brokers, &config.kafka)?;
        Ok(Self { name: name.into(), group: group(name), settings, trouble: Trouble::default() })
    }

    fn client<C: ClientContext, T: FromClientConfigAndContext<C> + Send + 'static>(
        &self,
        context: C,
        settings: &[(&str, &str)],
    ) -> Result<Detached<T>> {
        let mut config = self.settings.with(settings);
        if config.get("debug").is_some() {
            config.set_log_level(RDKafkaLogLevel::Debug);
        }
        match config.create_with_context(context) {
            Ok(client) => Ok(Detached(vec![client])),
            // Its message quotes the value, which may be a password.
            Err(KafkaError::ClientConfig(_, _, key, _)) => {
                Err(Error::config(format_args!("kafka: {key} is unknown, or has a wrong value")))
            }
            Err(error) => Err(Error::config(format_args!("kafka: {error}"))),
        }
    }

    /// For a call that takes this right on the topic.
    fn refused(&self, right: &str, error: KafkaError) -> Error {
        let what = match code(&error) {
            Some(RDKafkaErrorCode::GroupAuthorizationFailed) => {
                format!("Read on the group {}", self.group)
            }
            _ if is_denial(&error) => format!("{right} on the topic {}", self.name),
            Some(code) => return self.failed(code),
            None => return self.failed(error),
        };
        Error::unavailable(format_args!("Kafka's ACLs deny this login {what}")).caused_by(error)
    }

    fn failed(&self, cause: impl fmt::Display) -> Error {
        let complaint = self.trouble.0.lock().clone().filter(|it| it.0.elapsed() < COMPLAINT_HOLDS);
        let complaint = complaint.map(|it| it.1).unwrap_or_default();
        Error::unavailable(format_args!("Kafka topic {}: {cause}{complaint}", self.name))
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
