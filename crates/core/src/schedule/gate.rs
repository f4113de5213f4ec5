//! How much one lane may send: a circuit breaker and an adaptive limit.
//!
//! *Busy* and *rejected* say nothing about the store's health, so they never open the breaker.

use std::collections::VecDeque;

use crate::Micros;

/// The breaker opens when `ERRORS` of the last `RECENT` batches have failed, within `ERROR_WINDOW`.
const ERRORS: usize = 5;
const RECENT: u64 = 10;
const ERROR_WINDOW: Micros = 120_000_000;
const FIRST_PAUSE: Micros = 100_000;
const LONGEST_PAUSE: Micros = 3_000_000;
/// The pause after a batch of nothing but bad records.
const REST: Micros = 50_000;
const PROBES: u8 = 3;
const PROBE_RECORDS: u32 = 4;

/// What a batch's answers say of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing failed. Holds the time that it took.
    Good(Micros),
    /// Some flushes failed and some did not, or most were rejected.
    Strained,
    /// All failed, but others of their table get through.
    Unlucky,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Breaker {
    Closed,
    /// One small batch at a time may go from `until` on, and `passed` have succeeded in a row.
    Open {
        until: Micros,
        pause: Micros,
        passed: u8,
    },
}

pub struct Gate {
    breaker: Breaker,
    rests_until: Micros,
    /// The count and time of recent failed batches.
    failures: VecDeque<(u64, Micros)>,
    batches: u64,
    in_flight: u32,
    limit: f64,
    max_limit: f64,
    batch: u32,
    max_batch: u32,
    /// Averages of latency over a few batches and over many.
    recent_latency: f64,
    usual_latency: f64,
}

impl Gate {
    pub fn new(max_in_flight: u32, max_batch: u32) -> Self {
        Self {
            breaker: Breaker::Closed,
            rests_until: 0,
            failures: VecDeque::new(),
            batches: 0,
            in_flight: 0,
            limit: max_in_flight.min(2).into(),
            max_limit: max_in_flight.into(),
            batch: max_batch,
            max_batch,
            recent_latency: 0.0,
            usual_latency: 0.0,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.breaker == Breaker::Closed
    }

    /// Closes the breaker without probes, and says whether it was open.
    pub fn close(&mut self) -> bool {
        std::mem::replace(&mut self.breaker, Breaker::Closed) != Breaker::Closed
    }

    pub fn max_batch(&self) -> u32 {
        self.max_batch
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// The most records that the next batch may hold.
    pub fn batch(&self) -> u32 {
        self.batch
    }

    /// From when another batch may go, or `None` until one under way ends.
    pub fn opens_at(&self) -> Option<Micros> {
        let until =
            if let Breaker::Open { until, .. } = self.breaker { until } else { self.rests_until };
        (self.in_flight < self.limit()).then_some(until)
    }

    pub fn enter(&mut self) {
        self.in_flight += 1;
    }

    pub fn leave(&mut self, health: Health, now: Micros, rng: &mut fastrand::Rng) {
        let was_full = self.in_flight >= self.limit();
        self.in_flight -= 1;
        self.batches += 1;
        let mut open = |pause: Micros| Breaker::Open {
            until: now + rng.u64(pause / 2..=pause),
            pause,
            passed: 0,
        };
        match (self.breaker, health) {
            // Batches from before the breaker opened are no probes.
            (Breaker::Open { until, .. }, _) if now < until => {}
            (Breaker::Open { pause, .. }, Health::Failed) => {
                self.breaker = open((2 * pause).min(LONGEST_PAUSE))
            }
            (Breaker::Open { until, passed, .. }, _) if passed + 1 < PROBES => {
                self.breaker = Breaker::Open { until, pause: FIRST_PAUSE, passed: passed + 1 };
            }
            (Breaker::Open { .. }, _) => self.breaker = Breaker::Closed,
            (Breaker::Closed, Health::Good(latency)) => self.adapt(latency as f64, was_full),
            (Breaker::Closed, Health::Strained | Health::Unlucky) => {
                self.limit = (self.limit / 2.0).max(1.0);
                self.batch = self.batch.saturating_mul(2).min(self.max_batch);
                if health == Health::Unlucky {
                    self.rests_until = now + REST;
                }
            }
            (Breaker::Closed, Health::Failed) => {
                self.limit = (self.limit / 2.0).max(1.0);
                self.failures.push_back((self.batches, now));
                self.failures.retain(|&(batch, at)| {
                    batch + RECENT > self.batches && at + ERROR_WINDOW > now
                });
                if self.failures.len() >= ERRORS {
                    self.failures.clear();
                    (self.breaker, self.limit) = (open(FIRST_PAUSE), 1.0);
                    self.batch = PROBE_RECORDS.min(self.max_batch);
                }
            }
        }
    }

    /// The ramp doubles the batch until it is whole, and only then adds batches in flight.
    fn adapt(&mut self, latency: f64, was_full: bool) {
        if self.usual_latency == 0.0 || self.batch < self.max_batch {
            (self.recent_latency, self.usual_latency) = (latency, latency);
        }
        self.recent_latency += (latency - self.recent_latency) / 4.0;
        self.usual_latency += (latency - self.usual_latency) / 64.0;
        if self.batch < self.max_batch {
            self.batch = self.batch.saturating_mul(2).min(self.max_batch);
        } else if self.recent_latency > 2.0 * self.usual_latency + 2000.0 {
            self.limit = (self.limit * 0.8).max(1.0);
        } else if was_full {
            self.limit = (self.limit + 1.0 / self.limit).min(self.max_limit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills the gate at its next opening, and ends one batch.
    fn round(gate: &mut Gate, now: &mut Micros, health: Health) {
        while let Some(at) = gate.opens_at() {
            *now = at.max(*now);
            gate.enter();
        }
        gate.leave(health, *now, &mut fastrand::Rng::with_seed(*now));
    }

    fn grown(now: &mut Micros) -> Gate {
        let mut gate = Gate::new(8, 1000);
        (0..100).for_each(|_| round(&mut gate, now, Health::Good(5000)));
        assert_eq!(gate.limit(), 8);
        gate
    }

    #[test]
    fn rising_latency_and_partial_failure_shrink_the_limit() {
        let now = &mut 0;
        let mut gate = grown(now);
        (0..10).for_each(|_| round(&mut gate, now, Health::Good(80_000)));
        assert_eq!((gate.limit(), gate.is_closed()), (1, true));
        let mut gate = grown(now);
        round(&mut gate, now, Health::Strained);
        assert_eq!((gate.limit(), gate.is_closed()), (4, true));
    }

    #[test]
    fn errors_open_the_breaker_probes_close_it_and_the_drain_ramps() {
        let now = &mut 0;
        let mut gate = grown(now);
        (0..4).for_each(|_| round(&mut gate, now, Health::Failed));
        assert!(gate.is_closed());
        (0..30).for_each(|_| round(&mut gate, now, Health::Failed));
        let pause = gate.opens_at().unwrap() - *now;
        assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(&pause), "{pause}");
        let mut seen = Vec::new();
        for _ in 0..12 {
            seen.push((gate.is_closed(), gate.batch(), gate.limit()));
            round(&mut gate, now, Health::Good(5000));
        }
        let ramp = [4, 8, 16, 32, 64, 128, 256, 512, 1000].map(|batch| (true, batch, 1));
        assert_eq!(seen, [&[(false, 4, 1); 3][..], &ramp].concat());
        assert_eq!(gate.limit(), 2);
    }

    #[test]
    fn bad_records_in_a_table_that_works_pause_the_lane_and_leave_the_breaker_closed() {
        let now = &mut 0;
        let mut gate = grown(now);
        (0..30).for_each(|_| round(&mut gate, now, Health::Unlucky));
        assert_eq!((gate.is_closed(), gate.opens_at()), (true, Some(*now + REST)));
    }

    #[test]
    fn scattered_errors_leave_the_breaker_closed() {
        let now = &mut 0;
        let mut gate = grown(now);
        for turn in 0..100 {
            round(&mut gate, now, if turn % 3 == 0 { Health::Failed } else { Health::Good(5000) });
            assert!(gate.is_closed());
        }
    }
}
