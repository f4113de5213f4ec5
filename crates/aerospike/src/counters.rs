//! The short way for a plain increment: Aerospike's own `add`, behind a filter that the whole batch
//! shares. Where the filter fails, the flush goes the general way.

use std::collections::HashMap;

use aerospike::{
    BatchOperation, BatchWritePolicy, Bin, Key, Value as Stored,
    expressions::{self as exp, Expression},
    operations::{self, Operation},
};
use coalescer_model::{Flush, FlushId, Millis, Name};

use crate::{fence, place::BinPath};

/// `add` wraps, but not where both numbers are below this.
const SAFE: i64 = 1 << 62;

pub struct Counters<'a> {
    fence_bin: &'a str,
    /// The lowest id of the batch's first writer, and the operations that note its highest.
    span: Option<(FlushId, [Operation; 2])>,
    filters: HashMap<Name, Option<Expression>, foldhash::fast::RandomState>,
}

impl<'a> Counters<'a> {
    pub fn new(fence_bin: &'a str, flushes: &[Flush], now: Millis) -> Self {
        let ids = flushes.iter().map(Flush::id).filter(|id| id.writer == flushes[0].id().writer);
        let span = ids.clone().min().zip(ids.max().map(|id| fence::advance(fence_bin, id, now)));
        Self { fence_bin, span, filters: HashMap::default() }
    }

    pub fn write(
        &mut self,
        flush: &Flush,
        key: &Key,
        policy: impl FnOnce() -> BatchWritePolicy,
    ) -> Option<BatchOperation> {
        let (field, by) = flush.patch().as_count().filter(|(_, by)| (-SAFE..SAFE).contains(by))?;
        let (lowest, notes) = self.span.as_ref().filter(|it| it.0.writer == flush.id().writer)?;
        let bin = field.to_text();
        let filter = self.filters.entry(field.clone()).or_insert_with(|| {
            let stored = || exp::int_bin(&*bin);
            let is_safe = exp::and(vec![
                exp::gt(stored(), exp::int_val(-SAFE)),
                exp::lt(stored(), exp::int_val(SAFE)),
            ]);
            let fits = exp::or(vec![BinPath::bin(&bin).is_missing(), is_safe]);
            let filter = exp::and(vec![fence::admits(self.fence_bin, *lowest), fits]);
            // Packed, it is quick to copy and to compare.
            exp::from_base64(&filter.base64().ok()?).ok()
        });
        let policy = BatchWritePolicy { filter_expression: Some(filter.clone()?), ..policy() };
        let add = operations::add(&Bin::new(&*bin, Stored::Int(by)));
        let operations: Vec<_> = [add].into_iter().chain(notes.iter().cloned()).collect();
        Some(BatchOperation::write(&policy, key.clone(), operations))
    }
}
