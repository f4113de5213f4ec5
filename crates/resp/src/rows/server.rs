//! What clients ask of a server when they connect.

use crate::{
    login::VERSION,
    reply::Reply,
    request::{Command, lower},
};

pub fn arity(name: &str) -> Option<i64> {
    Some(match name {
        "ping" | "info" | "command" => -1,
        "echo" | "select" => 2,
        "client" | "config" => -2,
        _ => return None,
    })
}

/// `name` is the connection's.
pub fn answer(command: &Command, name: &mut Option<Vec<u8>>) -> Reply {
    match (&*command.name, &*lower(command.word(1)), command.len()) {
        ("ping", ..) => Reply::pong(command),
        ("echo", ..) => command.word(1).into(),
        ("select", "0", _) | ("client", "setinfo", 4) => Reply::OK,
        ("select", ..) => Reply::error("DB index is out of range"),
        ("info", ..) => format!(
            "# Server\r\nredis_version:{VERSION}\r\nredis_mode:standalone\r\ncoalescer_version:{}\r\n\r\n\
             # Persistence\r\nloading:0\r\n\r\n# Replication\r\nrole:master\r\n\r\n\
             # Cluster\r\ncluster_enabled:0\r\n",
            env!("CARGO_PKG_VERSION")
        )
        .into(),
        ("command", "count", _) => Reply::Int(0),
        ("command", "docs", _) => Reply::Map(Vec::new()),
        ("command", ..) => Reply::Array(Vec::new()),
        ("client", "setname", 3) => {
            *name = Some(command.word(2).into());
            Reply::OK
        }
        ("client", "getname", 2) => name.clone().map_or(Reply::Null, Reply::Bulk),
        ("config", "get", 3..) => {
            let settings = [("save", ""), ("appendonly", "yes"), ("appendfsync", "always"), ("databases", "1")];
            let is_asked = |(name, _): &(&str, _)| command.words(2).any(|it| it == b"*" || &*lower(it) == *name);
            let asked = settings.into_iter().filter(is_asked);
            Reply::Map(asked.flat_map(|(name, value)| [name.into(), value.into()]).collect())
        }
        _ => Reply::unknown_subcommand(command),
    }
}
