//! How far an input has been read.

use coalescer_engine::Origin;
use coalescer_model::{Error, Result, Text};
use serde::{Deserialize, Serialize};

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
    /// Where the header of the row at `done` begins, if that is not the file's first header.
    #[serde(default, skip_serializing_if = "is_default")]
    pub header: u64,
    /// The file ended at `done`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_whole: bool,
    /// As in a [`Claim`] that the store has granted, or 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_line: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reader: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the store must note before a named input is sent, so that no other journal reads it too.
pub struct Claim {
    pub producer: Text,
    /// A hash of the first line below any header. It tells apart the logs of several machines,
    /// which may have one name.
    pub first_line: u64,
    /// A random number that stands for the journal.
    pub reader: u64,
}

/// A mark, with the numbers of the updates that go with it.
#[derive(Clone)]
pub struct Position(pub Origin);

impl Position {
    pub fn keep(&mut self, is_kept: &[bool]) {
        let mut is_kept = is_kept.iter();
        self.0.sequences.retain(|_| is_kept.next() == Some(&true));
    }
}

/// Where an input is to go on.
#[derive(Clone)]
pub struct Resume {
    pub producer: Text,
    /// The number of the next update.
    pub floor: u64,
    pub mark: Mark,
    /// A later run will read what is added, so a last line that may still grow is left to that.
    pub(super) is_followed: bool,
}

impl Resume {
    /// At the start of a file that is loaded once.
    pub fn new(producer: Text) -> Self {
        Self { producer, floor: 1, mark: Mark::default(), is_followed: false }
    }

    /// At the start of a named input.
    pub fn named(name: &str) -> Result<Self> {
        if !(1..=NAME_BYTES).contains(&name.len()) {
            return Err(Error::config(format_args!(
                "--resume: a name has 1 to {NAME_BYTES} bytes"
            )));
        }
        Ok(Self { is_followed: true, ..Self::new(format!("file:{name}").into()) })
    }

    pub fn at(self, floor: u64, position: &str) -> Result<Self> {
        let foreign = |_| Error::config("a later release has read this input");
        Ok(Self { floor, mark: serde_json::from_str(position).map_err(foreign)?, ..self })
    }

    /// At the start of the file that has taken this one's place.
    #[must_use]
    pub fn rotated(self) -> Self {
        let mark = Mark { reader: self.mark.reader, ..Mark::default() };
        Self { floor: self.floor.max(self.mark.unused), mark, ..self }
    }

    pub fn position(&self, floor: u64, mark: &Mark, sequences: Vec<u64>) -> Position {
        let (producer, position) = (self.producer.clone(), serde_json::to_string(mark).ok());
        let position = position.map(Into::into);
        Position(Origin { producer, sequences, floor, position, ..Origin::default() })
    }
}
