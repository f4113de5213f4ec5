//! The topics of a cluster's journal and of a source, and the login's rights on them. No topic is
//! created, no record is written or deleted, and no group is joined.

use coalescer_model::{
    Config, Error, Result,
    sink::{Finding, Severity},
};

type Found = Vec<Result<(Severity, String)>>;

/// This blocks. `store` is the store's name, if the settings make one.
pub fn inspect(config: &Config, store: Option<&str>) -> Vec<Finding> {
    let journal = config.service.journal.iter().map(|url| ("journal", journal(config, url)));
    let source = config.service.source.iter().map(|url| ("source", source(config, url, store)));
    let mut findings = Vec::new();
    for (subject, found) in journal.chain(source) {
        for found in found.unwrap_or_else(|error| vec![Err(error)]) {
            let (severity, message) = found.unwrap_or_else(|it| (Severity::Failure, advise(&it)));
            findings.push(Finding::new(severity, subject, message));
        }
    }
    findings
}

#[cfg(feature = "kafka")]
use built::{advise, journal, source};

#[cfg(feature = "kafka")]
mod built {
    use std::sync::Arc;

    use futures::executor::block_on;

    use coalescer_kafka::{
        Group, JournalPartition, JournalTopic, Reader, Shape, Topic, needs_person,
    };
    use coalescer_model::ErrorKind;

    use super::*;

    pub fn advise(error: &Error) -> String {
        match error.kind() {
            ErrorKind::Unavailable if needs_person(error) => format!("{error}; grant that"),
            ErrorKind::Unavailable => format!(
                "{error}; see that the brokers run, and that the URL and the login are right"
            ),
            _ => error.to_string(),
        }
    }

    /// The summary is left out beside failures, unless it is a risk of its own.
    fn sum_up(summary: (Severity, String), trials: impl IntoIterator<Item = Result<()>>) -> Found {
        let mut found = Found::from_iter(trials.into_iter().filter_map(Result::err).map(Err));
        if found.is_empty() || summary.0 != Severity::Fine {
            found.push(Ok(summary));
        }
        found
    }

    fn has_in_sync(topic: &Topic, &Shape { in_sync, .. }: &Shape, needed: usize) -> Result<()> {
        let name = &topic.name;
        match in_sync >= needed {
            true => Ok(()),
            false => Err(Error::unavailable(format_args!(
                "a partition of {name} has {in_sync} replica(s) in sync, and needs {needed}"
            ))),
        }
    }

    pub fn journal(config: &Config, url: &str) -> Result<Found> {
        coalescer_kafka::member::validate(config)?;
        if config.service.advertise.is_none() && config.service.listen.ip().is_unspecified() {
            return Err(Error::config(
                "give --advertise HOST:PORT, where the other instances reach this one",
            ));
        }
        let topic = Topic::journal(url, config)?;
        let (name, found) = (&topic.name, JournalTopic::find(&topic, config.kafka.shards)?);
        let read = Group::new(&topic)?.try_read();
        let Some(found) = found.map(Arc::new) else {
            let replicas = JournalTopic::try_create(&topic, config.kafka.shards);
            let creates = format!("Kafka answers; the first start creates the topic {name}");
            let summary = match replicas {
                Ok(2) => (Severity::Risk, format!("{creates} on two brokers, {NO_SPARE}")),
                _ => (Severity::Fine, creates),
            };
            return Ok(sum_up(summary, [read, replicas.map(drop)]));
        };
        let (shards, replicas, quorum) = (found.shards, found.shape.replicas, found.quorum);
        let summary = if replicas == 1 {
            let risk = "so it is lost with that broker's disk; use a topic on three brokers";
            (Severity::Risk, format!("the topic {name} has one replica, {risk}"))
        } else if quorum >= replicas {
            (Severity::Risk, format!("the topic {name} has {replicas} replicas, {NO_SPARE}"))
        } else {
            let has = format!("{shards} shards, {replicas} replicas each");
            (Severity::Fine, format!("the topic {name} has {has}, and a write needs {quorum}"))
        };
        let in_sync = has_in_sync(&topic, &found.shape, quorum.min(replicas));
        let delete = block_on(found.try_delete());
        Ok(sum_up(summary, [in_sync, read, JournalPartition::try_write(found), delete]))
    }

    const NO_SPARE: &str = "and a write needs them all, so no broker may fail; use three \
                            replicas, with min.insync.replicas=2";

    pub fn source(config: &Config, url: &str, store: Option<&str>) -> Result<Found> {
        if config.service.journal.as_deref() == Some(url) {
            return Err(Error::config("the source and the journal need a topic each"));
        }
        let topic = Topic::source(url, config, store.unwrap_or_default())?;
        let shape = Reader::new(&topic, 0)?.describe().map_err(|error| match error.kind() {
            ErrorKind::Config => Error::config(format_args!("{error}; create it, or mend the URL")),
            _ => error,
        })?;
        let mut trials = vec![has_in_sync(&topic, &shape, 1)];
        let mut has = format!("the topic {} has {} partition(s)", topic.name, shape.partitions);
        // The group is named after the store.
        if store.is_some() {
            let group = Group::new(&topic)?;
            trials.push(group.try_read().and_then(|()| match config.kafka.adopt_source {
                true => Ok(()),
                false => {
                    block_on(coalescer_kafka::source::check_notes(&topic, &group, shape.partitions))
                }
            }));
            has += &format!(", and is to be read as the group {}", topic.group);
        }
        Ok(sum_up((Severity::Fine, has), trials))
    }
}

#[cfg(not(feature = "kafka"))]
fn advise(error: &Error) -> String {
    error.to_string()
}

#[cfg(not(feature = "kafka"))]
fn journal(_: &Config, _: &str) -> Result<Found> {
    Err(Error::config("this build has no Kafka; build it with --features kafka"))
}

#[cfg(not(feature = "kafka"))]
fn source(config: &Config, url: &str, _: Option<&str>) -> Result<Found> {
    journal(config, url)
}
