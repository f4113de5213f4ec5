//! Accepts connections, and closes those that are idle or stalled.

use std::{
    future::poll_fn,
    io,
    io::ErrorKind::{AddrInUse, AddrNotAvailable},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, Version, header::CONNECTION},
    response::IntoResponse,
};
use coalescer_engine::{Account, Holder, Reserved};
use coalescer_model::{Error, Result, config::Service};
use futures::{FutureExt, TryFutureExt, stream};
use http_body_util::StreamBody;
use hyper::{
    body::{Bytes, Frame, SizeHint},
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

use crate::{
    Prepaid, Stopping,
    access::Caller,
    traffic::{Paced, STREAM_WINDOW, TrackedBody, Traffic},
};

/// How long the last answers get to leave, once the coalescer has stopped.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// Before it hands inherited sockets on, a service still takes calls for this long. Halfway through,
/// it tells the connections that are left to end.
pub const HANDOVER: Duration = Duration::from_millis(400);
/// How long a new connection has for its handshake and its first call.
pub const GREETING: Duration = Duration::from_secs(10);
/// At the cap on connections, those idle for this long make room.
const IDLE_WHEN_CROWDED: Duration = Duration::from_millis(500);

/// What a connection takes with its buffers and its first calls, what TLS adds, and each further call.
const HTTP_BYTES: u64 = 64 << 10;
pub const TLS_BYTES: u64 = 40 << 10;
const CALL_BYTES: u64 = 6 << 10;
const FIRST_CALLS: usize = 2;
/// So many are accepted whatever the account holds, so that probes and operators get through.
const SURE_CONNECTIONS: usize = 16;

#[derive(Debug)]
pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    pub tls: Certificates,
    /// Its socket outlives this process, so connections that are left in it wait for the next.
    pub is_inherited: bool,
    settings: Service,
}

/// The service's side of TLS, if that is on. New connections follow a reload.
#[derive(Clone, Debug)]
pub struct Certificates(Arc<Mutex<Option<Arc<rustls::ServerConfig>>>>);

impl Certificates {
    pub fn read(settings: &Service) -> Result<Self> {
        Ok(Self(Arc::new(coalescer_support::tls::server(&settings.tls)?.map(Arc::new).into())))
    }

    pub fn get(&self) -> Option<Arc<rustls::ServerConfig>> {
        self.0.lock().clone()
    }

    pub fn replace(&self, new: &Self) {
        *self.0.lock() = new.get();
    }
}

/// What all connections to one address share.
struct Site {
    routes: Box<dyn Fn(&Request) -> Router + Send + Sync>,
    protocol: auto::Builder<TokioExecutor>,
    tls: Certificates,
    idle_timeout: Duration,
    account: Arc<Account>,
    crowded: Notify,
    /// From then on, each response over HTTP/1 is its connection's last.
    leaving: Stopping,
    /// Whether the next process will take the connections that are made anew.
    is_handed_on: bool,
    ended: Stopping,
}

#[derive(Default)]
struct Activity(Mutex<Calls>);

/// Those under way on one connection, those that keep it from being idle, and when the last ended.
#[derive(Clone, Copy, Default)]
struct Calls {
    all: usize,
    counted: usize,
    last: Option<Instant>,
}

struct Call {
    activity: Arc<Activity>,
    counts: bool,
    _room: Reserved,
}

impl Activity {
    fn begin(self: &Arc<Self>, counts: bool, _room: Reserved) -> Call {
        let mut calls = self.0.lock();
        (calls.all, calls.counted) = (calls.all + 1, calls.counted + usize::from(counts));
        calls.last.get_or_insert_with(Instant::now);
        Call { activity: self.clone(), counts, _room }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.activity.0.lock();
        calls.all -= 1;
        if self.counts {
            (calls.counted, calls.last) = (calls.counted - 1, Some(Instant::now()));
        }
    }
}

/// A response's body, with which its call ends.
struct Leaving {
    body: Body,
    traffic: Option<Arc<Traffic>>,
    _call: Call,
}

impl hyper::body::Body for Leaving {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        let Some(traffic) = &self.traffic else { return frame };
        frame.map_ok(|frame| frame.map_data(|bytes| traffic.leaving(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Listener {
    /// It takes the one of the `inherited` sockets that has this address, if there is one.
    pub async fn bind(
        (address, inherited): (SocketAddr, &mut Vec<std::net::TcpListener>),
        tls: Certificates,
        settings: &Service,
    ) -> Result<Self> {
        // A port may come free and an address may come up, so a supervisor should try again.
        let failed = |error: std::io::Error| {
            let may_pass = matches!(error.kind(), AddrInUse | AddrNotAvailable);
            let message = format!("cannot listen on {address}: {error}");
            if may_pass { Error::unavailable(message) } else { Error::config(message) }
        };
        let found = inherited.extract_if(.., |it| it.local_addr().ok() == Some(address)).next();
        let is_inherited = found.is_some();
        let socket = match found {
            Some(socket) => {
                socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket))
            }
            None => match TcpListener::bind(address).await {
                // `[::]` stands for every address, also on a machine that has no IPv6.
                Err(error)
                    if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != AddrInUse =>
                {
                    TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
                }
                bound => bound,
            },
        };
        let socket = socket.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            tls,
            is_inherited,
            settings: settings.clone(),
        })
    }

    /// `routes` chooses those for each request.
    pub async fn serve(
        self,
        routes: impl Fn(&Request) -> Router + Send + Sync + 'static,
        account: &Arc<Account>,
        (leaving, ended): (Stopping, Stopping),
    ) {
        let Service { max_streams, idle_timeout, .. } = self.settings;
        let mut protocol = auto::Builder::new(TokioExecutor::new());
        protocol.http1().max_buf_size(32 << 10);
        protocol
            .http2()
            .max_send_buf_size(64 << 10)
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(30))
            .max_concurrent_streams(max_streams)
            // Far above a stream's, so that streams that are held back do not stall their neighbours.
            .initial_connection_window_size(16 << 20)
            .initial_stream_window_size(STREAM_WINDOW);
        let site = Arc::new(Site {
            routes: Box::new(routes),
            protocol,
            tls: self.tls.clone(),
            idle_timeout,
            account: account.clone(),
            crowded: Notify::new(),
            leaving: leaving.clone(),
            is_handed_on: self.is_inherited,
            ended: ended.clone(),
        });
        let attend = |socket| site.clone().attend(socket);
        self.accept((account, HTTP_BYTES), &site.crowded, attend, (leaving, ended)).await;
    }

    /// Each connection takes so many bytes, without TLS. At a cap on them, it tells those that wait on `crowded`.
    pub async fn accept<F: Future<Output = ()> + Send + 'static>(
        &self,
        (account, bytes): (&Arc<Account>, u64),
        crowded: &Notify,
        attend: impl Fn(TcpStream) -> F,
        (leaving, ended): (Stopping, Stopping),
    ) {
        let (mut open, max_connections) = (JoinSet::new(), self.settings.max_connections);
        let bytes = bytes + if self.tls.get().is_some() { TLS_BYTES } else { 0 };
        let seat = |open: usize| -> Option<Reserved> {
            let mut seat = account.open(Holder::Connections);
            seat.resize(if open < SURE_CONNECTIONS { bytes } else { 0 });
            (open < max_connections as usize && seat.try_resize(bytes)).then_some(seat)
        };
        let accept = async {
            let mut waits_at = Instant::now();
            loop {
                let accepted = self.socket.accept().await;
                while open.try_join_next().is_some() {}
                // An error is mostly a lack of file descriptors, which is a cap as well.
                if accepted.is_err() || seat(open.len()).is_none() {
                    // Where a wait has made no room, those that queued up behind it are closed at once.
                    let waits = accepted.is_err() || Instant::now() >= waits_at;
                    if waits && !make_room(&mut open, crowded).await {
                        waits_at = Instant::now() + IDLE_WHEN_CROWDED;
                    }
                }
                if let Ok((socket, _)) = accepted
                    && let Some(seat) = seat(open.len())
                {
                    let _ = socket.set_nodelay(true);
                    open.spawn(attend(socket).map(|()| drop(seat)));
                }
            }
        };
        let last = if self.is_inherited { leaving } else { ended.clone() };
        tokio::select! { biased; () = last.begins() => {}, () = accept => {} }
        ended.begins().await;
        let _ = timeout(LAST_ANSWERS, open.join_all()).await;
    }
}

/// Has idle connections close, and says whether one has.
async fn make_room(open: &mut JoinSet<()>, crowded: &Notify) -> bool {
    for _ in 0..8 {
        crowded.notify_waiters();
        sleep(IDLE_WHEN_CROWDED / 4).await;
        if open.try_join_next().is_some() {
            return true;
        }
    }
    false
}

/// A body that fails once the time is over. To end it would pass a part off as the whole.
fn within(time: Duration, mut body: TrackedBody) -> Body {
    let (deadline, mut timer) = (Instant::now().checked_add(time), None);
    Body::new(StreamBody::new(stream::poll_fn(move |context| {
        let frame = body.poll_frame(context);
        let Some(deadline) = deadline.filter(|_| frame.is_pending()) else { return frame };
        let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(deadline.into())));
        timer.as_mut().poll(context).map(|()| Some(Err(io::ErrorKind::TimedOut.into())))
    })))
}

impl Site {
    async fn attend(self: Arc<Self>, socket: TcpStream) {
        // Megabytes that wait in the socket would hide that a slow client reads.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(128 << 10);
        let activity = Arc::<Activity>::default();
        let caller = socket.peer_addr().map(Caller::at).unwrap_or_default();
        let Some(tls) = self.tls.get() else {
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
        let traffic = Traffic::new(&self.account);
        let (socket, own) = (Paced::new(socket, traffic.clone()), traffic.clone());
        let client = caller.0.clone();
        let service = service_fn(move |request: Request<_>| {
            let bytes = if calls.0.lock().all < FIRST_CALLS { 0 } else { CALL_BYTES };
            let Some(room) = site.account.try_take(Holder::Connections, bytes) else {
                let why = "this connection's calls have no more of max_memory; retry later";
                let refusal = (StatusCode::SERVICE_UNAVAILABLE, why).into_response();
                return std::future::ready(Ok(refusal)).left_future();
            };
            // Health needs no token, so it must not keep a connection from being idle.
            let call = calls.begin(!request.uri().path().starts_with("/grpc.health."), room);
            // A write stream keeps its own time. Any other request that stalls is cut short.
            let is_stream = request.uri().path().ends_with("/WriteStream");
            let patience = if is_stream { Duration::MAX } else { patience };
            let mut request = request.map(|body| within(patience, own.track(body)));
            request.extensions_mut().insert(caller.clone());
            if is_stream {
                request.extensions_mut().insert(own.clone());
            }
            let traffic = own.clone();
            let is_last = site.leaving.has_begun() && request.version() < Version::HTTP_2;
            let respond = move |mut response: axum::response::Response| {
                if is_last {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                let prepaid = response.extensions_mut().remove::<Prepaid>();
                response.map(|body| {
                    let (body, traffic) = match prepaid {
                        Some(prepaid) => (prepaid.send(body, traffic), None),
                        None => (body, Some(traffic)),
                    };
                    Body::new(Leaving { body, traffic, _call: call })
                })
            };
            (site.routes)(&request).oneshot(request).map_ok(respond).right_future()
        });
        let mut connection =
            Box::pin(self.protocol.serve_connection(TokioIo::new(socket), service));
        let served = poll_fn(|cx| {
            traffic.review();
            connection.as_mut().poll(cx)
        });
        tokio::select! {
            _ = served => return,
            () = traffic.must_close.notified() => {
                return tracing::warn!(
                    %client, "closed a connection that leaves replies unread, since others need their room"
                );
            }
            () = self.is_unwanted(&activity) => {}
        }
        connection.as_mut().graceful_shutdown();
        // A call may have crossed the goodbye on the wire.
        while timeout(IDLE_WHEN_CROWDED / 4, &mut connection).await.is_err()
            && activity.0.lock().counted > 0
        {}
    }

    /// Ends when the connection has been idle for too long, or the service has ended.
    async fn is_unwanted(&self, activity: &Activity) {
        let (opened, mut is_crowded) = (Instant::now(), false);
        loop {
            let Calls { counted: calls, last, .. } = *activity.0.lock();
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
                () = self.leaving.clone().begins(), if self.is_handed_on => return sleep(HANDOVER / 2).await,
            };
        }
    }
}
