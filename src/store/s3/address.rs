//! Where the requests for one S3 bucket go.

use url::{Host, Url};

use crate::store::error::{Cause, Result, StoreError};
use crate::store::location::{AccessPoint, is_host_label};
use crate::store::rest::encode_key;
use crate::store::settings::{AddressingStyle, StoreSettings};

const DEFAULT_REGION: &str = "us-east-1";

pub struct BucketAddress {
    /// A key is appended to it after a slash.
    pub url: String,
    pub region: String,
    /// One of S3 Express One Zone, which has its own hosts, signatures and listings.
    pub is_directory_bucket: bool,
    pub is_in_host_name: bool,
    /// What a key follows where it is the source of a copy.
    copy_prefix: String,
}

impl BucketAddress {
    /// `bucket` is a name or an access point's ARN. With an endpoint, `Auto` stands for `Path`, which most stores
    /// take, and `connect` tries the other.
    pub fn new(bucket: &str, settings: &StoreSettings) -> Result<Self> {
        let style = settings.addressing_style.unwrap_or(AddressingStyle::Auto);
        Self::of(bucket, settings.region.as_deref(), settings.endpoint.as_deref(), style)
    }

    fn of(bucket: &str, region: Option<&str>, endpoint: Option<&str>, style: AddressingStyle) -> Result<Self> {
        let access_point = AccessPoint::parse(bucket);
        let region = access_point.as_ref().map(|point| point.region).or(region).unwrap_or(DEFAULT_REGION);
        if region.is_empty() || !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
            return Err(StoreError::WrongRegion(None));
        }
        let zone = zone_of(bucket);
        let (name, service, copy_prefix) = match (&access_point, zone) {
            (Some(point), _) => {
                (format!("{}-{}", point.name, point.account), "s3-accesspoint".into(), format!("{bucket}/object/"))
            }
            (None, Some(zone)) => (bucket.to_owned(), format!("s3express-{zone}"), format!("/{bucket}/")),
            (None, None) => (bucket.to_owned(), "s3".into(), format!("/{bucket}/")),
        };
        let is_in_host_name = match style {
            _ if access_point.is_some() => true,
            AddressingStyle::Virtual => true,
            AddressingStyle::Path => zone.is_some() && endpoint.is_none(),
            // A dot would break the wildcard certificate.
            AddressingStyle::Auto => endpoint.is_none() && is_host_label(bucket),
        };
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = endpoint.map_or_else(|| format!("https://{service}.{region}.{domain}"), str::to_owned);
        let url = if is_in_host_name { in_host_name(&name, &endpoint)? } else { format!("{endpoint}/{name}") };
        Ok(Self { url, region: region.to_owned(), is_directory_bucket: zone.is_some(), is_in_host_name, copy_prefix })
    }

    pub fn copy_source(&self, key: &str) -> String {
        format!("{}{}", self.copy_prefix, encode_key(key))
    }
}

/// A directory bucket's name has the form `base--zone--x-s3`, and that of an access point to one ends in `--xa-s3`.
fn zone_of(bucket: &str) -> Option<&str> {
    let rest = bucket.strip_suffix("--x-s3").or_else(|| bucket.strip_suffix("--xa-s3"))?;
    Some(rest.rsplit_once("--")?.1).filter(|zone| is_host_label(zone))
}

fn in_host_name(name: &str, endpoint: &str) -> Result<String> {
    let unusable = || StoreError::Rejected(Cause::NoVirtualHost);
    let mut url = Url::parse(endpoint).map_err(|_| unusable())?;
    let Some(Host::Domain(domain)) = url.host() else { return Err(unusable()) };
    if !name.split('.').all(is_host_label) {
        return Err(unusable());
    }
    let host = format!("{name}.{domain}");
    url.set_host(Some(&host)).map_err(|_| unusable())?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

/// The endpoint to use in place of `endpoint`, which has redirected a request for `bucket` to the origin `moved_to`.
/// `None` if that is less secure or somebody else's, since requests would carry a session token there.
pub fn moved_endpoint(endpoint: &str, bucket: &str, moved_to: &str) -> Option<String> {
    let old = Url::parse(endpoint).ok()?;
    let mut new = Url::parse(moved_to).ok()?;
    let is_as_secure = new.scheme() == old.scheme() || new.scheme() == "https";
    let is_same_owner = match (old.domain(), new.domain()) {
        (Some(old), Some(new)) => {
            // Only below `s3.` is it certain that the rest of the name is the store's, and not a suffix like `co.uk`.
            let own_domain = old.strip_prefix("s3.").filter(|rest| rest.contains('.')).unwrap_or(old);
            new == old || new.ends_with(&format!(".{own_domain}"))
        }
        _ => old.host() == new.host(),
    };
    if let Some(server) = new.domain().and_then(|host| host.strip_prefix(&format!("{bucket}."))).map(str::to_owned) {
        new.set_host(Some(&server)).ok()?;
    }
    new.set_path(old.path());
    (is_as_secure && is_same_owner && new != old).then(|| new.as_str().trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use super::AddressingStyle::{Auto, Path, Virtual};
    use super::*;

    fn url(bucket: &str, region: &str, endpoint: Option<&str>, style: AddressingStyle) -> Result<String> {
        BucketAddress::of(bucket, Some(region), endpoint, style).map(|address| address.url)
    }

    #[test]
    fn a_bucket_goes_into_the_host_name_only_if_the_certificate_covers_it() {
        assert_eq!(url("data", "eu-west-1", None, Auto).unwrap(), "https://data.s3.eu-west-1.amazonaws.com");
        assert_eq!(url("my.data", "cn-north-1", None, Auto).unwrap(), "https://s3.cn-north-1.amazonaws.com.cn/my.data");
        assert_eq!(url("data", "example.org/", None, Auto), Err(StoreError::WrongRegion(None)));
    }

    #[test]
    fn a_style_that_is_asked_for_is_used_or_refused() {
        assert_eq!(url("data", "eu-west-1", None, Path).unwrap(), "https://s3.eu-west-1.amazonaws.com/data");
        assert_eq!(url("data", "x", Some("http://store:9000"), Virtual).unwrap(), "http://data.store:9000");
        assert!(url("data", "x", Some("http://10.0.0.1:9000"), Virtual).is_err());
        assert!(url("My_Data", "x", Some("http://store:9000"), Virtual).is_err());
    }

    #[test]
    fn access_points_and_directory_buckets_have_hosts_of_their_own() {
        let arn = "arn:aws:s3:eu-west-1:123456789012:accesspoint/train";
        let point = BucketAddress::of(arn, Some("us-east-2"), None, Path).unwrap();
        assert_eq!(point.url, "https://train-123456789012.s3-accesspoint.eu-west-1.amazonaws.com");
        assert_eq!(point.copy_source("a b"), format!("{arn}/object/a%20b"));
        assert_eq!(
            url("hot--usw2-az1--x-s3", "us-west-2", None, Path).unwrap(),
            "https://hot--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com"
        );
    }

    #[test]
    fn a_redirect_is_followed_only_within_the_stores_own_domain() {
        let moved = |to| moved_endpoint("https://s3.store.example", "data", to);
        assert_eq!(moved("https://s3.eu-1.store.example").unwrap(), "https://s3.eu-1.store.example");
        assert_eq!(moved("https://data.s3.eu-1.store.example").unwrap(), "https://s3.eu-1.store.example");
        for refused in ["https://s3.other.example", "http://s3.eu-1.store.example", "https://s3.store.example"] {
            assert_eq!(moved(refused), None, "{refused}");
        }
        assert_eq!(moved_endpoint("https://store.co.uk", "data", "https://other.co.uk"), None);
    }
}
