//! Reads the history in local files. It takes no lock, so segments may be renamed or go meanwhile.

use std::{
    io::{self, SeekFrom},
    ops::ControlFlow,
    sync::Arc,
};

use coalescer_core::journal::{Groups, History, Offset, Visitor};
use coalescer_model::{Error, ErrorKind, Result};

use super::{
    disk::{Files, Source},
    format::{self, BadHeader, FIRST_WITH_HISTORY, GROUP_HEADER, SEGMENT_HEADER, SegmentHeader},
    reader::{failed, read_group, read_up_to, scan_files, unknown_format},
};

pub struct Past(pub Arc<dyn Files>);

impl History for Past {
    fn read(&self, from: Offset, visit: Groups<'_>) -> Result<()> {
        let (first, place) = format::number_and_place(from);
        let unreadable = |error| failed(&self.0.path(""), error);
        let numbers = format::all_numbers(&self.0.list().map_err(unreadable)?);
        for number in numbers.into_iter().filter(|&number| number >= first) {
            let Some(mut file) = self.open(number).map_err(unreadable)? else { continue };
            let mut bytes = Vec::new();
            read_up_to(&mut file, SEGMENT_HEADER as u64, &mut bytes).map_err(unreadable)?;
            let salt = match SegmentHeader::decode(&bytes, number) {
                Ok(header) if header.version >= FIRST_WITH_HISTORY => header.salt,
                Ok(_) | Err(BadHeader::Damaged) => continue,
                Err(BadHeader::Version(it)) => return Err(unknown_format(&self.0.path(""), it)),
            };
            let mut place = (if number == first { place } else { 0 }).max(SEGMENT_HEADER as u64);
            file.seek(SeekFrom::Start(place)).map_err(unreadable)?;
            while read_group(&mut file, salt, place, &mut bytes).map_err(unreadable)? {
                if visit(format::offset(number, place), &bytes) == ControlFlow::Break(()) {
                    return Ok(());
                }
                place += (GROUP_HEADER + bytes.len()) as u64;
            }
        }
        Ok(())
    }

    fn replay(&self, read: (Offset, Offset), visit: Visitor<'_>) -> Result<()> {
        let [first, last] = [read.0, read.1].map(|offset| format::number_and_place(offset).0);
        let files = (first..=last).map(|number| (number, format::history_name(number)));
        match scan_files(&*self.0, files, visit)?.gaps.first() {
            None => Ok(()),
            Some(gap) => Err(Error::new(
                ErrorKind::Corrupt,
                format_args!("{gap}; restore it, or stop and run `coalescer journal salvage`"),
            )),
        }
    }
}

impl Past {
    /// Under the names that it has in turn. `None` once it is gone.
    fn open(&self, number: u64) -> io::Result<Option<Box<dyn Source>>> {
        let is_there = |it: &io::Result<_>| {
            !it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let names = [format::segment_name(number), format::history_name(number)];
        names.iter().map(|name| self.0.open(name)).find(is_there).transpose()
    }
}
