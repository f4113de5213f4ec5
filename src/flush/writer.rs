//! The thread that writes and syncs the journal, one group at a time.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{Shared, shared::Core};
use crate::{
    Result,
    buffer::{Buffer, Now},
    journal::Log,
};

/// After this long without entries, an empty group proves the last one synced. Damage to that
/// one is then told from a torn write.
const QUIET: Duration = Duration::from_millis(50);
const REPAIR_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_LINGER: Duration = Duration::from_millis(2);

/// Writes a recovered buffer out as the journal's new base.
///
/// What recovery read may have been in the page cache alone. After this it is on disk.
pub fn write_base(buffer: &mut Buffer, log: &mut Log, now: Now, keep_old: bool) -> Result<()> {
    while let Some(mut group) = buffer.take_group(Vec::new(), now) {
        if log.write(&mut group)? {
            break;
        }
    }
    log.reclaim(keep_old)?;
    buffer.written(&Ok(true), log.size());
    Ok(())
}

/// Tells those who wait that the thread is gone, however it ends.
struct Farewell<'a>(&'a Shared);

impl Drop for Farewell<'_> {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.has_stopped = true);
    }
}

pub fn run_writer(shared: &Shared, log: Log) {
    let _farewell = Farewell(shared);
    // Declared second, so that the directory is unlocked before the farewell.
    let mut log = log;
    let (mut spare, mut needs_proof) = (Vec::new(), false);
    let mut core = shared.core.lock();
    loop {
        let has_entries = core.buffer.has_group() || {
            await_group(shared, &mut core, 0, needs_proof.then_some(QUIET));
            core.buffer.has_group()
        };
        let now = shared.clock.now();
        if !has_entries && needs_proof {
            core.buffer.tail.mark(now.wall);
        }
        let Some(mut group) = core.buffer.take_group(std::mem::take(&mut spare), now) else {
            if core.is_stopping { return } else { continue }
        };
        needs_proof = has_entries;
        let callers = std::mem::take(&mut core.callers);
        drop(core);

        let started = Instant::now();
        let mut outcome = log.write(&mut group);
        let took = started.elapsed();
        shared.meters.sync.record(took);
        // Counted before anyone is acknowledged: those who come later are the ones coming back.
        let waiting = shared.core.lock().callers;
        if outcome == Ok(true) {
            shared
                .progress
                .send_modify(|progress| (progress.synced, progress.fault) = (group.position, None));
            if group.ends_checkpoint {
                outcome = log.reclaim(false).map(|()| true);
            }
        }
        spare = group.bytes;

        core = shared.core.lock();
        core.buffer.written(&outcome, log.size());
        MutexGuard::unlocked(&mut core, || shared.changed.notify_waiters());
        if let Err(error) = outcome {
            let mut is_new = false;
            shared
                .progress
                .send_modify(|progress| is_new = progress.fault.replace(error.clone()).is_none());
            if is_new {
                tracing::error!(%error, "writes are refused until the journal can be written again");
            }
            if core.is_stopping {
                return;
            }
            let until = Instant::now() + REPAIR_PAUSE;
            while !core.is_stopping && Instant::now() < until {
                await_signal(shared, &mut core, usize::MAX, Some(until));
            }
        } else if callers > 0 {
            // Without this, callers that each await their own write split into two groups that
            // take turns, and each waits for two syncs.
            await_group(shared, &mut core, waiting + callers, Some((took / 2).min(LONGEST_LINGER)));
        }
    }
}

fn await_group(
    shared: &Shared,
    core: &mut MutexGuard<'_, Core>,
    callers: usize,
    limit: Option<Duration>,
) {
    if !core.is_group_ready(callers) {
        await_signal(shared, core, callers, limit.map(|limit| Instant::now() + limit));
    }
}

fn await_signal(
    shared: &Shared,
    core: &mut MutexGuard<'_, Core>,
    callers: usize,
    until: Option<Instant>,
) {
    core.writer_awaits = Some(callers);
    match until {
        Some(until) => _ = shared.wake_writer.wait_until(core, until),
        None => shared.wake_writer.wait(core),
    }
    core.writer_awaits = None;
}
