//! All that a store has to offer for chunked values: small named cells that belong to a record.

use std::ops::RangeInclusive;

use crate::{
    Millis, Outcome, RecordId, Text, Value,
    sink::{Sink, Snapshot, async_trait},
};

/// In place of a deadline, and later than any.
pub const NEVER: Millis = Millis::MAX;
/// Far longer than a call to the store takes, or than clocks differ.
pub const GRACE: Millis = 3_600_000;

/// What the manifest starts with that stands in a field for a chunked value.
pub const PREFIX: &str = "coalescer1:parts:";
/// With a store's own header it stays under 128 KiB, to which allocators round it up.
pub const PART_BYTES: usize = 128_000;

pub fn content(value: &Value) -> Option<&[u8]> {
    match value {
        Value::Text(text) => Some(text.as_bytes()),
        Value::Bytes(bytes) => Some(bytes),
        _ => None,
    }
}

/// Whether a field's value goes into parts. One that only looks like a manifest does too, or
/// reading would take it for one.
pub fn is_chunked(value: &Value, above: u64) -> bool {
    content(value).is_some_and(|it| it.len() as u64 > above || it.starts_with(PREFIX.as_bytes()))
}

/// Orders the changes to a cell, so that a late one does nothing. It is never negative.
pub type Stamp = i64;

/// One atomic change to one cell.
pub struct Edit<'a> {
    pub name: &'a str,
    pub action: Action<'a>,
}

pub enum Action<'a> {
    /// Only where there is no such cell. It expires after [`GRACE`] unless it is updated, so a late
    /// copy of this leaves nothing for good.
    Create { stamp: Stamp, data: &'a [u8] },
    /// Only where the cell exists, with one of the `expected` stamps.
    Update {
        expected: RangeInclusive<Stamp>,
        stamp: Stamp,
        data: Option<&'a [u8]>,
        expires: Millis,
    },
    /// Only where the cell exists, with one of the `expected` stamps.
    Remove { expected: RangeInclusive<Stamp> },
}

/// Every call goes to the master, and a failure says what it would mean for a flush.
#[async_trait]
pub trait Cells: Sink {
    /// The data of each of these cells that exists.
    async fn cells(
        &self,
        record: &RecordId,
        names: &[String],
    ) -> Result<Vec<Option<Vec<u8>>>, Outcome>;

    /// Says for each edit whether it was made. They are as durable as a flush.
    async fn edit(&self, record: &RecordId, edits: &[Edit<'_>]) -> Result<Vec<bool>, Outcome>;

    /// Like [`Sink::read`], but only the text or bytes in these fields need be read.
    async fn head(
        &self,
        record: &RecordId,
        fields: &[Text],
        writers: &[u64],
    ) -> Result<Snapshot, Outcome>;
}
