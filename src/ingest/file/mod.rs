//! Reads a file of updates or events, a batch at a time and in bounded memory.

mod csv;
mod position;
mod survey;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

pub use self::position::{Position, Resume};
use self::{
    csv::{Head, Rows},
    position::{Mark, Reader},
    survey::Survey,
};
use super::{
    Rules,
    frames::{BYTE_ORDER_MARK, Frames},
    rules::Column,
};
use crate::{Error, ErrorKind, Name, Result, Update, model::json};

/// Few enough that the gaps in a batch's numbers fit what the engine keeps of a producer.
const BATCH_UPDATES: u64 = 4096;
const BATCH_BYTES: u64 = 1 << 20;

enum Format {
    Unknown,
    Json(Frames),
    Csv(Box<Rows>),
    Ended,
}

pub struct Input {
    pub name: String,
    /// Its size, if it is a regular file.
    pub len: Option<u64>,
    reader: Reader,
    format: Format,
    rules: Option<Rules>,
    /// Until the first lines have shown what the file is.
    survey: Option<Survey>,
    resume: Option<Resume>,
    /// The offset after the last line or row that was dealt with, and the hash up to there.
    done: u64,
    hash: u64,
    /// As in a [`Mark`].
    columns: u64,
    /// The next update's.
    number: u64,
    /// Follows the batch that is being read.
    failure: Option<Error>,
}

/// Each with its line's number. Blank lines are left out.
#[derive(Default)]
pub struct Batch {
    pub updates: Vec<(u64, Update)>,
    pub mistakes: Vec<(u64, Error)>,
    /// The last line, if it is left for a later run because it may still grow.
    pub unfinished: Option<(u64, &'static str)>,
    /// How far the file has been read.
    pub offset: u64,
    /// For a named input: what to send with the updates, and what holds once they are dealt with.
    pub position: Option<Position>,
    pub position_after: Option<Position>,
    numbers: Vec<u64>,
}

impl Batch {
    /// Its updates as lines of JSON.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let now = crate::clock::wall_clock();
        self.updates.iter().map(move |(_, update)| json::update_to_string(update.clone(), now))
    }
}

/// Why a batch ends early.
enum Stop {
    /// What was read before it is good.
    Unreadable(io::Error),
    /// The file or the rules are at fault, so the batch is dropped.
    Wrong(Option<u64>, Error),
}

conversions!(Stop: io::Error => |error| Stop::Unreadable(error));

fn missing_columns<'a>(missing: impl Iterator<Item = &'a Column>, found: &[String]) -> Error {
    if found.first().is_some_and(|first| survey::is_binary(first)) {
        return Error::invalid("the file looks compressed or binary");
    }
    let list = |names: Vec<&String>| {
        Vec::from_iter(names.into_iter().take(100).map(|it| Name::from(it).to_string())).join(", ")
    };
    Error::invalid(format_args!(
        "there is no column {}; the columns found are {}. If the file may lack it, set optional \
         (--optional)",
        list(missing.map(|it| &it.name).collect()),
        list(found.iter().collect()),
    ))
}

impl Input {
    /// With rules, the file holds events.
    pub fn open(path: &Path, rules: Option<Rules>) -> Result<Self> {
        let name = path.display().to_string();
        let failed = |error: &dyn std::fmt::Display| Error::config(format_args!("{name}: {error}"));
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
            reader: Reader::new(source),
            format: Format::Unknown,
            rules,
            survey: None,
            resume: None,
            done: 0,
            hash: 0,
            columns: 0,
            number: 1,
            failure: None,
        })
    }

    /// Whether it begins with all that was read before. It is of no further use afterwards.
    pub fn continues(mut self, resume: &Resume) -> Result<bool> {
        self.reader.expect(&resume.mark);
        match self.reader.skip_to(resume.mark.read) {
            Err(error) if !self.reader.is_different => {
                Err(Error::unavailable(error).context(&self.name))
            }
            _ => Ok(self.reader.is_confirmed()),
        }
    }

    /// Has it pass over what was read before, and number its updates.
    pub fn resume(&mut self, resume: Resume) -> Result<()> {
        let Resume { floor, mark, .. } = &resume;
        if mark.unused > *floor && mark.rules != self.numbers_an_event() {
            return Err(Error::config(format_args!(
                "{}: the last run was stopped with {} rule(s); finish with those first",
                self.name, mark.rules
            )));
        }
        self.reader.expect(mark);
        (self.number, self.done, self.columns) = (*floor, mark.done, mark.columns);
        self.rules.iter_mut().filter(|_| mark.has_decimal_comma).for_each(Rules::doubt_points);
        self.resume = Some(resume);
        Ok(())
    }

    fn numbers_an_event(&self) -> u64 {
        self.rules.as_ref().map_or(1, Rules::len) as u64
    }

    fn hash_of_columns(&self) -> u64 {
        self.rules.as_ref().map_or(0, Rules::hash_of_columns)
    }

    fn advance(&mut self) {
        (self.done, self.hash) = (self.reader.offset, self.reader.hash());
    }

    /// Finds the format, and goes to where an earlier run ended.
    fn begin(&mut self) -> Result<(), Stop> {
        let start = self.reader.peek()?;
        if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") {
            return Err(io::Error::other("the file is UTF-16; save it as UTF-8").into());
        }
        if start.starts_with(BYTE_ORDER_MARK.as_bytes()) {
            self.reader.skip_to(BYTE_ORDER_MARK.len() as u64)?;
        }
        let (is_array, is_indented, is_json) = match self.reader.peek()?.trim_ascii_start() {
            [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]) => {
                (true, false, true)
            }
            [b'{', b'\n', ..] | [b'{', b'\r', b'\n', ..] => (false, true, true),
            start => (false, false, start.starts_with(b"{")),
        };
        let mut frames = Frames::new(is_array || is_indented);
        if let Some(rules) = self.rules.as_mut().filter(|_| !is_json) {
            let head = csv::find_header(&mut self.reader, &rules.columns)?;
            match head.map_err(|error| Stop::Wrong(None, error))? {
                Head::Json(breaks) => frames.breaks = breaks,
                Head::Empty => {}
                Head::Rows(mut rows) => {
                    if rows.has_semicolons() {
                        rules.doubt_points();
                    }
                    rows.skipped_breaks = self.reader.skip_to(self.done)?;
                    self.format = Format::Csv(rows);
                    return Ok(());
                }
            }
        }
        if self.done > self.reader.offset {
            frames.breaks += self.reader.skip_to(self.done)?;
            (frames.is_in_array, frames.count) = (is_array, None);
        }
        if self.number == 1 || self.columns != self.hash_of_columns() {
            self.survey = Some(Survey::default());
        }
        self.format = Format::Json(frames);
        Ok(())
    }

    /// Adds the next line or row, and says whether there was one.
    #[inline]
    fn read(&mut self, batch: &mut Batch, bytes: &mut Vec<u8>) -> Result<bool, Stop> {
        let (count, number, is_named) = (batch.updates.len(), self.number, self.resume.is_some());
        let Self { reader, format, rules, survey, .. } = self;
        let line = match format {
            Format::Json(frames) => frames.next(reader, bytes)?,
            Format::Csv(rows) => rows.next(reader, is_named)?,
            Format::Unknown => return self.begin().map(|()| self.advance()).map(|()| true),
            Format::Ended => None,
        };
        let Some(line) = line else { return Ok(false) };
        let mut made = |place: usize, update| {
            batch.updates.push((line, update));
            batch.numbers.extend(is_named.then_some(number + place as u64));
        };
        let outcome = match (format, rules) {
            (Format::Csv(rows), _) if is_named && rows.is_unfinished => Err(rows.is_in_quote()),
            (Format::Json(it), _) if is_named && !it.spans_lines && is_unfinished(bytes) => {
                Err(false)
            }
            (Format::Csv(rows), Some(rules)) if !rows.is_no_event() => Ok(Some(
                rows.check_shape().and_then(|()| rules.apply(|place, _| rows.cell(place), made)),
            )),
            (Format::Json(frames), rules) => {
                let columns = rules.as_ref().map_or(&[][..], |rules| &rules.columns);
                survey.iter_mut().for_each(|survey| survey.see(bytes, columns));
                Ok(frames.parse(bytes, |text| match rules {
                    None => Update::from_json(text).map(|update| made(0, update)),
                    Some(rules) => rules.apply_to_json(text, made),
                }))
            }
            _ => Ok(None),
        };
        let outcome = match outcome {
            Ok(outcome) => outcome,
            Err(is_in_quote) => {
                let why = if is_in_quote {
                    "a quote is not closed yet"
                } else {
                    "the line has no line break yet"
                };
                batch.unfinished = Some((line, why));
                return Ok(false);
            }
        };
        self.advance();
        self.number += outcome.as_ref().map_or(0, |_| self.numbers_an_event());
        match outcome {
            Some(Err(error)) if error.kind() == ErrorKind::Config => {
                return Err(Stop::Wrong(Some(line), error));
            }
            Some(Err(error)) => {
                batch.updates.truncate(count);
                batch.numbers.truncate(count);
                batch.mistakes.push((line, error));
            }
            _ => {}
        }
        Ok(true)
    }

    /// A batch ends early when no more has arrived, so that a slow pipe's lines do not wait.
    fn fill(&mut self, batch: &mut Batch) -> Result<(), Stop> {
        let (first, start, mut bytes) = (self.number, self.done, Vec::new());
        loop {
            let has_more = self.read(batch, &mut bytes)?;
            if let Some(survey) = &self.survey {
                let columns = self.rules.as_ref().map_or(&[][..], |rules| &rules.columns);
                let is_enough = !has_more || self.number - first >= BATCH_UPDATES;
                let is_enough = is_enough || self.done - start >= 16 * BATCH_BYTES;
                let Some(verdict) = survey.verdict(columns, is_enough) else { continue };
                verdict.map_err(|error| Stop::Wrong(None, error))?;
                if survey.has_object {
                    self.columns = self.hash_of_columns();
                }
                self.survey = None;
            }
            if !has_more {
                self.format = Format::Ended;
                return Ok(());
            }
            let end = if matches!(&self.format, Format::Json(it) if it.spans_lines) {
                b'}'
            } else {
                b'\n'
            };
            let is_full = self.number - first >= BATCH_UPDATES || self.done - start >= BATCH_BYTES;
            let would_wait =
                || self.len.is_none() && !self.reader.buffer().trim_ascii_start().contains(&end);
            // Nothing is sent before the file is known to be the same.
            if (is_full || would_wait()) && self.reader.is_confirmed() {
                return Ok(());
            }
        }
    }

    fn explain(&self, stop: Stop) -> Error {
        let line = match &self.format {
            Format::Json(frames) => frames.breaks + 1,
            Format::Csv(rows) => rows.line(),
            _ => 1,
        };
        let name = &self.name;
        match stop {
            _ if self.reader.is_different => Error::config(format_args!(
                "{name} does not begin with what was read under this name before, so nothing was \
                 loaded; choose another name, or give --rotated if it has taken that file's place"
            )),
            Stop::Unreadable(error) => Error::unavailable(format_args!("{name}:{line}: {error}")),
            Stop::Wrong(Some(line), error) => error.context(format_args!("{name}:{line}")),
            Stop::Wrong(None, error) => error.context(name),
        }
    }
}

/// A last line without its break counts only if it is whole JSON.
fn is_unfinished(line: &[u8]) -> bool {
    !line.ends_with(b"\n")
        && line.len() < super::frames::FRAME_BYTES
        && !line.trim_ascii().is_empty()
        && serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err()
}

impl Iterator for Input {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if let Format::Ended = self.format {
            return self.failure.take().map(Err);
        }
        let (first, done) = (self.number, self.done);
        let mut batch = Batch::default();
        batch.updates.reserve(BATCH_UPDATES as usize);
        if let Err(stop) = self.fill(&mut batch) {
            let keeps_batch = matches!(stop, Stop::Unreadable(_))
                && self.reader.is_confirmed()
                && !matches!(self.format, Format::Unknown);
            self.failure = Some(self.explain(stop));
            self.format = Format::Ended;
            if !keeps_batch {
                return self.next();
            }
        }
        batch.offset = self.reader.offset;
        if let Some(resume) = &self.resume {
            let mark = Mark {
                done,
                read: self.done,
                hash: self.hash,
                unused: self.number,
                rules: self.numbers_an_event(),
                columns: self.columns,
                has_decimal_comma: self.rules.as_ref().is_some_and(Rules::doubts_points),
            };
            batch.position =
                Some(resume.position(first, &mark, std::mem::take(&mut batch.numbers)));
            let after = Mark { done: self.done, ..mark };
            batch.position_after = Some(resume.position(self.number, &after, Vec::new()));
        }
        Some(Ok(batch))
    }
}
