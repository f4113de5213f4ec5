//! Dead letters in the groups that someone on call would retry or drop together.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use coalescer_model::{
    DeadLetter, RecordId, Timestamp,
    text::{counted, excerpt},
};

/// How many groups are shown, and how many records a table can have and still list each.
const MOST: usize = 10;
const MOST_TABLES: usize = 100;

/// All dead letters of one record, or of one table.
#[derive(Clone, Debug, PartialEq)]
pub struct LetterGroup {
    /// That of its newest letter.
    pub record: RecordId,
    /// For the group of a table, how many records it has letters of. Otherwise 0.
    pub records: u64,
    /// How many letters it has.
    pub letters: u64,
    /// The id of its newest letter.
    pub id: u64,
    /// When that was refused.
    pub time: Timestamp,
    /// Why the store refused that letter.
    pub reason: String,
}

#[derive(Clone, Copy, Default)]
struct Count {
    letters: u64,
    newest: u64,
    records: u64,
}

impl Count {
    /// Among the `most` with the most letters. Of equal ones, the older comes first.
    fn rank_in(self, ranks: &mut Vec<Self>, most: usize) {
        let rank = |it: &Self| (Reverse(it.letters), it.newest);
        if ranks.get(most - 1).is_none_or(|last| rank(&self) < rank(last)) {
            ranks.insert(ranks.partition_point(|it| rank(it) < rank(&self)), self);
            ranks.truncate(most);
        }
    }
}

impl LetterGroup {
    /// Those worth showing, the largest first.
    pub fn of(letters: &[DeadLetter]) -> Vec<Self> {
        let by_id = BTreeMap::from_iter(letters.iter().map(|it| (it.id, it)));
        let mut ids = Vec::from_iter(letters.iter().map(|it| (&it.record, it.id)));
        ids.sort_unstable();
        let tables = ids.chunk_by(|a, b| a.0.table == b.0.table).map(|ids| ids.iter().copied());
        Self::choose(Self::candidates(tables, |id| Some(Cow::Borrowed(*by_id.get(&id)?))))
    }

    /// The largest groups of one journal. Each table's letters come as a record and an id, and a
    /// record's are together.
    pub(super) fn candidates<'a, Record: PartialEq>(
        tables: impl Iterator<Item = impl Iterator<Item = (Record, u64)>>,
        letter: impl Fn(u64) -> Option<Cow<'a, DeadLetter>>,
    ) -> Vec<Self> {
        let (mut whole, mut single) = (Vec::new(), Vec::new());
        for ids in tables {
            let (mut ids, mut table) = (ids.peekable(), Count::default());
            while let Some((record, newest)) = ids.next() {
                let mut own = Count { letters: 1, newest, records: 0 };
                while let Some((_, id)) = ids.next_if(|(next, _)| *next == record) {
                    (own.letters, own.newest) = (own.letters + 1, own.newest.max(id));
                }
                table.letters += own.letters;
                (table.records, table.newest) = (table.records + 1, table.newest.max(own.newest));
                own.rank_in(&mut single, MOST);
            }
            table.rank_in(&mut whole, MOST_TABLES);
        }
        let group = |Count { letters, newest, records }| {
            let DeadLetter { id, time, record, reason, .. } = &*letter(newest)?;
            let (record, reason) = (record.clone(), excerpt(reason));
            Some(Self { record, records, letters, id: *id, time: *time, reason })
        };
        whole.into_iter().chain(single).filter_map(group).collect()
    }

    /// From the candidates of all journals that one command reaches. A table is shown as a whole
    /// unless each of its records can be.
    pub fn choose(candidates: Vec<Self>) -> Vec<Self> {
        let (mut tables, mut all) = (BTreeMap::<_, Self>::new(), Vec::new());
        for group in candidates {
            if group.records == 0 {
                all.push(group);
            } else if let Some(same) = tables.get_mut(&group.record.table) {
                same.records += group.records;
                same.letters += group.letters;
            } else {
                tables.insert(group.record.table.clone(), group);
            }
        }
        tables.retain(|table, whole| {
            let listed = all.iter().filter(|it| it.record.table == *table).count();
            whole.records > listed.min(MOST) as u64
        });
        all.retain(|it| it.letters > 1 || !tables.contains_key(&it.record.table));
        let mut all = Vec::from_iter(tables.into_values().chain(all));
        all.sort_by_key(|it| Reverse(it.letters));
        all.truncate(MOST);
        all
    }

    /// Such as `40 letters of record 7 of table "posts"`.
    pub fn title(&self) -> String {
        let (letters, table) = (counted(self.letters, "letter"), excerpt(&self.record.table));
        match self.records {
            0 => {
                let key = excerpt(&self.record.key.to_string());
                format!("{letters} of record {key} of table \"{table}\"")
            }
            count => {
                format!("{letters} in all of table \"{table}\", of {}", counted(count, "record"))
            }
        }
    }

    /// The command that does `verb` to it. It holds no text of users, so it is safe to paste.
    pub fn command(&self, verb: &str, options: &str) -> String {
        let flag = if self.records == 0 { "--record-of" } else { "--table-of" };
        format!("coalescer dead-letters {verb} {flag} {} {options}", self.id).trim_end().into()
    }
}
