//! Finds the objects in JSON that is not one to a line: an array of them, or objects with indents.

use std::io::{self, BufRead};

/// How far a file of JSON has been read.
#[derive(Default)]
pub struct Items {
    /// An array of items has begun, and has not ended.
    is_in_array: bool,
    /// Line breaks so far.
    pub breaks: u64,
    /// Items so far.
    pub count: u64,
}

pub struct Item {
    pub line: u64,
    /// Bytes read for it, which are more than were kept if it is over the limit.
    pub len: usize,
}

/// Whether a file that starts so has to be read by [`Items`].
pub fn spans_lines(start: &[u8]) -> bool {
    match start.trim_ascii_start() {
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
        [b'{', b'\n', b' ' | b'\t', ..] | [b'{', b'\r', b'\n', b' ' | b'\t', ..] => true,
        _ => false,
    }
}

impl Items {
    /// Reads the next item into `bytes`, up to `limit` of it.
    pub fn next(
        &mut self,
        reader: &mut impl BufRead,
        bytes: &mut Vec<u8>,
        limit: usize,
    ) -> io::Result<Option<Item>> {
        let mut item = Item { line: 0, len: 0 };
        let mut scan = Scan::default();
        bytes.clear();
        loop {
            let chunk = reader.fill_buf()?;
            if chunk.is_empty() && (self.is_in_array || scan.depth > 0) {
                return Err(io::Error::other("the file ends in the middle of its JSON"));
            }
            let mut has_ended = chunk.is_empty();
            let mut used = 0;
            for &byte in chunk {
                let is_between = scan.depth == 0 && !scan.is_in_string;
                let is_separator =
                    byte.is_ascii_whitespace() || byte == b',' || byte == b']' && self.is_in_array;
                has_ended = is_between && is_separator && !bytes.is_empty();
                if has_ended {
                    break;
                }
                used += 1;
                self.breaks += u64::from(byte == b'\n');
                match byte {
                    b'[' if is_between && !self.is_in_array => self.is_in_array = true,
                    _ if is_between && is_separator => self.is_in_array &= byte != b']',
                    _ => {
                        item.line = if bytes.is_empty() { self.breaks + 1 } else { item.line };
                        bytes.extend((bytes.len() < limit).then_some(byte));
                        has_ended = scan.closes(byte);
                    }
                }
                if has_ended {
                    break;
                }
            }
            reader.consume(used);
            item.len += used;
            if has_ended {
                self.count += 1;
                return Ok(Some(item).filter(|_| !bytes.is_empty()));
            }
        }
    }
}

#[derive(Default)]
struct Scan {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scan {
    /// Says whether this byte ends the outermost object or array.
    fn closes(&mut self, byte: u8) -> bool {
        let was_escaped = std::mem::take(&mut self.is_escaped);
        match (self.is_in_string, byte) {
            _ if was_escaped => {}
            (_, b'"') => self.is_in_string = !self.is_in_string,
            (true, b'\\') => self.is_escaped = true,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}
