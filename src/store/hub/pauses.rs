//! The Hub's rate limits.

use std::time::Duration;

use http::{HeaderMap, StatusCode};

use crate::clock::Instant;
use crate::store::classify::{classify, error_response};
use crate::store::error::{Cause, ErrorResponse, Result, StoreError};
use crate::sync::Mutex;

/// The Hub counts requests over five minutes, so a longer wait is more likely a mistake. It then gets asked again.
const LONGEST_BELIEVED: Duration = Duration::from_secs(3600);

/// The Hub counts these two kinds of request apart.
#[derive(Clone, Copy)]
pub enum Quota {
    Api,
    Files,
}

/// Until when each quota is used up. One answer of 429 holds back every request that would get another.
#[derive(Default)]
pub struct Pauses(Mutex<[Option<Instant>; 2]>);

impl Pauses {
    pub fn check(&self, quota: Quota, has_token: bool) -> Result<()> {
        let ends = self.0.lock()[quota as usize];
        match ends.map(|ends| ends.saturating_duration_since(Instant::now())) {
            Some(wait) if !wait.is_zero() => Err(rate_limited(Some(wait), has_token)),
            _ => Ok(()),
        }
    }

    /// For an answer of 429.
    pub fn begin(&self, quota: Quota, headers: &HeaderMap, has_token: bool) -> StoreError {
        let wait = asked_wait(headers).map(|wait| wait.min(LONGEST_BELIEVED));
        let error = rate_limited(wait, has_token);
        if let Some(wait) = wait {
            let now = Instant::now();
            let ended = self.0.lock()[quota as usize].replace(now + wait);
            if ended.is_none_or(|ended| ended <= now) {
                tracing::warn!("{error}");
            }
        }
        error
    }
}

fn rate_limited(wait: Option<Duration>, has_token: bool) -> StoreError {
    let mut message = "the Hub's rate limit is reached".to_owned();
    if let Some(wait) = wait {
        message += &format!(", and it asks to wait {} s", wait.as_secs_f64().ceil());
    }
    if !has_token {
        message += "; the limit is higher with a token in HF_TOKEN";
    }
    let response = error_response(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", &message);
    StoreError::Unavailable(Cause::Response(ErrorResponse { retry_after: wait, ..response }))
}

/// `RateLimit` lists policies such as `"api";r=0;t=55`, with the requests that remain and the seconds to the reset.
fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let values = headers.get_all("ratelimit").iter().filter_map(|value| value.to_str().ok());
    let policies = values.flat_map(|value| value.split(','));
    let resets = policies.filter_map(|policy| Some((parameter(policy, "r") == Some(0), parameter(policy, "t")?)));
    // One that is used up comes before any that is not.
    match resets.max() {
        Some((_, seconds)) => Some(Duration::from_secs(seconds)),
        None => classify(StatusCode::TOO_MANY_REQUESTS, headers, b"").retry_after(),
    }
}

fn parameter(policy: &str, name: &str) -> Option<u64> {
    let mut pairs = policy.split(';').filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: &'static str, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(http::HeaderName::from_static(name), value.parse().unwrap())])
    }

    #[test]
    fn the_wait_is_that_of_the_policy_that_is_used_up() {
        let seconds = |name, value| asked_wait(&headers(name, value)).map(|wait| wait.as_secs());
        assert_eq!(seconds("ratelimit", r#""api";r=0;t=55"#), Some(55));
        assert_eq!(seconds("ratelimit", r#""day"; r=9; t=8000, "api"; r=0; t=7"#), Some(7));
        assert_eq!(seconds("retry-after", "3"), Some(3));
        assert_eq!(seconds("ratelimit", "t=soon"), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_holds_back_its_own_quota_until_it_ends() {
        let pauses = Pauses::default();
        pauses.begin(Quota::Files, &headers("retry-after", &u64::MAX.to_string()), true);
        assert_eq!(pauses.check(Quota::Files, true).unwrap_err().retry_after(), Some(LONGEST_BELIEVED));
        assert_eq!(pauses.check(Quota::Api, true), Ok(()));
        tokio::time::advance(LONGEST_BELIEVED).await;
        assert_eq!(pauses.check(Quota::Files, true), Ok(()));
    }
}
