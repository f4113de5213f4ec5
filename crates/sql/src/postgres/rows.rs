//! The rows that one statement is given, as the relation `v`.
//!
//! Integers and plain text travel as binary arrays, which the server reads several times faster
//! than JSON. All else travels as JSON, which the server checks against each column's type.

use std::fmt::Write;

use coalescer_model::Value;
use tokio_postgres::types::{ToSql, Type};

use super::cells;
use crate::shared::{Column, ColumnType};

pub type Parameters<'a> = Vec<(&'a (dyn ToSql + Sync), Type)>;

enum Carrier {
    Integers(Vec<Option<i64>>),
    Texts(Vec<Option<String>>),
    Json,
}

pub struct Rows<'a> {
    /// The key's first.
    columns: Vec<(&'a Column, Carrier)>,
    key_parts: usize,
    json: String,
    count: u64,
}

impl Carrier {
    fn of(column: &Column) -> Self {
        let is_plain =
            column.sql_type == "text" || column.sql_type.starts_with("character varying");
        match column.kind {
            ColumnType::Integer => Self::Integers(Vec::new()),
            ColumnType::Text if is_plain => Self::Texts(Vec::new()),
            _ => Self::Json,
        }
    }
}

impl<'a> Rows<'a> {
    /// The key is `k0`, `k1` and so on, and the other columns are `c0`, `c1` and so on.
    ///
    /// Each row has values that the columns [hold](Column::hold).
    pub fn new<'v>(
        key: &'a [Column],
        others: &[&'a Column],
        values: impl IntoIterator<Item = &'v [Value]>,
    ) -> Self {
        let columns = key.iter().chain(others.iter().copied());
        let columns = columns.map(|column| (column, Carrier::of(column))).collect();
        let mut rows = Self { columns, key_parts: key.len(), json: "[]".into(), count: 0 };
        values.into_iter().for_each(|row| rows.push(row));
        rows
    }

    fn name(&self, place: usize) -> (char, usize) {
        place.checked_sub(self.key_parts).map_or(('k', place), |place| ('c', place))
    }

    fn push(&mut self, values: &[Value]) {
        let mut is_open = false;
        for (place, value) in values.iter().enumerate() {
            let (letter, number) = self.name(place);
            match (&mut self.columns[place], value) {
                ((_, Carrier::Integers(all)), _) => all.push(value.as_i64()),
                ((_, Carrier::Texts(all)), Value::Text(text)) => all.push(Some(text.clone())),
                ((_, Carrier::Texts(all)), _) => all.push(None),
                ((column, Carrier::Json), _) => {
                    if !is_open {
                        self.json.pop();
                        self.json += if self.count == 0 { "{" } else { ",{" };
                    }
                    let comma = if std::mem::replace(&mut is_open, true) { "," } else { "" };
                    let _ = write!(self.json, "{comma}\"{letter}{number}\":");
                    self.json += &cells::to_json(&column.kind, value);
                }
            }
        }
        self.json += if is_open { "}]" } else { "" };
        self.count += 1;
    }

    /// The SQL for `v`, whose parameters are added to these.
    pub fn relation<'p>(&'p self, parameters: &mut Parameters<'p>) -> String {
        let (mut sources, mut names, mut typed) = (Vec::new(), Vec::new(), Vec::new());
        for (place, (column, carrier)) in self.columns.iter().enumerate() {
            let (letter, number) = self.name(place);
            parameters.push(match carrier {
                Carrier::Integers(all) => (all, Type::INT8_ARRAY),
                Carrier::Texts(all) => (all, Type::TEXT_ARRAY),
                Carrier::Json => {
                    typed.push(format!("{letter}{number} {}", column.sql_type));
                    continue;
                }
            });
            sources.push(format!("unnest(${})", parameters.len()));
            names.push(format!("{letter}{number}"));
        }
        if !typed.is_empty() {
            parameters.push((&self.json, Type::TEXT));
            let (number, typed) = (parameters.len(), typed.join(", "));
            sources.push(format!("json_to_recordset(${number}::json) AS ({typed})"));
        }
        let names =
            if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
        format!("ROWS FROM ({}) WITH ORDINALITY AS v{names}", sources.join(", "))
    }
}
