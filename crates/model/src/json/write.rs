//! The model's types as JSON.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer, ser::SerializeMap};

use super::{TAGS, read};
use crate::{
    DeadLetter, Edge, Expiry, Key, Limit, Name, Number, Op, Patch, Question, Record, RecordId,
    Text, Value, timestamp,
};

/// Serializes its content in the documented JSON form, where the derived form is for storage.
pub struct Json<'a, T: ?Sized>(pub &'a T);

pub fn to_string<T: ?Sized>(content: &T) -> String
where
    for<'a> Json<'a, T>: Serialize,
{
    // Writing to a string fails only on a map whose names are not text, and there is none.
    serde_json::to_string(&Json(content)).unwrap_or_default()
}

/// As it would be accepted at `now`, with each change among its `ops`.
pub fn update_to_string(mut update: crate::Update, now: crate::Millis) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        table: &'a Text,
        key: Json<'a, Key>,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: &'a Option<Text>,
        #[serde(flatten)]
        patch: Json<'a, Patch>,
    }
    update.pose(Default::default());
    update.resolve(now);
    let (RecordId { table, key }, patch) = (&update.record, Json(&update.patch));
    serde_json::to_string(&Line { table, key: Json(key), id: &update.id, patch })
        .unwrap_or_default()
}

fn tagged<S: Serializer>(out: S, tag: &str, content: impl Serialize) -> Result<S::Ok, S::Error> {
    out.collect_map([(tag, content)])
}

impl Serialize for Json<'_, Name> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Name::Int(number) => out.serialize_i64(*number),
            Name::Text(text) => out.serialize_str(text),
        }
    }
}

impl Serialize for Json<'_, Key> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Key::Int(number) => out.serialize_i64(*number),
            Key::Text(text) => out.serialize_str(text),
            Key::Bytes(bytes) => tagged(out, "$bytes", BASE64_STANDARD.encode(bytes)),
            Key::Composite(parts) => out.collect_seq(parts.iter().map(Json)),
        }
    }
}

impl Serialize for Json<'_, Value> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Null => out.serialize_unit(),
            Value::Bool(flag) => out.serialize_bool(*flag),
            Value::Int(number) => out.serialize_i64(*number),
            Value::Float(number) => out.serialize_f64(*number),
            Value::Decimal(number) => tagged(out, "$decimal", number.to_string()),
            Value::Time(time) => tagged(out, "$time", time.to_string()),
            Value::Text(text) => out.serialize_str(text),
            Value::Bytes(bytes) => tagged(out, "$bytes", BASE64_STANDARD.encode(bytes)),
            Value::Opaque(text) => match read::raw(text) {
                Ok(json) => json.serialize(out),
                Err(_) => out.serialize_str(text),
            },
            Value::List(items) => out.collect_seq(items.iter().map(Json)),
            Value::Set(members) => out.collect_seq(members.iter().map(Json)),
            Value::Map(entries) => {
                let ambiguous = entries.keys().any(|name| match name {
                    Name::Int(_) => entries.contains_key(&Name::Text(name.to_text())),
                    Name::Text(text) => entries.len() == 1 && TAGS.contains(&&**text),
                });
                if ambiguous {
                    let pairs = entries.iter().map(|(name, value)| (Json(name), Json(value)));
                    return tagged(out, "$map", pairs.collect::<Vec<_>>());
                }
                out.collect_map(entries.iter().map(|(name, value)| (name.to_text(), Json(value))))
            }
        }
    }
}

impl Serialize for Json<'_, Number> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self.0 {
            Number::Int(wide) => out.serialize_i128(wide),
            other => Json(&other.to_value().unwrap_or_default()).serialize(out),
        }
    }
}

impl Serialize for Json<'_, Record> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.fields().map(|(name, value)| (name, Json(value))))
    }
}

impl Serialize for Json<'_, (&RecordId, &Record)> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (id, record) = *self.0;
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("table", &id.table)?;
        map.serialize_entry("key", &Json(&id.key))?;
        map.serialize_entry("fields", &Json(record))?;
        if let Some(time) = record.expires_at() {
            map.serialize_entry("expires_at", &time.to_string())?;
        }
        map.end()
    }
}

struct PathOp<'a>(Vec<Json<'a, Name>>, Op<'a>);

impl Serialize for PathOp<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Capped<'a> {
            items: Vec<Json<'a, Value>>,
            keep_last: u64,
        }
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("path", &self.0)?;
        match &self.1 {
            Op::Set(value) => map.serialize_entry("set", &Json(*value)),
            Op::SetIfAbsent(value) => map.serialize_entry("set_if_absent", &Json(*value)),
            Op::Unset => map.serialize_entry("unset", &true),
            Op::Incr(number) => map.serialize_entry("incr", &Json(number)),
            Op::Min(number) => map.serialize_entry("min", &Json(number)),
            Op::Max(number) => map.serialize_entry("max", &Json(number)),
            Op::Append(items, cap) => match (items.iter().map(Json).collect(), *cap) {
                (items, Some(keep_last)) => {
                    map.serialize_entry("append", &Capped { items, keep_last })
                }
                (items, None) => map.serialize_entry("append", &items),
            },
            Op::Add(names) | Op::Remove(names) => map.serialize_entry(
                if matches!(self.1, Op::Add(_)) { "add" } else { "remove" },
                &names.iter().copied().map(Json).collect::<Vec<_>>(),
            ),
        }?;
        map.end()
    }
}

/// A patch's operations, among which an update with limits stands as a whole.
#[derive(Serialize)]
#[serde(untagged)]
enum Step<'a> {
    Plain(PathOp<'a>),
    Take {
        path: [Json<'a, Name>; 1],
        take: serde_json::Value,
    },
    Limited {
        limit: BTreeMap<Text, BTreeMap<&'static str, Json<'a, Edge>>>,
        update: Json<'a, Patch>,
    },
}

impl<'a> Step<'a> {
    fn limited(question: &'a Question) -> Self {
        if let Some((field, amount)) = question.as_take(&question.change) {
            let take = serde_json::to_value(Json(&amount)).unwrap_or_default();
            return Self::Take { path: [Json(field)], take };
        }
        let mut limit = BTreeMap::<_, BTreeMap<_, _>>::new();
        for Limit { field, side, edge } in &question.limits {
            limit.entry(field.to_text()).or_default().insert(side.name(), Json(edge));
        }
        Self::Limited { limit, update: Json(&question.change) }
    }
}

impl Serialize for Json<'_, Edge> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Edge::Number(number) => Json(number).serialize(out),
            Edge::Field(name) => tagged(out, "field", Json(name)),
        }
    }
}

impl<'a> Serialize for Json<'a, Patch> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (mut ops, mut deletes, mut expiry) = (Vec::new(), false, Expiry::Keep);
        let mut add = |piece: &'a Patch, ops: &mut Vec<Step<'a>>| {
            if piece.delete {
                ops.clear();
            }
            (deletes, expiry) = (deletes || piece.delete, expiry.then(piece.expiry));
            piece.each_op(|path, op| {
                ops.push(Step::Plain(PathOp(path.iter().copied().map(Json).collect(), op)))
            });
        };
        add(self.0, &mut ops);
        for question in self.0.questions() {
            match question.is_conditional() {
                true => ops.push(Step::limited(question)),
                false => add(&question.change, &mut ops),
            }
            add(&question.after, &mut ops);
        }
        let mut map = out.serialize_map(None)?;
        if deletes {
            map.serialize_entry("delete", &true)?;
        }
        map.serialize_entry("ops", &ops)?;
        match expiry {
            Expiry::Never if !deletes => map.serialize_entry("ttl", &())?,
            Expiry::Keep | Expiry::Never => {}
            Expiry::At(at) => map.serialize_entry("expire_at", &timestamp(at).to_string())?,
            Expiry::IfNone(at) => {
                map.serialize_entry("expire_at_if_none", &timestamp(at).to_string())?
            }
        }
        map.end()
    }
}

impl Serialize for Json<'_, DeadLetter> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let letter = self.0;
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("id", &letter.id)?;
        map.serialize_entry("time", &letter.time.to_string())?;
        map.serialize_entry("table", &letter.record.table)?;
        map.serialize_entry("key", &Json(&letter.record.key))?;
        map.serialize_entry("field", &letter.field)?;
        map.serialize_entry("patch", &Json(&letter.patch))?;
        map.serialize_entry("reason", &letter.reason)?;
        map.end()
    }
}
