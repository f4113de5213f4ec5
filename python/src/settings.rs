//! Settings from a file and from keywords.

use std::path::PathBuf;

use coalescer::{Config, Error, ErrorKind, Result};
use serde_json::{Value, json};

fn wrong(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, cause)
}

/// `keywords` is a JSON object in the file's shape, and outranks the file.
pub fn read(file: Option<PathBuf>, keywords: &str) -> Result<Config> {
    let mut all = json!({});
    if let Some(file) = file {
        // Its errors name the line, and keep passwords out.
        Config::from_file(&file)?;
        let text = std::fs::read_to_string(file).map_err(wrong)?;
        all = toml::from_str(&text).map_err(|error| wrong(error.message()))?;
    }
    let keywords: Value = serde_json::from_str(keywords).map_err(wrong)?;
    for (name, value) in keywords.as_object().into_iter().flatten() {
        let alone = serde_json::from_value::<Config>(json!({ name: value }));
        alone.map_err(|error| wrong(format_args!("{name}: {error}")))?;
    }
    overlay(&mut all, keywords);
    serde_json::from_value(all).map_err(wrong)
}

fn overlay(below: &mut Value, above: Value) {
    match (below, above) {
        (Value::Object(below), Value::Object(above)) => {
            for (name, value) in above {
                overlay(below.entry(name).or_insert(Value::Null), value);
            }
        }
        (below, above) => *below = above,
    }
}
