//! The core behind its lock, and who is woken after a change.

use coalescer_core::{Core, Now, Route, Submission, Wakes};
use coalescer_model::{Error, ErrorKind};

use super::Engine;

impl Engine {
    /// Runs `change` under the lock, then wakes whoever has work because of it.
    pub fn with<T>(&self, change: impl FnOnce(&mut Core, Now) -> T) -> T {
        let now = self.host.clock.now();
        self.locked(|core| change(core, now))
    }

    #[inline]
    pub(super) fn locked<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let (output, wakes) = self.step(|core| {
            core.join(&self.partitions);
            change(core)
        });
        self.wake(wakes);
        output
    }

    /// Merges what it can of the call beside other calls, and says whether that was all of it.
    pub(super) fn pass(&self, submission: &mut Submission, now: Now) -> bool {
        let Some(route) = Route::of(submission, now) else { return false };
        let (passage, wakes) = self.step(|core| {
            self.host.remapping.refuse_outdated(submission);
            core.enter(&self.partitions, submission, route)
        });
        let has_passed = passage.map(|passage| passage.run(submission)).is_some();
        // Only now, or those who wake would wait for this very call.
        self.wake(wakes);
        has_passed && !submission.is_held_back()
    }

    #[inline]
    fn step<T>(&self, change: impl FnOnce(&mut Core) -> T) -> (T, Wakes) {
        let mut core = self.core.lock();
        core.look_at_account();
        let step = Step(self, &mut core);
        let output = change(step.1);
        std::mem::forget(step);
        (output, core.wakes())
    }

    #[inline]
    fn wake(&self, wakes: Wakes) {
        if wakes.journal {
            self.wake_journal();
        }
        if wakes.driver {
            self.wake_driver.notify_one();
        }
        if wakes.memory {
            self.wake_room.notify_one();
        }
    }

    #[inline]
    fn wake_journal(&self) {
        match self.log.can_be_taken_over {
            true => self.wake_journal_task.notify_one(),
            false => _ = self.wake_journal.notify_one(),
        }
    }

    /// Whether some thread holds the core's lock at this instant, and then each partition's.
    pub fn locks(&self) -> Vec<bool> {
        [self.core.is_locked()].into_iter().chain(self.partitions.are_locked()).collect()
    }
}

/// Is dropped only in a panic under the lock, as when a user's sink is asked where a record lives.
struct Step<'a>(&'a Engine, &'a mut Core);

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let why = "the coalescer has failed: a panic broke off a change; open it again";
        let error = self.0.failure.get_or_init(|| Error::new(ErrorKind::Closed, why));
        self.1.spoil(error.clone());
        self.0.wake_journal();
    }
}
