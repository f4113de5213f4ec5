//! Stored values. Every dialect gives them as JSON text, with bytes in hex and times in ISO 8601.

use coalescer_model::{
    Change, Value,
    json::{read, stored},
};

use crate::shared::ColumnType;

/// Some of a row's columns, with `None` for NULL.
pub type Cells = Vec<Option<String>>;

/// What no variant can hold is opaque.
pub fn from_json(kind: &ColumnType, cell: Option<&str>) -> Value {
    let Some(text) = cell.filter(|text| *text != "null") else { return Value::Null };
    let typed = || match kind {
        ColumnType::Integer => text.parse().ok().map(Value::Int),
        ColumnType::Float => text.parse().ok().map(Value::Float),
        ColumnType::Decimal(_) => read::decimal(text).ok().map(Value::Decimal),
        // A timestamp without a zone is taken as UTC.
        ColumnType::Time => {
            let time = text.trim_matches('"');
            format!("{time}Z").parse().or_else(|_| time.parse()).ok().map(Value::Time)
        }
        ColumnType::Bytes => hex::decode(text.trim_matches('"')).ok().map(Value::Bytes),
        ColumnType::Array(kind) => {
            let items = read::array(read::raw(text).ok()?).ok()?.into_iter();
            Some(Value::List(items.map(|item| from_json(kind, Some(item.get()))).collect()))
        }
        _ => read::raw(text).ok().map(|json| stored::value(json, 1)),
    };
    typed().unwrap_or_else(|| Value::Opaque(text.into()))
}

/// As much of a cell as these changes need, so that the rest is written back as it was.
pub fn to_change(kind: &ColumnType, cell: Option<&str>, changes: &[&Change]) -> Value {
    match cell.filter(|_| matches!(kind, ColumnType::Json | ColumnType::Array(_))).map(read::raw) {
        Some(Ok(json)) => stored::to_change(json, changes, 1),
        _ => from_json(kind, cell),
    }
}
