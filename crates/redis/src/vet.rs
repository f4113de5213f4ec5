//! Shows the engine's witness the server that a connection has reached.

use coalescer_model::{Error, Result, sink::Server};
use coalescer_support::witness::{self, Check};
use parking_lot::Mutex;
use redis::{RedisError, ServerError, Value, aio::MultiplexedConnection};

use crate::{keys, reply};

pub enum Stop {
    Refused(Error),
    Server(ServerError),
    Connection(RedisError),
}

#[derive(Default)]
pub struct Identity(Mutex<Option<Server>>);

impl Identity {
    /// `None` for a replica. It is asked anew for each `view`.
    async fn of(
        &self,
        connection: &mut MultiplexedConnection,
        view: u64,
    ) -> Result<Option<Server>, Stop> {
        let last = *self.0.lock();
        if let Some(server) = last.filter(|it| it.view == view) {
            return Ok(Some(server));
        }
        let info = redis::cmd("INFO").arg(&["server", "replication", "memory"]).clone();
        let text = match connection.send_packed_command(&info).await.map_err(Stop::Connection)? {
            Value::ServerError(it) if !["NOPERM", "ERR"].contains(&it.code()) => {
                return Err(Stop::Server(it));
            }
            info => reply::text(&info),
        };
        let lines = reply::info(&text);
        let line = |name| lines.get(name).copied().unwrap_or_default();
        let is_known = !line("run_id").is_empty();
        let own = || last.map_or_else(|| fastrand::u64(..), |it| it.id);
        let named = Server::named([line("run_id"), line("master_replid")].concat().as_bytes());
        let may_evict = line("maxmemory") != "0" && line("maxmemory_policy") != "noeviction";
        let server =
            Server { id: if is_known { named.id } else { own() }, view, is_known, may_evict };
        *self.0.lock() = Some(server).filter(|_| line("role") != "slave");
        Ok(*self.0.lock())
    }

    /// `holds` says which slots the server has.
    pub async fn vet(
        &self,
        connection: &mut MultiplexedConnection,
        (view, holds): (u64, &(dyn Fn(u16) -> bool + Sync)),
        is_cluster: bool,
    ) -> Result<(), Stop> {
        let Some(server) = self.of(connection, view).await? else { return Ok(()) };
        let check = witness::check(server, holds).map_err(Stop::Refused)?;
        let Some(Check { writers, finish }) = check else { return Ok(()) };
        let (mut reads, mut replies) = (redis::pipe(), Vec::new());
        for &(slot, writer) in &writers {
            reads.get(format!("{}{writer}", keys::fence_prefix(is_cluster.then_some(slot))));
        }
        if !writers.is_empty() {
            let sent = connection.send_packed_commands(&reads, 0, writers.len()).await;
            replies = sent.map_err(Stop::Connection)?;
        }
        let (writers, mut elsewhere) = (Vec::from_iter(writers.iter().map(|it| it.1)), Vec::new());
        for (&writer, reply) in writers.iter().zip(&replies) {
            match reply {
                Value::ServerError(it) if it.code() == "ASK" => elsewhere.push(writer),
                Value::ServerError(it) => return Err(Stop::Server(it.clone())),
                _ => {}
            }
        }
        reply::fence(&writers, &replies)
            .and_then(|it| finish(&it, &elsewhere))
            .map_err(Stop::Refused)
    }
}
