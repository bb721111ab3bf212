//! Parses listing pages and tags. object_store's own parser fails a whole page for one odd key, and cannot
//! tell the directory marker `name/` from the file `name`.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{ProtocolError, Result, StoreError};
use super::object::{Listed, ObjectVersion, Page, PageToken, key_from_bytes};
use crate::clock::Timestamp;

pub fn parse_xml<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let without_bom = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    quick_xml::de::from_reader(without_bom)
        .map_err(|error| StoreError::Rejected(ProtocolError::Unparsable(error.to_string()).into()))
}

/// A time that cannot be parsed is no reason to fail a listing.
fn timestamp(time: chrono::ParseResult<chrono::DateTime<chrono::FixedOffset>>) -> Timestamp {
    Timestamp::from_parts(time.map_or(0, |time| time.timestamp()), 0)
}

fn token(text: Option<String>) -> Option<PageToken> {
    text.filter(|text| !text.is_empty()).map(PageToken)
}

fn percent_decode(key: &str) -> String {
    key_from_bytes(&percent_decode_str(key).collect::<Vec<u8>>())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Page {
    /// Required, so that a web server's page is never taken for an empty bucket.
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<S3Object>,
    #[serde(default)]
    common_prefixes: Vec<S3Prefix>,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Object {
    key: String,
    size: u64,
    #[serde(default)]
    e_tag: String,
    #[serde(default)]
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Prefix {
    prefix: String,
}

/// S3's ListObjectsV2, which Google Cloud Storage also speaks.
pub fn parse_s3(body: &[u8]) -> Result<Page> {
    let page: S3Page = parse_xml(body)?;
    let is_encoded = page.encoding_type.as_deref() == Some("url");
    let decode = |key: String| if is_encoded { percent_decode(&key.replace('+', " ")) } else { key };
    let next = match token(page.next_continuation_token) {
        _ if !page.is_truncated => None,
        Some(token) => Some(token),
        None => return Err(StoreError::Unsupported(ProtocolError::NoContinuationToken.into())),
    };
    let objects = page.contents.into_iter().map(|object| Listed {
        version: ObjectVersion::new(&object.e_tag, object.size),
        modified: timestamp(chrono::DateTime::parse_from_rfc3339(&object.last_modified)),
        key: decode(object.key),
    });
    let folders =
        page.common_prefixes.into_iter().map(|folder| Listed { key: decode(folder.prefix), ..Listed::default() });
    Ok(Page { items: objects.chain(folders).collect(), next })
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzurePage {
    blobs: AzureBlobs,
    next_marker: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct AzureBlobs {
    blob: Vec<AzureBlob>,
    blob_prefix: Vec<AzureBlob>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzureBlob {
    name: AzureName,
    #[serde(default)]
    properties: AzureProperties,
    #[serde(default)]
    metadata: AzureMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AzureMetadata {
    /// Names of metadata keep the case that their writer gave them.
    #[serde(alias = "Hdi_isfolder", alias = "HDI_ISFOLDER")]
    hdi_isfolder: String,
}

impl AzureBlob {
    /// Hadoop, blobfuse and azcopy keep a folder as an empty blob that is named without a slash.
    fn key(&self) -> String {
        let mut key = if self.name.encoded { percent_decode(&self.name.text) } else { self.name.text.clone() };
        let is_folder = self.properties.size == 0 && self.metadata.hdi_isfolder.eq_ignore_ascii_case("true");
        if is_folder && !key.ends_with('/') {
            key.push('/');
        }
        key
    }
}

#[derive(Deserialize)]
struct AzureName {
    #[serde(default, rename = "@Encoded")]
    encoded: bool,
    #[serde(rename = "$text")]
    text: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AzureProperties {
    #[serde(rename = "Etag")]
    etag: String,
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Last-Modified")]
    modified: String,
}

/// Azure's List Blobs.
pub fn parse_azure(body: &[u8]) -> Result<Page> {
    let page: AzurePage = parse_xml(body)?;
    let blobs = page.blobs.blob.into_iter().chain(page.blobs.blob_prefix);
    let items = blobs.map(|blob| Listed {
        key: blob.key(),
        version: ObjectVersion::new(&blob.properties.etag, blob.properties.size),
        modified: timestamp(chrono::DateTime::parse_from_rfc2822(&blob.properties.modified)),
    });
    Ok(Page { items: items.collect(), next: token(page.next_marker) })
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TagDocument {
    tag_set: TagSet,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TagSet {
    #[serde(default)]
    tag: Vec<Tag>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

/// An object's tags on S3 or Azure, as the value of the header that sets them. `None` if it has none.
pub fn parse_tags(body: &[u8]) -> Result<Option<String>> {
    let document: TagDocument = parse_xml(body)?;
    let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
    let tags = document.tag_set.tag.iter().map(|tag| format!("{}={}", encode(&tag.key), encode(&tag.value)));
    Ok(Some(tags.collect::<Vec<_>>().join("&")).filter(|tags| !tags.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn s3_keys(inner: &str) -> Vec<String> {
        let body = format!("<ListBucketResult><IsTruncated>false</IsTruncated>{inner}</ListBucketResult>");
        parse_s3(body.as_bytes()).unwrap().items.into_iter().map(|item| item.key).collect()
    }

    #[test]
    fn keys_are_decoded_only_if_the_store_encoded_them() {
        let object = "<Contents><Key>a+b%2B%01</Key><Size>1</Size></Contents>";
        assert_eq!(s3_keys(&format!("<EncodingType>url</EncodingType>{object}")), ["a b+\u{1}"]);
        assert_eq!(s3_keys(object), ["a+b%2B%01"]);
    }

    #[test]
    fn spaces_around_a_key_are_part_of_it() {
        assert_eq!(s3_keys("<Contents><Key> a &amp; b </Key><Size>1</Size></Contents>"), [" a & b "]);
    }

    #[test]
    fn a_web_page_is_not_an_empty_bucket() {
        assert!(parse_s3(b"<html><body>It works</body></html>").is_err());
        assert!(parse_azure(b"<html><body>It works</body></html>").is_err());
    }
}
