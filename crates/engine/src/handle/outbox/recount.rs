//! Compares counters with their rows, and adds each difference as one more row of the outbox.

use std::collections::HashMap;

use coalescer_model::{
    Change, Decimal, Error, Key, Number, Patch, RecordId, Result, Update, Value,
    config::Counter,
    json::{AsSent, read},
    sink::{document::plain_json, outbox::Piece},
    timestamp,
};

use super::{Outbox, drain::Drainer};

/// So many corrections fit the smallest packet of a store.
const AT_ONCE: usize = 2000;

#[derive(Clone)]
pub struct Difference {
    pub record: RecordId,
    pub field: String,
    /// With what the outbox holds for it.
    pub stored: Decimal,
    pub counted: Decimal,
}

/// One step of a recount.
pub struct Recounted {
    pub records: usize,
    pub differences: Vec<Difference>,
}

fn exact(number: Number) -> Option<Decimal> {
    match number.to_value().ok()? {
        Value::Int(number) => Some(number.into()),
        Value::Decimal(number) => Some(number),
        _ => None,
    }
}

fn too_large() -> Error {
    Error::invalid("a sum has more than 28 digits")
}

/// The update that makes up for one record's differences.
fn correction(differences: &[Difference]) -> Result<String> {
    let record = &differences[0].record;
    let mut update = Update::new(record.clone());
    for Difference { field, stored, counted, .. } in differences {
        let by = counted.checked_sub(*stored).ok_or_else(too_large)?;
        let whole = i64::try_from(by).ok().filter(|_| by.is_integer());
        update = update.incr(&**field, whole.map_or(Value::Decimal(by), Value::Int));
    }
    Ok(plain_json(&AsSent {
        record,
        id: None,
        patch: &update.into_patch(timestamp(0))?,
        accepted: 0,
    }))
}

impl Outbox {
    /// Recounts the counters of one table, or all. Each step is whole, so it may be dropped at any time.
    pub async fn recount(
        &self,
        table: Option<&str>,
        is_dry: bool,
        mut report: impl FnMut(&Counter, Recounted) -> Result<()>,
    ) -> Result<()> {
        let (store, counters) = (self.store()?, self.host.config.counters.iter().enumerate());
        let counters =
            Vec::from_iter(counters.filter(|(_, it)| table.is_none_or(|table| it.table == table)));
        if counters.is_empty() {
            return Err(Error::config("the settings have no such [[counters]]"));
        }
        store.check().await?;
        let mut drainer = Drainer::new(&self.host, &self.intake, &*store);
        for (place, counter) in counters {
            let mut after = None;
            'pieces: loop {
                // Each piece reads all that is pending, so that is kept small.
                while !is_dry && drainer.turn(async { Ok(true) }).await? == Some(true) {}
                let mut piece = store.piece(place, after.as_deref()).await?;
                let differences = self.compare(counter, &piece)?;
                let mut records =
                    differences.chunk_by(|one, next| one.record == next.record).peekable();
                while records.peek().is_some() {
                    let some = Vec::from_iter(records.by_ref().take(AT_ONCE));
                    if !is_dry {
                        let bodies =
                            some.iter().copied().map(correction).collect::<Result<Vec<_>>>()?;
                        // Another recount may have made the same corrections.
                        let Some(version) = store.correct(piece.version, &bodies).await? else {
                            continue 'pieces;
                        };
                        piece.version = version;
                    }
                    report(counter, Recounted { records: 0, differences: some.concat() })?;
                }
                report(
                    counter,
                    Recounted { records: piece.tallies.len(), differences: Vec::new() },
                )?;
                after = piece.next;
                if after.is_none() {
                    break;
                }
            }
        }
        while !is_dry && drainer.turn(async { Ok(true) }).await? == Some(true) {}
        Ok(())
    }

    fn spelled(&self, mut record: RecordId) -> RecordId {
        // A key that the table refuses is told of by its dead letter.
        let _ = self.intake.spell(&mut record, &mut Patch::default());
        record
    }

    fn compare(&self, counter: &Counter, piece: &Piece) -> Result<Vec<Difference>> {
        // Each is a sum, and whether that takes the place of the stored value.
        let mut pending = HashMap::<_, (Decimal, bool)>::new();
        for update in piece.pending.iter().filter_map(|it| Update::from_json(it).ok()) {
            let record = self.spelled(update.record);
            for (field, _) in counter.fields() {
                let Some(change) = update.patch.fields.get(&field.into()) else { continue };
                let sum = pending.entry((record.clone(), field)).or_default();
                if let Change::Put(value) = change {
                    *sum = (Number::of(value).ok().and_then(exact).unwrap_or_default(), true);
                } else if let Some(by) = change.arithmetic().and_then(|it| exact(it.add?)) {
                    sum.0 = sum.0.checked_add(by).ok_or_else(too_large)?;
                }
            }
        }
        let mut differences = Vec::new();
        for tally in &piece.tallies {
            if pending.is_empty() && tally.stored == tally.counted {
                continue;
            }
            let key: Key = read::key(read::raw(&tally.key)?)?;
            let record = self.spelled(RecordId::new(&counter.table, key));
            for ((field, _), (stored, &counted)) in
                counter.fields().zip(tally.stored.iter().zip(&tally.counted))
            {
                let (by, is_whole) =
                    pending.get(&(record.clone(), field)).copied().unwrap_or_default();
                let stored =
                    if is_whole { by } else { stored.checked_add(by).ok_or_else(too_large)? };
                if stored != counted {
                    differences.push(Difference {
                        record: record.clone(),
                        field: field.into(),
                        stored,
                        counted,
                    });
                }
            }
        }
        Ok(differences)
    }
}
