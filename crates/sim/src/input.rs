//! A file that is read with a position, and resumed from the journal's after each crash.

use coalescer_core::{Now, Origin, Terms, journal::GroupNumber};
use coalescer_model::{RecordId, Update};
use fastrand::Rng;

use crate::{instance::Instance, sabotage::Verdict, store::Store};

const PRODUCER: &str = "file";

/// Each line adds its own number to one of three records.
fn line(number: u64) -> Update {
    Update::new(RecordId::new("input", (number % 3) as i64)).incr("a", number as i64)
}

#[derive(Default)]
pub struct Input {
    /// The batch that is being sent, by its first line and the one after its last.
    batch: (u64, u64),
    /// Where the journal must be before the next batch goes.
    awaited: Option<GroupNumber>,
    /// All lines before this are acknowledged.
    acknowledged: u64,
    shift: u64,
}

impl Input {
    pub fn step(&mut self, instance: &mut Instance, rng: &mut Rng, now: Now) -> Verdict {
        let (first, end) = &mut self.batch;
        match self.awaited {
            Some(position) if position > instance.synced => return Ok(()),
            Some(_) => (*first, self.acknowledged, self.awaited) = (*end, *end, None),
            None => {}
        }
        *end = (*end).max(*first + rng.u64(1..6));
        let origin = Origin {
            producer: PRODUCER.into(),
            sequences: (*first..*end).map(|number| number + self.shift).collect(),
            floor: *first + self.shift,
            position: Some(format!("{first} {end}").into()),
            ..Origin::default()
        };
        let terms = Terms { origin: Some(origin), ..Terms::default() };
        let mut submission = instance.check((*first..*end).map(line), terms, now);
        instance.offer(&mut submission, false, now);
        let mut errors = submission.results.iter().filter_map(|result| result.as_ref().err());
        self.awaited = errors.clone().next().is_none().then_some(submission.position);
        errors
            .find(|error| !error.may_resend())
            .map_or(Ok(()), |error| Err(format!("a line got {error}")))
    }

    fn position(instance: &Instance) -> (u64, u64) {
        let Some((_, position)) = instance.core.view().position(&PRODUCER.into()) else {
            return (0, 0);
        };
        position
            .split_once(' ')
            .map(|(first, end)| (first.parse().unwrap(), end.parse().unwrap()))
            .unwrap()
    }

    pub fn resume(&mut self, instance: &Instance, numbers_anew: bool) -> Verdict {
        (self.batch, self.awaited) = (Self::position(instance), None);
        self.shift += if numbers_anew { 100 } else { 0 };
        let is_kept = self.batch.1 >= self.acknowledged;
        is_kept
            .then_some(())
            .ok_or_else(|| format!("the position has gone back to {:?}", self.batch))
    }

    /// Every line before the last batch counts once, and each of that batch at most once.
    pub fn check(&self, instance: &Instance, store: &Store) -> Verdict {
        let (first, end) = Self::position(instance);
        for key in 0..3 {
            let sum = |end| (0..end).filter(|number| number % 3 == key).sum::<u64>() as i64;
            let found = store.snapshot(&RecordId::new("input", key as i64)).record.int("a");
            // A record's lines are accepted in order.
            if !(first.max(self.acknowledged)..=end).any(|end| sum(end) == found.unwrap_or(0)) {
                return Err(format!("the input's record {key} has {found:?} at {first}..{end}"));
            }
        }
        Ok(())
    }
}
