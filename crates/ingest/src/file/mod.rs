//! Reads a file of updates or events, a batch at a time and in bounded memory.

mod access_log;
mod columns;
mod csv;
mod format;
mod line;
mod parsed;
mod position;
mod reader;
mod survey;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use coalescer_model::{Error, ErrorKind, Result, Update, json};

use self::{
    access_log::Request,
    format::Format,
    line::{Line, Stop},
    position::Mark,
    reader::Reader,
    survey::Survey,
};
pub use self::{
    parsed::Parsed,
    position::{Claim, Position, Resume},
};
use crate::{Rules, frames::FRAME_BYTES};

/// Few enough that the gaps in a batch's numbers fit what the engine keeps of a producer.
const BATCH_UPDATES: u64 = 4096;
const BATCH_BYTES: u64 = 1 << 20;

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
    /// As in a [`Mark`].
    done: u64,
    header: u64,
    columns: u64,
    /// For a named input: where its first line below any header begins, and a hash of that line.
    first_line: Option<(u64, u64)>,
    /// Lines gather here, and leave in one copy. Memory that the sending thread has read is slow to write line by line.
    gathered: Vec<(u64, Parsed)>,
    /// The next update's.
    number: u64,
    /// Follows the batch that is being read.
    failure: Option<Error>,
}

/// Each with its line's number. Blank lines are left out.
#[derive(Default)]
pub struct Batch {
    pub updates: Vec<(u64, Parsed)>,
    pub mistakes: Vec<(u64, Error)>,
    /// The last line, if it is left for a later run because it may still grow.
    pub unfinished: Option<(u64, &'static str)>,
    /// How far the file has been read.
    pub offset: u64,
    /// For an input that resumes: what to send with the updates, and what holds once they are dealt with.
    pub position: Option<Position>,
    pub position_after: Option<Position>,
    /// It must be granted before this batch is sent.
    pub claim: Option<Claim>,
    numbers: Vec<u64>,
}

impl Batch {
    /// Its updates as lines of JSON.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let now = coalescer_support::clock::wall_clock();
        self.updates.iter().map(move |(_, update)| json::update_to_string(update.to_update(), now))
    }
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
            header: 0,
            columns: 0,
            first_line: None,
            gathered: Vec::new(),
            number: 1,
            failure: None,
        })
    }

    /// How many lines were read before, if it begins with those.
    pub fn continues(mut self, resume: &Resume) -> Result<Option<u64>> {
        self.reader.expect(resume.mark.read, resume.mark.hash);
        let breaks = self.reader.compare();
        let breaks = breaks.map_err(|error| Error::unavailable(error).context(&self.name))?;
        Ok(self.reader.is_confirmed().then_some(breaks))
    }

    /// A hash of what its rules make of an event.
    pub fn purpose(&self) -> u64 {
        self.rules.as_ref().map_or(0, |rules| rules.purpose)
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
        self.reader.expect(mark.read, mark.hash);
        (self.number, self.done) = (*floor, mark.done);
        (self.header, self.columns) = (mark.header, mark.columns);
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

    fn differs(&mut self) -> Stop {
        self.reader.is_different = true;
        io::Error::other("it differs from what was read before").into()
    }

    fn advance(&mut self) {
        (self.done, self.reader.done) = (self.reader.offset, self.reader.offset);
        if let Format::Csv(rows) = &self.format {
            self.header = rows.header_offset;
        }
    }

    /// Finds the format, and goes to where an earlier run ended.
    fn begin(&mut self, batch: &mut Batch) -> Result<(), Stop> {
        let (reader, mut mistakes) = (&mut self.reader, Vec::new());
        let mut format = format::find(reader, self.rules.as_mut(), &mut mistakes)?;
        batch.mistakes.extend(mistakes.into_iter().filter(|_| self.done == 0));
        if self.resume.as_ref().is_some_and(|it| it.is_followed) {
            self.first_line = Some(format.next_line(reader)?);
        }
        match (&mut format, &mut self.rules) {
            (Format::Csv(rows), Some(rules)) => {
                if self.header > 0 {
                    rows.skip_to_header(self.header, reader, rules)?;
                }
                rows.breaks += reader.skip_to(self.done)?;
            }
            (Format::Json(frames) | Format::AccessLog(frames, _), _)
                if self.done > reader.offset =>
            {
                let is_array = frames.spans_lines && reader.buffer().trim_ascii().starts_with(b"[");
                frames.breaks += reader.skip_to(self.done)?;
                (frames.is_in_array, frames.count) = (is_array, None);
            }
            _ => {}
        }
        if matches!(format, Format::Json(_))
            && (self.number == 1 || self.columns != self.hash_of_columns())
        {
            self.survey = Some(Survey::default());
        }
        self.format = format;
        if self.reader.offset < self.done {
            return Err(self.differs());
        }
        self.advance();
        Ok(())
    }

    /// Adds the next line or row, and says whether there was one.
    #[inline]
    fn read(&mut self, batch: &mut Batch, bytes: &mut Vec<u8>) -> Result<bool, Stop> {
        let (count, number, resumes) = (batch.updates.len(), self.number, self.resume.is_some());
        let is_followed = self.resume.as_ref().is_some_and(|it| it.is_followed);
        let Self { reader, format, rules, survey, .. } = self;
        let next = match (&mut *format, &mut *rules) {
            (Format::Csv(rows), Some(rules)) => rows.next(reader, rules, is_followed)?,
            (Format::Json(frames) | Format::AccessLog(frames, _), _) => {
                let may_grow = is_followed && !frames.spans_lines;
                let line = frames.next(reader, bytes)?;
                let is_unfinished = may_grow && is_unfinished(bytes);
                line.map(|it| (it, if is_unfinished { Line::WITHOUT_BREAK } else { Line::Event }))
            }
            (Format::Unknown, _) => return self.begin(batch).map(|()| true),
            _ => None,
        };
        let Some((line, kind)) = next else { return Ok(false) };
        let mut made = |place: usize, update: Update| {
            batch.updates.push((line, update.into()));
            batch.numbers.extend(resumes.then_some(number + place as u64));
        };
        let outcome = match (kind, format, rules) {
            (Line::Unfinished(why), ..) => {
                batch.unfinished = Some((line, why));
                return Ok(false);
            }
            (Line::Mistake(error), ..) => Some(Err(error)),
            (Line::Event, Format::Csv(rows), Some(rules)) => {
                Some(rules.apply(|place, _| rows.cell(place), made))
            }
            (Line::Event, Format::AccessLog(frames, places), Some(rules)) => {
                frames.parse(bytes, |text| {
                    let request = Request::read(text)?;
                    rules.apply(|place, _| Ok(request.cell(places, place)), made)
                })
            }
            (Line::Event, Format::Json(frames), rules) => {
                let columns = rules.as_ref().map_or(&[][..], |rules| &rules.columns);
                survey.iter_mut().for_each(|survey| survey.see(bytes, columns));
                frames.parse(bytes, |text| match rules {
                    None => Update::from_json(text).map(|update| made(0, update)),
                    Some(rules) => rules.apply_to_json(text, made),
                })
            }
            _ => None,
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
            if self.reader.is_different || !has_more && !self.reader.is_confirmed() {
                return Err(self.differs());
            }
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

    /// Once the first line has been read, unless an earlier batch or run has made it.
    fn claim(&mut self) -> Option<Claim> {
        let (_, first_line) = self.first_line.take_if(|(offset, _)| *offset < self.done)?;
        let Resume { producer, mark, .. } = self.resume.as_mut()?;
        let is_new = std::mem::replace(&mut mark.first_line, first_line) != first_line;
        is_new.then(|| Claim { producer: producer.clone(), first_line, reader: mark.reader })
    }

    fn explain(&mut self, stop: Stop) -> Error {
        let line = match &self.format {
            Format::Json(frames) | Format::AccessLog(frames, _) => frames.breaks + 1,
            Format::Csv(rows) => rows.breaks + 1,
            _ => 1,
        };
        // If it is another file, that is the cause to name.
        if let Stop::Wrong(..) = stop {
            let _ = self.reader.compare();
        }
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
        && line.len() < FRAME_BYTES
        && !line.trim_ascii().is_empty()
        && serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err()
}

impl Iterator for Input {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if let Format::Ended = self.format {
            return self.failure.take().map(Err);
        }
        let (first, done, header) = (self.number, self.done, self.header);
        let mut batch = Batch { updates: std::mem::take(&mut self.gathered), ..Batch::default() };
        let filled = self.fill(&mut batch);
        self.gathered = std::mem::take(&mut batch.updates);
        batch.updates.append(&mut self.gathered);
        if let Err(stop) = filled {
            let keeps_batch = matches!(stop, Stop::Unreadable(_))
                && self.reader.is_confirmed()
                && !matches!(self.format, Format::Unknown);
            self.failure = Some(self.explain(stop));
            self.format = Format::Ended;
            if !keeps_batch {
                return self.next();
            }
        }
        batch.offset = self.reader.taken();
        batch.claim = self.claim();
        if let Some(resume) = &self.resume {
            let mark = Mark {
                done,
                read: self.done,
                hash: self.reader.hash(),
                unused: self.number,
                rules: self.numbers_an_event(),
                columns: self.columns,
                has_decimal_comma: self.rules.as_ref().is_some_and(Rules::doubts_points),
                header,
                is_whole: false,
                ..resume.mark
            };
            batch.position =
                Some(resume.position(first, &mark, std::mem::take(&mut batch.numbers)));
            let has_ended = matches!(self.format, Format::Ended) && self.failure.is_none();
            let is_whole = has_ended && batch.unfinished.is_none();
            let after = Mark { done: self.done, header: self.header, is_whole, ..mark };
            batch.position_after = Some(resume.position(self.number, &after, Vec::new()));
        }
        Some(Ok(batch))
    }
}
