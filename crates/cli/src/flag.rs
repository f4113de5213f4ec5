//! Lays flags over the settings.

/// Overrides a setting where its flag or variable is given.
pub fn set<T>(setting: &mut T, given: Option<impl Into<T>>) {
    if let Some(given) = given {
        *setting = given.into();
    }
}
