//! Text that must not reach a log or an error.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Error};

/// A password, a token, or a URL that may hold one. `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

conversions!(Secret: &str, String, &String => |text| Secret(text.into()));

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl<'a> Deserialize<'a> for Secret {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        // The usual message would quote the value.
        String::deserialize(input)
            .map(Self)
            .map_err(|_| D::Error::custom("expected a quoted string"))
    }
}
