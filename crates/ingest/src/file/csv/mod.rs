//! The rows of a CSV or TSV file.

mod cells;
mod header;

use std::io::BufRead;

use coalescer_model::{Error, Result};

use self::cells::{Cells, MOST_CELLS, Quotes, Shape};
pub use self::{
    cells::is_break,
    header::{Candidate, Header},
};
use super::{
    line::{Line, Stop},
    reader::{Reader, count_breaks},
};
use crate::{
    Rules,
    frames::{BYTE_ORDER_MARK, FRAME_BYTES},
    rules::{Cell, folded},
};

pub struct Rows {
    header: Header,
    /// Where that begins, or 0 for the file's first.
    pub header_offset: u64,
    /// The row that was read last, as the file has it.
    row: Vec<u8>,
    cells: Cells,
    /// Line breaks so far.
    pub breaks: u64,
}

/// The lines that are not blank.
fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| is_break(byte)).filter(|line| !is_break(line[0]))
}

impl Rows {
    pub fn new(header: Header, breaks: u64, rules: &mut Rules) -> Self {
        if header.separator == b';' {
            rules.doubt_points();
        }
        Self { header, header_offset: 0, row: Vec::new(), cells: Cells::default(), breaks }
    }

    /// Goes to where an earlier run found another header, and reads that.
    pub fn skip_to_header(
        &mut self,
        offset: u64,
        reader: &mut Reader,
        rules: &mut Rules,
    ) -> Result<(), Stop> {
        self.breaks += reader.skip_to(offset)?;
        let row = loop {
            match Candidate::new((reader.buffer(), reader.has_ended), &rules.columns) {
                Some(row) => break row,
                None => reader.more()?,
            }
        };
        let header = Header::new(row, &rules.columns);
        let header = header.map_err(|error| Stop::Wrong(Some(self.breaks + 1), error))?;
        *self = Self { header_offset: offset, ..Self::new(header, self.breaks, rules) };
        Ok(())
    }

    /// Reads the next row, and gives its line's number. An `is_followed` file may end within it.
    #[inline]
    pub fn next(
        &mut self,
        reader: &mut Reader,
        rules: &mut Rules,
        is_followed: bool,
    ) -> Result<Option<(u64, Line)>, Stop> {
        let (shape, is_ambiguous) = loop {
            let blank = reader.buffer().iter().take_while(|&&byte| is_break(byte)).count();
            self.breaks += count_breaks(&reader.buffer()[..blank]);
            reader.consume(blank);
            let bytes = reader.buffer();
            if bytes.is_empty() && reader.has_ended {
                return Ok(None);
            }
            let are_all = reader.has_ended || bytes.len() >= FRAME_BYTES;
            let bytes = (&bytes[..bytes.len().min(FRAME_BYTES)], are_all);
            match self.split(bytes, rules.quotes, is_followed && reader.has_ended) {
                Some(found) => break found,
                None => reader.more()?,
            }
        };
        let (line, offset) = (self.breaks + 1, reader.offset);
        if shape.len == FRAME_BYTES || self.cells.len() > MOST_CELLS {
            return Err(std::io::Error::other(
                "the row is over the limit of 16 MiB or 65,536 cells",
            )
            .into());
        }
        if is_followed && reader.has_ended && shape.is_open {
            return Ok(Some((line, Line::Unfinished("a quote is not closed yet"))));
        }
        if is_followed && !shape.has_end {
            return Ok(Some((line, Line::WITHOUT_BREAK)));
        }
        self.row.clear();
        self.row.extend_from_slice(&reader.buffer()[..shape.len]);
        self.breaks += count_breaks(&self.row);
        reader.consume(shape.len);
        let wrong = |error| Stop::Wrong(Some(line), error);
        if is_ambiguous {
            return Err(wrong(Error::config(
                "the quotes here are either text, or enclose one cell that holds separators or \
                 line breaks; set quotes (--quotes) to true if they enclose cells, or to false",
            )));
        }
        if let Some(header) = self.as_header(rules).map_err(wrong)? {
            *self = Self { header_offset: offset, ..Self::new(header, self.breaks, rules) };
            return Ok(Some((line, Line::Blank)));
        }
        Ok(Some((line, self.judge(shape).map_err(wrong)?)))
    }

    /// Finds the cells of the next row, and says whether its quotes can be read in two ways.
    /// `None` if that takes more bytes. The result must not depend on how many have arrived.
    #[inline]
    fn split(
        &mut self,
        bytes: (&[u8], bool),
        quotes: Option<bool>,
        may_grow: bool,
    ) -> Option<(Shape, bool)> {
        let Self { header, cells, .. } = self;
        let (separator, width) = (header.separator, header.width());
        let kind = if quotes == Some(false) { Quotes::Text } else { Quotes::Enclose };
        let enclosed = cells.split(bytes, separator, kind);
        let is_plain = |it: &Shape| {
            !it.has_stray && !it.holds_break && (!it.holds_separator || cells.len() >= width)
        };
        if quotes.is_some() || enclosed.as_ref().is_some_and(is_plain) {
            return enclosed.map(|shape| (shape, false));
        }
        if separator != b'\t' {
            let shape = enclosed?;
            let row = &bytes.0[..shape.len];
            // Only a program that encloses cells doubles a quote.
            let is_ambiguous = !shape.has_stray
                && !row.windows(2).any(|pair| pair == b"\"\"")
                && lines(row).all(|line| header.fits(line));
            return Some((shape, is_ambiguous));
        }
        // Text has next to no tabs, so lines with just the right number of them are rows.
        let mut whole = lines(bytes.0).filter(|it| bytes.1 || is_break(it[it.len() - 1]));
        let first = whole.next()?;
        let is_one_line = |it: Shape| !(it.holds_break || it.is_open && may_grow);
        if header.fits(first)
            && (enclosed.is_some_and(is_one_line) || header.fits(whole.next().unwrap_or_default()))
        {
            return cells.split(bytes, separator, Quotes::WithinCells).map(|shape| (shape, false));
        }
        enclosed.map(|it| (it, it.holds_both || it.holds_separator && cells.len() < width))
    }

    /// The row as a header, if another file begins with it.
    #[inline]
    fn as_header(&self, rules: &Rules) -> Result<Option<Header>> {
        let Self { header, row, cells, .. } = self;
        let has_mark = row.starts_with(BYTE_ORDER_MARK.as_bytes());
        let names = cells.raw(row).filter(|cell| header.may_know(cell)).count();
        let is_odd = cells.len() == 1 && header.width() > 1;
        if names < if cells.len() > header.width() { 1 } else { 2 } && !has_mark && !is_odd {
            return Ok(None);
        }
        match Candidate::new((row, true), &rules.columns) {
            Some(row) if self.fused_names().is_none() && header.gives_way_to(&row, has_mark)? => {
                Header::new(row, &rules.columns).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The names past the row's end, if a file without a last line break was joined to the next.
    fn fused_names(&self) -> Option<Vec<String>> {
        let width = self.header.width();
        if self.cells.len() + 1 != 2 * width || width == 1 {
            return None;
        }
        let names = Vec::from_iter(self.cells.names(&self.row).iter().map(|it| folded(it)));
        let (own, past) = names.split_at(width);
        let is_name = |name: &String| !name.is_empty() && self.header.names.contains(name);
        let ends_in_name =
            |name: &String| !past.contains(name) && own[width - 1].ends_with(&**name);
        let is_fused = past.iter().all(is_name)
            && !own.iter().any(is_name)
            && self.header.names.iter().any(ends_in_name);
        is_fused.then(|| past.to_vec())
    }

    /// Some programs leave out empty cells at the end, but one cell alone is a note.
    #[inline]
    fn judge(&self, shape: Shape) -> Result<Line> {
        let (cells, width) = (self.cells.len(), self.header.width());
        let has_more = self.cells.raw(&self.row).skip(width).any(|cell| !cell.is_empty());
        Ok(if self.cells.raw(&self.row).all(<[u8]>::is_empty) {
            Line::Blank
        } else if has_more && self.fused_names().is_some_and(|it| it != self.header.names[1..]) {
            return Err(Error::config(
                "another header begins in the middle of this line; put a line break before it",
            ));
        } else if shape.has_stray {
            Line::Mistake(Error::invalid(
                "a quote opens a cell here, and none closes it; if quotes are plain text in this \
                 file, set quotes (--quotes) to false",
            ))
        } else if has_more || cells == 1 && width > 1 {
            Line::Mistake(Error::invalid(format_args!(
                "the row has {cells} cell(s), and the header has {width}"
            )))
        } else {
            Line::Event
        })
    }

    #[inline]
    pub fn cell(&self, column: usize) -> Result<Option<Cell<'_>>> {
        let Some(place) = self.header.places[column] else { return Ok(None) };
        let text = self.cells.text(&self.row, place);
        let text = text.ok_or_else(|| Error::invalid("not UTF-8; save it as that"))?;
        Ok((!text.is_empty()).then_some(Cell::Text(text)))
    }
}
