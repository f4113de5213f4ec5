//! `WAIT` and `WAITAOF`. Redis waits only for what the asking connection has written, and merged
//! commands went on another. So that connection first writes a mark, behind all that was pending.

use coalescer_redis::keys::fence_prefix;

use super::{pass::tell, upstream::Upstream};
use crate::{client::Client, request::Command, step::Step, wire::Flow};

impl Upstream<'_> {
    /// Says whether every master has the mark. If not, the step has had its reply.
    pub(super) async fn mark(&mut self, client: &mut Client, step: &Step) -> Flow<bool> {
        let (routes, _barrier) = self.prepare(client, std::slice::from_ref(step)).await?;
        if let [Err(reply)] = &routes[..] {
            tell(&mut client.wire, step, reply);
            return Ok(false);
        }
        for (slot, node) in self.redis.masters() {
            let key = fence_prefix(self.redis.nodes.is_cluster.then_some(slot)) + "wait";
            for words in [&["SET", &key, "", "EX", "60"][..], &["UNLINK", &key]] {
                if let Err(refusal) = self.ask(client, node, &Command::of(words)).await? {
                    client.wire.reply(&refusal);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
