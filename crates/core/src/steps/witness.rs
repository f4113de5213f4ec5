//! Checks servers against what they must hold, and keeps the books of a loss.

use coalescer_model::{Fence, Flush, Rejection, Result, sink::Server};

use super::letter::Lettering;
use crate::{
    budgets::Budgets,
    facts::Setback,
    fences::{Expectations, Fences, Flushes, Loss, Purpose, add},
    history::{Kept, Remedy, Trace},
    journal::{Entry, Offset},
    letters::Letters,
    settings::Settings,
    staging::Staging,
    stats::Stats,
    time::{Micros, Now},
};

pub struct Witnessing<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) history: &'a Kept,
    pub(crate) fences: &'a mut Fences,
    pub(crate) letters: &'a mut Letters,
    pub(crate) budgets: &'a mut Budgets,
    pub(crate) staging: &'a mut Staging,
    pub(crate) totals: &'a mut Stats,
}

impl Witnessing<'_> {
    /// What a call saw of the store holds only while this stays the same.
    pub fn generation(&self) -> u64 {
        self.fences.generation
    }

    pub fn wants_look(&self) -> bool {
        self.fences.wants_look()
    }

    pub fn looked(&mut self) {
        self.fences.looked();
    }

    pub fn obstacle(&self, server: u64, purpose: Purpose) -> Result<()> {
        self.fences.obstacle(server, purpose)
    }

    /// Whether a new server gives no answers yet.
    pub fn awaits_others(&self) -> bool {
        !self.fences.unsettled.is_empty()
    }

    /// No instance has been seen to repair since this time, which is long enough for all to begin.
    pub fn others_are_done(&mut self, quiet_since: Micros) {
        self.fences.unsettled.retain(|_, first_seen| *first_seen > quiet_since);
    }

    /// What the server has to show before it is used, unless it is trusted.
    pub fn expectations(
        &mut self,
        server: (Server, &dyn Fn(u16) -> bool),
        purpose: Purpose,
        now: Now,
    ) -> Result<Option<Expectations>> {
        self.fences.expectations(server, purpose, now)
    }

    /// After an error, the server is not to be used.
    pub fn compare(&mut self, expected: Expectations, fence: &Fence, now: Now) -> Result<()> {
        let server = expected.server.id;
        if self.fences.compare(expected, fence, now)? {
            self.staging.tail.push(now.wall, &Entry::Vetted(server));
        }
        Ok(())
    }

    /// The loss that is to be dealt with now, and where the history's spans begin.
    pub fn loss(&self) -> Option<(Loss, Vec<Offset>)> {
        Some((self.fences.losses.front()?.clone(), self.history.starts()))
    }

    pub fn begin(&mut self, trace: &Trace, now: Now) {
        let last = self.fences.setback.take().filter(|it| it.is_recent(now.steady));
        let mut setback = last.unwrap_or_default();
        (setback.at, setback.is_over) = (now.steady, false);
        setback.note_span(trace.span);
        match trace.remedy() {
            Remedy::Repeat => {}
            Remedy::Letters(why) => setback.doubt = Some(why),
            Remedy::Nothing => setback.is_wiped = true,
        }
        self.fences.setback = Some(setback);
    }

    /// Counts lost flushes that are in the store again, and those that could only be skipped.
    pub fn repeated(&mut self, repeated: u64, gone: u64) {
        if let Some(setback) = &mut self.fences.setback {
            setback.repeated += repeated;
            setback.gone += gone;
        }
    }

    /// Makes dead letters of lost flushes. They leave room for those of rejections.
    pub fn give_up(&mut self, flushes: &[Flush], why: &str, now: Now) {
        let why = Rejection::new(format_args!(
            "the store has lost this, and it was not stored again: {why}; compare before a retry"
        ));
        let (mut ids, mut letters, mut gone) = (Flushes::new(), 0, 0);
        for flush in flushes {
            add(&mut ids, flush);
            let weight = self.letters.weight() + flush.patch().weight() as u64;
            if flush.patch().is_empty() {
                continue;
            } else if weight < self.settings.max_letters / 2 && !flush.record().is_raw() {
                self.lettering().make(flush.record(), flush.patch().clone(), &why, now);
                letters += 1;
            } else {
                gone += 1;
            }
        }
        self.forget(ids, now);
        self.fences.setback.iter_mut().for_each(|setback| setback.letters += letters);
        self.repeated(0, gone);
    }

    fn forget(&mut self, lost: Flushes, now: Now) {
        self.fences.forget(&lost);
        self.staging.tail.push(now.wall, &Entry::Unfenced(lost));
    }

    /// All of the loss but `done` is gone for good. The server's next check is then passed.
    pub fn end(&mut self, trace: &Trace, done: &Flushes, now: Now) {
        let mut left = trace.loss.flushes.clone();
        for (writer, lost) in &mut left {
            *lost = lost.without(done.get(writer).unwrap_or(&Default::default()));
        }
        if trace.remedy() != Remedy::Nothing {
            self.repeated(0, left.values().map(|lost| lost.count()).sum());
        }
        self.forget(left, now);
        // Should it lack any of them again, nothing is repeated a second time.
        if self.fences.note_whole(trace.loss.server, false) {
            self.staging.tail.push(now.wall, &Entry::Vetted(trace.loss.server.id));
        }
        let over = |it: &mut Setback| (it.at, it.is_over) = (now.steady, true);
        self.fences.setback.iter_mut().for_each(over);
        self.abandon();
    }

    /// Whatever the server still lacks is found anew when it is next seen.
    pub fn abandon(&mut self) {
        self.fences.losses.pop_front();
        self.fences.generation += 1;
    }

    #[inline]
    fn lettering(&mut self) -> Lettering<'_> {
        lend!(self => Lettering: ; mut letters, budgets, staging, totals)
    }
}
