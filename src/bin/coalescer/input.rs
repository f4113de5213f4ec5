//! Reads a file of updates, a line at a time and in bounded memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use coalescer::{Error, ErrorKind, Result, Update};

const BATCH_LINES: usize = 2048;
const BATCH_BYTES: usize = 1 << 20;

pub struct Input {
    pub name: String,
    /// Its size, if it is a regular file.
    pub len: Option<u64>,
    reader: BufReader<Box<dyn Read + Send>>,
    line: u64,
    failure: Option<Error>,
}

#[derive(Default)]
pub struct Lines {
    /// Each with its line number. Blank lines are left out.
    pub updates: Vec<(u64, Result<Update>)>,
    pub bytes: usize,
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
            line: 0,
            failure: None,
        })
    }

    /// Adds a line, and says whether there was one.
    fn read_line(&mut self, lines: &mut Lines, bytes: &mut Vec<u8>) -> io::Result<bool> {
        // With room for a byte order mark and CRLF.
        let limit = Update::MAX_BYTES + 5;
        bytes.clear();
        let mut len = (&mut self.reader).take(limit as u64).read_until(b'\n', bytes)?;
        if self.line == 0 && (bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff")) {
            return Err(io::Error::other("the file is UTF-16; save it as UTF-8"));
        }
        let invalid =
            |cause: &dyn std::fmt::Display| Some(Err(Error::new(ErrorKind::Invalid, cause)));
        let update = if len == limit && !bytes.ends_with(b"\n") {
            len += self.reader.skip_until(b'\n')?;
            invalid(&"the update is over the limit of 16 MiB")
        } else {
            match std::str::from_utf8(bytes)
                .map(|text| text.trim_start_matches('\u{feff}').trim_end())
            {
                Ok("") => None,
                Ok(text) => match Update::from_json(text) {
                    Err(error) if text.contains("}\r") => {
                        invalid(&format_args!("{error}; lines must end in LF or CRLF, not CR"))
                    }
                    update => Some(update),
                },
                Err(error) => {
                    invalid(&format_args!("not UTF-8 at column {}", error.valid_up_to() + 1))
                }
            }
        };
        self.line += 1;
        lines.bytes += len;
        lines.updates.extend(update.map(|update| (self.line, update)));
        Ok(len > 0)
    }
}

impl Iterator for Input {
    type Item = Result<Lines>;

    /// A batch ends early when no more has arrived, so that a slow pipe's lines do not wait.
    fn next(&mut self) -> Option<Result<Lines>> {
        let (mut lines, mut bytes) = (Lines::default(), Vec::new());
        while self.failure.is_none()
            && lines.updates.len() < BATCH_LINES
            && lines.bytes < BATCH_BYTES
        {
            match self.read_line(&mut lines, &mut bytes) {
                Ok(true) if self.reader.buffer().contains(&b'\n') => {}
                Ok(_) => break,
                Err(error) => {
                    let message = format_args!("{}:{}: {error}", self.name, self.line + 1);
                    self.failure = Some(Error::new(ErrorKind::Unavailable, message));
                }
            }
        }
        if lines.bytes > 0 { Some(Ok(lines)) } else { self.failure.take().map(Err) }
    }
}
