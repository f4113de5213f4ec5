//! A set of named fields.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Millis, Name, Path, Text, Value, timestamp};

/// A record's fields and its expiry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[doc(hidden)]
    pub fields: BTreeMap<Name, Value>,
    #[doc(hidden)]
    pub deadline: Option<Millis>,
}

impl Record {
    /// The value at a path. An integer name also finds its digits, as JSON stores spell it.
    pub fn get(&self, path: impl Into<Path>) -> Option<&Value> {
        let path = path.into();
        path.rest.iter().try_fold(self.fields.get(&path.field)?, |value, name| {
            let Value::Map(entries) = value else { return None };
            entries.get(name).or_else(|| entries.get(&Name::Text(name.to_text())))
        })
    }

    /// The integer at a path.
    pub fn int(&self, path: impl Into<Path>) -> Option<i64> {
        self.get(path)?.as_i64()
    }

    /// The fields, ordered by name.
    pub fn fields(&self) -> impl Iterator<Item = (Text, &Value)> {
        self.fields.iter().map(|(name, value)| (name.to_text(), value))
    }

    /// Whether it has no fields, and so reads as absent.
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// When the record expires.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.deadline.map(timestamp)
    }

    /// Sets a field, for a sink that builds the record it has read. Null and empty values are left out.
    pub fn insert(&mut self, field: impl Into<Text>, value: Value) {
        if !value.is_absent() {
            self.fields.insert(Name::Text(field.into()), value);
        }
    }

    /// Sets the expiry, for a sink that builds the record it has read.
    pub fn set_expires_at(&mut self, time: Option<Timestamp>) {
        self.deadline = time.map(Timestamp::as_millisecond);
    }

    /// The members of its largest list, set or map.
    #[doc(hidden)]
    pub fn most_members(&self) -> u64 {
        self.fields.values().map(Value::members).max().unwrap_or(0)
    }

    /// The heap that this record takes, estimated.
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        self.fields.iter().map(|(name, value)| 100 + name.weight() + value.weight()).sum()
    }

    #[doc(hidden)]
    pub fn expire(&mut self, now: Millis) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            *self = Self::default();
        }
    }
}
