//! Calls of many records that fit the server's limit, and in which no record fails another.

use aerospike::{BatchOperation, BatchPolicy, BatchReadPolicy, Bins, Key, Record, ResultCode};
use coalescer_model::Outcome;

use crate::{
    cluster::Cluster,
    codes::{self, Verdict},
};

pub type Answer = (Verdict, Option<Record>);

impl Cluster {
    /// Answers for each row, in order.
    pub async fn send(&self, policy: &BatchPolicy, mut rows: Vec<BatchOperation>) -> Vec<Answer> {
        let total = rows.len();
        let mut answers = Vec::with_capacity(total);
        for chunk in rows.chunks_mut(self.limits(|limits| limits.batch_rows)) {
            let error = self.client.batch(policy, chunk).await.err();
            let verdicts = codes::judge_all(chunk, error.as_ref());
            if chunk
                .iter()
                .any(|row| row.result_code() == Some(ResultCode::BatchMaxRequestsExceeded))
            {
                self.relearn().await;
            }
            // Each further call to a silent node would take a whole timeout.
            let is_down = error.is_some()
                && verdicts.iter().all(|verdict| {
                    matches!(
                        verdict,
                        Verdict::Failed(Outcome::InDoubt(_) | Outcome::Unavailable(_))
                    )
                });
            answers.extend(
                verdicts.into_iter().zip(chunk.iter_mut().map(BatchOperation::take_record)),
            );
            if let Some(error) = error.filter(|_| is_down) {
                let unsent =
                    || (Verdict::Failed(Outcome::Unavailable(codes::describe(&error))), None);
                answers.resize_with(total, unsent);
                break;
            }
        }
        answers
    }

    /// The client gives up on a reply at the first record that it cannot decode. So those that it
    /// did not get to are read again in halves, until that record is alone.
    pub async fn read(&self, policy: &BatchPolicy, wanted: &[(&Key, Bins)]) -> Vec<Answer> {
        let mut answers = Vec::from_iter(wanted.iter().map(|_| (Verdict::Undecodable, None)));
        let mut groups = vec![Vec::from_iter(0..wanted.len())];
        while let Some(group) = groups.pop() {
            let rows = group.iter().map(|&place| {
                let (key, bins) = &wanted[place];
                BatchOperation::read(&BatchReadPolicy::default(), (*key).clone(), bins.clone())
            });
            let mut again = Vec::new();
            for (&place, answer) in group.iter().zip(self.send(policy, rows.collect()).await) {
                match answer {
                    (Verdict::Undecodable, _) if group.len() > 1 => again.push(place),
                    answer => answers[place] = answer,
                }
            }
            groups.extend(again.chunks(again.len().div_ceil(2).max(1)).map(Vec::from));
        }
        answers
    }
}
