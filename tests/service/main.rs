//! The service, its client and its monitoring, on SQLite.
#![cfg(unix)]
#![allow(clippy::unwrap_used)]

#[macro_use]
extern crate coalescer_deadline;

mod access;
mod bounds;
mod client;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod contract;
mod diagnosis;
mod distinct;
mod history;
mod http;
mod letters;
mod limits;
mod missing_rows;
mod monitoring;
mod page;
mod privacy;
mod rig;
mod running;
mod stalled;

use coalescer_client::grpc::pb;
