//! Tells from an input's first lines what it holds.

use std::io::{self, BufRead};

use coalescer_model::Error;

use super::{
    access_log::{Places, Request},
    csv::{Candidate, Header, Rows, is_break},
    line::Stop,
    reader::{Reader, count_breaks},
};
use crate::{
    Rules,
    frames::{BYTE_ORDER_MARK, Frames},
};

/// The header, or the first whole event, must be within these.
const HEAD_LINES: u64 = 100;
const HEAD_BYTES: usize = 1 << 20;

pub enum Format {
    Unknown,
    Json(Frames),
    Csv(Box<Rows>),
    AccessLog(Frames, Places),
    Ended,
}

impl Format {
    /// Where the next line or item that is not blank begins, and a hash of it. It stays unread.
    pub fn next_line(&self, reader: &mut Reader) -> io::Result<(u64, u64)> {
        let spans_lines = matches!(self, Self::Json(frames) if frames.spans_lines);
        let is_end = |byte: &u8| if spans_lines { *byte == b'}' } else { is_break(*byte) };
        let has_line =
            |it: &[u8]| it.len() >= HEAD_BYTES || it.trim_ascii_start().iter().any(is_end);
        let offset = reader.offset;
        let bytes = reader.look_ahead(has_line)?;
        let bytes = &bytes[..bytes.len().min(HEAD_BYTES)];
        let rest = bytes.trim_ascii_start();
        let line = rest.split(is_end).next().unwrap_or(rest).trim_ascii();
        Ok((offset + (bytes.len() - rest.len()) as u64, xxhash_rust::xxh3::xxh3_64(line)))
    }
}

/// Reads no more than a byte order mark, and a table's title and header. A line that is passed
/// over, though it is no title, goes to `mistakes`.
pub fn find(
    reader: &mut Reader,
    rules: Option<&mut Rules>,
    mistakes: &mut Vec<(u64, Error)>,
) -> Result<Format, Stop> {
    let has_line =
        |it: &[u8]| it.trim_ascii_start().iter().any(|&byte| is_break(byte) || byte == b'}');
    let start = reader.look_ahead(|it| it.len() >= HEAD_BYTES || has_line(it))?;
    if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") {
        return Err(io::Error::other("the file is UTF-16; save it as UTF-8").into());
    }
    if start.starts_with(BYTE_ORDER_MARK.as_bytes()) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    let spans_lines = match reader.buffer().trim_ascii_start() {
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
        [b'{', b'\n' | b'\r', rest @ ..] => !rest.trim_ascii_start().starts_with(b"{"),
        _ => false,
    };
    match rules {
        Some(rules) if !spans_lines => find_events(reader, rules, mistakes),
        _ => Ok(Format::Json(Frames::new(spans_lines))),
    }
}

fn begins_object(line: &[u8], is_first: bool) -> bool {
    let rest = line.trim_ascii().strip_prefix(b"{");
    rest.is_some_and(|rest| is_first || rest.trim_ascii_start().starts_with(b"\""))
}

fn ends_object(line: &[u8]) -> bool {
    line.trim_ascii().ends_with(b"}") && line.windows(2).any(|pair| pair == b"\":")
}

fn find_events(
    reader: &mut Reader,
    rules: &mut Rules,
    mistakes: &mut Vec<(u64, Error)>,
) -> Result<Format, Stop> {
    let wrong = |error| Stop::Wrong(None, error);
    let (mut start, mut breaks, mut nearest) = (0, 0, None::<Candidate>);
    while breaks < HEAD_LINES && start < HEAD_BYTES {
        let bytes = reader.buffer();
        let (rest, are_all) = (&bytes[start..], reader.has_ended || bytes.len() >= HEAD_BYTES);
        let end = rest.iter().position(|&byte| is_break(byte));
        let line = &rest[..end.map_or(rest.len(), |end| end + 1)];
        if rest.is_empty() && are_all {
            break;
        }
        if begins_object(line, nearest.is_none()) {
            return Ok(Format::Json(Frames::new(false)));
        }
        let Some(row) = Candidate::new((rest, are_all), &rules.columns) else {
            reader.more()?;
            continue;
        };
        if !row.is_complete
            && str::from_utf8(line.trim_ascii()).ok().and_then(Request::parse).is_some()
        {
            let places = Places::new(&rules.columns).map_err(wrong)?;
            return Ok(Format::AccessLog(Frames::new(false), places));
        }
        if row.is_complete && !ends_object(line) {
            let end = start + row.len;
            let header = Header::new(row, &rules.columns).map_err(wrong)?;
            let above = (1..).zip(bytes[..start].split(|&byte| byte == b'\n'));
            let mistake =
                || Error::invalid("this row stands above the header, so it is not loaded");
            mistakes.extend(above.filter(|it| header.is_row(it.1)).map(|it| (it.0, mistake())));
            let rows = Rows::new(header, count_breaks(&bytes[..end]), rules);
            reader.consume(end);
            return Ok(Format::Csv(Box::new(rows)));
        }
        (start, breaks) = (start + line.len(), breaks + count_breaks(line));
        if row.likeness > nearest.as_ref().map_or((0, 0), |it| it.likeness) {
            nearest = Some(row);
        }
    }
    nearest
        .map_or(Ok(Format::Json(Frames::new(false))), |it| Err(wrong(it.missing(&rules.columns))))
}
