//! A connection to one address, with its token and TLS.

use std::time::Duration;

use coalescer_model::{
    Error, Result,
    config::{self, Tls},
};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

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
