//! The gRPC service and its client. The contract is `proto/coalescer/v1/coalescer.proto`.
#![cfg_attr(
    not(all(feature = "client", feature = "server")),
    allow(dead_code, reason = "each end uses one direction of the conversions")
)]

#[cfg(feature = "client")]
mod client;
mod codec;
mod error;
mod report;
#[cfg(feature = "server")]
mod server;
mod update;
mod value;

#[cfg(feature = "client")]
pub use client::Client;
#[cfg(feature = "server")]
pub use server::Server;

#[allow(clippy::all, clippy::unwrap_used, dead_code)]
mod pb {
    tonic::include_proto!("coalescer.v1");
}

const MAX_UPDATES: usize = 10_000;
const MAX_GETS: usize = 1000;
