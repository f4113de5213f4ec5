//! How this store is named, and its errors.

use std::path::Path;

use coalescer_model::Error;

pub fn unavailable(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format_args!("sled: {error}"))
}

pub fn name(path: &Path) -> String {
    format!("sled://{}", path.display())
}
