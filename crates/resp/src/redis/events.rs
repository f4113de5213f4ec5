//! Keyspace events in a cluster. Each node tells only its own subscribers of them, while other
//! messages reach every node. So a client's subscriptions are repeated at the other masters, and
//! only the events from there are relayed.

use std::{future::poll_fn, task::Poll, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    Redis,
    link::{Link, frame_end},
};
use crate::wire::{Flow, Gone, Wire};

const CHANNELS: [&[u8]; 2] = [b"__keyspace@", b"__keyevent@"];
/// How often the cluster is asked whether it has other masters.
pub const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Events {
    /// To each master but the one that has the client's own subscriptions.
    pub(super) links: Vec<Link>,
    pub(super) masters: Vec<u16>,
    /// Of the slots' owners, when the masters were last compared.
    pub(super) version: u64,
    pub(super) next_look: Instant,
}

/// Whether a channel or a pattern can match an event.
pub fn may_match(word: &[u8]) -> bool {
    let plain = word.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default();
    let is_pattern = plain.len() < word.len();
    CHANNELS.iter().any(|start| plain.starts_with(start) || is_pattern && start.starts_with(plain))
}

/// It needs only the message's start.
fn is_event(message: &[u8]) -> bool {
    fn after_line(bytes: &[u8]) -> Option<&[u8]> {
        bytes.splitn(2, |&byte| byte == b'\n').nth(1)
    }
    let channel = || {
        let words = after_line(message)?;
        let after_pattern = || {
            let rest = words.strip_prefix(b"$8\r\npmessage\r\n")?;
            rest.get(frame_end(rest, usize::MAX)?..)
        };
        after_line(words.strip_prefix(b"$7\r\nmessage\r\n").or_else(after_pattern)?)
    };
    channel().is_some_and(|channel| CHANNELS.iter().any(|start| channel.starts_with(start)))
}

/// Relays the link's next message if it is an event, and else drops it.
pub async fn sift(link: &mut Link, wire: &mut Wire) -> Flow {
    let is_wanted = is_event(link.peek(wire).await?);
    link.read(wire, |wire, piece| wire.push(if is_wanted { piece } else { &[] })).await.map(drop)
}

impl Events {
    /// Ends with a link that has something to say, or with none when it is time for a look.
    pub async fn stirred(&mut self) -> Option<usize> {
        let links = &mut self.links;
        let stirred = poll_fn(|cx| {
            let found =
                links.iter_mut().position(|it| it.has_input() || it.poll_fill(cx).is_ready());
            found.map_or(Poll::Pending, Poll::Ready)
        });
        timeout_at(self.next_look, stirred).await.ok()
    }

    /// A client that may have missed events is disconnected, as it is by a server that fails.
    pub async fn attend(&mut self, link: Option<usize>, redis: &Redis, wire: &mut Wire) -> Flow {
        if let Some(place) = link {
            sift(&mut self.links[place], wire).await?;
            // The others come first next time.
            self.links.rotate_left(place + 1);
        }
        if Instant::now() < self.next_look {
            return Ok(());
        }
        redis.refresh_within(PERIOD).await;
        self.next_look = Instant::now() + PERIOD;
        let known = std::mem::replace(&mut self.version, redis.nodes.version());
        if known == self.version || redis.master_places() == self.masters {
            Ok(())
        } else {
            Err(Gone)
        }
    }
}
