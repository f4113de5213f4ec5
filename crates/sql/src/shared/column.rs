//! What the catalogue says of one column.

use coalescer_model::{Rejection, Value};

use super::{ColumnType, Limit, check::Rule, limit::out_of_range};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// Its type as SQL spells it.
    pub sql_type: String,
    /// On its value, or on each item of an array.
    pub limit: Limit,
    /// The digits that a float keeps after the point, where the column rounds it to some.
    pub places: Option<usize>,
    /// Where its character set stops short of Unicode's end.
    pub last_character: Option<char>,
    pub rules: Vec<Rule>,
    pub is_required: bool,
    /// A time that the store would show in the session's zone.
    pub has_zone: bool,
    pub initial: Initial,
    pub origin: Origin,
    pub rights: Rights,
    /// For a key column: how its unique index compares, where that must be said.
    pub collation: Option<String>,
    pub folding: Option<Folding>,
}

/// What a column holds in a row that was inserted without it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Initial {
    #[default]
    Null,
    Constant(Value),
    /// Such as the time, or the next number of a sequence.
    Varies,
}

/// Who gives a column its values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    Writer,
    /// A sequence, through an ordinary default.
    Serial,
    /// A sequence, unless a writer gives a value.
    Identity,
    /// A sequence alone.
    AlwaysIdentity,
    /// An expression over the other columns.
    Computed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rights {
    pub select: bool,
    pub insert: bool,
    pub update: bool,
}

impl Default for Rights {
    fn default() -> Self {
        Self { select: true, insert: true, update: true }
    }
}

/// What a column keeps in text, but ignores when it compares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folding {
    AsciiCase,
    TrailingSpaces,
    CaseAndSpaces,
}

impl Folding {
    pub fn apply(self, text: &str) -> String {
        match self {
            Self::AsciiCase => text.to_ascii_lowercase(),
            Self::TrailingSpaces => text.trim_end_matches(' ').into(),
            Self::CaseAndSpaces => text.trim_end_matches(' ').to_ascii_lowercase(),
        }
    }
}

impl Column {
    /// The value as the column would give it back, unless the column refuses it.
    pub fn hold(&self, value: Value) -> Result<Value, Rejection> {
        match self.coerce(value)? {
            Value::Int(number @ (0 | 1)) if self.is_counting_flag() => Ok(Value::Bool(number == 1)),
            Value::Text(text)
                if self.last_character.is_some_and(|it| text.contains(|c| c > it)) =>
            {
                Err(Rejection::new("the column's character set lacks a character of this text"))
            }
            Value::Float(number) => self.limit.hold(Value::Float(self.round(number)?)),
            Value::List(items) if self.kind != ColumnType::Json => {
                let items = items.into_iter().map(|item| self.limit.hold(item));
                items.collect::<Result<_, _>>().map(Value::List)
            }
            value => self.limit.hold(value),
        }
    }

    /// The value in the column's type. MySQL's types take more than their like elsewhere.
    pub(super) fn coerce(&self, value: Value) -> Result<Value, Rejection> {
        match (&self.limit, value) {
            (_, value @ (Value::Int(_) | Value::Float(_))) if self.is_counting_flag() => {
                ColumnType::Integer.coerce(value)
            }
            (Limit::Unsigned, Value::Decimal(number)) if number.is_integer() => {
                match (i64::try_from(number), u64::try_from(number)) {
                    (Ok(number), _) => Ok(Value::Int(number)),
                    (_, Ok(number)) => Ok(Value::Opaque(number.to_string())),
                    _ => Err(out_of_range(number)),
                }
            }
            (_, Value::Text(text)) if self.is_binary_string() => {
                Ok(Value::Bytes(text.into_bytes()))
            }
            (Limit::Labels(labels), Value::Text(text)) if !labels.contains(&text) => {
                let is_same = |label: &&String| {
                    self.folding.is_some_and(|it| it.apply(label) == it.apply(&text))
                };
                Ok(Value::Text(labels.iter().find(is_same).cloned().unwrap_or(text)))
            }
            (_, value) => self.kind.coerce(value),
        }
    }

    /// MySQL's `BOOLEAN` is a small integer, whose 0 and 1 read as false and true.
    fn is_counting_flag(&self) -> bool {
        self.kind == ColumnType::Bool && self.limit != Limit::None
    }

    /// MySQL's `VARBINARY` and its like, where programs keep text that is compared by its bytes.
    pub(super) fn is_binary_string(&self) -> bool {
        self.kind == ColumnType::Bytes && self.limit != Limit::None
    }

    /// A value that the column holds, as arithmetic takes it.
    pub fn as_operand(&self, value: Value) -> Value {
        match value {
            Value::Bool(flag) if self.is_counting_flag() => Value::Int(flag.into()),
            value => value,
        }
    }

    /// Rounds away only the error that sums of floats leave, as in 0.1 + 0.2.
    pub(super) fn round(&self, number: f64) -> Result<f64, Rejection> {
        let Some(places) = self.places else { return Ok(number) };
        let rounded: f64 = format!("{number:.places$}").parse().unwrap_or(number);
        let error = (1e-3 / 10f64.powi(places as i32)).max(4.0 * f64::EPSILON * number.abs());
        let why =
            || Rejection::new(format_args!("the column would round {number} to {places} places"));
        ((rounded - number).abs() <= error).then_some(rounded).ok_or_else(why)
    }

    /// A computed column is left out of reads, since pending updates would not show in it.
    pub fn is_readable(&self) -> bool {
        self.rights.select && self.origin != Origin::Computed
    }

    pub fn is_container(&self) -> bool {
        matches!(self.kind, ColumnType::Json | ColumnType::Array(_))
    }
}
