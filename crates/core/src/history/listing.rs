//! A page of the history: the updates that a filter wants, each with what became of it.
//!
//! What became of an update is journaled later, so the reading goes on past the page's end until
//! the flushes of all its updates are settled.

use std::{
    collections::{BTreeSet, HashMap},
    ops::{ControlFlow, RangeInclusive},
};

use coalescer_model::{Millis, Patch, RecordId, Result, Text, layouts};

use crate::{
    division::Stretch,
    journal::{Entry, Fate, History, Offset, Updates},
};

/// A page ends after this much of the log, however little it holds, so that no call takes long.
const SCANNED_BYTES: usize = 64 << 20;
/// The caller of a program that has embedded the coalescer.
const EMBEDDED: &str = "embedded";

pub struct Filter<'a> {
    pub record: &'a dyn Fn(&RecordId) -> bool,
    pub times: RangeInclusive<Millis>,
    pub caller: Option<&'a str>,
}

/// An update's place in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub group: Offset,
    /// How many updates of the group come before it.
    pub update: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Stored,
    Denied,
    Rejected,
    Missing,
    Unknown,
}

pub struct Event {
    pub position: Position,
    pub time: Millis,
    pub caller: Text,
    pub record: RecordId,
    pub patch: Patch,
    pub state: State,
}

#[derive(Default)]
pub struct Listing {
    pub events: Vec<Event>,
    /// Where the next page starts.
    pub next: Position,
    /// The time that this page has reached, unless it is the last.
    pub reached: Option<Millis>,
}

/// The events of one record whose fate is open, by their places in the page.
#[derive(Default)]
struct Followed {
    /// Each with its number among `seen`.
    open: Vec<(usize, u32)>,
    seen: u32,
    /// Each with how many updates of its flush follow it.
    sealed: Vec<(usize, u32)>,
}

struct Reader<'a> {
    filter: &'a Filter<'a>,
    listing: Listing,
    followed: HashMap<RecordId, Followed, foldhash::fast::RandomState>,
    from: Position,
    room: usize,
    scanned: usize,
    at: Position,
    time: Millis,
    caller: Text,
}

fn first_time(group: &[u8]) -> Millis {
    match Entry::all_in(group).next() {
        Some(Entry::Clock { now, .. }) => now,
        _ => Millis::MIN,
    }
}

impl Listing {
    /// A page that weighs about `bytes`. It blocks.
    pub fn read(
        history: &dyn History,
        from: Position,
        filter: &Filter<'_>,
        bytes: usize,
    ) -> Result<Self> {
        let mut reader = Reader {
            filter,
            listing: Self { next: from, ..Self::default() },
            followed: HashMap::default(),
            from,
            room: bytes,
            scanned: 0,
            at: from,
            time: 0,
            caller: Text::default(),
        };
        history.read(from.group, &mut |offset, group| reader.group(offset, group))?;
        Ok(reader.listing)
    }

    /// The last group from `from` on that began before this time.
    pub fn find(history: &dyn History, mut from: Offset, time: Millis) -> Result<Position> {
        history.read(from, &mut |offset, group| {
            if first_time(group) >= time {
                return ControlFlow::Break(());
            }
            from = offset;
            ControlFlow::Continue(())
        })?;
        Ok(Position { group: from, update: 0 })
    }
}

impl Reader<'_> {
    fn is_filling(&self) -> bool {
        self.listing.reached.is_none()
    }

    fn end_page(&mut self) {
        (self.listing.next, self.listing.reached) = (self.at, Some(self.time));
    }

    fn group(&mut self, offset: Offset, group: &[u8]) -> ControlFlow<()> {
        self.at = Position { group: offset, update: 0 };
        (self.time, self.caller) = (first_time(group), Text::fixed(EMBEDDED));
        if self.is_filling() && self.scanned > SCANNED_BYTES {
            self.end_page();
        }
        self.scanned += group.len();
        if self.followed.is_empty() && !self.is_filling() {
            return ControlFlow::Break(());
        }
        if !self.followed.is_empty() || self.time <= *self.filter.times.end() {
            Entry::all_in(group).for_each(|entry| self.entry(entry));
        }
        if self.is_filling() {
            self.listing.next = Position { group: offset, update: u64::MAX };
        }
        ControlFlow::Continue(())
    }

    #[inline]
    fn entry(&mut self, entry: Entry<'_>) {
        match entry {
            Entry::Clock { now, .. } => self.time = now,
            Entry::Caller(name) if name.is_empty() => self.caller = Text::fixed(EMBEDDED),
            Entry::Caller(name) => self.caller = name,
            Entry::Update(record, patch) => self.updates(&record, &Updates::One(patch, None)),
            Entry::Updates(record, updates) => self.updates(&record, &updates),
            Entry::Seal(record, _) => {
                // One that is still sealed has lost its end to a hole in the history.
                self.decide(&record, Stretch::ALL, |_| Some(State::Unknown));
                if let Some(followed) = self.followed.get_mut(&*record) {
                    let Followed { open, seen, .. } = std::mem::take(followed);
                    let later = |(place, number)| (place, seen - number - 1);
                    followed.sealed = open.into_iter().map(later).collect();
                    self.forget_if_decided(&record);
                }
            }
            Entry::Unstored(record, stretch, fate) => self.decide(&record, stretch, |_| {
                Some(match fate {
                    Fate::Rejected => State::Rejected,
                    Fate::Missing => State::Missing,
                    Fate::Unknown => State::Unknown,
                })
            }),
            Entry::Denied(record, askers) => {
                let denied = BTreeSet::from_iter(askers);
                self.decide(&record, Stretch::ALL, |patch| {
                    patch.askers().any(|it| denied.contains(&it)).then_some(State::Denied)
                })
            }
            Entry::Withdrawn(record, asker) => {
                let Some(Followed { open, sealed, .. }) = self.followed.get(&*record) else {
                    return;
                };
                let events = &mut self.listing.events;
                let is_it = |&&(place, _): &&(usize, _)| {
                    events[place].state == State::Pending
                        && events[place].patch.askers().any(|it| it == asker)
                };
                if let Some(&(place, _)) = sealed.iter().chain(open).find(is_it) {
                    events[place].state = State::Denied;
                }
            }
            Entry::Settled(record, _) => {
                self.decide(&record, Stretch::ALL, |_| Some(State::Stored));
                self.followed.get_mut(&*record).into_iter().for_each(|it| it.sealed.clear());
                self.forget_if_decided(&record);
            }
            _ => {}
        }
    }

    #[inline]
    fn updates(&mut self, record: &RecordId, updates: &Updates<'_>) {
        let Filter { record: is_wanted, times, caller } = self.filter;
        if self.is_filling()
            && is_wanted(record)
            && times.contains(&self.time)
            && caller.is_none_or(|it| it == &*self.caller)
        {
            return updates.each(|patch, _| self.update(record, patch));
        }
        self.pass(record, updates.count());
    }

    #[inline]
    fn pass(&mut self, record: &RecordId, count: u32) {
        self.at.update += u64::from(count);
        if let Some(followed) = self.followed.get_mut(record) {
            followed.seen = followed.seen.saturating_add(count);
        }
    }

    fn update(&mut self, record: &RecordId, patch: &Patch) {
        if self.is_filling() && self.room == 0 {
            self.end_page();
        }
        if self.is_filling() && self.at >= self.from {
            let followed = self.followed.entry(record.clone()).or_default();
            followed.open.push((self.listing.events.len(), followed.seen));
            let weight = size_of::<Event>() + record.weight() + patch.weight();
            self.room = self.room.saturating_sub(weight);
            self.listing.events.push(Event {
                position: self.at,
                time: self.time,
                caller: self.caller.clone(),
                record: record.clone(),
                patch: patch.clone(),
                state: State::Pending,
            });
        }
        self.pass(record, 1);
    }

    /// Gives a state to those of the record's sealed events that have none yet.
    #[inline]
    fn decide(
        &mut self,
        record: &RecordId,
        stretch: Stretch,
        state: impl Fn(&Patch) -> Option<State>,
    ) {
        let Some(Followed { sealed, .. }) = self.followed.get(record) else { return };
        let end = stretch.later.saturating_add(stretch.updates);
        let from_first = &sealed[sealed.partition_point(|&(_, later)| later >= end)..];
        for &(place, _) in from_first.iter().take_while(|&&(_, later)| later >= stretch.later) {
            let event = &mut self.listing.events[place];
            if event.state == State::Pending {
                event.state = state(&event.patch).unwrap_or(State::Pending);
            }
        }
    }

    #[inline]
    fn forget_if_decided(&mut self, record: &RecordId) {
        if self.followed.get(record).is_some_and(|it| it.open.is_empty() && it.sealed.is_empty()) {
            self.followed.remove(record);
        }
    }
}

// As it travels between instances.
layouts! {
    struct Position { group, update }
}
