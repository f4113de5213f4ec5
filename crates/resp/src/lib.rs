//! The Redis protocol.
//!
//! A [`session`] cuts its client's bytes into steps. Increments and expiries [`merge`]. The rest
//! passes through to [`redis`] if that is the store, and is worked out from [`rows`] if not.

mod fold;
mod forward;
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

use coalescer_engine::{Ack, Builder, Coalescer, Receipt, Room, Terms, Unsynced};
use coalescer_front::{
    Stopping,
    access::Access,
    backend::{Admitted, Backend, Order},
    connections::{GREETING, Listener},
};
use coalescer_model::{
    Config, Error, ErrorKind, Millis, Patch, RecordId, Result, Update,
    config::{Answers, OnReject},
    sink::names,
};
use coalescer_redis::raw;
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

/// A command, or a transaction, on its way to its reply.
#[derive(Clone)]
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
        let Some(coalescer) = front.backend.alone() else { return Ok(()) };
        coalescer.sync(&mut self.unsynced).await.map_err(|_| Gone)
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
    backend: Backend,
    redis: Option<Redis>,
    access: Arc<Access>,
    gate: Arc<Gate>,
    meters: Meters,
    requests: Room,
    replies: Room,
    /// Whether any table has local answers, or reads are cached.
    keeps_copies: bool,
    /// Whether a key must name a configured table.
    is_strict: bool,
    has_typed_keys: bool,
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
        backend: &Backend,
        access: Arc<Access>,
        stopping: Stopping,
        ended: Stopping,
    ) {
        let Self { listener, redis, meters } = self;
        let (host, config) = (backend.host(), &backend.host().config);
        let answers = config.tables.values().filter_map(|table| table.answers);
        let keeps_copies = config.reads.cache > 0
            || config.reads.share
            || answers.chain([config.answers]).any(|it| it == Answers::Local);
        // Redis's keys need no tables, and without any there is no name to mistype.
        let has_tables = config.tables.keys().any(|table| table != raw::TABLE);
        let front = Arc::new(Front {
            is_strict: config.is_strict() && (redis.is_none() || has_tables),
            has_typed_keys: backend.intake().has_typed_keys(),
            backend: backend.with_waiting_room(16),
            redis,
            access,
            gate: Arc::default(),
            meters,
            requests: Room::new(host.part_of_memory(16)),
            replies: Room::new(host.part_of_memory(4)),
            keeps_copies: keeps_copies && backend.alone().is_some(),
            window: (host.settings.rules(raw::TABLE).window / 1000) as Millis,
        });
        if let Some((redis, engine)) = front.redis.as_ref().zip(front.copies()) {
            engine.set_twins(redis.twins());
        }
        if let Backend::Cluster(cluster) = backend {
            let _ = cluster.commands.set(forward::runner(&front, listener.address, ended.clone()));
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
        false,
    )
    .await;
}

impl Front {
    fn config(&self) -> &Config {
        &self.backend.host().config
    }

    /// The engine, if it keeps copies that commands must respect. In a cluster, commands pass to
    /// Redis from any instance, so they rely on none.
    fn copies(&self) -> Option<&Coalescer> {
        self.backend.alone().filter(|_| self.keeps_copies)
    }

    /// The same in front of one shard.
    fn on(&self, backend: Backend) -> Self {
        Self {
            backend,
            redis: None,
            access: self.access.clone(),
            gate: self.gate.clone(),
            meters: self.meters.clone(),
            requests: self.requests.clone(),
            replies: self.replies.clone(),
            ..*self
        }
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
        let is_local = |table: &str| {
            self.backend.alone().is_some_and(|it| it.intake().has_local_answers(table))
        };
        match &self.redis {
            Some(redis) => (redis::raw_record(key), is_local(&redis.table_of(key, self.config()))),
            None => {
                let record = rows::record(key, self.config());
                let is_local = is_local(&record.table);
                (record, is_local)
            }
        }
    }

    /// Refuses a key that would fall through to a table which it does not name.
    #[inline]
    fn admit(&self, key: &[u8]) -> Result<(), Reply> {
        if self.has_typed_keys {
            self.check_type(key)?;
        }
        let is_named = || match &self.redis {
            Some(redis) => redis.names_table(key, self.config()),
            None => rows::names_table(key, self.config()),
        };
        if !self.is_strict || is_named() {
            return Ok(());
        }
        Err(Reply::error(
            "coalescer: the key does not start with the name of a [tables.NAME] in the \
             configuration and a colon, and strict_tables is on",
        ))
    }

    /// A command cannot say whether its digits are an integer or text.
    fn check_type(&self, key: &[u8]) -> Result<(), Reply> {
        let RecordId { table, key, .. } = rows::record(key, self.config());
        let is_digits =
            matches!(&key, coalescer_model::Key::Text(text) if names::integer(text).is_some());
        if !is_digits || self.config().tables.get(&*table).is_some_and(|it| it.key_type.is_some()) {
            return Ok(());
        }
        Err(Reply::error(format_args!(
            "coalescer: in Aerospike, these digits can be an integer key or a text key; set \
             key_type = \"integer\" or \"text\" in [tables.{table}]"
        )))
    }

    fn is_storable(&self, record: &RecordId, patch: &Patch) -> bool {
        self.backend.intake().sink.prepare(&mut record.clone(), &mut patch.clone()).is_ok()
    }

    /// The hold ends once the updates are accepted. The results may be told once `unsynced` is synced.
    async fn write(
        &self,
        updates: Vec<Result<Update>>,
        terms: Terms,
        hold: Option<Hold<'_>>,
        unsynced: &mut Unsynced,
    ) -> Vec<Result<Receipt>> {
        let count = updates.len();
        let checked =
            self.backend.check(updates, terms, (Ack::Durable, self.config().service.max_wait));
        let admitted = checked.admit(&mut Order::default()).await;
        drop(hold);
        let results = match admitted {
            Admitted::Alone(coalescer, admitted) => {
                timeout(self.patience(), coalescer.results(admitted, unsynced)).await
            }
            // It may also have to wait for an owner.
            Admitted::Cluster(results) => timeout(2 * self.patience(), results).await,
        };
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
