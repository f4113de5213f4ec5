//! How far a named input has been read, and the check that it is still the same input.

use std::io::{self, BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, Result, Text, engine::Origin};

const BUFFER_BYTES: usize = 1 << 20;
const NAME_BYTES: usize = 200;

/// What is kept of an input, as JSON. A later version gives it members that this one refuses.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mark {
    /// All before this offset is dealt with. The update that follows has the producer's floor.
    pub done: u64,
    /// Updates up to this offset may have been sent.
    pub read: u64,
    /// Of the bytes before `read`.
    pub hash: u64,
    /// The first number that no update has had.
    pub unused: u64,
    /// The numbers that each event takes.
    pub rules: u64,
    /// A hash of the columns that events have been seen to have.
    #[serde(default)]
    pub columns: u64,
    #[serde(default)]
    pub has_decimal_comma: bool,
}

/// A mark, with the numbers of the updates that go with it.
#[derive(Clone)]
pub struct Position(pub(crate) Origin);

impl Position {
    pub fn keep(&mut self, is_kept: &[bool]) {
        let mut is_kept = is_kept.iter();
        self.0.sequences.retain(|_| is_kept.next() == Some(&true));
    }
}

/// Where a named input is to go on.
#[derive(Clone)]
pub struct Resume {
    pub(crate) producer: Text,
    /// The number of the next update.
    pub(super) floor: u64,
    pub(super) mark: Mark,
}

impl Resume {
    /// At the start of an input that has not been read before.
    pub(crate) fn new(name: &str) -> Result<Self> {
        if !(1..=NAME_BYTES).contains(&name.len()) {
            return Err(Error::config(format_args!(
                "--resume: a name has 1 to {NAME_BYTES} bytes"
            )));
        }
        Ok(Self { producer: format!("file:{name}").into(), floor: 1, mark: Mark::default() })
    }

    pub(crate) fn at(self, floor: u64, position: &str) -> Result<Self> {
        let foreign = |_| Error::config("--resume: a later release has read this input");
        Ok(Self { floor, mark: serde_json::from_str(position).map_err(foreign)?, ..self })
    }

    /// At the start of the file that has taken this one's place.
    #[must_use]
    pub fn rotated(self) -> Self {
        Self { floor: self.floor.max(self.mark.unused), mark: Mark::default(), ..self }
    }

    pub(super) fn position(&self, floor: u64, mark: &Mark, sequences: Vec<u64>) -> Position {
        let (producer, position) = (self.producer.clone(), serde_json::to_string(mark).ok());
        let position = position.map(Into::into);
        Position(Origin { producer, sequences, floor, position, ..Origin::default() })
    }
}

/// Counts and hashes what is read, and fails where that differs from an earlier reading.
pub struct Reader {
    source: BufReader<Box<dyn Read + Send>>,
    pub offset: u64,
    hasher: Option<Box<Xxh3>>,
    /// An offset that is still ahead, and the hash that is due there.
    expected: Option<(u64, u64)>,
    pub is_different: bool,
}

impl Reader {
    pub fn new(source: Box<dyn Read + Send>) -> Self {
        let source = BufReader::with_capacity(BUFFER_BYTES, source);
        Self { source, offset: 0, hasher: None, expected: None, is_different: false }
    }

    pub fn expect(&mut self, mark: &Mark) {
        self.hasher = Some(Box::default());
        self.expected = (mark.read > 0).then_some((mark.read, mark.hash));
    }

    /// Whether all that the earlier reading saw has been seen again.
    pub fn is_confirmed(&self) -> bool {
        self.expected.is_none()
    }

    pub fn hash(&self) -> u64 {
        self.hasher.as_ref().map_or(0, |hasher| hasher.digest())
    }

    pub fn peek(&mut self) -> io::Result<&[u8]> {
        self.source.fill_buf()
    }

    /// What has arrived, and has not been read.
    pub fn buffer(&self) -> &[u8] {
        self.source.buffer()
    }

    /// Gives the line breaks that it passed.
    pub fn skip_to(&mut self, offset: u64) -> io::Result<u64> {
        let mut breaks = 0;
        while let Some(left) = offset.checked_sub(self.offset).filter(|&left| left > 0) {
            let chunk = self.fill_buf()?;
            let len = left.min(chunk.len() as u64) as usize;
            if len == 0 {
                break;
            }
            breaks += chunk[..len].iter().filter(|&&byte| byte == b'\n').count() as u64;
            self.consume(len);
        }
        Ok(breaks)
    }
}

impl Read for Reader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&len| self.consume(len))
    }
}

impl BufRead for Reader {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let chunk = self.source.fill_buf()?;
        let Some((end, _)) = self.expected else { return Ok(chunk) };
        self.is_different = chunk.is_empty() || self.offset == end;
        if self.is_different {
            return Err(io::Error::other("it differs from what was read under that name"));
        }
        Ok(&chunk[..(end - self.offset).min(chunk.len() as u64) as usize])
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.offset += len as u64;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&self.source.buffer()[..len]);
            self.expected.take_if(|&mut (end, hash)| end == self.offset && hash == hasher.digest());
        }
        self.source.consume(len);
    }
}
