//! Which record a key names.

use coalescer_model::{Config, Error, Key, RecordId};
use coalescer_redis::keys::to_key;

pub fn no_row() -> Error {
    Error::invalid("the row does not exist, and the table's on_missing lets no update make it")
}

/// `TABLE:KEY` for a configured table, and otherwise a key of the default one.
pub fn record(key: &[u8], config: &Config) -> RecordId {
    let named = key.iter().position(|&byte| byte == b':').and_then(|colon| {
        let (name, table) =
            config.tables.get_key_value(std::str::from_utf8(&key[..colon]).ok()?)?;
        Some((name, table.key.len(), &key[colon + 1..]))
    });
    match named {
        None => to_key(key).into(),
        Some((table, ..=1, key)) => RecordId::new(table, to_key(key)),
        Some((table, parts, key)) => {
            let parts = key.splitn(parts, |&byte| byte == b':').map(to_key);
            RecordId::new(table, Key::Composite(parts.collect()))
        }
    }
}

/// A key without a colon counts as naming the default table.
pub fn names_table(key: &[u8], config: &Config) -> bool {
    let table = match key.iter().position(|&byte| byte == b':') {
        Some(colon) => std::str::from_utf8(&key[..colon]).ok(),
        None => Some(RecordId::DEFAULT_TABLE),
    };
    table.is_some_and(|table| config.tables.contains_key(table))
}
