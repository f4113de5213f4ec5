//! When each record's holds are due, for a store that has no index over all of its records.
//!
//! The note of each second lists the records to look at then. A record is listed before its hold is
//! written, so the list may say too much but never too little. Each second is visited twice, since
//! a write can land after its own deadline.

use std::collections::{BTreeMap, BTreeSet};

use coalescer_model::{
    Error, Flush, Key, Millis, Patch, RecordId, Result, Timestamp, Update, Value,
    sink::{Sink, holds::Usage},
};
use futures::future::try_join_all;
use parking_lot::Mutex;

use crate::{clock::wall_clock, expiry::expire, notes};

const INDEX: &str = "holds";
/// In the index: up to which second all is done, and after which nothing is listed.
const DONE: &str = "done";
const LAST: &str = "last";
const RECORDS: &str = "records";
/// The seconds between the two visits.
const SECOND_VISIT: i64 = 90;
/// No second is added to later than this before it.
const LEAD: i64 = 2;
const SECONDS_AT_ONCE: i64 = 256;
const TRIES: usize = 8;

#[derive(Default)]
pub struct Agenda(Mutex<Known>);

#[derive(Default)]
struct Known {
    last: i64,
    /// Up to which second each visit has been made.
    visited: [i64; 2],
    /// They have more holds due than one flush undoes.
    overdue: Vec<RecordId>,
}

fn note(second: i64) -> String {
    format!("{INDEX}:{second}")
}

fn record(listed: &Value) -> Option<RecordId> {
    let Value::Text(text) = listed else { return None };
    let (key, table) = text.strip_prefix('@')?.split_once('\n')?;
    Some(RecordId::new(table, Key::from_json(key).ok()?))
}

async fn write(sink: &dyn Sink, updates: Vec<Update>) -> Result<()> {
    let flush = |update: Update| {
        let (mut id, mut patch): (_, Patch) =
            (update.record.clone(), update.into_patch(Timestamp::now())?);
        sink.prepare(&mut id, &mut patch)?;
        Ok(Flush::unfenced(id, patch))
    };
    let (mut left, mut last) = (updates.into_iter().map(flush).collect::<Result<Vec<_>>>()?, None);
    for _ in 0..TRIES {
        let outcomes = if left.is_empty() { return Ok(()) } else { sink.write(&left).await };
        let failed = left.into_iter().zip(outcomes).filter(|(_, it)| !it.is_stored());
        let outcomes;
        (left, outcomes) = failed.collect::<(Vec<_>, Vec<_>)>();
        last = outcomes.into_iter().next();
        if last.as_ref().is_some_and(|it| *it != coalescer_model::Outcome::Busy) {
            break;
        }
    }
    last.map_or(Ok(()), |outcome| Err(notes::failure(Some(outcome))))
}

async fn read(sink: &dyn Sink, second: i64) -> Result<(i64, Vec<RecordId>)> {
    let records = match notes::read(sink, note(second)).await?.get(RECORDS) {
        Some(Value::Set(all)) => all.iter().filter_map(|it| record(&it.into())).collect(),
        Some(Value::List(all)) => all.iter().filter_map(record).collect(),
        _ => Vec::new(),
    };
    Ok((second, records))
}

impl Agenda {
    /// Whether any instance has taken a hold in the store.
    pub async fn is_used(&self, sink: &dyn Sink, usage: &Usage) -> Result<bool> {
        let now = wall_clock();
        match usage.is_used(now) {
            Some(is_used) => Ok(is_used),
            None => Ok(usage.note(index(sink).await?.is_some(), now)),
        }
    }

    /// Lists each record for its time.
    pub async fn add(&self, sink: &dyn Sink, dues: &[(RecordId, Millis)]) -> Result<()> {
        let (now, mut seconds) = (wall_clock(), BTreeMap::<_, Vec<_>>::new());
        for (RecordId { table, key, .. }, due) in dues {
            let second = (due / 1000 + 1).max(now / 1000 + LEAD);
            seconds.entry(second).or_default().push(format!("@{key}\n{table}"));
        }
        let Some((&last, _)) = seconds.last_key_value() else { return Ok(()) };
        if last > self.0.lock().last {
            let (index, last) = (Update::new(notes::id(INDEX)), last + 600);
            write(sink, vec![index.set_if_absent(DONE, now / 1000 - SECOND_VISIT).max(LAST, last)])
                .await?;
            self.0.lock().last = last;
        }
        let list = |(second, all)| Update::new(notes::id(note(second))).add(RECORDS, all);
        write(sink, seconds.into_iter().map(list).collect()).await?;
        let overdue = dues.iter().filter(|(_, due)| *due <= now).map(|(record, _)| record.clone());
        self.0.lock().overdue.extend(overdue);
        Ok(())
    }

    /// Undoes what is due, and says whether there is more to do.
    pub async fn sweep(&self, sink: &dyn Sink, usage: &Usage) -> Result<bool> {
        let now = wall_clock();
        let found = index(sink).await?;
        usage.note(found.is_some(), now);
        let (second, [first_visit, second_visit]) = (now / 1000, self.0.lock().visited);
        let Some([done, last]) = found else { return Ok(false) };
        // A store that has gone back may have forgotten it.
        self.0.lock().last = last;
        let (from, target) = (done.max(second_visit), second - SECOND_VISIT);
        let until =
            if from + SECONDS_AT_ONCE < last { target.min(from + SECONDS_AT_ONCE) } else { target };
        let (old, new) =
            (from + 1..=until.min(last), first_visit.max(target) + 1..=second.min(last));
        let listed = try_join_all(old.chain(new).map(|second| read(sink, second))).await?;
        let overdue = std::mem::take(&mut self.0.lock().overdue);
        let records = BTreeSet::from_iter(listed.iter().flat_map(|it| it.1.clone()).chain(overdue));
        let left = expire(sink, records.into_iter().collect()).await;
        self.add(sink, &Vec::from_iter(left.into_iter().map(|record| (record, now + 1000))))
            .await?;

        let ended = listed.iter().filter(|(second, all)| *second <= until && !all.is_empty());
        write(sink, ended.map(|it| Update::new(notes::id(note(it.0))).delete()).collect()).await?;
        if until > done + SECOND_VISIT {
            write(sink, vec![Update::new(notes::id(INDEX)).max(DONE, until)]).await?;
        }
        let mut known = self.0.lock();
        known.visited = [second, until.max(from)];
        Ok(until < target || !known.overdue.is_empty())
    }
}

/// A login that may read no notes can have listed no holds either.
async fn index(sink: &dyn Sink) -> Result<Option<[i64; 2]>> {
    let index = match (notes::read(sink, INDEX).await, sink.inventory()) {
        (Err(_), Some(store)) if store.may_read_notes().await == Ok(false) => return Ok(None),
        (index, _) => index.map_err(Error::unavailable)?,
    };
    Ok(index.int(DONE).zip(index.int(LAST)).map(Into::into))
}
