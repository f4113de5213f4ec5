//! Accepts connections, and closes those that are idle or stalled.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::Request};
use coalescer_model::{Error, Result, config::Service};
use futures::{TryFutureExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Body as _, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::{sleep, sleep_until, timeout},
};
use tower::ServiceExt;

use crate::{Stopping, access::Caller};

/// How long the last answers get to leave, once the coalescer has stopped.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// How long a new connection has for its handshake and its first call.
pub const GREETING: Duration = Duration::from_secs(10);
/// At the cap on connections, those idle for this long make room.
const IDLE_WHEN_CROWDED: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    pub tls: Option<Arc<rustls::ServerConfig>>,
    settings: Service,
}

/// What all connections to one address share.
struct Site {
    routes: Box<dyn Fn(&Request) -> Router + Send + Sync>,
    protocol: auto::Builder<TokioExecutor>,
    tls: Option<Arc<rustls::ServerConfig>>,
    idle_timeout: Duration,
    crowded: Notify,
    ended: Stopping,
}

/// The calls under way on one connection, and when the last one ended.
#[derive(Default)]
struct Activity(Mutex<(usize, Option<Instant>)>);

struct Call(Arc<Activity>);

impl Activity {
    fn begin(self: &Arc<Self>, counts: bool) -> Option<Call> {
        let mut state = self.0.lock();
        state.0 += usize::from(counts);
        state.1.get_or_insert_with(Instant::now);
        counts.then(|| Call(self.clone()))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state = (state.0 - 1, Some(Instant::now()));
    }
}

impl Listener {
    pub async fn bind(
        address: SocketAddr,
        tls: Option<Arc<rustls::ServerConfig>>,
        settings: &Service,
    ) -> Result<Self> {
        // A port may come free and an address may come up, so a supervisor should try again.
        let failed = |error: std::io::Error| {
            use std::io::ErrorKind::{AddrInUse, AddrNotAvailable};
            let may_pass = matches!(error.kind(), AddrInUse | AddrNotAvailable);
            let message = format!("cannot listen on {address}: {error}");
            if may_pass { Error::unavailable(message) } else { Error::config(message) }
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            tls,
            settings: settings.clone(),
        })
    }

    /// `routes` chooses those for each request.
    pub async fn serve(
        self,
        routes: impl Fn(&Request) -> Router + Send + Sync + 'static,
        ended: Stopping,
    ) {
        let Service { max_streams, idle_timeout, .. } = self.settings;
        let mut protocol = auto::Builder::new(TokioExecutor::new());
        protocol
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(30))
            .max_concurrent_streams(max_streams)
            // Far above a stream's, so that streams that are held back do not stall their neighbours.
            .initial_connection_window_size(16 << 20)
            .initial_stream_window_size(256 << 10);
        let site = Arc::new(Site {
            routes: Box::new(routes),
            protocol,
            tls: self.tls.clone(),
            idle_timeout,
            crowded: Notify::new(),
            ended: ended.clone(),
        });
        self.accept(&site.crowded, |socket| site.clone().attend(socket), ended).await;
    }

    /// At the cap on connections, it tells those that wait on `crowded`.
    pub async fn accept<F: Future<Output = ()> + Send + 'static>(
        &self,
        crowded: &Notify,
        attend: impl Fn(TcpStream) -> F,
        ended: Stopping,
    ) {
        let (mut open, max_connections) = (JoinSet::new(), self.settings.max_connections);
        let accept = async {
            loop {
                let accepted = self.socket.accept().await;
                while open.try_join_next().is_some() {}
                // An error is mostly a lack of file descriptors, which is a cap as well.
                if accepted.is_err() || open.len() >= max_connections as usize {
                    for _ in 0..8 {
                        crowded.notify_waiters();
                        sleep(IDLE_WHEN_CROWDED / 4).await;
                        if open.try_join_next().is_some() {
                            break;
                        }
                    }
                }
                if let Ok((socket, _)) = accepted
                    && open.len() < max_connections as usize
                {
                    let _ = socket.set_nodelay(true);
                    open.spawn(attend(socket));
                }
            }
        };
        tokio::select! { () = accept => {}, () = ended.begins() => {} }
        let _ = timeout(LAST_ANSWERS, open.join_all()).await;
    }
}

/// A body that fails once the time is over. To end it would pass a part off as the whole.
fn within(time: Duration, mut body: Incoming) -> Body {
    let (deadline, mut timer) = (Instant::now().checked_add(time), None);
    Body::new(StreamBody::new(stream::poll_fn(move |context| {
        let frame = Pin::new(&mut body).poll_frame(context).map_err(io::Error::other);
        let Some(deadline) = deadline.filter(|_| frame.is_pending()) else { return frame };
        let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(deadline.into())));
        timer.as_mut().poll(context).map(|()| Some(Err(io::ErrorKind::TimedOut.into())))
    })))
}

impl Site {
    async fn attend(self: Arc<Self>, socket: TcpStream) {
        let activity = Arc::<Activity>::default();
        let caller = socket.peer_addr().map(Caller::at).unwrap_or_default();
        let Some(tls) = self.tls.clone() else {
            return self.converse(socket, caller, activity).await;
        };
        let handshake = tokio::select! {
            handshake = tokio_rustls::TlsAcceptor::from(tls).accept(socket) => handshake,
            () = self.is_unwanted(&activity) => return,
        };
        match handshake {
            Ok(socket) => self.converse(socket, caller, activity).await,
            Err(error) => tracing::debug!(%error, "a TLS handshake failed"),
        }
    }

    async fn converse(
        self: Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        caller: Caller,
        activity: Arc<Activity>,
    ) {
        let (site, calls, patience) = (self.clone(), activity.clone(), self.idle_timeout);
        let service = service_fn(move |request: Request<_>| {
            // Health needs no token, so it must not keep a connection from being idle.
            let call = calls.begin(!request.uri().path().starts_with("/grpc.health."));
            // A write stream keeps its own time. Any other request that stalls is cut short.
            let patience = if request.uri().path().ends_with("/WriteStream") {
                Duration::MAX
            } else {
                patience
            };
            let mut request = request.map(|body| within(patience, body));
            request.extensions_mut().insert(caller.clone());
            (site.routes)(&request).oneshot(request).map_ok(|response| {
                response.map(|body| {
                    body.map_err(move |error| {
                        let _lives_as_long_as_the_body = &call;
                        error
                    })
                })
            })
        });
        let mut connection =
            std::pin::pin!(self.protocol.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            _ = &mut connection => return,
            () = self.is_unwanted(&activity) => {}
        }
        connection.as_mut().graceful_shutdown();
        // A call may have crossed the goodbye on the wire.
        while timeout(IDLE_WHEN_CROWDED / 4, &mut connection).await.is_err()
            && activity.0.lock().0 > 0
        {}
    }

    /// Ends when the connection has been idle for too long, or the service has ended.
    async fn is_unwanted(&self, activity: &Activity) {
        let (opened, mut is_crowded) = (Instant::now(), false);
        loop {
            let (calls, last) = *activity.0.lock();
            let limit =
                if last.is_some() { self.idle_timeout } else { self.idle_timeout.min(GREETING) };
            let idle = if calls > 0 { Duration::ZERO } else { last.unwrap_or(opened).elapsed() };
            if idle >= limit || is_crowded && idle >= IDLE_WHEN_CROWDED {
                return;
            }
            is_crowded = tokio::select! {
                () = sleep(limit - idle) => false,
                () = self.crowded.notified() => true,
                () = self.ended.clone().begins() => return,
            };
        }
    }
}
