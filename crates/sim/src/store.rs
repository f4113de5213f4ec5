//! A store that answers every way a real one can, and a network that delivers late.

use std::collections::BTreeMap;

use coalescer_model::{
    Conflict, Error, Fence, Flush, Key, Millis, Outcome, Record, RecordId, Rejection, Result, Text,
    book::{Book, Head, Hold},
    copy::Terms,
    sink::{
        Sink, Snapshot, async_trait,
        case::{Case, Evidence},
        holds::{Holds, is_case},
    },
    timestamp,
};
use fastrand::Rng;

/// The store refuses this field while it is `picky`.
pub const POISON: &str = "poison";
/// The store refuses to take `a` past `CAP` in this table, so an update's fate depends on the order.
pub const CHECKED: &str = "checked";
pub const CAP: i64 = 20;
/// A child needs the parent that has its key.
pub const CHILD: &str = "child";
pub const PARENT: &str = "parent";
/// A table whose backlog goes in the order of its keys, as those of `CHECKED` and `CHILD` do.
pub const ORDERED: &str = "ordered";

#[derive(Clone, Default)]
pub struct Store {
    pub records: BTreeMap<RecordId, Record>,
    pub fence: Fence,
    pub books: BTreeMap<RecordId, (Head, BTreeMap<Text, Hold>)>,
    /// A planted fault: a settled hold is not remembered.
    pub forgets_settles: bool,
    /// Copies of flushes that are still somewhere in the network.
    pub late: Vec<Flush>,
    pub is_flaky: bool,
    pub is_down: bool,
    pub is_picky: bool,
    pub always_busy: Option<RecordId>,
    /// A parent that was in doubt comes after the repeats, which a real child would not survive.
    pub is_repairing: bool,
    pub ignores_fence: bool,
    pub names_no_parent: bool,
    pub now: Millis,
    /// Rises whenever it goes back.
    pub server: u64,
}

impl Store {
    pub fn answer(&mut self, flush: &Flush, rng: &mut Rng) -> Outcome {
        match rng.u8(..if self.is_flaky { 16 } else { 1 }) {
            _ if self.is_down => Outcome::Unavailable("down".into()),
            _ if self.always_busy.as_ref() == Some(flush.record()) => Outcome::Busy,
            1 | 2 => Outcome::Busy,
            3 => Outcome::Unavailable("overloaded".into()),
            4 => {
                self.apply(flush, rng);
                Outcome::InDoubt("reply lost".into())
            }
            5 | 6 => {
                self.late.push(flush.clone());
                Outcome::InDoubt("request delayed".into())
            }
            _ => self.apply(flush, rng),
        }
    }

    pub fn apply(&mut self, flush: &Flush, rng: &mut Rng) -> Outcome {
        if let Some(outcome) = self.fence.check(flush).filter(|_| !self.ignores_fence) {
            return outcome;
        }
        if is_case(flush, self.books.contains_key(flush.record())) {
            return self.decide(flush);
        }
        if self.is_picky && !self.is_repairing && flush.patch().fields.get(&POISON.into()).is_some()
        {
            let why = Rejection::new("picky");
            return Outcome::Rejected(if rng.bool() { why.at(POISON) } else { why });
        }
        let RecordId { table, key, .. } = flush.record();
        let has_parent =
            || self.records.get(&RecordId::new(PARENT, key)).is_some_and(|it| !it.is_empty());
        if &**table == CHILD && !self.is_repairing && flush.cancels().is_none() && !has_parent() {
            let tables = Some(PARENT.into()).filter(|_| !self.names_no_parent);
            return Outcome::Conflict(Conflict::new(
                Rejection::new("no parent"),
                tables.into_iter().collect(),
            ));
        }
        let mut record = self.records.get(flush.record()).cloned().unwrap_or_default();
        match flush.apply(&mut record, timestamp(self.now)) {
            Ok(_) if &**table == CHECKED && record.int("a") > Some(CAP) => {
                Outcome::Rejected(Rejection::new("over the cap"))
            }
            Ok(answer) => {
                self.records.insert(flush.record().clone(), record);
                self.fence.insert(flush, answer)
            }
            Err(why) => Outcome::Rejected(why),
        }
    }

    /// The head, and the holds that are wanted.
    pub fn book(&self, record: &RecordId, is_wanted: impl Fn(&Hold) -> bool) -> Book {
        let Some((head, holds)) = self.books.get(record) else { return Book::default() };
        let mut book = Book::of(*head);
        holds.values().filter(|hold| is_wanted(hold)).for_each(|hold| book.load(hold.clone()));
        book
    }

    fn decide(&mut self, flush: &Flush) -> Outcome {
        let (case, now) = (Case::new(flush), self.now);
        let found = case.parties.iter().map(|party| {
            let mut book = self.book(party.record, |hold| party.ids.contains(&hold.id));
            let head = book.head;
            if head.is_due(now) {
                let open = self.book(party.record, |hold| hold.charge.is_some());
                book.load_earliest(open.holds().cloned().collect(), now);
            }
            Some(Evidence { snapshot: self.snapshot(party.record), head, book })
        });
        let terms =
            Terms { horizon: if self.forgets_settles { 0 } else { 600_000 }, ..Terms::at(now) };
        let (verdicts, answer) = case.decide(found.collect(), terms).unwrap();
        for (party, verdict) in case.parties.iter().zip(verdicts) {
            let record = self.records.entry(party.record.clone()).or_default();
            verdict.patch.apply(record, timestamp(now)).unwrap();
            let (head, holds) = self.books.entry(party.record.clone()).or_default();
            holds.retain(|_, hold| !verdict.edits.clears || hold.charge.is_none());
            verdict.edits.removed.iter().for_each(|hold| _ = holds.remove(&hold.id));
            holds.extend(verdict.edits.added.into_iter().map(|hold| (hold.id.clone(), hold)));
            *head = verdict.edits.heads.map_or(*head, |[_, new]| new);
        }
        self.fence.insert(flush, answer)
    }

    pub fn snapshot(&self, record: &RecordId) -> Snapshot {
        Snapshot::new(self.records.get(record).cloned().unwrap_or_default(), self.fence.clone())
    }
}

/// All that the core asks of a sink: where records live. The simulation does the sending.
pub struct Layout;

#[async_trait]
impl Sink for Layout {
    fn name(&self) -> String {
        "simulated".into()
    }

    async fn write(&self, _: &[Flush]) -> Vec<Outcome> {
        Vec::new()
    }

    async fn read(&self, _: &RecordId, _: &[u64]) -> Result<Snapshot> {
        Err(Error::closed())
    }

    fn holds(&self) -> Option<&dyn Holds> {
        Some(self)
    }

    fn is_witnessed(&self) -> bool {
        true
    }

    fn likes_key_order(&self, table: &str) -> bool {
        [ORDERED, CHECKED, CHILD].contains(&table)
    }

    fn node(&self, record: &RecordId) -> u64 {
        record.table.len() as u64 % 2
    }

    fn shard(&self, record: &RecordId) -> u16 {
        record.table.len() as u16 % 3
    }
}

#[async_trait]
impl Holds for Layout {
    fn batch_key(&self, _: &[&RecordId]) -> Result<Key> {
        Ok(Key::Int(0))
    }

    async fn book(&self, _: &RecordId, _: bool) -> Result<Book> {
        Err(Error::closed())
    }

    async fn sweep(&self) -> Result<bool> {
        Err(Error::closed())
    }
}
