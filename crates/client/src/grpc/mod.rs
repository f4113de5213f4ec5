//! The messages of `proto/coalescer/v1/coalescer.proto`, for the service and for its client.

pub mod codec;
pub mod error;
pub mod history;
pub mod limits;
mod plain;
pub mod report;
pub mod request;
pub mod response;
pub mod status;
pub mod update;
pub mod value;
mod wire;

#[allow(clippy::all, clippy::unwrap_used, dead_code, missing_docs)]
pub mod pb {
    tonic::include_proto!("coalescer.v1");
}

pub const SERVICE_NAME: &str = "coalescer.v1.Coalescer";

/// The contract, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
