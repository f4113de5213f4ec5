//! Which values a typed column takes.

use coalescer_model::{Rejection, Value, json::read};
use rust_decimal::Decimal;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ColumnType {
    Integer,
    Float,
    /// With the digits that it keeps after the point, if they are limited.
    Decimal(Option<u32>),
    #[default]
    Text,
    Bool,
    Time,
    Bytes,
    Json,
    /// A SQLite column without a type.
    Any,
    Array(Box<ColumnType>),
}

/// Up to here, a float holds every integer.
const EXACT_FLOAT: f64 = (1u64 << 53) as f64;

impl ColumnType {
    /// The value in this column's type, unless that would change it.
    pub fn coerce(&self, value: Value) -> Result<Value, Rejection> {
        let decimal = |number: Decimal, scale: Option<u32>| match scale {
            Some(scale) if number.normalize().scale() > scale => Err(Rejection::new(format_args!(
                "the column would round {number} to {scale} places"
            ))),
            _ => Ok(Value::Decimal(number)),
        };
        match (self, value) {
            (Self::Json, value)
            | (_, value @ (Value::Null | Value::Opaque(_)))
            | (
                Self::Any,
                value @ (Value::Int(_) | Value::Float(_) | Value::Text(_) | Value::Bytes(_)),
            )
            | (Self::Integer, value @ Value::Int(_))
            | (Self::Float, value @ Value::Float(_))
            | (Self::Text, value @ Value::Text(_))
            | (Self::Bool, value @ Value::Bool(_))
            | (Self::Time, value @ Value::Time(_))
            | (Self::Bytes, value @ Value::Bytes(_)) => Ok(value),
            (Self::Integer, Value::Float(number))
                if number.fract() == 0.0 && number.abs() <= EXACT_FLOAT =>
            {
                Ok(Value::Int(number as i64))
            }
            (Self::Float, Value::Int(number)) if number as f64 as i128 != i128::from(number) => {
                Err(Rejection::new(format_args!("a column of floats would round {number}")))
            }
            (Self::Float, Value::Int(number)) => Ok(Value::Float(number as f64)),
            (Self::Decimal(scale), Value::Decimal(number)) => decimal(number, *scale),
            (Self::Decimal(scale), Value::Int(number)) => decimal(number.into(), *scale),
            (Self::Decimal(scale), Value::Float(number)) => {
                decimal(read::decimal(&number.to_string())?, *scale)
            }
            (Self::Time, Value::Text(text)) => read::time(&text).map(Value::Time),
            (Self::Array(item), Value::List(items)) => items
                .into_iter()
                .map(|value| item.coerce(value))
                .collect::<Result<_, _>>()
                .map(Value::List),
            (Self::Array(_), Value::Set(members)) => {
                self.coerce(Value::List(members.iter().map(Value::from).collect()))
            }
            (_, value) => Err(Rejection::new(format_args!(
                "a column of {} cannot hold {}",
                self.name(),
                value.kind()
            ))),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Integer => "integers",
            Self::Float => "floats",
            Self::Decimal(_) => "decimals",
            Self::Text => "text",
            Self::Bool => "booleans",
            Self::Time => "times",
            Self::Bytes => "bytes",
            Self::Json => "JSON",
            Self::Any => "no type",
            Self::Array(_) => "arrays",
        }
    }
}
