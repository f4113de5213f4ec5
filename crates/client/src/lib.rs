//! The gRPC contract, and the client that speaks it.

mod client;
pub mod grpc;
pub mod target;

pub use self::client::{Client, Stub, Wire, connect, status};
