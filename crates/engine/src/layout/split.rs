//! One set or map over several records, by the hash of each member.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use coalescer_model::{Change, Entries, Key, Name, Record, RecordId, Rejection, Update, Value};

pub fn part_id(record: &RecordId, field: &Name, index: u16, count: u16) -> RecordId {
    let suffix = Key::from(format!("{}#{index}of{count}", field.to_text()));
    let key = Key::Composite(record.key.parts().iter().cloned().chain([suffix]).collect());
    RecordId::new(record.table.clone(), key)
}

/// Whether this is the key of a record that holds a part of a split field. Redis and Aerospike
/// make one string of such a key.
pub fn is_part(key: &Key) -> bool {
    let last = match key.parts().last() {
        Some(Key::Text(text)) => Cow::from(text.trim_end_matches("\"]")),
        Some(Key::Bytes(bytes)) => String::from_utf8_lossy(bytes),
        _ => return false,
    };
    let numbers = last.rsplit_once('#').and_then(|(_, numbers)| numbers.split_once("of"));
    numbers.is_some_and(|(index, count)| [index, count].iter().all(|it| it.parse::<u16>().is_ok()))
}

/// The key's parts, without the one that [`part_id`] adds.
pub fn own_parts(key: &Key) -> &[Key] {
    match key.parts() {
        [own @ .., _] if !own.is_empty() && is_part(key) => own,
        all => all,
    }
}

fn place(member: &Name, count: u16) -> u16 {
    (xxhash_rust::xxh3::xxh3_64(member.to_text().as_bytes()) % u64::from(count)) as u16
}

/// Sorts named things into their parts.
fn scatter<T, C: Default + Extend<(Name, T)>>(
    named: impl IntoIterator<Item = (Name, T)>,
    count: u16,
    wrap: impl Fn(C) -> Change,
) -> BTreeMap<u16, Change> {
    let mut parts = BTreeMap::<u16, C>::new();
    for (name, content) in named {
        parts.entry(place(&name, count)).or_default().extend([(name, content)]);
    }
    parts.into_iter().map(|(index, content)| (index, wrap(content))).collect()
}

fn divide(change: Change, count: u16) -> Result<BTreeMap<u16, Change>, Rejection> {
    let misfit = || {
        Rejection::new(
            "a split field is a set or a map: it takes add, remove, paths into it, unset, or set to one",
        )
    };
    let as_set = |members: BTreeSet<Name>| {
        let put = |part: Vec<(Name, ())>| {
            Change::Put(Value::Set(part.into_iter().map(|it| it.0).collect()))
        };
        scatter(members.into_iter().map(|member| (member, ())), count, put)
    };
    let mut parts = match change {
        Change::Members(members) => return Ok(scatter(members, count, Change::Members)),
        Change::Map(entries) => {
            let mut named = Vec::new();
            entries.drain(|name, change| named.push((name, change)));
            return Ok(scatter(named, count, |part: Vec<_>| {
                Change::Map(Box::new(Entries::from_iter(part)))
            }));
        }
        Change::Put(Value::Null) => BTreeMap::new(),
        Change::Put(Value::Map(map)) => scatter(map, count, |part| Change::Put(Value::Map(part))),
        Change::Put(Value::Set(members)) => as_set(members),
        Change::Put(Value::List(items)) => {
            as_set(items.iter().map(Value::to_member).collect::<Option<_>>().ok_or_else(misfit)?)
        }
        _ => return Err(misfit()),
    };
    (0..count).for_each(|index| _ = parts.entry(index).or_insert(Change::UNSET));
    Ok(parts)
}

/// The parts are named after `record`, which is the update's own as the engine will know it.
pub fn split(
    update: &mut Update,
    record: &RecordId,
    fields: &[(Name, u16)],
) -> Result<(), Rejection> {
    let (mut kept, mut moved) = (Entries::None, BTreeMap::new());
    std::mem::take(&mut update.patch.fields).drain(|name, change| {
        if fields.iter().any(|(field, _)| *field == name) {
            moved.insert(name, change);
        } else {
            kept.insert(name, change);
        }
    });
    update.patch.fields = kept;
    let reaches_all = update.patch.delete || update.lifetime.is_some();
    let mut parts = Vec::new();
    for (field, count) in fields {
        let changes = moved.remove(field).map(|change| divide(change, *count)).transpose();
        let mut changes = changes.map_err(|why| why.at(field.clone()))?.unwrap_or_default();
        let indexes =
            if reaches_all { Vec::from_iter(0..*count) } else { changes.keys().copied().collect() };
        for index in indexes {
            let mut part = Update::new(part_id(record, field, index, *count));
            (part.patch.delete, part.lifetime) = (update.patch.delete, update.lifetime);
            part.patch.fields =
                changes.remove(&index).map(|it| (field.clone(), it)).into_iter().collect();
            parts.push(part);
        }
    }
    update.parts = (!parts.is_empty()).then(|| Box::new(parts));
    Ok(())
}

pub fn join(record: &mut Record, parts: Vec<Record>) {
    for (field, part) in parts.into_iter().flat_map(|part| part.fields) {
        let whole = record.fields.entry(field).or_default();
        match (&mut *whole, as_set(part)) {
            (Value::Set(all), Value::Set(members)) => all.extend(members),
            (Value::Map(all), Value::Map(entries)) => all.extend(entries),
            (_, part) => *whole = part,
        }
    }
}

/// Some stores give a set back as a list.
fn as_set(value: Value) -> Value {
    let Value::List(items) = &value else { return value };
    items.iter().map(Value::to_member).collect::<Option<_>>().map_or(value, Value::Set)
}
