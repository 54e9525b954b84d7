//! The Status object that a failed request is answered with.

use http::StatusCode;
use serde_json::{Value, json};

pub struct Failure {
    code: u16,
    reason: &'static str,
    message: String,
    details: Value,
}

impl Failure {
    pub fn new(code: u16, reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            code,
            reason,
            message: message.into(),
            details: json!({}),
        }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(400, "BadRequest", message.to_string())
    }

    pub fn not_found(resource: &str, name: &str) -> Self {
        Self::new(404, "NotFound", format!("{resource} {name:?} not found"))
            .with(json!({"name": name, "kind": resource}))
    }

    pub fn no_such_path() -> Self {
        Self::new(
            404,
            "NotFound",
            "the server could not find the requested resource",
        )
    }

    pub fn not_allowed() -> Self {
        Self::new(
            405,
            "MethodNotAllowed",
            "the server does not allow this method on the requested resource",
        )
    }

    pub fn with(self, details: Value) -> Self {
        Self { details, ..self }
    }

    pub fn into_answer(self) -> (StatusCode, String) {
        let Self {
            code,
            reason,
            message,
            details,
        } = self;
        let status = json!({
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": message,
            "reason": reason,
            "details": details,
            "code": code,
        });
        (
            StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            status.to_string(),
        )
    }
}
