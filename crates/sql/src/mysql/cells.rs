//! Values as literals, and cells as the JSON text that the shared code reads.

use std::fmt::Write;

use coalescer_model::{Value, json::Json, sink::document::plain_json};
use jiff::tz::Offset;

use crate::shared::{Column, ColumnType, Limit};

/// A doubled quote stays text under any `sql_mode`.
fn push_quoted(sql: &mut String, text: &str) {
    sql.push('\'');
    for character in text.chars() {
        match character {
            '\'' | '\\' => sql.extend([character; 2]),
            '\0' => sql.push_str("\\0"),
            _ => sql.push(character),
        }
    }
    sql.push('\'');
}

pub fn quoted(text: &str) -> String {
    let mut sql = String::with_capacity(text.len() + 2);
    push_quoted(&mut sql, text);
    sql
}

/// Takes a value that the column [holds](Column::hold).
pub fn push_literal(sql: &mut String, column: &Column, value: &Value) {
    let _ = match value {
        Value::Null => write!(sql, "NULL"),
        // It was read as JSON, or written here.
        Value::Opaque(digits)
            if matches!(column.kind, ColumnType::Integer | ColumnType::Decimal(_)) =>
        {
            write!(sql, "{digits}")
        }
        Value::Opaque(json) => return push_quoted(sql, json),
        _ if column.kind == ColumnType::Json => return push_quoted(sql, &plain_json(&Json(value))),
        Value::Text(text) => return push_quoted(sql, text),
        Value::Bool(flag) => write!(sql, "{}", u8::from(*flag)),
        Value::Int(number) => write!(sql, "{number}"),
        // With an exponent it is a float, and without one exact.
        Value::Float(number) => write!(sql, "{number:e}"),
        Value::Decimal(number) => write!(sql, "{number}"),
        // A moment, in whichever zone the session is.
        Value::Time(time) if matches!(column.limit, Limit::Stamp(..)) => {
            write!(sql, "from_unixtime({}.{:06})", time.as_second(), time.subsec_microsecond())
        }
        Value::Time(time) => {
            let civil = Offset::UTC.to_datetime(*time);
            write!(sql, "TIMESTAMP '{} {:.6}'", civil.date(), civil.time())
        }
        Value::Bytes(bytes) => write!(sql, "_binary X'{}'", hex::encode(bytes)),
        other => return push_quoted(sql, &other.to_string()),
    };
}

/// The expression whose text [`to_json`] takes, for a value of this column.
pub fn select(column: &Column, value: &str) -> String {
    match column.kind {
        // A FLOAT would be printed with six digits, and a BIT as bytes.
        ColumnType::Float => format!("{value} + 0e0"),
        _ if column.sql_type.starts_with("bit") => format!("{value} + 0"),
        _ => value.into(),
    }
}

pub fn to_json(column: &Column, cell: Vec<u8>) -> String {
    if column.kind == ColumnType::Bytes {
        return format!("\"{}\"", hex::encode(cell));
    }
    let text = String::from_utf8(cell)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
    match (&column.kind, &*text) {
        (ColumnType::Bool, "0") => "false".into(),
        (ColumnType::Bool, "1") => "true".into(),
        (ColumnType::Float, _) if column.limit == Limit::Single => {
            // With the printer that `Limit::hold` has, since others break ties another way.
            let printed = |number: f64| serde_json::to_string(&(number as f32)).ok();
            text.parse().ok().and_then(printed).unwrap_or(text)
        }
        (ColumnType::Time, _) => format!("\"{}\"", text.replacen(' ', "T", 1)),
        (ColumnType::Text, _) => serde_json::Value::from(text).to_string(),
        // ZEROFILL's zeros are not JSON.
        _ if column.sql_type.ends_with("zerofill") => match text.trim_start_matches('0') {
            digits if digits.starts_with(|c: char| c.is_ascii_digit()) => digits.into(),
            rest => format!("0{rest}"),
        },
        _ => text,
    }
}
