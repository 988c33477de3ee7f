//! Why a request failed, in a form from which the page picks its headline.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use servicebus_processor::{Error, ErrorKind};

pub struct Fault {
    status: StatusCode,
    kind: &'static str,
    text: String,
}

impl Fault {
    pub fn new(status: StatusCode, kind: &'static str, text: impl Into<String>) -> Self {
        Self { status, kind, text: text.into() }
    }

    pub fn invalid(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", text)
    }

    pub fn not_found(text: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", text)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (status, kind) = match error.kind() {
            ErrorKind::EntityNotFound => (StatusCode::NOT_FOUND, "not_found"),
            ErrorKind::Unauthorized => (StatusCode::BAD_GATEWAY, "refused"),
            ErrorKind::Connection => (StatusCode::BAD_GATEWAY, "unreachable"),
            ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "slow"),
            _ => (StatusCode::BAD_GATEWAY, "failed"),
        };
        Self::new(status, kind, error.to_string())
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "kind": self.kind, "text": self.text }))).into_response()
    }
}
