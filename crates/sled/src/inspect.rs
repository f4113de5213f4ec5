//! What `coalescer check` can tell of a sled database.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use coalescer_model::sink::{Finding, Severity};
use coalescer_support::{blocking, scratch};

use crate::naming::{name, unavailable};

pub async fn findings(path: PathBuf) -> Vec<Finding> {
    let remedy = "name a directory that this user may write";
    let look = move || {
        let failed = |error| unavailable(format_args!("{}: {error}; {remedy}", path.display()));
        look(&path).map_err(failed)
    };
    let store = blocking(look).await;
    let risk = "a power cut can damage a sled database; use SQLite where that matters";
    vec![
        store.unwrap_or_else(|error| Finding::new(Severity::Failure, "store", error)),
        Finding::new(Severity::Risk, "durability", risk),
    ]
}

fn look(path: &Path) -> io::Result<Finding> {
    scratch::file_in(scratch::nearest_existing(path))?;
    let found = |severity, seen| Finding::new(severity, "store", format!("{} {seen}", name(path)));
    let conf = match std::fs::read(path.join("conf")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(found(Severity::Fine, "is created at the first start"));
        }
        conf => conf?,
    };
    File::options().read(true).write(true).open(path.join("db"))?;
    // sled refuses a database whose `conf` differs from its own in these.
    let conf = String::from_utf8_lossy(&conf);
    let has = |setting| conf.lines().any(|line| line == setting);
    Ok(match ["version: 0.34", "use_compression: false", "segment_size: 524288"].map(has) {
        [true, true, true] => {
            found(Severity::Fine, "is of sled 0.34, and writable; its records were not read")
        }
        _ => found(
            Severity::Failure,
            "was not made by sled 0.34 with its default settings; name another directory",
        ),
    })
}
