//! The scripts' replies.

use std::collections::HashMap;

use redis::Value;

use super::{
    keys::Shape,
    program::{Seen, Unit},
    value,
};
use crate::{
    Error, Record, Result,
    config::Kind,
    model::{Fence, Mark, Text},
    sink::Snapshot,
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

fn strings(reply: &Value) -> Vec<Vec<u8>> {
    items(reply).iter().map(|item| bytes(item).into()).collect()
}

pub fn need(reply: &Value) -> Option<(Unit, Seen)> {
    let [field, entry, digest, kind, content] = items(reply) else { return None };
    let unit = (text(field).into(), (*entry != Value::Nil).then(|| text(entry).into()));
    Some((
        unit,
        Seen { digest: bytes(digest).into(), kind: bytes(kind).into(), strings: strings(content) },
    ))
}

/// Also gives the fields whose sets are too large to be in it.
pub fn snapshot(reply: &Value, shape: &Shape, writers: &[u64]) -> Result<(Snapshot, Vec<Text>)> {
    let [fences, Value::Int(deadline), cells, notes, containers, large_sets] = items(reply) else {
        return Err(Error::unavailable("Redis: the reply to a read has an unknown form"));
    };
    let mut fence = Fence::default();
    for (&writer, mark) in writers.iter().zip(items(fences)) {
        fence.writers.insert(
            writer,
            Mark::parse(&text(mark))
                .ok_or_else(|| Error::unavailable("Redis: a fence is damaged"))?,
        );
    }
    let mut record =
        Record { deadline: (*deadline >= 0).then_some(*deadline), ..Record::default() };
    let notes: HashMap<_, _> =
        items(notes).as_chunks().0.iter().map(|[name, tag]| (bytes(name), bytes(tag))).collect();
    for container in items(containers) {
        if let [field, kind, content] = items(container) {
            record.insert(text(field), value::from_container(bytes(kind), &strings(content)));
        }
    }
    for [name, cell] in items(cells).as_chunks().0 {
        let field = if shape.kind == Kind::Counter { shape.field.to_text() } else { text(name) };
        record.insert(
            field,
            value::from_cell(shape.kind, bytes(cell), notes.get(bytes(name)).unwrap_or(&&[][..])),
        );
    }
    Ok((Snapshot::new(record, fence), items(large_sets).iter().map(text).collect()))
}
