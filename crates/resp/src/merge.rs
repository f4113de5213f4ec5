//! Merges the commands at the start of a pipeline.
//!
//! A key's commands are answered from its local copy if its table says so, or else by the store.
//! Those that neither can answer stay as they are, for whatever is behind the front end.

use std::collections::HashMap;

use coalescer_engine::{Receipt, Terms};
use coalescer_model::{ErrorKind, Millis, Patch, RecordId, Result, Update};
use coalescer_support::clock::wall_clock;

use crate::{
    client::Client,
    fold::Folding,
    front::Front,
    gate::Side,
    meters::Way,
    op::{self, Kind, Op},
    reply::Reply,
    request::Command,
    rows,
    step::Step,
    view::Layout,
};

/// Beyond its window, for a flush to reach the store before an expiry that it puts off.
const FLUSH_MARGIN: Millis = 1000;

/// One key's commands, each with its place among all.
struct Run<'a> {
    key: &'a [u8],
    record: RecordId,
    is_local: bool,
    ops: Vec<(usize, Op<'a>)>,
}

/// What the caller allows.
#[derive(Clone, Copy)]
pub struct Permit {
    pub transactions: bool,
    /// Fewer commands than this are not worth a wait for the store.
    pub least_to_ask: usize,
}

#[inline]
fn read(command: &Command, layout: Layout, now: Millis) -> Option<Op<'_>> {
    let op = op::read(command, now)?.ok()?;
    (layout == Layout::Raw || matches!(op, Op::Add(Kind::String | Kind::Hash, ..))).then_some(op)
}

/// An `EXPIRE` after a command that passes through is not worth a step of its own.
pub fn begins(step: &Step, layout: Layout) -> bool {
    let is_add = |command| matches!(read(command, layout, 0), Some(Op::Add(..)));
    let commands = step.commands();
    commands.iter().any(is_add) && commands.iter().all(|it| read(it, layout, 0).is_some())
}

/// The runs of the steps at the start, how many steps those are, and whether they are one
/// transaction over several keys.
fn gather<'a>(
    front: &Front,
    steps: &'a [Step],
    permit: Permit,
    now: Millis,
) -> (Vec<Run<'a>>, usize, bool) {
    let mut runs = Vec::<Run<'_>>::new();
    let mut places = HashMap::<_, _, foldhash::fast::RandomState>::default();
    let (mut ops, mut count) = (Vec::new(), 0);
    for (taken, step) in steps.iter().enumerate() {
        let commands = step.commands();
        let is_atomic = commands.windows(2).any(|pair| pair[0].word(1) != pair[1].word(1));
        let is_allowed = match step {
            Step::Ready(_) | Step::One(_) => true,
            Step::Exec(_) => {
                permit.transactions && !commands.is_empty() && (!is_atomic || count == 0)
            }
            Step::Write(_) => false,
        };
        let admitted = commands.iter().take_while(|it| front.admit(it.word(1)).is_ok());
        ops.extend(admitted.map_while(|it| Some((it.word(1), read(it, front.layout(), now)?))));
        if !is_allowed || ops.len() < commands.len() {
            return (runs, taken, false);
        }
        for (key, op) in ops.drain(..) {
            let place = match runs.last() {
                Some(last) if last.key == key => runs.len() - 1,
                last => {
                    places.extend(last.map(|last| (last.key, runs.len() - 1)));
                    places.get(key).copied().unwrap_or_else(|| {
                        let (record, is_local) = front.locate(key);
                        runs.push(Run { key, record, is_local, ops: Vec::new() });
                        runs.len() - 1
                    })
                }
            };
            runs[place].ops.push((count, op));
            count += 1;
        }
        if is_atomic {
            return (runs, taken + 1, true);
        }
    }
    (runs, steps.len(), false)
}

struct Merging<'a> {
    front: &'a Front,
    client: &'a mut Client,
    now: Millis,
    is_atomic: bool,
    /// One for each command.
    replies: Vec<Option<Reply>>,
}

/// Puts replies in place of the steps that it has merged, and gives how many steps it looked at.
pub async fn merge(
    front: &Front,
    client: &mut Client,
    steps: &mut [Step],
    permit: Permit,
) -> usize {
    let now = wall_clock();
    let (runs, taken, is_atomic) = gather(front, steps, permit, now);
    if runs.is_empty() || is_atomic && runs.iter().any(|run| !run.is_local) {
        return taken;
    }
    let count = runs.iter().map(|run| run.ops.len()).sum();
    let mut merging = Merging { front, client, now, is_atomic, replies: vec![None; count] };
    merging.run(runs, count >= permit.least_to_ask).await;
    let (mut replies, mut merged) = (merging.replies.into_iter(), 0);
    for step in &mut steps[..taken] {
        let count = step.commands().len();
        let reply = match step {
            Step::One(_) => replies.next().flatten(),
            Step::Exec(_) => {
                let all = Vec::from_iter(replies.by_ref().take(count).flatten());
                let error = all.iter().find(|reply| reply.is_error()).cloned();
                error.or((all.len() == count).then_some(Reply::Array(all)))
            }
            _ => None,
        };
        if let Some(reply) = reply {
            merged += if reply.is_error() { 0 } else { count };
            *step = Step::Ready(reply);
        }
    }
    front.meters.count(Way::Merged, merged);
    taken
}

impl Merging<'_> {
    async fn run(&mut self, runs: Vec<Run<'_>>, may_ask: bool) {
        let front = self.front;
        let Some(redis) = &front.redis else { return drop(self.offer(runs, Side::Local).await) };
        let keys = Vec::from_iter(runs.iter().map(|run| run.key));
        if let Err(error) = redis.settle_others(front, &keys).await {
            return self.replies.fill(Some(error.into()));
        }
        let (local, mut left): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.is_local);
        left.extend(self.offer(local, Side::Local).await);
        if may_ask && !self.is_atomic && !left.is_empty() {
            // Redis tells best what is wrong with it, and an update would wait in the journal.
            if let Some(coalescer) = front.backend.alone() {
                coalescer.retain_healthy(&mut left, |it| &it.record);
            }
            self.offer(left, Side::Ask).await;
        }
    }

    fn fold(&self, run: &Run<'_>, is_local: bool) -> Option<(Folding, Patch)> {
        let (layout, now, ops) = (self.front.layout(), self.now, run.ops.iter().map(|it| it.1));
        let soonest = if is_local { now + self.front.window + FLUSH_MARGIN } else { 0 };
        let folding = Folding { layout, is_decimal: layout == Layout::Raw, now, soonest };
        let patch = folding.patch(ops.clone())?;
        // A column of decimals takes no floats.
        if !folding.is_decimal && !self.front.is_storable(&run.record, &patch) {
            let folding = Folding { is_decimal: true, ..folding };
            return Some((folding, folding.patch(ops)?));
        }
        Some((folding, patch))
    }

    /// Gives the runs that the store may yet say yes to.
    async fn offer<'a>(&mut self, runs: Vec<Run<'a>>, side: Side) -> Vec<Run<'a>> {
        let (front, count) = (self.front, runs.len());
        let (mut offered, mut updates) = (Vec::new(), Vec::new());
        for run in runs {
            let is_local = run.is_local && side == Side::Local;
            let Some((folding, patch)) = self.fold(&run, is_local) else { continue };
            let is_local = Some(is_local);
            updates.push(Ok(Update { is_local, ..Update::of(run.record.clone(), patch) }));
            offered.push((run, folding));
        }
        if offered.is_empty() || self.is_atomic && offered.len() < count {
            return Vec::new();
        }
        let Some(results) = self.submit(&offered, updates, side).await else {
            return offered.into_iter().map(|(run, _)| run).collect();
        };
        let mut denied = Vec::new();
        for ((run, folding), result) in offered.into_iter().zip(results) {
            let (places, ops) = (run.ops.iter().map(|it| it.0), run.ops.iter().map(|it| it.1));
            match result {
                Ok(receipt) if receipt.granted() == Some(true) => {
                    let replies = places.zip(folding.replies(ops, &receipt));
                    replies.for_each(|(place, reply)| self.replies[place] = Some(reply));
                }
                Ok(receipt) if receipt.missing() => {
                    places.for_each(|place| self.replies[place] = Some(rows::keys::no_row().into()))
                }
                Ok(_) => denied.push(run),
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                Err(error) if error.kind() == ErrorKind::Unavailable && front.redis.is_some() => {}
                Err(error) => {
                    places.for_each(|place| self.replies[place] = Some(error.clone().into()))
                }
            }
        }
        denied
    }

    /// `None` if a command that passes through is in the way.
    async fn submit(
        &mut self,
        runs: &[(Run<'_>, Folding)],
        updates: Vec<Result<Update>>,
        side: Side,
    ) -> Option<Vec<Result<Receipt>>> {
        let front = self.front;
        let gated =
            runs.iter().map(|(run, _)| run).filter(|run| run.is_local || side == Side::Local);
        let keys = Vec::from_iter(gated.map(|run| run.key));
        if let Some(redis) = front.redis.as_ref().filter(|_| side == Side::Ask) {
            let barrier = redis.make_way_for_asks(front, &keys).await;
            return Some(match barrier {
                Ok(_barrier) => {
                    front.write(updates, Terms::default(), None, &mut self.client.sender).await
                }
                Err(error) => vec![Err(error); runs.len()],
            });
        }
        let hold = front.gate.enter(&keys, false, side).await?;
        let terms = Terms { is_atomic: self.is_atomic, ..Terms::default() };
        Some(front.write(updates, terms, Some(hold), &mut self.client.sender).await)
    }
}
