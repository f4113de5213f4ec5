//! Flushes with holds, or one with atomic batches, in one transaction over all of their tables.
//!
//! No row lock is waited for in the server, so no two transactions can deadlock. A record's holds
//! are read and written only under its row's lock.

use std::time::{Duration, Instant};

use coalescer_model::{
    Answer, Fence, Flush, Outcome, Patch, Value,
    sink::case::{Case, Evidence, Party, Verdict},
};
use coalescer_support::clock::wall_clock;

use super::{
    Attempt, Failure, Found, Session, Table,
    transaction::{add, names_a_row_twice},
};
use crate::{holds::Books, shared::Mappings};

/// How long batches wait for a row that most of them need, as a team's. Other instances take turns at it.
const PATIENCE: Duration = Duration::from_millis(60);
const PAUSE: Duration = Duration::from_millis(1);

pub struct Cases<'a> {
    pub mappings: &'a Mappings,
    /// Each with its node.
    pub tables: Vec<(u64, Table)>,
    /// Whether the table of holds is there.
    pub has_holds: bool,
}

/// A party's row.
struct Row<'a> {
    party: &'a Party<'a>,
    /// The place of its case.
    case: usize,
    key: Vec<Value>,
    found: Found,
}

/// One table's rows, by their places among all.
struct Group<'a> {
    table: &'a Table,
    places: Vec<usize>,
    /// One for each row, by which a partitioned table is searched.
    stubs: Vec<Flush>,
}

impl Group<'_> {
    fn attempt(&self, whole: &Attempt<'_>, writers: Vec<i64>, is_open: bool) -> Attempt<'_> {
        // Only a retry tells which rows are locked.
        let is_retry = whole.is_retry || whole.flushes.iter().any(|it| it.record().is_batch());
        Attempt { table: self.table, flushes: &self.stubs, writers, is_retry, is_open }
    }

    /// Locks and reads these of its rows.
    async fn lock(
        &self,
        session: &mut impl Session,
        attempt: &Attempt<'_>,
        places: &[usize],
        rows: &mut [Row<'_>],
    ) -> Result<Fence, Failure> {
        let keys = Vec::from_iter(places.iter().map(|&place| &rows[place].key[..]));
        let (fence, found) = session.begin(attempt, &self.table.schema.readable(), &keys).await?;
        if names_a_row_twice(&found) {
            return Err(Failure::Short);
        }
        places.iter().zip(found).for_each(|(&place, found)| rows[place].found = found);
        Ok(fence)
    }
}

impl Cases<'_> {
    /// Ends with a commit, or else leaves the transaction for the caller to undo.
    pub(super) async fn run<S: Session>(
        &self,
        session: &mut S,
        whole: &Attempt<'_>,
    ) -> Result<Vec<Outcome>, Failure> {
        let cases = Vec::from_iter(whole.flushes.iter().map(Case::new));
        let (mut rows, groups) = self.rows(&cases)?;
        let before = lock(session, whole, &groups, &mut rows).await?;
        let now = wall_clock();
        let mut books =
            Books::new(S::FLAVOR, self.mappings, rows.iter().map(|row| row.party.record));
        if self.has_holds {
            books
                .load(&self.execute(session, books.select(rows.iter().map(|it| it.party))).await?)
                .map_err(Failure::Store)?;
            books
                .load_due(&self.execute(session, books.select_due(now)).await?, now)
                .map_err(Failure::Store)?;
        }
        for group in &groups {
            // Another instance may have made a row and its holds since it was found missing.
            let is_missing =
                |rows: &[Row<'_>], place: usize| matches!(rows[place].found, Found::Nothing);
            let mut odd = group.places.clone();
            odd.retain(|&place| is_missing(&rows, place) && books.heads[place].open > 0);
            if !odd.is_empty() {
                group
                    .lock(session, &group.attempt(whole, Vec::new(), true), &odd, &mut rows)
                    .await?;
            }
            if !odd.iter().all(|&place| is_missing(&rows, place)) {
                return Err(Failure::Raced);
            }
        }
        let mut found = Vec::from_iter(rows.iter().map(|_| None));
        for (table, &place) in
            groups.iter().flat_map(|it| it.places.iter().map(|at| (it.table, at)))
        {
            let (head, book) = (books.heads[place], std::mem::take(&mut books.books[place]));
            let cells = match &rows[place].found {
                Found::Withheld => continue,
                Found::Nothing => None,
                Found::Row { cells, .. } => Some(cells.clone()),
            };
            let snapshot = table.snapshot(cells, Fence::default()).map_err(rejected)?;
            found[place] = Some(Evidence { snapshot, head, book });
        }

        let (mut found, mut plans, mut verdicts) = (found.into_iter(), Vec::new(), Vec::new());
        for case in &cases {
            let own = Vec::from_iter(found.by_ref().take(case.parties.len()));
            let decide = || case.decide(own, self.mappings.holds.terms(now));
            let plan =
                before.check(case.flush).map_or_else(decide, Err).and_then(|(own, answer)| {
                    whole
                        .table
                        .schema
                        .check_answer(case.flush, &answer)
                        .map_err(Outcome::Rejected)?;
                    verdicts.extend(own);
                    Ok::<Answer, _>(answer)
                });
            if plan.is_err() {
                verdicts.extend(case.parties.iter().map(|_| Verdict::default()));
            }
            plans.push(plan);
        }
        let edits = books.write(verdicts.iter().map(|it| &it.edits).enumerate());
        self.execute(session, edits)
            .await
            .map_err(|it| if whole.is_retry { it } else { Failure::Raced })?;

        let (mut fence, mut has_changed) = (Fence::default(), false);
        for (number, group) in groups.iter().enumerate().rev() {
            let writers = if number == 0 { whole.writers.clone() } else { Vec::new() };
            let attempt = group.attempt(whole, writers, true);
            let mut places = group.places.clone();
            places.retain(|&place| !verdicts[place].patch.is_empty());
            // A trigger of the last table may have changed these rows.
            if has_changed && !places.is_empty() {
                group.lock(session, &attempt, &places, &mut rows).await?;
            }
            has_changed |= !places.is_empty();
            let plain = |&place: &usize| {
                let (Row { party, case, .. }, Verdict { patch, .. }) =
                    (&rows[place], &mut verdicts[place]);
                cases[*case].flush.with(party.record.clone(), std::mem::take(patch))
            };
            let (plains, mut statements) = (Vec::from_iter(places.iter().map(plain)), Vec::new());
            let inputs = group.table.schema.readable();
            for (place, plain) in places.into_iter().zip(&plains) {
                let stored = match std::mem::take(&mut rows[place].found) {
                    Found::Row { cells, .. } => Some(cells),
                    _ => None,
                };
                let (edit, _) =
                    group.table.edit(plain, &inputs, stored, now).map_err(Failure::Row)?;
                add(
                    &mut statements,
                    group.table.key(plain.record(), plain.patch()).map_err(rejected)?,
                    edit,
                );
                cases[rows[place].case].report(plain);
            }
            if number == 0 || !statements.is_empty() {
                fence = attempt.change(session, statements).await?;
            }
        }
        whole.commit(session, fence, plans).await
    }

    /// The groups come with the fewest rows first.
    fn rows<'a>(
        &'a self,
        cases: &'a [Case<'a>],
    ) -> Result<(Vec<Row<'a>>, Vec<Group<'a>>), Failure> {
        let group =
            |(_, table): &'a (_, Table)| Group { table, places: Vec::new(), stubs: Vec::new() };
        let (mut rows, mut groups) = (Vec::new(), Vec::from_iter(self.tables.iter().map(group)));
        for (number, case) in cases.iter().enumerate() {
            for party in &case.parties {
                let node = self.mappings.node(&party.record.table);
                let group =
                    &mut groups[self.tables.iter().position(|it| it.0 == node).unwrap_or(0)];
                let key = group.table.key(party.record, &Patch::default()).map_err(rejected)?;
                group.places.push(rows.len());
                group.stubs.push(Flush::unfenced(party.record.clone(), Patch::default()));
                rows.push(Row { party, case: number, key, found: Found::Nothing });
            }
        }
        groups.sort_by_key(|group| group.places.len());
        Ok((rows, groups))
    }

    async fn execute(
        &self,
        session: &mut impl Session,
        statements: Vec<String>,
    ) -> Result<crate::outbox::Reply, Failure> {
        if statements.is_empty() {
            return Ok(Default::default());
        }
        session.execute(None, statements).await.map_err(|error| {
            // The table may be gone.
            self.mappings.holds.forget();
            Failure::Store(error.context("coalescer_holds"))
        })
    }
}

fn rejected(why: coalescer_model::Rejection) -> Failure {
    Failure::Row(Outcome::Rejected(why))
}

/// Begins the transaction, and gives the fence.
async fn lock(
    session: &mut impl Session,
    whole: &Attempt<'_>,
    groups: &[Group<'_>],
    rows: &mut [Row<'_>],
) -> Result<Fence, Failure> {
    let Some((first, others)) = groups.split_first() else { return Err(Failure::Raced) };
    let attempt = first.attempt(whole, whole.writers.clone(), false);
    let fence = first.lock(session, &attempt, &first.places, rows).await?;
    super::vet::vet(session).await.map_err(Failure::Store)?;
    let started = Instant::now();
    while whole.flushes.iter().any(|it| it.record().is_batch()) && started.elapsed() < PATIENCE {
        let mut withheld = first.places.clone();
        withheld.retain(|&place| matches!(rows[place].found, Found::Withheld));
        let uses = |places: &[usize]| places.iter().map(|&it| rows[it].party.uses()).sum::<usize>();
        if 2 * uses(&withheld) < uses(&first.places).max(1) {
            break;
        }
        tokio::time::sleep(PAUSE).await;
        first.lock(session, &first.attempt(whole, Vec::new(), true), &withheld, rows).await?;
    }
    for group in others {
        group.lock(session, &group.attempt(whole, Vec::new(), true), &group.places, rows).await?;
    }
    Ok(fence)
}
