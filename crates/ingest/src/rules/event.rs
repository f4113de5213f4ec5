//! Finds a rule's columns in an event of JSON.

use coalescer_model::{
    Result, Text,
    json::{
        check_values,
        read::{self, RawValue},
    },
};

use super::Cell;

/// How many dots a column's name may reach through.
const DEEPEST: usize = 8;

pub struct Event<'a>(Vec<(Text, &'a RawValue)>);

impl<'a> Event<'a> {
    pub fn read(text: &'a str) -> Result<Self> {
        check_values(text)?;
        Ok(Self(read::document(text)?))
    }

    /// A name with dots is a member of that very name, or else reaches into objects.
    pub fn find(&self, name: &str) -> Option<&'a RawValue> {
        self.member(name).or_else(|| {
            name.match_indices('.').take(DEEPEST).find_map(|(dot, _)| {
                Self(read::object(self.member(&name[..dot])?).ok()?).find(&name[dot + 1..])
            })
        })
    }

    fn member(&self, name: &str) -> Option<&'a RawValue> {
        let found =
            |is_it: fn(&str, &str) -> bool| self.0.iter().rfind(|(own, _)| is_it(own, name));
        found(str::eq).or_else(|| found(str::eq_ignore_ascii_case)).map(|&(_, json)| json)
    }

    pub fn cell(&self, name: &str) -> Result<Option<Cell<'a>>> {
        let Some(json) = self.find(name) else { return Ok(None) };
        Ok(match json.get().strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
            Some("") => None,
            Some(text) if !text.contains('\\') => Some(Cell::Text(text.into())),
            Some(_) => Some(Cell::Text(read::text(json)?.to_string().into())),
            None => (json.get() != "null").then_some(Cell::Json(json)),
        })
    }

    /// Its members, and theirs.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(name, json)| {
            let inner = read::object(json).unwrap_or_default();
            let own = inner.is_empty().then(|| name.to_string());
            inner.into_iter().map(move |(inner, _)| format!("{name}.{inner}")).chain(own)
        })
    }
}
