//! Token services and buckets that record what they are sent.

use std::fs;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use crate::support::*;

const DATE: &str = "Tue, 14 Nov 2023 22:13:20 GMT";
/// Every secret and token in these tests has this in it.
pub const HIDDEN: &str = "hunter2";

pub struct Service {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Service {
    pub fn new(answer: impl Fn(&Request<Bytes>) -> (u16, String) + Send + Sync + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::new((answer, requests.clone()));
        let url = serve(move |request| {
            let (answer, requests) = &*shared;
            requests.lock().push(text_of(&request));
            let (status, body) = answer(&request);
            let mut response = Response::builder().status(status).header("etag", "\"1\"").header("last-modified", DATE);
            if status == 206 {
                response = response.header("content-range", "bytes 0-4/5");
            }
            ready(response.body(body.into()).unwrap())
        });
        Self { url, requests }
    }

    pub fn answering(status: u16, body: &str) -> Self {
        let body = body.to_owned();
        Self::new(move |_| (status, body.clone()))
    }

    pub fn issuing(token: &str) -> Self {
        Self::answering(200, &token_answer(token))
    }

    /// A bucket of Google's or Azure's with `file` and `other`, which both hold "hello". `refusal` gives the status for
    /// a request that is not let in.
    pub fn bucket(refusal: impl Fn(&Request<Bytes>) -> Option<u16> + Send + Sync + 'static) -> Self {
        Self::new(move |request| {
            let query = request.uri().query().unwrap_or_default();
            let entries = |entry: fn(&str) -> String| ["file", "other"].map(entry).concat();
            if let Some(status) = refusal(request) {
                (status, "<Error><Code>Refused</Code><Message>Not you.</Message></Error>".to_owned())
            } else if query.contains("comp=list") {
                let blobs = entries(|name| {
                    let properties = "<Etag>1</Etag><Content-Length>5</Content-Length>";
                    format!("<Blob><Name>{name}</Name><Properties>{properties}</Properties></Blob>")
                });
                (200, format!("<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>"))
            } else if query.contains("list-type") {
                let keys =
                    entries(|name| format!("<Contents><Key>{name}</Key><ETag>1</ETag><Size>5</Size></Contents>"));
                (200, format!("<ListBucketResult><IsTruncated>false</IsTruncated>{keys}</ListBucketResult>"))
            } else {
                (if request.headers().contains_key("range") { 206 } else { 200 }, "hello".to_owned())
            }
        })
    }

    /// A bucket for requests that have these words in their URL or headers.
    pub fn bucket_for(words: &str) -> Self {
        let words = words.to_owned();
        Self::bucket(move |request| (!text_of(request).contains(&words)).then_some(401))
    }

    pub fn host(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().clone()
    }

    #[track_caller]
    pub fn assert_was_sent(&self, words: &[&str]) {
        let requests = self.requests();
        let has_all = |request: &String| words.iter().all(|word| request.contains(word));
        assert!(requests.iter().any(has_all), "no request has {words:?}: {requests:#?}");
    }
}

/// The whole request, with its escapes undone.
pub fn text_of(request: &Request<Bytes>) -> String {
    let body = String::from_utf8_lossy(request.body());
    let text = format!("{} {} {:?} {body}", request.method(), request.uri(), request.headers());
    percent_decode_str(&text).decode_utf8_lossy().into_owned()
}

pub fn token_answer(token: &str) -> String {
    let kinds = r#""token_type":"Bearer","issued_token_type":"urn:ietf:params:oauth:token-type:access_token""#;
    format!(r#"{{"access_token":"{token}","expires_in":3600,{kinds}}}"#)
}

/// A mount with no credentials for Google or Azure, on a machine whose metadata services are mocks that give none.
pub fn without_credentials(arguments: &str) -> Mount {
    let no_identity =
        Service::answering(400, r#"{"error":"invalid_request","error_description":"Identity not found"}"#);
    let mut mount = Mount::with_arguments(&format!("{arguments} --cache-dir cache --log-level trace --prefetch off"));
    for name in ["GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"] {
        mount.set(name, "");
    }
    mount
        .variable("GCE_METADATA_HOST", no_identity.host())
        .variable("GCE_METADATA_IP", no_identity.host())
        .variable("IDENTITY_ENDPOINT", &no_identity.url)
        .variable("AZURE_AUTHORITY_HOST", &no_identity.url)
}

/// Tries the metadata services' own addresses, in an empty network namespace, where they lead nowhere.
pub fn mount_with_no_network(mut mount: Mount) -> Ran {
    for name in ["GCE_METADATA_HOST", "GCE_METADATA_IP", "IDENTITY_ENDPOINT"] {
        mount.set(name, "");
    }
    let mut command = mount.program("unshare");
    command.args(["--net", "env", "PATH=/nowhere", env!("CARGO_BIN_EXE_tierfs"), "mount"]);
    Ran::of(command.args(&mount.arguments), b"")
}

/// Replaces a file in the home folder, saved as an editor on Windows would save it.
pub fn save(mount: &Mount, name: &str, text: &str) {
    let path = mount.file(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(mount.file("saving"), format!("\u{feff}{text}\n").replace('\n', "\r\n")).unwrap();
    fs::rename(mount.file("saving"), path).unwrap();
}

/// It mounts in the background, where the daemon leaves the folder that relative paths start from.
#[track_caller]
pub fn assert_mounts_and_reads(mount: &Mount) {
    mount.try_mount().succeeds();
    assert_eq!(mount.read("file"), b"hello");
    assert!(!(mount.log() + &mount.glance().to_string()).contains(HIDDEN));
}

#[track_caller]
pub fn assert_refused(mount: &Mount, saying: &[&str]) {
    assert_blames_the_login(mount.try_mount(), saying);
    assert!(!mount.log().contains(HIDDEN));
}

#[track_caller]
pub fn assert_blames_the_login(ran: Ran, saying: &[&str]) {
    let complaint = ran.exits(1, saying).err;
    eprintln!("{complaint}");
    for words in [HIDDEN, "network", "--endpoint-url", "no such", "future attempts"] {
        assert!(!complaint.contains(words), "it says {words:?}");
    }
}
