//! What the SQL sinks share. Both lock a row, apply its patch here, and write it back.

mod column;

mod mapping;

pub use column::ColumnType;

pub use mapping::{Column, Mapped, Mappings, Schema};

/// The version of the tables that the sinks create.
pub const FORMAT: i64 = 1;

/// Quotes a name from the configuration or the catalogue.
pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn check_format(version: i64) -> crate::Result<()> {
    if version == FORMAT {
        return Ok(());
    }
    Err(crate::Error::config(format_args!(
        "the store's coalescer tables have format version {version}, and this release reads version {FORMAT}"
    )))
}

pub const NO_ROW_CHANGED: &str =
    "the statement changed no row: a trigger, a row policy or a conflict clause passed it by";
