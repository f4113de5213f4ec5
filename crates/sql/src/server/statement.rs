//! One try at a batch, and the statements that it runs.

use coalescer_model::{Flush, Value};

use super::Table;
use crate::shared::Column;

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verb {
    Delete,
    Update,
    Insert,
}

/// The rows that share a verb and a choice of columns.
pub struct Statement<'a> {
    pub verb: Verb,
    /// Those outside the key.
    pub columns: Vec<&'a Column>,
    pub(super) values: Vec<Value>,
    pub(super) width: usize,
}

impl Statement<'_> {
    /// Each is the key's values, and then those of the columns.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[Value]> {
        self.values.chunks(self.width)
    }
}

pub struct Attempt<'a> {
    pub table: &'a Table,
    pub flushes: &'a [Flush],
    pub writers: Vec<i64>,
    /// A retry takes more care to tell the rows at fault from the rest.
    pub is_retry: bool,
    /// Its transaction has begun already, on another table.
    pub is_open: bool,
}
