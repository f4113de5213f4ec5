//! The fence: a map bin from each writer to `[second, sequence]` of its last flush of the record.
//!
//! A record's next flush is numbered only once its last is settled. So the last stands for all
//! before it, and the highest sequence of its batch does as well as its own. A third item holds the
//! answer to that flush's takes.

use std::collections::BTreeMap;

use aerospike::{
    ListReturnType, MapReturnType, Value as Stored,
    expressions::{self as exp, ExpType, Expression},
    operations::{Operation, cdt_context::ctx_map_key, maps},
};
use coalescer_model::{Answer, Fence, Flush, FlushId, Mark, Millis, sink::FENCE_KEPT_SECONDS};

use crate::{
    place::{SORTED, equals, particle},
    value,
};

/// In place of a writer, marks a record that has no fields, and an expiry only to clear it away.
const GONE: i64 = -1;

fn entry(id: FlushId, answer: Option<&Answer>, now: Millis) -> (Stored, Stored) {
    let items = [now / 1000, id.sequence as i64].map(Stored::Int).into_iter();
    (
        Stored::Int(id.writer as i64),
        Stored::List(items.chain(answer.map(|it| it.to_string().into())).collect()),
    )
}

fn cutoff(now: Millis) -> i64 {
    now / 1000 - FENCE_KEPT_SECONDS
}

/// Holds where the flush is new to a record that is not gone.
pub fn admits(bin: &str, id: FlushId) -> Expression {
    let writer = Stored::Int(id.writer as i64);
    let known = exp::list_val(vec![Stored::Int(GONE), writer.clone()]);
    let known = exp::maps::get_by_key_list(MapReturnType::COUNT, known, exp::map_bin(bin), &[]);
    let last = exp::lists::get_by_index(
        ListReturnType::VALUES,
        ExpType::Int,
        exp::int_val(1),
        exp::map_bin(bin),
        &[ctx_map_key(writer)],
    );
    // Where the record is gone, the count is 2 or the writer's entry is unknown.
    let is_later =
        exp::and(vec![equals(known.clone(), 1), exp::lt(last, exp::int_val(id.sequence as i64))]);
    exp::or(vec![equals(exp::bin_type(bin), particle::NONE), is_later, equals(known, 0)])
}

/// Notes the flush, and forgets writers that have long been silent.
pub fn advance(bin: &str, id: FlushId, now: Millis) -> [Operation; 2] {
    let ((writer, entry), oldest) =
        (entry(id, None, now), Stored::List(vec![Stored::Int(cutoff(now))]));
    [
        maps::put(&SORTED, bin, writer, entry),
        maps::remove_by_value_range(bin, Stored::Nil, oldest, MapReturnType::NONE),
    ]
}

/// A fence bin that was read.
#[derive(Default)]
pub struct FenceBin(BTreeMap<Stored, Stored>);

impl FenceBin {
    /// `None` if the bin holds something else.
    pub fn parse(bin: Option<Stored>) -> Option<(Self, Fence)> {
        let entries = BTreeMap::from_iter(bin.map_or(Ok(Vec::new()), value::entries).ok()?);
        let mut fence = Fence::default();
        for entry in &entries {
            let (Stored::Int(writer), Stored::List(items)) = entry else { return None };
            let [Stored::Int(_), Stored::Int(last), rest @ ..] = &items[..] else { return None };
            let mut mark = Mark::default();
            mark.applied.insert(0, *last as u64);
            if let [Stored::String(answer), ..] = rest {
                mark.answers.insert(*last as u64, Answer::parse(answer)?);
            }
            fence.writers.insert(*writer as u64, mark);
        }
        Some((Self(entries), fence))
    }

    pub fn is_gone(&self) -> bool {
        self.0.contains_key(&Stored::Int(GONE))
    }

    /// Holds while no flush has reached the record since it was read.
    pub fn is_unchanged(&self, bin: &str) -> Expression {
        if self.0.is_empty() {
            return equals(exp::bin_type(bin), particle::NONE);
        }
        exp::eq(exp::map_bin(bin), exp::map_val(self.0.clone()))
    }

    pub fn with(mut self, flush: &Flush, answer: &Answer, is_gone: bool, now: Millis) -> Stored {
        self.0.retain(|writer, entry| {
            let is_old = matches!(entry, Stored::List(items) if items.first() < Some(&Stored::Int(cutoff(now))));
            !is_old && *writer != Stored::Int(GONE)
        });
        self.0.extend(
            is_gone.then(|| entry(FlushId { writer: GONE as u64, sequence: 0 }, None, now)),
        );
        self.0.extend(flush.cancels().map(|id| entry(id, None, now)));
        let answer = (flush.patch().asks() && !flush.is_unfenced()).then_some(answer);
        self.0.extend([entry(flush.id(), answer, now)]);
        Stored::SortedMap(self.0)
    }
}
