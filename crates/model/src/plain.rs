//! The changes that readers of JSON and of the wire make at once, without building an update step by step.
//!
//! Each gives `None` for what needs a closer look, which the builder's methods then take.

use crate::{Append, Change, Number, Packed, Start, Value};

#[derive(Clone, Copy)]
pub enum Plain {
    Incr,
    Min,
    Max,
    Set,
}

#[inline]
fn is_plain(value: &Value) -> bool {
    matches!(value, Value::Int(_) | Value::Decimal(_) | Value::Text(_))
}

impl Plain {
    #[inline]
    pub fn change(self, value: Value) -> Option<Change> {
        let start = match (self, &value) {
            (Self::Incr, &Value::Int(by)) => return Some(Change::Add(by)),
            _ if !is_plain(&value) => return None,
            (Self::Set, _) => return Some(Change::Put(value)),
            (Self::Incr, _) => Start::Zero,
            (Self::Min, _) => Start::High,
            (Self::Max, _) => Start::Low,
        };
        Some(Change::Number(Packed::lone(start, Number::of(&value).ok()?)))
    }
}

impl Append {
    pub fn into_plain(mut self) -> Option<Change> {
        let are_plain = self.items.iter().all(is_plain);
        self.trim();
        (are_plain && !self.items.is_empty()).then(|| Change::Append(Box::new(self)))
    }
}
