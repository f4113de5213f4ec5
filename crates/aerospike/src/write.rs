//! A batch's way to Aerospike: without a read where that works, and else with one.

use aerospike::{
    BatchOperation, Bins, Expiration, Key, RecordExistsAction, ResultCode, Value as Stored,
    expressions as exp,
};
use coalescer_model::{Expiry, Flush, Outcome, Rejection, Result};
use coalescer_support::clock::wall_clock;

use crate::{
    AerospikeSink,
    batch::Answer,
    cluster::Cluster,
    codes::Verdict,
    counters::Counters,
    fence, holds, native, place,
    rewrite::{self, Found, Rules},
};

struct Job<'a> {
    flush: &'a Flush,
    key: Key,
    outcome: Option<Outcome>,
}

impl AerospikeSink {
    pub(super) async fn write_all(&self, flushes: &[Flush]) -> Result<Vec<Outcome>> {
        let job = |flush| Ok(Job { flush, key: self.key(Flush::record(flush))?, outcome: None });
        let mut jobs = flushes.iter().map(job).collect::<Result<Vec<_>>>()?;
        let cluster = self.cluster().await?;
        cluster.refresh_in_background();
        reject_expiries(cluster, &mut jobs).await;
        let now = wall_clock();
        let mut counters = Counters::new(&self.settings.section.fence_bin, flushes, now);
        let first = |job: &Job<'_>| {
            if job.flush.may_come_late(now) {
                return self.native(job, false);
            }
            let counted = counters.write(job.flush, &job.key, || self.policy(job.flush.record()));
            counted.or_else(|| self.native(job, false))
        };
        self.write_natively(cluster, &mut jobs, first).await;
        self.write_natively(cluster, &mut jobs, |job| self.native(job, true)).await;
        self.rewrite(cluster, &mut jobs).await;
        Ok(jobs.into_iter().filter_map(|job| job.outcome).collect())
    }

    /// The flush as a write without a read. The second try supposes the rarer cases: floats where
    /// integers are added, and no expiry where one is set only if there is none.
    fn native(
        &self,
        Job { flush, key, .. }: &Job<'_>,
        is_second_try: bool,
    ) -> Option<BatchOperation> {
        let now = wall_clock();
        let (patch, fence_bin) = (flush.patch(), &self.settings.section.fence_bin);
        let needs_read =
            patch.delete || patch.is_judged() || patch.is_empty() || flush.is_unfenced();
        if needs_read || patch.is_expired(now) || patch.has_lapsed(now) {
            return None;
        }
        let meets_floats = is_second_try || matches!(patch.expiry, Expiry::IfNone(_));
        let mut operations = native::operations(patch, meets_floats)?;
        operations.extend(fence::advance(fence_bin, flush.id(), now));
        let (mut policy, mut filter) =
            (self.policy(flush.record()), fence::admits(fence_bin, flush.id()));
        let has_no_expiry = || place::equals(exp::void_time(), -1);
        match patch.expiry {
            Expiry::Keep => {}
            Expiry::Never => policy.expiration = Expiration::Never,
            Expiry::At(deadline) => policy.expiration = rewrite::expiration(deadline, now),
            Expiry::IfNone(deadline) if is_second_try => {
                policy.expiration = rewrite::expiration(deadline, now);
                filter = exp::and(vec![filter, has_no_expiry()]);
            }
            Expiry::IfNone(_) => {
                policy.record_exists_action = RecordExistsAction::UpdateOnly;
                filter = exp::and(vec![filter, exp::not(has_no_expiry())]);
            }
        }
        if flush.may_come_late(now) {
            policy.record_exists_action = RecordExistsAction::UpdateOnly;
        }
        policy.filter_expression = Some(filter);
        Some(BatchOperation::write(&policy, key.clone(), operations))
    }

    async fn write_natively(
        &self,
        cluster: &Cluster,
        jobs: &mut [Job<'_>],
        mut row: impl FnMut(&Job<'_>) -> Option<BatchOperation>,
    ) {
        let open = jobs.iter_mut().filter(|job| job.outcome.is_none());
        let (rows, sent): (Vec<_>, Vec<_>) = open.filter_map(|job| Some((row(job)?, job))).unzip();
        let answers = cluster.send(&self.settings.batch, rows).await;
        for ((verdict, record), job) in answers.into_iter().zip(sent) {
            let size = |name| match record.as_ref()?.bins.get(name)? {
                Stored::Int(size) => Some(*size as u64),
                _ => None,
            };
            if let Some(bytes) = size(native::BYTES) {
                job.flush.report_size(bytes, size(native::MEMBERS).unwrap_or(0));
            }
            if let (Verdict::Done, Some(record), Expiry::IfNone(_)) =
                (&verdict, &record, job.flush.patch().expiry)
            {
                job.flush.report_deadline(rewrite::expires(record));
            }
            job.outcome = match verdict {
                Verdict::Done => Some(Outcome::Applied),
                // Also a resend, which the read will tell from a failed guard.
                Verdict::Mismatch(_) | Verdict::Undecodable => None,
                Verdict::Failed(outcome) => Some(outcome),
            };
        }
    }

    pub(super) fn found(&self, (verdict, record): Answer) -> Result<Found, Outcome> {
        match verdict {
            Verdict::Done => {
                Found::new(record, &self.settings.section.fence_bin).map_err(Outcome::Rejected)
            }
            Verdict::Undecodable => Err(Outcome::Rejected(Rejection::new(
                "a bin holds what Aerospike's Rust client cannot decode, such as text that is not \
                 UTF-8; set or unset that field",
            ))),
            Verdict::Mismatch(ResultCode::KeyNotFoundError) => Ok(Found::default()),
            Verdict::Mismatch(code) => Err(Outcome::Unavailable(format!("Aerospike: {code}"))),
            Verdict::Failed(Outcome::InDoubt(why)) => Err(Outcome::Unavailable(why)),
            Verdict::Failed(outcome) => Err(outcome),
        }
    }

    /// Reads each record. Of one that cannot be decoded, it reads only what the flush depends on.
    async fn find(&self, cluster: &Cluster, jobs: &[&mut Job<'_>]) -> Vec<Result<Found, Outcome>> {
        let fence_bin = &self.settings.section.fence_bin;
        let needed = |flush: &Flush| {
            let patch = flush.patch();
            let names = rewrite::inputs(patch).into_iter().map(|name| name.to_text().to_string());
            Bins::Some(names.chain([fence_bin.clone(), holds::BIN.into()]).collect())
        };
        let wanted = Vec::from_iter(jobs.iter().map(|job| {
            (&job.key, if job.flush.patch().delete { needed(job.flush) } else { Bins::All })
        }));
        let mut found = Vec::with_capacity(jobs.len());
        for (answer, job) in cluster.read(&self.settings.batch, &wanted).await.into_iter().zip(jobs)
        {
            if !matches!(answer.0, Verdict::Undecodable) {
                found.push(self.found(answer));
                continue;
            }
            let part = cluster.read(&self.settings.batch, &[(&job.key, needed(job.flush))]).await;
            let with_rest = |part: Found| part.with_unread_bins(job.flush.patch(), fence_bin);
            found.extend(part.into_iter().map(|answer| self.found(answer).map(with_rest)));
        }
        found
    }

    async fn rewrite(&self, cluster: &Cluster, jobs: &mut [Job<'_>]) {
        let open = Vec::from_iter(jobs.iter_mut().filter(|job| job.outcome.is_none()));
        let (mut rows, mut sent) = (Vec::new(), Vec::new());
        let decide = |(found, job): (Result<Found, _>, &&mut Job<'_>)| {
            found.and_then(|it| Ok((it.decide(job.flush, self.usage.terms(wall_clock()))?, it)))
        };
        let found =
            Vec::from_iter(self.find(cluster, &open).await.into_iter().zip(&open).map(decide));
        let dues = found.iter().zip(&open).filter_map(|(found, job)| {
            Some((job.flush.record().clone(), found.as_ref().ok()?.0.as_ref()?.new_due?))
        });
        let dues = Vec::from_iter(dues);
        if !dues.is_empty() {
            self.usage.note(true, 0);
        }
        let listed = self.agenda.add(self, &dues).await;
        for (found, job) in found.into_iter().zip(open) {
            let table = self.tables.get(&*job.flush.record().table);
            let rules = Rules {
                fence_bin: &self.settings.section.fence_bin,
                plain_delete: job.flush.is_unfenced()
                    || table.is_some_and(|table| table.plain_delete),
                allows_ttl: cluster.limits(|limits| limits.allows_ttl),
            };
            let mut policy = self.policy(job.flush.record());
            let plan = found.and_then(|(case, found)| {
                if case.as_ref().is_some_and(|it| it.new_due.is_some()) {
                    listed.clone().map_err(|error| Outcome::Unavailable(error.to_string()))?;
                }
                let plan = found.rewrite((job.flush, case), &rules, &mut policy, wall_clock());
                plan.map_err(Outcome::Rejected)
            });
            let (operations, planned) = plan.unwrap_or_else(|failure| (Vec::new(), failure));
            job.outcome = Some(planned);
            if !operations.is_empty() {
                rows.push(BatchOperation::write(&policy, job.key.clone(), operations));
                sent.push(job);
            }
        }
        let answers = cluster.send(&self.settings.batch, rows).await;
        for ((verdict, _), job) in answers.into_iter().zip(sent) {
            job.outcome = Some(match verdict {
                Verdict::Done => continue,
                Verdict::Mismatch(ResultCode::ParameterError) => explain(cluster, job.flush).await,
                // Only a change that was left to the server has a guard.
                Verdict::Mismatch(ResultCode::OpNotApplicable | ResultCode::BinTypeError) => {
                    Outcome::Rejected(Rejection::new(rewrite::FOREIGN_TYPE))
                }
                // Someone else wrote the record after the read.
                Verdict::Mismatch(_) => Outcome::Busy,
                Verdict::Undecodable => Outcome::InDoubt("Aerospike: an unreadable reply".into()),
                Verdict::Failed(failure) => failure,
            });
        }
    }
}

/// An expiry may have been accepted while the limits were unknown, or were others.
async fn reject_expiries(cluster: &Cluster, jobs: &mut [Job<'_>]) {
    let refusal = |flush: &Flush| {
        cluster
            .limits(|it| flush.patch().pieces().try_for_each(|piece| it.check_expiry(piece)))
            .err()
    };
    if jobs.iter().any(|job| refusal(job.flush).is_some()) {
        cluster.relearn().await;
        jobs.iter_mut().for_each(|job| job.outcome = refusal(job.flush).map(Outcome::Rejected));
    }
}

/// The server has one code for a set too many and for a record of the wrong shape.
async fn explain(cluster: &Cluster, flush: &Flush) -> Outcome {
    let check = || cluster.limits(|limits| limits.check_set(&flush.record().table));
    if check().is_ok() && !cluster.relearn_sets().await {
        return Outcome::Unavailable("Aerospike: no node tells its sets".into());
    }
    match check() {
        // No late copy can apply either, since a node keeps a set's name until it restarts.
        Err(_) if flush.cancels().is_some() => Outcome::Applied,
        Err(why) => Outcome::Rejected(why),
        Ok(()) => Outcome::Rejected(Rejection::new(
            "Aerospike takes no record with this many bins or this nesting",
        )),
    }
}
