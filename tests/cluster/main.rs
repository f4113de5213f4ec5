//! The cluster, and topics as input, on real Kafka brokers.
#![cfg(unix)]
#![allow(clippy::unwrap_used)]

mod calls;
mod campaign;
#[path = "../common/mod.rs"]
mod common;
mod source;
mod start;
mod takeover;

use std::sync::{Arc, Mutex, Weak};

use common::{
    kafka::{Kafka, Setup},
    servers::scratch,
};

/// One broker for the tests that run at the same time and do it no harm.
fn broker() -> Arc<Kafka> {
    static SHARED: Mutex<Weak<Kafka>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock().unwrap();
    let kafka = shared.upgrade().unwrap_or_else(|| Kafka::start(Setup::default()).into());
    *shared = Arc::downgrade(&kafka);
    kafka
}

/// A SQLite file that several instances share, and the setting that names it.
fn store() -> (tempfile::TempDir, String) {
    let directory = scratch();
    let sink = format!("sink = 'sqlite://{}/store.db'", directory.path().display());
    (directory, sink)
}
