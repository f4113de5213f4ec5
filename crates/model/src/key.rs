//! What names a record.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Text, limits};

/// A record's key. Tuples make composite keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Key {
    /// An integer.
    Int(i64),
    /// A string.
    Text(Text),
    /// Bytes.
    Bytes(Box<[u8]>),
    /// Several of the other kinds.
    Composite(Box<[Key]>),
}

impl Key {
    /// The parts of a composite key, or else the key itself.
    #[inline]
    pub fn parts(&self) -> &[Key] {
        match self {
            Self::Composite(parts) => parts,
            single => std::slice::from_ref(single),
        }
    }

    /// Of a key that is not composite.
    #[inline]
    fn part_len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Int(_) | Self::Composite(_) => 8,
        }
    }

    #[inline]
    fn weight(&self) -> usize {
        match self {
            Self::Int(_) => 0,
            Self::Text(text) => text.weight(),
            Self::Bytes(bytes) => bytes.len() + 16,
            Self::Composite(parts) => parts.iter().map(|part| 32 + part.weight()).sum(),
        }
    }

    fn validate(&self) -> Result<()> {
        if let Self::Composite(parts) = self {
            let nested = parts.iter().any(|part| matches!(part, Self::Composite(_)));
            if nested || parts.is_empty() || parts.len() > limits::KEY_PARTS {
                return Err(Error::invalid(format_args!(
                    "key: a composite key holds 1 to {} strings, integers or bytes",
                    limits::KEY_PARTS
                )));
            }
        }
        match self.parts().iter().map(Self::part_len).sum() {
            0..=limits::KEY_BYTES => Ok(()),
            len => Err(Error::invalid(format_args!(
                "key: {len} bytes is over the limit of {}",
                limits::KEY_BYTES
            ))),
        }
    }
}

conversions!(Key: &str, String, &String, Text => |text| Key::Text(text.into()));
conversions!(Key: i64, i32, u32 => |number| Key::Int(number.into()));
conversions!(Key: &[u8], Vec<u8> => |bytes| Key::Bytes(bytes.into()));
conversions!(Key: &Key => |key| key.clone());

macro_rules! tuple_key {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Into<Key>),+> From<($($part),+)> for Key {
            fn from(parts: ($($part),+)) -> Self {
                Self::Composite([$(parts.$index.into()),+].into())
            }
        }
    };
}
tuple_key!(A 0, B 1);
tuple_key!(A 0, B 1, C 2);
tuple_key!(A 0, B 1, C 2, D 3);

/// A table and a key. A bare key converts to a record of the default table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RecordId {
    /// The table.
    pub table: Text,
    /// The key.
    pub key: Key,
}

impl RecordId {
    /// The table of an update that names none.
    pub const DEFAULT_TABLE: &str = "records";

    /// The record with this key in this table.
    #[inline]
    pub fn new(table: impl Into<Text>, key: impl Into<Key>) -> Self {
        Self { table: table.into(), key: key.into() }
    }

    #[inline]
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        self.table.weight() + self.key.weight()
    }

    #[inline]
    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        let is_short = matches!(self.key, Key::Int(_))
            || matches!(&self.key, Key::Text(text) if text.len() <= limits::KEY_BYTES);
        if is_short && (1..=limits::TABLE_BYTES).contains(&self.table.len()) {
            return Ok(());
        }
        self.validate_any()
    }

    fn validate_any(&self) -> Result<()> {
        if !(1..=limits::TABLE_BYTES).contains(&self.table.len()) {
            let limit = limits::TABLE_BYTES;
            return Err(Error::invalid(format_args!("table: a name has 1 to {limit} bytes")));
        }
        self.key.validate()
    }
}

impl<K: Into<Key>> From<K> for RecordId {
    #[inline]
    fn from(key: K) -> Self {
        Self { table: const { Text::fixed(Self::DEFAULT_TABLE) }, key: key.into() }
    }
}

conversions!(RecordId: &RecordId => |record| record.clone());

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {} of table {:?}", self.key, self.table)
    }
}

/// Holds the keys of the Redis port in front of Redis, which clients also change directly.
pub const RAW_TABLE: &str = "(redis)";
/// Its records stand for no stored ones. They gather the atomic batches that the store is to judge.
pub const BATCH_TABLE: &str = "(batches)";

impl RecordId {
    #[inline]
    #[doc(hidden)]
    pub fn is_batch(&self) -> bool {
        &*self.table == BATCH_TABLE
    }

    #[inline]
    #[doc(hidden)]
    pub fn is_raw(&self) -> bool {
        &*self.table == RAW_TABLE
    }
}
