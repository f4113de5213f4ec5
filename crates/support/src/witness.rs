//! How a sink has the engine check a server before it is used.
//!
//! The engine remembers which flushes each fence must hold, and a server that has gone back lacks
//! some. The witness travels with the task of a call, so it passes through any sink around another.

use std::sync::Arc;

use coalescer_model::{Fence, Result, sink::Server};

pub trait Witness: Send + Sync {
    /// What to ask of a server that `holds` these shards, if anything. An error forbids its use.
    fn check(&self, server: Server, holds: &dyn Fn(u16) -> bool) -> Result<Option<Check>>;
}

/// Takes the fence, and the writers whose part of it lies elsewhere after all.
pub type Finish = Box<dyn FnOnce(&Fence, &[u64]) -> Result<()> + Send>;

pub struct Check {
    /// Those whose fence is to be read, each after its shard. There may be none.
    pub writers: Vec<(u16, u64)>,
    pub finish: Finish,
}

tokio::task_local! {
    static WITNESS: Arc<dyn Witness>;
}

pub async fn with<T>(witness: Arc<dyn Witness>, call: impl Future<Output = T>) -> T {
    WITNESS.scope(witness, call).await
}

pub fn is_present() -> bool {
    WITNESS.try_with(|_| ()).is_ok()
}

pub fn check(server: Server, holds: &dyn Fn(u16) -> bool) -> Result<Option<Check>> {
    WITNESS.try_with(|witness| witness.check(server, holds)).unwrap_or(Ok(None))
}
