//! Keys as logs show them. A key can be a secret, such as an API key, or name a person.

use xxhash_rust::xxh3::xxh3_64;

use crate::Key;

const SHOWN_CHARACTERS: usize = 4;

/// The hash tells keys with the same start apart.
fn mask(bytes: &[u8]) -> String {
    let start = String::from_iter(String::from_utf8_lossy(bytes).chars().take(SHOWN_CHARACTERS));
    format!("{start}…{:08x}", xxh3_64(bytes) as u32)
}

#[doc(hidden)]
impl Key {
    /// With only the start and a hash of each part that is no integer.
    pub fn masked(&self) -> Self {
        match self {
            Self::Int(_) => self.clone(),
            Self::Text(text) => mask(text.as_bytes()).into(),
            Self::Bytes(bytes) => mask(bytes).into(),
            Self::Composite(parts) => Self::Composite(parts.iter().map(Self::masked).collect()),
        }
    }

    /// Masks its parts wherever a message repeats them.
    pub fn mask_in(&self, message: &str) -> String {
        self.parts().iter().fold(message.into(), |message, part| match part {
            Self::Text(text) if text.chars().count() > SHOWN_CHARACTERS => {
                message.replace(&**text, &mask(text.as_bytes()))
            }
            _ => message,
        })
    }
}
