//! Admission of a batch whole or not at all. It is merged by itself first, so that all is checked
//! before anything is changed.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
};

use super::{
    Core, Receipt, Submission,
    admit::Pass,
    records::{self, RecordHash},
    resend::Duplicate,
    room::Refusal,
};
use crate::{
    Error, Result,
    journal::Entry,
    model::{Patch, RecordId, Update},
};

/// A batch's updates to one record.
struct Merged {
    patch: Patch,
    updates: u32,
    first_index: usize,
}

/// What the batch would do.
#[derive(Default)]
struct Plan {
    records: BTreeMap<RecordId, Merged>,
    /// One for each item.
    duplicates: Vec<Option<Duplicate>>,
    new_ids: usize,
}

fn blame(index: usize, refusal: impl Into<Refusal>) -> Refusal {
    let Refusal { error, wait } = refusal.into();
    Refusal { error: error.context(format_args!("update {index} of the batch")), wait }
}

impl Core {
    /// On an error, nothing has changed and every item still waits.
    pub(super) fn admit_all(
        &mut self,
        submission: &mut Submission,
        pass: &mut Pass,
    ) -> Result<(), Refusal> {
        let plan = self.plan(submission, pass)?;
        let mut targets = Vec::new();
        for (record, Merged { patch, first_index, .. }) in &plan.records {
            let target = self.check_record(
                record,
                RecordHash::of(record),
                patch,
                patch.weight() as u64,
                pass,
            );
            targets.push(target.map_err(|refusal| blame(*first_index, refusal))?);
        }
        self.check_room(targets.iter(), plan.new_ids, pass)?;

        for ((record, Merged { patch, updates, .. }), target) in
            plan.records.into_iter().zip(targets)
        {
            self.staging
                .tail
                .push(pass.now.wall, &Entry::Update(Cow::Borrowed(&record), Cow::Borrowed(&patch)));
            self.merge(&target, &record, patch, updates, pass.now);
        }
        for (item, duplicate) in
            std::mem::take(&mut submission.waiting).into_iter().zip(plan.duplicates)
        {
            if let Some(duplicate) = duplicate {
                submission.results[item.index] = self.skip(&item, duplicate, submission, pass.now);
                continue;
            }
            self.note_accepted(&item, pass);
            submission.results[item.index] = Ok(Receipt::default());
            for Update { record, patch, .. } in
                item.update.pieces().filter(|_| submission.terms.wants_stored)
            {
                let slot = self.records.find(record);
                submission.claims.extend(self.claim(
                    slot,
                    item.index,
                    Some(records::fields(patch)),
                    None,
                ));
            }
        }
        Ok(())
    }

    fn plan(&self, submission: &Submission, pass: &Pass) -> Result<Plan, Refusal> {
        for (index, result) in submission.results.iter().enumerate() {
            if let Some(error) = result.as_ref().err().filter(|error| !error.is_full()) {
                return Err(blame(index, error.clone()));
            }
        }
        let mut plan = Plan::default();
        let mut ids = HashSet::new();
        for item in &submission.waiting {
            if item.update.patch.asks() {
                return Err(blame(
                    item.index,
                    Error::invalid("take and returning cannot be part of an atomic batch"),
                ));
            }
            let repeated = || item.ids().find(|id| ids.contains(id)).map(Duplicate::ById);
            let duplicate = self.find_duplicate(item, submission, pass)?.or_else(repeated);
            plan.duplicates.push(duplicate);
            if duplicate.is_some() {
                continue;
            }
            ids.extend(item.ids());
            for Update { record, patch, .. } in
                item.update.pieces().filter(|it| !it.patch.is_empty())
            {
                let empty = Merged { patch: Patch::default(), updates: 0, first_index: item.index };
                let merged = plan.records.entry(record.clone()).or_insert(empty);
                merged
                    .patch
                    .accepts(patch, pass.now.wall)
                    .map_err(|why| blame(item.index, Error::from(why)))?;
                merged.patch.merge(patch.clone(), pass.now.wall);
                merged.updates += 1;
            }
        }
        plan.new_ids = ids.len();
        Ok(plan)
    }
}
