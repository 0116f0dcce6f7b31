//! An error in each API's shape.

use serde_json::{Value, json};

use crate::Error;

/// In the shape of the API that has the route `path`.
pub fn error_body(path: &str, error: &Error) -> Value {
    let mut body = if path.starts_with("/v1/messages") { anthropic_error(error) } else { openai_error(error) };
    if path == "/update_weights_from_disk" {
        (body["success"], body["message"]) = (false.into(), error.to_string().into());
    }
    body
}

pub(crate) fn openai_error(error: &Error) -> Value {
    let (kind, code) = match error.status() {
        _ if error.is_too_long() => ("invalid_request_error", Some("context_length_exceeded")),
        401 => ("invalid_request_error", Some("invalid_api_key")),
        404 if error.field().is_some() => ("invalid_request_error", Some("model_not_found")),
        429 => ("rate_limit_error", Some("rate_limit_exceeded")),
        500.. => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.field(), "code": code}})
}

pub(crate) fn anthropic_error(error: &Error) -> Value {
    let kind = match error.status() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Clients match this wording to know that they should compact.
    let message = match error {
        Error::Request(verbatim_core::Error::TooLong { prompt, context, .. }) => {
            format!("prompt is too long: {prompt} tokens > {context} maximum")
        }
        other => other.to_string(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
