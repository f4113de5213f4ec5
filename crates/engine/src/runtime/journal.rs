//! Writes and syncs the journal, one group at a time.
//!
//! One on the local disk has a thread, in which nothing here ever yields. A shard's is a task.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_core::journal::{Group, Log};
use coalescer_model::Result;

use super::{Engine, Vital};

/// After this long without entries, an empty group proves the last one synced. Damage to that
/// one is then told from a torn write.
const QUIET: Duration = Duration::from_millis(50);
/// How often an idle journal looks at its disk.
const LOOK: Duration = Duration::from_secs(1);
const REPAIR_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_LINGER: Duration = Duration::from_millis(2);
/// After a quicker sync, two groups that take turns do better than one that waits.
const QUICK_SYNC: Duration = Duration::from_micros(200);
const LONGEST_BUSY_LINGER: Duration = Duration::from_millis(15);

/// Tells those who wait that the thread is gone, however it ends.
struct Stopped<'a>(&'a Engine);

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.has_stopped = true);
        self.0.has_stopped.send_replace(true);
    }
}

pub async fn run(engine: Arc<Engine>, log: Box<dyn Log>) {
    let engine = &engine;
    let _stopped = Stopped(engine);
    let _vital = Vital(engine.clone(), "journal's thread");
    // Declared last, so that the log is free before anyone hears of the end.
    let mut log = log;
    let mut spare = Vec::new();
    let mut needs_proof = false;
    let (mut looked, has_disk) = (Instant::now(), !engine.log.can_be_taken_over);
    loop {
        sleep(engine, 0, needs_proof.then_some(QUIET).or(has_disk.then_some(LOOK))).await;
        if has_disk && looked.elapsed() >= LOOK {
            looked = Instant::now();
            log.look();
            log.reserve(engine.locked(|core| core.journaling().reserve(true)));
            engine.locked(|core| core.journaling().looked(log.usage()));
        }
        let (group, reserve, callers, is_stopping) = engine.with(|core, now| {
            let has_entries = core.journaling().has_group();
            if std::mem::replace(&mut needs_proof, has_entries) && !has_entries {
                core.journaling().mark(now);
            }
            let group = core.journaling().take_group(std::mem::take(&mut spare), now);
            let is_stopping = core.is_stopping();
            let reserve = core.journaling().reserve(is_stopping);
            (group, reserve, core.journaling().take_callers(), is_stopping)
        });
        log.reserve(reserve);
        let Some(mut group) = group else { if is_stopping { return } else { continue } };
        let started = Instant::now();
        let written = log.send(&mut group).await;
        let took = started.elapsed();
        engine.host.meters.sync.record(took);
        let linger = linger(engine, took, callers);
        match announce(engine, &mut *log, &group, written) {
            Err(_) if is_stopping => return,
            Err(_) => pause(engine).await,
            // Without this, callers that each await their own write split into two groups that
            // take turns, and each waits for two syncs.
            Ok(_) if let Some((count, limit)) = linger => sleep(engine, count, Some(limit)).await,
            Ok(_) => {}
        }
        spare = group.bytes;
    }
}

/// How many callers the next group is to wait for, and how long. Ask before any is acknowledged:
/// those who come later are the ones coming back.
fn linger(engine: &Engine, took: Duration, callers: usize) -> Option<(usize, Duration)> {
    // A busy log whose writes are dear waits longer, or they would take the processors from its callers.
    let busy = engine.log.linger_per_caller.saturating_mul(callers.try_into().unwrap_or(u32::MAX));
    let half = if took < QUICK_SYNC { Duration::ZERO } else { took / 2 };
    let limit = half.min(LONGEST_LINGER).max(busy.min(LONGEST_BUSY_LINGER));
    // A shard's part of their next updates may be smaller. One that waited for all would run out
    // its time, and every call that reaches it would wait that long.
    let returning = callers - if engine.log.shards > 1 { callers / 4 } else { 0 };
    (callers > 0 && !limit.is_zero())
        .then(|| (engine.core.lock().journaling().callers() + returning, limit))
}

/// Acknowledges the group's callers, or fails them, and tells the core.
fn announce(
    engine: &Engine,
    log: &mut dyn Log,
    group: &Group,
    mut outcome: Result<bool>,
) -> Result<bool> {
    if outcome == Ok(true) {
        engine.progress.send_modify(|progress| {
            progress.synced = group.position;
            progress.fault = None;
        });
        if group.ends_checkpoint {
            outcome = log.reclaim(group.replaces_events).map(|()| true);
        }
    }
    let usage = log.usage();
    engine.locked(|core| {
        core.journaling().written(group, &outcome, usage);
        if core.ids().wants_shelving() {
            engine.wake_shelf.notify_one();
        }
    });
    if let Err(error) = &outcome {
        if engine.progress.borrow().fault.is_none() {
            tracing::error!(%error, "writes are refused until the journal can be written again");
        }
        engine.progress.send_modify(|progress| progress.fault = Some(error.clone()));
    }
    outcome
}

/// Sleeps until there is a group with this many callers, or the limit has passed.
async fn sleep(engine: &Engine, callers: usize, limit: Option<Duration>) {
    {
        let mut core = engine.core.lock();
        if core.journaling().is_group_ready(callers) {
            return;
        }
        core.journaling().set_awaited(Some(callers));
        if !engine.log.can_be_taken_over {
            engine.wake_journal.wait_for(&mut core, limit.unwrap_or(LOOK));
            return core.journaling().set_awaited(None);
        }
    }
    let woken = engine.wake_journal_task.notified();
    match limit {
        Some(limit) => _ = tokio::time::timeout(limit, woken).await,
        None => woken.await,
    }
    engine.core.lock().journaling().set_awaited(None);
}

async fn pause(engine: &Engine) {
    let until = Instant::now() + REPAIR_PAUSE;
    while Instant::now() < until && !engine.core.lock().is_stopping() {
        match engine.log.can_be_taken_over {
            true => tokio::time::sleep(REPAIR_PAUSE / 50).await,
            false => std::thread::sleep(REPAIR_PAUSE / 50),
        }
    }
}
