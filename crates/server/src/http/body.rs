//! Reads a request's JSON within the limits on size, memory and time.

use axum::{
    extract::Request,
    http::{StatusCode, header},
};
use coalescer_engine::Reserved;
use coalescer_ingest::frames::BYTE_ORDER_MARK;
use coalescer_model::{Error, json::count_values, limits};
use futures::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use crate::bounds::{ARRIVAL, Bounded, SMALL_REQUEST};

pub struct Json {
    pub bytes: Vec<u8>,
    pub is_lines: bool,
    _reserved: Option<Reserved>,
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

    let mut bytes = Vec::with_capacity(len.unwrap_or(0).min(SMALL_REQUEST));
    let (mut chunks, mut reserved) = (body.into_data_stream(), None::<(_, Instant)>);
    let cut = |why: &dyn std::fmt::Display| {
        Failure::new(StatusCode::REQUEST_TIMEOUT, "unavailable", format_args!("the request {why}"))
    };
    loop {
        let next = match &reserved {
            Some((_, deadline)) => timeout_at(*deadline, chunks.next()).await,
            None => Ok(chunks.next().await),
        };
        let Some(chunk) = next.map_err(|_| cut(&"took too long to arrive"))? else { break };
        let chunk = chunk.map_err(|error| cut(&format_args!("did not arrive whole: {error}")))?;
        if bytes.len() + chunk.len() > most {
            return Err(too_large());
        }
        if bytes.len() + chunk.len() > SMALL_REQUEST && reserved.is_none() {
            let room = api.requests.take(len.unwrap_or(most)).await.ok_or_else(Error::closed)?;
            reserved = Some((room, Instant::now() + ARRIVAL));
            bytes.reserve_exact(len.unwrap_or(0).saturating_sub(bytes.len()));
        }
        bytes.extend_from_slice(&chunk);
    }
    if bytes.len() * limits::MAP_VALUES > limits::VALUES && count_values(&bytes) > limits::VALUES {
        return Err(Failure::too_large(format_args!("{} values", limits::VALUES)));
    }
    if bytes.starts_with(BYTE_ORDER_MARK.as_bytes()) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(Json { bytes, is_lines, _reserved: reserved.map(|(room, _)| room) })
}
