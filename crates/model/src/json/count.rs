//! How many values a text of JSON holds, without building any.

use crate::{
    Error, Result,
    limits::{MAP_VALUES, VALUES},
};

#[inline]
pub fn check_values(json: &str) -> Result<()> {
    if json.len() * MAP_VALUES > VALUES && count_values(json.as_bytes()) > VALUES {
        return Err(Error::invalid(format_args!(
            "the update is over the limit of {VALUES} values, of which an object counts as \
             {MAP_VALUES}"
        )));
    }
    Ok(())
}

/// About: each item and member counts one, and each object as many as it takes memory for.
pub fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (is_in_string, byte) {
            (_, b'"') => is_in_string = !is_in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b',' | b'[') => count += 1,
            (false, b'{') => count += MAP_VALUES,
            _ => {}
        }
    }
    count
}
