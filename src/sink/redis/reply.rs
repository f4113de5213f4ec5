//! The scripts' replies.

use std::collections::HashMap;

use redis::Value;

use super::{
    keys::Shape,
    program::{Seen, Unit},
    raw, value,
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

/// Also gives the fields whose sets are too large to be in it. A raw key has no `kind`.
pub fn snapshot(
    reply: &Value,
    shape: &Shape,
    kind: Option<Kind>,
    writers: &[u64],
) -> Result<(Snapshot, Vec<Text>)> {
    let [fences, Value::Int(deadline), cells, notes, containers, large_sets, found] = items(reply)
    else {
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
