//! Patches and dead letters as JSON.

use std::{collections::BTreeMap, fmt};

use serde::{Serialize, Serializer, ser::SerializeMap};

use super::{
    to_string,
    write::{Json, tagged},
};
use crate::{
    DeadLetter, Edge, Expiry, Key, Limit, Name, Number, Op, Patch, Question, RecordId, Text,
    timestamp,
};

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

struct PathOp<'a>(Vec<Json<'a, Name>>, Op<'a>);

impl Serialize for PathOp<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        map.serialize_entry("path", &self.0)?;
        match &self.1 {
            Op::Set(value) => map.serialize_entry("set", &Json(*value)),
            Op::SetIfAbsent(value) => map.serialize_entry("set_if_absent", &Json(*value)),
            Op::Unset => map.serialize_entry("unset", &true),
            Op::Incr(number) => map.serialize_entry("incr", &Json(number)),
            Op::Min(number) => map.serialize_entry("min", &Json(number)),
            Op::Max(number) => map.serialize_entry("max", &Json(number)),
            Op::Append(append) => map.serialize_entry("append", &Json(*append)),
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

impl Serialize for Json<'_, Number> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self.0 {
            Number::Int(wide) => out.serialize_i128(wide),
            other => Json(&other.to_value().unwrap_or_default()).serialize(out),
        }
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&to_string(self))
    }
}

impl DeadLetter {
    /// The line that `coalescer dead-letters list` prints for it.
    pub fn to_json(&self) -> String {
        to_string(self)
    }
}
