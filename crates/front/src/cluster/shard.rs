//! A shard, as this instance has it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_engine::Coalescer;
use coalescer_model::{Error, Result};
use parking_lot::Mutex;

/// After this long, what is accepted would likely end in doubt.
const STALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub enum Shard {
    #[default]
    Elsewhere,
    Waiting(Error),
    Serving(Coalescer, Stall),
}

impl Shard {
    pub(super) fn engine(&self) -> Option<Result<Coalescer>> {
        match self {
            Self::Elsewhere => None,
            Self::Waiting(why) => Some(Err(why.clone())),
            Self::Serving(_, stall) if stall.0.lock().is_some_and(|at| at.elapsed() > STALL) => {
                Some(Err(Error::unavailable("Kafka does not answer")))
            }
            Self::Serving(coalescer, _) => Some(Ok(coalescer.clone())),
        }
    }
}

/// Since when an append has been under way.
#[derive(Clone, Default)]
pub struct Stall(Arc<Mutex<Option<Instant>>>);

impl Stall {
    pub fn begin(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn end(&self) {
        *self.0.lock() = None;
    }
}
