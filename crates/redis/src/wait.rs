//! Has a flush count as stored only once replicas have it.

use std::time::Duration;

use coalescer_model::{Config, ErrorKind, Result};
use redis::{Cmd, Value};

use crate::{node::Node, reply};

/// Above the second that `appendfsync everysec` takes.
const LONGEST: Duration = Duration::from_secs(3);

pub struct Wait {
    pub replicas: u16,
    pub is_synced: bool,
    patience: Duration,
}

impl Wait {
    /// `None` if nothing is to be waited for.
    pub fn new(config: &Config) -> Option<Self> {
        let (replicas, is_synced) = (config.redis.wait_replicas, config.redis.wait_fsync);
        let patience = LONGEST.min(config.store_timeout / 3);
        (replicas > 0 || is_synced).then_some(Self { replicas, is_synced, patience })
    }

    /// It waits for what its own connection has written. The script saves the fence even where it
    /// skips every flush, so this covers an earlier send of them too.
    pub fn command(&self) -> Cmd {
        self.command_for(self.replicas, self.patience)
    }

    /// Shows whether the server has the command.
    pub fn trial(&self) -> Cmd {
        self.command_for(0, Duration::ZERO)
    }

    fn command_for(&self, replicas: u16, patience: Duration) -> Cmd {
        let mut command = redis::cmd(if self.is_synced { "WAITAOF" } else { "WAIT" });
        // With 0 it would wait for ever.
        let millis = (patience.as_millis() as u64).max(1);
        command.arg(self.is_synced.then_some(1)).arg(replicas).arg(millis);
        command
    }

    pub fn judge(&self, answer: &Value, node: &Node) -> Result<()> {
        let wanted = i64::from(self.replicas);
        let why = match (answer, reply::items(answer)) {
            (Value::ServerError(error), _) => return Err(node.refusal(error)),
            (&Value::Int(count), _) | (_, &[Value::Int(1), Value::Int(count)]) => {
                if count >= wanted {
                    return Ok(());
                }
                let deed = if self.is_synced { "synced" } else { "confirmed" };
                format!("{count} of the {wanted} replicas of redis.wait_replicas {deed} the flush")
            }
            _ => "it has not synced the flush, as redis.wait_fsync asks".into(),
        };
        Err(node.error(ErrorKind::Unavailable, format_args!("{why} within {:?}", self.patience)))
    }
}
