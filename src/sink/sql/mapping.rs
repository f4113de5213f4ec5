//! A table that maps to one which the user already has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use super::ColumnType;
use crate::{
    Config, Error, Result,
    config::{OnMissing, Table},
    model::{
        Answer, Expiry, Key, Millis, Name, Number, Patch, Record, RecordId, Rejection, Text, Value,
        timestamp,
    },
    sink::names,
};

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    /// Its type as SQL spells it.
    pub sql_type: String,
    pub is_required: bool,
    /// Its default, where that is a plain number.
    pub default: Option<Value>,
}

/// What the catalogue says of a mapped table.
#[derive(Debug)]
pub struct Schema {
    pub key: Vec<Column>,
    pub fields: BTreeMap<Text, Column>,
    learned: Instant,
}

/// How soon the store's side notices an altered table.
const SCHEMA_LIFE: Duration = Duration::from_secs(2);

pub struct Mapped {
    /// The table's name, after its schema's if the configuration gives one.
    pub path: Vec<String>,
    pub name: String,
    config: Table,
    /// Unknown until the store has been reached.
    schema: RwLock<Option<Arc<Schema>>>,
}

/// What a patch does to a row.
#[derive(Default)]
pub struct RowChange<'a> {
    pub deletes: bool,
    pub inserts: bool,
    /// The columns to write, in the new row or else the old one.
    pub cells: Vec<(&'a Column, Value)>,
    pub answer: Answer,
}

#[derive(Default)]
pub struct Mappings(BTreeMap<String, (u64, Mapped)>);

impl Mappings {
    pub fn new(config: &Config) -> Self {
        let mapped = config.tables.iter().filter(|(_, table)| !table.key.is_empty());
        Self(
            (1..)
                .zip(mapped)
                .map(|(node, (name, table))| {
                    let sql_name = table.sql_table.as_ref();
                    let path = sql_name.map_or(vec![name.clone()], |name| {
                        name.split('.').map(Into::into).collect()
                    });
                    let mapped = Mapped {
                        path,
                        name: name.clone(),
                        config: table.clone(),
                        schema: RwLock::default(),
                    };
                    (name.clone(), (node, mapped))
                })
                .collect(),
        )
    }

    #[inline]
    pub fn get(&self, table: &str) -> Option<&Mapped> {
        self.0.get(table).map(|(_, mapped)| mapped)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapped> {
        self.0.values().map(|(_, mapped)| mapped)
    }

    /// Each mapped table is a node of its own, so that a missing one stops no other.
    pub fn node(&self, table: &str) -> u64 {
        self.0.get(table).map_or(0, |(node, _)| *node)
    }

    #[inline]
    pub fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        names::spell_as_text(patch)?;
        self.get(&record.table).map_or(Ok(()), |mapped| mapped.prepare(&mut record.key, patch))
    }
}

impl Mapped {
    pub fn sql_name(&self) -> String {
        self.path.iter().map(|name| super::quote(name)).collect::<Vec<_>>().join(".")
    }

    /// `None` if the catalogue is to be read again.
    pub fn schema(&self) -> Option<Arc<Schema>> {
        self.schema.read().clone().filter(|schema| schema.learned.elapsed() < SCHEMA_LIFE)
    }

    /// Makes the next use read the catalogue again, as after an error that DDL may explain.
    pub fn forget_schema(&self) {
        *self.schema.write() = None;
    }

    /// Checks the mapping against the table's writable columns and its unique indexes.
    pub fn learn(
        &self,
        mut columns: Vec<Column>,
        unique: &[BTreeSet<String>],
    ) -> Result<Arc<Schema>> {
        let wrong = |what: String| {
            Error::config(format_args!("tables.{}: {} {what}", self.name, self.sql_name()))
        };
        if columns.is_empty() {
            return Err(wrong("does not exist".into()));
        }
        let mut take = |name: &String| {
            let place = columns.iter().position(|column| column.name == *name);
            place
                .map(|place| columns.remove(place))
                .ok_or_else(|| wrong(format!("has no column {name:?} to spare")))
        };
        let key = self.config.key.iter().map(&mut take).collect::<Result<Vec<_>>>()?;
        let renamed =
            self.config.columns.iter().map(|(field, column)| Ok((field.into(), take(column)?)));
        let mut fields = renamed.collect::<Result<BTreeMap<Text, _>>>()?;
        for column in columns {
            fields.entry(column.name.as_str().into()).or_insert(column);
        }
        if !unique.contains(&self.config.key.iter().cloned().collect()) {
            return Err(wrong(format!("has no unique index on exactly {:?}", self.config.key)));
        }
        Ok(self.schema.write().insert(Arc::new(Schema::new(key, fields))).clone())
    }

    fn prepare(&self, key: &mut Key, patch: &Patch) -> Result<(), Rejection> {
        names::unify_digits(key);
        if let Key::Composite(parts) = key
            && let [only] = &parts[..]
        {
            *key = only.clone();
        }
        if key.parts().len() != self.config.key.len() {
            return Err(Rejection::new(format_args!(
                "key: expected the parts {:?}",
                self.config.key
            )));
        }
        if !matches!(patch.expiry, Expiry::Keep | Expiry::Never) {
            return Err(Rejection::new("a mapped SQL table has no expiry"));
        }
        let Some(schema) = self.schema.read().clone() else { return Ok(()) };
        schema.key_values(key)?;
        patch.fields.try_for_each(|name, change| {
            let column = schema.column(name)?;
            let adds = change.steps().iter().map(|step| step.arithmetic()?.add);
            let mut operands = adds.chain(change.questions().map(|asked| asked.take));
            if matches!(column.kind, ColumnType::Decimal(_))
                && operands.any(|number| matches!(number, Some(Number::Float(_))))
            {
                return Err(
                    Rejection::new("decimals and floats do not mix; use $decimal").at(name.clone())
                );
            }
            let take = change.questions().find_map(|asked| asked.take?.to_value().ok());
            let mut sample = take.unwrap_or_default();
            if sample.is_absent() {
                change.apply(&mut sample);
            }
            column.kind.coerce(sample).map(drop).map_err(|e| e.at(name.clone()))
        })
    }

    /// Works out a patch's effect on a row, of which `stored` needs only the fields it names.
    pub fn change<'a>(
        &self,
        schema: &'a Schema,
        stored: Option<Record>,
        patch: &Patch,
        now: Millis,
    ) -> Result<RowChange<'a>, Rejection> {
        let exists = stored.is_some();
        let mut record = stored.unwrap_or_default();
        let answer = patch.apply(&mut record, timestamp(now))?;
        let keeps_row = exists && !patch.delete;
        let mut change = RowChange {
            deletes: exists && patch.delete,
            inserts: !keeps_row && !record.is_empty(),
            cells: Vec::new(),
            answer,
        };
        match self.config.on_missing {
            _ if keeps_row => {}
            _ if !change.inserts => return Ok(change),
            OnMissing::Create => {
                // An earlier flush could have made the row, so a number starts at its default either way.
                let defaults = schema
                    .inputs(patch)
                    .into_iter()
                    .filter_map(|(field, it)| Some((field.clone().into(), it.default.clone()?)));
                let fields = BTreeMap::from_iter(defaults);
                if !fields.is_empty() {
                    record = Record { fields, deadline: None };
                    change.answer = patch.apply(&mut record, timestamp(now))?;
                }
            }
            // A take must not be answered from changes that are not stored.
            OnMissing::Skip if !patch.asks() => return Ok(RowChange { inserts: false, ..change }),
            _ => return Err(Rejection::new("the row does not exist")),
        }
        for (name, its) in patch.fields.iter() {
            let column = schema.column(name)?;
            let value = match (record.fields.remove(name), &column.kind) {
                (None, ColumnType::Json) if column.is_required && its.kind() == "a map" => {
                    Value::Map(BTreeMap::new())
                }
                (None, ColumnType::Json | ColumnType::Array(_)) if column.is_required => {
                    Value::List(Vec::new())
                }
                (value, kind) => {
                    kind.coerce(value.unwrap_or_default()).map_err(|e| e.at(name.clone()))?
                }
            };
            change.cells.push((column, value));
        }
        Ok(change)
    }
}

impl Schema {
    pub fn new(key: Vec<Column>, fields: BTreeMap<Text, Column>) -> Self {
        Self { key, fields, learned: Instant::now() }
    }
    pub fn column(&self, field: &Name) -> Result<&Column, Rejection> {
        let column = self.fields.get(&field.to_text());
        column.ok_or_else(|| {
            Rejection::new("the table has no such column outside its key").at(field.clone())
        })
    }

    /// Whether the table has a column for each field. If not, it may have been altered since.
    pub fn knows(&self, patch: &Patch) -> bool {
        patch.fields.iter().all(|(name, _)| self.column(name).is_ok())
    }

    /// The columns whose stored values the patch needs.
    pub fn inputs(&self, patch: &Patch) -> Vec<(&Text, &Column)> {
        let changes = patch.fields.iter().filter(|(_, change)| !change.is_constant());
        changes.filter_map(|(name, _)| self.fields.get_key_value(&name.to_text())).collect()
    }

    pub fn key_values(&self, key: &Key) -> Result<Vec<Value>, Rejection> {
        let value = |(column, part): (&Column, &Key)| {
            let value = match part {
                Key::Int(number) if column.kind == ColumnType::Text => {
                    Value::Text(number.to_string())
                }
                Key::Int(number) => Value::Int(*number),
                Key::Text(text) => Value::Text(text.to_string()),
                Key::Bytes(bytes) => Value::Bytes(bytes.to_vec()),
                Key::Composite(_) => Value::Null,
            };
            column
                .kind
                .coerce(value)
                .map_err(|why| Rejection::new(format_args!("key {:?}: {why}", column.name)))
        };
        if key.parts().len() != self.key.len() {
            return Err(Rejection::new("key: the number of parts differs from the table's"));
        }
        self.key.iter().zip(key.parts()).map(value).collect()
    }
}
