//! The bytes of an input: unpacked if they are gzip, hashed, and with room to look ahead.

use std::{
    io::{self, BufRead, Cursor, Read},
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use flate2::read::MultiGzDecoder;
use xxhash_rust::xxh3::Xxh3;

const CHUNK_BYTES: usize = 1 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

type Source = Box<dyn Read + Send>;

struct Counted(Source, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).inspect(|&len| _ = self.1.fetch_add(len as u64, Ordering::Relaxed))
    }
}

struct Gzip(MultiGzDecoder<Source>);

impl Read for Gzip {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("the gzip data is cut off here"),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
                io::Error::other(format!("the gzip data is damaged, here or earlier: {error}"))
            }
            _ => error,
        })
    }
}

/// Offsets and hashes are those of the unpacked bytes, so a log stays the same when it is packed.
pub struct Reader {
    source: Source,
    /// Bytes taken from the file itself.
    taken: Arc<AtomicU64>,
    has_begun: bool,
    pub has_ended: bool,
    /// What lies from `start` to `end` has arrived, and has not been read.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    pub offset: u64,
    hasher: Box<Xxh3>,
    hashed: u64,
    /// The offset after the last line or row that was dealt with, and the hash up to there.
    pub done: u64,
    done_hash: u64,
    /// An offset that is still ahead, and the hash that is due there.
    expected: Option<(u64, u64)>,
    pub is_different: bool,
}

pub fn count_breaks(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

impl Reader {
    pub fn new(source: Source) -> Self {
        let taken = Arc::<AtomicU64>::default();
        Self {
            source: Box::new(Counted(source, taken.clone())),
            taken,
            has_begun: false,
            has_ended: false,
            bytes: Vec::new(),
            start: 0,
            end: 0,
            offset: 0,
            hasher: Box::default(),
            hashed: 0,
            done: 0,
            done_hash: 0,
            expected: None,
            is_different: false,
        }
    }

    /// An earlier reading found this hash before this offset.
    pub fn expect(&mut self, offset: u64, hash: u64) {
        self.expected = (offset > 0).then_some((offset, hash));
    }

    /// Whether all that the earlier reading saw has been seen again.
    pub fn is_confirmed(&self) -> bool {
        self.expected.is_none() && !self.is_different
    }

    /// Reads on until it is known whether the input is the same, and gives the line breaks passed.
    pub fn compare(&mut self) -> io::Result<u64> {
        let breaks = self.skip_to(self.expected.map_or(0, |(offset, _)| offset))?;
        self.is_different |= self.expected.take().is_some();
        Ok(breaks)
    }

    pub fn taken(&self) -> u64 {
        self.taken.load(Ordering::Relaxed)
    }

    /// Of the bytes before `done`.
    pub fn hash(&mut self) -> u64 {
        self.catch_up();
        self.done_hash
    }

    /// Hashes what has been read. That is much faster in large pieces than by the line.
    fn catch_up(&mut self) {
        let mut stops = [self.done, self.expected.map_or(self.offset, |it| it.0), self.offset];
        stops.sort_unstable();
        for stop in stops {
            if !(self.hashed..=self.offset).contains(&stop) {
                continue;
            }
            let place = |offset| self.start - (self.offset - offset) as usize;
            self.hasher.update(&self.bytes[place(self.hashed)..place(stop)]);
            self.hashed = stop;
            if stop == self.done {
                self.done_hash = self.hasher.digest();
            }
            if let Some((_, hash)) = self.expected.take_if(|it| it.0 == stop) {
                self.is_different = hash != self.hasher.digest();
            }
        }
    }

    /// What has arrived, and has not been read.
    #[inline]
    pub fn buffer(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Makes the buffer longer, or else sets `has_ended`.
    pub fn more(&mut self) -> io::Result<()> {
        if !mem::replace(&mut self.has_begun, true) {
            self.unpack_gzip()?;
        }
        self.catch_up();
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.bytes.len() - self.end < CHUNK_BYTES / 2 {
            self.bytes.resize(self.end + CHUNK_BYTES, 0);
        }
        while !self.has_ended {
            match self.source.read(&mut self.bytes[self.end..]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                len => {
                    let len = len?;
                    (self.end, self.has_ended) = (self.end + len, len == 0);
                    break;
                }
            }
        }
        Ok(())
    }

    fn unpack_gzip(&mut self) -> io::Result<()> {
        let mut magic = Vec::new();
        (&mut self.source).take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
        if magic == GZIP_MAGIC {
            let rest = mem::replace(&mut self.source, Box::new(io::empty()));
            let all = Box::new(Cursor::new(magic).chain(rest));
            self.source = Box::new(Gzip(MultiGzDecoder::new(all)));
        } else {
            (self.end, self.bytes) = (magic.len(), magic);
        }
        Ok(())
    }

    /// Lets the buffer grow until `is_enough`, or the input ends.
    pub fn look_ahead(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> io::Result<&[u8]> {
        while !self.has_ended && !is_enough(self.buffer()) {
            self.more()?;
        }
        Ok(self.buffer())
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
            breaks += count_breaks(&chunk[..len]);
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
        self.look_ahead(|bytes| !bytes.is_empty())
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        (self.start, self.offset) = (self.start + len, self.offset + len as u64);
        if self.expected.is_some_and(|(offset, _)| offset <= self.offset) {
            self.catch_up();
        }
    }
}
