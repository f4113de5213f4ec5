//! The service, its client and its monitoring, on SQLite.
#![cfg(unix)]
#![allow(clippy::unwrap_used)]

mod access;
mod client;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod contract;
mod monitoring;
mod rig;

/// The generated code names the library's codec, for which the plain one stands in.
mod grpc {
    pub mod codec {
        pub use tonic_prost::ProstCodec as Counting;
    }
}

#[allow(clippy::all, dead_code)]
mod pb {
    tonic::include_proto!("coalescer.v1");
}
