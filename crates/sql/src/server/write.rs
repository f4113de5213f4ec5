//! One node's flushes, on the tables as they are now defined.

use std::collections::BTreeSet;

use coalescer_model::{
    Flush, Outcome, Result,
    sink::{Sink, case::Case, holds::is_case},
};
use coalescer_support::clock::wall_clock;

use super::{Dialect, Purpose, ServerSink, Session, Table, batch, case::Cases, learn};
use crate::{holds, outbox::Mode, shared::Mapped};

impl<D: Dialect> ServerSink<D> {
    /// Answers flushes of one node. Those that an error leaves unanswered were not applied.
    pub(super) async fn write_node(
        &self,
        flushes: &[Flush],
        outcomes: &mut [Option<Outcome>],
    ) -> Result<()> {
        let Some(record) = flushes.first().map(Flush::record) else { return Ok(()) };
        let mut session = self.session(self.node(record), Purpose::Write).await?;
        if !flushes.iter().any(|flush| is_case(flush, true)) {
            self.write_alike(&mut session, flushes, outcomes, None).await?;
        } else {
            let has_holds = self.find_holds(&mut session, flushes).await?;
            // Two flushes with batches may share records, so each goes by itself.
            let kind = |&place: &usize| {
                let flush = &flushes[place];
                is_case(flush, has_holds).then(|| flush.record().is_batch().then_some(place))
            };
            let mut places = Vec::from_iter(0..flushes.len());
            places.sort_by_key(kind);
            for places in places.chunk_by(|a, b| kind(a) == kind(b)) {
                let alike = Vec::from_iter(places.iter().map(|&place| flushes[place].clone()));
                let (mut own, as_cases) =
                    (vec![None; alike.len()], kind(&places[0]).map(|_| has_holds));
                let written = self.write_alike(&mut session, &alike, &mut own, as_cases).await;
                places.iter().zip(own).for_each(|(&place, outcome)| outcomes[place] = outcome);
                written?;
            }
        }
        self.tidy(session, flushes).await;
        Ok(())
    }

    /// Says whether the table of holds is there. The first hold makes it.
    async fn find_holds(&self, session: &mut D::Session, flushes: &[Flush]) -> Result<bool> {
        let (usage, flavor, now) = (&self.mappings.holds, D::Session::FLAVOR, wall_clock());
        let is_needed = flushes.iter().any(Case::names_holds);
        if let Some(is_there) = usage.is_used(now).filter(|&is_there| is_there || !is_needed) {
            return Ok(is_there);
        }
        let is_there =
            !session.execute(Some(Mode::Read), vec![holds::probe(flavor)]).await?.rows.is_empty();
        if is_needed && !is_there {
            let remedy = "holds need the table coalescer_holds; create it as docs/holds.md shows";
            session
                .execute(Some(Mode::Write), holds::create(flavor))
                .await
                .map_err(|it| it.context(remedy))?;
        }
        Ok(usage.note(is_there || is_needed, now))
    }

    /// `as_cases` is given for cases, and says whether the table of holds is there.
    async fn write_alike(
        &self,
        session: &mut D::Session,
        flushes: &[Flush],
        outcomes: &mut [Option<Outcome>],
        as_cases: Option<bool>,
    ) -> Result<()> {
        let mut names = BTreeSet::new();
        for flush in flushes.iter().filter(|_| as_cases.is_some()) {
            names.extend(flush.patch().members().map(|member| &*member.record.table));
        }
        if names.is_empty() {
            names.extend(flushes.first().map(|flush| &*flush.record().table));
        }
        let (mut tables, mut remembered) = (Vec::<(u64, Table)>::new(), Vec::new());
        for name in names {
            let node = self.mappings.node(name);
            if tables.iter().all(|it| it.0 != node) {
                let (table, mapped) = self.table(session, name).await?;
                remembered.extend(mapped.map(|mapped| (tables.len(), mapped)));
                tables.push((node, table));
            }
        }
        let mut all = Cases { mappings: &self.mappings, tables, has_holds: as_cases == Some(true) };
        let written =
            batch::write(session, (&all.tables[0].1, as_cases.map(|_| &all)), flushes, outcomes)
                .await;
        written.inspect_err(|_| remembered.iter().for_each(|it| Mapped::mark_stale(it.1)))?;
        // A refusal is final only under the tables' present definitions.
        let is_refused = |it: &Option<Outcome>| matches!(it, Some(Outcome::Rejected(_)));
        let (has_refusals, mut is_altered) = (outcomes.iter().any(is_refused), false);
        for (place, mapped) in remembered.into_iter().filter(|_| has_refusals) {
            let learned = learn(session, mapped).await;
            if learned.as_ref() != Ok(&all.tables[place].1.schema) {
                outcomes.iter_mut().filter(|it| is_refused(it)).for_each(|it| *it = None);
                (all.tables[place].1, is_altered) = (Table::mapped(learned?), true);
            }
        }
        if is_altered {
            batch::write(session, (&all.tables[0].1, as_cases.map(|_| &all)), flushes, outcomes)
                .await?;
        }
        Ok(())
    }
}
