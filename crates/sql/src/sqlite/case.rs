//! A flush with holds or batches, within the transaction of its call.

use coalescer_model::{
    Answer, Flush, Outcome,
    copy::Terms,
    sink::{
        Snapshot,
        case::{Case, Evidence},
    },
};
use rusqlite::Connection;

use super::{Failure, catalogue, mapped, records, statements::run};
use crate::{holds::Books, outbox::Flavor, shared::Mappings};

pub struct Cases<'a> {
    pub db: &'a Connection,
    pub mappings: &'a Mappings,
    /// Of the schema.
    pub version: i64,
    pub terms: Terms,
    /// Whether the table of holds is there.
    pub has_holds: bool,
}

impl Cases<'_> {
    /// `None` if it is to be tried again. After a failure, nothing of it is left.
    pub fn write(&self, flush: &Flush) -> Result<Option<Answer>, Failure> {
        self.db.execute_batch("SAVEPOINT whole")?;
        let written = self.decide(flush);
        if !self.db.is_autocommit() {
            let end =
                if written.is_ok() { "RELEASE whole" } else { "ROLLBACK TO whole; RELEASE whole" };
            self.db.execute_batch(end)?;
        }
        written
    }

    fn decide(&self, flush: &Flush) -> Result<Option<Answer>, Failure> {
        let (&Self { db, mappings, version, terms, .. }, case) = (self, Case::new(flush));
        let mut books =
            Books::new(Flavor::Sqlite, mappings, case.parties.iter().map(|party| party.record));
        if self.has_holds {
            books.load(&run(db, &books.select(case.parties.iter()))?)?;
            books.load_due(&run(db, &books.select_due(terms.now))?, terms.now)?;
        }
        let (mut documents, mut schemas, mut found) =
            (records::Table::new(db)?, Vec::new(), Vec::new());
        for ((party, book), &head) in case.parties.iter().zip(&mut books.books).zip(&books.heads) {
            let mapped = mappings.get(&party.record.table);
            let schema = mapped.map(|it| catalogue::schema(db, it, version)).transpose();
            let schema = schema.map_err(Failure::Table)?;
            let snapshot = match &schema {
                Some(it) => {
                    it.snapshot(mapped::read(db, it, &party.record.key)?, Default::default())
                }
                None => {
                    let record =
                        documents.read(party.record)?.map(|it| it.to_record()).transpose()?;
                    Snapshot::new(record.unwrap_or_default(), Default::default())
                }
            };
            found.push(Some(Evidence { snapshot, head, book: std::mem::take(book) }));
            schemas.push(schema);
        }
        let (verdicts, answer) = match case.decide(found, terms) {
            Ok(decided) => decided,
            Err(Outcome::Rejected(why)) => return Err(why.into()),
            Err(_) => return Ok(None),
        };
        run(db, &books.write(verdicts.iter().map(|it| &it.edits).enumerate()))?;
        for ((party, verdict), schema) in case.parties.iter().zip(verdicts).zip(&schemas) {
            schema.iter().try_for_each(|schema| schema.check_answer(flush, &answer))?;
            let plain = flush.with(party.record.clone(), verdict.patch);
            match schema {
                _ if plain.patch().is_empty() => continue,
                Some(schema) => mapped::Rows::new(db, schema).write(&plain, true)?,
                None => documents.write(&plain, terms.now)?,
            };
            case.report(&plain);
        }
        Ok(Some(answer))
    }
}
