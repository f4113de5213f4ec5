//! Reads a file of updates, an update at a time and in bounded memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use coalescer::{Error, ErrorKind, Result, Update};

use crate::array::{self, Items};

const BATCH_LINES: usize = 4096;
const BATCH_BYTES: usize = 1 << 20;
/// With room for a byte order mark and CRLF.
const LINE_BYTES: usize = Update::MAX_BYTES + 5;
/// A file in which none of the first this many lines is a JSON object has another format.
const FOREIGN_LINES: usize = 1000;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

enum Format {
    Unknown,
    /// No line so far has begun as an object does. Holds the first.
    Doubtful(Option<String>),
    Lines,
    Items(Items),
}

pub struct Input {
    pub name: String,
    /// Its size, if it is a regular file.
    pub len: Option<u64>,
    reader: BufReader<Box<dyn Read + Send>>,
    format: Format,
    line: u64,
    failure: Option<Error>,
}

/// Each with its line number. Blank lines are left out.
#[derive(Default)]
pub struct Lines {
    pub updates: Vec<(u64, Update)>,
    pub mistakes: Vec<(u64, Error)>,
    pub bytes: usize,
}

impl Lines {
    #[inline(always)]
    fn add(&mut self, line: u64, parsed: Option<Result<Update>>) {
        match parsed {
            Some(Ok(update)) => self.updates.push((line, update)),
            Some(Err(error)) => self.mistakes.push((line, error)),
            None => {}
        }
    }

    fn len(&self) -> usize {
        self.updates.len() + self.mistakes.len()
    }
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let failed = |error: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Config, format_args!("{name}: {error}"))
        };
        let (source, len): (Box<dyn Read + Send>, _) = if name == "-" {
            (Box::new(io::stdin()), None)
        } else {
            let file = File::open(path).map_err(|error| failed(&error))?;
            let metadata = file.metadata().map_err(|error| failed(&error))?;
            if metadata.is_dir() {
                return Err(failed(&"is a directory"));
            }
            (Box::new(file), metadata.is_file().then_some(metadata.len()))
        };
        Ok(Self {
            name,
            len,
            reader: BufReader::with_capacity(BATCH_BYTES, source),
            format: Format::Unknown,
            line: 0,
            failure: None,
        })
    }

    /// Adds what comes next, and says whether anything did.
    fn read(&mut self, lines: &mut Lines, bytes: &mut Vec<u8>) -> io::Result<bool> {
        if let Format::Unknown = self.format {
            let start = self.reader.fill_buf()?;
            if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") {
                return Err(io::Error::other("the file is UTF-16; save it as UTF-8"));
            }
            let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start);
            let mark = start.len() - text.len();
            self.format = if array::spans_lines(text) {
                Format::Items(Items::default())
            } else {
                Format::Doubtful(None)
            };
            self.reader.consume(mark);
        }
        let Format::Items(items) = &mut self.format else { return self.read_line(lines, bytes) };
        let item = items.next(&mut self.reader, bytes, LINE_BYTES);
        self.line = items.breaks;
        let Some(item) = item? else { return Ok(false) };
        let number =
            |error: Error| Error::new(error.kind(), format_args!("item {}: {error}", items.count));
        lines.bytes += item.len;
        lines.add(item.line, parse(bytes).map(|update| update.map_err(number)));
        Ok(true)
    }

    fn read_line(&mut self, lines: &mut Lines, bytes: &mut Vec<u8>) -> io::Result<bool> {
        bytes.clear();
        let mut len = (&mut self.reader).take(LINE_BYTES as u64).read_until(b'\n', bytes)?;
        if len == LINE_BYTES && !bytes.ends_with(b"\n") {
            len += self.reader.skip_until(b'\n')?;
        }
        if let Format::Doubtful(first) = &mut self.format {
            match bytes.trim_ascii() {
                [] => {}
                [b'{', ..] => self.format = Format::Lines,
                line => {
                    _ = first.get_or_insert_with(|| {
                        String::from_utf8_lossy(&line[..line.len().min(200)]).into()
                    })
                }
            }
        }
        self.line += 1;
        lines.bytes += len;
        lines.add(self.line, parse(bytes));
        Ok(len > 0)
    }

    /// One error in place of one for each line.
    fn wrong_format(&self, first: &str) -> Error {
        let looks = if first.contains(char::REPLACEMENT_CHARACTER) || first.contains('\0') {
            ", and looks compressed or binary"
        } else if first.contains([',', ';', '\t']) && !first.contains(['[', '{']) {
            ", and looks like CSV"
        } else {
            ""
        };
        let expected = r#"expected JSON objects such as {"key":"k","incr":{"n":1}}, one to a line or in an array"#;
        Error::new(
            ErrorKind::Invalid,
            format_args!("{}: the file holds no updates{looks}; {expected}", self.name),
        )
    }
}

/// `None` for a blank line.
#[inline(always)]
fn parse(bytes: &[u8]) -> Option<Result<Update>> {
    let invalid = |cause: &dyn std::fmt::Display| Some(Err(Error::new(ErrorKind::Invalid, cause)));
    if bytes.len() == LINE_BYTES && !bytes.ends_with(b"\n") {
        return invalid(&"the update is over the limit of 16 MiB");
    }
    match std::str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}').trim_end()) {
        Ok("") => None,
        Ok(text) => match Update::from_json(text) {
            Err(error) if text.contains("}\r") && !text.contains('\n') => {
                invalid(&format_args!("{error}; lines must end in LF or CRLF, not CR"))
            }
            update => Some(update),
        },
        Err(error) => invalid(&format_args!("not UTF-8 at column {}", error.valid_up_to() + 1)),
    }
}

impl Iterator for Input {
    type Item = Result<Lines>;

    /// A batch ends early when no more has arrived, so that a slow pipe's lines do not wait.
    fn next(&mut self) -> Option<Result<Lines>> {
        let mut lines = Lines { updates: Vec::with_capacity(BATCH_LINES), ..Lines::default() };
        let mut bytes = Vec::new();
        while self.failure.is_none() {
            let has_more = self.read(&mut lines, &mut bytes).unwrap_or_else(|error| {
                let message = format_args!("{}:{}: {error}", self.name, self.line + 1);
                self.failure = Some(Error::new(ErrorKind::Unavailable, message));
                false
            });
            let goes_on = match &self.format {
                Format::Doubtful(_) if has_more && lines.len() < FOREIGN_LINES => true,
                Format::Doubtful(Some(first)) if lines.len() > 1 => {
                    return Some(Err(self.wrong_format(first)));
                }
                _ if lines.len() >= BATCH_LINES || lines.bytes >= BATCH_BYTES => false,
                Format::Items(_) => has_more && self.reader.buffer().contains(&b'}'),
                _ => has_more && (self.len.is_some() || self.reader.buffer().contains(&b'\n')),
            };
            if !goes_on {
                break;
            }
        }
        if lines.bytes > 0 { Some(Ok(lines)) } else { self.failure.take().map(Err) }
    }
}
