//! Large records: fields split over several records, and values compressed or chunked.
//!
//! An update is laid out before it is accepted and a record is put together after it is read, so
//! the engine knows nothing of this. Chunks alone are made later, on a flush's way to the store.

pub mod chunks;
mod guard;
mod noted;
mod spelling;
mod split;
mod survey;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use coalescer_model::{
    Change, Config, Error, Name, Patch, Record, RecordId, Result, Text, Update, config::Kind,
    sink::Sink,
};
use coalescer_support::compress;

pub(crate) use self::split::{is_part, own_parts};

use self::noted::{Entries, Entry};

const MOST_PARTS: u16 = 4096;

#[derive(Clone)]
struct Layout {
    compress_above: Option<u64>,
    split: Vec<(Name, u16)>,
}

/// The tables that have a layout.
#[derive(Clone, Default)]
pub struct Layouts {
    tables: HashMap<String, Layout, foldhash::fast::RandomState>,
    /// What other instances must know of.
    entries: Entries,
}

impl Layouts {
    pub fn new(config: &Config) -> Result<Self> {
        let mut layouts = Self::default();
        for (name, table) in &config.tables {
            let wrong = |what: &str| Err(Error::config(format_args!("tables.{name}: {what}")));
            let splits = table.split.iter().map(|(field, &parts)| (Some(field.into()), parts));
            let entries = splits.chain(table.chunk_above.map(|_| (None, 0)));
            layouts.entries.extend(entries.map(|it| (Entry(name.into(), it.0), it.1.into())));
            if table.split.is_empty() && table.compress_above.is_none() {
                continue;
            }
            if !table.key.is_empty() || table.kind.is_some_and(|kind| kind != Kind::Hash) {
                return wrong(
                    "split and compress_above need a table that takes any field and value",
                );
            }
            if table.split.values().any(|parts| !(2..=MOST_PARTS).contains(parts)) {
                return wrong("a field splits into 2 to 4096 records");
            }
            if table.compress_above.is_some() && !compress::IS_BUILT {
                return wrong("compress_above needs a build with the compression feature");
            }
            let split = table.split.iter().map(|(field, &parts)| (field.into(), parts)).collect();
            layouts
                .tables
                .insert(name.clone(), Layout { compress_above: table.compress_above, split });
        }
        Ok(layouts)
    }

    /// The sink, made to go by the layouts and the keys that its store has.
    pub fn guard(&self, sink: Arc<dyn Sink>) -> Arc<dyn Sink> {
        guard::wrap(sink, self.entries.clone())
    }

    /// Compresses an update's values, and moves its changes to split fields into its parts.
    #[inline]
    pub fn lay_out(&self, update: &mut Update, sink: &dyn Sink) -> Result<()> {
        let layout = self.tables.get(&*update.record.table);
        if let Some(layout) = layout.filter(|layout| !layout.split.is_empty()) {
            // Parts are named after the key as the store spells it.
            sink.prepare(&mut update.record, &mut Patch::default())?;
            let respelled = sink.respell(&update.record, &mut Patch::default());
            let record = respelled.unwrap_or_else(|| update.record.clone());
            split::split(update, &record, &layout.split)?;
        } else if let coalescer_model::Entries::One(_, Change::Add(_) | Change::Number(_)) =
            update.patch.fields
        {
            return Ok(());
        }
        // Every instance restores compressed values, so each must pack what only looks like one.
        let above = match layout.and_then(|layout| layout.compress_above) {
            None if sink.has_defaults(&update.record.table) => return Ok(()),
            above => above.unwrap_or(u64::MAX),
        };
        let parts = update.parts.iter_mut().flat_map(|parts| parts.iter_mut());
        let mut patches = parts.map(|part| &mut part.patch).chain([&mut update.patch]);
        patches.try_for_each(|patch| compress::pack(patch, above))
    }

    /// The records that hold the split fields of this one, or those of them in `only`.
    pub fn parts(&self, record: &RecordId, only: Option<&BTreeSet<Text>>) -> Vec<RecordId> {
        let fields = self.tables.get(&*record.table).into_iter().flat_map(|layout| &layout.split);
        let wanted =
            fields.filter(|(field, _)| only.is_none_or(|only| only.contains(&field.to_text())));
        let each = |(field, count): &(Name, u16)| {
            Vec::from_iter((0..*count).map(|index| split::part_id(record, field, index, *count)))
        };
        wanted.flat_map(each).collect()
    }

    /// Refuses a dead letter's patch if the parts of split fields may not have had their share.
    pub fn check_letter(&self, record: &RecordId, patch: &Patch) -> Result<()> {
        let is_split = self.tables.get(&*record.table).is_some_and(|it| !it.split.is_empty());
        if is_split && patch.pieces().any(|piece| piece.delete) && !split::is_part(&record.key) {
            return Err(Error::invalid(
                "a retry of this delete would not reach the table's split fields; send it anew",
            ));
        }
        Ok(())
    }

    pub fn compresses(&self, table: &str) -> bool {
        self.tables.get(table).is_some_and(|layout| layout.compress_above.is_some())
    }

    /// Makes one record of what was read.
    pub fn assemble(&self, table: &str, mut record: Record, parts: Vec<Record>) -> Result<Record> {
        let mut split = self.tables.get(table).into_iter().flat_map(|layout| &layout.split);
        if let Some((field, _)) = split.find(|(field, _)| record.fields.contains_key(field)) {
            return Err(Error::config(format_args!(
                "tables.{table}: field {field} is split, but this record holds it whole, from before that setting"
            )));
        }
        split::join(&mut record, parts);
        Ok(record)
    }
}
