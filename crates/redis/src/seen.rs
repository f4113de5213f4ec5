//! What the script has sent back of a record, for the steps that it cannot plan by itself.

use std::collections::BTreeMap;

use coalescer_model::{
    Answer, Change, Name, Number, Patch, Record, Rejection, Value, config::Kind,
};

use crate::{keys::Shape, reply, value};

/// A field, or an entry of its map.
pub type Unit = (Name, Option<Name>);

/// What the script found in a unit.
pub struct Seen {
    pub digest: Vec<u8>,
    pub kind: Vec<u8>,
    /// Empty for a container of which only the type was sent.
    pub strings: Vec<Vec<u8>>,
}

impl Seen {
    /// Some container of the type that was found, if one was.
    pub fn sample(&self) -> Option<Value> {
        Some(value::from_container(Kind::Hash, &self.kind, &[b"0".into(), b"1".into()]))
            .filter(|sample| !sample.is_absent())
    }

    /// The stored value, for these changes to it.
    pub fn value(&self, kind: Kind, unit: &Unit, changes: &[&Change]) -> Value {
        match (&self.kind[..], &self.strings[..], &unit.1) {
            (b"cell", [text, _], Some(_)) => value::from_element(text),
            (b"cell", [text, tag], None) => {
                // Another program's 10.50 is as good a decimal as a float.
                let steps = changes.iter().flat_map(|change| change.steps());
                let mut adds = steps.filter_map(|step| step.arithmetic()?.add);
                let is_money = tag.is_empty() && adds.any(|it| matches!(it, Number::Decimal(_)));
                value::from_cell(kind, text, if is_money { b"decimal" } else { tag })
            }
            _ => value::from_container(kind, &self.kind, &self.strings),
        }
    }
}

fn need(reply: &redis::Value) -> Option<(Unit, Seen)> {
    let [field, entry, digest, kind, content] = reply::items(reply) else { return None };
    let unit = (
        reply::text(field).into(),
        (*entry != redis::Value::Nil).then(|| reply::text(entry).into()),
    );
    Some((
        unit,
        Seen {
            digest: reply::bytes(digest).into(),
            kind: reply::bytes(kind).into(),
            strings: reply::strings(content),
        },
    ))
}

/// What the script has said of a flush's record so far.
#[derive(Default)]
pub struct Knowledge {
    pub seen: BTreeMap<Unit, Seen>,
    pub has_no_expiry: bool,
    pub is_gone: bool,
    /// Its lists, sets and maps, which a delete or a new expiry reaches.
    pub containers: Vec<Vec<u8>>,
    /// Of a raw key: this user has no right to a record's other keys, and so has written none.
    pub lacks_siblings: bool,
}

impl Knowledge {
    /// Takes what the script has said, and says whether that was for it.
    pub fn learn(&mut self, remark: &[redis::Value], shape: &Shape) -> bool {
        let detail = remark.get(1).unwrap_or(&redis::Value::Nil);
        match remark.first().map(reply::bytes).unwrap_or_default() {
            b"guess" => self.has_no_expiry ^= true,
            b"needs" => self.seen.extend(reply::items(detail).iter().filter_map(need)),
            b"keys" => self.containers = shape.learn_containers(reply::strings(detail)),
            _ => return false,
        }
        true
    }

    /// As much of a field as a question needs, if the script has sent it.
    pub fn value(&self, field: &Name, kind: Kind, changes: &[&Change]) -> Option<Value> {
        let unit = (field.clone(), None);
        let seen = self.seen.get(&unit)?;
        Some(seen.sample().unwrap_or_else(|| seen.value(kind, &unit, changes)))
    }

    /// `None` if the patch has no questions, or the script has not sent their fields yet.
    pub fn decide(&self, patch: &Patch, kind: Kind) -> Result<Option<(Patch, Answer)>, Rejection> {
        let mut stored = Record::default();
        for field in patch.asked_fields().filter(|_| !patch.starts_anew()) {
            let Some(value) = self.value(field, kind, &patch.reading(field)) else {
                return Ok(None);
            };
            stored.insert(field.to_text(), value);
        }
        patch.is_judged().then(|| patch.decide(&stored)).transpose()
    }
}
