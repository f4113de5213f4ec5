//! The service: gRPC and HTTP on one address, and metrics, probes and the status page on another.
//! The Redis protocol can have a third.

#[cfg(test)]
#[macro_use]
extern crate coalescer_deadline;

mod bounds;
mod grpc;
mod http;
mod open;
mod reload;
mod status;

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use axum::{
    extract::Request,
    http::{Version, header},
    middleware::from_fn_with_state,
};
use coalescer_client::grpc::SERVICE_NAME;
use coalescer_engine::{Builder, Coalescer};
use coalescer_front::{
    Stopping,
    access::{self, Access},
    connections::{Certificates, HANDOVER, Listener},
};
use coalescer_model::{Error, Result};
#[cfg(feature = "resp")]
use coalescer_resp as resp;
use futures::future::BoxFuture;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::{oneshot, watch};
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::reload::Reloader;
use self::{bounds::Bounded, open::Work, status::Lookout};

/// A coalescer behind gRPC and HTTP, as `coalescer serve` runs it.
/// [`Service`](coalescer_model::config::Service) holds its settings.
pub struct Server {
    coalescer: Coalescer,
    serving: Serving,
}

/// A [`Server`], or an instance of a cluster.
pub struct Serving {
    work: Work,
    grpc: Listener,
    http: Listener,
    #[cfg(feature = "resp")]
    resp: Option<resp::Setup>,
    metrics: PrometheusHandle,
    access: Arc<Access>,
    /// How it checks its own settings when it is asked to.
    pub check: Option<status::Check>,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Server").field(&self.coalescer).field(&self.grpc_address()).finish()
    }
}

impl Server {
    /// Binds its addresses and opens the coalescer, whose metrics go to the service's `/metrics`.
    pub async fn open(builder: Builder) -> Result<Self> {
        let serving = Serving::open(builder, Vec::new()).await?;
        let coalescer = serving.work.backend.alone().cloned();
        let coalescer =
            coalescer.ok_or_else(|| Error::config("only `coalescer serve` can join a cluster"))?;
        Ok(Self { coalescer, serving })
    }

    /// The coalescer, for writes from this process.
    pub fn coalescer(&self) -> &Coalescer {
        &self.coalescer
    }

    /// Where gRPC and the HTTP API are served.
    pub fn grpc_address(&self) -> SocketAddr {
        self.serving.grpc_address()
    }

    /// Where metrics, probes and the status page are served.
    pub fn http_address(&self) -> SocketAddr {
        self.serving.http_address()
    }

    /// Where the Redis protocol is served, if it is.
    #[cfg(feature = "resp")]
    pub fn resp_address(&self) -> Option<SocketAddr> {
        self.serving.resp_address()
    }

    /// Serves until `stop` ends. Then it turns unready, and [shuts down](Coalescer::shutdown). It
    /// waits for the store only while that takes flushes, and for `drain_timeout` at most.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        self.serving.run(stop).await
    }
}

// A future is compiled where it is polled. Boxed, these are compiled here, and only here.
impl Serving {
    /// It listens on those of the `inherited` sockets whose addresses the settings name.
    pub fn open(builder: Builder, inherited: Vec<TcpListener>) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::start(builder, inherited))
    }

    pub fn reloader(&self) -> Reloader {
        Reloader {
            host: self.work.backend.host().clone(),
            access: self.access.clone(),
            tls: self.grpc.tls.clone(),
            #[cfg(feature = "resp")]
            resp: self.resp.as_ref().map(resp::Setup::reloader),
        }
    }

    /// Serves until `stop` ends.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (stopper, stopped) = oneshot::channel();
        let mut serving = self.serve_until(stopped);
        tokio::select! {
            biased;
            ended = &mut serving => return ended,
            () = stop => drop(stopper),
        }
        serving.await
    }

    fn serve_until(self, stop: oneshot::Receiver<()>) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.serve(async { _ = stop.await }))
    }

    async fn start(builder: Builder, mut inherited: Vec<TcpListener>) -> Result<Self> {
        let settings = builder.config().service.clone();
        access::validate(&settings)?;
        let tls = Certificates::read(&settings)?;
        let grpc =
            Listener::bind((settings.listen, &mut inherited), tls.clone(), &settings).await?;
        let http = Listener::bind((settings.http, &mut inherited), tls.clone(), &settings).await?;
        let recorder = status::recorder()?;
        let metrics = recorder.handle();
        #[cfg(feature = "resp")]
        let (resp, builder) = match settings.resp {
            None => (None, builder),
            Some(address) => {
                let listener = Listener::bind((address, &mut inherited), tls, &settings).await?;
                let setup = || resp::Setup::new(listener, builder);
                metrics::with_local_recorder(&recorder, setup).map(|it| (Some(it.0), it.1))?
            }
        };
        if settings.resp.is_some() && !cfg!(feature = "resp") {
            return Err(Error::config("service.resp needs a build with the resp feature"));
        }
        Ok(Self {
            work: Work::open(builder, &recorder, grpc.address).await?,
            grpc,
            http,
            #[cfg(feature = "resp")]
            resp,
            metrics,
            access: Arc::new(Access::new(&settings)),
            check: None,
        })
    }

    pub fn pending_records(&self) -> u64 {
        self.work.backend.own_stats().pending_records
    }

    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc.address
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http.address
    }

    #[cfg(feature = "resp")]
    pub fn resp_address(&self) -> Option<SocketAddr> {
        self.resp.as_ref().map(resp::Setup::address)
    }

    async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { work, grpc, http, metrics, access, check, .. } = self;
        let backend = &work.backend;
        let ((begin, stopping), (end, ended)) = (watch::channel(false), watch::channel(false));
        let (stopping, ended) = (Stopping(stopping), Stopping(ended));
        let (leave, leaving) = watch::channel(false);
        let (ending, hands_on) =
            ((Stopping(leaving), ended), grpc.is_inherited || http.is_inherited);
        #[cfg(feature = "resp")]
        let hands_on = hands_on || self.resp.as_ref().is_some_and(resp::Setup::is_inherited);
        let bounded = Arc::new(Bounded::new(&backend.forwarding()));
        let lookout = Arc::new(Lookout::new(backend, grpc.address, check));
        let (health, calls) = grpc::routes(&bounded, &lookout, &stopping)?;
        let calls = calls.layer(from_fn_with_state(access.clone(), access::guard_grpc));
        let api = http::routes(&bounded, &access);
        let pages = status::routes(&lookout, &bounded.backend, &metrics, &stopping);
        let pages = pages.layer(from_fn_with_state(access.clone(), access::guard_pages));

        let watch = async {
            let mut ticks = tokio::time::interval(Duration::from_secs(1));
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            loop {
                ticks.tick().await;
                lookout.tick();
                metrics.run_upkeep();
                report(&health, backend.own_stats().journal_error.is_none()).await;
            }
        };
        let stop = async {
            tokio::select! { () = stop => {}, () = watch => {} }
            report(&health, false).await;
            leave.send_replace(true);
            if hands_on {
                tokio::time::sleep(HANDOVER).await;
            }
            begin.send_replace(true);
            tracing::info!(pending_records = backend.own_stats().pending_records, "stopping");
        };
        let life = async {
            let ended = work.run(stop).await;
            end.send_replace(true);
            ended
        };
        let account = &backend.host().memory.account;
        let routes = move |it: &Request| if is_grpc(it) { &calls } else { &api }.clone();
        let grpc = grpc.serve(routes, account, ending.clone());
        // Before anything is accepted, since the first call may be another instance's Redis command.
        #[cfg(feature = "resp")]
        let resp = futures::future::OptionFuture::from(
            self.resp
                .map(|it| it.serve(&bounded.backend, access, stopping.clone(), ending.clone())),
        );
        #[cfg(not(feature = "resp"))]
        let resp = std::future::ready(());
        tokio::join!(life, grpc, resp, http.serve(move |_| pages.clone(), account, ending.clone()))
            .0
    }
}

/// A web page cannot make such a request: without TLS, browsers do not speak HTTP/2.
fn is_grpc(request: &Request) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE);
    request.version() == Version::HTTP_2
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

async fn report(health: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}
