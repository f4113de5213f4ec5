//! Keys as their columns take them.
//!
//! Keys that a unique index takes for equal get one spelling, so that they merge in order. Where
//! the column still keeps what it was given, as with `citext`, the patch carries that spelling as
//! a `set_if_absent` of the key column. So a new row has the first.

use coalescer_model::{
    Change, Key, Name, Patch, Rejection, Value, json::read, no_other, sink::names,
};

use super::{Column, ColumnType, Limit, Schema};

impl Column {
    #[deny(clippy::wildcard_enum_match_arm)]
    fn key_value(&self, part: &Key) -> Result<Value, Rejection> {
        let takes_digits = matches!(self.limit, Limit::Unsigned | Limit::Digits { .. });
        self.hold(match part {
            Key::Int(number) if self.kind == ColumnType::Text || self.is_binary_string() => {
                Value::Text(number.to_string())
            }
            Key::Text(text) if takes_digits && let Ok(number) = read::decimal(text) => {
                Value::Decimal(number)
            }
            Key::Int(number) => Value::Int(*number),
            Key::Text(text) => Value::Text(text.to_string()),
            Key::Bytes(bytes) => Value::Bytes(bytes.to_vec()),
            Key::Composite(_) => Value::Null,
            _ => no_other(),
        })
        .map_err(|why| {
            Rejection::new(format_args!("key {:?}: {}", self.name, part.mask_in(&why.to_string())))
        })
    }

    fn has_spellings(&self) -> bool {
        self.folding.is_some()
            || self.kind == ColumnType::Time
            || self.is_binary_string()
            || matches!(
                self.limit,
                Limit::Uuid | Limit::Date { .. } | Limit::Padded(_) | Limit::Digits { .. }
            )
    }
}

impl Schema {
    /// Whether a patch's field of this name is a key column's spelling, and not a change.
    pub(super) fn is_spelling(&self, field: &Name) -> bool {
        let Name::Text(field) = field else { return false };
        self.key.iter().any(|column| *column.name == **field) && !self.fields.contains_key(field)
    }

    /// The values that find the key's row, and that a new row gets.
    pub fn key_values(&self, key: &Key, patch: &Patch) -> Result<Vec<Value>, Rejection> {
        if key.parts().len() != self.key.len() {
            return Err(Rejection::new("key: the number of parts differs from the table's"));
        }
        let value = |(column, part): (&Column, &Key)| {
            let (value, name) = (column.key_value(part)?, Name::from(&column.name));
            let given = patch.pieces().find_map(|piece| piece.fields.get(&name));
            let given = given.filter(|_| self.is_spelling(&name));
            match (given, column.folding, &value) {
                (None, ..) => Ok(value),
                (Some(Change::Default(Value::Text(given))), Some(folding), Value::Text(own))
                    if folding.apply(given) == folding.apply(own) =>
                {
                    Ok(given.into())
                }
                _ => Err(Rejection::new("the table has no such column outside its key").at(name)),
            }
        };
        self.key.iter().zip(key.parts()).map(value).collect()
    }

    /// The key's one spelling, where that is another.
    pub(super) fn respell(&self, key: &Key, patch: &mut Patch) -> Option<Key> {
        // Only text can spell an unsigned integer in several ways, and most come as integers.
        let has_spellings = |(column, part): (&Column, &Key)| {
            column.has_spellings()
                || column.limit == Limit::Unsigned && matches!(part, Key::Text(_))
        };
        if !self.key.iter().zip(key.parts()).any(has_spellings) {
            return None;
        }
        let part = |(column, part): (&Column, &Key)| match (column.key_value(part), column.folding)
        {
            (Ok(Value::Text(text)), Some(folding)) => {
                let (folded, name) = (folding.apply(&text), Name::from(&column.name));
                let may_create = !patch.fields.is_empty() && self.is_spelling(&name);
                if may_create && patch.fields.get(&name).is_none() {
                    patch.fields.insert(name, Change::Default(text.into()));
                }
                folded.into()
            }
            (Ok(Value::Text(text)), None) => text.into(),
            (Ok(Value::Time(time)), _) => time.to_string().into(),
            (Ok(Value::Decimal(number)), _) => number.normalize().to_string().into(),
            (Ok(Value::Int(number)), _) => Key::Int(number),
            (Ok(Value::Opaque(digits)), _) => digits.into(),
            (Ok(Value::Bytes(bytes)), _) => bytes.into(),
            _ => part.clone(),
        };
        let mut respelled = from_parts(self.key.iter().zip(key.parts()).map(part).collect());
        names::unify_digits(&mut respelled);
        (respelled != *key).then_some(respelled)
    }

    /// The key of a stored row, unless a part of it is NULL.
    pub fn stored_key(values: Vec<Value>) -> Option<Key> {
        let part = |value| match value {
            Value::Null => None,
            Value::Int(number) => Some(Key::Int(number)),
            Value::Bytes(bytes) => Some(bytes.into()),
            Value::Text(text) => Some(text.into()),
            Value::Time(time) => Some(time.to_string().into()),
            Value::Decimal(number) => Some(number.to_string().into()),
            other => Some(other.to_string().into()),
        };
        values.into_iter().map(part).collect::<Option<_>>().map(from_parts)
    }
}

fn from_parts(parts: Vec<Key>) -> Key {
    <[Key; 1]>::try_from(parts).map_or_else(|parts| Key::Composite(parts.into()), |[only]| only)
}
