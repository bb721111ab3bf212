//! Which certificates are trusted: the system's, and those in the CA bundle.

use std::error::Error;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::runtime::{self, Blocking};
use crate::store::credentials::{CaBundle, Credentials};
use crate::store::error::{Cause, CredentialsError, Result, StoreError};

/// The DER of the attribute type 2.5.4.3.
const COMMON_NAME: [u8; 5] = [0x06, 0x03, 0x55, 0x04, 0x03];

pub fn client_config(io: &Blocking, credentials: &Credentials) -> Result<ClientConfig> {
    let bundle = credentials.ca_bundle();
    let certificates = bundle.as_ref().map(|bundle| read_bundle(io, bundle)).transpose()?.unwrap_or_default();
    let unusable = |error: rustls::Error| StoreError::Rejected(Cause::Other(format!("cannot set up TLS: {error}")));
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Arc::new(Verifier::new(certificates, &provider));
    if credentials.is_proven() {
        // Reading the system's certificates is most of the time that building a client takes, and a daemon that takes
        // over a mount must not keep its programs waiting. If it fails, so does each handshake.
        let verifier = verifier.clone();
        runtime::spawn_thread(move |io| drop(io.run(|| verifier.usual())));
    } else {
        io.run(|| verifier.usual()).map_err(unusable)?;
    }
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(unusable)?.dangerous().with_custom_certificate_verifier(verifier);
    let mut config = builder.with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

fn read_bundle(io: &Blocking, bundle: &CaBundle) -> Result<Vec<CertificateDer<'static>>> {
    let path = &bundle.path;
    let unreadable =
        |reason: String| StoreError::from(CredentialsError::UnusableCaBundle { bundle: bundle.to_string(), reason });
    let bytes = io.run(|| std::fs::read(path)).map_err(|error| unreadable(error.to_string()))?;
    // Files that were joined with `cat` may each have had a byte order mark.
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    let mut certificates = Vec::new();
    for certificate in CertificateDer::pem_slice_iter(text.as_bytes()) {
        let certificate = certificate.ok().filter(|der| webpki::anchor_from_trusted_cert(der).is_ok());
        certificates.push(certificate.ok_or_else(|| unreadable("a certificate in it is damaged".into()))?);
    }
    Ok(certificates)
}

/// The usual checks, with one exception: a server may present a certificate that is itself in the bundle, even if it is
/// marked as an authority's. `openssl req -x509` marks every certificate so.
#[derive(Debug)]
struct Verifier {
    usual: OnceLock<std::result::Result<rustls_platform_verifier::Verifier, rustls::Error>>,
    provider: Arc<CryptoProvider>,
    bundle: Vec<CertificateDer<'static>>,
    /// It trusts only the bundle. Unlike `usual`, it logs no error for a certificate that is then accepted.
    of_bundle: Option<Arc<WebPkiServerVerifier>>,
}

impl Verifier {
    fn new(bundle: Vec<CertificateDer<'static>>, provider: &Arc<CryptoProvider>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(bundle.iter().cloned());
        // This fails if the bundle is empty.
        let of_bundle = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok();
        Self { usual: OnceLock::new(), provider: provider.clone(), bundle, of_bundle }
    }

    /// The first call reads the system's certificates, and any other waits for that.
    fn usual(&self) -> std::result::Result<&rustls_platform_verifier::Verifier, rustls::Error> {
        let load =
            || rustls_platform_verifier::Verifier::new_with_extra_roots(self.bundle.clone(), self.provider.clone());
        self.usual.get_or_init(load).as_ref().map_err(Clone::clone)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        if let Some(of_bundle) = &self.of_bundle
            && self.bundle.iter().any(|trusted| trusted.as_ref() == certificate.as_ref())
        {
            // webpki checks the dates before it looks at the mark, so they hold if this is its complaint.
            let outcome = of_bundle.verify_server_cert(certificate, intermediates, name, ocsp_response, now);
            if matches!(&outcome, Err(rustls::Error::InvalidCertificate(error)) if is_marked_as_authority(error)) {
                return check_name(certificate, name).map(|()| ServerCertVerified::assertion());
            }
        }
        self.usual()?.verify_server_cert(certificate, intermediates, name, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        self.usual()?.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        self.usual()?.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn is_marked_as_authority(error: &CertificateError) -> bool {
    let CertificateError::Other(other) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// As in curl, the common name counts only for a certificate that lists no other names.
fn check_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> std::result::Result<(), rustls::Error> {
    let outcome = verify_server_name(&ParsedCertificate::try_from(certificate)?, name);
    if let Err(rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. })) = &outcome
        && presented.is_empty()
        && let Ok(parsed) = webpki::EndEntityCert::try_from(certificate)
        && common_name(parsed.subject()).is_some_and(|common| common.eq_ignore_ascii_case(name.to_str().as_bytes()))
    {
        return Ok(());
    }
    outcome
}

/// The type is followed by a string's tag, its length, and its bytes. A common name is too short for a longer length.
fn common_name(subject: &[u8]) -> Option<&[u8]> {
    let start = subject.windows(COMMON_NAME.len()).rposition(|window| window == COMMON_NAME)?;
    let [_tag, length, rest @ ..] = &subject[start + COMMON_NAME.len()..] else { return None };
    rest.get(..usize::from(*length))
}

/// Why the server's certificate was refused, if that is what made a request fail.
pub fn certificate_problem(error: &(dyn Error + 'static)) -> Option<String> {
    // `io::Error::source` skips the error that it wraps.
    let mut causes = std::iter::successors(Some(error), |&cause| match cause.downcast_ref::<std::io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => cause.source(),
    });
    let rustls::Error::InvalidCertificate(problem) = causes.find_map(|cause| cause.downcast_ref())? else {
        return None;
    };
    Some(match problem {
        CertificateError::UnknownIssuer | CertificateError::BadSignature => {
            "the server's certificate is not trusted: no known authority has signed it".to_owned()
        }
        _ if is_marked_as_authority(problem) => "the server's certificate is not trusted: it is self-signed".to_owned(),
        _ => format!("the server's certificate is not valid: {problem}"),
    })
}
