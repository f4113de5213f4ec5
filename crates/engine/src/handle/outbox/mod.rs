//! Drains the table in which applications leave updates. For these the table is the journal, and
//! deleting a row with its update is the fence. So two drainers only waste each other's work, and
//! the lease is there to spare them that.

mod cursor;
mod drain;
mod letters;
mod recount;
mod watch;

use std::{sync::Arc, time::Duration};

use coalescer_core::Pauses;
use coalescer_model::{Config, Error, Result, sink::outbox};
use coalescer_support::in_task;
use tokio::{task::JoinSet, time::sleep};

use self::drain::Drainer;
pub use self::{
    letters::FIRST_OUTBOX_LETTER,
    recount::{Difference, Recounted},
};
use super::{
    intake::Intake,
    request::{Request, Response},
};
use crate::runtime::Host;

#[derive(Clone)]
pub struct Outbox {
    host: Arc<Host>,
    intake: Arc<Intake>,
}

fn store(intake: &Intake) -> Result<Box<dyn outbox::Outbox + '_>> {
    let needs = "outbox and counters need SQLite, PostgreSQL, MySQL or MariaDB as the sink";
    intake.sink.outbox().ok_or_else(|| Error::config(needs))
}

impl Outbox {
    /// `None` unless the settings ask for one. It goes by those of this moment.
    pub fn new(host: &Arc<Host>) -> Option<Self> {
        host.config.has_outbox().then(|| Self { host: host.clone(), intake: host.intake().clone() })
    }

    /// Refuses settings that ask for one where the store has none.
    pub(crate) fn check(config: &Config, intake: &Intake) -> Result<()> {
        if config.has_outbox() { store(intake).map(drop) } else { Ok(()) }
    }

    pub fn store(&self) -> Result<Box<dyn outbox::Outbox + '_>> {
        store(&self.intake)
    }

    /// Whenever the settings ask for one, it drains or stands by, until the set is dropped.
    pub fn start(host: &Arc<Host>) -> JoinSet<()> {
        let (mut tasks, host) = (JoinSet::new(), host.clone());
        if host.config.is_brief {
            return tasks;
        }
        tasks.spawn(async move {
            // It keeps its lease through a reload.
            let (own, mut reloads) = (fastrand::i64(1..), host.reloaded.subscribe());
            loop {
                let run = async {
                    let this = Self::new(&host);
                    match this.as_ref().and_then(|it| Some((it, it.store().ok()?))) {
                        Some((this, store)) => watch::run(&host, &this.intake, &*store, own).await,
                        None => watch::clear(&host),
                    }
                    std::future::pending().await
                };
                tokio::select! { () = run => {}, _ = reloads.changed() => {} }
            }
        });
        tasks
    }

    /// Ends when each row that was committed before is applied, or a dead letter.
    pub async fn flush(&self) -> Result<()> {
        let (host, store) = (&self.host, self.store()?);
        let (mut drainer, mut last) = (Drainer::new(host, &self.intake, &*store), None);
        loop {
            // An outage is waited out, and the diagnosis tells of it.
            if let Ok(survey) = host.in_time(store.survey()).await {
                watch::note(host, &survey);
                if survey.rows == 0 || survey.first > *last.get_or_insert(survey.last) {
                    return Ok(());
                }
                if !drainer.cursor.expects(survey.first) {
                    drainer.cursor = Default::default();
                }
            }
            let is_past =
                |it: &Drainer<'_>| it.seen.as_slice().first().is_some_and(|it| Some(it.0) > last);
            while drainer.turn(async { Ok(true) }).await == Ok(Some(true)) && !is_past(&drainer) {}
            let (pauses, held) = (host.pauses(), &drainer.cursor.held);
            if let Some((table, _)) = held.keys().next()
                && held.keys().all(|(table, _)| pauses.hold(Some(table)))
            {
                return Err(Pauses::obstacle(Some(table)));
            }
            sleep(Duration::from_millis(if drainer.cursor.held.is_empty() { 5 } else { 100 }))
                .await;
        }
    }

    /// Adds the outbox's part to what `journal` answers.
    pub async fn respond<F: Future<Output = Result<Response>>>(
        &self,
        request: Request,
        journal: impl FnOnce(Request) -> F,
    ) -> Result<Response> {
        let take = |ids: &mut Vec<u64>| {
            Vec::from_iter(ids.extract_if(.., |id| *id >= FIRST_OUTBOX_LETTER))
        };
        let (mut request, this, runtime) = (request, self.clone(), &self.host.runtime);
        let own = match &mut request {
            Request::Flush => {
                journal(request).await?;
                return in_task(runtime, async move { this.flush().await }).await.map(Into::into);
            }
            &mut Request::Letters { after, limit } => {
                let mut letters = Vec::try_from(journal(request).await?)?;
                if letters.is_empty() {
                    let read = async move { this.letters(after, limit).await };
                    letters = in_task(runtime, read).await?;
                }
                return Ok(letters.into());
            }
            Request::RetryLetters(ids) => in_task(runtime, this.resend(take(ids), None)).await,
            Request::MendLetters(ids, mend) => {
                in_task(runtime, this.resend(take(ids), Some(mend.clone()))).await
            }
            Request::DropLetters(ids) => in_task(runtime, this.drop_letters(take(ids))).await,
            _ => Ok(()),
        };
        journal(request).await.and_then(|response| own.map(|()| response))
    }
}
