//! Every check of an update that needs neither the lock nor what is pending.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use coalescer_core::Submission;
use coalescer_model::{
    Config, Error, Millis, Patch, RecordId, Rejection, Result, Text, Update, config::Answers,
    sink::Sink,
};
use coalescer_support::in_task;
use tokio::{runtime::Handle, time::timeout};

use super::{Feed, routing::Routing};
use crate::{hotkeys::Sampler, layout::Layouts, periods::Periods};

/// How long an update waits for a store to say whether its schema has changed.
const RELEARN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Intake {
    pub sink: Arc<dyn Sink>,
    pub layouts: Layouts,
    pub(crate) periods: Arc<Periods>,
    /// The tables whose records a flush spreads over chunks or copies.
    pub(super) spread: HashSet<String>,
    is_strict: bool,
    /// Those of the configuration, each with who answers for it.
    tables: HashMap<String, Answers, foldhash::fast::RandomState>,
    answers: Answers,
    pub routing: Option<Routing>,
    /// The host's, since a caller's may stand idle. The simulation has none.
    runtime: Option<Handle>,
}

/// Updates whose checks have to wait, as from the first that the sink refused on. So many at the
/// front have had their other checks.
pub struct Unsure(Vec<Result<Update>>, usize);

impl Unsure {
    pub(super) fn is_unchecked(&self) -> bool {
        self.1 == 0
    }

    pub(super) fn unchecked(updates: impl Iterator<Item = Result<Update>>) -> Self {
        Self(updates.collect(), 0)
    }

    /// The table of the update that was refused.
    pub fn table(&self) -> Option<Text> {
        Some(self.0.first()?.as_ref().ok()?.record.table.clone())
    }
}

impl Intake {
    /// In front of a sink that knows nothing of layouts yet.
    pub(crate) fn open(config: &Config, sink: Arc<dyn Sink>) -> Result<Self> {
        let layouts = Layouts::new(config)?;
        Self::new(config, layouts.guard(sink), layouts)
    }

    pub(super) fn for_shard(&self, routing: Option<Routing>) -> Self {
        Self { routing, ..self.clone() }
    }

    pub fn new(config: &Config, sink: Arc<dyn Sink>, layouts: Layouts) -> Result<Self> {
        let periods = Arc::new(Periods::new(config)?);
        let spread =
            config.tables.iter().filter(|(_, it)| it.chunk_above.is_some() || it.copies.is_some());
        let spread = spread.map(|(name, _)| name.clone()).collect();
        let is_strict = config.is_strict();
        let (answers, routing) = (config.answers, Routing::new(&config.service)?);
        let tables =
            config.tables.iter().map(|(name, it)| (name.clone(), it.answers.unwrap_or(answers)));
        Ok(Self {
            sink,
            layouts,
            periods,
            spread,
            is_strict,
            tables: tables.collect(),
            answers,
            routing,
            runtime: Handle::try_current().ok(),
        })
    }

    #[inline]
    pub fn check_owner(&self, record: &RecordId) -> Result<()> {
        self.routing.as_ref().map_or(Ok(()), |routing| routing.check(record))
    }

    /// Whether the update has a question that this instance is to answer.
    #[inline]
    fn asks_locally(&self, update: &Update) -> bool {
        update.patch.asks()
            && update.is_local.unwrap_or_else(|| self.has_local_answers(&update.record.table))
    }

    pub fn has_local_answers(&self, table: &str) -> bool {
        *self.tables.get(table).unwrap_or(&self.answers) == Answers::Local
    }

    /// Checks updates and adds them to the submission, up to the first that the sink refuses.
    #[inline]
    pub fn take(
        &self,
        mut updates: impl Feed,
        submission: &mut Submission,
        sampler: &mut Sampler,
        now: impl Fn() -> Millis,
    ) -> Option<Unsure> {
        loop {
            // An update is large, so it stays where it is unless it becomes an item.
            let mut next = None;
            updates.next_into(&mut next);
            let update = match next.as_mut()? {
                Ok(update) => update,
                Err(error) => {
                    submission.refuse(error.clone());
                    continue;
                }
            };
            if let Err(error) = self.check(update, &now) {
                submission.refuse(error);
            } else if self.prepare(update).is_err() {
                return Some(Unsure(next.into_iter().chain(updates.rest()).collect(), 1));
            } else if self.add(update, || updates.skip_repeat(), submission, sampler) {
                // A blank owns nothing, and its destructor takes long to find that out.
                std::mem::forget(next);
            }
        }
    }

    /// Goes on with the rest. If it `may_ask`, the sink learns anew once for each table that it
    /// refuses an update of.
    pub async fn take_rest(
        &self,
        rest: Unsure,
        may_ask: bool,
        submission: &mut Submission,
        sampler: &mut Sampler,
        now: impl Fn() -> Millis,
    ) {
        let mut asked = HashSet::new();
        // An update that is to be resent holds back its record's later ones, which keeps their order.
        let mut held = HashMap::<RecordId, Error>::new();
        for (place, update) in rest.0.into_iter().enumerate() {
            let checked = update.and_then(|mut it| {
                if place < rest.1 { Ok(it) } else { self.check(&mut it, &now).map(|()| it) }
            });
            let mut update = match checked {
                Ok(update) => update,
                Err(error) => {
                    submission.refuse(error);
                    continue;
                }
            };
            let mut prepared = self.prepare(&mut update);
            let table = &update.record.table;
            if prepared.is_err()
                && may_ask
                && asked.insert(table.clone())
                && self.relearn(table).await
            {
                prepared = self.prepare(&mut update);
            }
            match (prepared.map_err(Error::from), held.get(&update.record)) {
                (Ok(()), None) => _ = self.add(&mut update, || false, submission, sampler),
                (Ok(()), Some(error)) => submission.refuse(error.clone()),
                (Err(error), _) => {
                    if error.retry_after().is_some() {
                        held.insert(update.record, error.clone());
                    }
                    submission.refuse(error);
                }
            }
        }
    }

    pub async fn relearn(&self, table: &str) -> bool {
        let Some(runtime) = &self.runtime else { return false };
        let (sink, table) = (self.sink.clone(), Text::from(table));
        let learn = async move { Ok(timeout(RELEARN_TIMEOUT, sink.relearn(&table)).await) };
        in_task(runtime, learn).await == Ok(Ok(true))
    }

    #[inline]
    fn check(&self, update: &mut Update, now: impl Fn() -> Millis) -> Result<()> {
        self.check_anywhere(update, now)?;
        self.check_owner(&update.record)
    }

    /// The checks that hold whichever instance has the record.
    #[inline]
    pub(super) fn check_anywhere(
        &self,
        update: &mut Update,
        now: impl Fn() -> Millis,
    ) -> Result<()> {
        update.validate()?;
        update.check_size()?;
        self.check_table(&update.record.table)?;
        // Before the store's spelling, which may change between an update and its resend.
        if update.id.is_some() {
            update.take_fingerprint();
        }
        update.add_shows()?;
        self.lay_out(update)?;
        if update.parts.is_some()
            && update.patch.questions().iter().any(|question| !question.limits.is_empty())
            && !self.asks_locally(update)
        {
            return Err(Error::invalid(
                "limit: this update reaches the records of a split field too, and the store judges \
                 each record apart; set answers = \"local\" on the table",
            ));
        }
        self.periods.stamp(&update.record.table, &mut update.patch, &now)?;
        // The sink sees the expiry as it is about now. Acceptance fixes it anew.
        self.resolve(update, now);
        Ok(())
    }

    #[inline]
    fn lay_out(&self, update: &mut Update) -> Result<()> {
        self.layouts.lay_out(update, &*self.sink)?;
        match update.hold_step() {
            Some(_) if self.sink.holds().is_none() => {
                Err(Error::invalid("this sink keeps no holds; the built-in stores do"))
            }
            Some(_) if update.parts.is_some() => {
                Err(Error::invalid("a hold or a settle cannot reach the records of a split field"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn resolve(&self, update: &mut Update, now: impl Fn() -> Millis) {
        if update.patch.as_count().is_none() {
            update.patch.has_defaults = self.sink.has_defaults(&update.record.table);
        }
        if update.lifetime.is_some() || update.patch.delete {
            update.resolve(now());
        }
    }

    /// A row of the outbox belongs to no instance, and has no caller.
    pub(super) fn check_for_outbox(
        &self,
        mut update: Update,
        time: Millis,
    ) -> Result<(RecordId, Patch)> {
        update.check_size()?;
        self.check_table(&update.record.table)?;
        if update.patch.questions().iter().any(|it| !it.limits.is_empty()) || update.is_returning {
            return Err(Error::invalid(
                "a limit, a take or returning has nobody to answer in the outbox",
            ));
        }
        if update.id.is_some() {
            return Err(Error::invalid(
                "id: each row of the outbox takes effect once, and none is compared with another",
            ));
        }
        self.lay_out(&mut update)?;
        if update.parts.is_some() {
            return Err(Error::invalid("the outbox cannot reach the records of a split field"));
        }
        self.periods.stamp_at(&update.record.table, &mut update.patch, time)?;
        self.resolve(&mut update, || time);
        Ok((update.record, update.patch))
    }

    #[inline]
    pub(super) fn check_table(&self, table: &Text) -> Result<()> {
        if &**table == coalescer_model::BATCH_TABLE {
            return Err(Error::invalid("table: this name is reserved"));
        } else if self.is_strict && !self.tables.contains_key(&**table) {
            return Err(Error::invalid(format_args!(
                "table: {table:?} has no [tables.NAME] in the configuration, and strict_tables is on"
            )));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn prepare(&self, update: &mut Update) -> Result<(), Rejection> {
        for part in update.parts.iter_mut().flat_map(|parts| parts.iter_mut()) {
            self.sink.prepare(&mut part.record, &mut part.patch)?;
        }
        self.sink.prepare(&mut update.record, &mut update.patch)
    }

    /// Adds it, and once more for as long as it folds and `is_repeated`. Says whether a blank is left.
    #[inline]
    fn add(
        &self,
        update: &mut Update,
        mut is_repeated: impl FnMut() -> bool,
        submission: &mut Submission,
        sampler: &mut Sampler,
    ) -> bool {
        let respelled = self.sink.respell(&update.record, &mut update.patch);
        let alias = respelled.map(|record| std::mem::replace(&mut update.record, record));
        // Two instances must not each hold a copy of one row, under two spellings of its key.
        if alias.is_some()
            && self.has_local_answers(&update.record.table)
            && let Err(error) = self.check_owner(&update.record)
        {
            let key = update.record.key.masked();
            submission
                .refuse(error.context(format_args!("spell the key as the store does, {key}")));
            return false;
        }
        let asks_locally = self.asks_locally(update);
        sampler.see(submission.results.len(), update);
        let is_taken = submission.push(update, alias.as_ref(), asks_locally);
        while !is_taken && submission.fold_again(&mut is_repeated) {
            sampler.see(submission.results.len() - 1, update);
        }
        is_taken
    }

    /// Gives a record and its patch the store's spelling.
    pub fn spell(&self, record: &mut RecordId, patch: &mut Patch) -> Result<()> {
        self.sink.prepare(record, patch)?;
        if let Some(respelled) = self.sink.respell(record, patch) {
            *record = respelled;
        }
        Ok(())
    }
}
