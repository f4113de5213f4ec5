//! Writes groups, starts segments and removes old ones.

use std::io;

use super::{
    Disk, Group, Opens,
    format::{self, DRAFT, GROUP_HEADER, GroupHeader, SEGMENT_HEADER, SegmentHeader},
};
use crate::{Error, Result};

pub struct Log {
    disk: Box<dyn Disk>,
    salts: fastrand::Rng,
    number: u64,
    salt: u64,
    len: u64,
    /// The segment is a base whose checkpoint has not ended, so recovery cannot see it yet.
    is_draft: bool,
    /// Bytes in the segments before this one.
    older_bytes: u64,
}

impl Log {
    /// The first group must open a base, and so must the first after an error.
    pub fn new(disk: Box<dyn Disk>, seed: u64, existing_bytes: u64) -> Self {
        let salts = fastrand::Rng::with_seed(seed);
        Self {
            disk,
            salts,
            number: 0,
            salt: 0,
            len: 0,
            is_draft: false,
            older_bytes: existing_bytes,
        }
    }

    /// Bytes on disk.
    pub fn size(&self) -> u64 {
        self.older_bytes + self.len
    }

    /// Writes a group, and says whether it and all before it are now durable.
    pub fn write(&mut self, group: &mut Group) -> Result<bool> {
        self.try_write(group).map_err(|error| {
            if self.is_draft && self.disk.remove(DRAFT).is_ok() {
                self.len = 0;
            }
            let path = self.disk.path("");
            Error::unavailable(format_args!(
                "cannot write the journal in {}: {error}",
                path.display()
            ))
        })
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

    /// Removes the segments before the current one, whose checkpoint must be durable. With
    /// `keep`, they are set aside under another name.
    pub fn reclaim(&mut self, keep: bool) -> Result<()> {
        let mut run = || {
            for number in format::segment_numbers(&self.disk.list()?) {
                let name = format::segment_name(number);
                match (number < self.number, keep) {
                    (false, _) => break,
                    (true, true) => self.disk.rename(&name, &format!("{name}.damaged"))?,
                    (true, false) => self.disk.remove(&name)?,
                }
                // Oldest first and one at a time, so that power loss cannot leave a hole.
                self.disk.sync_directory()?;
            }
            io::Result::Ok(())
        };
        run().map_err(|e| {
            Error::unavailable(format_args!("cannot remove an old journal segment: {e}"))
        })?;
        self.older_bytes = 0;
        Ok(())
    }
}
