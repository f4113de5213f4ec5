//! What a built-in store can tell of its contents, beyond single records.

use super::async_trait;
use crate::{RecordId, Result};

/// How many keys one call to a store lists.
pub const PAGE: usize = 10_000;

/// Lets an instance find what an earlier release, or another instance, has left in the store.
#[async_trait]
#[doc(hidden)]
pub trait Inventory: Send + Sync {
    /// A table that is the application's own, such as a mapped one, has none.
    fn may_have_layout(&self, _table: &str) -> bool {
        true
    }

    /// Whether its records are documents, whose keys `7` and `"7"` are to be one.
    fn holds_documents(&self) -> bool {
        false
    }

    /// Whether the login has the right to read notes.
    async fn may_read_notes(&self) -> Result<bool> {
        Ok(true)
    }

    /// Visits every document. Any other store visits the notes that it can find, and for a table
    /// with chunked values the note whose key is that table's name alone.
    async fn list(&self, _visit: &mut (dyn FnMut(RecordId) + Send)) -> Result<()> {
        Ok(())
    }

    /// From now on, this table's flushes see to the parts of its chunked values.
    fn expect_chunks(&self, _table: &str) {}
}
