//! One update of the history as text, with the update that reverses it.

use coalescer_core::history::{Event, Position, State};
use coalescer_model::{
    Expiry, Key, Millis, Op, Patch, Path, RecordId, Text, Update, json::AsSent, layouts, timestamp,
};

use crate::layout::{is_part, own_parts};

#[derive(Debug, Default)]
pub struct Line {
    pub time: Millis,
    pub caller: Text,
    pub state: Text,
    /// As JSON.
    pub update: String,
    /// The update that reverses its increments, if that was asked for and it has stored any.
    pub undo: Option<String>,
    /// That was asked for, and it has done something that `undo` does not reverse, or may have.
    pub is_irreversible: bool,
    pub position: Position,
}

impl Line {
    /// The updates of an atomic batch share a position, and are numbered from 1.
    pub(super) fn new(event: Event, (shard, member): (u16, u32), wants_undo: bool) -> Self {
        let Event { position, time, ref patch, state, .. } = event;
        let key = match own_parts(&event.record.key) {
            _ if !is_part(&event.record.key) => event.record.key,
            [key] => key.clone(),
            parts => Key::Composite(parts.into()),
        };
        let record = &RecordId::new(event.record.table, key);
        let json = |id: Option<&str>, patch: &Patch| {
            serde_json::to_string(&AsSent { record, id, patch, accepted: time }).unwrap_or_default()
        };
        let (mut undo, mut is_irreversible) = (None, false);
        if wants_undo && state == State::Stored {
            let (reverse, is_whole) = reverse(record, patch);
            let id = format!("undo-{shard}-{time:x}-{:x}-{:x}", position.group, position.update);
            let id = if member == 0 { id } else { format!("{id}-{member}") };
            undo = (!reverse.is_empty()).then(|| json(Some(&id), &reverse));
            is_irreversible = !is_whole;
        }
        is_irreversible |= wants_undo && matches!(state, State::Pending | State::Unknown);
        let state = Text::fixed(match state {
            State::Pending => "pending",
            State::Stored => "stored",
            State::Denied => "denied",
            State::Rejected => "rejected",
            State::Missing => "missing",
            State::Unknown => "unknown",
        });
        let (caller, update) = (event.caller, json(None, patch));
        Self { time, caller, state, update, undo, is_irreversible, position }
    }

    pub fn to_json(&self) -> String {
        let Self { time, caller, state, update, undo, is_irreversible, .. } = self;
        let (time, caller) = (timestamp(*time), serde_json::Value::from(&**caller));
        let undo = undo.as_ref().map(|undo| format!(r#","undo":{undo}"#)).unwrap_or_default();
        let rest = if *is_irreversible { r#","irreversible":true"# } else { "" };
        format!(
            r#"{{"time":"{time:.3}","caller":{caller},"state":"{state}","update":{update}{undo}{rest}}}"#
        )
    }
}

/// The opposite of its increments, and whether those are all that it did.
fn reverse(record: &RecordId, patch: &Patch) -> (Patch, bool) {
    // Keys of the Redis port, and Redis's parts of split fields, have no name that `load` takes.
    if record.is_raw() || is_part(&record.key) {
        return (Patch::default(), false);
    }
    // A hold undoes itself.
    if patch.questions().first().is_some_and(|it| it.hold.is_some() && !it.only_settles()) {
        return (Patch::default(), true);
    }
    let patch = patch.questions().first().map_or(patch, |question| &question.change);
    // What it added in an earlier period must not be taken off this one.
    let ended = patch.period.as_ref().filter(|it| it.end <= coalescer_support::clock::wall_clock());
    let (mut reverse, mut is_whole) =
        (Update::new(0), !patch.delete && patch.expiry == Expiry::Keep);
    patch.each_op(|path, op| {
        let by = if let Op::Incr(by) = op { by.negated().to_value().ok() } else { None };
        let by = by.filter(|_| ended.is_none_or(|period| !period.fields.contains(path[0])));
        match Path::from_names(path.iter().copied().cloned()).zip(by) {
            Some((path, by)) => {
                reverse = std::mem::replace(&mut reverse, Update::new(0)).incr(path, by)
            }
            None => is_whole = false,
        }
    });
    (reverse.patch, is_whole)
}

// As it travels between instances.
layouts! {
    struct Line { time, caller, state, update, undo, is_irreversible, position }
}

#[cfg(test)]
mod tests {
    use coalescer_model::Period;

    use super::*;

    #[test]
    fn what_was_added_in_an_earlier_period_is_not_reversed() {
        let reversed = |end| {
            let (since, fields) = ("since".into(), vec!["spend".into()]);
            let period = Period { start: 0, end, since, fields, follows_another: false };
            let update = Update::new(0).incr("spend", 5).incr("total", 5);
            let patch = Patch { period: Some(period.into()), ..update.patch };
            let (reverse, is_whole) = reverse(&update.record, &patch);
            (reverse.fields.len(), is_whole)
        };
        assert_eq!([reversed(Millis::MAX), reversed(1000)], [(2, true), (1, false)]);
    }
}
