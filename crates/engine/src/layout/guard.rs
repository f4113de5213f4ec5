//! Makes a sink go by what lies in its store: the spelling of keys, and the layouts of tables.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use coalescer_model::{
    BATCH_TABLE, Error, Flush, Outcome, Patch, RecordId, Rejection, Result,
    sink::{Finding, Sink, Snapshot, async_trait, failed},
};
use coalescer_support::notes;
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep_until, timeout},
};

use super::{
    noted::{Entries, LEASE, Noted, index_id},
    spelling::{Spellings, has_number},
    survey::Surveyor,
};

/// How long the notes are waited for by a start, and by a record that lies on another node.
const PATIENCE: Duration = Duration::from_millis(500);
/// How long such records then go by the last reading.
const PAUSE: Duration = Duration::from_secs(5);

struct Guarded {
    sink: Arc<dyn Sink>,
    holds_documents: bool,
    surveyor: Surveyor,
    noted: Noted,
    own_noted_at: OnceCell<Instant>,
    /// When the notes' node last failed a record of another node.
    failed_at: Mutex<Option<Instant>>,
}

pub fn wrap(sink: Arc<dyn Sink>, own: Entries) -> Arc<dyn Sink> {
    if own.is_empty() && sink.inventory().is_none() {
        return sink;
    }
    Arc::new(Guarded {
        holds_documents: sink.inventory().is_some_and(|store| store.holds_documents()),
        sink,
        surveyor: Surveyor::default(),
        noted: Noted::new(own),
        own_noted_at: OnceCell::new(),
        failed_at: Mutex::default(),
    })
}

impl Guarded {
    fn may_have_layout(&self, table: &str) -> bool {
        table != notes::TABLE
            && table != BATCH_TABLE
            && self.sink.inventory().is_some_and(|it| it.may_have_layout(table))
    }

    #[inline]
    fn has_spellings(&self, record: &RecordId) -> bool {
        self.holds_documents && has_number(&record.key) && self.may_have_layout(&record.table)
    }

    async fn note_own(&self) -> Result<Instant> {
        let note = async || self.noted.note_own(&*self.sink).await.map(|()| Instant::now());
        self.own_noted_at.get_or_try_init(note).await.copied()
    }

    async fn read_notes(&self) -> Result<()> {
        let survey = self.surveyor.finished(&self.sink).await?;
        if survey.is_blind {
            return Ok(());
        }
        self.noted.refresh(&*self.sink, &survey.layouts).await.map_err(Error::unavailable)
    }

    /// Makes sure that the record's layout is known. A node that is down must stop no other's
    /// records, so those go by the last reading.
    async fn learn_layout(&self, record: &RecordId) -> Result<()> {
        let now = Instant::now();
        if self.noted.is_fresh(now) {
            return Ok(());
        } else if self.sink.node(record) == self.sink.node(&index_id()) {
            return Box::pin(self.read_notes()).await;
        }
        let is_due = self.failed_at.lock().is_none_or(|failed_at| failed_at + PAUSE < now);
        if is_due && timeout(PATIENCE, Box::pin(self.read_notes())).await != Ok(Ok(())) {
            *self.failed_at.lock() = Some(Instant::now());
        }
        Ok(())
    }

    /// The record under the key that it has in the store, where that is another.
    async fn place(&self, record: &RecordId) -> Result<Option<RecordId>> {
        if !self.has_spellings(record) {
            return Ok(None);
        }
        Ok(self.surveyor.finished(&self.sink).await?.spellings.stored(record))
    }

    async fn prepare_read(&self, record: &RecordId) -> Result<Option<RecordId>> {
        if self.noted.has_own(&record.table) {
            self.note_own().await?;
        }
        if self.may_have_layout(&record.table) {
            self.learn_layout(record).await?;
            self.noted.check_read(record)?;
        }
        self.place(record).await
    }

    /// The flushes that cannot go as they are, by their places: each with its answer, or under
    /// the key that it has in the store.
    async fn prepare_write(
        &self,
        flushes: &[Flush],
    ) -> Result<Vec<(usize, Result<Flush, Outcome>)>> {
        if flushes.iter().any(|flush| self.noted.has_own(&flush.record().table)) {
            let known_to_all = self.note_own().await? + LEASE;
            if Instant::now() < known_to_all {
                sleep_until(known_to_all).await;
            }
        }
        // No layout changes what an increment does.
        let may_matter = |it: &&Flush| {
            it.patch().as_count().is_none() && self.may_have_layout(&it.record().table)
        };
        if let Some(flush) = flushes.iter().find(may_matter) {
            self.learn_layout(flush.record()).await?;
        }
        let mut changed = Vec::new();
        for (place, flush) in flushes.iter().enumerate() {
            if flush.record().is_batch() {
                changed.extend(self.prepare_batches(flush).await?.map(|plan| (place, plan)));
            } else if let Err(why) = self.noted.check_flush(flush.record(), flush.patch()) {
                changed.push((place, Err(Outcome::Rejected(why))));
            } else if self.has_spellings(flush.record())
                && let Some(record) = self.place(flush.record()).await?
            {
                changed.push((place, Ok(flush.with(record, flush.patch().clone()))));
            }
        }
        Ok(changed)
    }

    /// Likewise, for the members of a flush's atomic batches.
    async fn prepare_batches(&self, flush: &Flush) -> Result<Option<Result<Flush, Outcome>>> {
        let mut has_moved = false;
        for member in flush.patch().members().filter(|it| self.may_have_layout(&it.record.table)) {
            self.learn_layout(&member.record).await?;
            if let Err(why) = self.noted.check_flush(&member.record, &member.question.change) {
                return Ok(Some(Err(Outcome::Rejected(why))));
            }
            has_moved |= self.place(&member.record).await?.is_some();
        }
        Ok(has_moved.then(|| {
            let mut patch = flush.patch().clone();
            for mut question in patch.take_questions() {
                for member in &mut question.members {
                    member.record = self.as_stored(&member.record).unwrap_or(member.record.clone());
                }
                patch.push_question(question);
            }
            Ok(flush.with(flush.record().clone(), patch))
        }))
    }

    async fn write_changed(
        &self,
        flushes: &[Flush],
        changed: Vec<(usize, Result<Flush, Outcome>)>,
    ) -> Vec<Outcome> {
        let mut waiting = BTreeMap::from_iter(flushes.iter().cloned().enumerate());
        let mut outcomes = BTreeMap::new();
        for (place, plan) in changed {
            match plan {
                Ok(moved) => drop(waiting.insert(place, moved)),
                Err(outcome) => outcomes.extend(waiting.remove(&place).map(|_| (place, outcome))),
            }
        }
        // An earlier release's journal can hold flushes for two spellings of one record. They go
        // in turn.
        while !waiting.is_empty() {
            let mut records = HashSet::new();
            let firsts = waiting.extract_if(.., |_, flush| records.insert(flush.record().clone()));
            let (places, sent): (Vec<_>, Vec<_>) = firsts.unzip();
            outcomes.extend(places.iter().copied().zip(self.sink.write(&sent).await));
            for (place, sent) in places.into_iter().zip(sent) {
                flushes[place].report_as(&sent);
            }
        }
        outcomes.into_values().collect()
    }
}

#[async_trait]
impl Sink for Guarded {
    fn name(&self) -> String {
        self.sink.name()
    }

    fn inner(&self) -> Option<&dyn Sink> {
        Some(&*self.sink)
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        match self.prepare_write(flushes).await {
            Ok(changed) if changed.is_empty() => self.sink.write(flushes).await,
            Ok(changed) => self.write_changed(flushes, changed).await,
            Err(error) => failed(&error, flushes),
        }
    }

    async fn read(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let stored = self.prepare_read(record).await?;
        self.sink.read(stored.as_ref().unwrap_or(record), writers).await
    }

    async fn read_any(&self, record: &RecordId, writers: &[u64]) -> Result<Snapshot> {
        let stored = self.prepare_read(record).await?;
        self.sink.read_any(stored.as_ref().unwrap_or(record), writers).await
    }

    async fn check(&self) -> Result<()> {
        self.sink.check().await?;
        self.note_own().await?;
        // So that updates are refused before they are accepted. A login that is meant for mapped
        // tables alone may fail at this, and needs none of it.
        if self.sink.inventory().is_some() {
            let _ = timeout(2 * PATIENCE, self.read_notes()).await;
        }
        Ok(())
    }

    async fn inspect(&self) -> Vec<Finding> {
        [self.sink.inspect().await, self.noted.inspect(&*self.sink).await].concat()
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        self.noted.check_patch(record, patch)?;
        self.sink.prepare(record, patch)
    }

    async fn relearn(&self, table: &str) -> bool {
        // The split that an update was refused for may be gone.
        let has_read = self.noted.lacks(table) && self.read_notes().await.is_ok();
        self.sink.relearn(table).await || has_read
    }

    fn respell(&self, record: &RecordId, patch: &mut Patch) -> Option<RecordId> {
        match self.surveyor.get() {
            _ if !self.has_spellings(record) => self.sink.respell(record, patch),
            Some(survey) => survey.spellings.merged(record),
            None => Spellings::default().merged(record),
        }
    }

    fn as_stored(&self, record: &RecordId) -> Option<RecordId> {
        let spellings = &self.surveyor.get().filter(|_| self.has_spellings(record))?.spellings;
        spellings.stored(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::noted::Entry;
    use coalescer_model::{Config, sink::Severity};
    use coalescer_sql::sqlite::SqliteSink;

    #[test]
    async fn an_inspection_reports_another_split_and_notes_none() {
        let directory = tempfile::tempdir().unwrap();
        let store = SqliteSink::new(directory.path().join("store.db"), &Config::default());
        let store: Arc<dyn Sink> = Arc::new(store.unwrap());
        store.check().await.unwrap();
        let guarded =
            |n| wrap(store.clone(), [(Entry("posts".into(), Some("fans".into())), n)].into());
        let verdict = async |n| guarded(n).inspect().await.pop().unwrap();
        assert_eq!(verdict(8).await.severity, Severity::Fine);
        guarded(4).check().await.unwrap();
        assert_eq!(verdict(4).await.severity, Severity::Fine);
        let Finding { severity, subject, message, .. } = verdict(8).await;
        assert_eq!((severity, &*subject), (Severity::Failure, "tables.posts"));
        assert!(message.contains("in 4 records, not 8"), "{message}");
    }
}
