//! A connection to one address, with its token and TLS.

use std::{sync::Arc, time::Duration};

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
/// The most that HTTP/2 allows. Each call has a window of its own, and with a narrower one for all,
/// a few replies whose callers are not polled would stop the connection.
const WINDOW: u32 = i32::MAX as u32;

pub type Wire = InterceptedService<Channel, Bearer>;

pub type Stub = CoalescerClient<Wire>;

/// The header of each further token that an instance offers another.
pub const SPARE_TOKEN: &str = "coalescer-spare-token";

/// Headers, each with its name.
#[derive(Clone)]
pub struct Bearer(Arc<[(&'static str, AsciiMetadataValue)]>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, token) in &*self.0 {
            request.metadata_mut().append(*name, token.clone());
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
        .keep_alive_timeout(SILENCE)
        .initial_connection_window_size(WINDOW);
    if is_secure {
        let wrong = |_| Error::config("TLS: the client's certificates or key cannot be used");
        // A certificate names an IPv6 address without its brackets.
        let name = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
        let tls = tls(&settings.tls)?.domain_name(name).timeout(SILENCE);
        endpoint = endpoint.tls_config(tls).map_err(wrong)?;
    }
    let first =
        settings.token.iter().map(|it| ("authorization", format!("Bearer {}", it.expose())));
    let spare = settings.spare_tokens.iter().map(|it| (SPARE_TOKEN, it.expose().into()));
    let header = |(name, text): (_, String)| {
        let wrong = |_| Error::config("token: expected printable ASCII characters");
        let mut value = AsciiMetadataValue::try_from(text).map_err(wrong)?;
        value.set_sensitive(true);
        Ok((name, value))
    };
    let headers = first.chain(spare).map(header).collect::<Result<_>>()?;
    Ok(InterceptedService::new(endpoint.connect_lazy(), Bearer(headers)))
}
