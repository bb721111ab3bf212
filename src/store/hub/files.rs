//! Downloading a file: finding its URL once, and holding each answer to the range that was asked for.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE};
use http::{HeaderMap, Method, StatusCode};
use reqwest::Response;
use url::Url;

use super::client::{Hop, HubClient};
use super::pauses::Quota;
use crate::causes::describe;
use crate::store::backend::{ByteStream, Get};
use crate::store::error::{Cause, Result, StoreError};
use crate::store::http::header;

/// A signed URL takes up to 2 KB.
const KEPT_URLS: u64 = 4096;

/// The URL of one version of one file, if that is known. It is locked while the Hub is asked, so that the many requests
/// for a large file cost one of the few that the Hub allows.
type Slot = Arc<tokio::sync::Mutex<Option<Url>>>;

enum Located {
    /// From an earlier request, so it may have expired.
    Kept(Url),
    Fresh(Url),
    /// The Hub has sent the whole file itself.
    Answered(Response),
}

pub struct Files {
    /// By key and digest.
    urls: moka::sync::Cache<(String, String), Slot>,
}

impl Files {
    pub fn new() -> Self {
        let recent_first = moka::policy::EvictionPolicy::lru();
        Self { urls: moka::sync::Cache::builder().max_capacity(KEPT_URLS).eviction_policy(recent_first).build() }
    }

    /// `commit` gives one that has the version. It is awaited only if the Hub must be asked.
    pub async fn get<F>(&self, client: &HubClient, get: &Get<'_>, commit: impl Fn() -> F) -> Result<ByteStream>
    where
        F: Future<Output = Result<String>>,
    {
        let slot = self.urls.get_with((get.key.to_owned(), get.version.etag().to_owned()), Slot::default);
        let mut may_renew = true;
        loop {
            let (url, is_kept) = match locate(client, get, &slot, commit()).await? {
                Located::Answered(response) => return checked_body(response, get),
                Located::Kept(url) => (url, true),
                Located::Fresh(url) => (url, false),
            };
            let range = Some(&get.range).filter(|_| !is_whole(get));
            let error = match client.follow(Method::GET, url.clone(), range, Quota::Files).await {
                Ok(response) => {
                    if *response.url() != url {
                        *slot.lock().await = Some(response.url().clone());
                    }
                    return checked_body(response, get);
                }
                Err(error) => error,
            };
            if !may_have_expired(&error) {
                return Err(error);
            }
            slot.lock().await.take_if(|kept| *kept == url);
            if !(is_kept && may_renew) {
                return Err(error);
            }
            may_renew = false;
        }
    }
}

fn is_whole(get: &Get<'_>) -> bool {
    get.range == (0..get.version.size)
}

/// Hosts differ in how they refuse an old signature. Trouble on the way, or a busy host, says nothing about it.
fn may_have_expired(error: &StoreError) -> bool {
    match error {
        StoreError::Unavailable(Cause::Response(response)) => {
            response.status.is_client_error() && response.status != StatusCode::TOO_MANY_REQUESTS
        }
        StoreError::Unavailable(_) => false,
        _ => true,
    }
}

async fn locate(
    client: &HubClient,
    get: &Get<'_>,
    slot: &Slot,
    commit: impl Future<Output = Result<String>>,
) -> Result<Located> {
    let mut kept = slot.lock().await;
    if let Some(url) = &*kept {
        return Ok(Located::Kept(url.clone()));
    }
    let on_hub = client.file_url(&commit.await?, get.key)?;
    // The question names no range, so that the URL is signed for all of the file.
    let method = if is_whole(get) { Method::GET } else { Method::HEAD };
    let (url, answer) = match client.follow_on_hub(method, on_hub.clone()).await {
        Ok(Hop::Elsewhere(url)) => (url, None),
        Ok(Hop::Answer(response)) => (response.url().clone(), Some(response).filter(|_| is_whole(get))),
        Err(error) if is_head_refused(&error) => (on_hub, None),
        Err(error) => return Err(error),
    };
    *kept = Some(url.clone());
    Ok(answer.map_or(Located::Fresh(url), Located::Answered))
}

/// A mirror may take only GET.
pub fn is_head_refused(error: &StoreError) -> bool {
    let (StoreError::Rejected(Cause::Response(response)) | StoreError::Unavailable(Cause::Response(response))) = error
    else {
        return false;
    };
    matches!(response.status, StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED)
}

/// The bytes of a file of `size` that an answer holds, if they include the first that is `wanted`.
fn bytes_held(status: StatusCode, headers: &HeaderMap, wanted: &Range<u64>, size: u64) -> Option<Range<u64>> {
    if header(headers, CONTENT_ENCODING.as_str()).is_some_and(|encoding| encoding != "identity") {
        return None;
    }
    let length = header(headers, CONTENT_LENGTH.as_str()).map(str::parse::<u64>).transpose().ok()?;
    let held = match (status, header(headers, CONTENT_RANGE.as_str())) {
        (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Some(content_range)) => {
            let (range, total) = content_range.strip_prefix("bytes ")?.split_once('/')?;
            let (first, last) = range.split_once('-')?;
            let held = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
            (total.parse() == Ok(size) && held.end <= size).then_some(held)?
        }
        // A server may ignore a range. But with no length, nothing shows that it has sent the file.
        (StatusCode::OK, None) if length.is_some() || *wanted == (0..size) => 0..size,
        _ => return None,
    };
    let is_usable = held.contains(&wanted.start) && length.is_none_or(|length| length == held.end - held.start);
    is_usable.then_some(held)
}

/// Yields no byte outside the range. The ETag is not compared, because each host has a kind of its own.
fn checked_body(response: Response, get: &Get<'_>) -> Result<ByteStream> {
    let Some(held) = bytes_held(response.status(), response.headers(), &get.range, get.version.size) else {
        let host = response.url().origin().ascii_serialization();
        return Err(StoreError::Unavailable(format!("{host} sent other bytes than were asked for").into()));
    };
    let wanted = get.range.start..get.range.end.min(held.end);
    let ends_with_range = wanted.end == held.end;
    let pieces = stream::try_unfold((response, held.start), move |(mut response, at)| {
        let Range { start, end } = wanted;
        async move {
            // A body that ends with the range is read to its end, which frees its connection for the next request.
            if at >= end && !ends_with_range {
                return Ok(None);
            }
            let broken =
                |error: reqwest::Error| StoreError::Unavailable(Cause::Transport(describe(&error.without_url())));
            let Some(chunk) = response.chunk().await.map_err(broken)? else { return Ok(None) };
            if at >= end {
                return Ok(None);
            }
            let length = chunk.len() as u64;
            // Bytes that are skipped still give an empty piece, so that progress is not taken for a stall.
            let piece = chunk.slice(start.saturating_sub(at).min(length) as usize..(end - at).min(length) as usize);
            Ok(Some((piece, (response, at + length))))
        }
    });
    Ok(pieces.boxed())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(status: u16, headers: &[(&'static str, &str)]) -> Option<Range<u64>> {
        let headers = headers.iter().map(|(name, value)| (http::HeaderName::from_static(name), value.parse().unwrap()));
        bytes_held(StatusCode::from_u16(status).unwrap(), &headers.collect(), &(10..20), 100)
    }

    #[test]
    fn an_answer_is_used_only_if_it_shows_that_it_has_the_bytes() {
        assert_eq!(held(206, &[("content-range", "bytes 10-19/100"), ("content-length", "10")]), Some(10..20));
        assert_eq!(held(206, &[("content-range", "bytes 0-14/100")]), Some(0..15));
        assert_eq!(held(200, &[("content-length", "100")]), Some(0..100));

        for range in ["11-20/100", "0-9/100", "10-19/99", "10-19/*", "10-100/100", "19-10/100", "10-x/100"] {
            assert_eq!(held(206, &[("content-range", &format!("bytes {range}"))]), None, "{range}");
        }
        assert_eq!(held(206, &[("content-range", "bytes 10-19/100"), ("content-length", "11")]), None);
        assert_eq!(held(206, &[("content-length", "10")]), None);
        assert_eq!(held(200, &[("content-length", "10")]), None);
        assert_eq!(held(200, &[]), None);
        assert_eq!(held(200, &[("content-length", "100"), ("content-encoding", "gzip")]), None);
    }
}
