//! The connection to one instance.

use std::{hash::BuildHasher, time::Duration};

use coalescer_model::{Result, config, limits};
use foldhash::fast::FixedState;
use tokio::time::Instant;

use super::{
    link::Link,
    wire::{SILENCE, Stub, connect},
};
use crate::grpc::pb::coalescer_client::CoalescerClient;

/// The service works on a stream with one core at a time.
const SHARED_LINKS: usize = 4;
const LARGE_CALL: usize = 32;
const _: () = assert!(SHARED_LINKS + 1 < limits::STREAMS as usize, "other calls need a stream too");

/// Which of an instance's links a call takes. Its resends must stay there, with their numbers.
///
/// Writes that wait for the store have their own, so that they never fill the others' window. Small
/// calls gain most from sharing a request. Large ones are spread, all of a task's the same way.
pub fn link_for(updates: usize, awaits_store: bool) -> usize {
    match tokio::task::try_id() {
        _ if awaits_store => SHARED_LINKS,
        Some(task) if updates >= LARGE_CALL => {
            FixedState::default().hash_one(task) as usize % SHARED_LINKS
        }
        _ => 0,
    }
}

pub struct Instance {
    /// As `HOST:PORT`.
    pub address: String,
    stub: Stub,
    pub retry_for: Duration,
    pub links: Vec<Link>,
}

impl Instance {
    pub fn new(server: &str, settings: &config::Client) -> Result<Self> {
        let (wire, address) =
            (connect(server, settings)?, coalescer_model::route::split(server).1.into());
        let stub = CoalescerClient::new(wire.clone()).max_decoding_message_size(usize::MAX);
        let links = (0..=SHARED_LINKS).map(|_| Link::start(wire.clone())).collect::<Result<_>>()?;
        Ok(Self { address, stub, retry_for: settings.retry_for, links })
    }

    pub fn stub(&self) -> Stub {
        self.stub.clone()
    }
}

/// A run of failed tries: when it began, and when the last try did.
#[derive(Default)]
pub struct Outage(Option<(Instant, Instant)>);

impl Outage {
    /// Waits before the next try, longer as the run goes on. `false` says to give up.
    pub async fn pause(&mut self, limit: Duration) -> bool {
        // A try that outlasted every timeout had got through, so this is a new run.
        let began = self
            .0
            .filter(|(_, tried)| tried.elapsed() < 3 * SILENCE)
            .map_or_else(Instant::now, |it| it.0);
        let Some(left) = limit.checked_sub(began.elapsed()).filter(|left| !left.is_zero()) else {
            return false;
        };
        let pause =
            (began.elapsed() / 2).clamp(Duration::from_millis(5), Duration::from_millis(500));
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left)).await;
        self.0 = Some((began, Instant::now()));
        true
    }
}
