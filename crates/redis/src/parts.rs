//! The cells of chunked values: each is a hash of its own, in its record's slot.

use coalescer_model::{
    Outcome, Record, RecordId, Text,
    sink::{
        Snapshot, async_trait,
        cells::{Action, Cells, Edit, GRACE, NEVER},
    },
};
use redis::{Pipeline, Value};

use crate::{
    RedisSink, keys,
    node::{Failure, Lane},
    reply, script,
};

// They are short beside a part, so each call brings its own.
const CELL: &str = concat!("#!lua\n", include_str!("lua/cell.lua"));
const HEAD: &str = concat!("#!lua flags=no-writes\n", include_str!("lua/head.lua"));

/// A call may need a new connection and a redirection.
const TRIES: u32 = 4;

fn cell_key(key: &[u8], name: &str) -> Vec<u8> {
    [&keys::base(key)[..], b"~", name.as_bytes()].concat()
}

fn add_edit(calls: &mut Pipeline, key: &[u8], Edit { name, action }: &Edit<'_>) {
    let (verb, expected, stamp, deadline, data) = match action {
        Action::Create { stamp, data } => ("create", &(0..=0), *stamp, GRACE, Some(*data)),
        Action::Update { expected, stamp, data, expires } => {
            ("update", expected, *stamp, *expires, *data)
        }
        Action::Remove { expected } => ("remove", expected, 0, NEVER, None),
    };
    let stamps = [*expected.start(), *expected.end(), stamp].map(|stamp| format!("{stamp:019}"));
    let deadline = if deadline == NEVER { String::new() } else { deadline.to_string() };
    calls.cmd("EVAL").arg(CELL).arg(1).arg(cell_key(key, name));
    calls.arg(verb).arg(&stamps[..]).arg(deadline).arg(data);
}

impl RedisSink {
    /// Sends calls that do no harm if they are repeated to the master of this key.
    async fn exchange(
        &self,
        key: &[u8],
        lane: Lane,
        calls: &Pipeline,
    ) -> Result<Vec<Value>, Outcome> {
        let wait = self.wait.as_ref().filter(|_| lane == Lane::Writes);
        let (slot, mut waiting) = (self.slot(key), None);
        if let Some(wait) = wait {
            // An edit that is repeated writes nothing, so an empty flush gives WAIT its write.
            let mut empty = script::WRITE.call(&self.fence_prefix(slot), &[0], [].into_iter());
            empty.arg(0);
            waiting.insert(calls.clone()).add_command(empty).add_command(wait.command());
        }
        let (count, mut was_closed) = (calls.len(), false);
        let (lane, calls) = waiting.as_ref().map_or((lane, calls), |calls| (Lane::Waits, calls));
        for _ in 0..TRIES {
            self.nodes.refresh().await.map_err(|error| Outcome::Unavailable(error.to_string()))?;
            let node = self.nodes.master(slot);
            let sent = node.send(lane, calls).await.inspect_err(|_| self.nodes.suspect_slots());
            let mut replies = match sent {
                Ok(replies) => replies,
                // A connection that lay idle may have been closed long ago.
                Err(failure) if failure.may_be_closed() && !was_closed => {
                    was_closed = true;
                    continue;
                }
                Err(Failure::Unanswered(error)) => {
                    return Err(Outcome::InDoubt(node.failure(&error).to_string()));
                }
                Err(Failure::Unsent(error)) => return Err(Outcome::Unavailable(error.to_string())),
            };
            let waited = wait.map(|wait| wait.judge(&replies.pop().unwrap_or_default(), &node));
            let refusal = replies.iter().find_map(|reply| match reply {
                Value::ServerError(error) => Some(self.refusal(error, &node)),
                _ => None,
            });
            match refusal {
                None if let Some(Err(error)) = waited => {
                    self.nodes.suspect_slots();
                    return Err(Outcome::InDoubt(error.to_string()));
                }
                None => {
                    replies.truncate(count);
                    return Ok(replies);
                }
                Some(None) => {}
                Some(Some(outcome)) => return Err(outcome),
            }
        }
        Err(Outcome::Busy)
    }
}

#[async_trait]
impl Cells for RedisSink {
    async fn cells(
        &self,
        record: &RecordId,
        names: &[String],
    ) -> Result<Vec<Option<Vec<u8>>>, Outcome> {
        let (key, mut calls) = (self.shapes.name(record), redis::pipe());
        names.iter().for_each(|name| _ = calls.cmd("HGET").arg(cell_key(&key, name)).arg("data"));
        let data = |reply| if let Value::BulkString(data) = reply { Some(data) } else { None };
        Ok(self.exchange(&key, Lane::Reads, &calls).await?.into_iter().map(data).collect())
    }

    async fn edit(&self, record: &RecordId, edits: &[Edit<'_>]) -> Result<Vec<bool>, Outcome> {
        let (key, mut calls) = (self.shapes.name(record), redis::pipe());
        edits.iter().for_each(|edit| add_edit(&mut calls, &key, edit));
        let replies = self.exchange(&key, Lane::Writes, &calls).await?;
        Ok(replies.iter().map(|reply| *reply == Value::Int(1)).collect())
    }

    async fn head(
        &self,
        record: &RecordId,
        fields: &[Text],
        writers: &[u64],
    ) -> Result<Snapshot, Outcome> {
        let (key, mut call) = (self.shapes.name(record), redis::pipe());
        let prefix = self.fence_prefix(self.slot(&key));
        call.cmd("EVAL").arg(HEAD).arg(3 + writers.len());
        call.arg(&prefix).arg(&key[..]).arg(cell_key(&key, "types"));
        writers.iter().for_each(|writer| _ = call.arg(format!("{prefix}{writer}")));
        fields.iter().for_each(|field| _ = call.arg(&**field));
        let found = self.exchange(&key, Lane::Reads, &call).await?.pop().unwrap_or_default();

        let [Value::Int(deadline), values, marks] = reply::items(&found) else {
            return Err(Outcome::Unavailable("Redis: a reply has an unknown form".into()));
        };
        let fence = reply::fence(writers, reply::items(marks));
        let fence = fence.map_err(|error| Outcome::Unavailable(error.to_string()))?;
        let deadline = (*deadline >= 0).then_some(*deadline);
        let mut record = Record { deadline, ..Record::default() };
        for (field, value) in fields.iter().zip(reply::items(values)) {
            record.insert(field.clone(), reply::bytes(value).into());
        }
        Ok(Snapshot::new(record, fence))
    }
}
