//! What the callers were told, and so what the store must hold in the end.

use fastrand::Rng;

use super::store::{POISON, Store};
use crate::{
    DeadLetter, Record, RecordId, Update, Value,
    buffer::{Micros, Origin},
    conformance::{
        generate,
        naive::{Operation, Script},
    },
    journal::Position,
};

/// Records of this table get every operation, and the store rejects none of it.
pub const MIXED: &str = "mixed";
/// Records of these get counters alone, some of which the store rejects. A total is then the
/// stored value plus the dead letters.
pub const BY_FIELD: &str = "by_field";
pub const BY_RECORD: &str = "whole_rows";
const STOCK: &str = "stock";
const COUNTERS: [&str; 3] = ["a", POISON, "z"];

pub fn records() -> impl Iterator<Item = RecordId> {
    [(MIXED, 5), (BY_FIELD, 3), (BY_RECORD, 2)]
        .into_iter()
        .flat_map(|(table, count)| (0..count).map(move |key| RecordId::new(table, key)))
}

#[derive(Clone, Debug)]
pub struct Request {
    pub record: RecordId,
    pub script: Script,
    /// Its id, or its sequence number.
    pub number: u64,
    pub uses_id: bool,
    pub accepted_at: Micros,
    /// Where the journal must be before the caller is told. `None` once it has been.
    pub unacknowledged: Option<Position>,
}

impl Request {
    pub fn new(rng: &mut Rng, number: u64, uses_id: bool) -> Self {
        let record = rng.choice(records().collect::<Vec<_>>()).unwrap();
        let mut script = generate::script(rng, false);
        if &*record.table != MIXED {
            let counters = COUNTERS.into_iter().filter(|&name| name == "a" || rng.u8(..4) == 0);
            let operations =
                counters.map(|name| (vec![name.into()], Operation::Incr(Value::Int(1))));
            script = Script { operations: operations.collect(), ..Script::default() };
        } else if rng.u8(..3) == 0 {
            let (take, restock) =
                (Operation::Take(rng.i64(1..4)), Operation::Incr(rng.i64(1..6).into()));
            let operations =
                vec![(vec![STOCK.into()], if rng.u8(..3) > 0 { take } else { restock })];
            script = Script { operations, ..Script::default() };
        } else if rng.u8(..8) == 0 {
            let bulk = Operation::Append(vec!["x".repeat(rng.usize(..900)).into()], Some(3));
            script.operations.push((vec!["bulk".into()], bulk));
        }
        Self { record, script, number, uses_id, accepted_at: 0, unacknowledged: None }
    }

    pub fn update(&self) -> Update {
        let update = self.script.to_update(&self.record);
        if self.uses_id { update.id(self.number.to_string()) } else { update }
    }

    /// For requests that are all of one sort.
    pub fn origin(requests: &[Self]) -> Option<Origin> {
        let sequences = requests.iter().map(|request| request.number).collect();
        let origin =
            Origin { producer: "producer".into(), sequences, age: Default::default(), floor: 0 };
        Some(origin).filter(|_| !requests[0].uses_id)
    }
}

/// The accepted updates, in order.
#[derive(Default)]
pub struct Model(pub Vec<Request>);

impl Model {
    /// The record after each update from the `from`th on, starting with the state before that one.
    pub fn states(&self, record: &RecordId, from: usize) -> Vec<Record> {
        let mut states = vec![Record::default()];
        for (index, request) in
            self.0.iter().enumerate().filter(|(_, request)| request.record == *record)
        {
            let next = request.script.run(&states[states.len() - 1], 0).unwrap();
            if index < from {
                states.clear();
            }
            states.push(next);
        }
        states
    }

    /// A take is granted exactly where it changed the stock, in the order accepted.
    pub fn check_answer(&self, number: u64, is_granted: bool) -> Result<(), String> {
        let index = self.0.iter().position(|request| request.number == number).unwrap();
        let states = self.states(&self.0[index].record, index);
        if is_granted == (states[0].get(STOCK) != states[1].get(STOCK)) {
            Ok(())
        } else {
            Err(format!("{:?} was answered {is_granted}", self.0[index]))
        }
    }

    pub fn check(
        &self,
        record: &RecordId,
        store: &Store,
        letters: &[DeadLetter],
    ) -> Result<(), String> {
        let mut found = store.snapshot(record).record;
        for letter in letters.iter().filter(|letter| letter.record == *record) {
            let is_poison = |name: &crate::Name| *name == POISON.into();
            let is_fair = &*record.table == BY_RECORD
                || letter.patch.fields.iter().all(|(name, _)| is_poison(name));
            if !is_fair || letter.patch.apply(&mut found, crate::model::timestamp(0)).is_err() {
                return Err(format!(
                    "{record}: a dead letter took what the store did not refuse: {letter:?}"
                ));
            }
        }
        let expected = self.states(record, usize::MAX).remove(0);
        if found == expected {
            Ok(())
        } else {
            Err(format!("{record}: found {found:?}, expected {expected:?}"))
        }
    }
}
