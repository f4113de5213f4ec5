//! How far a partition has been read, and the numbers of its updates.

use coalescer_engine::Origin;
use coalescer_ingest::MOST_RULES;
use coalescer_model::{Error, Result, Text};
use serde::{Deserialize, Serialize};

/// Kept as JSON. A later version gives it members that this one refuses.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadOffset {
    /// All before this offset is dealt with.
    pub next: u64,
    /// The offset and the hash of the last record before it.
    pub last: Option<(u64, u64)>,
    /// The numbers that earlier topics of this name have used up.
    base: u64,
    /// A hash of the other journal's note that it went on from, so that two readers do that once.
    pub adopted: u64,
    /// A hash of the topic's id. The first version lacks it, and so do brokers without ids.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic: Option<u64>,
}

impl ReadOffset {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|_| Error::config("a later release has read this topic"))
    }

    /// It follows from the offset alone, so any two readers agree, whatever their batches.
    pub fn number(&self, offset: u64, rule: usize) -> u64 {
        1 + self.base + offset * MOST_RULES as u64 + rule as u64
    }

    /// At an offset whose numbers must be new, though the offset may not be.
    pub fn anew(&self, next: u64) -> Self {
        // A batch that was under way may have used numbers far beyond the position.
        Self { next, last: None, base: self.number(self.next + (1 << 32), 0), ..*self }
    }

    pub fn origin(&self, producer: &Text, sequences: Vec<u64>) -> Origin {
        let position = serde_json::to_string(self).ok().map(Into::into);
        let floor = self.number(self.next, 0);
        Origin { producer: producer.clone(), sequences, floor, position, ..Origin::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stored_version_opens() -> Result<()> {
        let first = r#"{"next":8,"last":[7,99],"base":3,"adopted":5}"#;
        let second = r#"{"next":8,"last":[7,99],"base":3,"adopted":5,"topic":42}"#;
        let position =
            ReadOffset { next: 8, last: Some((7, 99)), base: 3, adopted: 5, topic: None };
        assert!(ReadOffset::parse(first)? == position);
        assert!(ReadOffset::parse(second)? == ReadOffset { topic: Some(42), ..position });
        Ok(())
    }
}
