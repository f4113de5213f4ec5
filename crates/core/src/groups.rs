//! Dead letters in the groups that someone on call would retry or drop together.

use std::{cmp::Reverse, collections::BTreeMap};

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

impl LetterGroup {
    /// Those worth showing, the largest first.
    pub fn of(letters: &[DeadLetter]) -> Vec<Self> {
        let by_id = BTreeMap::from_iter(letters.iter().map(|it| (it.id, it)));
        let mut ids = Vec::from_iter(letters.iter().map(|it| (&it.record, it.id)));
        ids.sort_unstable();
        Self::choose(Self::candidates(&ids, |id| by_id.get(&id).copied()))
    }

    /// The largest groups of one journal, whose letters come sorted by record.
    pub(super) fn candidates<'a>(
        ids: &[(&RecordId, u64)],
        letter: impl Fn(u64) -> Option<&'a DeadLetter>,
    ) -> Vec<Self> {
        let mut records = Vec::from_iter(ids.chunk_by(|a, b| a.0 == b.0));
        let mut tables = Vec::from_iter(ids.chunk_by(|a, b| a.0.table == b.0.table));
        records.sort_by_key(|ids| Reverse(ids.len()));
        tables.sort_by_key(|ids| Reverse(ids.len()));
        let records = records.into_iter().take(MOST).map(|ids| (ids, 0));
        let tables = tables.into_iter().take(MOST_TABLES);
        let tables = tables.map(|ids| (ids, ids.chunk_by(|a, b| a.0 == b.0).count() as u64));
        let group = |(ids, records): (&[(&RecordId, u64)], u64)| {
            let DeadLetter { id, time, record, reason, .. } =
                letter(ids.iter().map(|it| it.1).max()?)?;
            let (record, letters, reason) = (record.clone(), ids.len() as u64, excerpt(reason));
            Some(Self { record, records, letters, id: *id, time: *time, reason })
        };
        tables.chain(records).filter_map(group).collect()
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
