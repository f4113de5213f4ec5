//! What an update is read from: JSON, or the values that another language's binding has built.

use crate::{Name, Rejection, Text, Value};

pub trait Node: Copy {
    /// In order, repeats included.
    fn members(self) -> Result<Vec<(Name, Self)>, Rejection>;
    fn items(self) -> Result<Vec<Self>, Rejection>;
    fn names(self) -> Result<Vec<Name>, Rejection>;
    fn text(self) -> Result<Text, Rejection>;
    /// As a value that stands `depth` levels into a record.
    fn value(self, depth: usize) -> Result<Value, Rejection>;
    /// As a null, a boolean, an integer or a float, if it is one.
    fn scalar(self) -> Option<Value>;
    fn is_object(self) -> bool;
    fn is_array(self) -> bool;
    fn expected(self, wanted: &str) -> Rejection;

    /// The members of an object whose names must be text.
    fn fields(self) -> Result<impl Iterator<Item = (Text, Self)>, Rejection> {
        Ok(self.members()?.into_iter().map(|(name, node)| (name.to_text(), node)))
    }
}

impl Node for &Value {
    fn members(self) -> Result<Vec<(Name, Self)>, Rejection> {
        let Value::Map(entries) = self else { return Err(self.expected("a map")) };
        Ok(entries.iter().map(|(name, value)| (name.clone(), value)).collect())
    }

    fn items(self) -> Result<Vec<Self>, Rejection> {
        let Value::List(items) = self else { return Err(self.expected("a list")) };
        Ok(items.iter().collect())
    }

    fn names(self) -> Result<Vec<Name>, Rejection> {
        if let Value::Set(members) = self {
            return Ok(members.iter().cloned().collect());
        }
        let name =
            |item: &Value| item.to_member().ok_or_else(|| item.expected("text or an integer"));
        self.items()?.into_iter().map(name).collect()
    }

    fn text(self) -> Result<Text, Rejection> {
        self.as_str().map(Into::into).ok_or_else(|| self.expected("text"))
    }

    fn value(self, _: usize) -> Result<Value, Rejection> {
        Ok(self.clone())
    }

    fn scalar(self) -> Option<Value> {
        let is_scalar =
            matches!(self, Value::Null | Value::Bool(_) | Value::Int(_) | Value::Float(_));
        is_scalar.then(|| self.clone())
    }

    fn is_object(self) -> bool {
        matches!(self, Value::Map(_))
    }

    fn is_array(self) -> bool {
        matches!(self, Value::List(_))
    }

    fn expected(self, wanted: &str) -> Rejection {
        let found = self.scalar().map_or(self.kind().into(), |scalar| scalar.to_string());
        Rejection::new(format_args!("expected {wanted}, found {found}"))
    }
}
