//! The outbox's dead letters, which lie in the store.

use coalescer_model::{
    DeadLetter, Error, RecordId, Result, UNREADABLE, Update,
    json::AsSent,
    sink::{
        document::plain_json,
        outbox::{Fate, LAST_ID, Letter, Outbox as Store},
    },
    timestamp,
};
use coalescer_support::clock::wall_clock;

use super::Outbox;
use crate::handle::mend::Mend;

/// Their ids count from here, past any of a journal's, and short of what JSON readers round.
pub const FIRST_OUTBOX_LETTER: u64 = 1_000_000_000_000_000;

fn shown(Letter { row, field, reason }: Letter) -> DeadLetter {
    let (body, time) = (row.body.unwrap_or_default(), timestamp(row.time));
    let read = |update: Update| Ok((update.record.clone(), update.into_patch(time)?));
    let unreadable =
        |_| read(Update::new(RecordId::new(UNREADABLE, "outbox")).set("event", &*body));
    let (record, patch) = Update::from_json(&body)
        .and_then(read)
        .or_else(unreadable)
        .unwrap_or_else(|_: Error| (RecordId::new(UNREADABLE, "outbox"), Default::default()));
    DeadLetter::new(FIRST_OUTBOX_LETTER + row.id, time, record, field, patch, reason)
}

impl Outbox {
    pub(super) async fn letters(&self, after: u64, limit: u32) -> Result<Vec<DeadLetter>> {
        let (store, after) =
            (self.store()?, after.saturating_sub(FIRST_OUTBOX_LETTER).min(LAST_ID));
        Ok(self
            .host
            .in_time(store.letters(after, limit as usize))
            .await?
            .into_iter()
            .map(shown)
            .collect())
    }

    async fn letter(&self, id: u64) -> Result<DeadLetter> {
        let letter = self.letters(id - 1, 1).await?.pop().filter(|it| it.id == id);
        letter.ok_or_else(|| Error::invalid(format_args!("there is no dead letter {id}")))
    }

    async fn end(&self, store: &dyn Store, id: u64, fate: Fate<'_>) -> Result<()> {
        self.host.in_time(store.end_letter(id - FIRST_OUTBOX_LETTER, fate)).await
    }

    /// One that fails stops no other, and the first error is returned.
    pub(super) async fn drop_letters(self, ids: Vec<u64>) -> Result<()> {
        let (store, mut outcome) = (self.store()?, Ok(()));
        for id in ids {
            let drop = async { self.end(&*store, self.letter(id).await?.id, Fate::Drop).await };
            outcome = outcome.and(drop.await);
        }
        outcome
    }

    /// Likewise.
    pub(super) async fn resend(self, ids: Vec<u64>, mend: Option<Mend>) -> Result<()> {
        let (store, mut outcome) = (self.store()?, Ok(()));
        for id in ids {
            outcome = outcome.and(self.resend_one(&*store, id, mend.as_ref()).await);
        }
        outcome
    }

    async fn resend_one(&self, store: &dyn Store, id: u64, mend: Option<&Mend>) -> Result<()> {
        let DeadLetter { record, patch, .. } = self.letter(id).await?;
        let (record, patch) = match mend {
            Some(mend) => mend.apply(id, record, patch)?,
            None => (record, patch),
        };
        // A recount may have made up for it already.
        let counters = self.host.config.counters.iter().filter(|it| *it.table == *record.table);
        let mut fields = counters.flat_map(|it| it.fields());
        if let Some((field, _)) =
            fields.find(|(field, _)| patch.fields.get(&(*field).into()).is_some())
        {
            return Err(Error::invalid(format_args!(
                "dead letter {id} changes the counter {field:?}; run `coalescer recount`, and drop it"
            )));
        }
        let body = plain_json(&AsSent {
            record: &record,
            id: None,
            patch: &patch,
            accepted: wall_clock(),
        });
        self.end(store, id, if mend.is_some() { Fate::Mend(&body) } else { Fate::Retry }).await
    }
}
