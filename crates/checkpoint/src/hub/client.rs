//! The three requests that a download needs: list a revision, describe a file, read a file.

use std::io::Read;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Hub;
use super::cache::is_hex;
use super::redirect::{self, Origin};
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// Attempts in a row that may fail without getting further. The pause between them doubles.
pub(super) const ATTEMPTS: u32 = 4;
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(200);
const MAX_REDIRECTS: usize = 10;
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
    hub: &'a Hub,
    endpoint: &'a str,
    origin: Origin,
    id: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a str) -> Result<Self> {
        let endpoint = hub.endpoint.trim_end_matches('/');
        let origin = endpoint.parse().ok().as_ref().and_then(Origin::of);
        let origin =
            origin.ok_or_else(|| Failure::Refused("HF_ENDPOINT must start with https:// or http://".into()))?;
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
            // They are followed in `follow`, which decides who sees the token.
            .max_redirects(0)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(hub.question_timeout));
        if origin.is_loopback() {
            config = config.proxy(None);
        }
        Ok(Self { agent: config.build().into(), hub, endpoint, origin, id })
    }

    /// The commit that `revision` stands for, and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        let started = Instant::now();
        for failures in 0..ATTEMPTS - 1 {
            match self.list_once(revision) {
                // A failure that took a whole timeout is not waited for again.
                Err(Failure::Unreachable(_)) if started.elapsed() < CONNECT_TIMEOUT.min(self.hub.question_timeout) => {
                    thread::sleep(FIRST_PAUSE * (1 << failures));
                }
                outcome => return outcome,
            }
        }
        self.list_once(revision)
    }

    fn list_once(&self, revision: &str) -> Result<(String, Vec<String>)> {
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
        let mut response = match self.follow(&url, |url| self.agent.get(url), |_| false) {
            Err(Failure::NotFound(_)) if revision != "main" && self.list("main").is_ok() => {
                return Err(Failure::Refused(format!("{} has no such revision", self.page())));
            }
            response => response?,
        };
        let body = response.body_mut().read_to_vec().map_err(|cause| unreachable(&self.origin, cause))?;
        let Listing { sha, siblings } = serde_json::from_slice(&body)
            .map_err(|_| Failure::Unreachable(format!("{} does not answer as a hub does", self.origin)))?;
        Ok((sha, siblings.into_iter().map(|sibling| sibling.rfilename).collect()))
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Description> {
        // The hub describes a large file in its redirect to the storage, whose own tag is another kind of hash.
        let (mut tag, mut size) = (None, None);
        let mut note = |response: &Response<Body>, tag_header: &str, size_header: &str| {
            tag = tag.take().or_else(|| header(response, tag_header).map(str::to_owned));
            size = size.or_else(|| header(response, size_header)?.parse::<u64>().ok());
            tag.is_some() && size.is_some()
        };
        let is_described = |response: &Response<Body>| note(response, "x-linked-etag", "x-linked-size");
        let last = self.follow(&self.file_url(commit, name), |url| self.agent.head(url), is_described);
        note(&last.map_err(|failure| self.about_file(failure, name))?, "etag", "content-length");
        let hash = tag.as_deref().map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        match hash.filter(|hash| is_hex(hash, 40) || is_hex(hash, 64)).zip(size) {
            Some((hash, size)) => Ok(Description { hash: hash.to_owned(), size }),
            None => Err(Failure::Refused(format!("the hub gave no hash and size for {name}"))),
        }
    }

    /// The file from byte `start` on, or from 0 if the server cannot resume. Returns which.
    pub fn read(&self, commit: &str, name: &str, start: u64) -> Result<(u64, impl Read + use<>)> {
        let request = |url: &Uri| {
            let request = self.agent.get(url).config().timeout_per_read(Some(self.hub.download_timeout)).build();
            if start > 0 { request.header("range", format!("bytes={start}-")) } else { request }
        };
        let response = self.follow(&self.file_url(commit, name), request, |_| false);
        let response = response.map_err(|failure| self.about_file(failure, name))?;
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

    /// The repository's page, for messages. It leaves out any password.
    fn page(&self) -> String {
        format!("{}/{}", self.endpoint.rsplit('@').next().unwrap_or_default(), self.id)
    }

    /// The repository was listed, so what is not found is the file.
    fn about_file(&self, failure: Failure, name: &str) -> Failure {
        match failure {
            Failure::NotFound(_) => Failure::Refused(format!("{} lacks {name}, or does not show it", self.page())),
            other => other,
        }
    }

    /// Sends the request that `build` makes to `url`, and on through redirects unless an answer `is_enough`.
    fn follow(
        &self,
        url: &str,
        build: impl Fn(&Uri) -> RequestBuilder<WithoutBody>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let mut next = url.parse::<Uri>().ok();
        for _ in 0..=MAX_REDIRECTS {
            let Some((origin, url)) = next.and_then(|url| Some((Origin::of(&url)?, url))) else {
                return Err(Failure::Refused(format!("{} redirects to something that is not a URL", self.origin)));
            };
            let response = self.send(&origin, || build(&url))?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            next = header(&response, "location").and_then(|location| redirect::resolve(&url, location));
        }
        Err(Failure::Refused(format!("{} redirects without end", self.origin)))
    }

    /// Sends the request that `build` makes for `origin`, and again after any wait that a rate limit asks for.
    fn send(&self, origin: &Origin, build: impl Fn() -> RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        // Large files come from other servers, which must not see the token.
        let token = self.hub.token.as_deref().filter(|_| self.origin.vouches_for(origin));
        let mut waits = 0;
        loop {
            let request = match token {
                Some(token) => build().header("authorization", format!("Bearer {token}")),
                None => build(),
            };
            let response = request.call().map_err(|cause| unreachable(origin, cause))?;
            let wait = match (response.status(), wait_asked_for(&response)) {
                (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, Some(wait)) => wait,
                (StatusCode::TOO_MANY_REQUESTS, None) => Duration::from_secs(1 << waits),
                (status, _) if status.as_u16() < 400 => return Ok(response),
                _ => return Err(self.explain(origin, &response)),
            };
            let limit = format!("{origin} limits the rate of requests, and asks for a wait of {} s", wait.as_secs());
            if waits == MAX_WAITS || wait > LONGEST_WAIT {
                let advice = if self.hub.token.is_some() { "" } else { ", or set HF_TOKEN for a higher limit" };
                return Err(Failure::Refused(format!("{limit}: try again later{advice}")));
            }
            tracing::warn!("{limit}");
            thread::sleep(wait);
            waits += 1;
        }
    }

    fn explain(&self, origin: &Origin, refusal: &Response<Body>) -> Failure {
        let (status, page) = (refusal.status().as_u16(), self.page());
        let answer = match header(refusal, "x-error-message") {
            Some(reason) => format!("{status}: {reason:.200}"),
            None => status.to_string(),
        };
        let advice = match self.hub.token {
            Some(_) => "check that your token has access to it",
            None => "set HF_TOKEN (HF_HUB_DISABLE_IMPLICIT_TOKEN withholds it)",
        };
        Failure::Refused(match (status, header(refusal, "x-error-code")) {
            (408 | 500.., _) => return Failure::Unreachable(format!("{origin} answered {answer}")),
            _ if !self.origin.vouches_for(origin) => format!("{origin}, to which the hub redirects, answered {answer}"),
            // Whoever has a valid token is told 403 or 404.
            (401, _) if self.hub.token.is_some() => format!(
                "{origin} rejected the token, which is invalid or has expired ({answer}): \
                 run `hf auth login`, or set HF_TOKEN anew"
            ),
            (_, Some("GatedRepo")) => format!("the model is gated: accept its terms at {page}, then {advice}"),
            (_, Some("RevisionNotFound")) => format!("{page} has no such revision"),
            (401 | 404, _) | (403, Some("RepoNotFound")) => {
                return Failure::NotFound(format!(
                    "it is not a folder, and {page} does not exist or is private ({status}); if private, {advice}"
                ));
            }
            (403, _) => format!("access to {page} is forbidden ({answer}); if it is private, {advice}"),
            _ => format!("{origin} answered {answer}"),
        })
    }
}

fn unreachable(origin: &Origin, cause: ureq::Error) -> Failure {
    Failure::Unreachable(format!("cannot reach {origin}: {cause}"))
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
