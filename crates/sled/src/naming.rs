//! How this store is named, and its errors.

use std::path::Path;

use coalescer_model::{Error, Key, RecordId, Result, json::read};

pub fn unavailable(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format_args!("sled: {error}"))
}

pub fn name(path: &Path) -> String {
    format!("sled://{}", path.display())
}

pub fn record_key(id: &RecordId) -> String {
    format!("[{},{}]", serde_json::Value::from(&*id.table), id.key)
}

pub(crate) fn record_id(key: &[u8]) -> Result<RecordId> {
    let key = std::str::from_utf8(key).map_err(unavailable)?;
    let [table, key] = read::array(read::raw(key)?)?[..] else {
        return Err(unavailable("a key is damaged"));
    };
    Ok(RecordId::new(read::text(table)?, Key::from_json(key.get())?))
}
