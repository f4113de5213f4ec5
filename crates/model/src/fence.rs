//! What a store keeps in order to recognise a flush that it has applied.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{Answer, Flush, FlushId, Outcome, Ranges};

/// The flushes that a store has applied.
///
/// A writer numbers its flushes without gaps, and each number is in the end applied or
/// cancelled. So the fence holds one range per writer, plus one for each flush still under way.
/// Store it in the same atomic step as the records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    #[doc(hidden)]
    pub writers: BTreeMap<u64, Mark>,
}

/// One writer's part of a fence.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub applied: Ranges,
    /// Kept until a later flush says that the writer has journaled them.
    pub answers: BTreeMap<u64, Answer>,
}

impl Fence {
    /// Whether this flush was applied or cancelled.
    pub fn covers(&self, id: FlushId) -> bool {
        self.writers.get(&id.writer).is_some_and(|mark| mark.applied.contains(id.sequence))
    }

    /// The writers that it holds.
    pub fn writers(&self) -> impl Iterator<Item = u64> {
        self.writers.keys().copied()
    }

    /// Takes out one writer's part, to be stored by itself or dropped.
    ///
    /// Each start adds a writer, so drop those that have sent nothing for
    /// [`FENCE_HORIZON`](crate::sink::FENCE_HORIZON) and a day.
    pub fn split_off(&mut self, writer: u64) -> Self {
        Self { writers: self.writers.remove_entry(&writer).into_iter().collect() }
    }

    /// Adds the writers of another, in place of any that it has of them.
    pub fn join(&mut self, other: Self) {
        self.writers.extend(other.writers);
    }

    /// The highest sequence number that it covers of this writer, or 0.
    #[doc(hidden)]
    pub fn last(&self, writer: u64) -> u64 {
        let last = self.writers.get(&writer).and_then(|mark| mark.applied.as_slice().last());
        last.map_or(0, |&(_, last)| last)
    }

    /// The outcome for a flush that must not be applied, or `None` for one that is new.
    pub fn check(&self, flush: &Flush) -> Option<Outcome> {
        let id = flush.id();
        if flush.is_unfenced() {
            return None;
        } else if self.covers(id) {
            let answer =
                self.writers.get(&id.writer).and_then(|mark| mark.answers.get(&id.sequence));
            return Some(answer.cloned().map_or(Outcome::Applied, Outcome::Answered));
        }
        flush.cancels().filter(|&id| self.covers(id)).map(|_| Outcome::TooLate)
    }

    /// Notes that a flush is applied, with what [`Patch::apply`](super::Patch::apply) gave, and
    /// returns its outcome.
    pub fn insert(&mut self, flush: &Flush, answer: Answer) -> Outcome {
        if flush.is_unfenced() {
            return Outcome::Applied;
        }
        if let Some(id) = flush.cancels() {
            self.writers.entry(id.writer).or_default().applied.insert(id.sequence, id.sequence);
        }
        let FlushId { writer, sequence } = flush.id();
        let mark = self.writers.entry(writer).or_default();
        mark.applied.insert(sequence, sequence);
        flush.releases().iter().for_each(|released| drop(mark.answers.remove(released)));
        if !flush.patch().asks() && !answer.is_missing() {
            return Outcome::Applied;
        }
        mark.answers.insert(sequence, answer.clone());
        Outcome::Answered(answer)
    }
}

impl Mark {
    /// Reads the form that `Display` gives.
    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines();
        let answer = |line: &str| {
            let (sequence, answer) = line.split_once(' ')?;
            Some((sequence.parse().ok()?, Answer::parse(answer)?))
        };
        let applied = Ranges::parse(lines.next().unwrap_or_default())?;
        Some(Self { applied, answers: lines.map(answer).collect::<Option<_>>()? })
    }
}

/// The ranges, then a line such as `17 {"stock":5}` for each answer.
impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.applied.fmt(f)?;
        self.answers.iter().try_for_each(|(sequence, answer)| write!(f, "\n{sequence} {answer}"))
    }
}
