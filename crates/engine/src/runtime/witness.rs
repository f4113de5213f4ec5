//! Has each server show its fences before a call uses it.

use std::{sync::Arc, time::Duration};

use coalescer_core::{Core, fences::Purpose};
use coalescer_model::{
    Fence, RecordId, Result,
    sink::{Server, Snapshot},
};
use coalescer_support::{
    in_task,
    witness::{self, Check},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Engine, fetch::from_store};

/// How long a call waits for a repair, before it fails like any other in an outage.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(20);

/// One call's witness.
#[derive(Clone)]
pub struct Witness(Arc<Call>);

struct Call {
    engine: Arc<Engine>,
    purpose: Purpose,
    seen: Mutex<Seen>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// The generation in which it was first let through.
    passed_in: Option<u64>,
    /// A server that it could not use.
    refused: Option<u64>,
}

impl Witness {
    pub fn new(engine: &Arc<Engine>, purpose: Purpose) -> Self {
        Self(Arc::new(Call { engine: engine.clone(), purpose, seen: Mutex::default() }))
    }

    pub async fn watch<T>(&self, call: impl Future<Output = T>) -> T {
        *self.0.seen.lock() = Seen::default();
        witness::with(Arc::new(self.clone()), call).await
    }

    /// Whether the call has used a server that may have been replaced since.
    pub fn is_outdated(&self, core: &mut Core) -> bool {
        self.0.seen.lock().passed_in.is_some_and(|it| it != core.witnessing().generation())
    }

    /// After a call that was refused a server, waits until it is worth another try. `since` is when
    /// the first began.
    pub async fn may_try_again(&self, since: Instant) -> bool {
        let (Call { engine, purpose, .. }, refused) = (&*self.0, self.0.seen.lock().refused);
        let Some(server) = refused else { return false };
        while since.elapsed() < PATIENCE {
            sleep(PAUSE).await;
            if engine.locked(|core| core.witnessing().obstacle(server, *purpose)).is_ok() {
                return true;
            }
        }
        false
    }

    fn note<T>(&self, server: Server, core: &mut Core, outcome: Result<T>) -> Result<T> {
        if core.witnessing().awaits_others() {
            self.0.engine.wake_others.notify_one();
        }
        let mut seen = self.0.seen.lock();
        match outcome {
            Ok(_) => _ = seen.passed_in.get_or_insert(core.witnessing().generation()),
            Err(_) => {
                seen.refused = Some(server.id);
                self.0.engine.wake_repair.notify_one();
            }
        }
        outcome
    }
}

impl witness::Witness for Witness {
    fn check(&self, server: Server, holds: &dyn Fn(u16) -> bool) -> Result<Option<Check>> {
        let expected = self.0.engine.with(|core, now| {
            let expected = core.witnessing().expectations((server, holds), self.0.purpose, now);
            self.note(server, core, expected)
        });
        let (Some(mut expected), this) = (expected?, self.clone()) else { return Ok(None) };
        let writers = expected.writers.iter().map(|it| (it.shard, it.writer)).collect();
        let finish = move |fence: &Fence, elsewhere: &[u64]| {
            expected.writers.retain(|it| !elsewhere.contains(&it.writer));
            this.0.engine.with(|core, now| {
                let compared = core.witnessing().compare(expected, fence, now);
                this.note(server, core, compared)
            })
        };
        Ok(Some(Check { writers, finish: Box::new(finish) }))
    }
}

impl Engine {
    /// For a caller's future, which may not be polled.
    pub(super) async fn read_in_task(
        self: &Arc<Self>,
        id: &RecordId,
        writers: &[u64],
        is_fresh: bool,
    ) -> Result<Snapshot> {
        let (this, id, writers) = (self.clone(), id.clone(), writers.to_vec());
        let read = async move { this.read_witnessed(&id, &writers, is_fresh).await };
        in_task(&self.host.runtime, read).await
    }

    /// Reads from a server that lacks none of this engine's flushes.
    pub(super) async fn read_witnessed(
        self: &Arc<Self>,
        id: &RecordId,
        writers: &[u64],
        is_fresh: bool,
    ) -> Result<Snapshot> {
        let read = || from_store(&self.host, id, writers, is_fresh);
        if !self.host.sink().is_witnessed() {
            return read().await;
        }
        let (witness, since) = (Witness::new(self, Purpose::Plain), Instant::now());
        let generation = || self.locked(|core| core.witnessing().generation());
        loop {
            let before = generation();
            match witness.watch(read()).await {
                Ok(snapshot) if generation() == before => return Ok(snapshot),
                Err(error) if !witness.may_try_again(since).await => return Err(error),
                _ => {}
            }
        }
    }
}
