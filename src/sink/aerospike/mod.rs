//! Aerospike: a table is a set and a field is a bin. Each flush is one `operate` with its fence.

mod cluster;
mod codes;
#[cfg(feature = "cli")]
pub(crate) mod direct;
mod fence;
mod native;
mod number;
mod place;
mod rewrite;
mod settings;
mod value;

use std::collections::BTreeMap;

use aerospike::{
    BatchOperation, BatchPolicy, BatchReadPolicy, BatchWritePolicy, Bins, Expiration,
    RecordExistsAction, ResultCode, Value as Stored, expressions as exp,
};
use tokio::sync::OnceCell;

use self::{
    cluster::Cluster,
    codes::Verdict,
    rewrite::{Found, Rules},
    settings::Settings,
};
use super::{Flush, Outcome, Patch, Rejection, Sink, Snapshot, async_trait, support::failed};
use crate::{
    Config, Error, Key, RecordId, Result,
    clock::wall_clock,
    config::Table,
    model::{Expiry, Millis, Op},
};

const LONGEST_TTL_SECONDS: i64 = 315_360_000;
const LARGEST_RECORD: usize = 8 << 20;

pub struct AerospikeSink {
    settings: Settings,
    tables: BTreeMap<String, Table>,
    cluster: OnceCell<Cluster>,
}

/// The outcome of each flush of a batch, once it has one.
type Outcomes = [Option<Outcome>];

impl AerospikeSink {
    pub fn new(url: &str, config: &Config) -> Result<Self> {
        settings::warnings(config)
            .into_iter()
            .for_each(|warning| tracing::warn!("aerospike: {warning}"));
        Ok(Self {
            settings: Settings::new(url, config)?,
            tables: config.tables.clone(),
            cluster: OnceCell::new(),
        })
    }

    async fn cluster(&self) -> Result<&Cluster> {
        self.cluster.get_or_try_init(|| Cluster::connect(&self.settings)).await
    }

    fn key(&self, record: &RecordId) -> Result<aerospike::Key> {
        let key = match &record.key {
            Key::Int(number) => Stored::Int(*number),
            Key::Text(text) => Stored::String(text.to_string()),
            Key::Bytes(bytes) => Stored::Blob(bytes.to_vec()),
            composite => Stored::String(composite.to_string()),
        };
        aerospike::Key::new(&self.settings.namespace, &*record.table, key).map_err(Error::invalid)
    }

    fn policy(&self, record: &RecordId) -> BatchWritePolicy {
        let send_key = self.tables.get(&*record.table).is_some_and(|table| table.send_key);
        BatchWritePolicy { send_key, ..self.settings.write.clone() }
    }

    /// The flush as a write without a read. The second try supposes the rarer cases: floats where
    /// integers are added, and no expiry where one is set only if there is none.
    fn native(
        &self,
        flush: &Flush,
        key: &aerospike::Key,
        is_second_try: bool,
        now: Millis,
    ) -> Option<BatchOperation> {
        let (patch, fence_bin) = (flush.patch(), &self.settings.section.fence_bin);
        if patch.delete || patch.is_empty() || patch.is_expired(now) || patch.has_lapsed(now) {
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
        policy.filter_expression = Some(filter);
        Some(BatchOperation::write(&policy, key.clone(), operations))
    }

    async fn send(
        cluster: &Cluster,
        policy: &BatchPolicy,
        mut rows: Vec<BatchOperation>,
    ) -> impl Iterator<Item = (Verdict, Option<aerospike::Record>)> + use<> {
        let error = if rows.is_empty() {
            None
        } else {
            cluster.client.batch(policy, &mut rows).await.err()
        };
        rows.into_iter().map(move |mut row| (codes::judge(&row, error.as_ref()), row.take_record()))
    }

    async fn write_natively(
        &self,
        cluster: &Cluster,
        flushes: &[(&Flush, aerospike::Key)],
        outcomes: &mut Outcomes,
        is_second_try: bool,
    ) {
        let now = wall_clock();
        let open = flushes.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_none());
        let (rows, sent): (Vec<_>, Vec<_>) = open
            .filter_map(|((flush, key), outcome)| {
                Some((self.native(flush, key, is_second_try, now)?, (flush, outcome)))
            })
            .unzip();
        for ((verdict, record), (flush, outcome)) in
            Self::send(cluster, &self.settings.batch, rows).await.zip(sent)
        {
            let size = |name| match record.as_ref()?.bins.get(name)? {
                Stored::Int(size) => Some(*size as u64),
                _ => None,
            };
            if let Some(bytes) = size(native::BYTES) {
                flush.report_size(bytes, size(native::MEMBERS).unwrap_or(0));
            }
            *outcome = match verdict {
                Verdict::Done => Some(Outcome::Applied),
                // Also a resend, which the read will tell from a failed guard.
                Verdict::Mismatch(_) => None,
                Verdict::Failed(outcome) => Some(outcome),
            };
        }
    }

    fn found(
        &self,
        (verdict, record): (Verdict, Option<aerospike::Record>),
    ) -> Result<Found, Outcome> {
        match verdict {
            Verdict::Done => {
                Found::new(record, &self.settings.section.fence_bin).map_err(Outcome::Rejected)
            }
            Verdict::Mismatch(ResultCode::KeyNotFoundError) => Ok(Found::default()),
            Verdict::Mismatch(code) => Err(Outcome::Unavailable(format!("Aerospike: {code:?}"))),
            Verdict::Failed(Outcome::InDoubt(why)) => Err(Outcome::Unavailable(why)),
            Verdict::Failed(outcome) => Err(outcome),
        }
    }

    async fn rewrite(
        &self,
        cluster: &Cluster,
        flushes: &[(&Flush, aerospike::Key)],
        outcomes: &mut Outcomes,
    ) {
        let open =
            Vec::from_iter(flushes.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_none()));
        // A delete needs the fence alone, and so also clears a record that cannot be decoded.
        let bins = |flush: &Flush| {
            if flush.patch().delete {
                Bins::Some(vec![self.settings.section.fence_bin.clone()])
            } else {
                Bins::All
            }
        };
        let reads = open.iter().map(|((flush, key), _)| read(key.clone(), bins(flush))).collect();
        let (mut rows, mut sent) = (Vec::new(), Vec::new());
        for (read, ((flush, key), outcome)) in
            Self::send(cluster, &self.settings.batch, reads).await.zip(open)
        {
            let plain_delete =
                self.tables.get(&*flush.record().table).is_some_and(|table| table.plain_delete);
            let rules = Rules {
                fence_bin: &self.settings.section.fence_bin,
                plain_delete,
                allows_ttl: cluster.allows_ttl,
            };
            let mut policy = self.policy(flush.record());
            let plan = self.found(read).and_then(|found| {
                found.rewrite(flush, &rules, &mut policy, wall_clock()).map_err(Outcome::Rejected)
            });
            let (operations, planned) = plan.unwrap_or_else(|failure| (Vec::new(), failure));
            *outcome = Some(planned);
            if !operations.is_empty() {
                rows.push(BatchOperation::write(&policy, key.clone(), operations));
                sent.push(outcome);
            }
        }
        for ((verdict, _), outcome) in
            Self::send(cluster, &self.settings.batch, rows).await.zip(sent)
        {
            *outcome = Some(match verdict {
                Verdict::Done => continue,
                Verdict::Mismatch(ResultCode::ParameterError) => Outcome::Rejected(Rejection::new(
                    "Aerospike takes no record with this many bins or this nesting",
                )),
                // Someone else wrote the record after the read.
                Verdict::Mismatch(_) => Outcome::Busy,
                Verdict::Failed(failure) => failure,
            });
        }
    }

    /// Refuses what the namespace cannot hold, as far as it is known.
    fn check_limits(&self, patch: &Patch) -> Result<(), Rejection> {
        let cluster = self.cluster.get();
        if let Expiry::At(deadline) | Expiry::IfNone(deadline) = patch.expiry {
            let seconds = deadline.saturating_sub(wall_clock()) / 1000;
            if seconds > LONGEST_TTL_SECONDS {
                return Err(Rejection::new("Aerospike keeps no expiry beyond ten years"));
            }
            if seconds >= 0 && cluster.is_some_and(|cluster| !cluster.allows_ttl) {
                return Err(Rejection::new("the namespace allows no expiry; set its nsup-period"));
            }
        }
        let limit = cluster.and_then(|cluster| cluster.max_record_bytes).unwrap_or(LARGEST_RECORD);
        let mut bytes = 0;
        if patch.weight() > limit {
            patch.each_op(|_, op| match op {
                Op::Set(value) | Op::SetIfAbsent(value) => bytes += value::least_bytes(value),
                Op::Append(items, _) => {
                    bytes += items.iter().map(value::least_bytes).sum::<usize>()
                }
                Op::Add(members) => {
                    bytes +=
                        members.into_iter().map(|it| value::least_bytes(&it.into())).sum::<usize>()
                }
                _ => {}
            });
        }
        if bytes > limit {
            let why = Rejection::new(format_args!(
                "{bytes} bytes do not fit a record, which holds {limit}"
            ));
            return Err(patch.sole_field().into_iter().fold(why, Rejection::at));
        }
        Ok(())
    }
}

fn read(key: aerospike::Key, bins: Bins) -> BatchOperation {
    BatchOperation::read(&BatchReadPolicy::default(), key, bins)
}

#[async_trait]
impl Sink for AerospikeSink {
    fn name(&self) -> String {
        self.settings.name.clone()
    }

    async fn write(&self, flushes: &[Flush]) -> Vec<Outcome> {
        let keyed = flushes
            .iter()
            .map(|flush| Ok((flush, self.key(flush.record())?)))
            .collect::<Result<Vec<_>>>();
        let (cluster, keyed) = match (self.cluster().await, keyed) {
            (Ok(cluster), Ok(keyed)) => (cluster, keyed),
            (Err(error), _) | (_, Err(error)) => return failed(&error, flushes),
        };
        cluster
            .refreshes(&self.settings.namespace)
            .into_iter()
            .for_each(|task| drop(tokio::spawn(task)));
        // What was accepted while the limits were unknown may be past them.
        let lacks_ttl = |flush: &Flush| !cluster.allows_ttl && flush.patch().expiry != Expiry::Keep;
        let beyond = |flush: &Flush| {
            lacks_ttl(flush).then(|| self.check_limits(flush.patch()).err())?.map(Outcome::Rejected)
        };
        let mut outcomes = Vec::from_iter(flushes.iter().map(beyond));
        self.write_natively(cluster, &keyed, &mut outcomes, false).await;
        self.write_natively(cluster, &keyed, &mut outcomes, true).await;
        self.rewrite(cluster, &keyed, &mut outcomes).await;
        outcomes.into_iter().flatten().collect()
    }

    async fn read(&self, record: &RecordId, _: &[u64]) -> Result<Snapshot> {
        let mut rows = Self::send(
            self.cluster().await?,
            &self.settings.read,
            vec![read(self.key(record)?, Bins::All)],
        )
        .await;
        match rows.next().map(|row| self.found(row)) {
            Some(Ok(found)) => Ok(found.into_snapshot()),
            Some(Err(Outcome::Rejected(why))) => Err(why.into()),
            Some(Err(Outcome::Unavailable(why))) => Err(Error::unavailable(why)),
            _ => Err(Error::unavailable("Aerospike: the record is busy")),
        }
    }

    async fn check(&self) -> Result<()> {
        self.cluster().await.map(drop)
    }

    fn prepare(&self, record: &mut RecordId, patch: &mut Patch) -> Result<(), Rejection> {
        if record.table.len() > 63 || record.table.bytes().any(|byte| b"\0:;".contains(&byte)) {
            return Err(Rejection::new(
                "table: a set's name has at most 63 bytes, and no colon, semicolon or NUL",
            ));
        }
        if let Key::Composite(_) = record.key {
            record.key = record.key.to_string().into();
        }
        patch.fields.try_for_each(|name, _| {
            let why = match &*name.to_text() {
                bin if bin == self.settings.section.fence_bin => "the fence has this name",
                bin if !(1..=15).contains(&bin.len()) || bin.contains('\0') => {
                    "a bin's name has 1 to 15 bytes, and no NUL"
                }
                _ => return Ok(()),
            };
            Err(Rejection::new(why).at(name.clone()))
        })?;
        self.check_limits(patch)
    }

    fn node(&self, record: &RecordId) -> u64 {
        self.cluster
            .get()
            .zip(self.key(record).ok())
            .map_or(0, |(cluster, key)| cluster.master(&key))
    }
}
