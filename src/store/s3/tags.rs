//! Object tags. Ceph drops those of a copy and of a multipart upload, and then they are set with a request of their own.

use bytes::Bytes;
use http::HeaderMap;
use quick_xml::escape::partial_escape;

use crate::clock::Timestamp;
use crate::store::http::header;
use crate::store::object::PutTarget;
use crate::store::rest::Headers;

pub const TAGGING: &str = "x-amz-tagging";
/// Far more than are ever under way. The bound is for writes that fail, which nobody comes back for.
const MOST_WRITES: u64 = 4096;

/// The tags that writes have been sent with, until their objects are seen to have them. They are kept from before the
/// write, whose answer may be lost, and which may replace the only object that had them.
pub struct SentTags(moka::sync::Cache<(String, Option<Timestamp>), String>);

impl Default for SentTags {
    fn default() -> Self {
        let policy = moka::policy::EvictionPolicy::lru();
        Self(moka::sync::Cache::builder().max_capacity(MOST_WRITES).eviction_policy(policy).build())
    }
}

/// The time tells one write to a key from another.
fn write_of(target: &PutTarget) -> (String, Option<Timestamp>) {
    (target.key.clone(), target.metadata.written)
}

impl SentTags {
    pub fn record(&self, target: &PutTarget, sent: &Headers) {
        if let Some(tags) = sent.get(TAGGING) {
            self.0.insert(write_of(target), tags.to_owned());
        }
    }

    pub fn of(&self, target: &PutTarget) -> Option<String> {
        self.0.get(&write_of(target))
    }

    pub fn forget(&self, target: &PutTarget) {
        self.0.invalidate(&write_of(target));
    }
}

/// From the answer to a HEAD.
pub fn has_tags(headers: &HeaderMap) -> bool {
    header(headers, "x-amz-tagging-count").is_some_and(|count| count != "0")
}

/// From the value of the header that sets tags.
pub fn tag_document(tags: &str) -> Bytes {
    let mut body = String::from("<Tagging><TagSet>");
    for (key, value) in url::form_urlencoded::parse(tags.as_bytes()) {
        body += &format!("<Tag><Key>{}</Key><Value>{}</Value></Tag>", partial_escape(key), partial_escape(value));
    }
    body += "</TagSet></Tagging>";
    body.into()
}
