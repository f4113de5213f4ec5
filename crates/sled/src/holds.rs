//! Holds, as entries beside their records. Three lists put them in the order of their times.

use coalescer_model::{
    Millis, RecordId, Result,
    book::{Book, Edits, Head, Hold, pack, unpack},
    sink::case::Party,
};
use sled::{Batch, Tree};

use crate::naming::{record_id, record_key, unavailable};

/// The records that have open holds.
const HEADS: &[u8] = b"hold-heads:";
const SETTLED: &[u8] = b"hold-settled:";
const AT_ONCE: usize = 5000;

/// The head has the empty id.
fn entry(record: &str, id: &str) -> String {
    format!("hold:{record}\n{id}")
}

fn list_of(record: &str) -> Vec<u8> {
    format!("hold-open:{record}\n").into()
}

fn listed(list: &[u8], time: Millis, name: &str) -> Vec<u8> {
    [list, &time.max(0).to_be_bytes(), name.as_bytes()].concat()
}

fn get<T: coalescer_model::bytes::Stored>(tree: &Tree, key: &[u8]) -> Result<Option<T>> {
    tree.get(key).map_err(unavailable)?.map(|bytes| unpack(&bytes)).transpose()
}

/// The names in a list, from one time to just before another.
fn names(
    tree: &Tree,
    list: &[u8],
    [from, to]: [Millis; 2],
) -> impl Iterator<Item = Result<Vec<u8>>> + use<> {
    let (keys, start) =
        (tree.range(listed(list, from, "")..listed(list, to, "")).keys(), list.len() + 8);
    keys.map(move |key| Ok(key.map_err(unavailable)?[start..].into()))
}

fn open(tree: &Tree, record: &str, times: [Millis; 2], most: usize) -> Result<Vec<Hold>> {
    let hold = |id: Result<Vec<u8>>| get(tree, &[entry(record, "").as_bytes(), &id?].concat());
    names(tree, &list_of(record), times).take(most).filter_map(|id| hold(id).transpose()).collect()
}

pub fn book(tree: &Tree, record: &RecordId, wants_holds: bool) -> Result<Book> {
    let record = record_key(record);
    let mut book = Book::of(get(tree, entry(&record, "").as_bytes())?.unwrap_or_default());
    if wants_holds {
        open(tree, &record, [0, Millis::MAX], usize::MAX)?.into_iter().for_each(|it| book.load(it));
    }
    Ok(book)
}

/// The stored head, and as much of the book as the party needs.
pub fn read(tree: &Tree, party: &Party<'_>, now: Millis) -> Result<(Head, Book)> {
    let (record, mut book) = (record_key(party.record), book(tree, party.record, false)?);
    let head = book.head;
    for id in &party.ids {
        get(tree, entry(&record, id).as_bytes())?.into_iter().for_each(|hold| book.load(hold));
    }
    if head.is_due(now) {
        let mut earliest = open(tree, &record, [0, now + 1], Book::PAGE)?;
        earliest.extend(open(tree, &record, [now + 1, Millis::MAX], 1)?);
        book.load_earliest(earliest, now);
    }
    Ok((head, book))
}

pub fn write(tree: &Tree, record: &RecordId, edits: &Edits, batch: &mut Batch) -> Result<()> {
    let record = record_key(record);
    let keys = |hold: &Hold| {
        let own = entry(&record, &hold.id);
        match hold.charge {
            Some(_) => [listed(&list_of(&record), hold.until, &hold.id), own.into()],
            None => [listed(SETTLED, hold.until, &own), own.into()],
        }
    };
    let cleared = open(tree, &record, [0, Millis::MAX], if edits.clears { usize::MAX } else { 0 })?;
    cleared.iter().chain(&edits.removed).flat_map(keys).for_each(|key| batch.remove(key));
    for hold in &edits.added {
        let [in_list, own] = keys(hold);
        batch.insert(in_list, &[]);
        batch.insert(own, pack(hold));
    }
    if let Some([old, new]) = edits.heads {
        batch.remove(listed(HEADS, old.due, &record));
        batch.remove(&*entry(&record, ""));
        if new.open > 0 {
            batch.insert(listed(HEADS, new.due, &record), &[]);
            batch.insert(&*entry(&record, ""), pack(&new));
        }
    }
    Ok(())
}

/// Forgets old settles, and gives records that are due.
pub fn sweep(tree: &Tree, now: Millis) -> Result<Vec<RecordId>> {
    let mut batch = Batch::default();
    for key in tree.range(SETTLED.to_vec()..listed(SETTLED, now, "")).keys().take(20 * AT_ONCE) {
        let key = key.map_err(unavailable)?;
        batch.remove(&key[SETTLED.len() + 8..]);
        batch.remove(key);
    }
    tree.apply_batch(batch).map_err(unavailable)?;
    names(tree, HEADS, [0, now + 1]).take(AT_ONCE).map(|key| record_id(&key?)).collect()
}
