//! Reading a record. Redis does one thing at a time, so a large one must not come in one reply
//! where that can be avoided, and never several at once.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use redis::{Cmd, Value};

use super::{
    RedisSink, keys,
    node::{Failure, Lane, Node},
    program, raw, reply, script, value,
};
use crate::{
    Error, Name, RecordId, Result,
    config::Kind,
    model::{self, Outcome},
    sink::Snapshot,
};

/// How long a read waits for a slot that is being moved.
const TRIES: u32 = 100;
const PAUSE: Duration = Duration::from_millis(20);
/// About a millisecond of the server's time.
const PAGE_MEMBERS: u32 = 1000;

/// Why one try gave no record.
enum Stop {
    Again,
    /// The key is a plain one of this kind.
    Plain(Kind, Error),
    /// A connection that lay idle may have been closed long ago.
    Closed(Error),
    Failed(Error),
}

impl RedisSink {
    pub(super) async fn read_record(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let shape = self.shapes.of(&record.table);
        let mut kind = (&*record.table != raw::TABLE).then_some(shape.kind);
        let mut was_closed = false;
        for _ in 0..TRIES {
            self.nodes.refresh().await.map_err(Error::unavailable)?;
            match self.try_read(record, kind, writers).await {
                Ok(snapshot) => return Ok(snapshot),
                Err(Stop::Again) => {}
                Err(Stop::Closed(_)) if !was_closed => was_closed = true,
                Err(Stop::Plain(found, _)) if shape.is_open => kind = Some(found),
                Err(Stop::Plain(_, error) | Stop::Closed(error) | Stop::Failed(error)) => {
                    return Err(error);
                }
            }
        }
        Err(Error::unavailable("Redis: the record's slot is being moved"))
    }

    async fn try_read(
        &self,
        record: &RecordId,
        kind: Option<Kind>,
        writers: &[u64],
    ) -> Result<Snapshot, Stop> {
        let (key, shape) = (self.shapes.name(record), self.shapes.of(&record.table));
        let (slot, base) = (self.slot(&key), keys::base(&key));
        let node = self.nodes.at(self.nodes.owner(slot));
        let mut call = script::call(&script::READ, &self.fence_prefix(slot), writers);
        call.arg(kind.map_or("raw", program::type_name)).arg(&key[..]).arg(&base[..]);
        let mut found = self.run(&node, call.clone()).await?;
        if reply::bytes(&found) == b"large" {
            call.arg("large");
            found = self.run_alone(&node, call).await?;
        }
        let (mut snapshot, large_sets) =
            reply::snapshot(&found, shape, kind, writers).map_err(Stop::Failed)?;
        for field in large_sets {
            let kind = kind.unwrap_or_default();
            let members = self.scan(&node, kind, &keys::container(kind, &key, &field)).await?;
            snapshot.record.insert(field, model::Value::Set(members));
        }
        Ok(snapshot)
    }

    /// The pages may show changes that the fence does not cover. Laying those over the set again
    /// does no harm, which is not true of a list or of a map's numbers.
    async fn scan(&self, node: &Node, kind: Kind, key: &[u8]) -> Result<BTreeSet<Name>, Stop> {
        let mut members = BTreeSet::new();
        let mut cursor = b"0".to_vec();
        loop {
            let mut call = redis::cmd("SSCAN");
            call.arg(key).arg(&cursor[..]).arg("COUNT").arg(PAGE_MEMBERS);
            let page = self.run(node, call).await?;
            let [next, items] = reply::items(&page) else { return Err(Stop::Again) };
            members
                .extend(reply::items(items).iter().map(|it| value::member(kind, reply::bytes(it))));
            cursor = reply::bytes(next).into();
            if cursor == b"0" {
                break;
            }
        }
        // A delete or an expiry ends the pages early.
        match self.run(node, redis::cmd("EXISTS").arg(key).clone()).await? {
            Value::Int(1) => Ok(members),
            _ => Err(Stop::Again),
        }
    }

    async fn run(&self, node: &Node, call: Cmd) -> Result<Value, Stop> {
        let sent = node.send(Lane::Reads, redis::pipe().add_command(call)).await;
        self.judge(node, sent).await
    }

    /// The turn ends with the reply, even if the caller has left: the server works on regardless.
    async fn run_alone(&self, node: &Arc<Node>, call: Cmd) -> Result<Value, Stop> {
        let turn = node.large_read.clone().lock_owned().await;
        let target = node.clone();
        let sent = tokio::spawn(async move {
            let _turn = turn;
            target.send(Lane::Reads, redis::pipe().add_command(call)).await
        });
        let sent = sent.await.map_err(|error| Stop::Failed(Error::unavailable(error)))?;
        self.judge(node, sent).await
    }

    async fn judge(&self, node: &Node, sent: Result<Vec<Value>, Failure>) -> Result<Value, Stop> {
        let mut replies = sent.map_err(|failure| {
            self.nodes.suspect_slots();
            match failure {
                Failure::Unanswered(error) if !error.is_timeout() => {
                    Stop::Closed(Error::unavailable(node.failure(&error)))
                }
                Failure::Unanswered(error) => {
                    Stop::Failed(Error::unavailable(node.failure(&error)))
                }
                Failure::Unsent(error) => Stop::Failed(Error::unavailable(error)),
            }
        })?;
        let error = match replies.pop().unwrap_or_default() {
            Value::ServerError(error) => error,
            reply => return Ok(reply),
        };
        if error.code() == "WRONGTYPE" {
            let why = error.details().unwrap_or_default();
            let error = Error::invalid(format_args!("the stored record cannot be read: {why}"));
            return Err(match program::plain_kind(why) {
                Some(kind) => Stop::Plain(kind, error),
                None => Stop::Failed(error),
            });
        }
        match self.refusal(&error, node) {
            Some(Outcome::Unavailable(why) | Outcome::InDoubt(why)) => {
                return Err(Stop::Failed(Error::unavailable(why)));
            }
            Some(_) => tokio::time::sleep(PAUSE).await,
            None => {}
        }
        Err(Stop::Again)
    }
}
