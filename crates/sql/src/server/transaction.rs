//! One table's flushes and their fence in one transaction of three round trips.
//!
//! Rows are locked without waiting and inserted in key order, and the fence is locked last, so
//! instances cannot deadlock.

use std::{collections::HashSet, ptr::from_ref};

use coalescer_model::{
    Answer, Error, ErrorKind, Fence, Flush, Outcome, Rejection, Value, sink::writers,
};
use coalescer_support::clock::wall_clock;

use super::{
    Failure, Found, Session, Table,
    statement::{Attempt, Statement, Verb},
    table::Edit,
};
use crate::{outbox, shared::Column};

/// A smaller batch says little of the table, and gains little by going unread.
const LARGE: usize = 100;
const FEW: usize = 16;

/// A flush's answer, with its row's key and what it does to that.
type Plan<'a> = Result<(Answer, Option<(Vec<Value>, Edit<'a>)>), Outcome>;

pub(super) fn add<'a>(statements: &mut Vec<Statement<'a>>, key: Vec<Value>, edit: Edit<'a>) {
    let mut add = |verb, columns: Vec<&'a Column>, key: Vec<Value>, cells| {
        let is_same = |own: &Statement<'_>| {
            let theirs = columns.iter().copied().map(from_ref);
            own.verb == verb && own.columns.iter().copied().map(from_ref).eq(theirs)
        };
        let place = statements.iter().rposition(is_same).unwrap_or(statements.len());
        if place == statements.len() {
            let width = key.len() + columns.len();
            statements.push(Statement { verb, columns, values: Vec::new(), width });
        }
        statements[place].values.extend(key.into_iter().chain(cells));
    };
    if edit.deletes {
        add(Verb::Delete, Vec::new(), key.clone(), Vec::new());
    }
    if edit.inserts || !edit.cells.is_empty() {
        add(if edit.inserts { Verb::Insert } else { Verb::Update }, edit.columns, key, edit.cells);
    }
}

impl<'a> Attempt<'a> {
    pub(super) fn new(table: &'a Table, flushes: &'a [Flush], is_retry: bool) -> Self {
        let writers = writers(flushes).into_iter().map(|writer| writer as i64).collect();
        Self { table, flushes, writers, is_retry, is_open: false }
    }

    /// Ends with a commit, or else leaves the transaction for the caller to undo.
    pub(super) async fn run<S: Session>(&self, session: &mut S) -> Result<Vec<Outcome>, Failure> {
        let Self { table, flushes, .. } = *self;
        let key = |flush: &Flush| {
            (!flush.patch().is_empty()).then(|| table.key(flush.record(), flush.patch()))
        };
        let keys = Vec::from_iter(flushes.iter().map(key));
        let sought = Vec::from_iter(keys.iter().flatten().flatten().map(Vec::as_slice));
        let (inputs, sought_count) = (table.inputs(flushes), sought.len());

        // Where rows keep being new, they are inserted unread. If one is there, a retry reads them.
        let is_large = flushes.len() >= LARGE;
        let is_blind = is_large
            && !self.is_retry
            && session.turn().expects_new_rows()
            && !table.schema.traits.has_before_trigger;
        let (before, found) =
            session.begin(self, &inputs, if is_blind { &[] } else { &sought }).await?;
        super::vet::vet(session).await.map_err(Failure::Store)?;
        let are_new = found.iter().all(|it| matches!(it, Found::Nothing));
        if is_large || !are_new {
            session.turn().note_rows(are_new);
        }
        // Only the store knew that two keys name one row. The second must go apart.
        if names_a_row_twice(&found) {
            return Err(Failure::Short);
        }

        let (now, mut statements, mut found) = (wall_clock(), Vec::new(), found.into_iter());
        let plan = |(flush, key): (_, Option<Result<Vec<Value>, Rejection>>)| {
            let found = if matches!(key, Some(Ok(_))) { found.next() } else { None };
            before.check(flush).map_or(Ok(()), Err)?;
            let Some(key) = key.transpose().map_err(Outcome::Rejected)? else {
                return Ok((Answer::default(), None));
            };
            let stored = match found.unwrap_or_default() {
                Found::Nothing => None,
                Found::Withheld => return Err(Outcome::Busy),
                Found::Row { cells, .. } => Some(cells),
            };
            let (edit, answer) = table.edit(flush, &inputs, stored, now)?;
            Ok((answer, Some((key, edit))))
        };
        let mut plans = Vec::from_iter(flushes.iter().zip(keys).map(plan));
        if self.is_retry && !table.schema.traits.has_before_trigger {
            judge_checks(table, &mut plans);
        }
        let add_edit = |plan: Plan<'a>| {
            plan.map(|(answer, edit)| {
                edit.into_iter().for_each(|(key, edit)| add(&mut statements, key, edit));
                answer
            })
        };
        let plans = Vec::from_iter(plans.into_iter().map(add_edit));

        // Only an insert proves that its row was missing.
        let inserts = statements.iter().filter(|statement| statement.verb == Verb::Insert);
        if is_blind && inserts.map(|it| it.rows().len()).sum::<usize>() != sought_count {
            session.turn().note_rows(false);
            return Err(Failure::Short);
        }
        let fence = self.change(session, statements).await?;
        self.commit(session, fence, plans).await
    }

    /// Gives the fence, which it locks.
    pub(super) async fn change(
        &self,
        session: &mut impl Session,
        mut statements: Vec<Statement<'_>>,
    ) -> Result<Fence, Failure> {
        statements.sort_by_cached_key(|statement| {
            (statement.verb, Vec::from_iter(statement.columns.iter().map(|it| it.name.clone())))
        });
        session.change(self, &statements).await
    }

    pub(super) async fn commit<S: Session>(
        &self,
        session: &mut S,
        mut fence: Fence,
        plans: Vec<Result<Answer, Outcome>>,
    ) -> Result<Vec<Outcome>, Failure> {
        let outcomes = self.settle(&mut fence, plans)?;
        let applied =
            self.flushes.iter().zip(&outcomes).filter(|(_, it)| it.is_stored()).map(|it| it.0);
        let (deletes, rows) = outbox::claims(S::FLAVOR, applied);
        if rows > 0 && session.execute(None, deletes).await.map_err(Failure::Store)?.changed != rows
        {
            return Err(Failure::Store(Error::unavailable(outbox::TAKEN)));
        }
        let in_doubt = |error| Failure::Store(Error::new(ErrorKind::InDoubt, error));
        session.commit(&fence).await.map(|()| outcomes).map_err(in_doubt)
    }

    /// Adds the flushes that were planned to the fence.
    fn settle(
        &self,
        fence: &mut Fence,
        plans: Vec<Result<Answer, Outcome>>,
    ) -> Result<Vec<Outcome>, Failure> {
        let settle = |(flush, plan): (&Flush, Result<_, _>)| match (plan, fence.check(flush)) {
            // Another copy of it committed after the fence was first read.
            (Ok(_), Some(_)) => Err(Failure::Raced),
            (Ok(answer), None) => Ok(fence.insert(flush, answer)),
            (Err(outcome), known) => Ok(known.unwrap_or(outcome)),
        };
        self.flushes.iter().zip(plans).map(settle).collect()
    }
}

/// Halving takes two transactions for each bad row. A few are worth that, for the server's own words.
fn judge_checks(table: &Table, plans: &mut [Plan<'_>]) {
    let broken = plans.iter().enumerate().filter_map(|(place, plan)| {
        let (_, edit) = plan.as_ref().ok()?.1.as_ref()?;
        edit.columns.iter().zip(&edit.cells).find_map(|(column, value)| {
            Some((place, column.check(value).err()?.at(table.schema.field_of(column))))
        })
    });
    let broken = Vec::from_iter(broken);
    if broken.len() > FEW {
        broken.into_iter().for_each(|(place, why)| plans[place] = Err(Outcome::Rejected(why)));
    }
}

pub(super) fn names_a_row_twice(found: &[Found]) -> bool {
    let mut names = HashSet::new();
    found
        .iter()
        .any(|it| matches!(it, Found::Row { name, .. } if !name.is_empty() && !names.insert(name)))
}
