//! The thread that writes and syncs the journal, one group at a time.

use std::time::{Duration, Instant};

use coalescer_core::journal::{Group, Log};
use coalescer_model::Result;

use super::{Engine, Vital};

/// After this long without entries, an empty group proves the last one synced. Damage to that
/// one is then told from a torn write.
const QUIET: Duration = Duration::from_millis(50);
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

pub fn run(engine: &std::sync::Arc<Engine>, log: Box<dyn Log>) {
    let _stopped = Stopped(engine);
    let _vital = Vital(engine.clone(), "journal's thread");
    // Declared last, so that the log is free before anyone hears of the end.
    let mut log = log;
    let mut spare = Vec::new();
    let mut needs_proof = false;
    loop {
        sleep(engine, 0, needs_proof.then_some(QUIET));
        let (group, callers, is_stopping) = engine.with(|core, now| {
            let has_entries = core.journaling().has_group();
            if std::mem::replace(&mut needs_proof, has_entries) && !has_entries {
                core.journaling().mark(now);
            }
            let group = core.journaling().take_group(std::mem::take(&mut spare), now);
            (group, core.journaling().take_callers(), core.is_stopping())
        });
        let Some(mut group) = group else { if is_stopping { return } else { continue } };
        let started = Instant::now();
        let written = log.write(&mut group);
        let took = started.elapsed();
        engine.host.meters.sync.record(took);
        // Counted before anyone is acknowledged: those who come later are the ones coming back.
        let waiting = engine.core.lock().journaling().callers();
        match announce(engine, &mut *log, &group, written) {
            Err(_) if is_stopping => return,
            Err(_) => pause(engine),
            // Without this, callers that each await their own write split into two groups that
            // take turns, and each waits for two syncs.
            Ok(_) if callers > 0 => {
                sleep(engine, waiting + callers, Some(linger(engine, took, callers)))
            }
            Ok(_) => {}
        }
        spare = group.bytes;
    }
}

/// A busy log whose writes are dear waits longer, or they would take the processors from its callers.
fn linger(engine: &Engine, took: Duration, callers: usize) -> Duration {
    let callers = u32::try_from(callers).unwrap_or(u32::MAX);
    let busy = engine.log.linger_per_caller.saturating_mul(callers).min(LONGEST_BUSY_LINGER);
    let half = if took < QUICK_SYNC { Duration::ZERO } else { took / 2 };
    half.min(LONGEST_LINGER).max(busy)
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
fn sleep(engine: &Engine, callers: usize, limit: Option<Duration>) {
    let mut core = engine.core.lock();
    if core.journaling().is_group_ready(callers) {
        return;
    }
    core.journaling().set_awaited(Some(callers));
    match limit {
        Some(limit) => _ = engine.wake_journal.wait_for(&mut core, limit),
        None => engine.wake_journal.wait(&mut core),
    }
    core.journaling().set_awaited(None);
}

fn pause(engine: &Engine) {
    let until = Instant::now() + REPAIR_PAUSE;
    while Instant::now() < until && !engine.core.lock().is_stopping() {
        std::thread::sleep(REPAIR_PAUSE / 50);
    }
}
