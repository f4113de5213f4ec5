//! The scripts' replies.

use std::collections::HashMap;

use coalescer_model::{Error, Fence, Mark, Record, Result, Text, config::Kind, sink::Snapshot};
use redis::Value;

use crate::{
    keys::Shape,
    program::{Seen, Unit},
    raw, value,
};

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

pub fn need(reply: &Value) -> Option<(Unit, Seen)> {
    let [field, entry, digest, kind, content] = items(reply) else { return None };
    let unit = (text(field).into(), (*entry != Value::Nil).then(|| text(entry).into()));
    Some((
        unit,
        Seen { digest: bytes(digest).into(), kind: bytes(kind).into(), strings: strings(content) },
    ))
}

/// Also gives the fields whose sets are too large to be in it. A raw key has no `kind`.
pub fn snapshot(
    reply: &Value,
    shape: &Shape,
    kind: Option<Kind>,
    writers: &[u64],
) -> Result<(Snapshot, Vec<Text>)> {
    let [fences, Value::Int(deadline), cells, notes, containers, large_sets, found, _] =
        items(reply)
    else {
        return Err(Error::unavailable("Redis: the reply to a read has an unknown form"));
    };
    let fence = fence(writers, items(fences))?;
    let deadline = (*deadline >= 0).then_some(*deadline);
    let Some(kind) = kind else {
        let record = raw::record(bytes(found), deadline, items(cells));
        return Ok((Snapshot::new(record, fence), Vec::new()));
    };
    let mut record = Record { deadline, ..Record::default() };
    let field = |name| if kind.is_one_field() { shape.field.to_text() } else { text(name) };
    let notes: HashMap<_, _> =
        items(notes).as_chunks().0.iter().map(|[name, tag]| (bytes(name), bytes(tag))).collect();
    for container in items(containers) {
        if let [name, found, content] = items(container) {
            record
                .insert(field(name), value::from_container(kind, bytes(found), &strings(content)));
        }
    }
    for [name, cell] in items(cells).as_chunks().0 {
        let note = notes.get(bytes(name)).copied().unwrap_or_default();
        record.insert(field(name), value::from_cell(kind, bytes(cell), note));
    }
    Ok((Snapshot::new(record, fence), items(large_sets).iter().map(field).collect()))
}
