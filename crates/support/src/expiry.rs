//! Has a store undo the holds that are due. That is safe to repeat, so it needs no journal.

use coalescer_model::{
    Flush, Outcome, RecordId,
    sink::{Sink, holds::expiry},
};
use futures::future::join_all;

/// Gives the records that are to be tried again.
pub async fn expire(sink: &dyn Sink, mut records: Vec<RecordId>) -> Vec<RecordId> {
    records.sort_by_cached_key(|record| sink.node(record));
    let nodes = records.chunk_by(|a, b| sink.node(a) == sink.node(b));
    join_all(nodes.map(|records| expire_on_node(sink, records))).await.concat()
}

async fn expire_on_node(sink: &dyn Sink, records: &[RecordId]) -> Vec<RecordId> {
    let mut left = Vec::new();
    for records in records.chunks(500) {
        let flushes = Vec::from_iter(records.iter().map(|record| expiry(record.clone(), true)));
        for (flush, outcome) in flushes.iter().zip(sink.write(&flushes).await) {
            if !is_over(sink, flush, outcome).await {
                left.push(flush.record().clone());
            }
        }
    }
    left
}

async fn is_over(sink: &dyn Sink, flush: &Flush, outcome: Outcome) -> bool {
    let why = match outcome {
        Outcome::Rejected(why) => why,
        Outcome::Conflict(conflict) => conflict.why,
        other => return other.is_stored(),
    };
    // Left open, it would fail each later limit on its record too.
    let record @ RecordId { table, key, .. } = flush.record();
    let has_ended =
        sink.write(&[expiry(record.clone(), false)]).await.iter().any(Outcome::is_stored);
    if has_ended {
        let why = key.mask_in(&why.to_string());
        tracing::warn!(?table, key = %key.masked(), "the store refuses to undo expired holds, so they stay charged: {why}");
    }
    has_ended
}
