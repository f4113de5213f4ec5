//! `AUTH` and `HELLO`. The password is one of the service's tokens, under any user's name.

use super::{
    reply::Reply,
    request::{Command, integer, lower},
};
use crate::service::access::{Access, Role};

/// What a client is told of the server where there is no Redis to ask.
pub const VERSION: &str = "7.0.0";

/// Says whether the token is an administrator's.
fn check(access: &Access, token: &[u8]) -> Result<bool, Reply> {
    match access.allows_token(token, &[Role::Write]) {
        Some(true) => Ok(access.allows_token(token, &[]) == Some(true)),
        _ => Err(Reply::Error(
            "WRONGPASS invalid username-password pair or user is disabled.".into(),
        )),
    }
}

pub fn auth(command: &Command, access: &Access) -> Result<bool, Reply> {
    match command.len() {
        1 => Err(Reply::wrong_arity("auth")),
        len @ (2 | 3) => check(access, command.word(len - 1)),
        _ => Err(Reply::error("syntax error")),
    }
}

#[derive(Default)]
pub struct Hello {
    pub is_resp3: Option<bool>,
    /// Where it has logged in.
    pub is_admin: Option<bool>,
    pub name: Option<Vec<u8>>,
}

pub fn hello(command: &Command, access: &Access) -> Result<Hello, Reply> {
    let is_resp3 = match command.words(1).next().map(integer) {
        None => None,
        Some(Some(version @ (2 | 3))) => Some(version == 3),
        Some(Some(_)) => return Err(Reply::Error("NOPROTO unsupported protocol version".into())),
        Some(None) => {
            return Err(Reply::error("Protocol version is not an integer or out of range"));
        }
    };
    let (mut hello, mut place) = (Hello { is_resp3, ..Hello::default() }, 2);
    while place < command.len() {
        match (&*lower(command.word(place)), command.len() - place) {
            ("auth", 3..) => {
                hello.is_admin = Some(check(access, command.word(place + 2))?);
                place += 3;
            }
            ("setname", 2..) => {
                hello.name = Some(command.word(place + 1).into());
                place += 2;
            }
            // The word may be a misplaced password.
            _ => return Err(Reply::error("Syntax error in HELLO option")),
        }
    }
    Ok(hello)
}

pub fn greeting(is_resp3: bool, is_cluster: bool) -> Reply {
    let members = [
        ("server", "redis".into()),
        ("version", VERSION.into()),
        ("proto", Reply::Int(if is_resp3 { 3 } else { 2 })),
        ("id", Reply::Int(0)),
        ("mode", if is_cluster { "cluster" } else { "standalone" }.into()),
        ("role", "master".into()),
        ("modules", Reply::Array(Vec::new())),
    ];
    Reply::Map(members.into_iter().flat_map(|(name, value)| [name.into(), value]).collect())
}
