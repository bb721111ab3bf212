//! The group's shared secret, and the TLS that it keys.
//!
//! Every node derives the same Ed25519 key from the secret, presents it as a raw public key
//! (RFC 7250), and accepts no other. So both ends prove that they know it, with no certificates.
//!
//! The mount tests compile this file as it is, so it imports nothing from the crate.

use std::io;
use std::sync::Arc;

use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// Anyone who can connect sees the public key and can try candidates against it, so a password will not do.
const MIN_SECRET_CHARACTERS: usize = 32;
const ED25519_PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

#[derive(Debug, thiserror::Error)]
#[error("a secret takes at least {MIN_SECRET_CHARACTERS} random characters; `tierfs secret FILE` makes one")]
pub struct SecretTooShort;

pub struct Secret([u8; 32]);

/// Both ends of the group's TLS.
pub struct Tls {
    pub connector: TlsConnector,
    pub acceptor: TlsAcceptor,
}

impl Secret {
    pub fn new(text: &str) -> Result<Self, SecretTooShort> {
        let text = text.trim();
        if text.len() < MIN_SECRET_CHARACTERS {
            return Err(SecretTooShort);
        }
        Ok(Self(blake3::derive_key("tierfs 2026-12 cache group TLS key", text.as_bytes())))
    }

    /// Both ends offer `protocols` in the handshake, and also take a peer that offers none.
    pub(super) fn tls(&self, protocols: &[Vec<u8>]) -> Result<Tls, Error> {
        let mut provider = aws_lc_rs::default_provider();
        // This is the fastest of the suites.
        provider.cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
        let private = PrivatePkcs8KeyDer::from([ED25519_PKCS8_PREFIX, &self.0].concat());
        let private = provider.key_provider.load_private_key(private.into())?;
        let public = private.public_key().ok_or(Error::General("no public key".into()))?.to_vec();
        let key = Arc::new(CertifiedKey::new(vec![public.clone().into()], private));
        let verifier = Arc::new(SameKey { public, algorithms: provider.signature_verification_algorithms });
        let provider = Arc::new(provider);
        let versions = [&rustls::version::TLS13];
        let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
        client.alpn_protocols = protocols.to_vec();
        client.resumption = rustls::client::Resumption::disabled();
        let mut server = rustls::ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
        server.alpn_protocols = protocols.to_vec();
        server.send_tls13_tickets = 0;
        Ok(Tls { connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }
}

pub(super) fn is_wrong_secret(error: &io::Error) -> bool {
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(Error::InvalidCertificate(_)))
}

/// Accepts the other end only if it presents this node's own public key.
#[derive(Debug)]
struct SameKey {
    public: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, presented: &[u8]) -> Result<(), Error> {
        if presented == self.public { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What the two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = self.public.as_slice().into();
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
