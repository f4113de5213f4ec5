//! A batch and its fence in one transaction.

use coalescer_model::{
    Conflict, Error, ErrorKind, Flush, Outcome, Rejection, Result,
    sink::{case::Case, failed, holds::is_case, writers},
};
use coalescer_support::{clock::wall_clock, fetch};
use rusqlite::{Connection, TransactionBehavior};

use super::{Failure, case::Cases, catalogue, counts, fence, mapped, records, statements::run};
use crate::{
    holds,
    outbox::{self, Flavor},
    shared::{Mapped, Mappings},
};

/// How the rows of mapped tables are written.
#[derive(Clone, Copy, PartialEq)]
enum Manner {
    Runs,
    Rows,
    Savepoints,
}

pub fn write(db: &mut Connection, mappings: &Mappings, flushes: &[Flush]) -> Result<Vec<Outcome>> {
    let first = match counts::are_many(flushes) {
        true => counts::in_memory(db, |db| transact(db, mappings, flushes, Manner::Runs)),
        false => transact(db, mappings, flushes, Manner::Rows),
    };
    let written = match first {
        Err(Failure::NeedsSavepoints) => transact(db, mappings, flushes, Manner::Savepoints),
        other => other,
    };
    match (written, flushes) {
        (Ok(outcomes), _) => Ok(outcomes),
        (Err(Failure::Rejected(why)), [_]) => Ok(vec![Outcome::Rejected(why)]),
        (Err(Failure::Conflict(why)), [flush]) => Ok(vec![conflict(mappings, flush, why)]),
        // A deferred constraint or a trigger undid the whole transaction, and named no row.
        (Err(Failure::Rejected(_) | Failure::Conflict(_)), [_, _, ..]) => {
            let (first, second) = flushes.split_at(flushes.len() / 2);
            let first = write(db, mappings, first)?;
            let rest = write(db, mappings, second).unwrap_or_else(|error| failed(&error, second));
            Ok([first, rest].concat())
        }
        (Err(failure), _) => Err(failure.into_error()),
    }
}

fn conflict(mappings: &Mappings, flush: &Flush, why: Rejection) -> Outcome {
    match mappings.get(&flush.record().table).and_then(Mapped::last_schema) {
        Some(schema) => schema.conflict(why),
        None => Outcome::Conflict(Conflict::new(why, [].into())),
    }
}

/// Says whether the table of holds is there, if that matters to these flushes. The first hold makes it.
fn find_holds(db: &Connection, flushes: &[Flush]) -> rusqlite::Result<bool> {
    let is_there = || run(db, &[holds::probe(Flavor::Sqlite)]).map(|it| !it.rows.is_empty());
    if !flushes.iter().any(|flush| is_case(flush, true)) {
        return Ok(false);
    } else if flushes.iter().any(Case::names_holds) && !is_there()? {
        run(db, &holds::create(Flavor::Sqlite))?;
    }
    is_there()
}

fn transact(
    db: &mut Connection,
    mappings: &Mappings,
    flushes: &[Flush],
    manner: Manner,
) -> Result<Vec<Outcome>, Failure> {
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let has_holds = find_holds(&db, flushes)?;
    let (now, version) = (wall_clock(), catalogue::version(&db)?);
    let mut fence = fence::read(&db, &writers(flushes))?;
    let set_writing = |is_writing| match mappings.counters.is_empty() {
        true => Ok(()),
        false => db.execute_batch(&Flavor::Sqlite.set_writing(is_writing)),
    };
    set_writing(true)?;
    let cases = Cases { db: &db, mappings, version, terms: mappings.holds.terms(now), has_holds };
    let mut outcomes = Vec::with_capacity(flushes.len());
    let mut documents = records::Table::new(&db)?;
    for flushes in flushes.chunk_by(|a, b| a.record().table == b.record().table) {
        let mapped = flushes.first().and_then(|flush| mappings.get(&flush.record().table));
        let schema = mapped.map(|mapped| catalogue::schema(&db, mapped, version));
        let mut rows = schema.as_ref().map(|it| it.as_ref().map(|it| mapped::Rows::new(&db, it)));
        let is_document = |flush: &Flush| {
            !flush.patch().is_empty() && !is_case(flush, has_holds) && fence.check(flush).is_none()
        };
        // No row of these depends on another, and neighbours share their pages.
        let mut early = match rows.is_none() && flushes.iter().all(is_document) {
            true => documents.write_in_key_order(&db, flushes, now)?.into_iter(),
            false => Default::default(),
        };
        // The flushes before this place are written.
        let mut ahead = 0;
        for (place, flush) in flushes.iter().enumerate() {
            if let Some(Ok(rows)) =
                rows.as_mut().filter(|_| ahead <= place && manner == Manner::Runs)
            {
                let is_plain = |it: &Flush| !is_case(it, has_holds) && fence.check(it).is_none();
                ahead = place + rows.write_run(&flushes[place..], is_plain)?;
            }
            if place < ahead {
                outcomes.push(fence.insert(flush, Default::default()));
                continue;
            } else if let Some(outcome) = fence.check(flush) {
                outcomes.push(outcome);
                continue;
            }
            fetch::clear();
            let written = match &mut rows {
                _ if let Some(written) = early.next() => written,
                _ if flush.patch().is_empty() => Ok(Default::default()),
                _ if is_case(flush, has_holds) => match cases.write(flush).transpose() {
                    Some(written) => written,
                    None => {
                        outcomes.push(Outcome::Busy);
                        continue;
                    }
                },
                Some(Ok(rows)) => rows.write(flush, manner == Manner::Savepoints),
                Some(Err(error)) => Err(Failure::Table(error.clone())),
                None => documents.write(flush, now),
            };
            outcomes.push(match written {
                Ok(answer) => fence.insert(flush, answer),
                Err(failure) if db.is_autocommit() => return Err(failure),
                Err(Failure::Rejected(why)) => Outcome::Rejected(why),
                Err(Failure::Conflict(why)) => conflict(mappings, flush, why),
                Err(Failure::NoRoom) => Outcome::Busy,
                Err(Failure::Table(error)) => Outcome::Unavailable(error.to_string()),
                Err(failure) => return Err(failure),
            });
        }
    }
    documents.sweep(&db, Flush::sweeps_before(flushes), flushes.len())?;
    drop(documents);
    set_writing(false)?;
    let applied = flushes.iter().zip(&outcomes).filter(|(_, it)| it.is_stored()).map(|it| it.0);
    let (deletes, rows) = outbox::claims(Flavor::Sqlite, applied);
    if run(&db, &deletes)?.changed != rows {
        return Err(Error::unavailable(outbox::TAKEN).into());
    }
    fence::write(&db, &fence, now)?;
    db.commit().map_err(|error| match error.into() {
        Failure::Store(error) | Failure::Table(error) => {
            Failure::Store(Error::new(ErrorKind::InDoubt, error))
        }
        refused => refused,
    })?;
    if has_holds {
        mappings.holds.note(true, now);
    }
    Ok(outcomes)
}
