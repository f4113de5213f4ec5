//! All that the outbox needs of a store.

use std::{str::FromStr, sync::Arc};

use coalescer_model::{Error, Result, sink::async_trait};

use super::flavor::Flavor;
use crate::shared::{Mappings, Schema};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It reads the catalogue, and must create nothing.
    Look,
    /// All statements see one moment.
    Read,
    /// MySQL: it sees rows that are not committed yet.
    Peek,
    Write,
}

pub struct Cells(pub Vec<Option<String>>);

#[derive(Default)]
pub struct Reply {
    /// Those of all statements.
    pub rows: Vec<Cells>,
    pub changed: u64,
    pub server: u64,
}

#[async_trait]
pub trait Database: Send + Sync {
    fn flavor(&self) -> Flavor;

    fn mappings(&self) -> &Mappings;

    /// Of a mapped table.
    async fn schema(&self, table: &str) -> Result<Arc<Schema>>;

    /// Runs the statements as one transaction.
    async fn run(&self, mode: Mode, statements: Vec<String>) -> Result<Reply>;
}

impl dyn Database + '_ {
    pub(super) async fn look(&self, sql: String) -> Result<Vec<Cells>> {
        Ok(self.run(Mode::Look, vec![sql]).await?.rows)
    }
}

impl Reply {
    pub fn push(&mut self, cells: impl IntoIterator<Item = Option<String>>) {
        self.rows.push(Cells(Vec::from_iter(cells)));
    }
}

impl Cells {
    /// NULL is empty.
    pub fn text(&self, place: usize) -> &str {
        self.0.get(place).and_then(Option::as_deref).unwrap_or_default()
    }

    pub fn take(&mut self, place: usize) -> Option<String> {
        self.0.get_mut(place)?.take()
    }

    /// NULL is 0.
    pub fn number<T: FromStr + Default>(&self, place: usize) -> Result<T> {
        match self.text(place) {
            "" => Ok(T::default()),
            text => text.parse().map_err(|_| Error::invalid("a column holds no exact number")),
        }
    }
}
