//! Deletes the records that neither a takeover nor the history needs. Nothing else bounds the topic.

use std::collections::BTreeMap;

use coalescer_model::{Error, Result};
use rdkafka::{Offset, TopicPartitionList};

use crate::{JournalTopic, TIMEOUT, needs_person, topic::options};

impl JournalTopic {
    /// Never ends. After each try, `report` is told what stands in the way.
    pub async fn reclaim(&self, report: impl Fn(Option<Error>)) {
        loop {
            let offsets = self.needless.offsets.lock().clone();
            report(match offsets.is_empty() {
                true => self.try_delete().await.err().filter(needs_person),
                false => self.delete(&offsets).await.err(),
            });
            let _ = tokio::time::timeout(TIMEOUT, self.needless.has_grown.notified()).await;
        }
    }

    /// Tries the right to delete. No record lies before the offset 0.
    pub async fn try_delete(&self) -> Result<()> {
        self.delete(&[(0, 0)].into()).await
    }

    async fn delete(&self, offsets: &BTreeMap<u16, u64>) -> Result<()> {
        let refused = |error| self.topic.refused("Delete", error);
        let mut list = TopicPartitionList::new();
        for (&partition, &offset) in offsets {
            let offset = Offset::Offset(offset as i64);
            list.add_partition_offset(&self.topic.name, partition.into(), offset)
                .map_err(refused)?;
        }
        let deleted = self.admin.delete_records(&list, &options());
        let (answers, mut outcome) = (deleted.await.map_err(refused)?, Ok(()));
        let mut left = self.needless.offsets.lock();
        for answer in answers.elements() {
            let partition = answer.partition() as u16;
            match answer.error() {
                Ok(()) if left.get(&partition) == offsets.get(&partition) => {
                    left.remove(&partition);
                }
                Ok(()) => {}
                Err(error) => outcome = Err(refused(error)),
            }
        }
        outcome
    }
}
