//! Connections: which host they go to, what each session sets, and how one is given back.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use coalescer_model::{Config, Error, ErrorKind, Result, sink};
use coalescer_support::fetch;
use futures::{FutureExt, future::BoxFuture};
use mysql_async::{Conn, DriverError, Row, Value, prelude::Queryable};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    cells::quoted,
    failure::{NOT_READY, READ_ONLY, code, is_denied, not_connected},
    host::Host,
    url::Servers,
};
use crate::server::{GIVE_UP, GRACE, Turn};

const CONNECT_TIME: Duration = Duration::from_secs(3);
/// A connection that has been idle for longer is tried before it is used.
const TRUSTED: Duration = Duration::from_millis(500);

/// How long a session that lacks a right is kept. Only a new one gets those granted since on a
/// whole database, or through a role.
const RIGHTS_LIFE: Duration = Duration::from_secs(2);

/// So that the server's defaults change no value. Without strictness it clamps and truncates, and
/// under REPEATABLE READ the search for a missing row locks a gap.
const SETTINGS: &str = "SET NAMES utf8mb4; SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET sql_mode = 'STRICT_ALL_TABLES,ERROR_FOR_DIVISION_BY_ZERO,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION',
        time_zone = '+00:00', autocommit = 1, completion_type = 0, foreign_key_checks = 1,
        unique_checks = 1, sql_safe_updates = 0, sql_big_selects = 1, sql_quote_show_create = 1,
        sql_select_limit = 18446744073709551615, lock_wait_timeout = 1, @coalescer_writing = 1";

/// Leaves the session as [`SETTINGS`] made it, wherever its transaction had got to.
pub const ROLLBACK: &str = "ROLLBACK; SET time_zone = '+00:00'";

/// 1 or 0. MariaDB's first flag is a word in later versions, and some replicas set only the second.
pub const IS_READ_ONLY: &str = "concat(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only";

/// The first column of a reply that holds records. Of one that finds no room, only this is kept.
pub const PLACE: &str = "coalescer_place";

/// What one statement gave.
pub struct Reply {
    pub rows: Vec<Vec<Option<Vec<u8>>>>,
    pub matched: u64,
}

pub type Replies = Result<Vec<Reply>, mysql_async::Error>;

impl Reply {
    /// The rows of so many cells, as text. NULL is empty.
    pub fn arrays<const N: usize>(&self) -> impl Iterator<Item = [String; N]> {
        let text = |cell: &Option<Vec<u8>>| {
            String::from_utf8_lossy(cell.as_deref().unwrap_or_default()).into_owned()
        };
        let rows = self.rows.iter().filter_map(|row| <&[_; N]>::try_from(&row[..]).ok());
        rows.map(move |row| row.each_ref().map(text))
    }
}

/// What a connection has found out about its server.
pub struct Server {
    pub version: String,
    pub is_mariadb: bool,
    pub packet_bytes: usize,
    /// As a GRANT must name it.
    pub account: String,
    pub database: String,
    pub identity: sink::Server,
    /// Finds this session in the process list, and no other after a restart.
    session: String,
    host: Arc<Host>,
    /// The time zone that the application's sessions get, as `SET` takes it.
    pub zone: String,
    logged_in: Instant,
}

impl Server {
    pub fn is_at_least(&self, version: [u32; 3]) -> bool {
        let numbers = self.version.split(['.', '-']).map_while(|it| it.parse::<u32>().ok());
        numbers.ge(version)
    }
}

struct Idle {
    connection: Conn,
    server: Arc<Server>,
    since: Instant,
}

pub struct Pool {
    pub servers: Servers,
    idle: Arc<Mutex<Vec<Idle>>>,
    /// After this, the server lets go of our locks should this host vanish.
    patience_seconds: u64,
}

enum State {
    Ready(Conn),
    /// The call is kept here, so that it can be finished if its caller gives up.
    Running(BoxFuture<'static, (Conn, Replies)>),
}

pub struct Lease {
    pub server: Arc<Server>,
    pub turn: Arc<Turn>,
    /// `None` once the connection is lost or given back.
    state: Option<State>,
    /// Its connection is not to be used again.
    is_retired: bool,
    idle: Arc<Mutex<Vec<Idle>>>,
}

/// Sends statements in one round trip. The first that fails ends them.
async fn query(connection: &mut Conn, sql: &str) -> Replies {
    let cells = |row: Row| {
        let cell = |value| if let Some(Value::Bytes(bytes)) = value { Some(bytes) } else { None };
        row.unwrap_raw().into_iter().map(cell).collect()
    };
    let (mut results, mut replies) = (connection.query_iter(sql).await?, Vec::new());
    // Where there are no columns, no statement is left.
    while let Some(columns) = results.columns() {
        let has_records = columns.first().is_some_and(|it| it.name_ref() == PLACE.as_bytes());
        let mut reply = Reply { rows: Vec::new(), matched: results.affected_rows() };
        while let Some(row) = results.next().await? {
            let mut row: Vec<Option<Vec<u8>>> = cells(row);
            if has_records && !fetch::admits(row.iter().skip(2).flatten().map(Vec::as_slice)) {
                row.truncate(1);
            }
            reply.rows.push(row);
        }
        replies.push(reply);
    }
    // A later statement's error waits here.
    results.next().await.map(|_| replies)
}

pub fn is_on(setting: &str) -> bool {
    !["0", "OFF"].contains(&setting)
}

/// Takes the reply to [`IS_READ_ONLY`].
pub fn refuse_read_only(reply: Option<&Reply>) -> Result<()> {
    match reply.and_then(|reply| reply.arrays().next()) {
        Some([flag]) if !is_on(&flag) => Ok(()),
        _ => Err(Error::unavailable(READ_ONLY)),
    }
}

impl Pool {
    pub fn new(servers: Servers, config: &Config) -> Self {
        let patience_seconds = config.store_timeout.as_secs().max(2);
        Self { servers, idle: Arc::default(), patience_seconds }
    }

    pub async fn lease(&self, turn: Turn) -> Result<Lease> {
        let (connection, server) = loop {
            let idle = self.idle.lock().pop();
            let Some(Idle { mut connection, server, since }) = idle else {
                break self.find_primary().await?;
            };
            if since.elapsed() < TRUSTED
                || matches!(timeout(CONNECT_TIME, connection.ping()).await, Ok(Ok(())))
            {
                break (connection, server);
            }
        };
        let (state, idle) = (Some(State::Ready(connection)), self.idle.clone());
        Ok(Lease { server, turn: turn.into(), state, is_retired: false, idle })
    }

    async fn find_primary(&self) -> Result<(Conn, Arc<Server>)> {
        let mut errors = Vec::new();
        for host in &self.servers.hosts {
            match timeout(CONNECT_TIME, self.connect(host)).await {
                Ok(Ok(connected)) => return Ok(connected),
                Ok(Err(error)) => errors.push(error),
                Err(_) => errors.push(Error::unavailable("MySQL: no answer within 3 s")),
            }
        }
        let error = errors.into_iter().min_by_key(|error| error.kind() != ErrorKind::Config);
        Err(error.unwrap_or_else(|| Error::config("sink: the URL has no host")))
    }

    async fn connect(&self, host: &Arc<Host>) -> Result<(Conn, Arc<Server>)> {
        let mut connection = host.log_in().await.map_err(not_connected)?;
        let sql = format!(
            "SHOW VARIABLES LIKE 'wsrep_on'; SHOW STATUS LIKE 'wsrep_ready';
             SELECT @@time_zone WHERE @@time_zone <> @@global.time_zone;
             {SETTINGS}, wait_timeout = {};
             SELECT version(), {IS_READ_ONLY}, @@max_allowed_packet, current_user(), connection_id(),
                 (SELECT host FROM information_schema.processlist WHERE id = connection_id()),
                 uuid_short() >> 24, @@hostname, @@port",
            self.patience_seconds
        );
        let replies = query(&mut connection, &sql).await.map_err(not_connected)?;
        let is_set = |place: usize| {
            replies.get(place).into_iter().flat_map(Reply::arrays).any(|[_, value]| is_on(&value))
        };
        if is_set(0) {
            if !is_set(1) {
                return Err(Error::unavailable("MySQL: the Galera node has wsrep_ready = OFF"));
            }
            // Our last write may have gone to another node, and a read must show it.
            let sql = "SET wsrep_sync_wait = @@wsrep_sync_wait | 1, wsrep_dirty_reads = 0";
            query(&mut connection, sql).await.map_err(not_connected)?;
        }
        // Only `init_connect` gives a session a zone other than the server's.
        let zone = replies.get(2).and_then(|reply| reply.arrays().next());
        let row = replies.last().and_then(|reply| reply.arrays().next()).unwrap_or_default();
        // The high bits of a short uuid are the server's id and the second of its start.
        let [version, read_only, packet, account, id, client, started, name, port] = row;
        // An administrator could write to a replica, and anyone could read old values from it.
        if is_on(&read_only) {
            return Err(Error::unavailable(READ_ONLY));
        }
        let (user, place) = account.rsplit_once('@').unwrap_or_default();
        let server = Server {
            is_mariadb: version.contains("MariaDB"),
            version,
            packet_bytes: packet.parse().map_err(Error::unavailable)?,
            account: format!("{}@{}", quoted(user), quoted(place)),
            database: self.servers.database.clone(),
            identity: sink::Server::named(format!("{started} {name} {port}").as_bytes()),
            session: format!("id = {id} AND host = {}", quoted(&client)),
            host: host.clone(),
            zone: zone.map_or("@@global.time_zone".into(), |[zone]| quoted(&zone)),
            logged_in: Instant::now(),
        };
        Ok((connection, server.into()))
    }
}

impl Lease {
    /// Runs statements in one round trip, and gives a reply for each.
    pub async fn run(&mut self, sql: String) -> Replies {
        self.state = match self.state.take() {
            Some(State::Ready(mut connection)) => Some(State::Running(
                async move {
                    let replies = query(&mut connection, &sql).await;
                    (connection, replies)
                }
                .boxed(),
            )),
            _ => None,
        };
        let Some(State::Running(call)) = &mut self.state else {
            return Err(DriverError::ConnectionClosed.into());
        };
        let (connection, replies) = call.await;
        // A connection's buffers never shrink, so one that has carried much is closed, even if that had no room.
        self.is_retired |= fetch::is_large();
        let is_lost =
            replies.as_ref().is_err_and(|it| it.is_fatal() || code(it) == Some(NOT_READY));
        if replies.as_ref().is_err_and(is_denied) {
            self.note_missing_right();
        }
        self.state = (!is_lost).then_some(State::Ready(connection));
        if is_lost {
            // The others most likely went with it.
            self.idle.lock().clear();
        }
        replies
    }

    pub fn note_missing_right(&mut self) {
        self.is_retired |= self.server.logged_in.elapsed() > RIGHTS_LIFE;
    }

    pub fn give_back(mut self) {
        if let (Some(State::Ready(connection)), false) = (self.state.take(), self.is_retired) {
            let (server, since) = (self.server.clone(), Instant::now());
            self.idle.lock().push(Idle { connection, server, since });
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (Some(state), Ok(runtime)) = (self.state.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let (server, turn, idle) = (self.server.clone(), self.turn.clone(), self.idle.clone());
        let is_retired = self.is_retired;
        runtime.spawn(async move {
            let cleaned = timeout(GIVE_UP, clean(state, &server, &turn)).await;
            if let (Ok(Some(connection)), false) = (cleaned, is_retired) {
                idle.lock().push(Idle { connection, server, since: Instant::now() });
            }
        });
    }
}

/// Merely closing a connection would leave its statement running, while a new one took its place.
async fn clean(state: State, server: &Server, turn: &Turn) -> Option<Conn> {
    let mut connection = match state {
        State::Ready(connection) => connection,
        State::Running(mut call) => match timeout(GRACE, &mut call).await {
            Ok((connection, _)) => connection,
            Err(_) => {
                // Callers with short deadlines never see the wait for a lock end.
                turn.note_stalled(true);
                let _ = kill(server).await;
                drop(call.await);
                return None;
            }
        },
    };
    // After a failover, only a new connection can find the primary.
    let replies =
        query(&mut connection, &format!("{ROLLBACK}; SELECT {IS_READ_ONLY}")).await.ok()?;
    refuse_read_only(replies.last()).ok().map(|()| connection)
}

async fn kill(server: &Server) -> Result<(), mysql_async::Error> {
    let mut other = server.host.log_in().await?;
    let sql = format!("SELECT id FROM information_schema.processlist WHERE {}", server.session);
    if let Some(id) = other.query_first::<u64, _>(sql).await? {
        other.query_drop(format!("KILL {id}")).await?;
    }
    other.disconnect().await
}
