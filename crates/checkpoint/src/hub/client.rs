//! The three requests that a download needs: list a revision, describe a file, read a file.

use std::io::Read;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Hub;
use super::cache::is_hex;
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REDIRECTS: usize = 5;
/// How often one request waits for a rate limit.
const MAX_WAITS: u32 = 5;
/// The hub's limits have windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// What is escaped in one segment of a URL's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Worth trying again.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
    /// The hub does not say whether it is the repository that is missing, or something in it.
    #[error("{0}")]
    NotFound(String),
    #[error(transparent)]
    Local(#[from] Error),
}

pub(super) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn about(self, model: &str) -> Error {
        match self {
            Self::Unreachable(cause) | Self::Refused(cause) | Self::NotFound(cause) => {
                Error::Hub { model: model.escape_debug().to_string(), cause }
            }
            Self::Local(error) => error,
        }
    }
}

/// What the hub says a file holds.
pub(super) struct Description {
    /// In hexadecimal: the SHA-256 of a large file, or the Git hash of a small one.
    pub hash: String,
    pub size: u64,
}

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<&'a str>,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a str) -> Self {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the alternative takes minutes to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("verbatim/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        let endpoint = hub.endpoint.trim_end_matches('/');
        if endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.host(), Some("127.0.0.1" | "localhost" | "[::1]"))) {
            config = config.proxy(None);
        }
        Self { agent: config.build().into(), endpoint, token: hub.token.as_deref(), id }
    }

    /// The commit that `revision` stands for, and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.id, escape(revision));
        let mut response = match self.send(|| self.agent.get(&url)) {
            Err(Failure::NotFound(_)) if revision != "main" && self.list("main").is_ok() => {
                return Err(Failure::Refused(format!("{} has no such revision", self.page())));
            }
            response => response?,
        };
        let body = response.body_mut().read_to_vec().map_err(|cause| self.unreachable(cause))?;
        let Listing { sha, siblings } = serde_json::from_slice(&body)
            .map_err(|_| Failure::Unreachable(format!("{} does not answer as a hub does", self.host())))?;
        Ok((sha, siblings.into_iter().map(|sibling| sibling.rfilename).collect()))
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Description> {
        let mut url = self.file_url(commit, name);
        // The hash is in the hub's own answer, so only redirects within the hub are followed.
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(|| self.agent.head(&url).config().max_redirects(0).build())?;
            let either = |linked, own| header(&response, linked).or_else(|| header(&response, own));
            let is_described = header(&response, "x-linked-etag").and(header(&response, "x-linked-size")).is_some();
            if !is_described && let Some(next) = header(&response, "location").and_then(|to| self.within_hub(to)) {
                url = next;
                continue;
            }
            let hash = either("x-linked-etag", "etag").map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
            match hash.filter(|hash| is_hex(hash, 40) || is_hex(hash, 64)).zip(size) {
                Some((hash, size)) => return Ok(Description { hash: hash.to_owned(), size }),
                None => break,
            }
        }
        Err(Failure::Refused(format!("the hub gave no hash and size for {name}")))
    }

    /// The file from byte `start` on, or from 0 if the server cannot resume. Returns which.
    pub fn read(&self, commit: &str, name: &str, start: u64) -> Result<(u64, impl Read + use<>)> {
        let response = self.send(|| {
            let request = self.agent.get(self.file_url(commit, name));
            if start > 0 { request.header("range", format!("bytes={start}-")) } else { request }
        })?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    fn file_url(&self, commit: &str, name: &str) -> String {
        format!(
            "{}/{}/resolve/{commit}/{}",
            self.endpoint,
            self.id,
            name.split('/').map(escape).collect::<Vec<_>>().join("/")
        )
    }

    /// Where a redirect to `location` leads, if that is on the hub's own host, which alone may see the token.
    fn within_hub(&self, location: &str) -> Option<String> {
        let hub: Uri = self.endpoint.parse().ok()?;
        let (scheme, authority) = (hub.scheme_str()?, hub.authority()?);
        let to: Uri = match location {
            _ if location.starts_with("//") => format!("{scheme}:{location}").parse().ok()?,
            _ if location.starts_with('/') => return Some(format!("{scheme}://{authority}{location}")),
            _ => location.parse().ok()?,
        };
        if !to.host()?.eq_ignore_ascii_case(hub.host()?) {
            return None;
        }
        // A mirror behind a proxy may not know its own scheme and port, so only a move to HTTPS is believed.
        let is_upgrade = scheme == "http" && to.scheme_str() == Some("https");
        Some(if is_upgrade { to.to_string() } else { format!("{scheme}://{authority}{}", to.path_and_query()?) })
    }

    /// The repository's page, for messages.
    fn page(&self) -> String {
        format!("{}/{}", self.host(), self.id)
    }

    /// The endpoint for messages: without any password.
    fn host(&self) -> &str {
        self.endpoint.rsplit('@').next().unwrap_or_default()
    }

    fn unreachable(&self, cause: ureq::Error) -> Failure {
        Failure::Unreachable(format!("cannot reach {}: {cause}", self.host()))
    }

    /// Sends the request that `build` makes, and again after any wait that a rate limit asks for.
    fn send(&self, build: impl Fn() -> RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let mut waits = 0;
        loop {
            let request = match self.token {
                Some(token) => build().header("authorization", format!("Bearer {token}")),
                None => build(),
            };
            let response = request.call().map_err(|cause| self.unreachable(cause))?;
            let wait = match (response.status(), wait_asked_for(&response)) {
                (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, Some(wait)) => wait,
                (StatusCode::TOO_MANY_REQUESTS, None) => Duration::from_secs(1 << waits),
                (status, _) if status.as_u16() < 400 => return Ok(response),
                _ => return Err(self.explain(&response)),
            };
            let limit =
                format!("{} limits the rate of requests, and asks for a wait of {} s", self.host(), wait.as_secs());
            if waits == MAX_WAITS || wait > LONGEST_WAIT {
                let advice = if self.token.is_some() { "" } else { ", or set HF_TOKEN for a higher limit" };
                return Err(Failure::Refused(format!("{limit}: try again later{advice}")));
            }
            tracing::warn!("{limit}");
            thread::sleep(wait);
            waits += 1;
        }
    }

    fn explain(&self, refusal: &Response<Body>) -> Failure {
        let (status, host, page) = (refusal.status().as_u16(), self.host(), self.page());
        let advice = match self.token {
            Some(_) => "check that HF_TOKEN has access to it",
            None => "set HF_TOKEN (HF_HUB_DISABLE_IMPLICIT_TOKEN withholds it)",
        };
        Failure::Refused(match (status, header(refusal, "x-error-code")) {
            (408 | 500.., _) => return Failure::Unreachable(format!("{host} answered {status}")),
            // Whoever has a valid token is told 403 or 404.
            (401, _) if self.token.is_some() => format!(
                "{host} rejected the token, which is invalid or has expired: run `hf auth login`, or set HF_TOKEN anew"
            ),
            (_, Some("GatedRepo")) => format!("the model is gated: accept its terms at {page}, then {advice}"),
            (_, Some("RevisionNotFound")) => format!("{page} has no such revision"),
            (_, Some("EntryNotFound")) => format!("{page} lacks a file that its index names"),
            (401 | 403 | 404, _) => {
                return Failure::NotFound(format!(
                    "it is not a folder, and {page} does not exist or is private ({status}); if private, {advice}"
                ));
            }
            _ => format!("{host} answered {status}"),
        })
    }
}

/// The longer of what `Retry-After` says, in seconds or as a date, and what `RateLimit` does, as in `"api";r=0;t=55`.
fn wait_asked_for(response: &Response<Body>) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let until =
        |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let retry = header(response, "retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    let reset_if_spent = |policy: &str| {
        let parameter = |name: &str| policy.split(';').find_map(|part| part.trim().strip_prefix(name));
        seconds(parameter("t=")?).filter(|_| parameter("r=").is_none_or(|remaining| remaining == "0"))
    };
    let reset = header(response, "ratelimit").and_then(|text| text.split(',').filter_map(reset_if_spent).max());
    // The hub rounds down to whole seconds.
    retry.max(reset).map(|wait| wait.saturating_add(Duration::from_secs(1)))
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one segment of a URL's path.
fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
