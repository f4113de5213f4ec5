//! Kafka forgets the notes of a group that has been empty for a week. So the store, which keeps the
//! counts, also notes which journal reads the topic.

use std::time::Duration;

use crate::{Error, Result, Text, Update, Value, engine::Host, kafka::Topic, sink::notes};

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Claim {
    key: String,
    journal: Text,
}

impl Claim {
    /// A topic that is made anew has another id, and nobody has read it.
    pub fn new(Topic { name, group, .. }: &Topic, id: Option<u64>, journal: &Text) -> Self {
        let input = format!("{name} {group}");
        let input = xxhash_rust::xxh3::xxh3_64_with_seed(input.as_bytes(), id.unwrap_or(0));
        Self { key: format!("source:{input:016x}"), journal: journal.clone() }
    }

    /// Says whether the note names this journal now.
    pub async fn make(&self, host: &Host, may_replace: bool) -> Result<bool> {
        // The embedded store lies beside its one journal.
        if host.config.sink.is_none() {
            return Ok(true);
        }
        let (sink, own) = (&*host.sink, Value::from(&*self.journal));
        let make = async {
            let is_own =
                notes::set_if_absent(sink, &*self.key, "reader", own.clone()).await? == own;
            if !is_own && may_replace {
                notes::write(sink, Update::new(notes::id(&*self.key)).set("reader", own)).await?;
            }
            Ok(is_own || may_replace)
        };
        let late = |_| Err(Error::unavailable("it does not answer"));
        let made = tokio::time::timeout(PATIENCE, make).await.unwrap_or_else(late);
        made.map_err(|error| error.context("the store must say which journal reads the topic"))
    }
}
