//! One spelling for what a store cannot tell apart, so that it merges here as it would there.

use std::collections::BTreeMap;

use crate::{Change, Entries, Key, Name, Patch, Rejection, Value};

/// Turns the integer names of map entries into their digits, as in JSON. A refused patch
/// stays as it was.
#[inline]
pub fn spell_as_text(patch: &mut Patch) -> Result<(), Rejection> {
    let is_plain = matches!(patch.as_count(), Some((Name::Text(_), _)));
    if !is_plain && has_integers(&patch.fields) {
        patch.fields = entries(patch.fields.clone())?;
    }
    Ok(())
}

/// The integer that this text spells in the usual way, with no sign or zero to spare.
pub fn integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    (text == "0" || digits.starts_with(|first| matches!(first, '1'..='9')))
        .then(|| text.parse().ok())?
}

/// Makes `"42"` and `42` the same key.
pub fn unify_digits(key: &mut Key) {
    match key {
        Key::Text(text) if let Some(number) = integer(text) => *key = Key::Int(number),
        Key::Composite(parts) => parts.iter_mut().for_each(unify_digits),
        _ => {}
    }
}

/// Spells each integer of a key as its digits.
pub fn spell_digits(key: &mut Key) {
    match key {
        Key::Int(number) => *key = Name::Int(*number).to_text().into(),
        Key::Composite(parts) => parts.iter_mut().for_each(spell_digits),
        _ => {}
    }
}

#[inline]
fn has_integers(entries: &Entries) -> bool {
    let found = entries.try_for_each(|name, change| {
        let inside = change.steps().iter().any(|step| match step {
            Change::Put(value) | Change::Default(value) => value_has_integers(value),
            Change::Append(append) => append.items.iter().any(value_has_integers),
            Change::Map(entries) => has_integers(entries),
            _ => false,
        });
        if inside || matches!(name, Name::Int(_)) { Err(()) } else { Ok(()) }
    });
    found.is_err()
}

fn value_has_integers(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().any(value_has_integers),
        Value::Map(map) => map
            .iter()
            .any(|(name, value)| matches!(name, Name::Int(_)) || value_has_integers(value)),
        _ => false,
    }
}

fn rename<T>(
    named: Vec<(Name, T)>,
    convert: fn(T) -> Result<T, Rejection>,
) -> Result<BTreeMap<Name, T>, Rejection> {
    let mut renamed = BTreeMap::new();
    for (name, content) in named {
        let content = convert(content).map_err(|e| e.at(name.clone()))?;
        if renamed.insert(Name::Text(name.to_text()), content).is_some() {
            return Err(Rejection::new(
                "this store takes an integer name and its digits for the same",
            )
            .at(name));
        }
    }
    Ok(renamed)
}

fn entries(entries: Entries) -> Result<Entries, Rejection> {
    let mut named = Vec::new();
    entries.drain(|name, change| named.push((name, change)));
    Ok(rename(named, change)?.into_iter().collect())
}

fn change(change: Change) -> Result<Change, Rejection> {
    Ok(match change {
        Change::Put(content) => Change::Put(value(content)?),
        Change::Default(content) => Change::Default(value(content)?),
        Change::Map(inner) => Change::Map(Box::new(entries(*inner)?)),
        Change::Steps(steps) => {
            Change::Steps(steps.into_iter().map(self::change).collect::<Result<_, _>>()?)
        }
        Change::Append(mut append) => {
            append.items = append.items.into_iter().map(value).collect::<Result<_, _>>()?;
            Change::Append(append)
        }
        other => other,
    })
}

fn value(content: Value) -> Result<Value, Rejection> {
    Ok(match content {
        Value::List(items) => Value::List(items.into_iter().map(value).collect::<Result<_, _>>()?),
        Value::Map(map) => Value::Map(rename(map.into_iter().collect(), value)?),
        other => other,
    })
}
