//! Shows the engine's witness the server that a session has reached.

use coalescer_model::{Fence, Result};
use coalescer_support::witness::{self, Check};

use super::dialect::{Failure, Session};

fn check(session: &impl Session) -> Result<Option<Check>> {
    session.server().map_or(Ok(None), |server| witness::check(server, &|_| true))
}

async fn finish(session: &mut impl Session, Check { writers, finish }: Check) -> Result<()> {
    let writers = Vec::from_iter(writers.iter().map(|&(_, writer)| writer as i64));
    let fence = if writers.is_empty() { Fence::default() } else { session.fence(&writers).await? };
    finish(&fence, &[])
}

/// Within a transaction.
pub async fn vet(session: &mut impl Session) -> Result<()> {
    let Some(check) = check(session)? else { return Ok(()) };
    finish(session, check).await
}

/// After a read, in a transaction of its own.
pub async fn vet_apart(session: &mut impl Session) -> Result<()> {
    let Some(check) = check(session)? else { return Ok(()) };
    session.open().await?;
    finish(session, check).await?;
    session.undo(&Failure::Raced).await
}
