//! The routes, and the one way in and out that they share.

use std::io;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use jiff::Timestamp;
use serde_json::{Value, json};
use verbatim_core::Profile;
use verbatim_engine::Health;

use super::exchange::{self, Exchanges};
use super::guard::{Guard, Key, check_content_type};
use super::intake::Intake;
use super::{Options, admin, page};
use crate::api::{self, error_body, to_bytes};
use crate::served::Served;
use crate::{Error, Result};

/// Probes ask it by whatever name their platform gives the server, and with no key.
const HEALTH: &str = "/health";

type Shared = State<Arc<Served>>;

pub(super) fn router(served: Arc<Served>, options: &Options) -> io::Result<Router> {
    let intake = Intake::new(served.metrics.request_bytes.clone(), served.service.profile().takes_images())?;
    let exchanges = Arc::new(Exchanges { served: served.clone(), intake, stream_interval: options.stream_interval });
    let mut router = page::router().merge(admin::router(options.admin.clone(), exchanges.clone()));
    for route in &api::GENERATING {
        let exchanges = exchanges.clone();
        let generate = move |Extension(key): Extension<Key>, body: Body| exchanges.generate(route, key, body);
        router = router.route(route.path, post(generate));
    }
    for route in &api::IMMEDIATE {
        let exchanges = exchanges.clone();
        router = router.route(route.path, post(move |body: Body| exchanges.answer(route, body)));
    }
    let (guard, started) = (Arc::new(Guard::new(options)), Timestamp::now());
    let about = |describe: fn(&Profile, Timestamp) -> Value| {
        get(async move |State(served): Shared| json(&describe(&served.service.profile(), started)))
    };
    let named = async move |State(served): Shared, Path(name): Path<String>| -> Result<Response> {
        let profile = served.service.profile();
        Ok(json(&model(profile.adapter_named(Some(&name))?.unwrap_or(&profile), started)))
    };
    // A request passes these layers from the last to the first.
    router = router
        .route("/v1/models", about(models))
        .route("/v1/models/{*name}", get(named))
        .route("/tokenizer_info", about(|profile, _| profile.chat.named_tokens().clone().into()))
        .route(HEALTH, get(health))
        .route("/metrics", get(metrics))
        .fallback(async || Error::rejected(404, "there is no such route"))
        .method_not_allowed_fallback(async || Error::rejected(405, "this route does not take this method"))
        .layer(middleware::from_fn_with_state(guard.clone(), admit));
    if let Some(cors) = guard.cors() {
        router = router.layer(cors);
    }
    Ok(router.layer(middleware::from_fn_with_state((served.clone(), guard), gate)).with_state(served))
}

pub(super) fn json(value: &Value) -> Response {
    exchange::json(to_bytes(value))
}

impl IntoResponse for Error {
    /// The gate writes the body, in the shape of the API that was called.
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Extension(self))
            .into_response()
    }
}

/// The checks that come after CORS, since a browser's preflight has no key, and its page should see these refusals.
async fn admit(State(guard): State<Arc<Guard>>, mut request: Request, next: Next) -> Result<Response> {
    check_content_type(request.headers())?;
    if request.uri().path() != HEALTH && !page::has_file(request.uri().path()) {
        let key = guard.check_key(request.headers())?;
        request.extensions_mut().insert(key);
    }
    Ok(next.run(request).await)
}

/// Checks where a request comes from, and finishes every response.
async fn gate(State((served, guard)): State<(Arc<Served>, Arc<Guard>)>, request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let will_close =
        request.headers().get(CONNECTION).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"));
    let host = if uri.path() == HEALTH { Ok(()) } else { guard.check_host(request.headers()) };
    let mut response = match host.and_then(|()| guard.check_origin(request.headers())) {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        note_refusal(&served, uri.path(), &error);
        write_error(&mut response, uri.path(), &error);
    }
    // This makes hyper end a stream by closing, and not frame it in chunks. Python's own client always asks to close,
    // and spends longer on a chunk's frame than on its JSON. A cut stream still shows, since it lacks its last event.
    if will_close && response.body().size_hint().exact().is_none() {
        *response.version_mut() = Version::HTTP_10;
    }
    response
}

fn note_refusal(served: &Served, path: &str, error: &Error) {
    served.metrics.observe_refusal(error.status());
    let path: String = path.chars().take(64).flat_map(char::escape_debug).collect();
    match (error.field(), error.status()) {
        // The problem may quote the request's text.
        (Some(field), status) => tracing::info!("{path} refused with {status}, for {field}"),
        // The generation has logged it.
        (None, 500) => {}
        (None, status) => tracing::info!("{path} refused with {status}: {error}"),
    }
}

fn write_error(response: &mut Response, path: &str, error: &Error) {
    *response.body_mut() = error_body(path, error).to_string().into();
    let headers = response.headers_mut();
    headers.remove(axum::http::header::CONTENT_LENGTH);
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    match error.status() {
        401 => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
        429 | 503 => headers.insert(RETRY_AFTER, HeaderValue::from_static("1")),
        _ => None,
    };
}

/// With the fields of both OpenAI's and Anthropic's lists.
fn model(profile: &Profile, started: Timestamp) -> Value {
    let (temperature, top_p) = profile.chat_sampling();
    // Widening would turn 0.7 into 0.699999988079071.
    let as_written = |number: f32| number.to_string().parse::<f64>().ok();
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
        "input_modalities": if profile.takes_images() { &["text", "image"][..] } else { &["text"] },
        "system_fingerprint": profile.fingerprint,
        "chat_sampling": {"temperature": as_written(temperature), "top_p": as_written(top_p)},
    })
}

/// The served id comes first, and then the adapters.
/// Codex reads `models`, and uses its own defaults for a model that is not there.
fn models(profile: &Profile, started: Timestamp) -> Value {
    let mut data = vec![model(profile, started)];
    for adapter in profile.adapters.iter().flat_map(|adapters| adapters.values()) {
        let mut entry = model(adapter, started);
        entry["parent"] = profile.name.as_str().into();
        data.push(entry);
    }
    json!({"object": "list", "data": data, "has_more": false, "models": []})
}

async fn health(State(served): Shared) -> Result<Response> {
    let cause = match served.service.engine().health() {
        Health::Serving => return Ok(json(&json!({"status": "ok"}))),
        Health::Draining | Health::Stopped => "the server is shutting down".to_owned(),
        Health::Dead(cause) => format!("the engine stopped: {cause}"),
    };
    Err(Error::rejected(503, cause))
}

async fn metrics(State(served): Shared) -> Result<Response> {
    let text = served.metrics.encode().map_err(|error| Error::rejected(503, error.to_string()))?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
