//! The optional cap on store writes per second: a bucket that holds a twentieth of a second.

use crate::Micros;

pub struct Rate {
    /// The time that one write uses up.
    cost: f64,
    burst: f64,
    /// When all writes so far are paid for.
    paid_until: f64,
}

impl Rate {
    pub fn new(per_second: u32) -> Self {
        let cost = 1e6 / f64::from(per_second);
        Self { cost, burst: cost * f64::from((per_second / 20).max(1)), paid_until: f64::MIN }
    }

    /// When the bucket is half full. Waiting for that keeps batches from shrinking to one record.
    pub fn opens_at(&self) -> Micros {
        (self.paid_until + (self.burst / 2.0).max(self.cost)).ceil() as Micros
    }

    pub fn available(&self, now: Micros) -> u32 {
        (((now as f64 - self.paid_until).min(self.burst) / self.cost) as u32).max(1)
    }

    pub fn spend(&mut self, writes: usize, now: Micros) {
        self.paid_until = self.paid_until.max(now as f64 - self.burst) + writes as f64 * self.cost;
    }
}
