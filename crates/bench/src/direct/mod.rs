//! Increments sent straight at a store, as an application would without the coalescer.
//!
//! The benchmark's two sides write the same layout, and this reads the totals of both.

#[cfg(feature = "aerospike")]
mod aerospike;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sled")]
mod sled;
mod sqlite;
mod store;

use std::sync::Arc;

use coalescer_model::{Config, Error, Result};

pub use self::store::{Direct, FIELD, Writer};

/// `run` makes the names unlike any others.
pub fn connect(config: &Config, run: u64) -> Result<Arc<dyn Direct>> {
    let url = config.sink.as_ref().and_then(|url| url.expose().split_once("://"));
    Ok(match url.unwrap_or_default() {
        ("sqlite", path) => Arc::new(sqlite::Table::new(path, run)),
        #[cfg(feature = "aerospike")]
        ("aerospike", rest) => Arc::new(aerospike::Set::new(rest, config, run)?),
        #[cfg(feature = "mysql")]
        ("mysql" | "mariadb", rest) => Arc::new(mysql::Table::new(rest, config, run)?),
        #[cfg(feature = "postgres")]
        ("postgres" | "postgresql", rest) => Arc::new(postgres::Table::new(rest, config, run)?),
        #[cfg(feature = "redis")]
        (scheme, rest) if scheme.starts_with("redis") => {
            Arc::new(redis::Keys::new(scheme, rest, config, run)?)
        }
        #[cfg(feature = "sled")]
        ("sled", path) => Arc::new(sled::Records::new(path, run)?),
        _ => return Err(Error::config("bench: --sink names no store that this build knows")),
    })
}
