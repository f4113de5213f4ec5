//! Names of fields, map entries and set members, and paths made of them.

use std::{borrow::Borrow, fmt, ops::Deref};

use compact_str::{CompactString, ToCompactString};
use serde::{Deserialize, Serialize};

/// A string that needs no allocation up to 24 bytes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Text(Compact);

#[derive(Clone, Default, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[allow(clippy::derived_hash_with_manual_eq, reason = "both go by the bytes")]
#[serde(transparent)]
struct Compact(CompactString);

impl PartialEq for Compact {
    /// Each update's names are compared several times, and a call to `memcmp` takes longer than this.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        fn ends<const N: usize>(bytes: &[u8]) -> Option<([u8; N], [u8; N])> {
            Some((*bytes.first_chunk()?, *bytes.last_chunk()?))
        }
        let (own, other) = (self.0.as_bytes(), other.0.as_bytes());
        match own.len() {
            len if len != other.len() => false,
            4..8 => ends::<4>(own) == ends(other),
            8..=16 => ends::<8>(own) == ends(other),
            _ => own == other,
        }
    }
}

#[doc(hidden)]
impl Text {
    #[inline]
    pub const fn fixed(text: &'static str) -> Self {
        Self(Compact(CompactString::const_new(text)))
    }

    #[inline]
    pub fn weight(&self) -> usize {
        if self.0.0.is_heap_allocated() { self.len() + 16 } else { 0 }
    }
}

impl Deref for Text {
    type Target = str;
    #[inline]
    fn deref(&self) -> &str {
        &self.0.0
    }
}

impl Borrow<str> for Text {
    #[inline]
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

conversions!(Text: &str, String, &String => |text| Text(Compact(text.into())));

/// The name of a field or map entry, or a member of a set. Integers sort before text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Name {
    /// An integer.
    Int(i64),
    /// A string.
    Text(Text),
}

impl Name {
    /// The name as JSON objects and most stores spell it: an integer becomes its digits.
    pub fn to_text(&self) -> Text {
        match self {
            Self::Int(number) => Text(Compact(number.to_compact_string())),
            Self::Text(text) => text.clone(),
        }
    }

    #[inline]
    #[doc(hidden)]
    pub fn weight(&self) -> usize {
        match self {
            Self::Int(_) => 0,
            Self::Text(text) => text.weight(),
        }
    }
}

/// Quotes and escapes text, and shortens it, so that a name is safe in any message.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => number.fmt(f),
            Self::Text(text) if text.len() > 100 => {
                write!(f, "{:?}…", &text[..text.floor_char_boundary(100)])
            }
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

conversions!(Name: &str, String, &String, Text => |text| Name::Text(text.into()));
conversions!(Name: i64, i32, u32 => |number| Name::Int(number.into()));

/// A field, or a place in its nested maps: `"likes"` or `("campaigns", 8457, "views")`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    #[doc(hidden)]
    pub field: Name,
    #[doc(hidden)]
    pub rest: Vec<Name>,
}

impl Path {
    /// The entry `name` of the map at this path.
    pub fn join(mut self, name: impl Into<Name>) -> Self {
        self.rest.push(name.into());
        self
    }

    #[doc(hidden)]
    pub fn from_names(names: impl IntoIterator<Item = Name>) -> Option<Self> {
        let mut names = names.into_iter();
        let field = Name::Text(names.next()?.to_text());
        Some(Self { field, rest: names.collect() })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "field {}", self.field)?;
        self.rest.iter().take(8).try_for_each(|name| write!(f, ".{name}"))
    }
}

conversions!(Path: &str, String, &String, Text => |field| Path { field: field.into(), rest: Vec::new() });

macro_rules! tuple_path {
    ($($name:ident $index:tt),+) => {
        impl<F: Into<Path>, $($name: Into<Name>),+> From<(F, $($name),+)> for Path {
            fn from(names: (F, $($name),+)) -> Self {
                names.0.into()$(.join(names.$index))+
            }
        }
    };
}
tuple_path!(A 1);
tuple_path!(A 1, B 2);
tuple_path!(A 1, B 2, C 3);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_of_any_length_are_equal_only_if_every_byte_is() {
        for len in 0..40 {
            let text = |odd| String::from_iter((0..len).map(|n| if n == odd { 'b' } else { 'a' }));
            let plain = Text::from(text(len));
            assert!((0..=len).all(|odd| (plain == text(odd).into()) == (odd == len)));
            assert_ne!(plain, (text(len) + "a").into());
        }
    }
}
