//! The Redis protocol.
//!
//! A [`session`] cuts its client's bytes into steps. Increments and expiries [`merge`]. The rest
//! passes through to [`redis`] if that is the store, and is worked out from [`rows`] if not.

mod fold;
mod gate;
mod json;
mod login;
mod merge;
mod meters;
mod op;
mod redis;
mod reply;
mod request;
mod rows;
mod session;
mod view;
mod wire;

use std::{sync::Arc, time::Duration};

use tokio::{net::TcpStream, sync::Notify, time::timeout};

use self::{
    gate::{Gate, Hold},
    meters::Meters,
    redis::Redis,
    reply::Reply,
    request::Command,
    view::Layout,
    wire::{Flow, Gone, Socket, Wire},
};
use super::{
    Stopping,
    access::Access,
    connections::{GREETING, Listener},
    part_of_memory,
};
use crate::{
    Ack, Builder, Coalescer, Config, Error, ErrorKind, Receipt, RecordId, Result, Update,
    config::{Answers, OnReject},
    handle::{Room, Unsynced},
    model::{Millis, Patch},
    sink::redis::raw,
};

/// A command, or a transaction, on its way to its reply.
enum Step {
    Ready(Reply),
    One(Command),
    Exec(Vec<Command>),
    Write(Box<Update>),
}

impl Step {
    #[inline]
    fn commands(&self) -> &[Command] {
        match self {
            Self::One(command) => std::slice::from_ref(command),
            Self::Exec(commands) => commands,
            Self::Ready(_) | Self::Write(_) => &[],
        }
    }
}

/// One connection's client.
struct Client {
    wire: Wire,
    /// No reply may leave before these updates are durable.
    unsynced: Unsynced,
    is_admin: bool,
}

impl Client {
    /// It comes before any use of the socket. If it fails, the client sees what a crash would show.
    async fn sync(&mut self, front: &Front) -> Flow {
        front.coalescer.sync(&mut self.unsynced).await.map_err(|_| Gone)
    }

    async fn make_room(&mut self, front: &Front) -> Flow {
        if self.wire.is_crowded() {
            self.sync(front).await?;
            self.wire.make_room().await?;
        }
        Ok(())
    }
}

/// What has to be settled before the coalescer opens.
pub struct Setup {
    listener: Listener,
    redis: Option<Redis>,
    meters: Meters,
}

impl std::fmt::Debug for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.listener.fmt(f)
    }
}

/// What all connections share.
struct Front {
    coalescer: Coalescer,
    redis: Option<Redis>,
    access: Arc<Access>,
    gate: Gate,
    meters: Meters,
    requests: Room,
    replies: Room,
    /// Whether any table has local answers, or reads are cached.
    keeps_copies: bool,
    /// How long a raw key's updates gather.
    window: Millis,
}

impl Setup {
    pub fn new(listener: Listener, builder: Builder) -> Result<(Self, Builder)> {
        let redis = if builder.has_own_sink() { None } else { Redis::new(builder.config())? };
        let meters = Meters::new(&builder.config().monitor);
        // A raw key's notes must not be stored without the numbers that they came with.
        let builder = match redis {
            Some(_) => builder.table(raw::TABLE, |table| table.on_reject = Some(OnReject::Record)),
            None => builder,
        };
        Ok((Self { listener, redis, meters }, builder))
    }

    pub fn address(&self) -> std::net::SocketAddr {
        self.listener.address
    }

    pub async fn serve(
        self,
        coalescer: &Coalescer,
        access: Arc<Access>,
        stopping: Stopping,
        ended: Stopping,
    ) {
        let Self { listener, redis, meters } = self;
        let config = &coalescer.engine().host.config;
        let answers = config.tables.values().filter_map(|table| table.answers);
        let handle = coalescer.with_waiting_room(part_of_memory(coalescer, 16));
        let front = Arc::new(Front {
            coalescer: handle.on_terms(Ack::Durable, config.service.max_wait),
            redis,
            access,
            gate: Gate::default(),
            meters,
            requests: Room::new(part_of_memory(coalescer, 16)),
            replies: Room::new(part_of_memory(coalescer, 4)),
            keeps_copies: config.reads.cache > 0
                || config.reads.share
                || answers.chain([config.answers]).any(|it| it == Answers::Local),
            window: (coalescer.engine().host.settings.rules(raw::TABLE).window / 1000) as Millis,
        });
        if let Some(redis) = front.redis.as_ref().filter(|_| front.keeps_copies) {
            coalescer.engine().set_twins(redis.twins());
        }
        let attend = |socket| attend(front.clone(), socket, listener.tls.clone(), stopping.clone());
        listener.accept(&Notify::new(), attend, ended).await;
    }
}

async fn attend(
    front: Arc<Front>,
    socket: TcpStream,
    tls: Option<Arc<rustls::ServerConfig>>,
    stopping: Stopping,
) {
    let Ok(address) = socket.local_addr() else { return };
    let socket: Box<dyn Socket> = match tls {
        None => Box::new(socket),
        Some(tls) => {
            match timeout(GREETING, tokio_rustls::TlsAcceptor::from(tls).accept(socket)).await {
                Ok(Ok(socket)) => Box::new(socket),
                _ => return tracing::debug!("a TLS handshake failed"),
            }
        }
    };
    let _connected = front.meters.connected();
    session::converse(
        &front,
        Wire::new(socket, &front.requests, &front.replies),
        address,
        stopping,
    )
    .await;
}

impl Front {
    fn config(&self) -> &Config {
        &self.coalescer.engine().host.config
    }

    /// How long a command waits for the store to take what is pending.
    fn patience(&self) -> Duration {
        self.config().service.max_wait.max(Duration::from_secs(1))
    }

    #[inline]
    fn layout(&self) -> Layout {
        if self.redis.is_some() { Layout::Raw } else { Layout::Row }
    }

    /// A key's record, and whether its answers are local.
    fn locate(&self, key: &[u8]) -> (RecordId, bool) {
        let is_local = |table: &str| self.coalescer.intake().has_local_answers(table);
        match &self.redis {
            Some(redis) => (redis::raw_record(key), is_local(&redis.table_of(key, self.config()))),
            None => {
                let record = rows::record(key, self.config());
                let is_local = is_local(&record.table);
                (record, is_local)
            }
        }
    }

    fn is_storable(&self, record: &RecordId, patch: &Patch) -> bool {
        self.coalescer.intake().sink.prepare(&mut record.clone(), &mut patch.clone()).is_ok()
    }

    /// The hold ends once the updates are accepted. The results may be told once `unsynced` is synced.
    async fn write(
        &self,
        updates: Vec<Result<Update>>,
        is_atomic: bool,
        hold: Option<Hold<'_>>,
        unsynced: &mut Unsynced,
    ) -> Vec<Result<Receipt>> {
        let count = updates.len();
        let terms = crate::engine::Terms { is_atomic, ..Default::default() };
        let admitted = self.coalescer.admit(self.coalescer.check(updates, terms)).await;
        drop(hold);
        let results = timeout(self.patience(), self.coalescer.results(admitted, unsynced)).await;
        results.unwrap_or_else(|_| {
            let why = "the store has not answered in time, so this may or may not take effect";
            vec![Err(Error::new(ErrorKind::InDoubt, why)); count]
        })
    }
}

/// Panics if any bytes upset a parser, or if their pieces make a difference to it.
#[doc(hidden)]
pub fn fuzz_resp(bytes: &[u8]) {
    let whole = request::parse_in_pieces(bytes, usize::MAX);
    assert_eq!(request::parse_in_pieces(bytes, 1), whole);
    for command in whole.0 {
        let _ = op::read(&command, 0);
        assert_eq!(redis::frame_end(&command.frame, 1), Some(command.frame.len()));
    }
    assert_eq!(redis::frame_end(bytes, 1), redis::frame_end(bytes, usize::MAX));
}

#[cfg(test)]
mod tests {
    #[test]
    fn mangled_frames_upset_no_parser() {
        let rng = &mut fastrand::Rng::with_seed(1);
        let seed = b"*3\r\n$11\r\nincrbyfloat\r\n$1\r\nk\r\n$5\r\n1e-28\r\nexpire \"k\\x41\" 9 'nx'\r\n%1\r\n|0\r\n_\r\n";
        for _ in 0..20_000 {
            let mut bytes = seed[rng.usize(..2) * rng.usize(..seed.len())..].to_vec();
            for _ in 0..rng.usize(..4) {
                let (at, byte) =
                    (rng.usize(..bytes.len()), *rng.choice(b"*$%|-0199e\r\n\"\\ \xff").unwrap());
                if rng.bool() { bytes[at] = byte } else { bytes.insert(at, byte) }
            }
            super::fuzz_resp(&bytes);
        }
    }
}
