//! The Redis protocol.
//!
//! A `session` cuts its client's bytes into steps. Increments and expiries `merge`. The rest
//! passes through to `redis` if that is the store, and is worked out from `rows` if not.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod client;
mod encode;
mod fold;
mod forward;
mod front;
mod gate;
mod heat;
mod json;
mod login;
mod merge;
mod meters;
mod multi;
mod op;
mod redis;
mod reload;
mod reply;
mod request;
mod rows;
mod script;
mod session;
mod setting;
mod step;
mod view;
mod wire;

use std::{sync::Arc, time::Duration};

use coalescer_engine::Builder;
use coalescer_front::{
    Stopping,
    access::{Access, Caller},
    backend::Backend,
    connections::{GREETING, Listener, TLS_BYTES},
};
use coalescer_model::Result;
use coalescer_redis::keys::RAW_TABLE;
use tokio::{net::TcpStream, sync::Notify, time::timeout};

pub use self::reload::Reloader;
use self::{
    front::Front,
    heat::Heat,
    meters::Meters,
    redis::Redis,
    script::Scripts,
    wire::{Socket, Wire},
};

/// What a connection takes with its link to Redis, its allowances and its first commands.
const CONNECTION_BYTES: u64 = 12 << 10;

/// What has to be settled before the coalescer opens.
pub struct Setup {
    listener: Listener,
    reloader: Reloader,
    meters: Meters,
}

impl std::fmt::Debug for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.listener.fmt(f)
    }
}

impl Setup {
    pub fn new(listener: Listener, builder: Builder) -> Result<(Self, Builder)> {
        let redis = if builder.has_own_sink() { None } else { Redis::new(builder.config())? };
        let meters = Meters::new(&builder.config().monitor);
        let reloader = Reloader::new(redis, builder.config());
        let builder = builder.with(|config| reloader.complete(config));
        Ok((Self { listener, reloader, meters }, builder))
    }

    pub fn reloader(&self) -> Reloader {
        self.reloader.clone()
    }

    pub fn is_inherited(&self) -> bool {
        self.listener.is_inherited
    }

    pub fn address(&self) -> std::net::SocketAddr {
        self.listener.address
    }

    /// From this call on, the backend runs other instances' commands. The future serves the port.
    pub fn serve(
        self,
        backend: &Backend,
        access: Arc<Access>,
        stopping: Stopping,
        (leaving, ended): (Stopping, Stopping),
    ) -> impl Future<Output = ()> {
        let Self { listener, reloader: Reloader { redis, is_strict }, meters } = self;
        let (host, config) = (backend.host(), &backend.host().config);
        let has_local_answers = reload::has_local_answers(config);
        let keeps_copies = config.reads.cache > 0 || config.reads.share || has_local_answers;
        let window = Duration::from_micros(host.settings.rules(RAW_TABLE).window);
        let front = Arc::new(Front {
            is_strict,
            has_typed_keys: backend.intake().has_typed_keys(),
            backend: backend.clone(),
            redis,
            access,
            gate: Arc::default(),
            heat: Heat::new(config.redis.hot_above, window).into(),
            scripts: Scripts::new(&host.memory.account).into(),
            meters,
            has_local_answers: has_local_answers && backend.alone().is_some(),
            keeps_copies: keeps_copies && backend.alone().is_some(),
        });
        if let Some((redis, engine)) = front.redis.as_ref().zip(front.copies()) {
            engine.set_twins(redis.twins());
        }
        if let Backend::Cluster(cluster) = backend {
            let _ = cluster.commands.set(session::runner(&front, listener.address, ended.clone()));
        }
        let is_secured = front.redis.as_deref().is_some_and(Redis::has_tls);
        let bytes = CONNECTION_BYTES + if is_secured { TLS_BYTES } else { 0 };
        async move {
            let attend =
                |socket| attend(front.clone(), socket, listener.tls.get(), stopping.clone());
            listener
                .accept((&host.memory.account, bytes), &Notify::new(), attend, (leaving, ended))
                .await;
        }
    }
}

async fn attend(
    front: Arc<Front>,
    socket: TcpStream,
    tls: Option<Arc<rustls::ServerConfig>>,
    stopping: Stopping,
) {
    let Ok(address) = socket.local_addr() else { return };
    let caller = socket.peer_addr().map(Caller::at).unwrap_or_default();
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
        (Wire::new(socket, &front.memory().account), caller),
        address,
        stopping,
        None,
    )
    .await;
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
