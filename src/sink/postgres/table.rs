//! The default table and a mapped one, behind one face: rows of JSON cells, found by key.

use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::cells;
use crate::{
    model::{Answer, Flush, Key, Millis, Record, RecordId, Rejection, Text, Value, timestamp},
    sink::{
        document::Document,
        sql::{Column, ColumnType, Mapped, Schema, quote},
    },
};

/// An index entry holds about 2,700 bytes.
pub const KEY_BYTES: usize = 2000;

static DEFAULT: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    let column = |name: &str, kind, sql_type: &str| Column {
        name: name.into(),
        kind,
        sql_type: sql_type.into(),
        is_required: false,
        default: None,
    };
    let fields = [
        column("expires_at", ColumnType::Time, "timestamptz"),
        column("fields", ColumnType::Json, "jsonb"),
    ];
    let key = ["key", "tbl", "key_type"].map(|name| column(name, ColumnType::Text, "text"));
    Arc::new(Schema::new(
        key.into(),
        fields.map(|column| (column.name.as_str().into(), column)).into(),
    ))
});

/// A key's text and type in the default table.
pub fn spell_key(key: &Key) -> (String, &'static str) {
    match key {
        Key::Int(number) => (number.to_string(), "integer"),
        Key::Text(text) => (text.to_string(), "text"),
        Key::Bytes(bytes) => (BASE64_STANDARD.encode(bytes), "bytes"),
        Key::Composite(_) => (key.to_string(), "composite"),
    }
}

pub struct Table<'a> {
    pub name: String,
    pub schema: Arc<Schema>,
    pub mapped: Option<&'a Mapped>,
}

/// What a flush does to its row, with each cell as JSON.
pub struct Edit<'a> {
    pub deletes: bool,
    pub inserts: bool,
    pub columns: Vec<&'a Column>,
    pub cells: Vec<String>,
    pub answer: Answer,
}

/// Fields with their columns.
pub type Inputs<'a> = Vec<(&'a Text, &'a Column)>;

impl<'a> Table<'a> {
    pub fn default() -> Self {
        Self { name: "coalescer_records".into(), schema: DEFAULT.clone(), mapped: None }
    }

    /// The start of a row's JSON object, with its key as `k0`, `k1` and so on.
    pub fn key_json(&self, id: &RecordId) -> Result<String, Rejection> {
        if self.mapped.is_none() {
            let (key, kind) = spell_key(&id.key);
            let [key, table] =
                [&*key, &id.table].map(|text| serde_json::to_string(text).unwrap_or_default());
            return Ok(format!(r#"{{"k0":{key},"k1":{table},"k2":"{kind}""#));
        }
        let parts = self.schema.key.iter().zip(self.schema.key_values(&id.key)?).enumerate();
        let part = |(n, (column, value)): (usize, (&Column, Value))| {
            format!(
                "{}\"k{n}\":{}",
                if n == 0 { '{' } else { ',' },
                cells::to_json(&column.kind, &value)
            )
        };
        Ok(parts.map(part).collect())
    }

    /// The rows of the parameter `$1` as `v`: the key, then these columns as `c0`, `c1` and so on.
    pub fn values(&self, columns: &[&Column]) -> String {
        let keys =
            self.schema.key.iter().enumerate().map(|(n, it)| format!("k{n} {}", it.sql_type));
        let cells = columns.iter().enumerate().map(|(n, it)| format!("c{n} {}", it.sql_type));
        let all = Vec::from_iter(keys.chain(cells)).join(", ");
        format!("ROWS FROM (json_to_recordset($1::json) AS ({all})) WITH ORDINALITY AS v")
    }

    /// Holds where a row of `t` has the key of a row of `v`.
    pub fn matches(&self) -> String {
        let parts = self
            .schema
            .key
            .iter()
            .enumerate()
            .map(|(n, it)| format!("t.{} = v.k{n}", quote(&it.name)));
        Vec::from_iter(parts).join(" AND ")
    }

    /// The columns whose stored values these flushes need.
    pub fn inputs<'b>(&self, flushes: impl Iterator<Item = &'b Flush> + Clone) -> Inputs<'_> {
        let is_read = |field: &Text| {
            let field = field.clone().into();
            flushes.clone().any(|flush| {
                flush.patch().fields.get(&field).is_some_and(|change| !change.is_constant())
            })
        };
        self.schema
            .fields
            .iter()
            .filter(|(field, _)| self.mapped.is_none() || is_read(field))
            .collect()
    }

    fn document(cells: &[Option<&str>]) -> Result<Document, Rejection> {
        let [expiry, fields] =
            [0, 1].map(|index| cells.get(index).copied().flatten().unwrap_or("null"));
        let expires_at = match cells::from_json(&ColumnType::Time, expiry)? {
            Value::Time(time) => Some(time.as_millisecond()),
            _ => None,
        };
        Ok(Document { fields: fields.into(), expires_at })
    }

    pub fn record(
        &self,
        inputs: &Inputs<'_>,
        cells: &[Option<&str>],
        wants: impl Fn(&Text) -> bool,
    ) -> Result<Record, Rejection> {
        if self.mapped.is_none() {
            return Self::document(cells)?.to_record();
        }
        let mut record = Record::default();
        for (&(field, column), cell) in
            inputs.iter().zip(cells).filter(|((field, _), _)| wants(field))
        {
            let value = cells::from_json(&column.kind, cell.unwrap_or("null"));
            record.insert(field.clone(), value.map_err(|why| why.at(field.clone()))?);
        }
        Ok(record)
    }

    pub fn edit(
        &self,
        flush: &Flush,
        inputs: &Inputs<'_>,
        stored: Option<&[Option<&str>]>,
        now: Millis,
    ) -> Result<Edit<'_>, Rejection> {
        let Some(mapped) = self.mapped else {
            let (new, answer) =
                Document::patched(stored.map(Self::document).transpose()?.as_ref(), flush, now)?;
            let (deletes, inserts) =
                (stored.is_some() && new.is_none(), stored.is_none() && new.is_some());
            let expiry = |deadline: Option<Millis>| {
                deadline.map_or("null".into(), |at| format!("\"{}\"", timestamp(at)))
            };
            let cells = new.map_or(Vec::new(), |new| vec![expiry(new.expires_at), new.fields]);
            return Ok(Edit {
                deletes,
                inserts,
                columns: self.schema.fields.values().take(cells.len()).collect(),
                cells,
                answer,
            });
        };
        let is_read = |field: &Text| {
            flush.patch().fields.get(&field.clone().into()).is_some_and(|it| !it.is_constant())
        };
        let stored = stored.map(|cells| self.record(inputs, cells, is_read)).transpose()?;
        let change = mapped.change(&self.schema, stored, flush.patch(), now)?;
        let (columns, cells) = change
            .cells
            .iter()
            .map(|(column, value)| (*column, cells::to_json(&column.kind, value)))
            .unzip();
        Ok(Edit {
            deletes: change.deletes,
            inserts: change.inserts,
            columns,
            cells,
            answer: change.answer,
        })
    }
}
