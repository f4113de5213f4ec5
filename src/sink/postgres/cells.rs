//! Values to and from columns. They travel as JSON, which the server checks against each type.

use super::super::{
    document::plain_json,
    sql::{Column, ColumnType, quote},
};
use crate::model::{
    Rejection, Value,
    json::{Json, read},
};

pub fn to_json(kind: &ColumnType, value: &Value) -> String {
    match (kind, value) {
        (ColumnType::Array(kind), Value::List(items)) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| to_json(kind, item))).join(","))
        }
        (ColumnType::Decimal(_), Value::Decimal(number)) => number.to_string(),
        (ColumnType::Time, Value::Time(time)) => format!("\"{time}\""),
        (ColumnType::Bytes, Value::Bytes(bytes)) => format!(r#""\\x{}""#, hex::encode(bytes)),
        _ => plain_json(&Json(value)),
    }
}

/// The expression that gives a column of the table `t` as JSON text.
pub fn select(column: &Column) -> String {
    let name = format!("t.{}", quote(&column.name));
    match column.kind {
        ColumnType::Json | ColumnType::Integer => format!("{name}::text"),
        ColumnType::Bytes => format!("to_json(encode({name}, 'hex'))::text"),
        ColumnType::Text => format!("to_json({name}::text)::text"),
        _ => format!("to_json({name})::text"),
    }
}

pub fn from_json(kind: &ColumnType, text: &str) -> Result<Value, Rejection> {
    let json = read::raw(text)?;
    let not_finite = || Rejection::new(format_args!("the column holds {text}"));
    match kind {
        _ if text == "null" => Ok(Value::Null),
        ColumnType::Array(kind) => read::array(json)?
            .into_iter()
            .map(|item| from_json(kind, item.get()))
            .collect::<Result<_, _>>()
            .map(Value::List),
        ColumnType::Float => text.parse().map(Value::Float).map_err(|_| not_finite()),
        ColumnType::Decimal(_) => read::decimal(text).map(Value::Decimal),
        // A timestamp without a zone is taken as UTC.
        ColumnType::Time => {
            let time = read::text(json)?;
            read::time(&time).or_else(|_| read::time(&format!("{time}Z"))).map(Value::Time)
        }
        ColumnType::Bytes => {
            hex::decode(&*read::text(json)?).map(Value::Bytes).map_err(Rejection::new)
        }
        _ => read::value(json, 1),
    }
}
