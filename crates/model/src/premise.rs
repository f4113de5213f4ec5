//! What a caller has read of a record, and worked its update out from.
//!
//! The store makes the update only if all of that still holds. Otherwise the caller reads again.
//! So whatever the caller concludes from the record is true at the moment of the write, however many
//! instances there are. Such an update is always alone in its patch.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Millis, Name, Record, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Premise {
    /// Nothing. It names a field since a sink knows a question by its asked fields.
    Any(Name),
    Lacks(Name),
    Has(Name),
    /// A value with this [digest](Self::digest).
    Holds(Name, u64),
    /// The record has this many fields.
    Counts(u64),
    Expires(Option<Millis>),
}

impl Premise {
    pub fn digest(value: &Value) -> u64 {
        xxh3_64(value.to_string().as_bytes())
    }

    pub fn field(&self) -> Option<&Name> {
        match self {
            Self::Any(field) | Self::Lacks(field) | Self::Has(field) | Self::Holds(field, _) => {
                Some(field)
            }
            Self::Counts(_) | Self::Expires(_) => None,
        }
    }

    pub fn holds(&self, record: &Record) -> bool {
        let value = self.field().and_then(|field| record.fields.get(field));
        match self {
            Self::Any(_) => true,
            Self::Lacks(_) => value.is_none(),
            Self::Has(_) => value.is_some(),
            Self::Holds(_, digest) => value.map(Self::digest) == Some(*digest),
            Self::Counts(count) => record.fields.len() as u64 == *count,
            // A record without fields reads as absent.
            Self::Expires(deadline) => record.deadline.filter(|_| !record.is_empty()) == *deadline,
        }
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.field().map_or(0, Name::weight)
    }
}
