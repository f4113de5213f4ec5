//! Cuts a row into its cells, and notes what its quotes enclose.
//!
//! A library's parser takes every quote at a cell's start for an opening one, and does not say so.
//! But many programs write quotes as plain text, and then two of them fuse what lies between.

use std::borrow::Cow;

use crate::frames::BYTE_ORDER_MARK;

#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    /// They can enclose separators and line breaks.
    Enclose,
    /// A pair around a whole cell is taken off, and any other is text.
    WithinCells,
    Text,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
    is_quoted: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// With the byte that ends the row, if there is one.
    pub len: usize,
    pub has_end: bool,
    /// What some quoted cell holds.
    pub holds_separator: bool,
    pub holds_break: bool,
    pub holds_both: bool,
    /// A quote opens a cell, and none closes it. It was taken for text.
    pub has_stray: bool,
    /// No quote at all follows that one.
    pub is_open: bool,
}

/// Where a row's cells lie in its bytes.
#[derive(Default)]
pub struct Cells(Vec<Span>);

pub const MOST_CELLS: usize = 1 << 16;

pub fn is_break(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

fn after_spaces(bytes: &[u8], start: usize) -> usize {
    start + bytes[start..].iter().take_while(|&&byte| byte == b' ').count()
}

/// The first quote from `start` on that is not doubled.
fn closing_quote(bytes: &[u8], mut start: usize) -> Option<usize> {
    loop {
        let quote = start + memchr::memchr(b'"', &bytes[start..])?;
        if bytes.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        start = quote + 2;
    }
}

impl Cells {
    /// Finds the row at the start of `bytes`. `None` if that takes more of them, unless `are_all`.
    #[inline]
    pub fn split(
        &mut self,
        (bytes, are_all): (&[u8], bool),
        separator: u8,
        quotes: Quotes,
    ) -> Option<Shape> {
        self.0.clear();
        let ends_cell = |byte: &u8| *byte == separator || is_break(*byte);
        let mut shape = Shape::default();
        let mark = BYTE_ORDER_MARK.as_bytes();
        let mut start = if bytes.starts_with(mark) { mark.len() } else { 0 };
        loop {
            let len = bytes[start..].iter().position(ends_cell);
            let mut end = len.map_or(bytes.len(), |len| start + len);
            let (mut span, first) =
                (Span { start, end, is_quoted: false }, after_spaces(bytes, start));
            if quotes != Quotes::Text && bytes.get(first) == Some(&b'"') {
                let reach = if quotes == Quotes::Enclose { bytes } else { &bytes[..end] };
                match closing_quote(reach, first + 1).map(|it| (it, after_spaces(bytes, it + 1))) {
                    Some((quote, next)) if bytes.get(next).is_none_or(ends_cell) => {
                        let inner = &bytes[end.min(quote)..quote];
                        let (has_separator, has_break) =
                            (inner.contains(&separator), inner.iter().copied().any(is_break));
                        shape.holds_separator |= has_separator;
                        shape.holds_break |= has_break;
                        shape.holds_both |= has_separator && has_break;
                        (span, end) =
                            (Span { start: first + 1, end: quote, is_quoted: true }, next);
                    }
                    _ if quotes == Quotes::WithinCells => {}
                    Some((quote, _)) => shape.has_stray |= quote > end,
                    None if are_all => (shape.has_stray, shape.is_open) = (true, true),
                    None => return None,
                }
            }
            self.0.push(span);
            match bytes.get(end) {
                Some(&byte) if byte == separator && self.0.len() <= MOST_CELLS => start = end + 1,
                Some(_) => return Some(Shape { len: end + 1, has_end: true, ..shape }),
                None => return are_all.then_some(Shape { len: end, ..shape }),
            }
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Each cell of the row, with its quotes still doubled.
    #[inline]
    pub fn raw<'a>(&self, row: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().map(|span| row[span.start..span.end].trim_ascii())
    }

    /// `None` if it is not UTF-8. One that the row lacks is empty.
    #[inline]
    pub fn text<'a>(&self, row: &'a [u8], place: usize) -> Option<Cow<'a, str>> {
        let Some(span) = self.0.get(place) else { return Some("".into()) };
        let text = str::from_utf8(&row[span.start..span.end]).ok()?.trim();
        let has_doubled = span.is_quoted && text.contains('"');
        Some(if has_doubled { text.replace("\"\"", "\"").into() } else { text.into() })
    }

    pub fn names(&self, row: &[u8]) -> Vec<String> {
        let name = |cell| String::from_utf8_lossy(cell).trim().replace("\"\"", "\"");
        self.raw(row).map(name).collect()
    }
}
