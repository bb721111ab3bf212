//! A store on loopback that records every request and injects faults.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredential};
use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential, MicrosoftAzureBuilder};
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use s3s::Body;
use tokio::runtime::Runtime;

use super::bucket::{self, Bucket, Contents, Stored};
use super::dialect::{self, Dialect};
use super::google;
use super::mount::Mount;

pub const ACCESS_KEY: &str = "test-access";
pub const SECRET_KEY: &str = "test-secret-key";
pub const AZURE_ACCOUNT: &str = "devstoreaccount1";
pub const AZURE_KEY: &str = "dGVzdC1zZWNyZXQta2V5";

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static CLIENT: LazyLock<HttpClient> =
    LazyLock::new(|| ReqwestConnector::default().connect(&ClientOptions::new().with_allow_http(true)).unwrap());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    List,
    Head,
    Get,
    Put,
    Copy,
    Begin,
    Part,
    Complete,
    Abort,
    Delete,
    GetTags,
    PutTags,
    Session,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub verb: Verb,
    pub key: String,
    pub query: String,
    pub headers: HeaderMap,
    /// Of a GET's answer.
    pub bytes: usize,
}

impl Seen {
    pub fn writes(&self) -> bool {
        !matches!(self.verb, Verb::List | Verb::Head | Verb::Get | Verb::GetTags | Verb::Session)
    }

    /// Whether it is about a directory marker, which goes with almost any change.
    pub fn is_for_marker(&self) -> bool {
        self.verb != Verb::List && (self.key.ends_with('/') || self.key.ends_with("_$folder$"))
    }

    fn is_permission_check(&self) -> bool {
        self.key.rsplit('/').next().is_some_and(|name| name.rfind(".tierfs-trial-").is_some_and(|at| at > 0))
    }

    pub fn writes_file(&self) -> bool {
        self.writes() && !self.is_for_marker()
    }

    fn target(&self) -> (&str, Option<&HeaderValue>) {
        (&self.key, self.headers.get("range"))
    }
}

#[derive(Clone, Copy)]
pub enum Fault {
    Error(u16, &'static str),
    /// A 429 that asks for this many seconds of peace.
    RetryAfter(u64),
    /// Half of the body, then the connection closes.
    Cut,
    /// Half of the body, then silence.
    Stall,
    /// Waits for as long as the rule keeps saying so.
    Hold,
    /// The whole object, with status 200.
    IgnoreRange,
    IgnoreIfMatch,
    /// Carries the request out, and reports that it failed.
    LoseAnswer,
    FlipByte,
}

type Rule = Box<dyn FnMut(&Seen) -> Option<Fault> + Send>;

enum Upstream {
    Embedded(Bucket),
    Google(Bucket),
    /// A real server: its URL, and a client for the test itself.
    Server(String, Box<dyn ObjectStore>),
}

struct State {
    upstream: Upstream,
    seen: Mutex<Vec<Seen>>,
    rule: Mutex<Option<Rule>>,
    permission_checks: Mutex<PermissionChecks>,
}

/// A mount asks whether it may write before its first change. Those requests stay out of the log, and faults spare
/// them unless a test says otherwise, as if each fault had begun a moment later.
#[derive(Default)]
struct PermissionChecks {
    count: usize,
    meet_faults: bool,
}

pub struct S3 {
    pub url: String,
    pub bucket: String,
    pub scheme: &'static str,
    state: Arc<State>,
}

/// Serves HTTP on a free loopback port until the tests end. Returns its URL.
pub fn serve<F: Future<Output = Response<Body>> + Send + 'static>(
    answer: impl Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
) -> String {
    serve_on(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), answer)
}

fn serve_on<F: Future<Output = Response<Body>> + Send + 'static>(
    listener: std::net::TcpListener,
    answer: impl Fn(Request<Bytes>) -> F + Clone + Send + Sync + 'static,
) -> String {
    let url = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    RUNTIME.spawn(async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let (answer, _) = (answer.clone(), stream.set_nodelay(true));
            let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
                let (answer, (head, body)) = (answer.clone(), request.into_parts());
                async move {
                    Ok::<_, hyper::Error>(answer(Request::from_parts(head, body.collect().await?.to_bytes())).await)
                }
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(hyper_util::rt::TokioIo::new(stream), service),
            );
        }
    });
    url
}

fn describe(request: &Request<Bytes>) -> Seen {
    let query = request.uri().query().unwrap_or_default();
    let verb = match (request.method().clone(), query.contains("uploadId")) {
        (Method::GET, _) if query.contains("list-type") || query.contains("comp=list") => Verb::List,
        _ if query.contains("comp=blocklist") => Verb::Complete,
        _ if query.contains("comp=block") => Verb::Part,
        _ if query.contains("comp=metadata") => Verb::Copy,
        (Method::GET, _) if query.starts_with("tagging") || query == "comp=tags" => Verb::GetTags,
        (Method::PUT, _) if query.starts_with("tagging") => Verb::PutTags,
        (Method::GET, _) if query == "session" => Verb::Session,
        (Method::GET, _) => Verb::Get,
        (Method::HEAD, _) => Verb::Head,
        (Method::PUT, _) if request.headers().keys().any(|name| name.as_str().ends_with("-copy-source")) => Verb::Copy,
        (Method::PUT, is_part) => [Verb::Put, Verb::Part][usize::from(is_part)],
        (Method::POST, has_id) => [Verb::Begin, Verb::Complete][usize::from(has_id)],
        (_, has_id) => [Verb::Delete, Verb::Abort][usize::from(has_id)],
    };
    let path = request.uri().path().trim_start_matches("/devstoreaccount1");
    let slashes_before_key = if dialect::is_virtual(request) { 1 } else { 2 };
    let key = path.splitn(slashes_before_key + 1, '/').nth(slashes_before_key).unwrap_or_default();
    let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
    Seen { verb, key, query: query.to_owned(), headers: request.headers().clone(), bytes: 0 }
}

fn error<B: From<String>>(status: u16, code: &str) -> Response<B> {
    error_saying(status, code, "injected")
}

pub fn error_saying<B: From<String>>(status: u16, code: &str, message: &str) -> Response<B> {
    let body = format!("<Error><Code>{code}</Code><Message>{message}</Message><Region>eu-north-1</Region></Error>");
    Response::builder().status(status).body(body.into()).unwrap()
}

fn aws_credential() -> AwsCredential {
    AwsCredential { key_id: ACCESS_KEY.into(), secret_key: SECRET_KEY.into(), token: None }
}

fn azure_credential() -> AzureCredential {
    AzureCredential::AccessKey(AzureAccessKey::try_new(AZURE_KEY).unwrap())
}

impl State {
    async fn forward(&self, mut request: Request<Bytes>, checks_signature: bool) -> Response<Bytes> {
        match &self.upstream {
            Upstream::Embedded(bucket) => {
                let mut service = s3s::service::S3ServiceBuilder::new(bucket.clone());
                let dialect = bucket.0.lock().dialect;
                let session = bucket.0.lock().session.to_string();
                if let Some(answer) = dialect.intercept(&request, &describe(&request), &session) {
                    return answer;
                }
                if dialect::is_virtual(&request) {
                    let (_, domain) = request.headers()["host"].to_str().unwrap().split_once('.').unwrap();
                    service.set_host(s3s::host::SingleDomain::new(domain).unwrap());
                }
                if checks_signature && !dialect.is_directory_bucket && !bucket.0.lock().secrets.is_empty() {
                    service.set_auth(bucket.clone());
                } else {
                    request.headers_mut().remove("authorization");
                }
                let (head, body) = service.build().call(request.map(Body::from)).await.unwrap().into_parts();
                Response::from_parts(head, BodyExt::collect(body).await.unwrap().to_bytes())
            }
            Upstream::Google(bucket) => {
                let key = describe(&request).key;
                let current = || bucket.0.lock().objects.get(&key).cloned();
                let source =
                    google::copy_source(request.headers()).and_then(|key| bucket.0.lock().objects.get(&key).cloned());
                let is_head = request.method() == Method::HEAD;
                if let Err((status, code)) = google::admit(&mut request, current().as_ref(), source.as_ref()) {
                    return error(status, code);
                }
                request.headers_mut().remove("authorization");
                let service = s3s::service::S3ServiceBuilder::new(bucket.clone()).build();
                let (mut head, body) = service.call(request.map(Body::from)).await.unwrap().into_parts();
                head.headers = google::answer_headers(&head.headers, current().as_ref(), is_head);
                Response::from_parts(head, BodyExt::collect(body).await.unwrap().to_bytes())
            }
            Upstream::Server(url, _) => {
                *request.uri_mut() = format!("{url}{}", request.uri()).parse().unwrap();
                let Ok(response) = CLIENT.execute(request.map(Into::into)).await else {
                    return error(502, "BadGateway");
                };
                let (head, body) = response.into_parts();
                Response::from_parts(head, body.bytes().await.unwrap_or_default())
            }
        }
    }

    async fn answer(self: Arc<Self>, mut request: Request<Bytes>) -> Response<Body> {
        let seen = describe(&request);
        let meets_faults = if seen.is_permission_check() {
            let mut checks = self.permission_checks.lock();
            checks.count += 1;
            checks.meet_faults
        } else {
            self.seen.lock().push(seen.clone());
            true
        };
        let fault = loop {
            let fault = self.rule.lock().as_mut().filter(|_| meets_faults).and_then(|rule| rule(&seen));
            match fault {
                Some(Fault::Hold) => tokio::time::sleep(Duration::from_millis(5)).await,
                Some(Fault::Error(status, code)) => return error(status, code),
                Some(Fault::RetryAfter(seconds)) => {
                    let mut response = error(429, "TooManyRequests");
                    response.headers_mut().insert("retry-after", seconds.into());
                    return response;
                }
                other => break other,
            }
        };
        match fault {
            Some(Fault::IgnoreRange) => drop(request.headers_mut().remove("range")),
            Some(Fault::IgnoreIfMatch) => drop(request.headers_mut().remove("if-match")),
            Some(Fault::FlipByte) => {
                *request.body_mut() =
                    request.body().iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 0)).collect()
            }
            _ => {}
        }
        let (head, body) =
            self.forward(request, !matches!(fault, Some(Fault::IgnoreRange | Fault::IgnoreIfMatch))).await.into_parts();
        let is_this_get = |it: &&mut Seen| it.verb == Verb::Get && it.bytes == 0 && it.target() == seen.target();
        if seen.verb == Verb::Get
            && let Some(logged) = self.seen.lock().iter_mut().rev().find(is_this_get)
        {
            logged.bytes = body.len();
        }
        let ends = match fault {
            Some(Fault::LoseAnswer) => return error(500, "InternalError"),
            Some(Fault::Cut) => Duration::from_millis(50),
            Some(Fault::Stall) => Duration::from_secs(600),
            _ => return Response::from_parts(head, body.into()),
        };
        let half = stream::iter([Ok::<_, Infallible>(Frame::data(body.slice(..body.len() / 2)))]);
        Response::from_parts(
            head,
            Body::http_body_unsync(StreamBody::new(half.chain(stream::pending()).take_until(tokio::time::sleep(ends)))),
        )
    }
}

impl S3 {
    fn start(upstream: Upstream, bucket: String) -> Self {
        let state = Arc::new(State {
            upstream,
            seen: Mutex::default(),
            rule: Mutex::default(),
            permission_checks: Mutex::default(),
        });
        let serving = state.clone();
        Self { url: serve(move |request| serving.clone().answer(request)), bucket, scheme: "s3", state }
    }

    /// For tests that need more control than MinIO gives, or keys that it refuses.
    pub fn embedded() -> Self {
        let bucket = Bucket::default();
        bucket.0.lock().secrets.insert(ACCESS_KEY.into(), SECRET_KEY.into());
        Self::start(Upstream::Embedded(bucket), bucket::NAME.into())
    }

    pub fn speaking(dialect: Dialect) -> Self {
        let mut s3 = Self::embedded();
        s3.contents().dialect = dialect;
        if dialect.refuses_path_style {
            s3.url = s3.url.replace("127.0.0.1", dialect::DOMAIN);
        }
        if dialect.is_directory_bucket {
            s3.bucket = dialect::DIRECTORY_BUCKET.into();
        }
        if dialect.has_moved {
            let moved_to = s3.url.clone();
            s3.url = serve(move |request| {
                let moved = Response::builder().status(301).header("x-amz-bucket-region", "eu-central-1");
                std::future::ready(
                    moved.header("location", format!("{moved_to}{}", request.uri())).body(Body::empty()).unwrap(),
                )
            });
        }
        s3
    }

    pub fn google() -> Self {
        Self { scheme: "gs", ..Self::start(Upstream::Google(Bucket::default()), bucket::NAME.into()) }
    }

    /// Whichever store `scripts/test` has chosen.
    pub fn new() -> Self {
        let (bucket, chosen) =
            (format!("test-{}", fastrand::u64(..)), std::env::var("TIERFS_TEST_STORE").unwrap_or_default());
        match chosen.split_once(" http://127.0.0.1:").map(|(kind, port)| (kind, format!("http://127.0.0.1:{port}"))) {
            Some(("minio" | "seaweedfs" | "ceph", url)) => Self::real_s3(url, bucket),
            Some(("azurite", url)) => Self::azurite(url, bucket),
            _ if chosen == "google" => Self::google(),
            _ if chosen.starts_with("dialect ") => Self::speaking(Dialect::named(&chosen["dialect ".len()..])),
            _ if chosen.is_empty() => Self::embedded(),
            _ => panic!("{chosen:?} is no store on loopback"),
        }
    }

    fn azurite(url: String, container: String) -> Self {
        let credential = azure_credential();
        let mut create = Request::put(format!("{url}/{AZURE_ACCOUNT}/{container}?restype=container"))
            .body(Bytes::new().into())
            .unwrap();
        AzureAuthorizer::new(&credential, AZURE_ACCOUNT).try_authorize(&mut create).unwrap();
        assert!(RUNTIME.block_on(CLIENT.execute(create)).expect("Azurite is not running").status().is_success());
        let client = MicrosoftAzureBuilder::new()
            .with_endpoint(format!("{url}/{AZURE_ACCOUNT}"))
            .with_allow_http(true)
            .with_account(AZURE_ACCOUNT)
            .with_access_key(AZURE_KEY)
            .with_container_name(&container);
        let store = Self::start(Upstream::Server(url, Box::new(client.build().unwrap())), container);
        Self { url: format!("{}/{AZURE_ACCOUNT}", store.url), scheme: "az", ..store }
    }

    fn real_s3(url: String, bucket: String) -> Self {
        let credential = aws_credential();
        let mut create = Request::put(format!("{url}/{bucket}")).body(Bytes::new().into()).unwrap();
        AwsAuthorizer::new(&credential, "s3", "us-east-1").try_authorize(&mut create, None).unwrap();
        assert!(RUNTIME.block_on(CLIENT.execute(create)).expect("the server is not running").status().is_success());
        let client = AmazonS3Builder::new().with_endpoint(&url).with_allow_http(true).with_bucket_name(&bucket);
        let client = client.with_access_key_id(ACCESS_KEY).with_secret_access_key(SECRET_KEY).build().unwrap();
        Self::start(Upstream::Server(url, Box::new(client)), bucket)
    }

    /// The default one, unless this is the embedded server and it has been given another.
    pub fn dialect(&self) -> Dialect {
        if let Upstream::Embedded(bucket) = &self.state.upstream { bucket.0.lock().dialect } else { Dialect::default() }
    }

    /// It keeps nothing with a folder, and gives a copy its source's content type.
    pub fn is_seaweedfs(&self) -> bool {
        let chosen = std::env::var("TIERFS_TEST_STORE").unwrap_or_default();
        matches!(self.state.upstream, Upstream::Server(..)) && chosen.starts_with("seaweedfs")
    }

    /// Also answers at the same URL inside a network namespace.
    pub fn appear_in(&self, network: &std::path::Path) {
        let bind = || {
            rustix::thread::move_into_link_name_space(
                std::os::fd::AsFd::as_fd(&std::fs::File::open(network).unwrap()),
                None,
            )
            .unwrap();
            std::net::TcpListener::bind(self.url.trim_start_matches("http://")).unwrap()
        };
        let serving = self.state.clone();
        serve_on(std::thread::scope(|scope| scope.spawn(bind).join().unwrap()), move |request| {
            serving.clone().answer(request)
        });
    }

    pub fn contents(&self) -> parking_lot::MutexGuard<'_, Contents> {
        let (Upstream::Embedded(bucket) | Upstream::Google(bucket)) = &self.state.upstream else {
            panic!("this takes S3::embedded()")
        };
        bucket.0.lock()
    }

    pub fn put(&self, key: &str, body: impl Into<Bytes>) {
        let body = body.into();
        match &self.state.upstream {
            Upstream::Embedded(_) | Upstream::Google(_) => {
                let mut contents = self.contents();
                let key = contents.stored_key(key);
                contents.objects.insert(key, Stored::new(body));
            }
            Upstream::Server(_, client) => {
                drop(RUNTIME.block_on(client.put(&Path::parse(key).unwrap(), body.into())).unwrap())
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        match &self.state.upstream {
            Upstream::Embedded(_) | Upstream::Google(_) => {
                self.contents().objects.get(key).map(|object| object.body.to_vec())
            }
            Upstream::Server(_, client) => RUNTIME.block_on(async {
                Some(client.get(&Path::parse(key).unwrap()).await.ok()?.bytes().await.ok()?.to_vec())
            }),
        }
    }

    /// A request of the test's own, past the dialect and in the store's own protocol. `path` follows the bucket's name.
    #[track_caller]
    pub fn request(&self, method: Method, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Response<Bytes> {
        let url = match &self.state.upstream {
            Upstream::Server(url, _) if self.scheme == "az" => format!("{url}/{AZURE_ACCOUNT}"),
            Upstream::Server(url, _) => url.clone(),
            Upstream::Embedded(_) | Upstream::Google(_) => self.url.clone(),
        };
        let mut request = Request::builder().method(method).uri(format!("{url}/{}/{path}", self.bucket));
        for (name, value) in headers {
            request = request.header(*name, value.as_bytes());
        }
        let request = request.header("content-length", body.len());
        if let Upstream::Embedded(bucket) = &self.state.upstream {
            let request = request.header("host", "127.0.0.1").body(Body::from(body.to_vec())).unwrap();
            let service = s3s::service::S3ServiceBuilder::new(bucket.clone()).build();
            let (head, body) = RUNTIME.block_on(service.call(request)).unwrap().into_parts();
            assert!(head.status.is_success(), "{path}: {}", head.status);
            return Response::from_parts(head, RUNTIME.block_on(BodyExt::collect(body)).unwrap().to_bytes());
        }
        let mut request = request.body(Bytes::copy_from_slice(body).into()).unwrap();
        match self.scheme {
            "az" => AzureAuthorizer::new(&azure_credential(), AZURE_ACCOUNT).try_authorize(&mut request).unwrap(),
            "gs" => drop(
                request.headers_mut().insert("authorization", format!("Bearer {}", google::TOKEN).parse().unwrap()),
            ),
            _ => AwsAuthorizer::new(&aws_credential(), "s3", "us-east-1").try_authorize(&mut request, None).unwrap(),
        }
        let (head, body) = RUNTIME.block_on(CLIENT.execute(request)).unwrap().into_parts();
        let body = RUNTIME.block_on(body.bytes()).unwrap();
        assert!(head.status.is_success(), "{path}: {} {body:?}", head.status);
        Response::from_parts(head, body)
    }

    pub fn delete(&self, key: &str) {
        match &self.state.upstream {
            Upstream::Embedded(_) | Upstream::Google(_) => drop(self.contents().objects.remove(key)),
            Upstream::Server(_, client) => RUNTIME.block_on(client.delete(&Path::parse(key).unwrap())).unwrap(),
        }
    }

    /// Those of files and symlinks.
    pub fn keys(&self) -> Vec<String> {
        self.all_keys().into_iter().filter(|key| !key.ends_with('/')).collect()
    }

    /// The directory markers, but for that of the bucket's root.
    pub fn markers(&self) -> Vec<String> {
        self.all_keys().into_iter().filter(|key| key.ends_with('/') && key != ".tierfs-root/").collect()
    }

    fn all_keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = match &self.state.upstream {
            Upstream::Embedded(_) | Upstream::Google(_) => self.contents().objects.keys().cloned().collect(),
            Upstream::Server(_, client) => {
                let key = async |object: object_store::ObjectMeta| {
                    // This client drops a marker's slash.
                    let is_marker = object.size == 0 && client.head(&object.location).await.is_err();
                    Ok(format!("{}{}", object.location, if is_marker { "/" } else { "" }))
                };
                RUNTIME.block_on(client.list(None).and_then(key).try_collect()).unwrap()
            }
        };
        keys.sort();
        keys
    }

    #[track_caller]
    pub fn assert_has(&self, key: &str, expected: impl AsRef<[u8]>) {
        super::assert_same(
            &self.get(key).unwrap_or_else(|| panic!("{key} is not among {:?}", self.keys())),
            expected.as_ref(),
        );
    }

    pub fn fail(&self, rule: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        *self.state.rule.lock() = Some(Box::new(rule));
    }

    pub fn go_down(&self) {
        self.fail(|_| Some(Fault::Error(503, "SlowDown")));
    }

    pub fn hold_writes(&self) {
        self.fail(|seen| seen.writes().then_some(Fault::Hold));
    }

    pub fn hold_writes_of_files(&self) {
        self.fail(|seen| seen.writes_file().then_some(Fault::Hold));
    }

    pub fn let_permission_checks_meet_faults(&self) {
        self.state.permission_checks.lock().meet_faults = true;
    }

    pub fn permission_checks(&self) -> usize {
        self.state.permission_checks.lock().count
    }

    pub fn heal(&self) {
        *self.state.rule.lock() = None;
    }

    /// The requests since the last call, but for those about directory markers.
    pub fn take(&self) -> Vec<Seen> {
        let (markers, mut others): (Vec<_>, Vec<_>) =
            self.take_with_markers().into_iter().partition(Seen::is_for_marker);
        // On Azure, a marker that is not found is looked for again without its slash.
        let is_second_look = |seen: &Seen| {
            seen.verb == Verb::Head && markers.iter().any(|marker| marker.key.strip_suffix('/') == Some(&seen.key))
        };
        others.retain(|seen| self.scheme != "az" || !is_second_look(seen));
        others
    }

    pub fn take_with_markers(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.seen.lock())
    }

    pub fn count(&self, verb: Verb) -> usize {
        self.state.seen.lock().iter().filter(|seen| seen.verb == verb && !seen.is_for_marker()).count()
    }

    pub fn has_seen(&self, verb: Verb, key: &str) -> bool {
        self.state.seen.lock().iter().any(|seen| seen.verb == verb && seen.key == key)
    }

    pub fn take_fetched_bytes(&self) -> usize {
        self.take().iter().map(|seen| seen.bytes).sum()
    }

    /// Like `take_fetched_bytes`, for tests that keep many GETs in flight. On a busy machine some of them wait
    /// long enough to be sent again, so one repeated GET is left out for each retry that `mounts` counted.
    pub fn take_fetched_bytes_less_retries<'a>(&self, mounts: impl IntoIterator<Item = &'a Mount>) -> usize {
        let mut retries: usize = mounts.into_iter().map(|mount| mount.counter("retries")).sum();
        let requests = self.take();
        let mut targets = HashSet::new();
        let mut total = 0;
        for get in requests.iter().filter(|seen| seen.bytes > 0) {
            let is_repeat = !targets.insert(get.target());
            if is_repeat && retries > 0 {
                retries -= 1;
            } else {
                total += get.bytes;
            }
        }
        total
    }
}
