//! A record and its fence, from the reading script's reply.

use std::collections::HashMap;

use coalescer_model::{Error, Record, Result, Text, config::Kind, sink::Snapshot};
use redis::Value;

use crate::{
    keys::Shape,
    raw,
    reply::{bytes, fence, items, strings, text},
    value,
};

/// Also gives the fields whose sets are too large to be in it. A raw key has no `kind`.
pub fn from_reply(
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
