//! Asks a node about itself.

use aerospike::{AdminPolicy, Node};
use coalescer_model::{Error, Result};

use crate::codes::describe;

pub async fn info(node: &Node, command: &str) -> Result<String> {
    let replies = node.info(&AdminPolicy::default(), &[command]).await;
    let replies = replies.map_err(|error| Error::unavailable(describe(&error)))?;
    Ok(replies.get(command).cloned().unwrap_or_default())
}

/// The names and values of a reply to [`info`].
pub fn pairs(reply: &str) -> impl Iterator<Item = (&str, &str)> {
    reply.split(';').filter_map(|pair| pair.split_once('='))
}
