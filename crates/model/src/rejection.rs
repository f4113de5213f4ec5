//! Why a change cannot be made.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Name, Path, Text, limits};

/// Why a patch cannot be applied, and where in the record, if that is known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    path: Vec<Name>,
    cause: String,
    /// The update is sound, and the store's operator can lift the refusal, as with a grant.
    #[serde(skip)]
    is_temporary: bool,
}

impl Rejection {
    /// A rejection with no place. The coalescer finds the update at fault by itself.
    pub fn new(cause: impl fmt::Display) -> Self {
        let (path, cause) = (Vec::new(), cause.to_string());
        Self(Box::new(Details { path, cause, is_temporary: false }))
    }

    /// A refusal at admission that the caller should try again.
    #[doc(hidden)]
    pub fn temporary(cause: impl fmt::Display) -> Self {
        let mut rejection = Self::new(cause);
        rejection.0.is_temporary = true;
        rejection
    }

    /// Places the rejection in a field. Called again, it names the map around that place.
    pub fn at(mut self, name: impl Into<Name>) -> Self {
        self.0.path.insert(0, name.into());
        self
    }

    /// The field at fault.
    pub fn field(&self) -> Option<Text> {
        self.0.path.first().map(Name::to_text)
    }

    #[doc(hidden)]
    pub fn path(&self) -> &[Name] {
        &self.0.path
    }

    #[doc(hidden)]
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    pub(crate) fn too_deep() -> Self {
        Self::new(format_args!("nested deeper than the limit of {} levels", limits::DEPTH))
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = Path::from_names(self.0.path.iter().cloned()) {
            write!(f, "{path}: ")?;
        }
        f.write_str(&self.0.cause)
    }
}

impl std::error::Error for Rejection {}

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        let kind =
            if rejection.0.is_temporary { ErrorKind::Unavailable } else { ErrorKind::Invalid };
        Self::new(kind, &rejection).caused_by(rejection)
    }
}
