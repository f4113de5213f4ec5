//! Repeats a client's subscriptions to keyspace events on every master of a cluster.

use tokio::time::Instant;

use super::{
    events::{Events, PERIOD, may_match, sift},
    link::Link,
    marker::Marker,
    upstream::Upstream,
};
use crate::{client::Client, reply::Reply, request::Command, step::Step, wire::Flow};

impl Upstream<'_> {
    /// Repeats what the step does to subscriptions that may get events. It comes before the step
    /// itself, so that no event is missed once that has its reply.
    pub(super) async fn follow_events(
        &mut self,
        client: &mut Client,
        step: &Step,
    ) -> Flow<Result<(), Reply>> {
        for command in step.commands() {
            let is_start = match &*command.name {
                "subscribe" | "psubscribe" => true,
                "unsubscribe" | "punsubscribe" => false,
                _ => continue,
            };
            let mut words = vec![command.word(0)];
            words.extend(command.words(1).filter(|word| may_match(word)));
            if words.len() == 1 && (is_start || command.len() > 1) {
                continue;
            }
            client.sync(self.front).await?;
            if is_start && self.events.is_none() {
                match self.open_events(client.wire.is_resp3).await {
                    Ok(events) => self.events = Some(events),
                    Err(error) => return Ok(Err(error.into())),
                }
            }
            for link in self.events.iter_mut().flat_map(|events| &mut events.links) {
                link.add(&Command::of(&words).frame);
                let marker = Marker::send(link, &mut client.wire).await?;
                while !marker.is_next(link, &mut client.wire).await? {
                    sift(link, &mut client.wire).await?;
                }
            }
        }
        Ok(Ok(()))
    }

    async fn open_events(&mut self, is_resp3: bool) -> coalescer_model::Result<Events> {
        self.redis.table().await?;
        self.redis.refresh_within(PERIOD).await;
        let (version, masters, home) =
            (self.redis.nodes.version(), self.redis.master_places(), self.home());
        if !masters.contains(&home) {
            let why = "this connection's node is no master any more; connect anew";
            return Err(coalescer_model::Error::unavailable(why));
        }
        let setup = Vec::from_iter(is_resp3.then(|| Command::of(&["HELLO", "3"])));
        let mut links = Vec::new();
        for &node in &masters {
            if node != home {
                links.push(Link::open(self.redis, node, &setup).await?);
            }
        }
        Ok(Events { links, masters, version, next_look: Instant::now() + PERIOD })
    }
}
