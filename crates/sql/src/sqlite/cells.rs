//! Values to and from columns. SQLite lets any column hold anything, so a read takes what it finds.

use coalescer_model::{
    Change, Value,
    json::{read, stored},
};
use jiff::Timestamp;
use rusqlite::types::{Value as Cell, ValueRef};

use crate::shared::{Column, ColumnType, Limit};

/// Takes a value that the column [holds](Column::hold).
pub fn to_cell(column: &Column, value: Value) -> Cell {
    match value {
        Value::Null => Cell::Null,
        _ if column.kind == ColumnType::Json => Cell::Text(value.to_string()),
        Value::Bool(flag) => Cell::Integer(flag.into()),
        Value::Int(number) => Cell::Integer(number),
        Value::Float(number) => Cell::Real(number),
        Value::Decimal(number) if column.limit == Limit::NumericAffinity && number.scale() == 0 => {
            let digits = || Cell::Text(number.to_string());
            number.mantissa().try_into().map_or_else(|_| digits(), Cell::Integer)
        }
        Value::Decimal(number) => Cell::Text(number.to_string()),
        Value::Time(time) => Cell::Text(spell(time, ' ', 0, "")),
        Value::Text(text) => Cell::Text(text),
        Value::Bytes(bytes) => Cell::Blob(bytes),
        other => Cell::Text(other.to_string()),
    }
}

/// With a space and no zone, as SQLite's own functions write it, a time sorts as text. The fraction
/// has at least `digits`, and grows by three as needed.
fn spell(time: Timestamp, separator: char, digits: usize, zone: &str) -> String {
    let civil = jiff::tz::Offset::UTC.to_datetime(time);
    let is_exact = |digits: &usize| civil.subsec_nanosecond() % 10i32.pow(9 - *digits as u32) == 0;
    let digits = (digits..9).step_by(3).find(is_exact).unwrap_or(9);
    format!("{}{separator}{:.digits$}{zone}", civil.date(), civil.time())
}

pub const SPELLINGS: usize = 8;

/// The ways in which a key's time may have been stored, by us or by common libraries.
pub fn spellings(time: Timestamp) -> [String; SPELLINGS] {
    [
        spell(time, ' ', 0, ""),
        time.to_string(),
        spell(time, ' ', 3, ""),
        spell(time, ' ', 6, ""),
        spell(time, ' ', 0, "+00:00"),
        spell(time, 'T', 0, ""),
        spell(time, 'T', 3, "Z"),
        spell(time, 'T', 0, "+00:00"),
    ]
}

/// With `changes`, the parts of JSON that they do not look at are left opaque.
pub fn to_value(kind: &ColumnType, cell: ValueRef<'_>, changes: &[&Change]) -> Value {
    let value = match cell {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(f64::INFINITY) => Value::Opaque("\"Infinity\"".into()),
        ValueRef::Real(f64::NEG_INFINITY) => Value::Opaque("\"-Infinity\"".into()),
        ValueRef::Real(number) => Value::Float(number),
        ValueRef::Text(bytes) => str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from),
        ValueRef::Blob(bytes) => bytes.into(),
    };
    let typed = match (kind, &value) {
        (ColumnType::Json, Value::Text(text)) => read::raw(text).ok().map(|json| match changes {
            [] => stored::value(json, 1),
            _ => stored::to_change(json, changes, 1),
        }),
        (ColumnType::Text, Value::Int(number)) => Some(number.to_string().into()),
        (ColumnType::Bool, Value::Int(number)) => Some(Value::Bool(*number != 0)),
        (ColumnType::Decimal(_), Value::Text(text)) => read::decimal(text).ok().map(Value::Decimal),
        (ColumnType::Decimal(_), Value::Int(number)) => Some(Value::Decimal((*number).into())),
        // Past 15 digits is only the noise of someone's float arithmetic.
        (ColumnType::Decimal(_), Value::Float(number)) => {
            let rounded = format!("{number:.14e}").parse().unwrap_or(*number);
            kind.coerce(Value::Float(rounded)).ok()
        }
        // SQLite's own functions write UTC without an offset.
        (ColumnType::Time, Value::Text(text)) => {
            let mut times = ["Z", "", "T00:00Z"].iter().map(|rest| format!("{text}{rest}").parse());
            let opaque = || text.starts_with("9999").then(|| Value::Opaque(value.to_string()));
            times.find_map(Result::ok).map(Value::Time).or_else(opaque)
        }
        _ => None,
    };
    typed.unwrap_or(value)
}
