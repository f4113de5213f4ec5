//! `AUTH` and `HELLO`. The port asks for what the service asks for, and never for less than Redis.

use coalescer_front::access::Role;
use subtle::ConstantTimeEq;

use crate::{
    front::Front,
    reply::Reply,
    request::{Command, integer, lower},
};

/// What a client is told of the server where there is no Redis to ask.
pub const VERSION: &str = "7.0.0";
const DEFAULT_USER: &[u8] = b"default";

pub struct Login<'a> {
    user: Option<&'a [u8]>,
    pub password: &'a [u8],
}

/// Whether a client may do everything without a login.
pub fn is_open(front: &Front) -> bool {
    front.access.is_open() && front.redis.as_ref().is_none_or(|redis| redis.login().is_none())
}

impl Login<'_> {
    /// Says whether it is an administrator's.
    pub async fn check(&self, front: &Front) -> Result<bool, Reply> {
        let (access, user) = (&front.access, self.user.unwrap_or(DEFAULT_USER));
        let is_admin = match &front.redis {
            _ if !access.is_open() => (access.allows_token(self.password, &[Role::Write]))
                .filter(|&may_write| may_write)
                .and_then(|_| access.allows_token(self.password, &[])),
            // Clients act as the sink's user, so no other of Redis's users will do.
            Some(redis) if let Some((own, password)) = redis.login() => {
                let is_right =
                    own.as_bytes().ct_eq(user) & password.as_bytes().ct_eq(self.password);
                bool::from(is_right).then_some(true)
            }
            Some(redis) => return redis.try_login(self.user, self.password).await.map(|()| true),
            None if self.user.is_none() => {
                return Err(Reply::error(
                    "AUTH <password> called without any password configured for the default user. \
                     Are you sure your configuration is correct?",
                ));
            }
            None => (user == DEFAULT_USER).then_some(true),
        };
        is_admin.ok_or_else(|| {
            Reply::Error("WRONGPASS invalid username-password pair or user is disabled.".into())
        })
    }
}

/// What either command asks for.
#[derive(Default)]
pub struct Hello<'a> {
    pub is_resp3: Option<bool>,
    pub login: Option<Login<'a>>,
    pub name: Option<Vec<u8>>,
}

pub fn auth(command: &Command) -> Result<Hello<'_>, Reply> {
    let login = match command.len() {
        1 => return Err(Reply::wrong_arity("auth")),
        2 => Login { user: None, password: command.word(1) },
        3 => Login { user: Some(command.word(1)), password: command.word(2) },
        _ => return Err(Reply::error("syntax error")),
    };
    Ok(Hello { login: Some(login), ..Hello::default() })
}

pub fn hello(command: &Command) -> Result<Hello<'_>, Reply> {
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
                let (user, password) = (Some(command.word(place + 1)), command.word(place + 2));
                hello.login = Some(Login { user, password });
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
