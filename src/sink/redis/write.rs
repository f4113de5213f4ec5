//! A batch's way to Redis: one script call for each slot, and one round trip for each node.

use std::collections::BTreeMap;

use futures::future::join_all;
use redis::Value;

use super::{
    RedisSink,
    keys::{self, Shape},
    node::{Failure, Lane},
    program::{self, CHUNK, Knowledge, Program},
    raw, reply, script,
};
use crate::{
    clock::wall_clock,
    config::Kind,
    model::{Answer, Flush, Millis, Name, Outcome, Rejection},
};

/// A flush may need a redirection, a plan, a key's or a container's type, a stored value and its
/// write. After that it is contended.
const ROUNDS: usize = 8;
/// MessagePack's marks for what has a length of 32 bits.
const STRING: u8 = 0xdb;
const ARRAY: u8 = 0xdd;

struct Job<'a> {
    flush: &'a Flush,
    key: Vec<u8>,
    slot: u16,
    shape: &'a Shape,
    /// The table's, or what the key has turned out to be. A raw key has none.
    kind: Option<Kind>,
    /// The field and the amount, while it may go as one `HINCRBY`.
    counter: Option<(&'a str, i64)>,
    known: Knowledge,
    answer: Answer,
    outcome: Option<Outcome>,
}

/// The jobs of one script call, by slot and writer.
type Calls<'a, 'b> = BTreeMap<(u16, u64), Vec<&'b mut Job<'a>>>;

impl RedisSink {
    pub(super) async fn write_all(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let mut jobs = Vec::from_iter(flushes.iter().map(|flush| self.job(flush)));
        for _ in 0..ROUNDS {
            let mut open = Vec::from_iter(jobs.iter_mut().filter(|job| job.outcome.is_none()));
            let call_of = |job: &Job<'_>| (job.slot, job.flush.id().writer);
            open.sort_by_key(|job| call_of(job));
            let mut by_node = BTreeMap::<u16, Calls<'_, '_>>::new();
            while let Some(call) = open.last().map(|job| call_of(job)) {
                let those = open.split_off(open.partition_point(|job| call_of(job) < call));
                by_node.entry(self.nodes.owner(call.0)).or_default().insert(call, those);
            }
            join_all(by_node.into_iter().map(|(node, calls)| self.send(node, calls))).await;
        }
        jobs.into_iter().map(|job| job.outcome.unwrap_or(Outcome::Busy)).collect()
    }

    fn job<'a>(&'a self, flush: &'a Flush) -> Job<'a> {
        let (patch, key) = (flush.patch(), self.shapes.name(flush.record()));
        let shape = self.shapes.of(&flush.record().table);
        let kind = (&*flush.record().table != raw::TABLE).then_some(shape.kind);
        let is_plain =
            flush.releases().is_empty() && keys::is_braceless(&key) && kind == Some(Kind::Hash);
        let counter = match patch.as_count() {
            Some((Name::Text(field), by)) if is_plain => Some((&**field, by)),
            _ => None,
        };
        let (known, answer) = Default::default();
        Job {
            flush,
            slot: self.slot(&key),
            key,
            shape,
            kind,
            counter,
            known,
            answer,
            outcome: None,
        }
    }

    /// Leaves in `jobs` those that the call holds, in its order.
    fn call(
        &self,
        (slot, writer): (u16, u64),
        jobs: &mut Vec<&mut Job<'_>>,
        now: Millis,
    ) -> redis::Cmd {
        let prefix = self.fence_prefix(slot);
        let mut call = script::call(&script::WRITE, &prefix, &[writer]);
        jobs.sort_by_key(|job| (job.counter.is_none(), job.flush.id().sequence));
        add_counters(&mut call, jobs);
        jobs.retain_mut(|job| {
            let (flush, sequence) = (job.flush, job.flush.id().sequence);
            if job.counter.is_some() {
                return true;
            }
            let args = match job.program(now) {
                Ok(args) => args,
                Err(why) => {
                    job.outcome = Some(Outcome::Rejected(why));
                    return false;
                }
            };
            let answer = if flush.patch().asks() { job.answer.to_string() } else { String::new() };
            let releases = Vec::from_iter(flush.releases().iter().map(u64::to_string)).join(",");
            let cancelled = flush
                .cancels()
                .map(|id| (format!("{prefix}{}", id.writer), id.sequence.to_string()));
            call.arg(5 + args.len())
                .arg(sequence)
                .arg(answer)
                .arg(releases)
                .arg(cancelled.unwrap_or_default());
            args.iter().for_each(|arg| _ = call.arg(&arg[..]));
            true
        });
        call
    }

    async fn send(&self, node: u16, mut calls: Calls<'_, '_>) {
        let (node, now, mut pipeline) = (self.nodes.at(node), wall_clock(), redis::pipe());
        calls.iter_mut().for_each(|(&id, jobs)| _ = pipeline.add_command(self.call(id, jobs, now)));
        let replies = match node.send(Lane::Writes, &pipeline).await {
            Ok(replies) => replies,
            Err(failure) => {
                let failure = match failure {
                    Failure::Unsent(error) => Outcome::Unavailable(error.to_string()),
                    Failure::Unanswered(error) => {
                        Outcome::InDoubt(node.failure(&error).to_string())
                    }
                };
                self.nodes.suspect_slots();
                return calls
                    .into_values()
                    .flatten()
                    .for_each(|job| job.outcome = Some(failure.clone()));
            }
        };
        for (mut jobs, reply) in calls.into_values().zip(replies) {
            if let Value::ServerError(error) = &reply {
                let outcome = self.refusal(error, &node);
                jobs.into_iter().for_each(|job| job.outcome = outcome.clone());
                continue;
            }
            let mut remarks = reply::items(&reply).iter().map(reply::items).peekable();
            for (number, job) in (1..).zip(&mut jobs) {
                let remark = remarks.next_if(|remark| remark.first() == Some(&Value::Int(number)));
                job.outcome =
                    job.settle(remark.and_then(|remark| remark.get(1)).map_or(&[], reply::items));
            }
        }
    }
}

/// Adds the counters, which come first among the jobs. Each argument costs Redis an object, so
/// neighbours name their field once, and their keys and amounts go as two MessagePack lists.
fn add_counters(call: &mut redis::Cmd, jobs: &[&mut Job<'_>]) {
    let counters = &jobs[..jobs.partition_point(|job| job.counter.is_some())];
    let runs = counters.chunk_by(|a, b| {
        a.flush.id().sequence + 1 == b.flush.id().sequence
            && a.counter.zip(b.counter).is_some_and(|(a, b)| a.0 == b.0)
    });
    let runs = Vec::from_iter(runs.flat_map(|run| run.chunks(CHUNK)));
    call.arg(runs.len());
    for run in runs {
        let mut lists = Vec::with_capacity(48 * run.len());
        add_head(ARRAY, run.len(), &mut lists);
        run.iter().for_each(|job| add_string(&job.key, &mut lists));
        add_head(ARRAY, run.len(), &mut lists);
        let amounts =
            run.iter().filter_map(|job| job.counter).map(|(_, by)| Name::Int(by).to_text());
        amounts.for_each(|by| add_string(by.as_bytes(), &mut lists));
        call.arg(run[0].flush.id().sequence).arg(run[0].counter.map(|it| it.0)).arg(&lists[..]);
    }
}

fn add_head(kind: u8, len: usize, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend((len as u32).to_be_bytes());
}

fn add_string(bytes: &[u8], out: &mut Vec<u8>) {
    add_head(STRING, bytes.len(), out);
    out.extend(bytes);
}

impl Job<'_> {
    fn program(&mut self, now: Millis) -> Result<Vec<Vec<u8>>, Rejection> {
        let patch = self.flush.patch();
        let (args, answer) = match self.kind {
            _ if patch.is_empty() => return Ok(Vec::new()),
            None => raw::program(patch, &self.key, &self.known)?,
            Some(kind) => {
                let program = Program::new(patch, kind, &self.key, &self.known, now)?;
                (program.args, Some(program.answer))
            }
        };
        self.answer = answer.unwrap_or_default();
        Ok(args)
    }

    /// The plain string, set or list that was found, if the flush can be meant for one.
    fn plain_kind(&self, error: &str) -> Option<Kind> {
        let patch = self.flush.patch();
        let changed = patch.pieces().flat_map(|piece| piece.fields.iter()).map(|(name, _)| name);
        let is_one_field = changed.chain(patch.asked_fields()).all(|it| *it == self.shape.field);
        program::plain_kind(error).filter(|_| self.shape.is_open && is_one_field)
    }

    /// Takes what the script said of this flush. Without an outcome, it goes another round.
    fn settle(&mut self, remark: &[Value]) -> Option<Outcome> {
        let detail = remark.get(1).unwrap_or(&Value::Nil);
        match (remark.first().map(reply::bytes).unwrap_or_default(), detail) {
            (b"plan", _) => self.counter = None,
            (b"guess", _) => self.known.has_no_expiry ^= true,
            (b"needs", needs) => {
                self.known.seen.extend(reply::items(needs).iter().filter_map(reply::need))
            }
            (b"late", _) => return Some(Outcome::TooLate),
            (b"known", _) => return Some(Outcome::Applied),
            (b"answer", answer) => {
                let damaged = || Outcome::Unavailable("Redis: a fence is damaged".into());
                return Some(
                    Answer::parse(&reply::text(answer)).map_or_else(damaged, Outcome::Answered),
                );
            }
            (b"error", error) => {
                let error = reply::text(error);
                return Some(match error.split_once(' ') {
                    Some(("UNFIT", _)) => {
                        self.known.is_unfit = true;
                        return None;
                    }
                    Some(("WRONGTYPE", why)) if let Some(kind) = self.plain_kind(why) => {
                        (self.kind, self.known) = (Some(kind), Knowledge::default());
                        return None;
                    }
                    Some(("WRONGTYPE", why)) => Outcome::Rejected(Rejection::new(why)),
                    // An ACL is the only known cause, and Redis does not say which key it forbids.
                    _ => Outcome::Unavailable(format!(
                        "Redis: {error}; the user needs +@read +@write on {} and {}*",
                        self.key.escape_ascii(),
                        keys::base(&self.key).escape_ascii()
                    )),
                });
            }
            // No known cause gets past the plan. Should one, a resend could count twice.
            (b"torn", error) => {
                let why = format_args!(
                    "Redis failed halfway, so a part may be stored: {}",
                    reply::text(error)
                );
                return Some(Outcome::Rejected(Rejection::new(why)));
            }
            (_, members) => {
                if let Value::Int(members) = members {
                    self.flush.report_size(0, *members as u64);
                }
                let answer = self.flush.patch().asks().then(|| std::mem::take(&mut self.answer));
                return Some(answer.map_or(Outcome::Applied, Outcome::Answered));
            }
        }
        None
    }
}
