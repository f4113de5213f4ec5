//! One call's updates, made ready for the core: hashed, folded and encoded before the lock is taken.

use std::{borrow::Cow, ops::Range, sync::Arc, time::Duration};

use coalescer_model::{
    Asker, Error, ErrorKind, HoldStep, Millis, Patch, PushWith, Question, Ranges, RecordId, Result,
    Text, Update, bytes::Stored, layouts,
};
use hashbrown::HashTable;

use crate::{
    CallKey, Origin, Receipt, Waiter,
    division::Tag,
    duplicates::hash_id,
    journal::{Entry, GroupNumber, IdHash, Updates},
    latch::Latch,
    records::{Claim, Open, Pending, RecordHash},
};

/// A call with more items than this gets room for all of its updates at once.
const FEW: usize = 16;
/// The records that a call has room to list at first.
const LISTED: usize = 1024;
/// Each folded increment takes room in the journal that no cap has counted.
const MOST_FOLDED: u32 = 1024;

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

/// An update that waits to be judged, or several increments of one counter folded into one.
#[derive(Clone)]
pub struct Item {
    /// The place of its first update in the call.
    pub index: usize,
    pub updates: u32,
    pub update: Update,
    pub hash: RecordHash,
    pub weight: u64,
    pub identity: Option<Box<Identity>>,
    /// Its journal entries, in the submission's bytes.
    entries: Range<usize>,
    /// The last increment that was folded into it.
    last_folded: u32,
}

/// What an update is remembered and answered by.
#[derive(Clone)]
pub struct Identity {
    /// Its id's hash, under each spelling of its key.
    pub ids: [Option<IdHash>; 2],
    /// They stand for its producer's number, and only its answer needs them.
    pub is_numbered: bool,
    /// By which its sender learns that it is a dead letter.
    pub tag: Tag,
    /// For a question that the store is to answer.
    pub asker: Option<Asker>,
    /// One that is answered from a local copy, whereupon the update is a plain one.
    pub question: Option<Question>,
    /// For a hold that is answered locally, the id that its settle has.
    pub settle: Option<IdHash>,
}

/// An increment that was folded into the item at `leader`.
struct Folded {
    index: usize,
    leader: usize,
    by: i64,
    /// The one before it, if that is not the leader.
    previous: u32,
}

pub struct Submission {
    pub terms: Terms,
    /// Not yet judged, or held back by a cap.
    pub(super) waiting: Vec<Item>,
    /// The last item of each record, by its place in `waiting`.
    last_items: HashTable<(u32, RecordHash)>,
    folded: Vec<Folded>,
    bytes: Vec<u8>,
    /// The most memory that its updates can take, if none is refused or followed, and all only change fields.
    pub(super) plain_bytes: Option<u64>,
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

impl Item {
    #[inline]
    pub fn local_question(&self) -> Option<&Question> {
        self.identity.as_ref()?.question.as_ref()
    }

    #[inline]
    pub fn tag(&self) -> Option<Tag> {
        Some(self.identity.as_ref()?.tag)
    }

    #[inline]
    pub fn ids(&self) -> impl Iterator<Item = IdHash> {
        self.identity.iter().flat_map(|identity| identity.ids).flatten()
    }
}

fn settle_id(hold: &Text) -> Text {
    format!("\0\0{hold}").into()
}

/// The amounts of an item's increments, in order.
#[inline]
fn unfolded(item: &Item, mut sum: i64, folded: &[Folded], amounts: &mut Vec<i64>) {
    amounts.resize(item.updates as usize, 0);
    let mut place = item.last_folded;
    for amount in amounts[1..].iter_mut().rev() {
        let Folded { by, previous, .. } = folded[place as usize];
        (*amount, sum, place) = (by, sum.wrapping_sub(by), previous);
    }
    amounts[0] = sum;
}

impl Submission {
    pub fn new(terms: Terms, capacity: usize) -> Self {
        Self {
            terms,
            waiting: Vec::with_capacity(capacity.min(FEW)),
            last_items: HashTable::new(),
            folded: Vec::new(),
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
        self.plain_bytes = None;
    }

    /// Takes an update that has passed every check that needs no lock. `alias` is another spelling
    /// of its record, under which its id may be known.
    #[inline]
    pub fn push(&mut self, update: &mut Update, alias: Option<RecordId>, asks_locally: bool) {
        let index = self.results.len();
        self.results.push_with(|| Ok(Receipt::default()));
        let Some(hash) = self.fold(update, index) else { return };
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
    }

    /// Folds the update into its record's last item, or else gives the hash for an item of its own.
    #[inline]
    fn fold(&mut self, update: &Update, index: usize) -> Option<RecordHash> {
        let Self { waiting, last_items, folded, terms, results, .. } = self;
        let neighbour = waiting.last().filter(|item| item.update.record == update.record);
        let hash = neighbour.map_or_else(|| RecordHash::of(&update.record), |item| item.hash);
        if terms.is_atomic || terms.wants_stored || waiting.is_empty() {
            return Some(hash);
        }
        let (last, is_neighbour) = (waiting.len() - 1, neighbour.is_some());
        let mut fold_into = |item: &mut Item| {
            (item.identity.is_none() && item.updates < MOST_FOLDED).then_some(())?;
            let by = item.update.add_count(update)?;
            item.updates += 1;
            let previous = std::mem::replace(&mut item.last_folded, folded.len() as u32);
            folded.push(Folded { index, leader: item.index, by, previous });
            Some(())
        };
        if is_neighbour && fold_into(&mut waiting[last]).is_some() {
            return None;
        }
        let rehash = |(_, hash): &(u32, RecordHash)| hash.spread();
        // Nothing is listed while all items are of one record.
        if last_items.is_empty() && is_neighbour {
            return Some(hash);
        } else if last_items.is_empty() {
            last_items.reserve(results.capacity().min(LISTED), rehash);
            let first = (last as u32, waiting[last].hash);
            last_items.insert_unique(rehash(&first), first, rehash);
        }
        let is_own = |&(place, own): &(u32, _)| {
            own == hash && waiting[place as usize].update.record == update.record
        };
        let next = last as u32 + 1;
        let (place, _) =
            last_items.entry(hash.spread(), is_own, rehash).or_insert((next, hash)).into_mut();
        if *place < last as u32 && fold_into(&mut waiting[*place as usize]).is_some() {
            return None;
        }
        *place = next;
        Some(hash)
    }

    fn identify(
        &mut self,
        update: &mut Update,
        alias: Option<RecordId>,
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
        let hashes = [hash(Some(&update.record)), hash(alias.as_ref())];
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
                        unfolded(item, sum, &self.folded, &mut amounts);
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
    pub(super) fn recast(&mut self, item: &Item, patch: Patch) -> Item {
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
    pub(super) fn entries(&self, item: &Item) -> &[u8] {
        &self.bytes[item.entries.clone()]
    }

    /// Those of all its items, in order.
    pub(super) fn take_entries(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// Its producer's numbers for the updates that are not refused.
    pub(super) fn numbers(&self) -> Ranges {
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

    pub(super) fn encoded_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Gives each waiting update an item of its own again, for where they fare differently.
    pub(super) fn unfold(&mut self, now: Millis) {
        if self.folded.is_empty() {
            return;
        }
        let leaders = self.waiting.len();
        for Folded { index, leader, by, .. } in std::mem::take(&mut self.folded) {
            let Ok(place) =
                self.waiting[..leaders].binary_search_by_key(&leader, |item| item.index)
            else {
                continue;
            };
            let item = &mut self.waiting[place];
            let Some((field, sum)) =
                item.update.patch.as_count().map(|(field, sum)| (field.clone(), sum))
            else {
                continue;
            };
            // What is left in the end is the first amount, whatever the sums on the way.
            item.update.patch = Patch::counting(field.clone(), sum.wrapping_sub(by));
            item.updates = 1;
            item.entries = 0..0;
            let mut own = Item { index, ..item.clone() };
            own.update.patch = Patch::counting(field, by);
            self.waiting.push(own);
        }
        self.waiting.sort_unstable_by_key(|item| item.index);
        self.encode(now);
    }

    /// Folded updates fare as their leaders do.
    pub(super) fn copy_results(&mut self) {
        for &Folded { index, leader, .. } in &self.folded {
            if self.results[leader].is_err() || self.results[index].is_err() {
                self.results[index] = self.results[leader].clone();
            }
        }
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
        (self.waiting, self.folded, self.bytes, self.last_items) = Default::default();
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
