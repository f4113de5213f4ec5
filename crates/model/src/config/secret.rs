//! Text that must not reach a log or an error.

use std::fmt;

use serde::{Deserialize, Deserializer, de::Error as _};

use crate::Result;

/// A password, a token, or a URL that may hold one. `Debug` hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The name and the token of a service's `NAME: TOKEN`. A token has no spaces of its own.
    #[doc(hidden)]
    pub fn named(&self) -> (Option<&str>, Self) {
        let split = self.0.split_once(": ");
        split.map_or((None, self.clone()), |(name, token)| (Some(name), token.into()))
    }

    /// Whether text that should hold none seems to: a URL with a login, `password=…` and its
    /// like, or a private key itself.
    #[doc(hidden)]
    pub fn is_in(text: &str) -> bool {
        let text = text.to_ascii_lowercase();
        let before_host = text.rsplit_once('@').map_or("", |(before, _)| before);
        let names = ["password", "pwd", "secret", "token"];
        let is_name = |text: &str| names.iter().any(|name| text.trim_end().ends_with(name));
        // A login in a URL, or in an address without a scheme. `C:\a@b` has none.
        before_host.match_indices(':').any(|(at, _)| at != 1 || !text[2..].starts_with(['\\', '/']))
            || text.rsplit('=').skip(1).any(is_name)
            || text.contains("private key-----")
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
