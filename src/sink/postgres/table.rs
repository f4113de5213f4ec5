//! The default table and a mapped one, behind one face: rows of cells, found by key.

use std::{
    fmt::Write,
    sync::{Arc, LazyLock},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio_postgres::types::Type;

use super::{
    cells::{self, Untyped},
    rows::Parameters,
};
use crate::{
    model::{
        Answer, Fence, Flush, Key, Millis, Outcome, Patch, Record, RecordId, Rejection, Text,
        Value, timestamp,
    },
    sink::{
        Snapshot,
        document::Document,
        sql::{Column, ColumnType, Inputs, Schema, quote},
    },
};

/// An index entry holds about 2,700 bytes.
pub const KEY_BYTES: usize = 2000;

static DOCUMENTS: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    let column = |name: &str, kind, sql_type: &str| Column {
        name: name.into(),
        has_zone: kind == ColumnType::Time,
        kind,
        sql_type: sql_type.into(),
        ..Column::default()
    };
    let fields = [
        column("expires_at", ColumnType::Time, "timestamptz"),
        column("fields", ColumnType::Json, "jsonb"),
    ];
    Arc::new(Schema {
        name: "coalescer_records".into(),
        key: ["key", "tbl", "key_type"].map(|name| column(name, ColumnType::Text, "text")).into(),
        fields: fields.map(|column| (column.name.as_str().into(), column)).into(),
        ..Schema::default()
    })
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

pub struct Table {
    pub schema: Arc<Schema>,
    is_mapped: bool,
}

/// What a flush does to its row.
pub struct Edit<'a> {
    pub deletes: bool,
    pub inserts: bool,
    pub columns: Vec<&'a Column>,
    pub cells: Vec<Value>,
    pub answer: Answer,
}

/// How statements find their rows.
pub struct Lookup {
    /// Holds where a row of `t` has the key of a row of `v`.
    pub condition: String,
    /// The first parameters of each statement.
    keys: Vec<Untyped>,
}

impl Lookup {
    pub fn parameters(&self) -> Parameters<'_> {
        self.keys.iter().map(|keys| (keys as _, Type::UNKNOWN)).collect()
    }
}

impl Table {
    pub fn documents() -> Self {
        Self { schema: DOCUMENTS.clone(), is_mapped: false }
    }

    pub fn mapped(schema: Arc<Schema>) -> Self {
        Self { schema, is_mapped: true }
    }

    /// The values of the key's columns.
    pub fn key(&self, id: &RecordId, patch: &Patch) -> Result<Vec<Value>, Rejection> {
        if self.is_mapped {
            return self.schema.key_values(&id.key, patch);
        }
        let (key, kind) = spell_key(&id.key);
        Ok(vec![key.into(), (*id.table).into(), kind.into()])
    }

    /// The planner locks every partition that it cannot rule out, and it sees no keys in `v`. So
    /// the `known` ones are given once more, as constants.
    pub fn lookup<'a>(&self, known: impl Iterator<Item = &'a Key>) -> Lookup {
        let known = known.filter(|_| self.schema.traits.is_partitioned);
        let known = Vec::from_iter(
            known.filter_map(|key| self.schema.key_values(key, &Patch::default()).ok()),
        );
        let mut lookup = Lookup { condition: String::new(), keys: Vec::new() };
        for (n, column) in self.schema.key.iter().enumerate() {
            let (name, and) = (quote(&column.name), if n == 0 { "" } else { " AND " });
            let _ = write!(lookup.condition, "{and}t.{name} = v.k{n}");
            if let Some(collation) = &column.collation {
                let _ = write!(lookup.condition, " COLLATE {collation}");
            } else if !known.is_empty() && !column.is_container() {
                lookup.keys.push(Untyped::array(known.iter().filter_map(|key| key.get(n))));
                let keys = format!("${}", lookup.keys.len());
                // The idle OR keeps the list out of the index scan, which would walk it for each row.
                let _ = write!(
                    lookup.condition,
                    " AND (t.{name} = ANY ({keys}) OR t.{name} = {keys}[1])"
                );
            }
        }
        lookup
    }

    /// An expression that tells one row of `t` from another, where two keys can name one row.
    pub fn row_name(&self) -> String {
        if !self.is_mapped || self.schema.key.iter().all(|it| it.kind == ColumnType::Integer) {
            return "''::text".into();
        }
        let key = self.schema.key.iter().map(|column| format!("t.{}", quote(&column.name)));
        format!("ROW({})::text", Vec::from_iter(key).join(", "))
    }

    /// The columns whose stored values these flushes need.
    pub fn inputs(&self, flushes: &[Flush]) -> Inputs<'_> {
        let is_read = |field: &Text| {
            let field = field.clone().into();
            flushes.iter().any(|flush| !flush.patch().reading(&field).is_empty())
        };
        let mut inputs = self.schema.readable();
        inputs.retain(|(field, _)| !self.is_mapped || is_read(field));
        inputs
    }

    fn document(cells: &[Option<&str>]) -> Document {
        let [expiry, fields] = [0, 1].map(|index| cells.get(index).copied().flatten());
        let expires_at = match cells::from_json(&ColumnType::Time, expiry) {
            Value::Time(time) => Some(time.as_millisecond()),
            _ => None,
        };
        Document { fields: fields.unwrap_or("null").into(), expires_at }
    }

    /// `cells` are those of the readable columns.
    pub fn snapshot(
        &self,
        cells: Option<&[Option<&str>]>,
        fence: Fence,
    ) -> Result<Snapshot, Rejection> {
        if !self.is_mapped {
            let record = cells.map(|cells| Self::document(cells).to_record()).transpose()?;
            return Ok(Snapshot::new(record.unwrap_or_default(), fence));
        }
        let record = cells.map(|cells| {
            let mut record = Record::default();
            for ((field, column), &cell) in self.schema.readable().into_iter().zip(cells) {
                record.insert(field.clone(), cells::from_json(&column.kind, cell));
            }
            record
        });
        Ok(self.schema.snapshot(record, fence))
    }

    pub fn edit<'a>(
        &'a self,
        flush: &'a Flush,
        inputs: &Inputs<'_>,
        stored: Option<&[Option<&str>]>,
        now: Millis,
    ) -> Result<Edit<'a>, Outcome> {
        if !self.is_mapped {
            return self.edit_document(flush, stored, now).map_err(Outcome::Rejected);
        }
        let (schema, patch) = (&self.schema, flush.patch());
        let waits = |grant| Outcome::Unavailable(format!("PostgreSQL: {grant}"));
        schema.permit(patch).map_err(waits)?;
        let stored = stored.map(|cells| {
            let mut record = Record::default();
            for (&(field, column), &cell) in inputs.iter().zip(cells) {
                let changes = patch.reading(&field.clone().into());
                if !changes.is_empty() {
                    record.insert(field.clone(), cells::to_change(&column.kind, cell, &changes));
                }
            }
            record
        });
        let change = schema.change(stored, patch).map_err(Outcome::Rejected)?;
        let (columns, cells): (Vec<_>, _) =
            change.cells.into_iter().map(|it| (it.column, it.value)).unzip();
        let inserted = || schema.key.iter().chain(columns.iter().copied());
        if change.inserts && !inserted().all(|column| column.rights.insert) {
            return Err(waits(schema.grant("INSERT", inserted())));
        }
        let (deletes, inserts) = (change.deletes, change.inserts);
        Ok(Edit { deletes, inserts, columns, cells, answer: change.answer })
    }

    fn edit_document(
        &self,
        flush: &Flush,
        stored: Option<&[Option<&str>]>,
        now: Millis,
    ) -> Result<Edit<'_>, Rejection> {
        let (new, answer) = Document::patched(stored.map(Self::document).as_ref(), flush, now)?;
        let deletes = stored.is_some() && new.is_none();
        let inserts = stored.is_none() && new.is_some();
        let cells = new.map_or(Vec::new(), |Document { fields, expires_at }| {
            let expiry = expires_at.map_or(Value::Null, |at| Value::Time(timestamp(at)));
            vec![expiry, Value::Opaque(fields)]
        });
        let columns = self.schema.fields.values().take(cells.len()).collect();
        Ok(Edit { deletes, inserts, columns, cells, answer })
    }
}
