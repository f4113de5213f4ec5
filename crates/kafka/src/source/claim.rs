//! Kafka forgets the notes of a group that has been empty for a week. So the store, which keeps the
//! counts, also notes which journal reads the topic.

use std::time::Duration;

use coalescer_engine::Host;
use coalescer_ingest::claim::{claim_input, hand_over_input};
use coalescer_model::{Error, Result, Text};

use crate::Topic;

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Claim {
    input: String,
    journal: Text,
}

impl Claim {
    /// A topic that is made anew has another id, and nobody has read it.
    pub fn new(Topic { name, group, .. }: &Topic, id: Option<u64>, journal: &Text) -> Self {
        let input = format!("{name} {group}");
        let input = xxhash_rust::xxh3::xxh3_64_with_seed(input.as_bytes(), id.unwrap_or(0));
        Self { input: format!("kafka:{input:016x}"), journal: journal.clone() }
    }

    /// Says whether the note names this journal now.
    pub async fn make(&self, host: &Host, may_replace: bool) -> Result<bool> {
        let make = async {
            let is_own = *claim_input(host, &self.input, &self.journal).await? == *self.journal;
            if !is_own && may_replace {
                hand_over_input(host, &self.input, &self.journal).await?;
            }
            Ok(is_own || may_replace)
        };
        let late = |_| Err(Error::unavailable("it does not answer"));
        let made = tokio::time::timeout(PATIENCE, make).await.unwrap_or_else(late);
        made.map_err(|error| error.context("the store must say which journal reads the topic"))
    }
}
