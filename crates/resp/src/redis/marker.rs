//! A reply that tells where the replies to a pipeline end.

use super::link::Link;
use crate::wire::{Flow, Wire};

/// A subscription has any number of replies, among messages. So a command that does not exist marks
/// their end: Redis refuses that alike in every state.
pub(super) struct Marker(String);

impl Marker {
    pub async fn send(link: &mut Link, wire: &mut Wire) -> Flow<Self> {
        let name = format!("coalescer{:032x}", fastrand::u128(..));
        link.add(format!("{name}\r\n").as_bytes());
        link.send(wire).await?;
        Ok(Self(format!("-ERR unknown command '{name}'")))
    }

    /// Drops its refusal, if that comes next.
    pub async fn is_next(&self, link: &mut Link, wire: &mut Wire) -> Flow<bool> {
        if !link.peek(wire).await?.starts_with(self.0.as_bytes()) {
            return Ok(false);
        }
        link.skip(wire).await.map(|()| true)
    }
}
