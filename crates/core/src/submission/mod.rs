//! One call's updates, made ready for the core: hashed, folded and encoded before the lock is taken.

mod fold;
mod item;

use std::{borrow::Cow, sync::Arc, time::Duration};

use coalescer_model::{
    Error, ErrorKind, HoldStep, Millis, Patch, PushWith, Ranges, RecordId, Result, Text, Update,
    bytes::Stored, layouts,
};

use self::fold::Folds;
pub use self::item::{Identity, Item};
use crate::{
    CallKey, Origin, Receipt, Waiter,
    duplicates::hash_id,
    journal::{Entry, GroupNumber, Updates},
    latch::Latch,
    records::{Claim, Open, Pending, RecordHash},
};

/// A call with more items than this gets room for all of its updates at once.
const FEW: usize = 16;

/// What holds for all updates of a call.
#[derive(Clone, Default)]
pub struct Terms {
    pub is_atomic: bool,
    /// A cap holds back all of its updates or none, so that its caller can resend it whole.
    pub waits_whole: bool,
    /// Its caller does not wait for the journal.
    pub is_buffered: bool,
    pub wants_stored: bool,
    /// Each update has a mistake, and is to be a dead letter.
    pub are_letters: bool,
    /// After this, a question that the store has not applied is withdrawn.
    pub answer_wait: Option<Duration>,
    /// It is withdrawn before that if the store is failing.
    pub is_impatient: bool,
    pub origin: Option<Origin>,
    pub key: Option<CallKey>,
    /// Who the history says has sent it.
    pub caller: Text,
}

pub struct Submission {
    pub terms: Terms,
    /// Not yet judged, or held back by a cap.
    pub(crate) waiting: Vec<Item>,
    folds: Folds,
    bytes: Vec<u8>,
    /// The most memory that its updates can take, if all only change fields, and nobody follows them.
    pub(crate) plain_bytes: Option<u64>,
    pub results: Vec<Result<Receipt>>,
    pub claims: Vec<Claim>,
    /// Where the journal must be for the results to hold.
    pub position: GroupNumber,
    /// Its place in the line for room. Without one, only time makes the room that it lacks.
    pub waiter: Option<Waiter>,
    /// The records to read for their local copies, each with the writers whose fences are needed.
    pub to_read: Vec<(RecordId, Vec<u64>)>,
    /// Each opens when a read that it waits for has ended.
    pub reads: Vec<Arc<Latch>>,
    /// How often a table had got another mapping when its updates were checked, if that matters.
    pub remappings: Option<u64>,
}

fn settle_id(hold: &Text) -> Text {
    format!("\0\0{hold}").into()
}

impl Submission {
    pub fn new(terms: Terms, capacity: usize) -> Self {
        Self {
            terms,
            waiting: Vec::with_capacity(capacity.min(FEW)),
            folds: Folds::default(),
            bytes: Vec::new(),
            plain_bytes: Some(0),
            results: Vec::with_capacity(capacity),
            claims: Vec::new(),
            position: 0,
            waiter: None,
            to_read: Vec::new(),
            reads: Vec::new(),
            remappings: None,
        }
    }

    pub fn refuse(&mut self, error: Error) {
        self.results.push(Err(error));
    }

    /// Takes an update that has passed every check that needs no lock. `alias` is another spelling
    /// of its record, under which its id may be known.
    ///
    /// It says whether it has left a blank in the update's place. One that folds stays as it is.
    #[inline(always)]
    pub fn push(
        &mut self,
        update: &mut Update,
        alias: Option<&RecordId>,
        asks_locally: bool,
    ) -> bool {
        let index = self.results.len();
        self.results.push_with(|| Ok(Receipt::default()));
        let may_fold = !self.terms.is_atomic && !self.terms.wants_stored;
        let hash = match may_fold {
            true => self.folds.fold(update, (index, self.results.capacity()), &mut self.waiting),
            false => Some(RecordHash::of(&update.record)),
        };
        let Some(hash) = hash else { return false };
        let identity = (update.id.is_some() || update.patch.asks() || self.terms.wants_stored)
            .then(|| self.identify(update, alias, index, asks_locally));
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.reserve_exact(self.results.capacity() - index);
        }
        let weight = update.patch.weight() as u64;
        let is_plain = identity.is_none() && update.parts.is_none() && update.only_changes_fields();
        let most = || weight + Pending::overhead(&update.record) + Open::PATCH_BYTES;
        self.plain_bytes = self.plain_bytes.filter(|_| is_plain).map(|bytes| bytes + most());
        self.waiting.push_with(|| Item {
            index,
            updates: 1,
            update: std::mem::replace(update, Update::new(0)),
            hash,
            weight,
            identity,
            entries: 0..0,
            last_folded: 0,
        });
        true
    }

    /// Follows an update that has folded. Takes the same again, if that fits and then `is_repeated`.
    #[inline(always)]
    pub fn fold_again(&mut self, is_repeated: impl FnOnce() -> bool) -> bool {
        let has_folded = self.folds.again(self.results.len(), &mut self.waiting, is_repeated);
        has_folded.map(|()| self.results.push_with(|| Ok(Receipt::default()))).is_some()
    }

    fn identify(
        &mut self,
        update: &mut Update,
        alias: Option<&RecordId>,
        index: usize,
        asks_locally: bool,
    ) -> Box<Identity> {
        let question = asks_locally.then(|| update.patch.take_questions().pop()).flatten();
        // Its hold and it may never reach the store, so only an id can tell of a local settle.
        let settle = match question.as_ref().and_then(|it| it.hold.as_deref()) {
            Some(HoldStep::Settle { id }) => {
                (update.id, update.fingerprint) = (Some(settle_id(id)), [0; 2]);
                None
            }
            Some(HoldStep::Take { id, .. }) => {
                Some(hash_id(&update.record, &settle_id(id), &mut self.bytes))
            }
            _ => None,
        };
        let numbered = |origin: &Origin| {
            Text::from(format!("\0{}\0{}", origin.producer, origin.sequences[index]))
        };
        let is_numbered = update.id.is_none();
        let name = update.id.clone().or_else(|| self.terms.origin.as_ref().map(numbered));
        let name =
            name.or_else(|| self.terms.key.map(|key| format!("tag{}", key.name_of(index)).into()));
        let mut hash =
            |record: Option<&RecordId>| Some(hash_id(record?, name.as_ref()?, &mut self.bytes));
        let hashes = [hash(Some(&update.record)), hash(alias)];
        let tag = hashes[0].unwrap_or_else(|| fastrand::u128(..).to_le_bytes());
        let asker = update.patch.asks().then_some(tag);
        // A resend needs the answer, and the store's answers are kept by id.
        if asker.is_some() {
            update.pose(tag);
            update.id = name;
        }
        let ids = if update.id.is_some() { hashes } else { [None; 2] };
        Box::new(Identity { ids, is_numbered, tag, asker, question, settle })
    }

    /// Fixes the deadlines as of acceptance at `now`, and encodes the journal's entries.
    #[inline]
    pub fn encode(&mut self, now: Millis) {
        let is_current = |item: &Item| item.update.lifetime.is_none() && !item.entries.is_empty();
        if self.waiting.iter().all(is_current) {
            return;
        }
        self.bytes.clear();
        self.bytes.reserve(48 * self.waiting.len());
        let mut amounts = Vec::new();
        for item in &mut self.waiting {
            if item.update.lifetime.is_some() {
                item.update.resolve(now);
            }
            let start = self.bytes.len();
            for Update { record, patch, .. } in
                item.update.pieces().filter(|it| !it.patch.is_empty())
            {
                let (record, whole) = (Cow::Borrowed(record), Cow::Borrowed(patch));
                // A question holds its tag already.
                match (patch.as_count(), item.tag().filter(|_| !patch.asks())) {
                    (Some((field, sum)), _) if item.updates > 1 => {
                        self.folds.amounts(item, sum, &mut amounts);
                        let counts = Updates::Counts(Cow::Borrowed(field), Cow::Borrowed(&amounts));
                        Entry::Updates(record, counts).put(&mut self.bytes)
                    }
                    (_, None) => Entry::Update(record, whole).put(&mut self.bytes),
                    (_, tag) => {
                        Entry::Updates(record, Updates::One(whole, tag)).put(&mut self.bytes)
                    }
                }
            }
            item.entries = start..self.bytes.len();
        }
    }

    /// The item with another patch.
    pub(crate) fn recast(&mut self, item: &Item, patch: Patch) -> Item {
        let start = self.bytes.len();
        if !patch.is_empty() {
            let update = Updates::One(Cow::Borrowed(&patch), item.tag());
            Entry::Updates(Cow::Borrowed(&item.update.record), update).put(&mut self.bytes);
        }
        let (weight, entries) = (patch.weight() as u64, start..self.bytes.len());
        let (update, identity) =
            (Update::of(item.update.record.clone(), patch), item.identity.clone());
        let update = Update { fingerprint: item.update.fingerprint, ..update };
        Item { update, identity, weight, entries, ..*item }
    }

    #[inline]
    pub(crate) fn entries(&self, item: &Item) -> &[u8] {
        &self.bytes[item.entries.clone()]
    }

    /// Those of all its items, in order.
    pub(crate) fn take_entries(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Its producer's numbers for the updates that are not refused.
    pub(crate) fn numbers(&self) -> Ranges {
        let numbers =
            self.terms.origin.iter().flat_map(|it| it.sequences.iter().zip(&self.results));
        let mut all = Ranges::default();
        numbers.filter(|(_, it)| it.is_ok()).for_each(|(&number, _)| all.insert(number, number));
        all
    }

    /// How many merges it needs.
    pub fn items(&self) -> usize {
        self.waiting.len()
    }

    pub(crate) fn encoded_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// For where updates that were folded fare differently.
    pub(crate) fn unfold(&mut self, now: Millis) {
        if self.folds.unfold(&mut self.waiting) {
            self.encode(now);
        }
    }

    pub(crate) fn copy_results(&mut self) {
        self.folds.copy_results(&mut self.results);
    }

    /// Refuses the waiting updates of these tables. A call that waits whole is refused whole.
    pub fn refuse_tables(&mut self, is_refused: impl Fn(&str) -> bool, error: &Error) {
        let is_own = |Item { update, .. }: &Item| {
            let members = update.patch.members().map(|member| &member.record);
            members.chain([&update.record]).any(|record| is_refused(&record.table))
        };
        let is_whole = self.terms.is_atomic || self.terms.waits_whole;
        let takes_all = is_whole && self.waiting.iter().any(is_own);
        for item in self.waiting.extract_if(.., |item| takes_all || is_own(item)) {
            self.results[item.index] = Err(error.clone());
            self.plain_bytes = None;
        }
        self.copy_results();
    }

    pub fn is_held_back(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether its place in the line tells all that it waits for.
    pub fn waits_for_one(&self) -> bool {
        self.waiting.len() == 1 || self.terms.is_atomic
    }

    /// Frees all but the results. The updates that are held back stay refused.
    pub fn stop_waiting(&mut self) {
        (self.waiting, self.folds, self.bytes) = Default::default();
    }

    /// The memory of the updates that are held back.
    pub fn waiting_weight(&self) -> usize {
        let weight = |it: &Update| size_of::<Item>() + it.record.weight() + it.patch.weight();
        self.bytes.len()
            + self.waiting.iter().flat_map(|item| item.update.pieces()).map(weight).sum::<usize>()
    }

    /// Whether all that it waits for is the caps of single records.
    pub fn waits_on_records(&self) -> bool {
        let kind = |index: usize| self.results[index].as_ref().err().map(Error::kind);
        self.waiting.iter().all(|item| kind(item.index) == Some(ErrorKind::RecordFull))
    }
}

// As they travel between instances.
layouts! {
    struct Terms { is_atomic, waits_whole, is_buffered, wants_stored, are_letters, answer_wait, is_impatient, origin, key, caller }
    struct Origin { producer, sequences, age, floor, position }
    struct CallKey { name, content }
}
