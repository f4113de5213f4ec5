//! Cuts JSON into its objects: one to a line, in an array, or with indents.

use std::io::{self, BufRead};

use coalescer_model::{Error, Result, Update};

/// With room for a byte order mark and CRLF.
pub const FRAME_BYTES: usize = Update::MAX_BYTES + 5;
pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// How far a text of JSON has been read.
#[derive(Default)]
pub struct Frames {
    /// Its objects are found by their brackets, and not by line breaks.
    pub spans_lines: bool,
    /// An array of objects has begun, and has not ended.
    pub is_in_array: bool,
    /// Line breaks so far.
    pub breaks: u64,
    /// Items so far, if it has been read from its start.
    pub count: Option<u64>,
}

impl Frames {
    pub fn new(spans_lines: bool) -> Self {
        Self { spans_lines, count: spans_lines.then_some(0), ..Self::default() }
    }

    /// Reads the next line or item into `bytes`, up to the limit, and gives its line's number.
    #[inline]
    pub fn next(
        &mut self,
        reader: &mut impl BufRead,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Option<u64>> {
        bytes.clear();
        if self.spans_lines {
            return self.next_item(reader, bytes);
        }
        loop {
            let chunk = reader.fill_buf()?;
            let end = memchr::memchr(b'\n', chunk);
            let len = end.map_or(chunk.len(), |end| end + 1);
            bytes.extend_from_slice(&chunk[..len.min(FRAME_BYTES - bytes.len())]);
            reader.consume(len);
            if end.is_some() || len == 0 {
                self.breaks += u64::from(!bytes.is_empty());
                return Ok((!bytes.is_empty()).then_some(self.breaks));
            }
        }
    }

    fn next_item(
        &mut self,
        reader: &mut impl BufRead,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Option<u64>> {
        let (mut line, mut scan) = (None, Scan::default());
        loop {
            let chunk = reader.fill_buf()?;
            if chunk.is_empty() && (self.is_in_array || scan.depth > 0) {
                return Err(io::Error::other("the file ends in the middle of its JSON"));
            }
            let start = if line.is_none() { self.pass_separators(chunk) } else { 0 };
            let rest = &chunk[start..];
            line = line.or((!rest.is_empty()).then_some(self.breaks + 1));
            let end = scan.end(rest, self.is_in_array, &mut self.breaks);
            let (len, has_ended) = (end.unwrap_or(rest.len()), end.is_some() || chunk.is_empty());
            bytes.extend_from_slice(&rest[..len.min(FRAME_BYTES - bytes.len())]);
            reader.consume(start + len);
            if has_ended {
                self.count = self.count.map(|count| count + 1);
                return Ok(line);
            }
        }
    }

    fn pass_separators(&mut self, chunk: &[u8]) -> usize {
        let is_separator = |&&byte: &&u8| {
            match byte {
                b'\n' => self.breaks += 1,
                b'[' if !self.is_in_array => self.is_in_array = true,
                b']' if self.is_in_array => self.is_in_array = false,
                _ => return byte == b',' || byte.is_ascii_whitespace(),
            }
            true
        };
        chunk.iter().take_while(is_separator).count()
    }

    /// What `parse` makes of the frame that was read last, or `None` if that is a blank line.
    #[inline(always)]
    pub fn parse<T>(
        &self,
        bytes: &[u8],
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Option<Result<T>> {
        let text = str::from_utf8(bytes).map(|it| it.trim_start_matches('\u{feff}').trim_end());
        let error = match text {
            _ if bytes.len() == FRAME_BYTES && !bytes.ends_with(b"\n") => {
                Error::invalid("the update is over the limit of 16 MiB")
            }
            Ok("") => return None,
            Ok(text) => match parse(text) {
                Ok(parsed) => return Some(Ok(parsed)),
                Err(error) if text.contains("}\r") && !text.contains('\n') => {
                    Error::invalid(format_args!("{error}; lines must end in LF or CRLF, not CR"))
                }
                Err(error) => error,
            },
            Err(error) => {
                Error::invalid(format_args!("not UTF-8 at column {}", error.valid_up_to() + 1))
            }
        };
        Some(Err(match self.count {
            Some(count) => error.context(format_args!("item {count}")),
            None => error,
        }))
    }
}

#[derive(Default)]
struct Scan {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scan {
    /// Where in this chunk the item ends, if it does.
    #[inline]
    fn end(&mut self, chunk: &[u8], is_in_array: bool, breaks: &mut u64) -> Option<usize> {
        for (place, &byte) in chunk.iter().enumerate() {
            if self.is_in_string {
                self.is_in_string = byte != b'"' || self.is_escaped;
                self.is_escaped = byte == b'\\' && !self.is_escaped;
                *breaks += u64::from(byte == b'\n');
                continue;
            }
            match byte {
                b'"' => self.is_in_string = true,
                b'{' | b'[' => self.depth += 1,
                b']' if self.depth == 0 && is_in_array => return Some(place),
                b'}' | b']' if self.depth <= 1 => return Some(place + 1),
                b'}' | b']' => self.depth -= 1,
                b',' | b' ' | b'\t' | b'\r' | b'\n' if self.depth == 0 => return Some(place),
                b'\n' => *breaks += 1,
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_the_same_however_the_text_arrives() {
        let text = "[{\"a\":\"}\\\\\\\"]\"},\n 7,\"x, y\" ,\n{\"b\":[{},\n1]}, true]\n}{}";
        let expected = [
            (1, r#"{"a":"}\\\"]"}"#),
            (2, "7"),
            (2, r#""x, y""#),
            (3, "{\"b\":[{},\n1]}"),
            (4, "true"),
            (5, "}"),
            (5, "{}"),
        ];
        for size in 1..text.len() {
            let mut reader = io::BufReader::with_capacity(size, text.as_bytes());
            let (mut frames, mut bytes) = (Frames::new(true), Vec::new());
            for (line, item) in expected {
                assert_eq!(frames.next(&mut reader, &mut bytes).unwrap(), Some(line));
                assert_eq!(bytes, item.as_bytes());
            }
            assert_eq!(frames.next(&mut reader, &mut bytes).unwrap(), None);
        }
    }
}
