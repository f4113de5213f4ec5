//! Makes `7` and `"7"` one key in a store of documents, and finds each where it already lies.
//!
//! The engine knows such a key by its integer. An earlier release stored keys as they came, and
//! nothing is moved: a table keeps the spelling that most of its keys have, and each other key its
//! own. A key that is stored in several spellings stays several records, since nobody can tell
//! which of their numbers are counts that would add up.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use coalescer_model::{
    Key, Name, RecordId, Result,
    sink::{Inventory, names::integer},
};
use serde::{Deserialize, Serialize};

use super::split::own_parts;

/// A bit for each part of a key that is digits as text.
type Mask = u32;

#[derive(Default, Serialize, Deserialize)]
pub struct Spellings(BTreeMap<String, TableSpellings>);

#[derive(Default, Serialize, Deserialize)]
struct TableSpellings {
    usual: Mask,
    /// By [`name`], all stored spellings of each key that has an unusual one.
    unusual: BTreeMap<String, BTreeSet<Mask>>,
}

/// The parts that are integers or their digits, and which of those are text.
#[inline]
fn masks(key: &Key) -> (Mask, Mask) {
    let bits = (0..Mask::BITS).map(|place| 1 << place);
    key.parts().iter().zip(bits).fold((0, 0), |(numbers, texts), (part, bit)| match part {
        Key::Int(_) => (numbers | bit, texts),
        Key::Text(text) if integer(text).is_some() => (numbers | bit, texts | bit),
        _ => (numbers, texts),
    })
}

/// Whether the key has another spelling.
#[inline]
pub fn has_number(key: &Key) -> bool {
    masks(key).0 != 0
}

fn spell(key: &Key, texts: Mask) -> Key {
    let part = |(place, part): (u32, &Key)| match (part, texts.unbounded_shr(place) & 1 == 1) {
        (Key::Int(number), true) => Name::Int(*number).to_text().into(),
        (Key::Text(text), false) => integer(text).map_or_else(|| part.clone(), Key::Int),
        _ => part.clone(),
    };
    match key {
        Key::Composite(parts) => Key::Composite((0..).zip(parts).map(part).collect()),
        single => part((0, single)),
    }
}

/// The same for all spellings of a key, and for the records that hold its split fields.
fn name(key: &Key) -> String {
    Vec::from_iter(own_parts(&spell(key, 0)).iter().map(Key::to_string)).join(",")
}

/// `None` if the record has that spelling.
#[inline]
fn respelled(record: &RecordId, own: Mask, wanted: Mask) -> Option<RecordId> {
    (own != wanted).then(|| RecordId::new(record.table.clone(), spell(&record.key, wanted)))
}

impl Spellings {
    /// Whether every key lies as the engine knows it.
    pub fn are_plain(&self) -> bool {
        self.0.is_empty()
    }

    /// The spellings that the store has of this key, if one of them is unusual.
    #[inline]
    fn unusual(&self, record: &RecordId) -> Option<&BTreeSet<Mask>> {
        let table = self.0.get(&*record.table).filter(|table| !table.unusual.is_empty())?;
        table.unusual.get(&name(&record.key))
    }

    /// The record as the engine is to know it, where that is another.
    #[inline]
    pub fn merged(&self, record: &RecordId) -> Option<RecordId> {
        match self.unusual(record) {
            Some(stored) if stored.len() > 1 => self.stored(record),
            _ => respelled(record, masks(&record.key).1, 0),
        }
    }

    /// The record as it lies in the store, where that is another.
    pub fn stored(&self, record: &RecordId) -> Option<RecordId> {
        let (numbers, own) = masks(&record.key);
        let wanted = match self.unusual(record) {
            Some(stored) => *stored.get(&own).or(stored.first())?,
            None => self.0.get(&*record.table).map_or(0, |table| table.usual & numbers),
        };
        respelled(record, own, wanted)
    }

    /// The keys that are stored in several spellings, each with its table.
    pub fn twins(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|(table, spellings)| {
            let twins = spellings.unusual.iter().filter(|(_, stored)| stored.len() > 1);
            twins.map(move |(name, _)| (&**table, &**name))
        })
    }
}

/// How many of a table's keys have each place as an integer, and how many as digits.
#[derive(Default)]
pub struct Tally(HashMap<String, [[u64; 2]; Mask::BITS as usize]>);

impl Tally {
    pub fn count(&mut self, record: &RecordId) {
        let (numbers, texts) = masks(&record.key);
        if numbers == 0 {
            return;
        }
        let places = self.0.entry(record.table.to_string()).or_default();
        for (place, counts) in places.iter_mut().enumerate() {
            counts[usize::from(texts >> place & 1 == 1)] += u64::from(numbers >> place & 1);
        }
    }

    /// Where a table has both spellings, this lists the store twice more. So only the rarer
    /// spelling's keys are ever in memory.
    pub async fn into_spellings(self, store: &dyn Inventory) -> Result<Spellings> {
        let (mut tables, mut is_mixed) = (BTreeMap::new(), false);
        for (table, places) in self.0.into_iter().filter(|it| it.1.iter().any(|it| it[1] > 0)) {
            is_mixed |= places.iter().any(|counts| !counts.contains(&0));
            let bits =
                places.iter().zip(0..).map(|([ints, texts], at)| Mask::from(texts > ints) << at);
            tables.insert(table, TableSpellings { usual: bits.sum(), ..Default::default() });
        }
        for is_first in [true, false].into_iter().filter(|_| is_mixed) {
            let mut visit = |record: RecordId| {
                let Some(table) = tables.get_mut(&*record.table) else { return };
                let (numbers, own) = masks(&record.key);
                if own != table.usual & numbers {
                    table.unusual.entry(name(&record.key)).or_default().insert(own);
                } else if !is_first && let Some(all) = table.unusual.get_mut(&name(&record.key)) {
                    all.insert(own);
                }
            };
            store.list(&mut visit).await?;
        }
        Ok(Spellings(tables))
    }
}
