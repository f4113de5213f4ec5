//! Which rows of the outbox to read next.
//!
//! Reading from the start would walk all dead rows that a long transaction keeps from vacuum. But
//! ids commit out of order, so each id that was passed without a row stays a *gap* until no
//! transaction can fill it. A record that cannot be written is *held*: its rows are passed by, and
//! only its first is tried again. Once that goes through, the rest are read anew.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use coalescer_model::{Key, Ranges, RecordId, Text, sink::outbox::LAST_ID};

/// Past this, neighbouring gaps become one.
const MOST_GAPS: usize = 2000;
/// Past this, whole tables are held.
const MOST_HELD: usize = 10_000;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A table, or one record of it.
pub type Subject = (Text, Option<Key>);

pub struct Hold {
    first: u64,
    pause: Duration,
    due: Instant,
    pub since: Instant,
    /// What the store has said. It is empty if the record waits for another, and `None` if it
    /// merely awaits its turn.
    pub why: Option<String>,
}

/// The gaps up to `top` can be filled only by these transactions.
pub struct Mark {
    pub top: u64,
    pub at: Instant,
    pub writers: Option<Vec<String>>,
}

#[derive(Default)]
pub struct Cursor {
    /// The highest id that was seen.
    top: u64,
    /// Reading goes on after this, which is below `top` while rows are read anew.
    after: u64,
    gaps: Ranges,
    pub mark: Option<Mark>,
    pub held: HashMap<Subject, Hold>,
    /// Those whose rows are being read anew.
    released: HashSet<Subject>,
}

fn subjects(record: &RecordId) -> [Subject; 2] {
    [Some(record.key.clone()), None].map(|key| (record.table.clone(), key))
}

impl Cursor {
    pub fn wanted(&self, now: Instant) -> Ranges {
        let mut wanted = self.gaps.clone();
        self.held
            .values()
            .filter(|it| it.due <= now)
            .for_each(|it| wanted.insert(it.first, it.first));
        wanted.insert(self.after + 1, LAST_ID);
        wanted
    }

    /// Takes the ids that a read gave. It has seen all rows up to `reached`.
    pub fn advance(&mut self, ids: &Ranges, reached: u64) {
        if let Some(&(_, last)) = ids.as_slice().last().filter(|it| it.1 > self.top) {
            self.gaps.insert(self.top + 1, last);
            self.top = last;
        }
        self.gaps = self.gaps.without(ids);
        self.after = self.after.max(reached.min(self.top));
        if self.after == self.top {
            self.released.clear();
        }
        let is_settled =
            |it: &mut Mark| it.top <= reached && it.writers.as_ref().is_some_and(Vec::is_empty);
        if let Some(mark) = self.mark.take_if(is_settled) {
            self.gaps = self.gaps.without(&Ranges::of(0, mark.top));
        }
        if self.gaps.as_slice().len() > MOST_GAPS {
            let mut between =
                Vec::from_iter(self.gaps.as_slice().windows(2).map(|it| (it[0].1, it[1].0)));
            between.sort_by_key(|(first, last)| last - first);
            between.truncate(between.len() - MOST_GAPS / 2);
            between.into_iter().for_each(|(first, last)| self.gaps.insert(first, last));
        }
    }

    /// The gaps whose writers are to be asked for, if any.
    pub fn unsettled(&mut self, now: Instant, blind_time: Duration) -> Option<Ranges> {
        let top = self.top;
        if self.gaps.is_empty() {
            self.mark = None;
            return None;
        }
        let mark = self.mark.get_or_insert(Mark { top, at: now, writers: None });
        let gaps = self.gaps.without(&Ranges::of(mark.top + 1, LAST_ID));
        if gaps.is_empty() {
            self.mark = None;
            return None;
        }
        (now >= mark.at + blind_time).then_some(gaps)
    }

    pub fn note_writers(&mut self, open: Vec<String>) {
        if let Some(mark) = &mut self.mark {
            mark.writers.get_or_insert_with(|| open.clone()).retain(|it| open.contains(it));
        }
    }

    /// Whether a row with this id would be read by now, or else is held.
    pub fn expects(&self, id: u64) -> bool {
        id > self.after || self.gaps.contains(id) || self.held.values().any(|it| it.first <= id)
    }

    pub fn admits(&mut self, record: &RecordId, id: u64, now: Instant) -> bool {
        if self.held.is_empty() {
            return true;
        }
        let subject = subjects(record).into_iter().find(|it| self.held.contains_key(it));
        let Some(hold) = subject.and_then(|it| self.held.get_mut(&it)) else { return true };
        if id < hold.first {
            // The row that was to be tried must not pass this one.
            (hold.first, hold.due) = (id, now + Duration::from_micros(1));
        }
        id == hold.first && hold.due <= now
    }

    /// The record's rows from `first` on were not written in the turn that began at `now`.
    pub fn hold(&mut self, record: &RecordId, first: u64, why: Option<String>, now: Instant) {
        let [own, table] = subjects(record);
        let is_crowded = self.held.len() >= MOST_HELD || self.held.contains_key(&table);
        let subject = if is_crowded && !self.held.contains_key(&own) { table } else { own };
        if self.released.remove(&subject) && self.released.is_empty() {
            self.after = self.top;
        }
        let new = Hold { first, pause: Duration::ZERO, due: now, since: now, why: None };
        let hold = self.held.entry(subject).or_insert(new);
        if why.is_some() && hold.due <= now {
            hold.pause = (2 * hold.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
        (hold.first, hold.why) = (hold.first.min(first), why);
        hold.due = now + hold.pause.max(Duration::from_micros(1));
    }

    /// Ends the holds that were due in this turn, and that it has not renewed.
    pub fn release(&mut self, reached: u64, now: Instant) {
        for (subject, hold) in self.held.extract_if(|_, it| it.due <= now && it.first <= reached) {
            self.after = self.after.min(hold.first - 1);
            self.released.insert(subject);
        }
    }

    /// Whether the next turn has work that is known already.
    pub fn is_behind(&self) -> bool {
        self.after < self.top || self.held.values().any(|it| it.pause.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Transactions commit late or roll back, and records are locked for a while.
    #[test]
    fn no_row_is_skipped_and_none_passes_an_earlier_one_of_its_record() {
        for seed in 0..300 {
            let (mut rng, mut cursor, mut now) =
                (fastrand::Rng::with_seed(seed), Cursor::default(), Instant::now());
            let (mut table, mut open, mut last) = (BTreeMap::new(), Vec::<(u64, i64)>::new(), 0);
            let mut locked = [false; 4];
            for turn in 0..400 {
                let is_calm = turn >= 200;
                for _ in 0..if is_calm { 0 } else { rng.u8(..6) } {
                    last += 1;
                    open.push((last, rng.i64(0..4)));
                }
                let ended = Vec::from_iter(open.extract_if(.., |_| is_calm || rng.u8(..3) == 0));
                table.extend(ended.into_iter().filter(|_| rng.u8(..5) > 0));
                locked.iter_mut().for_each(|it| *it = !is_calm && *it ^ (rng.u8(..8) == 0));
                now += Duration::from_millis(50);

                let wanted = cursor.wanted(now);
                let page =
                    table.iter().map(|(id, key)| (*id, *key)).filter(|it| wanted.contains(it.0));
                let page = Vec::from_iter(page.take(7));
                let reached = page.get(6).map_or(LAST_ID, |it| it.0);
                let mut ids = Ranges::default();
                page.iter().for_each(|it| ids.insert(it.0, it.0));
                cursor.advance(&ids, reached);
                let record = |key| RecordId::new("t", key);
                let page = Vec::from_iter(
                    page.into_iter().filter(|it| cursor.admits(&record(it.1), it.0, now)),
                );
                for (id, key) in page {
                    if locked[key as usize] {
                        cursor.hold(&record(key), id, Some("busy".into()), now);
                    } else {
                        assert_eq!(
                            table.iter().find(|it| *it.1 == key),
                            Some((&id, &key)),
                            "seed {seed}"
                        );
                        table.remove(&id);
                    }
                }
                cursor.release(reached, now);
                if cursor.unsettled(now, Duration::ZERO).is_some() {
                    cursor.note_writers(open.iter().map(|it| it.0.to_string()).collect());
                }
            }
            assert!(
                table.is_empty() && cursor.gaps.is_empty() && cursor.held.is_empty(),
                "seed {seed}"
            );
        }
    }
}
