//! Results ahead of the journal's sync, for a front end that holds its replies back until then.

use std::time::Instant;

use coalescer_core::{Receipt, journal::GroupNumber};
use coalescer_model::Result;

use super::{Ack, Coalescer, write::Admitted};

/// What has to be durable before the results that were taken early may be told.
#[derive(Default)]
pub struct Unsynced(Option<(GroupNumber, Instant)>);

#[doc(hidden)]
impl Coalescer {
    /// Waits only where the store has to answer.
    pub async fn results(
        &self,
        admitted: Admitted,
        unsynced: &mut Unsynced,
    ) -> Vec<Result<Receipt>> {
        if !admitted.submission.claims.is_empty() {
            return self.acknowledge(admitted).await;
        }
        let Admitted { submission, started, .. } = admitted;
        if submission.results.iter().any(Result::is_ok) {
            unsynced.0 = Some((submission.position, unsynced.0.map_or(started, |it| it.1)));
        }
        submission.results
    }

    pub async fn sync(&self, unsynced: &mut Unsynced) -> Result<()> {
        let Some((position, started)) = unsynced.0 else { return Ok(()) };
        self.engine().durable(position).await?;
        unsynced.0 = None;
        self.engine().host.meters.acks[Ack::Durable as usize].record(started.elapsed());
        Ok(())
    }
}
