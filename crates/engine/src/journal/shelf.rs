//! The files of ids in the journal's directory. Each is written once, and removed past the horizon.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use coalescer_core::journal::{Shelf, Shelved};
use coalescer_model::{Error, Result};
use coalescer_support::private;

const DRAFT: &str = "ids.draft";

pub struct IdFiles(pub PathBuf);

struct IdFile(PathBuf, File);

impl IdFiles {
    /// Rising.
    fn numbers(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let name = entry?.file_name();
            numbers
                .extend(name.to_str().and_then(|it| it.strip_suffix(".ids")?.parse::<u64>().ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.0.join(format!("{number:016}.ids"))
    }

    fn write(&self, draft: &Path, bytes: &[u8]) -> io::Result<Box<dyn Shelved>> {
        let mut file = private::file().write(true).truncate(true).open(draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        let path = self.path(self.numbers()?.last().map_or(1, |last| last + 1));
        fs::rename(draft, &path)?;
        File::open(&self.0)?.sync_all()?;
        open(path)
    }

    fn failed(&self, error: io::Error) -> Error {
        let what = format!("cannot keep ids in {}", self.0.display());
        Error::unavailable(format_args!("{what}: {error}")).caused_by(error)
    }
}

fn open(path: PathBuf) -> io::Result<Box<dyn Shelved>> {
    let file = File::open(&path)?;
    Ok(Box::new(IdFile(path, file)))
}

impl Shelf for IdFiles {
    fn all(&self) -> Result<Vec<Box<dyn Shelved>>> {
        let all =
            self.numbers().and_then(|all| all.into_iter().map(|it| open(self.path(it))).collect());
        all.map_err(|error| self.failed(error))
    }

    fn add(&self, bytes: &[u8]) -> Result<Box<dyn Shelved>> {
        let draft = self.0.join(DRAFT);
        self.write(&draft, bytes).map_err(|error| {
            // The journal may need the room.
            let _ = fs::remove_file(&draft);
            self.failed(error)
        })
    }
}

impl Shelved for IdFile {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        (&self.1).seek(io::SeekFrom::Start(offset))?;
        (&self.1).read_exact(bytes)
    }

    /// One that stays is found expired at the next start.
    fn remove(&self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl fmt::Display for IdFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
