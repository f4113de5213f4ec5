//! In front of any other store: a command reads its records, and its changes become updates.

mod draft;
mod reliance;
mod server;
mod transaction;

use std::collections::BTreeSet;

use coalescer_engine::Receipt;
use coalescer_model::{Config, Error, Key, Record, RecordId};
use coalescer_redis::keys::to_key;

use crate::{
    Client, Front, Step,
    reply::Reply,
    request::Command,
    view::{self, Layout},
    wire::Flow,
};

/// As many as one call of the service may read.
const MOST_KEYS: usize = 1000;

#[derive(Default)]
pub struct Rows {
    pub name: Option<Vec<u8>>,
}

/// What a transaction knows of one of its keys.
#[derive(Clone)]
struct Found<'a> {
    key: &'a [u8],
    id: RecordId,
    /// Whether its answers are local.
    is_local: bool,
    record: Record,
    /// The record as the store holds it, where values may be compressed.
    packed: Option<Record>,
    /// What the store has started a new row's counters with.
    defaults: Record,
    is_written: bool,
}

impl<'a> Found<'a> {
    fn new(front: &Front, key: &'a [u8]) -> Self {
        let ((id, is_local), (record, defaults)) = (front.locate(key), Default::default());
        Self { key, id, is_local, record, packed: None, defaults, is_written: false }
    }

    /// Takes the numbers that the update has met in the store.
    fn note_written(&mut self, receipt: &Receipt) {
        self.is_written = true;
        for (field, value) in receipt.values() {
            let is_new = self.record.get(field).is_none();
            if is_new { &mut self.defaults } else { &mut self.record }.insert(field, value.clone());
        }
    }
}

pub fn no_row() -> Error {
    Error::invalid("the row does not exist, and the table's on_missing lets no update make it")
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
        transaction::run(front, commands, &keys, &mut self.name, &mut client.unsynced).await
    }
}
