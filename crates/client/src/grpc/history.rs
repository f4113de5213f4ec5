//! The history's query and pages as messages of the contract.

use coalescer_engine::history::{Cursor, Line, Page, Query};
use coalescer_model::{Millis, Result, Text, timestamp};

use super::{
    pb,
    value::{from_time, to_time},
};

fn to_millis(time: Option<prost_types::Timestamp>) -> Result<Option<Millis>> {
    time.map(|time| Ok(to_time(time)?.as_millisecond())).transpose()
}

pub fn from_query(query: &Query) -> pb::ListHistoryRequest {
    let text = |text: &Option<Text>| text.as_ref().map(Text::to_string);
    let time = |time: Option<Millis>| time.map(|it| from_time(timestamp(it)));
    pb::ListHistoryRequest {
        table: text(&query.table),
        key: text(&query.key),
        since: time(query.since),
        until: time(query.until),
        caller: text(&query.caller),
        undo: query.undo,
        after: query.after.spell(),
    }
}

pub fn to_query(request: pb::ListHistoryRequest) -> Result<Query> {
    Ok(Query {
        table: request.table.map(Text::from),
        key: request.key.map(Text::from),
        since: to_millis(request.since)?,
        until: to_millis(request.until)?,
        caller: request.caller.map(Text::from),
        undo: request.undo,
        after: Cursor::parse(&request.after)?,
    })
}

pub fn from_page(Page { lines, next, reached }: Page) -> pb::ListHistoryResponse {
    let entry = |line: Line| pb::HistoryEntry {
        time: Some(from_time(timestamp(line.time))),
        caller: line.caller.to_string(),
        state: line.state.to_string(),
        update_json: line.update,
        undo_json: line.undo,
        irreversible: line.is_irreversible,
    };
    let next = reached.map(|_| next.spell()).unwrap_or_default();
    pb::ListHistoryResponse { entries: lines.into_iter().map(entry).collect(), next }
}

/// The contract tells only whether a page is the last, and not how far it has reached.
pub fn to_page(pb::ListHistoryResponse { entries, next }: pb::ListHistoryResponse) -> Result<Page> {
    let line = |entry: pb::HistoryEntry| {
        Ok(Line {
            time: to_millis(entry.time)?.unwrap_or_default(),
            caller: entry.caller.into(),
            state: entry.state.into(),
            update: entry.update_json,
            undo: entry.undo_json,
            is_irreversible: entry.irreversible,
            ..Line::default()
        })
    };
    Ok(Page {
        lines: entries.into_iter().map(line).collect::<Result<_>>()?,
        next: Cursor::parse(&next)?,
        reached: (!next.is_empty()).then_some(Millis::MIN),
    })
}
