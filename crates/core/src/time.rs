//! The time, which the core is told and never reads.

use std::time::Duration;

use coalescer_model::Millis;

/// Microseconds on a clock that never goes back.
pub type Micros = u64;

/// The time twice over: deadlines follow the wall clock, and windows a steady one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub wall: Millis,
    pub steady: Micros,
}

/// Leaves room for times before the start.
const STEADY_EPOCH: Millis = 1 << 40;

/// What has to age whatever the wall clock does is kept on the steady one. The journal needs the
/// wall's, since the steady clock starts anew with each process.
impl Now {
    #[inline]
    pub(crate) fn age_clock(self) -> Millis {
        STEADY_EPOCH + (self.steady / 1000) as Millis
    }

    pub(crate) fn to_wall(self, time: Millis) -> Millis {
        self.wall - (self.age_clock() - time)
    }

    /// A time in the future counts as now.
    pub(crate) fn to_age_clock(self, wall: Millis) -> Millis {
        self.age_clock() - self.wall.saturating_sub(wall).clamp(0, STEADY_EPOCH)
    }
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}

#[inline]
pub(crate) fn second(time: Millis) -> u32 {
    (time / 1000).clamp(0, u32::MAX.into()) as u32
}
