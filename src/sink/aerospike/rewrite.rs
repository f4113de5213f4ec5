//! A flush as a read and then a conditional write: for deletes, takes, and what a guard stopped.

use std::collections::BTreeMap;

use aerospike::{
    BatchWritePolicy, Bin, CITRUSLEAF_EPOCH_UNIX_SECS, Expiration, GenerationPolicy,
    RecordExistsAction, Value as Stored,
    expressions::{self as exp, Expression},
    operations::{self, Operation},
};

use super::{
    fence::FenceBin,
    place::{equals, particle},
    value::{decode, encode},
};
use crate::{
    model::{
        Expiry, Fence, Flush, Millis, Name, Outcome, Patch, Record, Rejection, Value, timestamp,
    },
    sink::{Snapshot, support::FENCE_KEPT_SECONDS},
};

const MOST_BINS: usize = 32_000;

/// The server keeps a record through the second that its expiry names.
pub fn expiration(deadline: Millis, now: Millis) -> Expiration {
    Expiration::Seconds((deadline / 1000 - now / 1000).clamp(1, super::LONGEST_TTL_SECONDS) as u32)
}

/// A record as it was read.
#[derive(Default)]
pub struct Found {
    bins: BTreeMap<Name, Stored>,
    is_gone: bool,
    generation: Option<u32>,
    deadline: Option<Millis>,
    fence_bin: FenceBin,
    fence: Fence,
}

pub struct Rules<'a> {
    pub fence_bin: &'a str,
    pub plain_delete: bool,
    pub allows_ttl: bool,
}

impl Found {
    pub fn new(record: Option<aerospike::Record>, fence_bin: &str) -> Result<Self, Rejection> {
        let Some(mut record) = record else { return Ok(Self::default()) };
        let foreign = || {
            Rejection::new(format_args!(
                "the bin {fence_bin:?} holds no fence; set another fence_bin"
            ))
        };
        let (fence_bin, fence) =
            FenceBin::parse(record.bins.swap_remove(fence_bin)).ok_or_else(foreign)?;
        let last_second = CITRUSLEAF_EPOCH_UNIX_SECS + u64::from(record.expiration());
        // Another program may have filled it again, and left the mark.
        let is_gone = fence_bin.is_gone() && record.bins.is_empty();
        Ok(Self {
            is_gone,
            generation: Some(record.generation),
            deadline: (record.expiration() > 0 && !is_gone)
                .then_some((last_second as Millis + 1) * 1000),
            bins: record.bins.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            fence_bin,
            fence,
        })
    }

    pub fn into_snapshot(self) -> Snapshot {
        let mut record = Record { deadline: self.deadline, ..Record::default() };
        self.bins
            .into_iter()
            .for_each(|(name, value)| record.insert(name.to_text(), decode(value, &mut true)));
        Snapshot::new(record, self.fence)
    }

    /// Holds while the fence and the bins that the patch reads stay as they are. `None` if it
    /// depends on more than integers.
    fn inputs_are_unchanged(&self, patch: &Patch, fence_bin: &str) -> Option<Expression> {
        if patch.expiry != Expiry::Keep || patch.fields.len() > 64 {
            return None;
        }
        let inputs = patch.fields.iter().filter(|(_, change)| !change.is_constant());
        let tests = inputs.map(|(name, _)| match (self.bins.get(name), &*name.to_text()) {
            (None, bin) => Some(equals(exp::bin_type(bin), particle::NONE)),
            (Some(Stored::Int(number)), bin) => Some(equals(exp::int_bin(bin), *number)),
            _ => None,
        });
        let always = [exp::bool_val(true), self.fence_bin.is_unchanged(fence_bin)];
        tests.chain(always.map(Some)).collect::<Option<_>>().map(exp::and)
    }

    /// The operations to send under `policy`, which may be none, and the outcome if they succeed.
    pub fn rewrite(
        mut self,
        flush: &Flush,
        rules: &Rules<'_>,
        policy: &mut BatchWritePolicy,
        now: Millis,
    ) -> Result<(Vec<Operation>, Outcome), Rejection> {
        if let Some(outcome) = self.fence.check(flush) {
            return Ok((Vec::new(), outcome));
        }
        let (patch, names) = (flush.patch(), Vec::from_iter(self.bins.keys().cloned()));
        if patch.fields.len() > MOST_BINS {
            return Err(Rejection::new(format_args!(
                "Aerospike writes at most {MOST_BINS} bins at once"
            )));
        }
        let inputs_are_unchanged = self.inputs_are_unchanged(patch, rules.fence_bin);
        let mut record = Record { deadline: self.deadline, ..Record::default() };
        for (name, stored) in self.bins {
            let mut is_exact = true;
            // A stand-in shows whether a bin that the patch does not read survives it.
            let is_read = !patch.delete
                && patch.fields.get(&name).is_some_and(|change| !change.is_constant());
            let value = if is_read { decode(stored, &mut is_exact) } else { Value::Bool(true) };
            if !is_exact {
                return Err(
                    Rejection::new("it holds a type that this change would not keep").at(name)
                );
            }
            record.fields.insert(name, value);
        }
        let answer = patch.apply(&mut record, timestamp(now))?;
        let is_gone = record.is_empty() && record.deadline.is_none();
        let was_alive = self.deadline.map_or(!self.is_gone, |deadline| deadline > now);
        policy.expiration = match (record.deadline, patch.expiry) {
            _ if is_gone && rules.allows_ttl => Expiration::Seconds(FENCE_KEPT_SECONDS as u32),
            (Some(deadline), _) if patch.delete || record.deadline != self.deadline => {
                expiration(deadline, now)
            }
            (None, Expiry::Keep) if !was_alive => Expiration::NamespaceDefault,
            (Some(_), _) | (None, Expiry::Keep) => Expiration::DontUpdate,
            (None, _) => Expiration::Never,
        };
        match self.generation {
            None => policy.record_exists_action = RecordExistsAction::CreateOnly,
            // Outside writers cannot starve a delete: it needs only the fence to stay as it was.
            Some(_) if patch.delete => {
                policy.filter_expression = Some(self.fence_bin.is_unchanged(rules.fence_bin))
            }
            // Nor can they starve a take or a cancel by writing other bins.
            Some(_) if inputs_are_unchanged.is_some() && was_alive && !is_gone => {
                (policy.record_exists_action, policy.filter_expression) =
                    (RecordExistsAction::UpdateOnly, inputs_are_unchanged)
            }
            Some(generation) => {
                policy.record_exists_action = RecordExistsAction::UpdateOnly;
                (policy.generation_policy, policy.generation) =
                    (GenerationPolicy::ExpectGenEqual, generation);
            }
        }
        let fence = self.fence_bin.with(flush, &answer, is_gone, now);
        let outcome = self.fence.insert(flush, answer);
        if is_gone && rules.plain_delete && patch.delete && !patch.asks() {
            return Ok((Vec::from_iter(self.generation.map(|_| operations::delete())), outcome));
        }
        let put = |name: &str, value| operations::put(&Bin::new(name, value));
        let removed =
            names.iter().filter(|name| !patch.delete && !record.fields.contains_key(name));
        let changed = record.fields.iter().filter(|(name, _)| patch.fields.get(name).is_some());
        let operations = (patch.delete.then(operations::delete).into_iter())
            .chain(removed.map(|name| put(&name.to_text(), Stored::Nil)))
            .chain(changed.map(|(name, value)| put(&name.to_text(), encode(value))))
            .chain([put(rules.fence_bin, fence)]);
        Ok((operations.collect(), outcome))
    }
}
