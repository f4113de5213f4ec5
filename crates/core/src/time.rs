//! The time, which the core is told and never reads.

use std::time::Duration;

use coalescer_model::Millis;

/// Microseconds on a clock that never goes back.
pub type Micros = u64;

/// The time twice over: deadlines follow the wall clock, and windows a steady one.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Millis,
    pub steady: Micros,
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}
