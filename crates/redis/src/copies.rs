//! Copies of a record in other slots of a cluster, so that its reads spread over the nodes.
//!
//! A flush is applied once, to the record. Each copy is then replaced by a dump of the record, under
//! a stamp that counts the dumps, so that none replaces a later one. A copy has no fence. It is read
//! only while this instance has sent nothing since its own last dump, whose fence then stands for it.

use std::time::{Duration, Instant};

use coalescer_model::{Error, Flush, Outcome, RecordId, Result, sink::Snapshot};
use futures::future::join_all;
use redis::Value;
use tokio::time::timeout;

use crate::{
    RedisSink,
    keys::{Place, Shape},
    known::{Dump, State, Way},
    node::Lane,
    read::Stop,
    reply, script,
};

/// How long a read spends on copies before it turns to the record.
const PATIENCE: Duration = Duration::from_secs(1);
/// A call may need a redirection, the scripts, and the names of the record's keys.
const TRIES: u32 = 8;

impl RedisSink {
    /// A flush of a record with copies is stored only once they all show it.
    pub(super) async fn write_with_copies(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let begin = |flush: &Flush| {
            let key =
                self.shapes.has_copies(flush.record()).then(|| self.shapes.name(flush.record()))?;
            Some((self.copies.0.lock().set(&key, State::Writing), key))
        };
        let copied = Vec::from_iter(flushes.iter().map(begin));
        let mut outcomes = self.write_all(flushes).await;
        self.forget_raw(flushes);
        let all = flushes.iter().zip(copied).zip(&mut outcomes);
        let renewals = all.filter_map(|((flush, copied), outcome)| {
            // After any other outcome, this flush or one that cancels it is sent next.
            let (ticket, key) = copied.filter(|_| outcome.is_stored())?;
            Some(async move {
                if let Err(error) =
                    self.renew(flush.record(), &key, flush.id().writer, ticket).await
                {
                    *outcome =
                        Outcome::InDoubt(format!("a copy of the record is not stored: {error}"));
                }
            })
        });
        join_all(renewals).await;
        outcomes
    }

    /// A Redis command may have changed a record under its plain name, which leaves its copies stale.
    fn forget_raw(&self, flushes: &[Flush]) {
        for flush in flushes.iter().filter(|flush| flush.record().is_raw()) {
            let (key, mut known) = (self.shapes.name(flush.record()), self.copies.0.lock());
            if known.entries.get(&key).is_some_and(|it| !matches!(it.state, State::Writing)) {
                known.entries.remove(&key);
            }
        }
    }

    /// `None` if the record itself has to be read.
    pub(super) async fn read_copy(&self, record: &RecordId, writers: &[u64]) -> Option<Snapshot> {
        let (&[writer], true) = (writers, self.shapes.has_copies(record)) else { return None };
        let mut reading = self.reading(record, writers);
        let (key, copies) = (reading.name.clone(), reading.shape.copies);
        let way = self.copies.0.lock().way(&key, writer, copies);
        let (number, dump, ticket) = match way {
            Way::Record => return None,
            Way::Renew(ticket) => {
                // The entry stays unusable if this fails, and the next flush says why.
                let _ = timeout(PATIENCE, self.renew(record, &key, writer, ticket)).await;
                return None;
            }
            Way::Copy(number, dump, ticket) => (number, dump, ticket),
        };
        (reading.place, reading.least_stamp) = (Place::of_copy(&key, number, copies), dump.stamp);
        let found = timeout(PATIENCE, self.read_nearest(&mut reading)).await;
        let mut known = self.copies.0.lock();
        let entry = known.find(&key, ticket)?;
        match found {
            // A record that is too large has no copies, so an empty one proves nothing.
            Ok(Ok(copy)) if !copy.record.is_empty() => Some(Snapshot::new(copy.record, dump.fence)),
            _ => {
                entry.state = State::Unusable;
                None
            }
        }
    }

    /// Replaces every copy by the record as it is now, unless it has a later dump already.
    async fn renew(&self, record: &RecordId, key: &[u8], writer: u64, ticket: u64) -> Result<()> {
        let (shape, since) = (self.shapes.of(&record.table), Instant::now());
        let (mut dump, latest) = self.spread(shape, key, writer, 0).await?;
        // Either another instance was quicker, or a failover has set the record's count back.
        if latest >= dump.stamp {
            dump = self.spread(shape, key, writer, latest).await?.0;
        }
        if let Some(entry) = self.copies.0.lock().find(key, ticket) {
            (entry.state, entry.since) = (State::Renewed { dump, turn: 0 }, since);
        }
        Ok(())
    }

    /// Dumps the record under a stamp above `after`. Also gives the highest that a copy had.
    async fn spread(
        &self,
        shape: &Shape,
        key: &[u8],
        writer: u64,
        after: u64,
    ) -> Result<(Dump, u64)> {
        let unknown = || Error::unavailable("Redis: the reply to a dump has an unknown form");
        let (after, place) = (after.to_string(), Place::of_record(key.into(), true));
        let mut fields = shape.likely_containers();
        let args = [after.as_bytes()];
        let dumped = self.call_on(shape, &place, writer, "dump", &mut fields, &args).await?;
        let [stamp, mark, names, parts] = reply::items(&dumped) else { return Err(unknown()) };
        let args = Vec::from_iter([stamp].into_iter().chain(reply::items(parts)).map(reply::bytes));
        let restore = async |number| {
            let (place, mut fields) =
                (Place::of_copy(key, number, shape.copies), reply::strings(names));
            self.call_on(shape, &place, writer, "restore", &mut fields, &args).await
        };
        let mut latest = 0;
        for restored in join_all((1..shape.copies).map(restore)).await {
            latest = reply::text(&restored?).parse::<u64>().map_err(|_| unknown())?.max(latest);
        }
        let stamp = reply::text(stamp).parse().map_err(|_| unknown())?;
        Ok((
            Dump { stamp, writer, fence: reply::fence(&[writer], std::slice::from_ref(mark))? },
            latest,
        ))
    }

    /// Runs a step of `lua/copy.lua`. `fields` gains those whose keys the step has to be given.
    async fn call_on(
        &self,
        shape: &Shape,
        place: &Place,
        writer: u64,
        step: &str,
        fields: &mut Vec<Vec<u8>>,
        args: &[&[u8]],
    ) -> Result<Value> {
        let mut failure = Error::unavailable("Redis: its slot is being moved");
        for _ in 0..TRIES {
            self.nodes.refresh().await?;
            let (prefix, keys) = (self.fence_prefix(place.slot), place.keys(fields));
            let mut call = script::WRITE.call(&prefix, &[writer], keys.iter().map(Vec::as_slice));
            call.arg(step).arg("hash").arg(&place.key[..]).arg(&place.base[..]);
            args.iter().for_each(|arg| _ = call.arg(*arg));
            match self.run(&self.nodes.master(place.slot), Lane::Writes, call).await {
                Ok(answer) => match reply::undeclared(reply::items(&answer)) {
                    Some(more) => fields.extend(shape.learn_containers(more)),
                    None => return Ok(answer),
                },
                Err(Stop::Again | Stop::Behind) => {}
                Err(Stop::Closed(error)) => failure = error,
                Err(Stop::Failed(error) | Stop::Unreadable(error, _)) => return Err(error),
            }
        }
        Err(failure)
    }
}
