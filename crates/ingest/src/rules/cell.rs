//! What one column of an event holds, and the value that a rule makes of it.

use std::borrow::Cow;

use coalescer_model::{
    Error, ErrorKind, Name, Result, Value,
    config::ColumnType,
    json::read::{self, RawValue},
};
use rust_decimal::prelude::ToPrimitive;

use super::{
    number::{self, Marks},
    time::Calendar,
};

/// What logs and exports write where there is no number or time.
const BLANKS: [&str; 5] = ["-", "null", "n/a", "na", "\\n"];

/// One that is not empty.
pub enum Cell<'a> {
    /// From CSV, or a JSON string.
    Text(Cow<'a, str>),
    Json(&'a RawValue),
}

/// How to read a column that has no type.
#[derive(Clone, Copy, PartialEq)]
pub enum Plain {
    AsItIs,
    Number,
    NumberOrTime,
}

/// How one rule's input spells numbers and times.
pub struct Spelling {
    pub marks: Marks,
    pub calendar: Calendar,
}

impl Cell<'_> {
    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Json(json) => json.get(),
        }
    }

    pub fn expected(&self, wanted: &str) -> Error {
        match self {
            Self::Text(text) => {
                Error::invalid(format_args!("expected {wanted}, found {}", Name::from(&**text)))
            }
            Self::Json(json) => read::expected(wanted, json).into(),
        }
    }
}

impl Spelling {
    /// `None` if the cell says that there is no value.
    pub fn value(
        &mut self,
        cell: &Cell<'_>,
        kind: Option<ColumnType>,
        plain: Plain,
    ) -> Result<Option<Value>> {
        let text = cell.text().trim();
        let value = match (kind, cell) {
            (None, Cell::Json(json)) if plain == Plain::AsItIs => read::value(json, 1)?,
            (None, _) if plain == Plain::AsItIs => cell.text().into(),
            (Some(ColumnType::Text), _) => cell.text().into(),
            _ if BLANKS.iter().any(|blank| blank.eq_ignore_ascii_case(text)) => return Ok(None),
            (Some(ColumnType::Time), _) => self.calendar.read(text)?.into(),
            (Some(ColumnType::Boolean), _) => match &*text.to_ascii_lowercase() {
                "true" | "t" | "yes" | "y" | "1" => true.into(),
                "false" | "f" | "no" | "n" | "0" => false.into(),
                _ => return Err(cell.expected("true or false")),
            },
            _ => match self.number(cell, kind)? {
                Some(number) => number,
                None if kind.is_some() || plain == Plain::Number => {
                    return Err(cell.expected("a number"));
                }
                None => match self.calendar.read(text) {
                    Err(error) if error.kind() == ErrorKind::Invalid => {
                        return Err(cell.expected("a number or a time"));
                    }
                    time => time?.into(),
                },
            },
        };
        Ok(Some(value))
    }

    fn number(&mut self, cell: &Cell<'_>, kind: Option<ColumnType>) -> Result<Option<Value>> {
        let text = cell.text().trim();
        if let (None | Some(ColumnType::Integer), Ok(number)) = (kind, text.parse::<i64>()) {
            return Ok(Some(number.into()));
        }
        let plain = match cell {
            Cell::Text(_) => self.marks.plain(text)?,
            Cell::Json(_) => text.parse::<f64>().is_ok().then(|| text.into()),
        };
        let Some(plain) = plain else { return Ok(None) };
        if kind == Some(ColumnType::Float) {
            return Ok(plain.parse::<f64>().ok().map(Value::Float));
        }
        let number = number::decimal(&plain)?;
        match (kind, number.to_i64().filter(|_| number.is_integer())) {
            (None | Some(ColumnType::Integer), Some(whole)) => Ok(Some(whole.into())),
            (Some(ColumnType::Integer), None) => Err(cell.expected("a 64-bit integer")),
            _ => Ok(Some(number.into())),
        }
    }
}
