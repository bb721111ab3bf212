//! Azure's ways of logging in, and mounts with several accounts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential};
use parking_lot::Mutex;

use super::mocks::*;
use crate::support::*;

const TOKEN: &str = "token-hunter2";
const SIGNATURE: &str = "?sv=2024-01-01&sig=lab-hunter2";

/// Valid Base64 that still shows if it leaks.
fn key(name: &str) -> String {
    format!("{HIDDEN}A{}", BASE64_STANDARD.encode(name))
}

/// It checks each request by signing it again.
fn container_for_key(account: &'static str, key: Arc<Mutex<String>>) -> Service {
    Service::bucket(move |request| {
        let credential = AzureCredential::AccessKey(AzureAccessKey::try_new(&key.lock()).unwrap());
        let mut again = request.clone().map(|_| Bytes::new().into());
        *again.uri_mut() = format!("http://localhost{}", request.uri()).parse().unwrap();
        again.headers_mut().remove("authorization");
        AzureAuthorizer::new(&credential, account).try_authorize(&mut again).unwrap();
        let differs = |name: &str| again.headers().get(name) != request.headers().get(name);
        // The signer takes the date from the clock. If a second has begun since, the client must try again.
        if differs("date") { Some(503) } else { differs("authorization").then_some(403) }
    })
}

fn container_of(account: &'static str) -> Service {
    container_for_key(account, Arc::new(Mutex::new(key(account))))
}

fn mount_of(container: &Service) -> Mount {
    without_credentials(&format!("az://data mnt --endpoint-url {}", container.url))
}

fn mount_of_lab(container: &Service) -> Mount {
    mount_of(container).variable("AZURE_STORAGE_ACCOUNT", "lab")
}

/// For a mount with no `--endpoint-url`. Should it turn to Azure itself, the request still ends on loopback.
fn behind_a_dead_end(arguments: &str) -> Mount {
    without_credentials(arguments).variable("HTTPS_PROXY", Service::answering(502, "").url)
}

fn with_client(mount: Mount, entra: &Service) -> Mount {
    mount
        .variable("AZURE_CLIENT_ID", "client-1")
        .variable("AZURE_TENANT_ID", "tenant-1")
        .variable("AZURE_AUTHORITY_HOST", format!("{}/", entra.url))
}

/// Mounts with a PATH that has nothing but this script as `az`, or nothing at all.
fn mount_with_az(mount: &Mount, script: Option<&str>) -> Ran {
    fs::create_dir_all(mount.file("bin")).unwrap();
    if let Some(script) = script {
        fs::write(mount.file("bin/az"), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(mount.file("bin/az"), fs::Permissions::from_mode(0o755)).unwrap();
    }
    Ran::of(mount.command("mount").args(&mount.arguments).env("PATH", mount.file("bin")), b"")
}

#[test]
fn a_key_is_found_under_each_of_its_names() {
    let container = container_of("lab");
    for (account, name) in [
        ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY"),
        ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCESS_KEY"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_MASTER_KEY"),
    ] {
        assert_mounts_and_reads(&mount_of(&container).variable(account, "lab").variable(name, key("lab") + "\n"));
    }
}

#[test]
fn a_signature_or_a_token_is_taken_from_its_variable() {
    let container = Service::bucket_for("sig=lab-hunter2");
    assert_mounts_and_reads(&mount_of_lab(&container).variable("AZURE_STORAGE_SAS_TOKEN", SIGNATURE));
    assert_mounts_and_reads(&mount_of_lab(&Service::bucket_for(TOKEN)).variable("AZURE_STORAGE_TOKEN", TOKEN));
}

#[test]
fn a_connection_string_gives_the_account_the_endpoint_and_the_secret() {
    let with_key = format!("AccountName=lab;AccountKey={};BlobEndpoint={};", key("lab"), container_of("lab").url);
    let endpoint = Service::bucket_for("sig=lab-hunter2").url;
    for text in [with_key, format!("BlobEndpoint={endpoint}/lab;SharedAccessSignature={SIGNATURE}")] {
        assert_mounts_and_reads(&behind_a_dead_end("az://data mnt").variable("AZURE_STORAGE_CONNECTION_STRING", text));
    }
}

#[test]
fn a_key_in_the_clis_config_file_is_read_again_after_a_denial() {
    let current = Arc::new(Mutex::new(key("first")));
    let mount = mount_of(&container_for_key("lab", current.clone()));
    let config = |key: String| format!("[core]\nkey = other\n\n[storage]\naccount = lab\nkey = {key}");
    save(&mount, ".azure/config", &config(key("first")));
    assert_mounts_and_reads(&mount);
    save(&mount, ".azure/config", &config(key("second")));
    *current.lock() = key("second");
    assert_eq!(mount.read("other"), b"hello");
}

#[test]
fn a_client_logs_in_with_its_secret() {
    let entra = Service::issuing(TOKEN);
    let mount = with_client(mount_of_lab(&Service::bucket_for(TOKEN)), &entra);
    assert_mounts_and_reads(&mount.variable("AZURE_CLIENT_SECRET", "secret-hunter2"));
    entra.assert_was_sent(&["POST /tenant-1/oauth2/v2.0/token", "client_id=client-1", "client_secret=secret-hunter2"]);
}

#[test]
fn a_workload_logs_in_with_whatever_its_token_file_now_holds() {
    let entra = Service::new(|request| {
        let assertion = text_of(request).split_once("client_assertion=").unwrap().1.to_owned();
        (200, token_answer(&format!("for-{assertion}")))
    });
    let accepted = Arc::new(Mutex::new("Bearer for-first-hunter2"));
    let wanted = accepted.clone();
    let container =
        Service::bucket(move |request| (request.headers()["authorization"] != *wanted.lock()).then_some(401));
    let mount = with_client(mount_of_lab(&container), &entra).variable("AZURE_FEDERATED_TOKEN_FILE", "token");
    save(&mount, "token", "first-hunter2");
    assert_mounts_and_reads(&mount);
    save(&mount, "token", "second-hunter2");
    *accepted.lock() = "Bearer for-second-hunter2";
    assert_eq!(mount.read("other"), b"hello");
}

#[test]
fn a_managed_identity_is_picked_by_its_client_id() {
    let service = Service::answering(200, &format!(r#"{{"access_token":"{TOKEN}","expires_on":"32000000000"}}"#));
    let mount = mount_of_lab(&Service::bucket_for(TOKEN)).variable("IDENTITY_ENDPOINT", &service.url);
    assert_mounts_and_reads(&mount.variable("AZURE_CLIENT_ID", "client-1").variable("IDENTITY_HEADER", "hunter2"));
    service.assert_was_sent(&["client_id=client-1", "resource=https://storage.azure.com", "x-identity-header"]);
}

#[test]
fn a_fabric_session_is_exchanged_for_a_token() {
    let service = Service::answering(200, TOKEN);
    let mount = mount_of_lab(&Service::bucket_for(TOKEN))
        .variable("AZURE_FABRIC_TOKEN_SERVICE_URL", &service.url)
        .variable("AZURE_FABRIC_WORKLOAD_HOST", "workload")
        .variable("AZURE_FABRIC_SESSION_TOKEN", "session-hunter2")
        .variable("AZURE_FABRIC_CLUSTER_IDENTIFIER", "cluster");
    assert_mounts_and_reads(&mount);
    service.assert_was_sent(&["session-hunter2", "workload", "cluster"]);
}

#[test]
fn the_clis_login_is_used_where_the_machine_has_no_identity_or_where_it_is_asked_for() {
    let container = Service::bucket_for(TOKEN);
    let script = format!(
        r#"[ "$*" = "account get-access-token --output json --scope https://storage.azure.com/.default" ] &&
        echo '{{"accessToken":"{TOKEN}","expiresOn":"2999-01-01 00:00:00.000000","tokenType":"Bearer"}}'"#
    );
    let machine = Service::issuing("of-the-machine");
    let on_a_machine = || mount_of_lab(&container).variable("IDENTITY_ENDPOINT", &machine.url);
    for mount in [
        mount_of_lab(&container),
        on_a_machine().variable("AZURE_USE_AZURE_CLI", "true"),
        on_a_machine().variable("AZURE_CREDENTIAL_TYPE", "azure_cli"),
    ] {
        mount_with_az(&mount, Some(&script)).succeeds();
        assert_eq!(mount.read("file"), b"hello");
        assert!(!mount.log().contains(HIDDEN));
    }
    assert_blames_the_login(mount_with_az(&on_a_machine(), Some(&script)), &["used the machine's managed identity"]);
}

#[test]
fn a_machine_with_no_credentials_is_told_how_to_log_in() {
    let ran = mount_with_no_network(mount_of_lab(&container_of("lab")));
    assert_blames_the_login(ran, &["none were found", "AZURE_STORAGE_KEY", "az login"]);
}

#[test]
fn two_accounts_in_one_mount_each_get_their_own_secret_and_their_own_cache() {
    let lab = Service::bucket_for("sig=lab-hunter2");
    let shop = container_of("shop");
    let sources = "[[sources]]\nname = 'lab'\nurl = 'az://data'\n\
                   [[sources]]\nname = 'shop'\nurl = 'abfss://data@shop.dfs.core.windows.net'\n";
    let of_shop = format!("AccountName=shop;AccountKey={};BlobEndpoint={}", key("shop"), shop.url);
    let mount = behind_a_dead_end("mnt")
        .configured(sources)
        .variable("AZURE_STORAGE_ACCOUNT", "lab")
        .variable("AZURE_STORAGE_ENDPOINT", &lab.url)
        .variable("AZURE_STORAGE_SAS_TOKEN", SIGNATURE)
        .variable("AZURE_STORAGE_CONNECTION_STRING_SHOP", of_shop)
        .started();
    // The two files have the same container, name, size and ETag.
    assert_eq!([mount.read("lab/file"), mount.read("shop/file")], [b"hello"; 2]);
    lab.assert_was_sent(&["GET /data/file"]);
    shop.assert_was_sent(&["GET /data/file"]);
    assert!(shop.requests().iter().all(|request| !request.contains("sig=")));
    assert!(lab.requests().iter().all(|request| !request.contains("SharedKey")));
}

#[test]
fn a_secret_goes_only_to_the_account_that_it_is_set_for() {
    let shop = container_of("shop");
    let of_shop = || without_credentials(&format!("az://data@shop mnt --endpoint-url {}", shop.url));
    for (account, name, value) in [
        ("lab", "AZURE_STORAGE_SAS_TOKEN", SIGNATURE.to_owned()),
        ("lab", "AZURE_STORAGE_KEY", key("lab")),
        ("", "AZURE_STORAGE_SAS_TOKEN", SIGNATURE.to_owned()),
        ("shop", "AZURE_STORAGE_CONNECTION_STRING", format!("AccountName=lab;AccountKey={}", key("lab"))),
    ] {
        let mount = of_shop().variable("AZURE_STORAGE_ACCOUNT", account).variable(name, value);
        assert_blames_the_login(mount_with_az(&mount, None), &[name, "account shop", "AZURE_STORAGE_KEY_SHOP"]);
    }
    let mount = without_credentials(&format!("az://data@lab mnt --endpoint-url {}/shop", shop.url));
    assert_refused(&mount.variable("AZURE_STORAGE_SAS_TOKEN_LAB", SIGNATURE), &["account shop", "account lab"]);
    assert_eq!(shop.requests(), [""; 0]);

    let mount = of_shop().variable("AZURE_STORAGE_ACCOUNT", "lab").variable("AZURE_STORAGE_KEY", key("lab"));
    assert_mounts_and_reads(&mount.variable("AZURE_STORAGE_KEY_SHOP", key("shop")));
}

#[test]
fn a_refused_login_names_the_identity_the_reason_and_the_way_out() {
    let container = container_of("lab");
    assert_refused(&mount_of(&container), &["no account is named", "AZURE_STORAGE_ACCOUNT", "az://container@account"]);
    for (name, value, saying) in [
        ("AZURE_STORAGE_KEY", key("old"), "used the key of the account lab from AZURE_STORAGE_KEY"),
        ("AZURE_STORAGE_KEY", "hunter2!".into(), "AZURE_STORAGE_KEY is not valid"),
        ("AZURE_STORAGE_SAS_TOKEN", "hunter2".into(), "AZURE_STORAGE_SAS_TOKEN is not valid"),
        ("AZURE_STORAGE_CONNECTION_STRING", key("lab"), "AZURE_STORAGE_CONNECTION_STRING is not valid"),
        ("AZURE_CREDENTIAL_TYPE", "guess".into(), "AZURE_CREDENTIAL_TYPE is not valid"),
    ] {
        assert_refused(&mount_of_lab(&container).variable(name, value), &[saying]);
    }

    let reason =
        r#"{"error":"invalid_client","error_description":"AADSTS7000222: hunter2 has expired.\r\nTrace ID: 1"}"#;
    for status in [401, 404] {
        let mount = with_client(mount_of_lab(&container), &Service::answering(status, reason));
        let saying = ["client-1", "tenant-1", "invalid_client: AADSTS7000222", "AZURE_CLIENT_SECRET"];
        assert_refused(&mount.variable("AZURE_CLIENT_SECRET", "hunter2"), &saying);
    }

    let mount = mount_of_lab(&container);
    let saying = ["none were found", "Identity not found", "az is not installed", "AZURE_STORAGE_KEY", "az login"];
    assert_blames_the_login(mount_with_az(&mount, None), &saying);
    let expired = "echo 'ERROR: AADSTS700082: The refresh token has expired.' >&2; exit 1";
    assert_blames_the_login(mount_with_az(&mount, Some(expired)), &["AADSTS700082", "az login"]);
}
