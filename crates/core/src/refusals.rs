//! The updates that were refused lately, for the diagnosis.

use std::time::Duration;

use coalescer_model::{Error, ErrorKind};

use crate::{Micros, facts::Refused};

/// A run ends after this long without a refusal.
const PAUSE: Micros = 15_000_000;

#[derive(Default)]
pub struct Refusals {
    pub held_back: Run,
    pub invalid: Run,
}

#[derive(Default)]
pub struct Run {
    count: u64,
    first_at: Micros,
    last_at: Micros,
    last: Option<Error>,
}

impl Refusals {
    #[cold]
    pub fn note(&mut self, error: &Error, now: Micros) {
        let run = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Config => &mut self.invalid,
            _ if error.retry_after().is_some() => &mut self.held_back,
            _ => return,
        };
        if run.last.is_none() || now >= run.last_at + PAUSE {
            (run.count, run.first_at) = (0, now);
        }
        run.count += 1;
        (run.last_at, run.last) = (now, Some(error.clone()));
    }
}

impl Run {
    pub fn report(&self, now: Micros) -> Option<Refused> {
        let reason = self.last.as_ref().filter(|_| now < self.last_at + PAUSE)?.to_string();
        let lasted = Duration::from_micros(self.last_at.saturating_sub(self.first_at));
        Some(Refused { count: self.count, lasted, reason })
    }
}
