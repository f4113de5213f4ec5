//! What an earlier release has left in the store without a note: how its keys are spelled, and
//! which tables have a layout.
//!
//! A small store is listed at each start. What was found in a large one is noted, and so are
//! spellings, on which all instances must agree for good.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use coalescer_model::{Error, Key, RecordId, Result, Value, sink::Sink};
use coalescer_support::notes;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::AbortHandle;

use super::{
    noted::Entry,
    spelling::{Spellings, Tally},
};

const NOTE: &str = "survey";
/// Its name holds the version of the format.
const FIELD: &str = "v1";
/// So many keys are listed in about a tenth of a second.
const SMALL: u64 = 100_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    pub spellings: Spellings,
    pub layouts: BTreeSet<Entry>,
    /// The login may not read notes.
    #[serde(skip)]
    pub is_blind: bool,
}

impl Survey {
    fn parse(noted: &Value) -> Result<Self> {
        let Value::Text(json) = noted else { return Err(Self::damaged()) };
        serde_json::from_str(json).map_err(|_| Self::damaged())
    }

    fn damaged() -> Error {
        Error::unavailable(format_args!("the record {NOTE} of {} is damaged", notes::TABLE))
    }

    async fn take(sink: &dyn Sink) -> Result<Self> {
        let Some(store) = sink.inventory() else { return Ok(Self::default()) };
        if !store.may_read_notes().await? {
            return Ok(Self { is_blind: true, ..Self::default() });
        }
        if store.holds_documents()
            && let Some(noted) = notes::read(sink, NOTE).await?.get(FIELD)
        {
            return Self::parse(noted);
        }
        let (mut tally, mut layouts, mut count) = (Tally::default(), BTreeSet::new(), 0);
        let mut visit = |record: RecordId| {
            count += 1;
            match &record.key {
                _ if &*record.table != notes::TABLE => tally.count(&record),
                Key::Composite(parts) => layouts.extend(Entry::of(parts)),
                _ => {}
            }
        };
        store.list(&mut visit).await?;
        let found =
            Self { spellings: tally.into_spellings(store).await?, layouts, is_blind: false };
        if !store.holds_documents() || found.spellings.are_plain() && count <= SMALL {
            return Ok(found);
        }
        let json = serde_json::to_string(&found).map_err(Error::unavailable)?;
        match notes::set_if_absent(sink, NOTE, FIELD, json).await {
            Ok(noted) => Self::parse(&noted),
            // New keys take the usual spelling, so the next start comes to the same result.
            Err(error) => {
                tracing::warn!("the store's keys will be listed again at the next start: {error}");
                Ok(found)
            }
        }
    }

    fn tell_of_twins(&self) {
        let mut twins = self.spellings.twins();
        if let Some((table, _)) = twins.next() {
            tracing::warn!(
                ?table,
                keys = 1 + twins.count(),
                "some keys are stored both as an integer and as text, and stay two records; \
                 docs/stores.md shows how to join them"
            );
        }
    }
}

type Attempt = Shared<BoxFuture<'static, Result<()>>>;

/// Takes the survey on first use, in a task of its own: it can outlast any one call to the store.
#[derive(Default)]
pub struct Surveyor {
    survey: Arc<OnceLock<Survey>>,
    attempt: Mutex<Option<(Attempt, AbortHandle)>>,
}

impl Surveyor {
    #[inline]
    pub fn get(&self) -> Option<&Survey> {
        self.survey.get()
    }

    pub async fn finished(&self, sink: &Arc<dyn Sink>) -> Result<&Survey> {
        loop {
            match self.get() {
                Some(survey) => return Ok(survey),
                None => self.attempt(sink).await.map_err(Error::unavailable)?,
            }
        }
    }

    fn attempt(&self, sink: &Arc<dyn Sink>) -> Attempt {
        let mut last = self.attempt.lock();
        if let Some((attempt, _)) = last.as_ref().filter(|(_, task)| !task.is_finished()) {
            return attempt.clone();
        }
        let (sink, survey) = (sink.clone(), self.survey.clone());
        let task = tokio::spawn(async move {
            if survey.get().is_none() {
                let found = Survey::take(&*sink).await?;
                survey.get_or_init(|| found).tell_of_twins();
            }
            Ok(())
        });
        let abort = task.abort_handle();
        let attempt = task.map(|ended| ended.map_err(Error::unavailable)?).boxed().shared();
        last.insert((attempt, abort)).0.clone()
    }
}

impl Drop for Surveyor {
    fn drop(&mut self) {
        self.attempt.get_mut().iter().for_each(|(_, task)| task.abort());
    }
}
