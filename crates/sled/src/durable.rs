//! Makes what was written to a sled database survive power loss.

use std::{fs::File, io, path::PathBuf};

use parking_lot::{Mutex, RwLock};
use sled::Db;

/// Sinks may share a database. sled's own transactions take a process-wide lock too, and are slower.
pub static LOCK: RwLock<()> = RwLock::new(());

pub struct Syncer {
    db: Db,
    pub path: PathBuf,
    /// The number of the newest blob file that is synced, or `None` once a sync has failed.
    synced_blob: Mutex<Option<i64>>,
}

impl Syncer {
    pub fn new(db: Db) -> io::Result<Self> {
        let path = std::path::absolute(db.context.get_path())?;
        Ok(Self { db, path, synced_blob: Some(-1).into() })
    }

    /// On Linux, sled's own flush leaves the data in the disk's cache, and never syncs blob files.
    pub fn sync(&self) -> io::Result<()> {
        let mut synced_blob = self.synced_blob.lock();
        // A retried sync proves nothing: the kernel may have dropped the pages.
        let before = synced_blob
            .take()
            .ok_or_else(|| io::Error::other("a sync has failed; restart the program"))?;
        self.db.flush()?;
        // Blobs are written under the lock, so none that is listed is half written.
        let (blobs, mut newest) = (self.path.join("blobs"), before);
        let names = {
            let _guard = LOCK.read();
            std::fs::read_dir(&blobs)?
                .map(|entry| Ok(entry?.file_name()))
                .collect::<io::Result<Vec<_>>>()?
        };
        for name in names {
            let Some(number) =
                name.to_str().and_then(|name| name.parse().ok()).filter(|&number| number > before)
            else {
                continue;
            };
            match File::open(blobs.join(name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => file?.sync_all()?,
            }
            newest = newest.max(number);
        }
        let directories =
            [(newest > before).then_some(&*blobs), (before < 0).then_some(&*self.path)];
        directories
            .into_iter()
            .flatten()
            .filter(|_| cfg!(unix))
            .try_for_each(|path| File::open(path)?.sync_all())?;
        File::options().write(true).open(self.path.join("db"))?.sync_data()?;
        *synced_blob = Some(newest.max(0));
        Ok(())
    }
}
