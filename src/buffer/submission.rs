//! One call's updates, on their way into the buffer.

use super::{Claim, ids};
use crate::{
    Error, Result,
    journal::{IdHash, Position},
    layout::Layouts,
    model::{Millis, Reply, Text, Update, Value},
    sink::Sink,
};

/// What became of an update that was not refused.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Receipt {
    /// It had been accepted before, so it was skipped.
    pub duplicate: bool,
    pub(crate) reply: Option<Box<Reply>>,
}

impl Receipt {
    /// Whether its [take](Update::take) was granted, or `None` if it had none.
    pub fn granted(&self) -> Option<bool> {
        self.reply.as_ref()?.granted
    }

    /// A field's value right after it, if it was [returning](Update::returning).
    pub fn value(&self, field: &str) -> Option<&Value> {
        self.values().find(|(name, _)| *name == field).map(|(_, value)| value)
    }

    /// All such fields, with their values.
    pub fn values(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.reply.iter().flat_map(|reply| &reply.values).map(|(name, value)| (&**name, value))
    }
}

/// Numbers a submission's updates, so that resending it is safe without ids.
#[derive(Clone, Debug)]
pub struct Origin {
    pub producer: Text,
    /// One for each update.
    pub sequences: Vec<u64>,
    /// How long ago the updates were first sent, if this is a resend.
    pub age: std::time::Duration,
    /// The producer will never resend a number below this.
    pub floor: u64,
}

pub struct Submission {
    /// The updates not yet judged or held back by a cap, with their places.
    pub(super) waiting: Vec<(usize, Update)>,
    pub results: Vec<Result<Receipt>>,
    pub is_atomic: bool,
    pub wants_stored: bool,
    pub origin: Option<Origin>,
    pub claims: Vec<Claim>,
    /// Where the journal must be for the results to hold.
    pub position: Position,
}

impl Submission {
    /// Makes every check that needs no lock.
    pub fn new(
        updates: impl IntoIterator<Item = Result<Update>>,
        sink: &dyn Sink,
        layouts: &Layouts,
        now: Millis,
    ) -> Self {
        let updates = updates.into_iter();
        let mut results = Vec::with_capacity(updates.size_hint().0);
        let mut waiting = Vec::with_capacity(results.capacity());
        // Updates are large, so each is moved once and then worked on where it lies.
        updates.for_each(|update| match update {
            Ok(update) => {
                waiting.push((results.len(), update));
                results.push(Ok(Receipt::default()));
            }
            Err(error) => results.push(Err(error)),
        });
        waiting.retain_mut(|(index, update)| {
            check(update, sink, layouts, now).map_err(|error| results[*index] = Err(error)).is_ok()
        });
        Self {
            waiting,
            results,
            is_atomic: false,
            wants_stored: false,
            origin: None,
            claims: Vec::new(),
            position: 0,
        }
    }

    /// What an update is remembered by.
    #[inline]
    pub(super) fn id_of(&self, update: &Update, index: usize) -> Option<IdHash> {
        match (&update.id, &self.origin) {
            (Some(id), _) => Some(ids::hash(&update.record, id)),
            // A resend needs the answer, and answers are kept by id.
            (None, Some(Origin { producer, sequences, .. })) if update.patch.asks() => {
                Some(ids::hash(&update.record, &format!("\0{producer}\0{}", sequences[index])))
            }
            (None, _) => None,
        }
    }

    /// Gives up on the updates that are held back. Their results stay.
    pub fn stop_waiting(&mut self) {
        self.waiting = Vec::new();
    }

    pub fn is_held_back(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The memory of the updates that are not judged yet.
    #[cfg(feature = "server")]
    pub fn waiting_weight(&self) -> usize {
        let weight = |it: &Update| size_of::<Update>() + it.record.weight() + it.patch.weight();
        self.waiting.iter().flat_map(|(_, update)| update.pieces()).map(weight).sum()
    }

    /// Whether all that it waits for is the caps of single records.
    pub fn waits_on_records(&self) -> bool {
        let kind = |index: usize| self.results[index].as_ref().err().map(Error::kind);
        self.waiting.iter().all(|&(index, _)| kind(index) == Some(crate::ErrorKind::RecordFull))
    }

    /// Gives every waiting update this answer.
    pub(super) fn answer_waiting(&mut self, error: &Error) {
        self.waiting.iter().for_each(|&(index, _)| self.results[index] = Err(error.clone()));
    }
}

#[inline]
fn check(update: &mut Update, sink: &dyn Sink, layouts: &Layouts, now: Millis) -> Result<()> {
    update.validate()?;
    update.check_size()?;
    update.pose()?;
    layouts.lay_out(update, sink)?;
    // The sink sees the expiry as it is about now. Acceptance fixes it anew.
    update.patch.has_defaults = sink.has_defaults(&update.record.table);
    update.resolve(now);
    for part in update.parts.iter_mut().flat_map(|parts| parts.iter_mut()) {
        sink.prepare(&mut part.record, &mut part.patch)?;
    }
    sink.prepare(&mut update.record, &mut update.patch)?;
    if let Some(record) = sink.respell(&update.record, &mut update.patch) {
        update.record = record;
    }
    Ok(())
}
