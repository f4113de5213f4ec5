//! The scripts' replies.

use std::collections::HashMap;

use coalescer_model::{Error, Fence, Mark, Result, Text};
use redis::Value;

pub fn items(reply: &Value) -> &[Value] {
    if let Value::Array(items) = reply { items } else { &[] }
}

pub fn bytes(reply: &Value) -> &[u8] {
    if let Value::BulkString(bytes) = reply { bytes } else { &[] }
}

pub fn text(reply: &Value) -> Text {
    String::from_utf8_lossy(bytes(reply)).as_ref().into()
}

pub fn strings(reply: &Value) -> Vec<Vec<u8>> {
    items(reply).iter().map(|item| bytes(item).into()).collect()
}

/// From a list of names and values in turn. It is empty if the name is missing.
pub fn field(reply: &Value, wanted: &str) -> Text {
    let mut pairs = items(reply).as_chunks().0.iter();
    let found = pairs.find(|[name, _]| bytes(name) == wanted.as_bytes());
    found.map(|[_, value]| text(value)).unwrap_or_default()
}

/// The lines of `INFO`.
pub fn info(text: &str) -> HashMap<&str, &str> {
    text.lines().filter_map(|line| line.split_once(':')).collect()
}

/// The fields whose keys a script asks to have declared.
pub fn undeclared(reply: &[Value]) -> Option<Vec<Vec<u8>>> {
    let [word, fields] = reply else { return None };
    (bytes(word) == b"keys").then(|| strings(fields))
}

pub fn fence(writers: &[u64], marks: &[Value]) -> Result<Fence> {
    let mut fence = Fence::default();
    for (&writer, mark) in writers.iter().zip(marks) {
        let mark = Mark::parse(&text(mark));
        let damaged = || Error::unavailable("Redis: a fence is damaged");
        fence.writers.insert(writer, mark.ok_or_else(damaged)?);
    }
    Ok(fence)
}
