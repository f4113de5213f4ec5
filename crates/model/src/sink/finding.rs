//! What a look at a store has shown.

use std::fmt::Display;

use serde::Serialize;

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// It was tried, and it works.
    Fine,
    /// Updates will be stored, but something may surprise or be lost later.
    Risk,
    /// Some updates will not be stored until it is mended.
    Failure,
}

/// One line of `coalescer check`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was looked at, such as `version` or `tables.posts`.
    pub subject: String,
    /// What was seen. Unless it is fine, it ends with the remedy.
    pub message: String,
}

impl Finding {
    /// A finding of these three.
    pub fn new(severity: Severity, subject: impl Display, message: impl Display) -> Self {
        Self { severity, subject: subject.to_string(), message: message.to_string() }
    }
}
