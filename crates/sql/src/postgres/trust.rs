//! Checks a server's certificate as libpq does.
//!
//! The recipes in PostgreSQL's manual make certificates that the web's rules refuse: of X.509
//! version 1, their own authority, or with the host's name only as the Common Name. Those are
//! judged here, and only against a file of authorities. All others go by the web's rules.

use std::{path::Path, sync::Arc};

use coalescer_model::{Result, config::Tls};
use coalescer_support::tls::{self, wrong};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error as TlsError, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{
        CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm,
        UnixTime, pem::PemObject,
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use x509_cert::{
    Certificate, Version,
    der::{Decode, Encode, oid::db::rfc4519::COMMON_NAME},
    ext::pkix::{NameConstraints, SubjectAltName, name::GeneralName},
};

use crate::server::tls::{Check, Policy};

#[derive(Debug)]
struct Verifier {
    /// `None` if nothing is checked.
    web: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    /// Those of a file.
    authorities: Vec<Certificate>,
    has_revocations: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

pub fn client(
    policy: &Policy,
    revocations: Option<&Path>,
    versions: &[&'static SupportedProtocolVersion],
) -> Result<ClientConfig> {
    let (provider, ca) = (tls::provider(), policy.files.ca.as_deref());
    let web = || {
        let mut lists = Vec::new();
        if let Some(path) = revocations {
            let pem = Tls::read(path)?;
            lists.extend(CertificateRevocationListDer::pem_slice_iter(&pem).flatten());
            if lists.is_empty() {
                return Err(wrong(format_args!("{} holds no PEM revocation list", path.display())));
            }
        }
        let web =
            WebPkiServerVerifier::builder_with_provider(tls::roots(ca)?.into(), provider.clone());
        web.with_crls(lists).build().map_err(wrong)
    };
    let authorities = ca.map(tls::certificates).transpose()?.unwrap_or_default();
    let verifier = Verifier {
        web: (policy.check != Check::Nothing).then(web).transpose()?,
        checks_name: policy.check == Check::AuthorityAndName,
        authorities: authorities.iter().flat_map(parse).collect(),
        has_revocations: revocations.is_some(),
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider.clone());
    let builder = builder.with_protocol_versions(versions).map_err(wrong)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match tls::identity(&policy.files)? {
        // The usual way would parse the certificate, and so refuse one of version 1.
        Some((chain, key)) => {
            let key = provider.key_provider.load_private_key(key).map_err(wrong)?;
            let identity = SingleCertAndKey::from(CertifiedKey::new(chain, key));
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(config)
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)
}

/// Whether the signer's key made the signature, with one of these algorithms.
fn has_signed(
    signer: &Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    let kind = key.algorithm.to_der().unwrap_or_default();
    let mut fitting = algorithms.iter().filter(|it| kind.ends_with(&it.public_key_alg_id()));
    fitting.any(|it| {
        it.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
    })
}

/// A star stands for one label. The Common Name counts only where no other name of the host's
/// kind is given.
fn names(certificate: &Certificate, host: &ServerName<'_>) -> bool {
    let (own, text) = (&certificate.tbs_certificate, host.to_str());
    let is_host = |name: &[u8]| match (name.strip_prefix(b"*."), text.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest.as_bytes()),
        _ => name.eq_ignore_ascii_case(text.as_bytes()),
    };
    let Ok(others) = own.get::<SubjectAltName>() else { return false };
    let mut has_its_kind = false;
    for name in others.iter().flat_map(|(_, names)| &names.0) {
        let (is_its_kind, matches) = match (name, host) {
            (GeneralName::DnsName(name), _) => {
                (matches!(host, ServerName::DnsName(_)), is_host(name.as_bytes()))
            }
            (GeneralName::IpAddress(bytes), ServerName::IpAddress(address)) => (
                true,
                GeneralName::from(std::net::IpAddr::from(*address))
                    == GeneralName::IpAddress(bytes.clone()),
            ),
            _ => continue,
        };
        if matches {
            return true;
        }
        has_its_kind |= is_its_kind;
    }
    let common =
        own.subject.0.iter().flat_map(|part| part.0.iter()).find(|it| it.oid == COMMON_NAME);
    !has_its_kind && common.is_some_and(|name| is_host(name.value.value()))
}

impl Verifier {
    /// Whether the certificate is itself in the file, or is of version 1 and signed by one that is.
    fn is_vouched_for(&self, certificate: &Certificate, now: UnixTime) -> bool {
        let own = &certificate.tbs_certificate;
        let signed = own.to_der().unwrap_or_default();
        let is_issuer = |authority: &Certificate| {
            let signature = certificate.signature.raw_bytes();
            own.version == Version::V1
                && authority.tbs_certificate.subject == own.issuer
                && matches!(authority.tbs_certificate.get::<NameConstraints>(), Ok(None))
                && has_signed(authority, self.algorithms.all, &signed, signature)
        };
        let [from, to] = [own.validity.not_before, own.validity.not_after]
            .map(|it| it.to_unix_duration().as_secs());
        !self.has_revocations
            && (from..=to).contains(&now.as_secs())
            && self.authorities.iter().any(|it| it == certificate || is_issuer(it))
    }

    /// `None` unless the certificate is of version 1, from which rustls takes no key.
    fn verify_old_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Option<Result<HandshakeSignatureValid, TlsError>> {
        let certificate = parse(der).ok().filter(|it| it.tbs_certificate.version == Version::V1)?;
        let (_, algorithms) = self.algorithms.mapping.iter().find(|it| it.0 == signed.scheme)?;
        let is_valid = has_signed(&certificate, algorithms, message, signed.signature());
        Some(
            is_valid
                .then(HandshakeSignatureValid::assertion)
                .ok_or(CertificateError::BadSignature.into()),
        )
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, TlsError> {
        let Some(web) = &self.web else { return Ok(ServerCertVerified::assertion()) };
        let error = match web.verify_server_cert(der, intermediates, host, ocsp, now) {
            Err(TlsError::InvalidCertificate(error)) if !self.authorities.is_empty() => error,
            verdict => return verdict,
        };
        let certificate = parse(der)?;
        let error = match error {
            // The name is checked last, so the chain was sound.
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
                error
            }
            _ if self.is_vouched_for(&certificate, now) => CertificateError::NotValidForName,
            _ => return Err(error.into()),
        };
        let is_named = !self.checks_name || names(&certificate, host);
        is_named.then(ServerCertVerified::assertion).ok_or(error.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, TlsError> {
        let usual =
            || rustls::crypto::verify_tls12_signature(message, der, signed, &self.algorithms);
        self.verify_old_signature(message, der, signed).unwrap_or_else(usual)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, TlsError> {
        let usual =
            || rustls::crypto::verify_tls13_signature(message, der, signed, &self.algorithms);
        self.verify_old_signature(message, der, signed).unwrap_or_else(usual)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
