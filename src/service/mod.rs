//! The service: gRPC and HTTP on one address, and metrics, probes and the status page on another.
//! The Redis protocol can have a third.

mod access;
mod bounds;
mod connections;
mod grpc;
mod http;
#[cfg(feature = "resp")]
pub mod resp;
mod status;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    extract::Request,
    http::{Version, header},
    middleware::from_fn_with_state,
};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::watch;
use tonic_health::{ServingStatus, server::HealthReporter};

use self::{access::Access, bounds::Bounded, connections::Listener, status::History};
use crate::{Builder, Coalescer, Error, Result, config::Service, grpc::SERVICE_NAME};

/// How long the last answers get to leave, once the coalescer has stopped.
const LAST_ANSWERS: Duration = Duration::from_secs(1);
const SMALLEST_ROOM: usize = 4 << 20;

/// A coalescer behind gRPC and HTTP, as `coalescer serve` runs it. [`Service`] holds its settings.
#[derive(Debug)]
pub struct Server {
    coalescer: Coalescer,
    settings: Service,
    grpc: Listener,
    http: Listener,
    #[cfg(feature = "resp")]
    resp: Option<resp::Setup>,
    metrics: PrometheusHandle,
}

/// Turns true when the service begins to stop.
#[derive(Clone)]
pub(crate) struct Stopping(watch::Receiver<bool>);

impl Stopping {
    fn has_begun(&self) -> bool {
        *self.0.borrow()
    }

    async fn begins(mut self) {
        let _ = self.0.wait_for(|&has_begun| has_begun).await;
    }
}

impl Server {
    /// Binds its addresses and opens the coalescer, whose metrics go to the service's `/metrics`.
    pub async fn open(builder: Builder) -> Result<Self> {
        let settings = builder.config().service.clone();
        access::validate(&settings)?;
        let tls = crate::tls::server(&settings.tls)?.map(Arc::new);
        let grpc = Listener::bind(settings.listen, tls.clone(), &settings).await?;
        let http = Listener::bind(settings.http, tls.clone(), &settings).await?;
        let recorder = status::recorder()?;
        let metrics = recorder.handle();
        #[cfg(feature = "resp")]
        let (resp, builder) = match settings.resp {
            None => (None, builder),
            Some(address) => {
                let listener = Listener::bind(address, tls, &settings).await?;
                let setup = || resp::Setup::new(listener, builder);
                metrics::with_local_recorder(&recorder, setup).map(|it| (Some(it.0), it.1))?
            }
        };
        if settings.resp.is_some() && !cfg!(feature = "resp") {
            return Err(Error::config("service.resp needs a build with the resp feature"));
        }
        let coalescer = builder.open_with(Some(Box::new(recorder))).await?;
        Ok(Self {
            coalescer,
            settings,
            grpc,
            http,
            #[cfg(feature = "resp")]
            resp,
            metrics,
        })
    }

    /// The coalescer, for writes from this process.
    pub fn coalescer(&self) -> &Coalescer {
        &self.coalescer
    }

    /// Where gRPC and the HTTP API are served.
    pub fn grpc_address(&self) -> SocketAddr {
        self.grpc.address
    }

    /// Where metrics, probes and the status page are served.
    pub fn http_address(&self) -> SocketAddr {
        self.http.address
    }

    /// Where the Redis protocol is served, if it is.
    #[cfg(feature = "resp")]
    pub fn resp_address(&self) -> Option<SocketAddr> {
        self.resp.as_ref().map(resp::Setup::address)
    }

    /// Serves until `stop` ends. Then it turns unready, and [shuts down](Coalescer::shutdown)
    /// with `drain_timeout` as the deadline.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { coalescer, settings, grpc, http, metrics, .. } = self;
        let ((begin, stopping), (end, ended)) = (watch::channel(false), watch::channel(false));
        let (stopping, ended) = (Stopping(stopping), Stopping(ended));
        let (access, history) = (Arc::new(Access::new(&settings)), Arc::<History>::default());
        let bounded = Arc::new(Bounded::new(&coalescer, &settings));
        let (health, calls) = grpc::routes(&bounded, &stopping)?;
        let calls = calls.layer(from_fn_with_state(access.clone(), access::guard_grpc));
        let api = http::routes(&bounded, &access);
        let pages = status::routes(&coalescer, &metrics, &history, &stopping);
        let pages = pages.layer(from_fn_with_state(access.clone(), access::guard_pages));

        let life = async {
            let mut stop = std::pin::pin!(stop);
            let mut ticks = tokio::time::interval(Duration::from_secs(1));
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            loop {
                tokio::select! { () = &mut stop => break, _ = ticks.tick() => {} }
                let stats = coalescer.stats();
                history.add(&stats);
                metrics.run_upkeep();
                report(&health, stats.journal_error.is_none()).await;
            }
            report(&health, false).await;
            begin.send_replace(true);
            tracing::info!(pending_records = coalescer.stats().pending_records, "stopping");
            let drained = coalescer.shutdown(settings.drain_timeout).await;
            end.send_replace(true);
            drained
        };
        let grpc =
            grpc.serve(move |it| if is_grpc(it) { &calls } else { &api }.clone(), ended.clone());
        let resp = async {
            #[cfg(feature = "resp")]
            if let Some(resp) = self.resp {
                resp.serve(&coalescer, access, stopping.clone(), ended.clone()).await;
            }
        };
        tokio::join!(life, grpc, resp, http.serve(move |_| pages.clone(), ended.clone())).0
    }
}

/// A web page cannot make such a request: without TLS, browsers do not speak HTTP/2.
fn is_grpc(request: &Request) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE);
    request.version() == Version::HTTP_2
        && kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// One in so many parts of `max_memory`, for what waits outside the buffer.
fn part_of_memory(coalescer: &Coalescer, parts: u64) -> usize {
    ((coalescer.stats().max_memory_bytes / parts) as usize).max(SMALLEST_ROOM)
}

async fn report(health: &HealthReporter, is_ready: bool) {
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    for service in ["", SERVICE_NAME] {
        health.set_service_status(service, status).await;
    }
}
