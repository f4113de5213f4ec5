//! Finds the header of a CSV or TSV file, whatever its separator, and then reads its rows.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    io::{self, BufRead},
};

use csv_core::ReadRecordResult;

use super::{missing_columns, position::Reader};
use crate::{
    Error, Result,
    ingest::{
        frames::FRAME_BYTES,
        rules::{Cell, Column, folded},
    },
};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must end within these.
const HEAD_LINES: u64 = 100;
const HEAD_BYTES: u64 = 1 << 20;
const MOST_CELLS: usize = 1 << 16;

/// The rows of a file under one separator.
struct Parser {
    csv: csv_core::Reader,
    separator: u8,
    /// The row's cells, joined, and where each ends. Both have room to spare.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    len: usize,
    cells: usize,
    is_complete: bool,
    /// The row as the file has it.
    raw: Vec<u8>,
}

impl Parser {
    fn new(separator: u8) -> Self {
        let csv = csv_core::ReaderBuilder::new().delimiter(separator).build();
        let (bytes, ends) = (vec![0; 1024], vec![0; 64]);
        Self { csv, separator, bytes, ends, len: 0, cells: 0, is_complete: false, raw: Vec::new() }
    }

    /// Reads up to the end of a row, and gives the bytes that it used.
    #[inline]
    fn feed(&mut self, input: &[u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.is_complete) {
            (self.len, self.cells) = (0, 0);
            self.raw.clear();
        }
        let mut used = 0;
        while used < input.len() && !self.is_complete {
            let (bytes, ends) = (&mut self.bytes[self.len..], &mut self.ends[self.cells..]);
            let (result, read, len, cells) = self.csv.read_record(&input[used..], bytes, ends);
            (used, self.len, self.cells) = (used + read, self.len + len, self.cells + cells);
            match result {
                _ if self.len > FRAME_BYTES || self.cells > MOST_CELLS => {
                    return Err(io::Error::other(
                        "the row is over the limit of 16 MiB or 65,536 cells; is a quote left open?",
                    ));
                }
                ReadRecordResult::OutputFull => self.bytes.resize(2 * self.len, 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.cells, 0),
                result => self.is_complete = result == ReadRecordResult::Record,
            }
        }
        // Blank lines before a row are not kept.
        let part = &input[..used];
        self.raw.extend_from_slice(if self.raw.is_empty() {
            part.trim_ascii_start()
        } else {
            part
        });
        Ok(used)
    }

    /// The parser lets a quote end in mid-cell, so two stray ones would swallow the rows between.
    fn has_stray_quote(&self) -> bool {
        let (mut is_quoted, mut has_break, mut before) = (false, false, self.separator);
        for &byte in &self.raw {
            let is_end = [self.separator, b'\r', b'\n', b'"', b' '].contains(&byte);
            match byte {
                _ if !is_quoted && has_break && before == b'"' && !is_end => return true,
                b'"' if is_quoted || before == b'"' => is_quoted = !is_quoted,
                b'"' if before == self.separator => (is_quoted, has_break) = (true, false),
                b'\n' | b'\r' => has_break = true,
                _ => {}
            }
            before = byte;
        }
        false
    }

    #[inline]
    fn cell(&self, place: usize) -> &[u8] {
        let start = place.checked_sub(1).and_then(|before| self.ends.get(before));
        let end = self.ends[..self.cells].get(place);
        end.map_or(&[], |&end| &self.bytes[start.copied().unwrap_or(0)..end])
    }

    fn names(&self) -> Vec<String> {
        // A space before a quote keeps the parser from taking it for one.
        let name =
            |place| String::from_utf8_lossy(self.cell(place)).trim().trim_matches('"').into();
        (0..self.cells).map(name).collect()
    }
}

pub struct Rows {
    parser: Parser,
    header: Vec<String>,
    /// For each of the rules' columns, its place in a row.
    places: Vec<Option<usize>>,
    /// Line breaks that the parser has not seen.
    pub skipped_breaks: u64,
    /// The last row was ended by the end of the file.
    pub is_unfinished: bool,
}

pub enum Head {
    Rows(Box<Rows>),
    /// JSON begins after this many lines.
    Json(u64),
    Empty,
}

/// Tries every separator side by side, up to the first row that names the columns.
pub fn find_header(reader: &mut Reader, columns: &[Column]) -> io::Result<Result<Head>> {
    let mut parsers = Vec::from(SEPARATORS.map(Parser::new));
    let (mut nearest, mut breaks) = ((0, Vec::new()), 0);
    let needed = || columns.iter().filter(|it| it.is_needed);
    while breaks < HEAD_LINES && reader.offset < HEAD_BYTES {
        let next = reader.fill_buf()?.first().copied();
        reader.consume(next.iter().len());
        let byte = next.unwrap_or(b'\n');
        breaks += u64::from(byte == b'\n');
        let mut best = None::<(usize, usize)>;
        for (place, parser) in parsers.iter_mut().enumerate() {
            parser.feed(&[byte])?;
            if !parser.is_complete {
                continue;
            }
            let names = parser.names();
            let found = BTreeSet::from_iter(names.iter().map(|name| folded(name)));
            let count = columns.iter().filter(|it| found.contains(&folded(&it.name))).count();
            let width = names.iter().filter(|name| !name.is_empty()).count();
            if count > 0 && needed().all(|it| found.contains(&folded(&it.name))) {
                best = best.filter(|best| best.1 >= width).or(Some((place, width)));
            } else if (count, width) > (nearest.0, nearest.1.len()) {
                nearest = (count, names.into_iter().filter(|name| !name.is_empty()).collect());
            }
        }
        if let Some((place, _)) = best {
            return Ok(Rows::new(parsers.swap_remove(place), columns).map(Head::Rows));
        }
        match next {
            None => break,
            Some(b'\n') if reader.peek()?.starts_with(b"{\"") => return Ok(Ok(Head::Json(breaks))),
            Some(_) => {}
        }
    }
    let (_, found) = nearest;
    let is_missing = |it: &&Column| found.iter().all(|name| folded(name) != folded(&it.name));
    Ok(match found.is_empty() && reader.peek()?.is_empty() {
        true => Ok(Head::Empty),
        false => Err(missing_columns(needed().filter(is_missing), &found)),
    })
}

impl Rows {
    fn new(parser: Parser, columns: &[Column]) -> Result<Box<Self>> {
        let header = parser.names();
        let place = |Column { name, .. }: &Column| {
            let all = |is_it: &dyn Fn(&str) -> bool| {
                Vec::from_iter((0..header.len()).filter(|&place| is_it(&header[place])))
            };
            match (&all(&|own| own == name)[..], &all(&|own| folded(own) == folded(name))[..]) {
                (&[place], _) | (_, &[place]) => Ok(Some(place)),
                (_, []) => Ok(None),
                _ => Err(Error::config(format_args!("the header names the column {name:?} twice"))),
            }
        };
        let places = columns.iter().map(place).collect::<Result<_>>()?;
        Ok(Box::new(Self { parser, header, places, skipped_breaks: 0, is_unfinished: false }))
    }

    pub fn has_semicolons(&self) -> bool {
        self.parser.separator == b';'
    }

    /// The line on which the row that is being read began.
    pub fn line(&self) -> u64 {
        let Parser { csv, bytes, len, .. } = &self.parser;
        let within = bytes[..*len].iter().filter(|&&byte| byte == b'\n').count();
        self.skipped_breaks + csv.line() - within as u64
    }

    /// Reads the next row, and gives its line. A `growing` file may end within a quote.
    #[inline]
    pub fn next(&mut self, reader: &mut Reader, is_growing: bool) -> io::Result<Option<u64>> {
        loop {
            let chunk = reader.fill_buf()?;
            self.is_unfinished = chunk.is_empty();
            let input = if self.is_unfinished { b"\n" } else { chunk };
            let used = self.parser.feed(input)?;
            let has_break = input[used - 1] == b'\n';
            reader.consume(if self.is_unfinished { 0 } else { used });
            match (self.parser.is_complete, self.is_unfinished) {
                (true, _) => return Ok(Some(self.line() - u64::from(has_break))),
                (false, false) => {}
                (false, true) if self.parser.len == 0 => return Ok(None),
                (false, true) if is_growing => return Ok(Some(self.line())),
                (false, true) => return Err(io::Error::other("a quote is never closed")),
            }
        }
    }

    pub fn is_in_quote(&self) -> bool {
        !self.parser.is_complete
    }

    /// Whether the row is blank, or is the header again, as in files that were joined.
    #[inline]
    pub fn is_no_event(&self) -> bool {
        let Self { parser, header, .. } = self;
        let last = header.len() - 1;
        parser.bytes[..parser.len].trim_ascii().is_empty()
            || last > 0
                && parser.cell(last).trim_ascii() == header[last].as_bytes()
                && parser.names().iter().map(|it| folded(it)).eq(header.iter().map(|it| folded(it)))
    }

    /// Some programs leave out empty cells at the end, but one cell alone is a note.
    #[inline]
    pub fn check_shape(&self) -> Result<()> {
        let text = &self.parser.bytes[..self.parser.len];
        if text.contains(&b'\n') && self.parser.has_stray_quote() {
            return Err(Error::invalid(format_args!(
                "a quote opens here and ends in the middle of a cell, {} line(s) further on; none \
                 of those lines is loaded",
                text.iter().filter(|&&byte| byte == b'\n').count()
            )));
        }
        let (cells, width) = (self.parser.cells, self.header.len());
        let has_more = (width..cells).any(|place| !self.parser.cell(place).trim_ascii().is_empty());
        if has_more || cells == 1 && width > 1 {
            return Err(Error::invalid(format_args!(
                "the row has {cells} cell(s), and the header has {width}"
            )));
        }
        Ok(())
    }

    #[inline]
    pub fn cell(&self, column: usize) -> Result<Option<Cell<'_>>> {
        let bytes = self.places[column].map_or(&[][..], |place| self.parser.cell(place));
        let text =
            str::from_utf8(bytes).map_err(|_| Error::invalid("not UTF-8; save it as that"))?;
        // The parser takes a quote after a space for text.
        let quoted =
            text.strip_prefix(' ').and_then(|it| it.trim().strip_prefix('"')?.strip_suffix('"'));
        let text =
            quoted.map_or(text.trim().into(), |it| Cow::from(it.trim().replace("\"\"", "\"")));
        Ok((!text.is_empty()).then_some(Cell::Text(text)))
    }
}
