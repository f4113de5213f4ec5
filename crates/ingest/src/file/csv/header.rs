//! Finds the row that names the columns, whatever its separator, and knows another when it comes.

use std::collections::BTreeSet;

use coalescer_model::{Error, Result};

use super::cells::{Cells, Quotes, is_break};
use crate::{
    file::columns::missing_columns,
    rules::{Column, folded},
};

const SEPARATORS: [u8; 4] = *b",;\t|";

/// A row under the separator that makes it look most like a header.
pub struct Candidate {
    pub separator: u8,
    /// In bytes.
    pub len: usize,
    names: Vec<String>,
    /// It names all the columns that the rules need.
    pub is_complete: bool,
    /// How many of the rules' columns it names, and how many names it has.
    pub likeness: (usize, usize),
}

impl Candidate {
    /// `None` if it takes more bytes.
    pub fn new(bytes: (&[u8], bool), columns: &[Column]) -> Option<Self> {
        let (mut cells, mut all) = (Cells::default(), Vec::new());
        for separator in SEPARATORS {
            let len = cells.split(bytes, separator, Quotes::Enclose)?.len;
            let names = cells.names(bytes.0);
            let found = BTreeSet::from_iter(names.iter().map(|name| folded(name)));
            let is_found = |column: &&Column| found.contains(&folded(&column.name));
            let count = columns.iter().filter(is_found).count();
            let is_complete = count > 0 && columns.iter().all(|it| !it.is_needed || is_found(&it));
            let likeness = (count, names.iter().filter(|name| !name.is_empty()).count());
            all.push(Self { separator, len, names, is_complete, likeness });
        }
        all.into_iter().rev().max_by_key(|it| (it.is_complete, it.likeness))
    }

    pub fn missing(mut self, columns: &[Column]) -> Error {
        self.names.retain(|name| !name.is_empty());
        let is_named = |it: &Column| self.names.iter().any(|name| folded(name) == folded(&it.name));
        missing_columns(columns.iter().filter(|it| it.is_needed && !is_named(it)), &self.names)
    }
}

pub struct Header {
    pub separator: u8,
    /// The columns' names, in the spelling in which they are compared.
    pub names: Vec<String>,
    /// For each of the rules' columns, its place in a row.
    pub places: Vec<Option<usize>>,
    /// Its names, and the rules'.
    known: BTreeSet<String>,
    /// Their outlines, which spare most cells a closer look.
    outlines: Box<[u64; 129]>,
}

/// A name's first letter as an index, and its length as a bit.
#[inline]
fn outline(name: &[u8]) -> (usize, u64) {
    let first = name.first().map_or(0, |byte| byte.to_ascii_lowercase().min(128));
    (first.into(), 1 << name.len().min(63))
}

impl Header {
    pub fn new(candidate: Candidate, columns: &[Column]) -> Result<Self> {
        if !candidate.is_complete {
            return Err(candidate.missing(columns));
        }
        let Candidate { separator, names, .. } = candidate;
        let place = |Column { name, .. }: &Column| {
            let all = |is_it: &dyn Fn(&str) -> bool| {
                Vec::from_iter((0..names.len()).filter(|&place| is_it(&names[place])))
            };
            match (&all(&|own| own == name)[..], &all(&|own| folded(own) == folded(name))[..]) {
                (&[place], _) | (_, &[place]) => Ok(Some(place)),
                (_, []) => Ok(None),
                _ => Err(Error::config(format_args!("the header names the column {name:?} twice"))),
            }
        };
        let places = columns.iter().map(place).collect::<Result<_>>()?;
        let (mut known, mut outlines) = (BTreeSet::new(), Box::new([0; 129]));
        for name in names.iter().chain(columns.iter().map(|it| &it.name)) {
            if !name.is_empty() {
                let spellings = [name, &folded(name)].map(|it| outline(it.as_bytes()));
                spellings.into_iter().for_each(|(first, len)| outlines[first] |= len);
                known.insert(folded(name));
            }
        }
        let names = names.iter().map(|name| folded(name)).collect();
        Ok(Self { separator, names, places, known, outlines })
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.names.len()
    }

    /// Whether the cell may hold a column's name.
    #[inline]
    pub fn may_know(&self, cell: &[u8]) -> bool {
        let (first, len) = outline(cell);
        self.outlines[first] & len != 0
    }

    /// Whether the row is the header of a file that was joined to this one's. An event can well
    /// have columns' names as values, so those alone are not enough.
    pub fn gives_way_to(&self, row: &Candidate, has_byte_order_mark: bool) -> Result<bool> {
        let names = row.names.iter().map(|name| folded(name)).filter(|name| !name.is_empty());
        let (known, new): (BTreeSet<_>, _) = names.partition(|name| self.known.contains(name));
        let is_other_file = has_byte_order_mark
            || row.names.len() > self.width()
            || row.separator != self.separator && row.names.len() > 1;
        if row.is_complete && is_other_file {
            return Ok(true);
        }
        let is_like_one = known.len() > 1 && (row.is_complete || known.len() > new.len());
        let is_number = |name: &String| name.starts_with(|first: char| first.is_ascii_digit());
        let has_value = new.iter().any(is_number) && !self.names.iter().any(is_number);
        if !is_like_one || has_value {
            return Ok(false);
        }
        // One that lacks a column of the rules stops the load as a header too, and names that.
        if new.is_empty() || !row.is_complete {
            return Ok(true);
        }
        Err(Error::config(
            "this row is either the header of another file, or an event whose values are columns' \
             names; give load the files apart, or take the event out",
        ))
    }

    /// Whether the line has as many cells as the header, if its quotes are text. A comma with a
    /// space after it is taken for prose.
    pub fn fits(&self, line: &[u8]) -> bool {
        let is_prose = |place: usize| self.separator != b'\t' && line.get(place + 1) == Some(&b' ');
        let separators = memchr::memchr_iter(self.separator, line);
        separators.filter(|&place| !is_prose(place)).count() + 1 == self.width()
    }

    /// Whether a line above the header is a row of a table, and no title.
    pub fn is_row(&self, line: &[u8]) -> bool {
        let cells = line.split(|&byte| byte == self.separator || is_break(byte));
        let filled = cells.filter(|cell| !cell.trim_ascii().is_empty()).count();
        self.width() > 1 && self.fits(line) && filled >= self.width()
    }
}
