//! Which commands there are, and which keys each names.

use super::{draft, server};
use crate::{
    front::Front,
    reply::Reply,
    request::Command,
    view::{self, Layout},
};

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
