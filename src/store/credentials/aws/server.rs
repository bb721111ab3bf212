//! Where the AWS CLI would send a request, and how.

use std::time::Duration;

use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::ProfileFileRegionProvider;
use clap::ValueEnum;

use super::profile::Profile;
use crate::store::credentials::ServerDefaults;
use crate::store::credentials::files::is_machine_made_by;
use crate::store::credentials::findings::Findings;
use crate::store::credentials::source::CredentialSource;
use crate::store::location::is_host_label;
use crate::store::settings::AddressingStyle;

/// A container on an instance may be out of the metadata service's reach, and then nothing answers.
const INSTANCE_REGION_TIMEOUT: Duration = Duration::from_secs(2);

/// What the variables and the profile name. It records the profile's `ca_bundle` too.
pub async fn server_defaults(source: &CredentialSource, findings: &Findings) -> ServerDefaults {
    let profile = Profile::read(source).await;
    findings.record_profile_ca_bundle(profile.get("ca_bundle").and_then(|path| source.resolve(path)));
    let style = profile.s3_setting("addressing_style");
    ServerDefaults {
        region: region(source, &profile).await,
        endpoint: endpoint(source, &profile),
        addressing_style: style.and_then(|style| AddressingStyle::from_str(style, true).ok()),
    }
}

async fn region(source: &CredentialSource, profile: &Profile) -> Option<String> {
    if let Some(region) = source.value_of(&["AWS_REGION", "AWS_DEFAULT_REGION"]) {
        return Some(region);
    }
    // This follows `source_profile` as well.
    let provider = ProfileFileRegionProvider::builder().profile_files(profile.files.clone());
    let provider = provider.profile_name(&profile.name).build();
    ProvideRegion::region(&provider).await.map(|region| region.to_string())
}

fn endpoint(source: &CredentialSource, profile: &Profile) -> Option<String> {
    let ignores = source.variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
    let ignores = ignores.as_deref().or(profile.get("ignore_configured_endpoint_urls"));
    if ignores.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return None;
    }
    let of_profile = profile.s3_endpoint().or(profile.get("endpoint_url"));
    source.value_of(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]).or(of_profile.map(str::to_owned))
}

/// Whether there should be one that `source` may ask. It sends no request.
pub async fn has_metadata_service(source: &CredentialSource) -> bool {
    let is_named = source.variable("AWS_EC2_METADATA_SERVICE_ENDPOINT").is_some();
    source.is_process() && (is_named || is_machine_made_by("amazon").await)
}

/// The SDK heeds `AWS_EC2_METADATA_DISABLED`.
pub async fn instance_region(source: &CredentialSource) -> Option<String> {
    if !has_metadata_service(source).await {
        return None;
    }
    let provider = ImdsRegionProvider::builder().build();
    let region = tokio::time::timeout(INSTANCE_REGION_TIMEOUT, provider.region()).await.ok()??.to_string();
    // It becomes part of a host name.
    is_host_label(&region).then_some(region)
}
