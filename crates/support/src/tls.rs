//! TLS settings from PEM files, for the stores' clients and for the service.
#![allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone"
)]

use std::{fmt::Display, path::Path, sync::Arc};

use coalescer_model::{Error, Result, config::Tls};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring::default_provider},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(default_provider())
}

pub fn wrong(cause: impl Display) -> Error {
    Error::config(format_args!("TLS: {cause}"))
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(&Tls::read(path)?).collect::<Result<Vec<_>, _>>();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| wrong(format_args!("{} holds no PEM certificate", path.display())))
}

pub fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match ca {
        Some(path) => {
            certificates(path)?.into_iter().try_for_each(|it| roots.add(it)).map_err(wrong)?
        }
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    Ok(roots)
}

pub fn identity(tls: &Tls) -> Result<Option<Identity>> {
    let Some((cert, key)) = tls.identity()? else { return Ok(None) };
    // The parser's own message may quote a line of the key.
    let unreadable = |_| wrong(format_args!("{} holds no PEM private key", key.display()));
    Ok(Some((
        certificates(cert)?,
        PrivateKeyDer::from_pem_slice(&Tls::read(key)?).map_err(unreadable)?,
    )))
}

/// Whether this error of a connection comes from TLS itself, and not from the network.
pub fn is_refusal(error: &std::io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>())
}

pub fn client(tls: &Tls) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(wrong)?;
    let builder = builder.with_root_certificates(roots(tls.ca.as_deref())?);
    match identity(tls)? {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(wrong),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// `None` if TLS is off.
pub fn server(tls: &Tls) -> Result<Option<ServerConfig>> {
    let Some((chain, key)) = identity(tls)? else {
        return tls.ca.as_ref().map_or(Ok(None), |_| Err(wrong("ca needs cert and key")));
    };
    let provider = provider();
    let verifier = match &tls.ca {
        Some(ca) => {
            let roots = roots(Some(ca))?.into();
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
                .build()
                .map_err(wrong)?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(wrong)?.with_client_cert_verifier(verifier);
    let mut config = builder.with_single_cert(chain, key).map_err(wrong)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(config))
}
