//! In front of any other store: a command reads its records, and its changes become updates.

mod draft;
mod server;

use std::collections::BTreeSet;

use self::draft::Draft;
use super::{
    Client, Front, Step,
    gate::Side,
    meters::Way,
    reply::Reply,
    request::Command,
    view::{self, Layout},
    wire::Flow,
};
use crate::{Config, Key, Read, RecordId, sink::redis::keys::to_key};

/// As many as one call of the service may read.
const MOST_KEYS: usize = 1000;

#[derive(Default)]
pub struct Rows {
    pub name: Option<Vec<u8>>,
}

/// `TABLE:KEY` for a configured table, and otherwise a key of the default one.
pub fn record(key: &[u8], config: &Config) -> RecordId {
    let named = key.iter().position(|&byte| byte == b':').and_then(|colon| {
        let (name, table) =
            config.tables.get_key_value(std::str::from_utf8(&key[..colon]).ok()?)?;
        Some((name, table.key.len(), &key[colon + 1..]))
    });
    match named {
        None => to_key(key).into(),
        Some((table, ..=1, key)) => RecordId::new(table, to_key(key)),
        Some((table, parts, key)) => {
            let parts = key.splitn(parts, |&byte| byte == b':').map(to_key);
            RecordId::new(table, Key::Composite(parts.collect()))
        }
    }
}

/// A key without a colon counts as naming the default table.
pub fn names_table(key: &[u8], config: &Config) -> bool {
    let table = match key.iter().position(|&byte| byte == b':') {
        Some(colon) => std::str::from_utf8(&key[..colon]).ok(),
        None => Some(RecordId::DEFAULT_TABLE),
    };
    table.is_some_and(|table| config.tables.contains_key(table))
}

/// Refuses a command that is not offered, or has the wrong number of words or an unknown table.
pub fn vet(front: &Front, command: &Command) -> Result<(), Reply> {
    let name = &*command.name;
    match Layout::Row.arity(name).or(draft::arity(name)).or(server::arity(name)) {
        Some(arity) if command.has_arity(arity) => keys(command).try_for_each(|it| front.admit(it)),
        Some(_) => Err(Reply::wrong_arity(name)),
        None => Err(Reply::error(format_args!(
            "unknown command '{name}': coalescer's store is not Redis, so it offers only the hash, \
             string, expiry, set and list commands that map onto records, and COALESCER.WRITE"
        ))),
    }
}

pub fn writes(commands: &[Command]) -> bool {
    commands.iter().any(|command| draft::arity(&command.name).is_some())
}

pub fn keys(command: &Command) -> impl Iterator<Item = &[u8]> {
    let (places, step) = match &*command.name {
        name if server::arity(name).is_some() => (0..0, 1),
        "del" | "unlink" => (1..command.len(), 1),
        "mset" => (1..command.len(), 2),
        _ => (view::keys(command), 1),
    };
    places.step_by(step).map(|place| command.word(place))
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

    /// No other command changes these records between the read and the updates.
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
        let writes = writes(commands);
        let hold = if writes || keys.len() > 1 {
            front.gate.enter(&keys, false, Side::Alone).await
        } else {
            None
        };
        let mut may_relearn = true;
        let (replies, updates) = loop {
            let ids = Vec::from_iter(keys.iter().map(|key| record(key, front.config())));
            // A change that looks needless is left out, which a cached record must not decide.
            let how = Read { is_fresh: writes, fields: None };
            let records = front.backend.get_many(&ids, &how).await?;
            let mut draft = Draft::new(front, &keys, ids, records);
            let answer = |command: &Command| match server::arity(&command.name) {
                Some(_) => server::answer(command, &mut self.name),
                None => draft.answer(command).unwrap_or_else(|error| error),
            };
            let replies = Vec::from_iter(commands.iter().map(answer));
            match draft.refused_by.filter(|_| std::mem::take(&mut may_relearn)) {
                Some(table) if front.backend.intake().relearn(&table).await => {}
                _ => break (replies, draft.updates),
            }
        };
        if updates.is_empty() {
            front.meters.count(Way::Read, if keys.is_empty() { 0 } else { commands.len() });
            return Ok(replies);
        }
        let results = front
            .write(updates.into_iter().map(Ok).collect(), true, hold, &mut client.unsynced)
            .await;
        results.into_iter().try_for_each(|result| result.map(drop))?;
        front.meters.count(Way::Merged, commands.len());
        Ok(replies)
    }
}
