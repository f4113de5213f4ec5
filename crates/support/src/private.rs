//! Files and directories that hold users' values, and so are closed to other users of the machine.

#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::{
    fs::{self, DirBuilder, OpenOptions},
    io,
    path::Path,
};

/// Its parents get the usual mode, since they may come to hold other things.
pub fn create_directory(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    path.parent().filter(|parent| !parent.exists()).map_or(Ok(()), fs::create_dir_all)?;
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(path)
}

/// Options that create the file if it is missing.
pub fn file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.mode(0o600);
    options.create(true);
    options
}

/// Closes what everyone may use. What is open to a group alone was opened on purpose, and stays so.
pub fn restrict(path: &Path) {
    #[cfg(unix)]
    if let Ok(mode) = fs::metadata(path).map(|it| it.permissions().mode())
        && mode & 0o007 != 0
    {
        // Only the owner can, and a volume that belongs to another must still be usable.
        let _ = fs::set_permissions(path, fs::Permissions::from_mode(mode & 0o700));
    }
}
