//! The state that callers, the journal's thread and the flush task share, and how they wake one another.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, watch};

use super::{Scheduler, meters::Meters};
use crate::{
    Error, ErrorKind, Result,
    buffer::{Buffer, Micros, Now, Stats, micros},
    clock::wall_clock,
    journal::Position,
    sink::Sink,
};

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Now {
        Now { wall: wall_clock(), steady: micros(self.0.elapsed()) }
    }

    pub fn instant(self, steady: Micros) -> Instant {
        self.0 + Duration::from_micros(steady)
    }
}

pub struct Core {
    pub buffer: Buffer,
    pub scheduler: Scheduler,
    /// Calls that wait for the staged group to be durable.
    pub callers: usize,
    /// While the journal's thread sleeps: how many such calls it waits for.
    pub(super) writer_awaits: Option<usize>,
    /// When the flush task wakes by itself.
    pub(super) alarm: Micros,
    pub is_stopping: bool,
}

impl Core {
    /// A group this large gains little from more callers, and its sync can overlap their work.
    const LARGE_GROUP: usize = 16 << 10;

    pub(super) fn is_group_ready(&self, callers: usize) -> bool {
        self.is_stopping
            || self.buffer.tail.len() > Self::LARGE_GROUP
            || self.callers >= callers && self.buffer.has_group()
    }
}

#[derive(Clone, Default)]
pub struct Progress {
    pub synced: Position,
    pub fault: Option<Error>,
    pub has_stopped: bool,
}

pub struct Shared {
    pub(super) core: Mutex<Core>,
    pub(super) wake_writer: Condvar,
    pub(super) wake_driver: Notify,
    pub(super) progress: watch::Sender<Progress>,
    /// Signalled whenever a cap may have eased or a flush has ended.
    pub changed: Notify,
    pub sink: Arc<dyn Sink>,
    pub meters: Meters,
    pub clock: Clock,
    pub store_timeout: Duration,
}

impl Shared {
    pub fn new(
        buffer: Buffer,
        scheduler: Scheduler,
        sink: Arc<dyn Sink>,
        clock: Clock,
        store_timeout: Duration,
    ) -> Self {
        let progress = Progress { synced: buffer.tail.position(), ..Progress::default() };
        let meters = Meters::new(&buffer.settings.monitor);
        let core = Core {
            buffer,
            scheduler,
            callers: 0,
            writer_awaits: None,
            alarm: 0,
            is_stopping: false,
        };
        Self {
            core: Mutex::new(core),
            wake_writer: Condvar::new(),
            wake_driver: Notify::new(),
            progress: watch::Sender::new(progress),
            changed: Notify::new(),
            meters,
            sink,
            clock,
            store_timeout,
        }
    }

    /// Runs `change` under the lock, then wakes whoever has work because of it.
    pub fn with<T>(&self, change: impl FnOnce(&mut Core, Now) -> T) -> T {
        let mut core = self.core.lock();
        let output = change(&mut core, self.clock.now());
        let wakes_writer = core.writer_awaits.is_some_and(|callers| core.is_group_ready(callers));
        let wakes_driver = core.buffer.next_due().is_some_and(|due| due < core.alarm);
        if wakes_writer {
            core.writer_awaits = None;
        }
        if wakes_driver {
            core.alarm = 0;
        }
        drop(core);
        if wakes_writer {
            self.wake_writer.notify_one();
        }
        if wakes_driver {
            self.wake_driver.notify_one();
        }
        output
    }

    pub fn stats(&self) -> Stats {
        self.with(|core, now| {
            let mut stats = core.buffer.stats(now);
            core.scheduler.report(&mut stats);
            stats
        })
    }

    /// Brings the counters and gauges up to date.
    pub fn publish(&self) -> Stats {
        let stats = self.stats();
        self.meters.publish(&stats);
        stats
    }

    /// Waits until the journal has synced this position, or has failed to.
    pub async fn durable(&self, position: Position) -> Result<()> {
        let has_answer =
            |now: &Progress| now.synced >= position || now.fault.is_some() || now.has_stopped;
        let cause = match self.progress.subscribe().wait_for(has_answer).await {
            Ok(progress) if progress.synced >= position => return Ok(()),
            Ok(progress) => progress.fault.clone(),
            Err(_) => None,
        };
        let cause = cause.unwrap_or_else(Error::closed);
        Err(Error::new(
            ErrorKind::InDoubt,
            format_args!("not acknowledged, but may still be stored: {cause}"),
        ))
    }

    /// Waits until the journal's thread has ended and the directory is free.
    pub async fn stopped(&self) {
        let _ = self.progress.subscribe().wait_for(|progress| progress.has_stopped).await;
    }
}
