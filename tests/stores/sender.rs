//! Calls a sink as the coalescer would, for tests of what one call does.

use std::sync::Arc;

use coalescer::{
    ErrorKind, Timestamp, Update,
    sink::{Flush, FlushId, Outcome, Sink},
};

use crate::shared;

pub struct Sender {
    pub sink: Arc<dyn Sink>,
    last: FlushId,
}

impl Sender {
    /// For a store with one fence, or one in each record.
    pub fn new(url: &str, toml: &str) -> Self {
        let sink = coalescer::sink::connect(&shared::config(url, toml).0).unwrap();
        Self { sink, last: FlushId { writer: fastrand::u64(..1 << 62), sequence: 0 } }
    }

    pub fn seal(&mut self, update: Update) -> Flush {
        self.last.sequence += 1;
        let record = update.record().clone();
        Flush::new(self.last, record, update.into_patch(Timestamp::now()).unwrap())
    }

    /// In one call.
    pub async fn send_all(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<Outcome> {
        let flushes = Vec::from_iter(updates.into_iter().map(|update| self.seal(update)));
        self.sink.write(&flushes).await
    }

    pub async fn send(&mut self, update: Update) -> Outcome {
        self.send_all([update]).await.remove(0)
    }
}

/// The start must stop, with all these words in its error.
pub async fn assert_no_start(config: coalescer::Config, words: &[&str]) -> String {
    let error = coalescer::Builder::from(config).open().await.unwrap_err();
    let message = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Config, "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
    message
}

pub fn is_unavailable(outcome: &Outcome, word: &str) -> bool {
    matches!(outcome, Outcome::Unavailable(why) if why.contains(word))
}

pub fn is_rejected(outcome: &Outcome, word: &str) -> bool {
    matches!(outcome, Outcome::Rejected(why) if why.to_string().contains(word))
}
