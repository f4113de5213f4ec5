//! Reads a request's JSON within the limits on size, memory and time.

use axum::{
    extract::Request,
    http::{StatusCode, header},
};
use coalescer_engine::Reserved;
use coalescer_front::lack_of_room;
use coalescer_ingest::frames::BYTE_ORDER_MARK;
use coalescer_model::{ErrorKind, json::count_values, limits};
use futures::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use crate::bounds::{ARRIVAL, Bounded};

pub struct Json {
    pub bytes: Vec<u8>,
    pub is_lines: bool,
    pub room: Reserved,
}

pub async fn read(api: &Bounded, request: Request) -> Result<Json, Failure> {
    let (head, body) = request.into_parts();
    let text = |name| head.headers.get(name).map(|it| it.to_str().unwrap_or_default());
    let kind = text(header::CONTENT_TYPE).and_then(|it| it.split(';').next()).unwrap_or_default();
    let is = |other: &str| kind.trim().eq_ignore_ascii_case(other);
    // A web page can post other types anywhere, without asking the server first.
    let is_lines = is("application/x-ndjson") || is("application/jsonl");
    let is_encoded = text(header::CONTENT_ENCODING).is_some_and(|it| it != "identity");
    if !is_lines && !is("application/json") || is_encoded {
        let why = "send Content-Type: application/json, or application/x-ndjson for lines, and no \
                   Content-Encoding";
        return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid", why));
    }
    let most = api.settings.max_message as usize;
    let too_large = || Failure::too_large(format_args!("max_message, {most} bytes"));
    let len = text(header::CONTENT_LENGTH).and_then(|len| len.parse::<usize>().ok());
    if len.is_some_and(|len| len > most) {
        return Err(too_large());
    }

    let no_room = |error: coalescer_model::Error| {
        let is_final = error.kind() == ErrorKind::Invalid;
        let mut failure = Failure::from(error);
        failure.status = if is_final { StatusCode::PAYLOAD_TOO_LARGE } else { failure.status };
        failure
    };
    let mut chunks = body.into_data_stream();
    let mut room = match api.admit(len.unwrap_or(0)).await {
        Ok(room) => room,
        Err(error) => return Err(no_room(discard(chunks, error).await)),
    };
    let mut bytes = Vec::with_capacity(len.unwrap_or(0));
    let cut = |why: &dyn std::fmt::Display| {
        Failure::new(StatusCode::REQUEST_TIMEOUT, "unavailable", format_args!("the request {why}"))
    };
    let deadline = Instant::now() + ARRIVAL;
    while let Some(chunk) =
        timeout_at(deadline, chunks.next()).await.map_err(|_| cut(&"took too long to arrive"))?
    {
        let chunk = chunk.map_err(|error| match lack_of_room(&error) {
            Some(refusal) => refusal.into(),
            None => cut(&format_args!("did not arrive whole: {error}")),
        })?;
        if bytes.len() + chunk.len() > most {
            return Err(too_large());
        }
        if let Err(error) = api.extend(&mut room, bytes.len() + chunk.len()).await {
            drop((bytes, room));
            return Err(no_room(discard(chunks, error).await));
        }
        bytes.extend_from_slice(&chunk);
    }
    if bytes.len() * limits::MAP_VALUES > limits::VALUES {
        let values = count_values(&bytes);
        if values > limits::VALUES {
            return Err(Failure::too_large(format_args!("{} values", limits::VALUES)));
        }
        api.add_values(&mut room, bytes.len(), values).await.map_err(no_room)?;
    }
    if bytes.starts_with(BYTE_ORDER_MARK.as_bytes()) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(Json { bytes, is_lines, room })
}

/// Before a refusal. HTTP/2 resets a stream whose body is unread, and curl then drops the reply.
/// The caller may be a stranger, so it gets little time and few bytes.
pub async fn skip_small(request: Request) {
    let deadline = Instant::now() + std::time::Duration::from_millis(250);
    let (mut chunks, mut bytes) = (request.into_body().into_data_stream(), 0);
    while bytes < 64 << 10
        && let Ok(Some(Ok(chunk))) = timeout_at(deadline, chunks.next()).await
    {
        bytes += chunk.len();
    }
}

/// Most clients read no reply until they have sent all, and would take a refusal for a broken pipe.
async fn discard(
    mut chunks: axum::body::BodyDataStream,
    refusal: coalescer_model::Error,
) -> coalescer_model::Error {
    const SILENCE: std::time::Duration = std::time::Duration::from_secs(1);
    let deadline = Instant::now() + ARRIVAL;
    while refusal.is_full()
        && let Ok(Some(Ok(_))) =
            timeout_at(deadline.min(Instant::now() + SILENCE), chunks.next()).await
    {}
    refusal
}
