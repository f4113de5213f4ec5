//! The two things taken from outside that are not I/O: the wall clock and a random seed.

use std::time::SystemTime;

use coalescer_model::{Error, Millis, Result};

pub fn wall_clock() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as Millis)
}

pub fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::unavailable(format_args!("no random numbers: {error}")))
}
