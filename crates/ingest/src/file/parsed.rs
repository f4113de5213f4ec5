//! An update on its way from the thread that reads to the one that sends.

use coalescer_model::{Name, Patch, RecordId, Text, Update};

/// A whole update is over twice the size of a plain increment, and most lines are those.
pub enum Parsed {
    Count { record: RecordId, id: Option<Text>, field: Name, by: i64 },
    Other(Box<Update>),
}

impl From<Update> for Parsed {
    #[inline]
    fn from(update: Update) -> Self {
        let is_plain =
            update.lifetime.is_none() && update.mistake.is_none() && !update.is_returning;
        match update.patch.as_count().filter(|_| is_plain) {
            Some((field, by)) => {
                Self::Count { field: field.clone(), by, record: update.record, id: update.id }
            }
            None => Self::Other(update.into()),
        }
    }
}

impl Parsed {
    #[inline]
    pub fn to_update(&self) -> Update {
        match self {
            Self::Count { record, id, field, by } => {
                let mut update = Update::of(record.clone(), Patch::counting(field.clone(), *by));
                update.id.clone_from(id);
                update
            }
            Self::Other(update) => Update::clone(update),
        }
    }
}
