//! The connection to one instance.

use std::time::Duration;

use coalescer_model::{
    Error, Result,
    config::{self, Tls},
};
use tokio::time::Instant;
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use super::link::Link;
use crate::grpc::pb::coalescer_client::CoalescerClient;

/// A silent instance is pinged after this long, and given up on after as long again.
pub const SILENCE: Duration = Duration::from_secs(5);

pub type Wire = InterceptedService<Channel, Bearer>;
pub type Stub = CoalescerClient<Wire>;

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}

pub struct Instance {
    /// As `HOST:PORT`.
    pub address: String,
    stub: Stub,
    pub retry_for: Duration,
    /// Writes that wait for the store have their own, so that they never fill the others' window.
    pub links: [Link; 2],
}

fn tls(files: &Tls) -> Result<ClientTlsConfig> {
    let tls = match &files.ca {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(Tls::read(ca)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    Ok(match files.identity()? {
        Some((cert, key)) => tls.identity(Identity::from_pem(Tls::read(cert)?, Tls::read(key)?)),
        None => tls,
    })
}

/// It connects on first use.
pub fn connect(server: &str, settings: &config::Client) -> Result<Wire> {
    let (scheme, address) = coalescer_model::route::split(server);
    let is_secure = scheme == "https" || settings.tls != Tls::default();
    let endpoint =
        Endpoint::from_shared(format!("{}://{address}", if is_secure { "https" } else { "http" }))
            .ok();
    let is_plain = |endpoint: &Endpoint| {
        endpoint.uri().port().is_some()
            && !address.contains(['@', '/'])
            && ["http", "https"].contains(&scheme)
    };
    // What was given may hold a password.
    let endpoint = endpoint
        .filter(is_plain)
        .ok_or_else(|| Error::config("server: expected HOST:PORT or https://HOST:PORT"))?;
    let mut endpoint = endpoint
        .connect_timeout(SILENCE)
        .http2_keep_alive_interval(SILENCE)
        .keep_alive_timeout(SILENCE);
    if is_secure {
        let wrong = |_| Error::config("TLS: the client's certificates or key cannot be used");
        endpoint = endpoint.tls_config(tls(&settings.tls)?.timeout(SILENCE)).map_err(wrong)?;
    }
    let token = settings
        .token
        .as_ref()
        .map(|token| AsciiMetadataValue::try_from(format!("Bearer {}", token.expose())));
    let mut token = token
        .transpose()
        .map_err(|_| Error::config("token: expected printable ASCII characters"))?;
    token.iter_mut().for_each(|token| token.set_sensitive(true));
    Ok(InterceptedService::new(endpoint.connect_lazy(), Bearer(token)))
}

impl Instance {
    pub fn new(server: &str, settings: &config::Client) -> Result<Self> {
        let (wire, address) =
            (connect(server, settings)?, coalescer_model::route::split(server).1.into());
        let stub = CoalescerClient::new(wire.clone()).max_decoding_message_size(usize::MAX);
        let links = [Link::start(wire.clone())?, Link::start(wire)?];
        Ok(Self { address, stub, retry_for: settings.retry_for, links })
    }

    pub fn stub(&self) -> Stub {
        self.stub.clone()
    }
}

/// A run of failed tries: when it began, and when the last try did.
#[derive(Default)]
pub struct Outage(Option<(Instant, Instant)>);

impl Outage {
    /// Waits before the next try, longer as the run goes on. `false` says to give up.
    pub async fn pause(&mut self, limit: Duration) -> bool {
        // A try that outlasted every timeout had got through, so this is a new run.
        let began = self
            .0
            .filter(|(_, tried)| tried.elapsed() < 3 * SILENCE)
            .map_or_else(Instant::now, |it| it.0);
        let Some(left) = limit.checked_sub(began.elapsed()).filter(|left| !left.is_zero()) else {
            return false;
        };
        let pause =
            (began.elapsed() / 2).clamp(Duration::from_millis(5), Duration::from_millis(500));
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left)).await;
        self.0 = Some((began, Instant::now()));
        true
    }
}
