//! In front of any other store: a command reads its records, and its changes become updates.

pub mod commands;
mod draft;
mod found;
pub mod keys;
mod reliance;
mod server;
mod transaction;

use std::collections::BTreeSet;

use self::commands::{keys, vet};
use crate::{client::Client, front::Front, reply::Reply, request::Command, step::Step, wire::Flow};

/// As many as one call of the service may read.
const MOST_KEYS: usize = 1000;

#[derive(Default)]
pub struct Rows {
    pub name: Option<Vec<u8>>,
}

impl Rows {
    pub(super) async fn answer(
        &mut self,
        front: &Front,
        client: &mut Client,
        steps: &[Step],
    ) -> Flow {
        for step in steps {
            let replies = match step {
                Step::Ready(reply) => {
                    client.wire.reply(reply);
                    client.make_room(front).await?;
                    continue;
                }
                step => Box::pin(self.transact(front, client, step.commands())).await,
            };
            client.wire.reply(&match (step, replies) {
                (Step::One(_), Ok(mut replies)) => replies.pop().unwrap_or(Reply::Null),
                (_, replies) => replies.map_or_else(|error| error, Reply::Array),
            });
            client.make_room(front).await?;
        }
        Ok(())
    }

    async fn transact(
        &mut self,
        front: &Front,
        client: &mut Client,
        commands: &[Command],
    ) -> Result<Vec<Reply>, Reply> {
        commands.iter().try_for_each(|command| vet(front, command))?;
        let keys = Vec::from_iter(BTreeSet::from_iter(commands.iter().flat_map(keys)));
        if keys.len() > MOST_KEYS {
            return Err(Reply::error("coalescer: a command or a transaction can have 1,000 keys"));
        }
        transaction::run(front, commands, &keys, &mut self.name, &mut client.sender).await
    }
}
