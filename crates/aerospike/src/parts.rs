//! The cells of chunked values: each is a record of its own, in one set.

use aerospike::{
    BatchOperation, BatchWritePolicy, Bin, Bins, Expiration, Key, RecordExistsAction, ResultCode,
    Value as Stored, expressions as exp, operations,
};
use coalescer_model::{
    Error, Outcome, RecordId, Text,
    sink::{
        Snapshot, async_trait,
        cells::{Action, Cells, Edit, GRACE, NEVER},
    },
};
use coalescer_support::clock::wall_clock;

use crate::{AerospikeSink, PARTS_SET, cluster::Cluster, codes::Verdict, rewrite::expiration};

const STAMP: &str = "stamp";
const DATA: &str = "data";

fn unavailable(error: impl ToString) -> Outcome {
    Outcome::Unavailable(error.to_string())
}

impl AerospikeSink {
    /// The key of a cell, which starts with the digest of its record.
    fn cell_key(&self, record: &Key, name: &str) -> Result<Key, Outcome> {
        let digest = String::from_iter(record.digest().map(|byte| format!("{byte:02x}")));
        Key::new(&self.settings.namespace, PARTS_SET, format!("{digest}~{name}").into())
            .map_err(unavailable)
    }

    async fn locate(&self, record: &RecordId) -> Result<(&Cluster, Key), Outcome> {
        let located = async { Ok::<_, Error>((&**self.cluster().await?, self.key(record)?)) };
        located.await.map_err(unavailable)
    }

    fn row(&self, key: Key, action: &Action<'_>, allows_ttl: bool) -> BatchOperation {
        let now = wall_clock();
        let (expected, stamp, data, expires) = match action {
            Action::Create { stamp, data } => (None, Some(*stamp), Some(*data), now + GRACE),
            Action::Update { expected, stamp, data, expires } => {
                (Some(expected), Some(*stamp), *data, *expires)
            }
            Action::Remove { expected } => (Some(expected), None, None, NEVER),
        };
        let policy = BatchWritePolicy {
            record_exists_action: expected
                .map_or(RecordExistsAction::CreateOnly, |_| RecordExistsAction::UpdateOnly),
            filter_expression: expected.map(|expected| {
                exp::and(vec![
                    exp::ge(exp::int_bin(STAMP), exp::int_val(*expected.start())),
                    exp::le(exp::int_bin(STAMP), exp::int_val(*expected.end())),
                ])
            }),
            expiration: match expires == NEVER || !allows_ttl {
                true => Expiration::Never,
                false => expiration(expires, now),
            },
            ..self.settings.write.clone()
        };
        let put = |bin, value| operations::put(&Bin::new(bin, value));
        let first = stamp.map_or_else(operations::delete, |stamp| put(STAMP, Stored::Int(stamp)));
        let data = data.map(|data| put(DATA, Stored::Blob(data.into())));
        BatchOperation::write(&policy, key, Vec::from_iter([first].into_iter().chain(data)))
    }
}

/// Whether the cell was as the call took it to be.
fn is_done(verdict: Verdict) -> Result<bool, Outcome> {
    match verdict {
        Verdict::Done => Ok(true),
        Verdict::Mismatch(
            ResultCode::KeyNotFoundError | ResultCode::KeyExistsError | ResultCode::FilteredOut,
        ) => Ok(false),
        Verdict::Mismatch(code) => {
            Err(unavailable(format!("Aerospike: the set {PARTS_SET}: {code}")))
        }
        Verdict::Undecodable => Err(unavailable("Aerospike: an unreadable reply")),
        Verdict::Failed(outcome) => Err(outcome),
    }
}

#[async_trait]
impl Cells for AerospikeSink {
    async fn cells(
        &self,
        record: &RecordId,
        names: &[String],
    ) -> Result<Vec<Option<Vec<u8>>>, Outcome> {
        let (cluster, own) = self.locate(record).await?;
        let keys = names.iter().map(|name| self.cell_key(&own, name));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let wanted = Vec::from_iter(keys.iter().map(|key| (key, Bins::All)));
        let _turn = cluster.turn_for_parts().await;
        let answers = cluster.read(&self.settings.batch, &wanted).await;
        let data = |mut cell: aerospike::Record| match cell.bins.swap_remove(DATA) {
            Some(Stored::Blob(data)) => Some(data),
            _ => None,
        };
        answers
            .into_iter()
            .map(|(verdict, cell)| is_done(verdict).map(|_| cell.and_then(data)))
            .collect()
    }

    async fn edit(&self, record: &RecordId, edits: &[Edit<'_>]) -> Result<Vec<bool>, Outcome> {
        let (cluster, own) = self.locate(record).await?;
        let _turn = cluster.turn_for_parts().await;
        let allows_ttl = cluster.limits(|limits| limits.allows_ttl);
        let row = |edit: &Edit<'_>| {
            Ok(self.row(self.cell_key(&own, edit.name)?, &edit.action, allows_ttl))
        };
        let rows = edits.iter().map(row).collect::<Result<_, Outcome>>()?;
        let answers = cluster.send(&self.settings.batch, rows).await;
        answers.into_iter().map(|(verdict, _)| is_done(verdict)).collect()
    }

    async fn head(
        &self,
        record: &RecordId,
        fields: &[Text],
        _: &[u64],
    ) -> Result<Snapshot, Outcome> {
        let (cluster, key) = self.locate(record).await?;
        let names = fields.iter().map(Text::to_string);
        let bins = Bins::Some(names.chain([self.settings.section.fence_bin.clone()]).collect());
        let _turn = cluster.turn_for_parts().await;
        let answer = cluster.read(&self.settings.batch, &[(&key, bins)]).await.pop();
        Ok(self.found(answer.ok_or(Outcome::Busy)?)?.into_snapshot())
    }
}
