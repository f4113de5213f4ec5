//! A record's holds, in a bin of its own. Only that is written atomically with the record.

use coalescer_model::{
    Answer, Flush, Millis, Outcome, Patch, Result,
    book::{Book, Head, Hold, pack, unpack},
    copy::Terms,
    layouts,
    sink::{
        Snapshot,
        case::{Case, Evidence},
    },
};
use xxhash_rust::xxh3::xxh3_64;

pub const BIN: &str = "coalescer_holds";
/// A record is written whole and has 1 MiB by default, of which these take up to three quarters.
const MOST_OPEN: u64 = 2000;
const MOST_SETTLED: usize = 40_000;

#[derive(Default)]
pub struct HoldsBin {
    head: Head,
    open: Vec<Hold>,
    /// A hash of each id, and when it is forgotten.
    settled: Vec<([u8; 8], Millis)>,
}

layouts! {
    struct HoldsBin { head, open, settled }
}

fn hash(id: &str) -> [u8; 8] {
    xxh3_64(id.as_bytes()).to_le_bytes()
}

/// A case's decision.
pub struct Decided {
    pub patch: Patch,
    pub answer: Answer,
    /// `None` if nothing is left in it.
    pub bin: Option<Vec<u8>>,
    pub new_due: Option<Millis>,
}

impl HoldsBin {
    pub fn parse(bytes: Option<&[u8]>) -> Result<Self> {
        bytes.map_or(Ok(Self::default()), unpack)
    }

    pub fn book(&self) -> Book {
        let mut book = Book::of(self.head);
        self.open.iter().for_each(|hold| book.load(hold.clone()));
        book
    }

    pub fn decide(
        mut self,
        flush: &Flush,
        snapshot: Snapshot,
        terms: Terms,
    ) -> Result<Decided, Outcome> {
        let (case, mut book) = (Case::new(flush), self.book());
        self.settled.retain(|(_, until)| *until > terms.now);
        let settled = std::collections::HashMap::<_, _>::from_iter(self.settled.iter().copied());
        for &id in case.parties.iter().flat_map(|party| &party.ids) {
            let hold = |&until| Hold { id: id.clone(), until, charge: None };
            settled.get(&hash(id)).map(hold).into_iter().for_each(|hold| book.load(hold));
        }
        if self.head.is_due(terms.now) {
            book.load_earliest(self.open.clone(), terms.now);
        }
        let most_holds = if self.settled.len() < MOST_SETTLED { MOST_OPEN } else { 0 };
        let found = vec![Some(Evidence { snapshot, head: self.head, book })];
        let (mut verdicts, answer) = case.decide(found, Terms { most_holds, ..terms })?;
        let verdict = verdicts.pop().unwrap_or_default();
        let (edits, new_due) = (&verdict.edits, verdict.edits.new_due());
        let removed =
            std::collections::HashSet::<_>::from_iter(edits.removed.iter().map(|it| &it.id));
        self.open.retain(|hold| !removed.contains(&hold.id));
        for hold in &edits.added {
            match hold.charge {
                Some(_) => self.open.push(hold.clone()),
                None => self.settled.push((hash(&hold.id), hold.until)),
            }
        }
        self.head = edits.heads.map_or(self.head, |[_, new]| new);
        let bin = (self.open.len() + self.settled.len() > 0).then(|| pack(&self));
        Ok(Decided { patch: verdict.patch, answer, bin, new_due })
    }
}
