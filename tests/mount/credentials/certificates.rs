//! Stores with certificates of their own, which openssl makes, over real TLS.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};

use super::mocks::*;
use crate::support::*;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem";
const AUTHORITY: &str = "-addext basicConstraints=critical,CA:TRUE";
const FOR_LOOPBACK: &str = "-addext subjectAltName=IP:127.0.0.1";

/// A folder with `certificate.pem` and `key.pem`.
struct Certificate(tempfile::TempDir);

impl Certificate {
    fn made_by(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Ran::of(Command::new("sh").args(["-ec", script]).current_dir(folder.path()), b"").succeeds();
        Self(folder)
    }

    fn self_signed(options: &str) -> Self {
        Self::made_by(&format!("openssl req -x509 {NEW_KEY} {AUTHORITY} {options} -out certificate.pem"))
    }

    /// Only `openssl ca` takes dates in every version.
    fn self_signed_between(start: &str, end: &str) -> Self {
        let config = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nserial=serial\npolicy=any\ncopy_extensions=copy\n\
                      [any]\ncommonName=supplied";
        Self::made_by(&format!(
            "echo '{config}' >config; touch index; echo 01 >serial
            openssl req -new {NEW_KEY} {AUTHORITY} {FOR_LOOPBACK} -subj /CN=store -out request
            openssl ca -batch -config config -selfsign -keyfile key.pem -md sha256 -outdir . -notext -in request \
                -startdate {start} -enddate {end} -out certificate.pem"
        ))
    }

    fn signed_by(authority: &Self) -> Self {
        let folder = authority.0.path().display();
        Self::made_by(&format!(
            "openssl req -new {NEW_KEY} -subj /CN=store -out request; echo subjectAltName=IP:127.0.0.1 >names
            openssl x509 -req -in request -CA {folder}/certificate.pem -CAkey {folder}/key.pem -set_serial 1 \
                -extfile names -out certificate.pem"
        ))
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("certificate.pem")
    }

    /// Puts TLS in front of a server on loopback. Returns the new URL.
    fn serve(&self, plain_url: &str) -> String {
        let chain = vec![CertificateDer::from_pem_file(self.path()).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.0.path().join("key.pem")).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let address = plain_url.trim_start_matches("http://").to_owned();
        RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let handshake = acceptor.accept(client);
                let address = address.clone();
                RUNTIME.spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(address).await?).await
                });
            }
        });
        url
    }

    /// A mount of a bucket that presents this certificate.
    fn mount(&self) -> Mount {
        let s3 = S3::embedded();
        s3.put("file", "hello");
        Mount::with_arguments(&format!("s3://data mnt --cache-dir cache --endpoint-url {}", self.serve(&s3.url)))
    }

    fn mount_trusting(&self, trusted: &Self) -> Mount {
        self.mount().variable("AWS_CA_BUNDLE", trusted.path())
    }
}

fn usual() -> Certificate {
    Certificate::self_signed(&format!("-subj /CN=store {FOR_LOOPBACK}"))
}

#[test]
fn a_self_signed_certificate_in_the_bundle_is_accepted_quietly() {
    for certificate in [usual(), Certificate::self_signed("-subj /O=lab/CN=127.0.0.1")] {
        let mount = certificate.mount_trusting(&certificate);
        assert_mounts_and_reads(&mount);
        assert!(!mount.log().contains("ERROR"), "{}", mount.log());
    }
}

#[test]
fn a_certificate_from_an_authority_in_the_bundle_is_accepted() {
    let authority = Certificate::self_signed("-subj /CN=authority");
    assert_mounts_and_reads(&Certificate::signed_by(&authority).mount_trusting(&authority));
}

#[test]
fn a_profile_names_the_bundle_unless_the_variable_does() {
    let certificate = usual();
    let other = usual();
    let with_profile = || {
        let mount = certificate.mount();
        let both = [&other, &certificate].map(|each| fs::read_to_string(each.path()).unwrap()).join("\u{feff}");
        save(&mount, "bundle.pem", &both);
        save(&mount, ".aws/config", "[default]\nca_bundle = ~/bundle.pem");
        mount
    };
    assert_mounts_and_reads(&with_profile());
    assert_refused(&with_profile().variable("AWS_CA_BUNDLE", other.path()), &["not trusted", "AWS_CA_BUNDLE"]);
}

#[test]
fn a_token_service_is_trusted_through_the_bundle_too() {
    let certificate = usual();
    let container = certificate.serve(&Service::bucket_for("token-hunter2").url);
    let mount = without_credentials(&format!("az://data@lab mnt --endpoint-url {container}"))
        .variable("AZURE_AUTHORITY_HOST", certificate.serve(&Service::issuing("token-hunter2").url))
        .variable("AZURE_CLIENT_ID", "client")
        .variable("AZURE_TENANT_ID", "tenant")
        .variable("AZURE_CLIENT_SECRET", "secret-hunter2");
    assert_refused(&mount, &["not trusted", "AWS_CA_BUNDLE"]);
    assert_mounts_and_reads(&mount.variable("AWS_CA_BUNDLE", certificate.path()));
}

#[test]
fn a_certificate_in_the_bundle_must_still_name_the_host_and_be_in_date() {
    for (certificate, saying) in [
        (Certificate::self_signed("-subj /CN=127.0.0.1 -addext subjectAltName=DNS:other"), "not valid for name"),
        (Certificate::self_signed("-subj /CN=other"), "not valid for name"),
        (Certificate::self_signed_between("20200101000000Z", "20200102000000Z"), "expired"),
        (Certificate::self_signed_between("29990101000000Z", "29990102000000Z"), "not valid yet"),
    ] {
        assert_refused(&certificate.mount_trusting(&certificate), &[saying]);
    }
}

#[test]
fn an_untrusted_certificate_or_an_unusable_bundle_is_named_as_the_cause() {
    let certificate = usual();
    assert_refused(&certificate.mount(), &["not trusted", "set AWS_CA_BUNDLE"]);
    assert_refused(&Certificate::signed_by(&usual()).mount(), &["not trusted", "set AWS_CA_BUNDLE"]);
    // It has the same names as the server's, and another key.
    assert_refused(&certificate.mount_trusting(&usual()), &["not trusted", "AWS_CA_BUNDLE", "certificate.pem"]);

    let mount = certificate.mount();
    save(&mount, ".aws/config", "[default]\nca_bundle = missing.pem");
    assert_refused(&mount, &["ca_bundle", "missing.pem", "No such file"]);
    save(&mount, "damaged.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----");
    assert_refused(&mount.variable("AWS_CA_BUNDLE", "damaged.pem"), &["AWS_CA_BUNDLE", "damaged.pem", "is damaged"]);
}
