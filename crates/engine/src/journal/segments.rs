//! The log in local files: writes groups, starts segments and removes old ones.

use std::io;

use coalescer_core::journal::{Group, Log, Opens, Scan, Visitor};
use coalescer_model::{Error, Result};

use super::{
    disk::Disk,
    format::{self, DRAFT, GROUP_HEADER, GroupHeader, SEGMENT_HEADER, SegmentHeader},
    reader,
};

pub struct Segments {
    disk: Box<dyn Disk>,
    salts: fastrand::Rng,
    number: u64,
    salt: u64,
    len: u64,
    /// The segment is a base whose checkpoint has not ended, so recovery cannot see it yet.
    is_draft: bool,
    /// Bytes in the segments before this one.
    older_bytes: u64,
    /// Old segments are set aside under another name, and not removed.
    keeps_old: bool,
}

impl Log for Segments {
    fn replay(&mut self, visit: Visitor<'_>) -> Result<Scan> {
        reader::scan(&*self.disk, visit).inspect(|scan| self.older_bytes = scan.bytes)
    }

    fn write(&mut self, group: &mut Group) -> Result<bool> {
        self.try_write(group).map_err(|error| {
            if self.is_draft && self.disk.remove(DRAFT).is_ok() {
                self.len = 0;
            }
            let path = self.disk.path("");
            let what = format!("cannot write the journal in {}", path.display());
            Error::unavailable(format_args!("{what}: {error}")).caused_by(error)
        })
    }

    fn reclaim(&mut self) -> Result<()> {
        self.remove_old().map_err(|error| {
            Error::unavailable(format_args!("cannot remove an old journal segment: {error}"))
                .caused_by(error)
        })
    }

    fn size(&self) -> u64 {
        self.older_bytes + self.len
    }
}

impl Segments {
    pub fn new(disk: impl Disk, seed: u64) -> Self {
        Self {
            disk: Box::new(disk),
            salts: fastrand::Rng::with_seed(seed),
            number: 0,
            salt: 0,
            len: 0,
            is_draft: false,
            older_bytes: 0,
            keeps_old: false,
        }
    }

    pub fn keeping_old(self) -> Self {
        Self { keeps_old: true, ..self }
    }

    fn try_write(&mut self, group: &mut Group) -> io::Result<bool> {
        if let Some(opens) = group.opens {
            self.open_segment(opens)?;
        }
        let (header, body) = group.bytes.split_at_mut(GROUP_HEADER);
        header.copy_from_slice(
            GroupHeader::of(body, self.salt).encode(self.salt, self.len).as_flattened(),
        );
        self.len += group.bytes.len() as u64;
        self.disk.append(&group.bytes)?;
        if self.is_draft && !group.ends_checkpoint {
            return Ok(false);
        }
        self.disk.sync()?;
        if self.is_draft {
            self.publish()?;
        }
        Ok(true)
    }

    fn open_segment(&mut self, opens: Opens) -> io::Result<()> {
        let previous_len = if opens == Opens::Next { self.len } else { 0 };
        if !self.is_draft {
            self.older_bytes += self.len;
        }
        (self.is_draft, self.len, self.salt) = (true, SEGMENT_HEADER as u64, self.salts.u64(..));
        self.number = 1 + format::segment_numbers(&self.disk.list()?).pop().unwrap_or(0);
        self.disk.create(DRAFT)?;
        self.disk.append(&SegmentHeader { salt: self.salt, previous_len }.encode(self.number))?;
        if opens == Opens::Next {
            self.disk.sync()?;
            self.publish()?;
        }
        Ok(())
    }

    fn publish(&mut self) -> io::Result<()> {
        self.disk.rename(DRAFT, &format::segment_name(self.number))?;
        self.is_draft = false;
        self.disk.sync_directory()
    }

    fn remove_old(&mut self) -> io::Result<()> {
        for number in format::segment_numbers(&self.disk.list()?) {
            let name = format::segment_name(number);
            match (number < self.number, self.keeps_old) {
                (false, _) => break,
                (true, true) => self.disk.rename(&name, &format!("{name}.damaged"))?,
                (true, false) => self.disk.remove(&name)?,
            }
            // Oldest first and one at a time, so that power loss cannot leave a hole.
            self.disk.sync_directory()?;
        }
        self.older_bytes = 0;
        Ok(())
    }
}
