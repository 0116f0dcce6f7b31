//! The routes, and the one way in and out that they share.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_REQUEST_HEADERS, CONNECTION, CONTENT_TYPE, RETRY_AFTER, VARY, WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use jiff::Timestamp;
use serde_json::{Value, json};
use verbatim_core::Profile;
use verbatim_engine::Health;

use super::exchange::{Handler, answer, generate, json};
use super::guard::Guard;
use super::{Options, page};
use crate::api::{Exchange, anthropic_error, chat, completions, messages, openai_error, responses, tokenize};
use crate::served::Served;
use crate::{Error, Result};

type Shared = State<Arc<Served>>;

pub(super) fn router(served: Arc<Served>, options: &Options) -> Router {
    let (guard, interval) = (Guard::new(options), options.stream_interval);
    let generating: [(&str, Handler<Exchange>); 4] = [
        ("/v1/chat/completions", chat::read),
        ("/v1/completions", completions::read),
        ("/v1/messages", messages::read),
        ("/v1/responses", responses::read),
    ];
    let immediate: [(&str, Handler<Value>); 3] = [
        ("/v1/messages/count_tokens", messages::count_tokens),
        ("/tokenize", tokenize::tokenize),
        ("/detokenize", tokenize::detokenize),
    ];
    let mut router = page::router();
    for (path, read) in generating {
        router = router
            .route(path, post(move |State(served): Shared, body: Body| generate(served, path, body, read, interval)));
    }
    for (path, handler) in immediate {
        router = router.route(path, post(move |State(served): Shared, body: Body| answer(served, body, handler)));
    }
    let started = Timestamp::now();
    router
        .route("/v1/models", get(async move |State(served): Shared| json(&models(served.service.profile(), started))))
        .route(
            "/v1/models/{*name}",
            get(async move |State(served): Shared| json(&model(served.service.profile(), started))),
        )
        .route(
            "/tokenizer_info",
            get(async |State(served): Shared| json(&tokenize::tokenizer_info(served.service.profile()))),
        )
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(async || Error::rejected(404, "there is no such route"))
        .method_not_allowed_fallback(async || Error::rejected(405, "this route does not take this method"))
        .layer(middleware::from_fn_with_state((served.clone(), Arc::new(guard)), gate))
        .with_state(served)
}

impl IntoResponse for Error {
    /// The gate writes the body, in the shape of the API that was called.
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Extension(self))
            .into_response()
    }
}

async fn gate(State((served, guard)): State<(Arc<Served>, Arc<Guard>)>, request: Request, next: Next) -> Response {
    let (uri, cors_origin) = (request.uri().clone(), guard.cors_origin(request.headers()));
    let is_preflight = request.method() == Method::OPTIONS && cors_origin.is_some();
    let is_open = is_preflight || uri.path() == "/health";
    let will_close =
        request.headers().get(CONNECTION).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"));
    let key = if is_open { Ok(()) } else { guard.check_key(request.headers()) };
    let mut response = match guard.check_source(request.headers()).and(key) {
        Err(error) => error.into_response(),
        Ok(()) if is_preflight => preflight(request.headers()),
        Ok(()) => next.run(request).await,
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        note_refusal(&served, uri.path(), &error);
        write_error(&mut response, uri.path(), &error);
    }
    if let Some(origin) = cors_origin {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(VARY, HeaderValue::from_static("origin"));
    }
    // This makes hyper end a stream by closing, and not frame it in chunks. Python's own client always asks to close,
    // and spends longer on a chunk's frame than on its JSON. A cut stream still shows, since it lacks its last event.
    if will_close && response.body().size_hint().exact().is_none() {
        *response.version_mut() = Version::HTTP_10;
    }
    response
}

fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::from_iter([(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"))]);
    headers
        .extend(request.get(ACCESS_CONTROL_REQUEST_HEADERS).map(|asked| (ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())));
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn note_refusal(served: &Served, path: &str, error: &Error) {
    served.metrics.observe_refusal(error.status());
    let path: String = path.chars().take(64).flat_map(char::escape_debug).collect();
    match error {
        // The problem may quote the request's text.
        Error::Invalid { field, .. } => tracing::info!("{path} refused with 400, for {field}"),
        // The generation has logged it.
        Error::Failed(_) => {}
        _ => tracing::info!("{path} refused with {}: {error}", error.status()),
    }
}

fn write_error(response: &mut Response, path: &str, error: &Error) {
    let body = if path.starts_with("/v1/messages") { anthropic_error(error) } else { openai_error(error) };
    *response.body_mut() = body.to_string().into();
    let headers = response.headers_mut();
    headers.remove(axum::http::header::CONTENT_LENGTH);
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    match error.status() {
        401 if path == "/" => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Verbatim\"")),
        401 => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        429 | 503 => headers.insert(RETRY_AFTER, HeaderValue::from_static("1")),
        _ => None,
    };
}

/// With the fields of both OpenAI's and Anthropic's lists.
fn model(profile: &Profile, started: Timestamp) -> Value {
    json!({
        "id": profile.name,
        "object": "model",
        "type": "model",
        "display_name": profile.name,
        "created": started.as_second(),
        "created_at": started.to_string(),
        "lifecycle": "active",
        "owned_by": "verbatim",
        "max_model_len": profile.context,
        "system_fingerprint": profile.fingerprint,
    })
}

/// Codex reads `models`, and uses its own defaults for a model that is not there.
fn models(profile: &Profile, started: Timestamp) -> Value {
    json!({"object": "list", "data": [model(profile, started)], "has_more": false, "models": []})
}

async fn health(State(served): Shared) -> Result<Response> {
    Err(Error::Unavailable(match served.service.engine().health() {
        Health::Serving => return Ok(json(&json!({"status": "ok"}))),
        Health::Draining | Health::Stopped => "the server is shutting down".to_owned(),
        Health::Dead(cause) => format!("the engine stopped: {cause}"),
    }))
}

async fn metrics(State(served): Shared) -> Result<Response> {
    let text = served.metrics.encode().map_err(|error| Error::Unavailable(error.to_string()))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
