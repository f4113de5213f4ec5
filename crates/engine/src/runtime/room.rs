//! The task that tells the core of memory which others free, and reads what was left in the log.

use std::{sync::Arc, time::Duration};

use coalescer_core::Reread;
use coalescer_model::Result;
use coalescer_support::blocking_apart;
use tokio::time::{sleep, timeout};

use super::{Engine, Vital};

/// Memory comes free in many small pieces, and one look serves them all.
const PAUSE: Duration = Duration::from_millis(2);
/// Ids that are left in the log expire with time alone.
const RECHECK: Duration = Duration::from_secs(1);

/// Runs until it is aborted.
pub async fn run(vital: Vital) {
    let engine = &vital.0;
    loop {
        let freed = engine.host.memory.account.freed();
        let (awaits_memory, reread) =
            engine.with(|core, now| (core.view().awaits_memory(), core.replay().reread(now)));
        if let Some(reread) = reread {
            if let Err(error) = read(engine, reread).await {
                let error = error.context("what the start has left in the journal cannot be read");
                engine.locked(|core| core.replay().fail_reread(error));
                sleep(RECHECK).await;
            }
        } else if awaits_memory {
            let _ = timeout(RECHECK, freed).await;
            sleep(PAUSE).await;
        } else {
            drop(freed);
            engine.wake_room.notified().await;
        }
    }
}

async fn read(engine: &Arc<Engine>, reread: Reread) -> Result<()> {
    let (history, now) = (engine.history.clone(), engine.host.clock.now());
    let mut found = blocking_apart(move || reread.run(&*history, now)).await?;
    while engine.with(|core, now| core.replay().take_found(&mut found, now)) {
        // A failed write is followed by a checkpoint, which has what was taken.
        let _ = engine.journaled().await;
        tokio::task::yield_now().await;
    }
    Ok(())
}
