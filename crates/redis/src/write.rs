//! A batch's way to Redis: one script call for each slot, and one round trip for each node.

use std::collections::BTreeMap;

use coalescer_model::{
    Answer, Expiry, Flush, Millis, Name, Outcome, Rejection, config::Kind, sink::holds::is_case,
};
use coalescer_support::clock::wall_clock;
use futures::future::join_all;
use redis::Value;

use crate::{
    RedisSink,
    case::Inquiry,
    keys::{self, Place, Shape},
    node::{Failure, Lane, Node},
    program::{self, CHUNK, Program},
    raw,
    replicas::Status,
    reply, script,
    seen::Knowledge,
};

/// A flush may need a redirection, a call of its own, a plan, the names of its keys, a key's or a
/// container's type, word of its expiry, a stored value and its write. After that it is contended.
const ROUNDS: usize = 11;
/// MessagePack's marks for what has a length of 32 bits.
const STRING: u8 = 0xdb;
const ARRAY: u8 = 0xdd;

struct Job<'a> {
    flush: &'a Flush,
    place: Place,
    /// One forbidden key makes Redis refuse a whole call, so each of its flushes then goes alone.
    is_alone: bool,
    shape: &'a Shape,
    /// The table's, or what the key has turned out to be. A raw key has none.
    kind: Option<Kind>,
    /// The field and the amount, while it may go as one `HINCRBY`.
    counter: Option<(&'a str, i64)>,
    known: Knowledge,
    case: Option<Box<Inquiry<'a>>>,
    answer: Answer,
    outcome: Option<Outcome>,
}

/// A slot, a writer, and the sequence of a flush that goes alone.
type CallId = (u16, u64, Option<u64>);
/// The jobs of each script call.
type Calls<'a, 'b> = BTreeMap<CallId, Vec<&'b mut Job<'a>>>;
/// Keys, or arguments.
type Strings = Vec<Vec<u8>>;

impl RedisSink {
    pub(super) async fn write_all(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let now = wall_clock();
        let may_matter =
            |it: &Flush| !it.patch().needs_case() && !it.is_unfenced() && is_case(it, true);
        let has_holds = flushes.iter().any(may_matter) && self.may_have_holds().await;
        let mut jobs = Vec::from_iter(flushes.iter().map(|flush| self.job(flush, has_holds, now)));
        for _ in 0..ROUNDS {
            self.decide_cases(&mut jobs).await;
            let mut open = Vec::from_iter(jobs.iter_mut().filter(|job| job.outcome.is_none()));
            let call_of = |job: &Job<'_>| {
                let id = job.flush.id();
                (job.place.slot, id.writer, job.is_alone.then_some(id.sequence))
            };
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

    /// The agenda's node must stop no other's records. A case is right either way, so a failure counts as a yes.
    async fn may_have_holds(&self) -> bool {
        let look =
            tokio::time::timeout(crate::LOOK_TIMEOUT, self.agenda.is_used(self, &self.usage));
        match look.await {
            Ok(Ok(is_used)) => is_used,
            _ => !self.nodes.is_cluster || self.usage.note(true, 0),
        }
    }

    /// Decides those of which all is known, and puts their new deadlines on the agenda.
    async fn decide_cases(&self, jobs: &mut [Job<'_>]) {
        let (mut dues, mut listing) = (Vec::new(), Vec::new());
        for Job { case, outcome, .. } in jobs.iter_mut().filter(|job| job.outcome.is_none()) {
            match case.as_mut().map(|case| case.decide()) {
                Some(Err(refusal)) => *outcome = Some(refusal),
                Some(Ok(own)) if !own.is_empty() => {
                    dues.extend(own);
                    listing.push(outcome);
                }
                _ => {}
            }
        }
        if !dues.is_empty() {
            self.usage.note(true, 0);
            if let Err(error) = self.agenda.add(self, &dues).await {
                listing
                    .into_iter()
                    .for_each(|it| *it = Some(Outcome::Unavailable(error.to_string())));
            }
        }
    }

    fn job<'a>(&'a self, flush: &'a Flush, has_holds: bool, now: Millis) -> Job<'a> {
        let (patch, key) = (flush.patch(), self.shapes.name(flush.record()));
        let shape = self.shapes.of(&flush.record().table);
        let kind = (!flush.record().is_raw()).then_some(shape.kind);
        let is_plain = flush.releases().is_empty()
            && !flush.is_unfenced()
            && !flush.may_come_late(now)
            && keys::is_braceless(&key)
            && kind == Some(Kind::Hash);
        let counter = match patch.as_count() {
            Some((name, _)) if shape.is_open && *name == shape.field => None,
            Some((Name::Text(field), by)) if is_plain => Some((&**field, by)),
            _ => None,
        };
        let mut known = Knowledge::default();
        if counter.is_none() && (patch.delete || patch.expiry != Expiry::Keep) {
            known.containers = shape.likely_containers();
        }
        Job {
            flush,
            place: Place::of_record(key, self.nodes.is_cluster),
            is_alone: false,
            shape,
            kind,
            counter,
            known,
            case: is_case(flush, has_holds).then(|| Inquiry::new(self, flush, now).into()),
            answer: Answer::default(),
            outcome: None,
        }
    }

    /// Leaves in `jobs` those that the call holds, in its order.
    fn call(
        &self,
        (slot, writer, _): CallId,
        jobs: &mut Vec<&mut Job<'_>>,
        now: Millis,
    ) -> redis::Cmd {
        let prefix = self.fence_prefix(slot);
        jobs.sort_by_key(|job| (job.counter.is_none(), job.flush.id().sequence));
        let (mut keys, mut args) = (Strings::new(), Strings::new());
        jobs.retain_mut(|job| {
            if job.counter.is_none()
                && let Err(why) = job.add_plan(&prefix, now, &mut keys, &mut args)
            {
                job.outcome = Some(Outcome::Rejected(why));
            }
            job.outcome.is_none()
        });
        let runs = counter_runs(jobs);
        let indexes = Vec::from_iter(
            runs.iter().flat_map(|run| *run).map(|job| [&job.place.base[..], b"~types"].concat()),
        );
        let mut declared = Vec::with_capacity(2 * indexes.len() + keys.len());
        let mut indexes = indexes.iter().map(Vec::as_slice);
        for run in &runs {
            declared.extend(run.iter().map(|job| &job.place.key[..]));
            declared.extend(indexes.by_ref().take(run.len()));
        }
        declared.extend(keys.iter().map(Vec::as_slice));
        let mut call = script::WRITE.call(&prefix, &[writer], declared.into_iter());
        call.arg(runs.len());
        runs.iter().for_each(|run| add_counters(&mut call, run));
        args.iter().for_each(|arg| _ = call.arg(&arg[..]));
        call
    }

    async fn send(&self, node: u16, mut calls: Calls<'_, '_>) {
        let (node, now, mut pipeline) = (self.nodes.at(node), wall_clock(), redis::pipe());
        calls.iter_mut().for_each(|(&id, jobs)| _ = pipeline.add_command(self.call(id, jobs, now)));
        if self.replicas.is_some() {
            pipeline.add_command(Status::command());
        }
        let mut lane = Lane::Writes;
        if let Some(wait) = &self.wait {
            pipeline.add_command(wait.command());
            lane = Lane::Waits;
        }
        let mut replies = match self.nodes.send(&node, lane, &pipeline).await {
            Ok(replies) => replies,
            Err(failure) => {
                let is_unsent = matches!(failure, Failure::Unsent(_));
                let outcome = if is_unsent { Outcome::Unavailable } else { Outcome::InDoubt };
                let outcome = Some(outcome(node.explain(failure).to_string()));
                self.nodes.suspect_slots();
                return calls.into_values().flatten().for_each(|job| job.outcome = outcome.clone());
            }
        };
        let waited =
            self.wait.as_ref().map(|it| it.judge(&replies.pop().unwrap_or_default(), &node));
        if let Some(replicas) = &self.replicas {
            let keys = calls.values().flatten().map(|job| &job.place.key[..]);
            replicas.written(&node, &replies.pop().unwrap_or_default(), keys);
        }
        for (jobs, reply) in calls.values_mut().zip(replies) {
            self.settle(jobs, &reply, &node);
        }
        if let Some(Err(error)) = waited {
            // A master that has lost its replicas may have been replaced by one of them.
            self.nodes.suspect_slots();
            let outcomes = calls.into_values().flatten().filter_map(|job| job.outcome.as_mut());
            let stored = outcomes.filter(|outcome| outcome.is_stored());
            stored.for_each(|outcome| *outcome = Outcome::InDoubt(error.to_string()));
        }
    }

    /// Takes the reply to one call.
    fn settle(&self, jobs: &mut [&mut Job<'_>], reply: &Value, node: &Node) {
        match (reply, jobs) {
            (Value::ServerError(error), [job]) if error.code() == "NOPERM" => {
                // With all the rights that a user needs, the record's own would be cut off.
                let why = error.details().filter(|why| why.contains("key"));
                let why = why.map(|why| format!("Redis: NOPERM {why}"));
                job.outcome =
                    job.forbidden(&why.unwrap_or_else(|| node.refusal(error).to_string()));
            }
            (Value::ServerError(error), jobs) if error.code() == "NOPERM" => {
                jobs.iter_mut().for_each(|job| job.is_alone = true);
            }
            (Value::ServerError(error), jobs) => {
                let outcome = self.refusal(error, node);
                jobs.iter_mut().for_each(|job| job.outcome = outcome.clone());
            }
            (_, jobs) => {
                let mut remarks = reply::items(reply).iter().map(reply::items).peekable();
                for (number, job) in (1..).zip(jobs) {
                    let remark = remarks.next_if(|it| it.first() == Some(&Value::Int(number)));
                    job.outcome =
                        job.settle(remark.and_then(|it| it.get(1)).map_or(&[], reply::items));
                }
            }
        }
    }
}

/// The counters, which come first among the jobs, in runs of neighbours that share their field.
fn counter_runs<'a, 'b, 'c>(jobs: &'c [&'b mut Job<'a>]) -> Vec<&'c [&'b mut Job<'a>]> {
    let counters = &jobs[..jobs.partition_point(|job| job.counter.is_some())];
    let runs = counters.chunk_by(|a, b| {
        a.flush.id().sequence + 1 == b.flush.id().sequence
            && a.counter.zip(b.counter).is_some_and(|(a, b)| a.0 == b.0)
    });
    runs.flat_map(|run| run.chunks(CHUNK)).collect()
}

/// Each argument costs Redis an object, so a run names its field once, and its amounts go as one
/// MessagePack list.
fn add_counters(call: &mut redis::Cmd, run: &[&mut Job<'_>]) {
    let mut list = Vec::with_capacity(8 * run.len());
    add_head(ARRAY, run.len(), &mut list);
    let amounts = run.iter().filter_map(|job| job.counter).map(|(_, by)| Name::Int(by).to_text());
    amounts.for_each(|by| add_string(by.as_bytes(), &mut list));
    call.arg(run[0].flush.id().sequence).arg(run[0].counter.map(|it| it.0)).arg(&list[..]);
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
    /// Adds the keys and the arguments of a flush that is no plain counter.
    fn add_plan(
        &mut self,
        fence_prefix: &str,
        now: Millis,
        keys: &mut Strings,
        args: &mut Strings,
    ) -> Result<(), Rejection> {
        let (flush, (steps, touched)) = (self.flush, self.program(now)?);
        let answer = if flush.patch().asks() { self.answer.to_string() } else { String::new() };
        let releases = Vec::from_iter(flush.releases().iter().map(u64::to_string)).join(",");
        let cancelled = flush
            .cancels()
            .map(|id| (format!("{fence_prefix}{}", id.writer), id.sequence.to_string()));
        keys.extend(cancelled.iter().map(|(fence, _)| fence.clone().into()).chain(touched));
        let (fence, cancelled) = cancelled.unwrap_or_default();
        let (count, sequence) = ((5 + steps.len()).to_string(), flush.id().sequence.to_string());
        args.extend([count, sequence, answer, releases, fence, cancelled].map(Vec::from));
        args.extend(steps);
        Ok(())
    }

    /// Its steps, and the keys that they may touch.
    fn program(&mut self, now: Millis) -> Result<(Strings, Strings), Rejection> {
        let patch = self.flush.patch_for(self.known.is_gone, now);
        let (keys, args, answer) = match self.kind {
            _ if patch.is_empty() || patch.is_withdrawn() => return Ok(Default::default()),
            _ if let Some(case) = &self.case => {
                let (args, keys, answer) = case.program(now)?;
                (keys, args, answer)
            }
            None => {
                let (args, answer) = raw::program(patch, &self.place, &self.known)?;
                let keys = (!args.is_empty()).then(|| raw::keys(patch, &self.place, &self.known));
                (keys.unwrap_or_default(), args, answer)
            }
            Some(kind) => {
                let program =
                    Program::new(self.flush, (kind, self.shape), &self.place, &self.known, now)?;
                (program.keys(), program.args, program.answer)
            }
        };
        self.answer = answer;
        Ok((args, keys))
    }

    /// Redis may not say which key it forbids.
    fn forbidden(&mut self, why: &str) -> Option<Outcome> {
        if self.kind.is_none() && raw::reaches_siblings(self.flush.patch(), &self.known) {
            self.known.lacks_siblings = true;
            return None;
        }
        Some(Outcome::Unavailable(format!(
            "{why}; this record needs +@read +@write on {} and {}*, and on coalescer:fence:*",
            self.place.key.escape_ascii(),
            self.place.base.escape_ascii()
        )))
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
            (b"parties", remarks) => return self.case.as_mut()?.learn(reply::items(remarks)),
            _ if self.known.learn(remark, self.shape) => {}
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
                    Some(("GONE", _)) => {
                        self.known.is_gone = true;
                        return None;
                    }
                    Some(("WRONGTYPE", why)) if let Some(kind) = self.plain_kind(why) => {
                        (self.kind, self.known) = (Some(kind), Knowledge::default());
                        return None;
                    }
                    Some(("WRONGTYPE", why)) => Outcome::Rejected(Rejection::new(why)),
                    // An ACL is the only known cause.
                    _ => return self.forbidden(&format!("Redis: {error}")),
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
                let patch = self.flush.patch();
                if let Some(Value::Int(deadline)) = remark.get(2) {
                    self.flush.report_deadline(Some(*deadline));
                } else if self.counter.is_none() && !patch.is_empty() && !patch.asks() {
                    self.flush
                        .report_no_deadline(self.flush.patch_for(self.known.is_gone, wall_clock()));
                }
                let answer = patch.asks().then(|| std::mem::take(&mut self.answer));
                return Some(answer.map_or(Outcome::Applied, Outcome::Answered));
            }
        }
        None
    }
}
