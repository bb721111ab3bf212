//! The real backends over HTTP, against a server on loopback that records what it is sent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::sync::Mutex;

/// An empty listing to the parsers of both S3 and Azure.
const EMPTY_LISTING: &str = "<Result><IsTruncated>false</IsTruncated><Blobs></Blobs></Result>";
const AZURE_TOKEN: &str = r#"{"access_token":"issued-token","expires_in":3600}"#;
/// It also serves as the metadata service's session token.
const INSTANCE_REGION: &str = "eu-north-1";
const IS_CHILD: &str = "TIERFS_TEST_IS_CHILD";
const SCHEMES: [&str; 3] = ["s3", "gs", "az"];

#[derive(Default)]
struct Recording {
    /// The request line and the headers of each request.
    requests: Mutex<Vec<String>>,
    open_connections: AtomicUsize,
}

/// It runs on threads of its own, so that every task of a test's runtime is a store's.
struct Server {
    url: String,
    recording: Arc<Recording>,
}

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), recording: Arc::default() };
        let recording = server.recording.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                let recording = recording.clone();
                recording.open_connections.fetch_add(1, SeqCst);
                std::thread::spawn(move || {
                    let _ = serve(connection.unwrap(), &recording);
                    recording.open_connections.fetch_sub(1, SeqCst);
                });
            }
        });
        server
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut *self.recording.requests.lock())
    }

    fn open_connections(&self) -> usize {
        self.recording.open_connections.load(SeqCst)
    }
}

/// Answers requests until the client closes the connection.
fn serve(mut connection: TcpStream, recording: &Recording) -> std::io::Result<()> {
    let mut input = BufReader::new(connection.try_clone()?);
    loop {
        let mut request = String::new();
        while !request.ends_with("\r\n\r\n") {
            if input.read_line(&mut request)? == 0 {
                return Ok(());
            }
        }
        let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        input.read_exact(&mut vec![0; length.unwrap_or(0)])?;
        let body = match &request {
            request if request.contains("/oauth2/") => AZURE_TOKEN,
            request if request.contains("/latest/") => INSTANCE_REGION,
            _ => EMPTY_LISTING,
        };
        recording.requests.lock().push(request);
        let headers = "etag: \"1\"\r\nx-aws-ec2-metadata-token-ttl-seconds: 21600";
        let response = format!("HTTP/1.1 200 OK\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        connection.write_all(response.as_bytes())?;
    }
}

fn variables(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

/// Credentials for all three clouds. Each shows in a request as `{tenant}-credential`.
fn variables_of(tenant: &str) -> BTreeMap<String, String> {
    let credential = format!("{tenant}-credential\n");
    variables(&[
        ("AWS_ACCESS_KEY_ID", &credential),
        ("AWS_SECRET_ACCESS_KEY", "dummy"),
        ("GOOGLE_BEARER_TOKEN", &credential),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_STORAGE_TOKEN", &credential),
    ])
}

fn given(variables: BTreeMap<String, String>) -> Credentials {
    Credentials::from_variables(variables, false)
}

fn settings(source: &str, endpoint: &str, credentials: Credentials) -> StoreSettings {
    StoreSettings {
        location: source.parse().unwrap(),
        endpoint: Some(endpoint.to_owned()),
        region: None,
        addressing_style: None,
        requester_pays: false,
        credentials,
        identity: None,
        timeout: Duration::from_secs(30),
        put_options: PutOptions::default(),
        known_key: None,
        defaults: None,
    }
}

async fn connect(scheme: &str, endpoint: &str, credentials: Credentials) -> std::result::Result<Store, ConnectError> {
    Store::connect(settings(&format!("{scheme}://data"), endpoint, credentials), Limits::new(None, None, 1 << 20)).await
}

/// For each cloud, one of the two goes through object_store, and the other is signed by `rest`.
async fn list_and_put(store: &Store) {
    store.list("", None, None).await.unwrap();
    let target = PutTarget::new("file", Precondition::Anything);
    let permit = store.upload_permit(5, Urgency::Batch).await;
    store.put(&target, "hello".into(), &permit).await.unwrap();
}

#[tokio::test]
async fn two_stores_in_one_process_each_sign_with_their_own_keys() {
    let server = Server::start();
    for scheme in SCHEMES {
        let alice = connect(scheme, &server.url, given(variables_of("alice"))).await.unwrap();
        let bob = connect(scheme, &server.url, given(variables_of("bob"))).await.unwrap();
        assert_ne!(alice.principal(), bob.principal());
        assert_eq!(alice.address("file"), bob.address("file"));
        server.take_requests();
        for (store, credential) in [(&alice, "alice-credential"), (&bob, "bob-credential")] {
            list_and_put(store).await;
            let requests = server.take_requests();
            assert_eq!(requests.len(), 2);
            assert!(requests.iter().all(|request| request.contains(credential)), "{requests:?}");
        }
    }
}

#[tokio::test]
async fn an_azure_client_secret_is_exchanged_for_a_token() {
    let store_server = Server::start();
    let token_server = Server::start();
    let credentials = given(variables(&[
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_CLIENT_ID", "client"),
        ("AZURE_CLIENT_SECRET", "dummy"),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_AUTHORITY_HOST", &token_server.url),
    ]));
    connect("az", &store_server.url, credentials).await.unwrap();
    assert_eq!(token_server.take_requests().len(), 1);
    assert!(store_server.take_requests()[0].contains("Bearer issued-token"));
}

#[tokio::test]
async fn an_endpoint_among_the_variables_is_part_of_the_address() {
    let server = Server::start();
    for (scheme, name) in [("s3", "AWS_ENDPOINT_URL"), ("gs", "GOOGLE_BASE_URL"), ("az", "AZURE_STORAGE_ENDPOINT")] {
        let mut variables = variables_of("alice");
        variables.insert(name.into(), server.url.clone());
        let settings = settings(&format!("{scheme}://data"), "", given(variables));
        // This is checked first, so that the test can never reach a real cloud.
        let Location::Bucket { provider, .. } = settings.location else { unreachable!() };
        assert_eq!(settings.credentials.server_defaults(provider).await.endpoint.as_ref(), Some(&server.url));

        let settings = StoreSettings { endpoint: None, ..settings };
        let store = Store::connect(settings, Limits::new(None, None, 0)).await.unwrap();
        assert_eq!(store.address("file"), format!("{scheme}:{}:data/file", server.url));
    }
}

#[tokio::test]
async fn an_unusable_secret_is_named_but_not_quoted() {
    let server = Server::start();
    for (scheme, name) in [
        ("gs", "GOOGLE_SERVICE_ACCOUNT_KEY"),
        ("gs", "GOOGLE_BEARER_TOKEN"),
        ("az", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("az", "AZURE_STORAGE_TOKEN"),
    ] {
        let credentials = given(variables(&[("AZURE_STORAGE_ACCOUNT_NAME", "account"), (name, "\"hunter2 \"\n!")]));
        let error = connect(scheme, &server.url, credentials).await.err().unwrap();
        assert!(error.to_string().contains(&format!("{name} is not valid")), "{error}");
        assert!(!format!("{error:?}").contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_local_folder_is_read_with_the_nodes_rights() {
    let folder = tempfile::tempdir().unwrap();
    let settings = settings(folder.path().to_str().unwrap(), "", given(variables_of("alice")));
    let store = Store::connect(settings, Limits::new(None, None, 0)).await.unwrap();
    assert_eq!(store.principal(), Principal::NODE);
}

/// The test runs itself again as a child, because a running process cannot safely change its own environment. The
/// child has credentials in every place where a library would look, and a mock for every service that it might ask.
#[tokio::test]
async fn given_variables_never_fall_back_to_the_processes() {
    const STORE_URL: &str = "TIERFS_TEST_STORE_URL";
    if let Ok(url) = std::env::var(STORE_URL) {
        return connect_with_too_few_variables(&url).await;
    }
    let store_server = Server::start();
    let other_services = Server::start();
    let other_host = other_services.url.trim_start_matches("http://");
    let home = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = home.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    write(".aws/credentials", "[default]\naws_access_key_id = node-credential\naws_secret_access_key = dummy\n");
    write(".azure/config", "[storage]\naccount = account\nsas_token = sig=node-credential\n");
    write(".config/gcloud/application_default_credentials.json", "reading this would fail the connection");

    let child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "store::loopback_tests::given_variables_never_fall_back_to_the_processes"])
        .env_clear()
        .envs(variables_of("node").iter().map(|(name, value)| (name, value.trim())))
        .env(STORE_URL, &store_server.url)
        .env("HOME", home.path())
        .env("AWS_SESSION_TOKEN", "node-credential")
        .env("AWS_REGION", "node-region")
        .env("AWS_CA_BUNDLE", home.path().join("missing"))
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .envs(["AWS_EC2_METADATA_SERVICE_ENDPOINT", "IDENTITY_ENDPOINT"].map(|name| (name, &other_services.url)))
        .envs(["GCE_METADATA_HOST", "GCE_METADATA_IP"].map(|name| (name, other_host)))
        .envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, &other_services.url)))
        .output()
        .unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));

    let requests = store_server.take_requests();
    let signed = requests.iter().filter(|request| request.contains("authorization"));
    assert_eq!(requests.len(), 2 * SCHEMES.len());
    assert_eq!(signed.count(), SCHEMES.len());
    assert!(requests.iter().all(|request| !request.contains("node-")), "{requests:?}");
    assert_eq!(other_services.take_requests(), [""; 0]);
}

/// For each cloud, this sends one request that is signed and one that is not.
async fn connect_with_too_few_variables(url: &str) {
    let home = std::env::var("HOME").unwrap();
    let keys_file = format!("{home}/.aws/credentials");
    let too_few = variables(&[
        ("AWS_ACCESS_KEY_ID", "alice-credential"),
        ("AWS_PROFILE", "default"),
        ("AWS_SHARED_CREDENTIALS_FILE", &keys_file),
        ("GOOGLE_APPLICATION_CREDENTIALS", &keys_file),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_CLIENT_ID", "client"),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_AUTHORITY_HOST", url),
        ("AZURE_FEDERATED_TOKEN_FILE", &keys_file),
        ("AZURE_CONFIG_DIR", &format!("{home}/.azure")),
        ("AZURE_USE_AZURE_CLI", "true"),
        ("IDENTITY_ENDPOINT", url),
        ("GOOGLE_SERVICE_ACCOUNT", &keys_file),
        ("GCE_METADATA_HOST", url.trim_start_matches("http://")),
    ]);
    for scheme in SCHEMES {
        let error = connect(scheme, url, given(too_few.clone())).await.err().unwrap();
        assert!(error.to_string().contains("no usable credentials: none were found"), "{error}");
        connect(scheme, url, Credentials::from_variables(too_few.clone(), true)).await.unwrap();
        connect(scheme, url, given(variables_of("alice"))).await.unwrap();
    }
    let federation = serde_json::json!({
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "jwt",
        "token_url": url,
        "credential_source": { "file": keys_file },
    });
    let federation = given(variables(&[("GOOGLE_SERVICE_ACCOUNT_KEY", &federation.to_string())]));
    let error = connect("gs", url, federation).await.err().unwrap();
    assert!(error.to_string().contains("GOOGLE_SERVICE_ACCOUNT_KEY is not valid"), "{error}");
    let error = connect("az", url, given(BTreeMap::new())).await.err().unwrap();
    assert!(error.to_string().contains("no account is named"), "{error}");
}

/// Runs one test of this file again, in a process that has only these variables. Returns what it printed.
fn output_of_child(test: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", &format!("store::loopback_tests::{test}")]);
    let child = command.env_clear().env(IS_CHILD, "1").envs(variables.iter().copied()).output().unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
    String::from_utf8(child.stdout).unwrap()
}

#[tokio::test]
async fn an_azure_account_keeps_the_identity_that_caches_and_journals_hold() {
    if std::env::var(IS_CHILD).is_ok() {
        for source in ["az://data", "az://data@lab"] {
            let settings = StoreSettings { endpoint: None, ..settings(source, "", Credentials::of_node(None, true)) };
            // No request is sent, so the public endpoint can be among the cases.
            let identity = credentials::AzureAccess::identity(crate::runtime::Blocking::in_test(), &settings);
            print!("<{}>", identity.unwrap());
        }
        return;
    }
    let name = ("AZURE_STORAGE_ACCOUNT_NAME", "lab");
    let endpoint = ("AZURE_STORAGE_ENDPOINT", "http://LocalHost:1/");
    let elsewhere =
        ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=lab;AccountKey=a2V5;BlobEndpoint=http://localhost:1");
    for (variables, identity) in [
        (&[name][..], "lab"),
        (&[name, ("AZURE_STORAGE_ACCOUNT", "other")], "lab"),
        // Earlier releases ignored that endpoint, so what they left pending is not for that server.
        (&[name, elsewhere], "http://localhost:1"),
        (&[name, endpoint], "http://LocalHost:1/lab"),
        (&[("AZURE_STORAGE_ACCOUNT", "lab"), endpoint], "http://LocalHost:1/lab"),
    ] {
        let output = output_of_child("an_azure_account_keeps_the_identity_that_caches_and_journals_hold", variables);
        assert!(output.contains(&format!("<{identity}><{identity}>")), "{variables:?}: {output}");
    }
}

#[tokio::test]
async fn the_instances_region_is_asked_for_only_by_the_process_and_only_if_allowed() {
    if std::env::var(IS_CHILD).is_ok() {
        assert_eq!(given(std::env::vars().collect()).instance_region().await, None);
        return print!("<{:?}>", Credentials::of_node(None, false).instance_region().await);
    }
    let service = Server::start();
    let output = |is_disabled| {
        let variables =
            [("AWS_EC2_METADATA_SERVICE_ENDPOINT", &*service.url), ("AWS_EC2_METADATA_DISABLED", is_disabled)];
        output_of_child("the_instances_region_is_asked_for_only_by_the_process_and_only_if_allowed", &variables)
    };
    assert!(output("true").contains("<None>"));
    assert_eq!(service.take_requests(), [""; 0]);
    assert!(output("false").contains(&format!("<Some({INSTANCE_REGION:?})>")));
}

#[tokio::test]
async fn a_profile_gives_its_addressing_style() {
    if std::env::var(IS_CHILD).is_ok() {
        let defaults = Credentials::of_node(Some("lab".into()), false).server_defaults(Provider::S3).await;
        return print!("<{:?}>", defaults.addressing_style);
    }
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[profile lab]\ns3 =\n  max_queue_size = 5\n  addressing_style = virtual\n").unwrap();
    let variables = [("AWS_CONFIG_FILE", config.path().to_str().unwrap()), ("AWS_EC2_METADATA_DISABLED", "true")];
    let output = output_of_child("a_profile_gives_its_addressing_style", &variables);
    assert!(output.contains("<Some(Virtual)>"), "{output}");
}

#[tokio::test]
async fn a_dropped_store_leaves_no_task_and_no_connection() {
    let server = Server::start();
    let runtime = tokio::runtime::Handle::current().metrics();
    for scheme in SCHEMES {
        let store = Arc::new(connect(scheme, &server.url, given(variables_of("alice"))).await.unwrap());
        tokio::join!(list_and_put(&store), list_and_put(&store));
        assert!(server.open_connections() > 0 && runtime.num_alive_tasks() > 0);

        drop(store);
        let all_gone = async {
            while server.open_connections() > 0 || runtime.num_alive_tasks() > 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        // This is less than the time after which a pool that had leaked would close its idle connections.
        tokio::time::timeout(Duration::from_secs(12), all_gone).await.expect("something outlives the store");
    }
}
