//! The history as people ask for it: a query, and pages of lines.

mod line;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use coalescer_core::{
    history::{Event, Filter, Listing, Position},
    journal::{History, Offset},
};
use coalescer_model::{
    Error, Key, Millis, RecordId, Result, Text,
    bytes::{Input, Stored},
    json, layouts,
    sink::names,
};
use coalescer_support::clock::wall_clock;

pub use self::line::Line;
use crate::{
    journal::{Folder, Past},
    layout::own_parts,
};

/// About what a page weighs that has to travel.
pub const PAGE_BYTES: usize = 2 << 20;
/// A larger page needs fewer looks ahead for what became of its updates.
const LOCAL_PAGE_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub table: Option<Text>,
    /// As a person types it: text, or JSON.
    pub key: Option<Text>,
    pub since: Option<Millis>,
    pub until: Option<Millis>,
    pub caller: Option<Text>,
    /// Each stored update is to come with the one that reverses it.
    pub undo: bool,
    pub after: Cursor,
}

/// By shard, where the next page starts.
#[derive(Clone, Debug, Default)]
pub struct Cursor(BTreeMap<u16, Position>);

#[derive(Debug, Default)]
pub struct Page {
    pub lines: Vec<Line>,
    pub next: Cursor,
    /// The time that it has reached, unless it is the last.
    pub reached: Option<Millis>,
}

/// A time in RFC 3339, or an age such as `10m`.
pub fn parse_time(text: &str) -> Result<Millis> {
    match humantime::parse_duration(text) {
        Ok(age) => {
            Ok(wall_clock().saturating_sub(age.as_millis().try_into().unwrap_or(Millis::MAX)))
        }
        Err(_) => json::read::time(text).map(|time| time.as_millisecond()).map_err(|_| {
            Error::invalid("expected an age such as 10m, or a time such as 2026-01-31T10:00:00Z")
        }),
    }
}

impl Cursor {
    pub fn parse(text: &str) -> Result<Self> {
        let read = |bytes: Vec<u8>| Stored::take(&mut Input::new(&bytes)).ok();
        let cursor = if text.is_empty() {
            Some(BTreeMap::new())
        } else {
            hex::decode(text).ok().and_then(read)
        };
        cursor.map(Self).ok_or_else(|| Error::invalid("after: expected the `next` of a page"))
    }

    pub fn spell(&self) -> String {
        let mut bytes = Vec::new();
        self.0.put(&mut bytes);
        hex::encode(bytes)
    }
}

impl Query {
    /// Every key that the typed one can stand for.
    fn keys(&self) -> Option<Vec<Key>> {
        let typed = self.key.as_deref()?;
        let mut keys = vec![typed.into(), Key::Bytes(typed.as_bytes().into())];
        if let Ok(key) = Key::from_json(typed) {
            let [mut as_numbers, mut as_text] = [key.clone(), key.clone()];
            names::unify_digits(&mut as_numbers);
            names::spell_digits(&mut as_text);
            keys.extend([key, as_numbers, as_text]);
        }
        Some(keys)
    }

    /// Nothing that it wants lies before `start`. It blocks.
    pub(crate) fn page(
        &self,
        history: &dyn History,
        (shard, start): (u16, Offset),
        bytes: usize,
    ) -> Result<Page> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            return Err(Error::invalid("since is later than until; the greater age goes first"));
        }
        let from = match (self.after.0.get(&shard), self.since) {
            (Some(&position), _) => position,
            (None, Some(since)) => Listing::find(history, start, since)?,
            (None, None) => Position::default(),
        };
        let keys = self.keys();
        let is_wanted = |record: &RecordId| {
            let is_its = |key: &Key| *key == record.key || key.parts() == own_parts(&record.key);
            self.table.as_ref().is_none_or(|table| *table == record.table)
                && keys.as_ref().is_none_or(|keys| keys.iter().any(is_its))
        };
        let filter = Filter {
            record: &|record| record.is_batch() || is_wanted(record),
            times: self.since.unwrap_or(Millis::MIN)..=self.until.unwrap_or(Millis::MAX),
            caller: self.caller.as_deref(),
        };
        let Listing { events, next, reached } = Listing::read(history, from, &filter, bytes)?;
        let mut lines = Vec::new();
        for event in events {
            let members = (1..).zip(event.patch.members()).filter(|(_, it)| is_wanted(&it.record));
            lines.extend(members.map(|(number, member)| {
                let (record, patch, caller) =
                    (member.record.clone(), member.patch(), event.caller.clone());
                Line::new(Event { record, patch, caller, ..event }, (shard, number), self.undo)
            }));
            if !event.record.is_batch() {
                lines.push(Line::new(event, (shard, 0), self.undo));
            }
        }
        Ok(Page { lines, next: Cursor([(shard, next)].into()), reached })
    }

    /// A page of a data directory's history. It changes nothing, and a service may be running there.
    pub fn page_of(&self, data: &Path) -> Result<Page> {
        let journal = data.join("journal");
        if !journal.is_dir() {
            return Err(Error::config(format_args!("there is no journal in {}", data.display())));
        }
        self.page(&Past(Arc::new(Folder(journal))), (0, 0), LOCAL_PAGE_BYTES)
    }
}

impl Page {
    /// One page of those of all shards. It ends where the first of them does.
    pub fn join(pages: Vec<Self>) -> Self {
        let reached = pages.iter().filter_map(|page| page.reached).min();
        let mut all = Self { reached, ..Self::default() };
        let mut shards = Vec::new();
        for Self { mut lines, mut next, reached: own } in pages {
            let is_later = |line: &Line| own != reached && reached.is_some_and(|it| line.time > it);
            if let Some(end) = lines.iter().position(is_later) {
                next.0.values_mut().for_each(|next| *next = lines[end].position);
                lines.truncate(end);
            }
            all.next.0.append(&mut next.0);
            shards.push(lines.into_iter().peekable());
        }
        // No sort, since a shard's order holds even where its clock has gone back.
        loop {
            let heads = shards.iter_mut().filter_map(|it| Some((it.peek()?.time, it)));
            let Some((_, earliest)) = heads.min_by_key(|(time, _)| *time) else { return all };
            all.lines.extend(earliest.next());
        }
    }
}

// As they travel between instances.
layouts! {
    struct Query { table, key, since, until, caller, undo, after }
    struct Page { lines, next, reached }
}

coalescer_model::forms! {
    [] Cursor: |cursor, out| cursor.0.put(out), |input| Stored::take(input).map(Cursor);
}
