//! Tries whether a directory can be written, and leaves nothing in it.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// A new file without a name, so that not even a kill leaves it behind.
pub fn file_in(directory: &Path) -> io::Result<File> {
    let path = directory.join(format!(".coalescer-check-{:016x}", fastrand::u64(..)));
    let file = File::create_new(&path)?;
    fs::remove_file(path).map(|()| file)
}

/// The absolute `path` if it exists, or else the directory in which it would be created.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path)
}
