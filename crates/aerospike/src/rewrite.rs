//! A flush as a read and then a conditional write: for deletes, limits, and what a guard stopped.

use std::collections::{BTreeMap, BTreeSet};

use aerospike::{
    BatchWritePolicy, Bin, CITRUSLEAF_EPOCH_UNIX_SECS, Expiration, GenerationPolicy,
    RecordExistsAction, Value as Stored,
    expressions::{self as exp, Expression},
    operations::{self, Operation},
};
use coalescer_model::{
    Answer, Expiry, Fence, Flush, Millis, Name, Outcome, Patch, Record, Rejection, Value,
    copy::Terms,
    sink::{FENCE_KEPT_SECONDS, Snapshot, holds::is_case},
    timestamp,
};

use crate::{
    fence::FenceBin,
    holds::{self, Decided, HoldsBin},
    limits::LONGEST_TTL_SECONDS,
    native,
    place::{equals, particle},
    value::{decode, encode, size},
};

const MOST_BINS: usize = 32_000;
pub const FOREIGN_TYPE: &str = "it holds a type that this change would not keep";

/// The server keeps a record through the second that its expiry names.
pub fn expiration(deadline: Millis, now: Millis) -> Expiration {
    Expiration::Seconds((deadline / 1000 - now / 1000).clamp(1, LONGEST_TTL_SECONDS) as u32)
}

pub fn expires(record: &aerospike::Record) -> Option<Millis> {
    let last_second = CITRUSLEAF_EPOCH_UNIX_SECS + u64::from(record.expiration());
    (record.expiration() > 0).then_some((last_second as Millis + 1) * 1000)
}

/// The bins whose stored values the patch depends on.
pub fn inputs(patch: &Patch) -> BTreeSet<&Name> {
    let changes = patch.pieces().flat_map(|piece| piece.fields.iter());
    let changed = changes.filter(|(_, change)| !change.is_constant()).map(|(name, _)| name);
    changed.chain(patch.asked_fields()).filter(|_| !patch.delete).collect()
}

fn to_record(bins: BTreeMap<Name, Stored>, deadline: Option<Millis>) -> Record {
    let mut record = Record { deadline, ..Record::default() };
    for (name, value) in bins {
        record.insert(name.to_text(), decode(value, &mut true));
    }
    record
}

/// A record as it was read.
#[derive(Default)]
pub struct Found {
    bins: BTreeMap<Name, Stored>,
    is_gone: bool,
    generation: Option<u32>,
    /// The record's expiry, unless that is only there to clear the fence away.
    deadline: Option<Millis>,
    expires: Option<Millis>,
    fence_bin: FenceBin,
    fence: Fence,
    holds: Option<Vec<u8>>,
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
        let holds = match record.bins.swap_remove(holds::BIN) {
            Some(Stored::Blob(bytes)) => Some(bytes),
            _ => None,
        };
        // Another program may have filled it again, and left the mark.
        let is_gone = fence_bin.is_gone() && record.bins.is_empty();
        let expires = expires(&record);
        Ok(Self {
            is_gone,
            generation: Some(record.generation),
            deadline: expires.filter(|_| !is_gone),
            expires,
            bins: record.bins.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            fence_bin,
            fence,
            holds,
        })
    }

    /// For a record of which only the patch's inputs were read. Stand-ins take the place of the
    /// bins that it replaces, and one under the fence's name, which no field has, of all others.
    pub fn with_unread_bins(mut self, patch: &Patch, fence_bin: &str) -> Self {
        let (read, changes) = (inputs(patch), patch.pieces().flat_map(|piece| piece.fields.iter()));
        let replaced = changes.map(|(name, _)| name).filter(|name| !read.contains(name));
        let names = replaced.cloned().chain([fence_bin.into()]);
        self.bins.extend(names.map(|name| (name, Stored::Bool(true))));
        Self { is_gone: false, deadline: self.expires, ..self }
    }

    pub fn holds(&self) -> coalescer_model::Result<HoldsBin> {
        HoldsBin::parse(self.holds.as_deref())
    }

    /// Decides a flush that is a case.
    pub fn decide(&self, flush: &Flush, terms: Terms) -> Result<Option<Decided>, Outcome> {
        if !is_case(flush, self.holds.is_some()) || self.fence.check(flush).is_some() {
            return Ok(None);
        }
        let mut record = to_record(self.bins.clone(), self.deadline);
        record.expire(terms.now);
        let holds = self.holds().map_err(|error| Outcome::Unavailable(error.to_string()))?;
        holds.decide(flush, Snapshot::new(record, Fence::default()), terms).map(Some)
    }

    pub fn into_snapshot(self) -> Snapshot {
        Snapshot::new(to_record(self.bins, self.deadline), self.fence)
    }

    /// Holds while the fence and the bins that the patch reads stay as they are. `None` if it
    /// depends on more than integers.
    fn inputs_are_unchanged(&self, patch: &Patch, fence_bin: &str) -> Option<Expression> {
        let inputs = inputs(patch);
        let is_timed = patch.pieces().any(|piece| piece.expiry != Expiry::Keep);
        if is_timed || patch.has_premises() || inputs.len() > 64 {
            return None;
        }
        let tests = inputs.into_iter().map(|name| match (self.bins.get(name), &*name.to_text()) {
            (None, bin) => Some(equals(exp::bin_type(bin), particle::NONE)),
            (Some(Stored::Int(number)), bin) => Some(equals(exp::int_bin(bin), *number)),
            _ => None,
        });
        let always = [exp::bool_val(true), self.fence_bin.is_unchanged(fence_bin)];
        tests.chain(always.map(Some)).collect::<Option<_>>().map(exp::and)
    }

    /// The record as far as the patch reads it. A list or map may hold values that we could not
    /// write back, such as GeoJSON. Its change is left to the server, by the operations given.
    fn take_fields(
        &mut self,
        patch: &Patch,
        lives_on: bool,
    ) -> Result<(Record, BTreeMap<Name, Vec<Operation>>), Rejection> {
        let mut record = Record { deadline: self.deadline, ..Record::default() };
        let mut in_place = BTreeMap::new();
        for (name, stored) in std::mem::take(&mut self.bins) {
            let change = patch.fields.get(&name).filter(|it| !patch.delete && !it.is_constant());
            let mut is_exact = true;
            // A stand-in shows whether a bin that the patch does not read survives it.
            let value = change.map_or(Value::Bool(true), |_| decode(stored, &mut is_exact));
            if let Some(change) = change.filter(|_| !is_exact) {
                let operations =
                    native::bin_operations(&name.to_text(), change).filter(|_| lives_on);
                let foreign = || Rejection::new(FOREIGN_TYPE).at(name.clone());
                in_place.insert(name.clone(), operations.ok_or_else(foreign)?);
            }
            record.fields.insert(name, value);
        }
        Ok((record, in_place))
    }

    /// The operations to send under `policy`, which may be none, and the outcome if they succeed.
    pub fn rewrite(
        mut self,
        (flush, case): (&Flush, Option<Decided>),
        rules: &Rules<'_>,
        policy: &mut BatchWritePolicy,
        now: Millis,
    ) -> Result<(Vec<Operation>, Outcome), Rejection> {
        if let Some(outcome) = self.fence.check(flush) {
            return Ok((Vec::new(), outcome));
        }
        let was_alive = self.deadline.map_or(!self.is_gone, |deadline| deadline > now);
        let (given, names) = (
            flush.patch_for(!was_alive || self.generation.is_none(), now),
            Vec::from_iter(self.bins.keys().cloned()),
        );
        let start = |field: &Name| {
            let bin = self.bins.get(field).filter(|_| was_alive && !given.starts_anew());
            Ok(bin.map_or(Value::Null, |bin| decode(bin.clone(), &mut true)))
        };
        let is_stale = given.has_premises() && {
            let mut record = to_record(self.bins.clone(), self.deadline);
            record.expire(now);
            given.is_stale(&record)
        };
        let decide = || match is_stale {
            true => Ok((Patch::default(), Answer::stale())),
            false => given.decide_from(start),
        };
        let (case, holds) = case.map(|it| ((it.patch, it.answer), it.bin)).unzip();
        let decided = case.map(Ok).or_else(|| given.is_judged().then(decide));
        let (decided, answer) = decided.transpose()?.unzip();
        let (patch, answer) = (decided.as_ref().unwrap_or(given), answer.unwrap_or_default());
        if patch.fields.len() > MOST_BINS {
            return Err(Rejection::new(format_args!(
                "Aerospike writes at most {MOST_BINS} bins at once"
            )));
        }
        let inputs_are_unchanged =
            self.inputs_are_unchanged(given, rules.fence_bin).filter(|_| holds.is_none());
        if !patch.delete {
            let sizes = self.bins.values().map(size);
            let (bytes, members) = sizes.fold((0, 0), |all, bin| (all.0 + bin.0, all.1.max(bin.1)));
            flush.report_size(bytes, members);
        }
        let (mut record, mut in_place) =
            self.take_fields(patch, was_alive && !patch.has_lapsed(now))?;
        patch.apply(&mut record, timestamp(now))?;
        flush.report_record(&record, patch);
        let is_gone = record.is_empty() && record.deadline.is_none();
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
            Some(_) if patch.delete && !given.has_premises() && holds.is_none() => {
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
                // A record that has expired and been made anew counts its generations from 1 again.
                policy.filter_expression = Some(self.fence_bin.is_unchanged(rules.fence_bin));
            }
        }
        let fence = self.fence_bin.with(flush, &answer, is_gone, now);
        let outcome = self.fence.insert(flush, answer);
        if is_gone && rules.plain_delete && patch.delete && !given.asks() {
            return Ok((Vec::from_iter(self.generation.map(|_| operations::delete())), outcome));
        }
        let put = |name: &str, value| operations::put(&Bin::new(name, value));
        let is_removed = |name: &&Name| !record.fields.contains_key(name);
        let clears = patch.delete
            || names.iter().filter(is_removed).any(|name| *name.to_text() == *rules.fence_bin);
        let removed = names.iter().filter(is_removed).filter(|_| !clears);
        let changed = record.fields.iter().filter(|(name, _)| patch.fields.get(name).is_some());
        let write = |(name, value): (&Name, &Value)| {
            in_place.remove(name).unwrap_or_else(|| vec![put(&name.to_text(), encode(value))])
        };
        let operations = (clears.then(operations::delete).into_iter())
            .chain(removed.map(|name| put(&name.to_text(), Stored::Nil)))
            .chain(changed.flat_map(write))
            .chain(holds.map(|bin| put(holds::BIN, bin.map_or(Stored::Nil, Stored::Blob))))
            .chain([put(rules.fence_bin, fence)]);
        Ok((operations.collect(), outcome))
    }
}
