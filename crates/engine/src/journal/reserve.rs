//! A file that only takes room. On a full disk the journal gets that room, so that what is pending
//! can still be stored, and a start can write its checkpoint.

use std::{fs::File, io, path::Path};

use coalescer_support::private;

/// Besides what a write lacks, for the next few and for the file system's own records.
const EXTRA: u64 = 128 << 10;

/// Without a file where the file system cannot set room aside.
pub struct Reserve {
    file: Option<File>,
    bytes: u64,
}

#[cfg(target_os = "linux")]
fn allocate(file: &File, bytes: std::ops::Range<u64>, keeps_size: bool) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let flags = if keeps_size { FallocateFlags::KEEP_SIZE } else { FallocateFlags::empty() };
    Ok(fallocate(file, flags, bytes.start, bytes.end - bytes.start)?)
}

#[cfg(not(target_os = "linux"))]
fn allocate(_: &File, _: std::ops::Range<u64>, _: bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Reserve {
    pub fn open(directory: &Path) -> Self {
        let file = private::file().write(true).open(directory.join("reserve")).ok();
        let len = file.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |it| it.len());
        let mut reserve = Self { file, bytes: 0 };
        // A copy of the directory may have a hole in its place.
        reserve.resize(len);
        reserve
    }

    pub fn bytes(&self) -> Option<u64> {
        self.file.as_ref().map(|_| self.bytes)
    }

    pub fn resize(&mut self, bytes: u64) {
        let Some(file) = &self.file else { return };
        let grown =
            if bytes > self.bytes { allocate(file, self.bytes..bytes, false) } else { Ok(()) };
        self.bytes = if grown.is_ok() { bytes } else { self.bytes };
        let _ = file.set_len(self.bytes);
        self.file.take_if(|_| grown.is_err_and(|error| !is_full(&error)));
    }

    /// Runs a change once more if the disk had no room for its bytes.
    pub fn draw_on<T>(
        &mut self,
        bytes: u64,
        mut change: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        match change() {
            Err(error) if is_full(&error) && self.bytes > 0 => {
                self.resize(self.bytes.saturating_sub(bytes + EXTRA));
                change()
            }
            outcome => outcome,
        }
    }

    /// Gives a file the room that was just drawn, before another program takes it.
    pub fn hand_to(file: &File, end: u64) {
        let _ = allocate(file, end..end + EXTRA / 8 * 7, true);
    }
}
