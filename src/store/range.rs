//! Repairs the answer of a server that ignores `Range`, as HTTP allows, and sends the whole object.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use http::{HeaderMap, StatusCode};
use http_body::{Body, Frame};
use object_store::client::{HttpError, HttpResponse, HttpResponseBody};

use super::error::{ProtocolError, Result, StoreError};
use super::http::header;

/// The bytes that a request asked for. Both ends are included.
#[derive(Clone, Copy)]
pub struct RequestedRange {
    first: u64,
    last: u64,
}

impl RequestedRange {
    pub fn of(request_headers: &HeaderMap) -> Option<Self> {
        let (first, last) = header(request_headers, RANGE.as_str())?.strip_prefix("bytes=")?.split_once('-')?;
        Some(Self { first: first.parse().ok()?, last: last.parse().ok()? })
    }

    /// Turns a 200 into the 206 that was asked for.
    pub fn cut(self, response: HttpResponse) -> Result<HttpResponse> {
        let Self { first, last } = self;
        let (mut head, body) = response.into_parts();
        head.status = StatusCode::PARTIAL_CONTENT;
        if head.headers.contains_key(CONTENT_RANGE) {
            // Only the status was wrong.
            return Ok(HttpResponse::from_parts(head, body));
        }
        let length = header(&head.headers, CONTENT_LENGTH.as_str()).and_then(|length| length.parse::<u64>().ok());
        let size = length.ok_or(StoreError::Rejected(ProtocolError::NoLength.into()))?;
        if last >= size {
            return Err(StoreError::Changed);
        }
        let content_range = format!("bytes {first}-{last}/{size}").try_into().expect("digits make a valid header");
        head.headers.insert(CONTENT_RANGE, content_range);
        let body = SlicedBody { body, to_skip: first, to_yield: last + 1 - first };
        Ok(HttpResponse::from_parts(head, HttpResponseBody::new(body)))
    }
}

struct SlicedBody {
    body: HttpResponseBody,
    to_skip: u64,
    to_yield: u64,
}

impl SlicedBody {
    /// The part of the next `data` that lies within the range.
    fn slice(&mut self, data: Bytes) -> Bytes {
        let skipped = self.to_skip.min(data.len() as u64);
        let yielded = self.to_yield.min(data.len() as u64 - skipped);
        self.to_skip -= skipped;
        self.to_yield -= yielded;
        data.slice(skipped as usize..(skipped + yielded) as usize)
    }
}

impl Body for SlicedBody {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, HttpError>>> {
        if self.to_yield == 0 {
            return Poll::Ready(None);
        }
        match ready!(Pin::new(&mut self.body).poll_frame(context)) {
            // Skipped bytes still yield an empty frame, so that progress is not taken for a stall.
            Some(Ok(frame)) => Poll::Ready(Some(Ok(frame.map_data(|data| self.slice(data))))),
            end_or_error => Poll::Ready(end_or_error),
        }
    }
}
