//! Errors as a status and JSON.

use std::{fmt::Display, time::Duration};

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use coalescer_model::{Error, ErrorKind};
use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Failure {
    #[serde(skip)]
    pub status: StatusCode,
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    message: String,
}

impl Failure {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Display) -> Self {
        Self { status, kind, line: None, message: message.to_string() }
    }

    pub fn too_large(limit: impl Display) -> Self {
        let message = format_args!("the request is over the limit of {limit}; send it in parts");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", message)
    }

    pub fn respond_with(&self, body: Vec<u8>) -> Response {
        let header = match self.status {
            StatusCode::UNAUTHORIZED => {
                Some([(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, RETRY_AFTER.as_secs().into())])
            }
            _ => None,
        };
        (self.status, header, super::json(body)).into_response()
    }
}

/// The header counts in whole seconds.
const RETRY_AFTER: Duration = Duration::from_secs(1);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid | ErrorKind::Config => StatusCode::BAD_REQUEST,
            ErrorKind::RecordFull | ErrorKind::BufferFull => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable | ErrorKind::Closed => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Rejected => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.kind().name(), error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.respond_with(format!("{}\n", serde_json::json!({ "error": self })).into())
    }
}

pub fn json(body: impl Into<Body>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, const { header::HeaderValue::from_static("application/json") }),
        (header::X_CONTENT_TYPE_OPTIONS, const { header::HeaderValue::from_static("nosniff") }),
        (header::CACHE_CONTROL, const { header::HeaderValue::from_static("no-store") }),
    ];
    (headers, body.into()).into_response()
}
