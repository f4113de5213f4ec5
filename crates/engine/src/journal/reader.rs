//! Reads the journal from its newest base, and tells a torn tail from damage.
//!
//! | Found | Meaning |
//! |---|---|
//! | a bad group with no header after it, in the last segment | a torn write that nobody was told of |
//! | zeros at the end | padding |
//! | a bad group before another header | damage: a group is written only once the last is synced |
//! | a segment shorter than the next one says, or none | damage |
//! | a sound group with an unknown tag | the work of a newer release |
//! | no complete checkpoint | damage: its segment is cut short or gone |

use std::{
    io::{self, Read, SeekFrom},
    path::PathBuf,
};

use coalescer_core::journal::{Entry, Gap, Scan, Visitor};
use coalescer_model::{
    Error, ErrorKind, Result,
    bytes::{Decoded, Input, Stored, Unreadable},
};

use super::{
    disk::{Files, Source},
    format::{self, BadHeader, GROUP_HEADER, GroupHeader, SEGMENT_HEADER, SegmentHeader},
};

struct Segment {
    number: u64,
    path: PathBuf,
    file: Box<dyn Source>,
    len: u64,
    header: SegmentHeader,
    header_is_sound: bool,
}

struct Reader<'a> {
    visit: Visitor<'a>,
    scan: Scan,
    checkpoint_begun: bool,
    checkpoint_ended: bool,
}

pub(super) fn failed(path: &std::path::Path, error: io::Error) -> Error {
    Error::unavailable(format_args!("cannot read {}: {error}", path.display())).caused_by(error)
}

/// Visits every entry that can be read, in order. It changes nothing.
pub fn scan(disk: &dyn Files, visit: Visitor<'_>) -> Result<Scan> {
    let names = disk.list().map_err(|error| failed(&disk.path(""), error))?;
    let numbers = format::numbers(&names, format::segment_name);
    scan_files(disk, numbers.into_iter().map(|it| (it, format::segment_name(it))), visit)
}

/// The same for these segments, each by its number and its name.
pub(super) fn scan_files(
    disk: &dyn Files,
    files: impl Iterator<Item = (u64, String)>,
    visit: Visitor<'_>,
) -> Result<Scan> {
    let mut reader =
        Reader { visit, scan: Scan::default(), checkpoint_begun: false, checkpoint_ended: false };
    let mut segments = Vec::new();
    for (number, name) in files {
        let segment = open(disk, number, &name).map_err(|it| failed(&disk.path(&name), it))??;
        reader.scan.bytes += segment.len;
        if segment.header_is_sound && segment.header.previous_len == 0 {
            segments.clear();
        }
        segments.push(segment);
    }
    if let Some((first, last)) = segments.first().zip(segments.last()) {
        reader.scan.read = (format::offset(first.number, 0), format::offset(last.number, 0));
    }
    let mut segments = segments.into_iter().peekable();
    while let Some(mut segment) = segments.next() {
        let next = segments.peek();
        if let Some(next) =
            next.filter(|next| next.header_is_sound && next.number == segment.number + 1)
        {
            // Past that there is only padding.
            segment.len = segment.len.min(next.header.previous_len);
        }
        reader
            .read(&mut segment, next.is_none())
            .map_err(|error| failed(&segment.path, error))??;
        let cause = match next {
            Some(next) if next.number != segment.number + 1 => "the next segment is missing",
            Some(next) if next.header_is_sound && next.header.previous_len != segment.len => {
                "the segment has lost its end"
            }
            None if !reader.checkpoint_ended && reader.scan.gaps.is_empty() => {
                "the checkpoint is incomplete, or an earlier segment is missing"
            }
            _ => continue,
        };
        reader.gap(&segment, segment.len - reader.scan.torn_bytes, reader.scan.torn_bytes, cause);
    }
    Ok(reader.scan)
}

fn open(disk: &dyn Files, number: u64, name: &str) -> io::Result<Result<Segment>> {
    let (mut file, path) = (disk.open(name)?, disk.path(name));
    let len = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    let mut bytes = Vec::new();
    read_up_to(&mut file, SEGMENT_HEADER as u64, &mut bytes)?;
    let (header, header_is_sound) = match SegmentHeader::decode(&bytes, number) {
        Ok(header) => (header, true),
        Err(BadHeader::Damaged) => (SegmentHeader::guess(&bytes), false),
        Err(BadHeader::Version(version)) => return Ok(Err(unknown_format(&path, version))),
    };
    Ok(Ok(Segment { number, path, file, len, header, header_is_sound }))
}

pub(super) fn unknown_format(path: &std::path::Path, version: u64) -> Error {
    let (path, known) = (path.display(), format::VERSION);
    let message = format!(
        "{path} has format version {version}, and this release reads up to version {known}; \
         it was left untouched. Run the release that wrote it"
    );
    Error::new(ErrorKind::Config, message)
}

fn newer(path: &std::path::Path, offset: u64) -> Error {
    Error::config(format_args!(
        "{} at offset {offset} holds an entry from a newer release; it is not damaged, and was left \
         untouched. Run the release that wrote it",
        path.display()
    ))
}

pub(super) fn read_up_to(file: &mut impl Read, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.clear();
    file.take(len).read_to_end(bytes).map(drop)
}

/// Reads the entries of the group at which the file stands, and says whether they are sound.
pub(super) fn read_group(
    file: &mut impl Read,
    salt: u64,
    offset: u64,
    bytes: &mut Vec<u8>,
) -> io::Result<bool> {
    read_up_to(file, GROUP_HEADER as u64, bytes)?;
    let Some(header) = GroupHeader::decode(bytes, salt, offset) else { return Ok(false) };
    read_up_to(file, header.len, bytes).map(|()| header.matches(bytes, salt))
}

impl Reader<'_> {
    fn gap(&mut self, segment: &Segment, offset: u64, bytes: u64, cause: &'static str) {
        self.scan.gaps.push(Gap::new(segment.path.clone(), offset, bytes, cause));
        (self.visit)(None);
    }

    fn read(&mut self, segment: &mut Segment, is_last: bool) -> io::Result<Result<()>> {
        if !segment.header_is_sound {
            self.gap(segment, 0, SEGMENT_HEADER as u64, "the segment's header is damaged");
        }
        let (salt, mut offset, mut bytes) =
            (segment.header.salt, SEGMENT_HEADER as u64, Vec::new());
        while offset < segment.len {
            if read_group(&mut segment.file, salt, offset, &mut bytes)? {
                match self.entries(&bytes) {
                    Ok(()) => {}
                    Err(Unreadable::UnknownTag) => {
                        return Ok(Err(newer(&segment.path, offset)));
                    }
                    Err(Unreadable::Malformed) => self.gap(
                        segment,
                        offset,
                        bytes.len() as u64,
                        "a group holds a malformed entry",
                    ),
                }
                offset += (GROUP_HEADER + bytes.len()) as u64;
                continue;
            }
            let next = next_header(segment, offset + 1)?;
            let end = next.unwrap_or(segment.len);
            if next.is_none() && is_last && segment.header_is_sound {
                segment.file.seek(SeekFrom::Start(offset))?;
                read_up_to(&mut segment.file, end - offset, &mut bytes)?;
                self.scan.torn_bytes =
                    bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u64 + 1);
            } else {
                self.gap(segment, offset, end - offset, "a group fails its checksum");
            }
            offset = segment.file.seek(SeekFrom::Start(end))?;
        }
        Ok(Ok(()))
    }

    fn entries(&mut self, body: &[u8]) -> Decoded<()> {
        let mut input = Input::new(body);
        while !input.bytes.is_empty() {
            let entry = Entry::take(&mut input)?;
            match entry {
                Entry::CheckpointBegin { .. } => self.checkpoint_begun = true,
                Entry::CheckpointEnd => self.checkpoint_ended |= self.checkpoint_begun,
                _ => {}
            }
            (self.visit)(Some(entry));
        }
        Ok(())
    }
}

/// The offset of the first group header from `offset` on.
fn next_header(segment: &mut Segment, mut offset: u64) -> io::Result<Option<u64>> {
    const STRIDE: u64 = 1 << 16;
    let mut bytes = Vec::new();
    while offset < segment.len {
        segment.file.seek(SeekFrom::Start(offset))?;
        read_up_to(&mut segment.file, STRIDE + GROUP_HEADER as u64, &mut bytes)?;
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let mut candidates = (offset..).zip(bytes.windows(GROUP_HEADER)).take(used);
        let salt = segment.header.salt;
        if let Some((found, _)) =
            candidates.find(|(at, bytes)| GroupHeader::decode(bytes, salt, *at).is_some())
        {
            return Ok(Some(found));
        }
        offset += STRIDE;
    }
    Ok(None)
}
