//! Says why the rules find none of their columns in a file.

use coalescer_model::{Error, Name};

use crate::rules::Column;

pub fn missing_columns<'a>(missing: impl Iterator<Item = &'a Column>, found: &[String]) -> Error {
    if found.first().is_some_and(|first| is_binary(first)) {
        return Error::invalid("the file looks compressed or binary");
    }
    let list = |names: Vec<&String>| {
        Vec::from_iter(names.into_iter().take(100).map(|it| Name::from(it).to_string())).join(", ")
    };
    Error::invalid(format_args!(
        "there is no column {}; the columns found are {}. If the file may lack it, set optional \
         (--optional)",
        list(missing.map(|it| &it.name).collect()),
        list(found.iter().collect()),
    ))
}

pub fn is_binary(text: &str) -> bool {
    text.contains('\0')
        || text.starts_with(char::is_control)
        || text.chars().take(200).filter(|&it| it == '\u{fffd}').count() > 3
}
