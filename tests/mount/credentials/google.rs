//! Google's ways of logging in.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::mocks::*;
use crate::support::*;

const TOKEN: &str = "token-hunter2";
const ROBOT: &str = "robot@lab.iam.gserviceaccount.com";
const POOL: &str = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/cluster";
const GCLOUD_FILE: &str = "application_default_credentials.json";

fn mount_of(bucket: &Service) -> Mount {
    without_credentials(&format!("gs://data mnt --endpoint-url {}", bucket.url))
}

fn with_key(bucket: &Service, key: &Value) -> Mount {
    let mount = mount_of(bucket).variable("GOOGLE_APPLICATION_CREDENTIALS", "key.json");
    save(&mount, "key.json", &format!("{key:#}"));
    mount
}

fn service_account(email: &str) -> Value {
    let key = Ran::of(std::process::Command::new("openssl").args(["genpkey", "-algorithm", "RSA"]), b"").succeeds().out;
    json!({
        "type": "service_account",
        "project_id": "lab",
        "client_email": email,
        "private_key_id": "1",
        "private_key": key,
    })
}

fn user(tokens: &Service) -> Value {
    json!({
        "type": "authorized_user",
        "account": "ada@example.com",
        "client_id": "client",
        "client_secret": "secret-hunter2",
        "refresh_token": "refresh-hunter2",
        "token_uri": tokens.url,
    })
}

fn federation(exchange: &Service) -> Value {
    json!({
        "type": "external_account",
        "audience": POOL,
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": exchange.url,
        "credential_source": { "file": "subject" },
    })
}

fn impersonation_url(iam: &Service) -> String {
    format!("{}/v1/projects/-/serviceAccounts/{ROBOT}:generateAccessToken", iam.url)
}

fn impersonation(iam: &Service, source: Value) -> Value {
    json!({
        "type": "impersonated_service_account",
        "service_account_impersonation_url": impersonation_url(iam),
        "source_credentials": source,
    })
}

fn iam_issuing(token: &str) -> Service {
    Service::answering(200, &json!({ "accessToken": token, "expireTime": super::EXPIRY }).to_string())
}

/// It lets in the tokens that one service account has signed.
fn bucket_for_signer(email: Arc<Mutex<&'static str>>) -> Service {
    Service::bucket(move |request| {
        let claims = request.headers()["authorization"].to_str().unwrap().split('.').nth(1).unwrap();
        let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
        (claims["iss"] != *email.lock()).then_some(401)
    })
}

#[test]
fn a_service_accounts_key_is_found_under_each_of_its_names() {
    let bucket = bucket_for_signer(Arc::new(Mutex::new(ROBOT)));
    let key = service_account(ROBOT).to_string();
    for name in
        ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"]
    {
        let mount = mount_of(&bucket).variable(name, "key.json");
        save(&mount, "key.json", &key);
        assert_mounts_and_reads(&mount);
    }
    assert_mounts_and_reads(&mount_of(&bucket).variable("GOOGLE_SERVICE_ACCOUNT_KEY", key));
}

#[test]
fn an_emulators_key_and_endpoint_need_no_secret() {
    let bucket = Service::bucket(|_| None);
    let key = json!({ "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": "" });
    let mount = without_credentials("gs://data mnt").variable("GOOGLE_BASE_URL", &bucket.url);
    // Should the variable be ignored, the request would still end on loopback.
    let mount = mount.variable("HTTPS_PROXY", Service::answering(502, "").url);
    assert_mounts_and_reads(&mount.variable("GOOGLE_SERVICE_ACCOUNT_KEY", key.to_string()));
}

#[test]
fn a_key_file_that_is_replaced_is_read_again_after_a_denial() {
    let email = Arc::new(Mutex::new(ROBOT));
    let mount = with_key(&bucket_for_signer(email.clone()), &service_account(ROBOT));
    assert_mounts_and_reads(&mount);
    save(&mount, "key.json", &service_account("second@lab").to_string());
    *email.lock() = "second@lab";
    assert_eq!(mount.read("other"), b"hello");
}

#[test]
fn gclouds_login_is_found_in_its_config_folder() {
    let bucket = Service::bucket_for(TOKEN);
    let tokens = Service::issuing(TOKEN);
    let mount = mount_of(&bucket);
    save(&mount, &format!(".config/gcloud/{GCLOUD_FILE}"), &user(&tokens).to_string());
    assert_mounts_and_reads(&mount);
    tokens.assert_was_sent(&["grant_type=refresh_token", "refresh_token=refresh-hunter2"]);

    let mount = mount_of(&bucket).variable("CLOUDSDK_CONFIG", "elsewhere");
    save(&mount, &format!(".config/gcloud/{GCLOUD_FILE}"), "not this one");
    save(&mount, &format!("elsewhere/{GCLOUD_FILE}"), &user(&tokens).to_string());
    assert_mounts_and_reads(&mount);
}

#[test]
fn a_federated_token_is_exchanged_and_may_then_impersonate() {
    let bucket = Service::bucket_for(TOKEN);
    let exchange = Service::issuing(TOKEN);
    let mount = with_key(&bucket, &federation(&exchange));
    save(&mount, "subject", "subject-hunter2");
    assert_mounts_and_reads(&mount);
    exchange.assert_was_sent(&["subject_token=subject-hunter2", POOL]);
    assert!(!exchange.requests()[0].contains('\n'));

    let iam = iam_issuing(TOKEN);
    let subject = Service::answering(200, "subject-hunter2");
    let mut key = federation(&Service::issuing("federated-hunter2"));
    key["service_account_impersonation_url"] = impersonation_url(&iam).into();
    key["credential_source"] = json!({ "url": subject.url });
    assert_mounts_and_reads(&with_key(&bucket, &key));
    iam.assert_was_sent(&[ROBOT, "Bearer federated-hunter2"]);
}

#[test]
fn a_user_or_a_service_account_impersonates_another() {
    let bucket = Service::bucket_for(TOKEN);
    let iam = iam_issuing(TOKEN);
    assert_mounts_and_reads(&with_key(&bucket, &impersonation(&iam, user(&Service::issuing("of-ada-hunter2")))));
    iam.assert_was_sent(&[ROBOT, "Bearer of-ada-hunter2"]);
    assert_mounts_and_reads(&with_key(&bucket, &impersonation(&iam, service_account("source@lab"))));
}

#[test]
fn a_metadata_server_that_is_slow_at_first_is_waited_for_and_asked_once() {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let server = serve(move |request| {
        assert_eq!(request.headers()["metadata-flavor"], "Google");
        counter.fetch_add(1, SeqCst);
        async {
            tokio::time::sleep(Duration::from_millis(3200)).await;
            http::Response::new(token_answer(TOKEN).into())
        }
    });
    let mount = mount_of(&Service::bucket_for(TOKEN));
    assert_mounts_and_reads(&mount.variable("GCE_METADATA_HOST", server.trim_start_matches("http://")));
    assert_eq!(asked.load(SeqCst), 1);
}

#[test]
fn a_metadata_server_that_is_still_starting_is_asked_again_and_never_through_a_proxy() {
    let asked = AtomicUsize::new(0);
    let server =
        Service::new(
            move |_| if asked.fetch_add(1, SeqCst) < 2 { (503, String::new()) } else { (200, token_answer(TOKEN)) },
        );
    let bucket = Service::bucket_for(TOKEN);
    let mount = mount_of(&bucket).variable("HTTP_PROXY", &bucket.url);
    assert_mounts_and_reads(&mount.variable("GCE_METADATA_HOST", server.host()));
    assert!(bucket.requests().iter().all(|request| !request.contains("computeMetadata")));
}

#[test]
fn an_identity_without_the_right_is_named_and_logs_in_only_twice() {
    let issued = AtomicUsize::new(0);
    let tokens = Service::new(move |_| (200, token_answer(&format!("{TOKEN}-{}", issued.fetch_add(1, SeqCst)))));
    let mount = with_key(&Service::bucket(|_| Some(403)), &user(&tokens));
    assert_refused(&mount, &["access denied", "Not you.", "ada@example.com", "key.json", "storage.objects.list"]);
    assert_eq!(tokens.requests().len(), 2);
}

#[test]
fn a_refused_login_names_the_identity_the_reason_and_the_way_out() {
    let bucket = Service::bucket_for(TOKEN);
    let oauth_error = |words: &str| json!({ "error": "invalid_grant", "error_description": words }).to_string();

    let revoked = Service::answering(400, &oauth_error("refresh-hunter2 has been revoked."));
    let saying = ["ada@example.com", "GOOGLE_APPLICATION_CREDENTIALS", "has been revoked", "application-default login"];
    assert_refused(&with_key(&bucket, &user(&revoked)), &saying);

    let exchange = Service::answering(400, &oauth_error("The audience of subject-hunter2 does not match."));
    let mount = with_key(&bucket, &federation(&exchange));
    assert_refused(&mount, &[POOL, "cannot read", "subject", "credential_source"]);
    save(&mount, "subject", "subject-hunter2");
    assert_refused(&mount, &[POOL, "HTTP 400 invalid_grant", "does not match"]);

    let iam = Service::answering(404, r#"{"error":{"code":404,"message":"Gaia id not found"}}"#);
    let key = impersonation(&iam, user(&Service::issuing(TOKEN)));
    assert_refused(&with_key(&bucket, &key), &[ROBOT, "HTTP 404 Gaia id not found", "serviceAccountTokenCreator"]);
    assert_refused(&with_key(&bucket, &impersonation(&iam, user(&revoked))), &[ROBOT, "has been revoked"]);

    let server = Service::answering(404, "No service account is attached.");
    let mount = mount_of(&bucket).variable("GCE_METADATA_HOST", server.host());
    assert_refused(&mount, &["the machine's service account", "is attached", "GOOGLE_APPLICATION_CREDENTIALS"]);
    assert_eq!(bucket.requests(), [""; 0]);
}

#[test]
fn a_file_that_is_no_key_is_named_and_not_quoted() {
    let mount = mount_of(&Service::bucket_for(TOKEN)).variable("GOOGLE_APPLICATION_CREDENTIALS", "key.json");
    assert_refused(&mount, &["key.json", "GOOGLE_APPLICATION_CREDENTIALS", "No such file"]);
    for (text, saying) in [
        ("", "not JSON"),
        (r#"{"private_key": "hunter2"#, "not JSON"),
        (r#""hunter2""#, "not a JSON object"),
        (r#"{"installed": {"client_secret": "hunter2"}}"#, "has no client_email"),
        (r#"{"type": "api_key"}"#, "\"api_key\" is not supported"),
        (r#"{"type": "external_account"}"#, "missing field"),
        (r#"{"client_email": "a@b", "private_key_id": "1", "private_key": "hunter2"}"#, "private_key"),
    ] {
        fs::write(mount.file("key.json"), text).unwrap();
        assert_refused(&mount, &["key.json", saying]);
    }
}

#[test]
fn a_key_that_stands_where_its_files_name_belongs_is_not_shown() {
    let key = user(&Service::issuing(TOKEN)).to_string();
    let mount = mount_of(&Service::bucket_for(TOKEN)).variable("GOOGLE_APPLICATION_CREDENTIALS", key);
    assert_refused(&mount, &["GOOGLE_APPLICATION_CREDENTIALS must name a file"]);
}

#[test]
fn a_machine_with_no_credentials_is_told_how_to_log_in() {
    let ran = mount_with_no_network(mount_of(&Service::bucket_for(TOKEN)));
    assert_blames_the_login(ran, &["no usable credentials", "GOOGLE_APPLICATION_CREDENTIALS"]);
}

#[test]
fn a_requester_who_pays_names_a_project_in_every_request() {
    let tokens = Service::issuing(TOKEN);
    let mut key = user(&tokens);
    let bucket = Service::bucket_for(TOKEN);
    let mount = with_key(&bucket, &key).flags("--requester-pays");
    assert_refused(&mount, &["--requester-pays", "GOOGLE_CLOUD_QUOTA_PROJECT"]);

    key["quota_project_id"] = "of-the-key".into();
    assert_mounts_and_reads(&with_key(&bucket, &key));
    assert!(bucket.requests().iter().all(|request| !request.contains("x-goog-user-project")));

    for (variable, project) in [("GOOGLE_CLOUD_PROJECT", "of-the-key"), ("GOOGLE_CLOUD_QUOTA_PROJECT", "named")] {
        let bucket = Service::bucket_for(TOKEN);
        let mount = with_key(&bucket, &key).flags("--requester-pays").variable(variable, "named");
        assert_mounts_and_reads(&mount);
        mount.write("new", "hello");
        eventually("it is uploaded", || bucket.requests().iter().any(|request| request.starts_with("PUT")));
        let header = format!(r#""x-goog-user-project": "{project}""#);
        assert!(bucket.requests().iter().all(|request| request.contains(&header)), "{:#?}", bucket.requests());
    }
}
